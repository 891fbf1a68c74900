"""Which figures are a `--fit` job's result, from what its script did."""

import pytest

from qnd.fit.results.events import ScriptEvent, result_of, rows_of


def epoch(number, weights, *, fit=1, model="m", validated=True, **fields):
    own = {"training": {"loss": -number}, "measured": {"loss": number} if validated else {}}
    place = {"fit": fit, "epoch": number, "step": 9, "model": model}
    return ScriptEvent(kind="epoch", weights=weights, **place, **own, **fields)


def save(file, weights, trainable=None, model="m"):
    fields = {"file": file, "weights": weights, "trainable": trainable or weights}
    return ScriptEvent(kind="save", step=9, model=model, **fields)


def returned(weights, model="m", step=9):
    return ScriptEvent(kind="return", step=step, model=model, weights=weights)


def evaluated(weights, loss):
    return ScriptEvent(kind="evaluate", step=9, weights=weights, measured={"loss": loss})


A, B, C = [1, 2], [3, 4], [5, 6]
BEST_FIRST = [epoch(1, A), save("best", A), epoch(2, B), returned(B)]
FIRST = "fit 1, epoch 1, validation data"
SECOND = "fit 1, epoch 2, validation data"
STALE = ", but the weights changed after that"
GAN = [epoch(1, [*B, *C], fit=2, model="gan", validated=False), returned([*B, *C], "gan")]


@pytest.mark.parametrize(
    ("events", "metrics", "source"),
    [
        ([], {}, ""),
        (BEST_FIRST, {"loss": 1}, f"{FIRST}, saved as best"),
        ([*BEST_FIRST, evaluated(B, 7)], {"loss": 1}, f"{FIRST}, saved as best"),
        ([*BEST_FIRST, save("last", B)], {"loss": 2}, f"{SECOND}, saved as last"),
        ([*BEST_FIRST, save("best", B)], {"loss": 2}, f"{SECOND}, saved as best"),
        ([*BEST_FIRST, save("gone", B)], {"loss": 1}, f"{FIRST}, saved as best"),
        (
            [*BEST_FIRST, save("last", B), evaluated(A, 6), evaluated(A, 7)],
            {"loss": 1, "test_loss": 7},
            f"{FIRST}, saved as best",
        ),
        ([epoch(1, A), epoch(2, B), returned(A)], {"loss": 1}, FIRST),
        ([epoch(1, A), returned(C)], {"loss": 1}, FIRST + STALE),
        ([epoch(1, A), epoch(2, B, validated=False), returned(B)], {"loss": 1}, FIRST + STALE),
        ([epoch(1, A), returned(C), evaluated(C, 7)], {"loss": 7}, "the script's evaluate"),
        ([epoch(1, A), returned(A), *GAN], {"loss": -1}, "fit 2, epoch 1, training data"),
        (
            [epoch(1, A), *GAN, save("g", C, model="g")],
            {"loss": -1},
            "fit 2, epoch 1, training data, saved as g",
        ),
        ([epoch(1, A), save("w", [*A, 8], A, "w")], {"loss": 1}, f"{FIRST}, saved as w"),
        ([epoch(1, A), save("both", [*A, *B], model="both")], {}, "saved as both"),
        ([epoch(1, A), returned(A, step=5)], {}, ""),
    ],
)
def test_the_result_is_that_of_the_model_that_is_delivered(events, metrics, source):
    result = result_of(events, 9, lambda file: file != "gone")

    assert (result.metrics, str(result.source)) == (metrics, source)


def test_what_an_epoch_reports_belongs_to_that_epoch():
    report = ScriptEvent(kind="report", step=9, reported={"size": 3})
    events = [epoch(1, A, reported={"f1": 1}), epoch(2, B, reported={"f1": 2}), returned(A), report]

    assert result_of(events, 9, bool).reported == {"f1": 1, "size": 3}
    assert list(rows_of(events))[1:] == [
        {"fit": 1, "epoch": 2, "step": 9, "loss": -2, "val_loss": 2, "f1": 2},
        {"fit": None, "epoch": None, "step": 9, "size": 3},
    ]
