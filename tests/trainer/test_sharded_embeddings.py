"""Tables that are split over ps end as those that one process holds whole."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from fitting import succeed
from qnd.keras_model.embeddings import sharded
from qnd.runtime import large_tables
from qnd.storage import integrity, tensor_slices
from training import scalars, weights

pytestmark = pytest.mark.thorough

SCRIPT = Path(__file__).parent / "programs/tables.py"
PROGRAM = runpy.run_path(str(SCRIPT))
TABLES = {"keras": "table/embeddings", "graph": "table"}


def train(tasks, output, kind, optimizer, twist, *more, steps, ps):
    args = f"--kind={kind}", f"--optimizer={optimizer}", f"--twist={twist}", "--seed=1"
    own = f"--output_dir={output}", f"--train_steps={steps}", *more
    # One task takes the steps, so their order is fixed.
    shape = {"ps": ps, "workers": int(bool(ps) and kind == "keras")}
    name = f"{output.name}-{steps}-{ps}-"
    return succeed(tasks.start_job(*args, *own, script=SCRIPT, name=name, **shape))


@pytest.mark.parametrize(
    ("kind", "optimizer", "twist"),
    [
        *(("keras", name, None) for name in ("adam", "adagrad", "sgd", "momentum", "nadam")),
        ("keras", "sgd", "penalty"),
        *(("graph", name, None) for name in ("adagrad", "adam", "sgd", "momentum")),
        ("graph", "sgd", "penalty"),
    ],
)
def test_they_resume_on_another_number_of_ps_and_end_as_alone(
    tasks, tmp_path, kind, optimizer, twist
):
    job, output = (kind, optimizer, twist), tmp_path / "split"
    alone = train(tasks, tmp_path / "alone", *job, steps=6, ps=0)

    train(tasks, output, *job, steps=3, ps=2)
    master = train(tasks, output, *job, "--export", steps=6, ps=3)

    stays_whole = twist or optimizer == "nadam"
    said = "stay on one ps" if stays_whole else "are split over 3 ps"
    assert f"101 rows of {TABLES[kind]} {said}" in master.log
    assert master.result.metrics == pytest.approx(alone.result.metrics, rel=1e-4)
    found, expected = weights(output), weights(tmp_path / "alone")
    assert found.keys() == expected.keys()
    for name in (name for name in found if not name.startswith("qnd/")):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6, err_msg=name)
    (export,) = output.glob("export/*")
    served = tf.saved_model.load(str(export))
    serve = served.signatures["serving_default"]
    (answers,) = serve(
        **dict.fromkeys(serve.structured_input_signature[1], PROGRAM["IDS"])
    ).values()
    if not twist:
        error = np.mean((answers - PROGRAM["LABELS"]) ** 2)
        assert error == pytest.approx(alone.result.metrics["loss"], rel=1e-4)
    if kind == "graph":
        assert scalars(output, "total")[1] == pytest.approx(
            scalars(tmp_path / "alone", "total")[1], abs=0.5
        )
    else:
        model = PROGRAM["build"](optimizer, twist)
        model.fit(PROGRAM["IDS"], PROGRAM["LABELS"], epochs=6, shuffle=False, verbose=0)
        table = model.get_layer("table").embeddings
        np.testing.assert_allclose(found[TABLES[kind]], table, atol=1e-6)


@pytest.mark.parametrize("optimizer", ["adagrad", "adam", "sgd"])
def test_a_worker_with_two_devices_steps_on_them_as_keras_does(tasks, tmp_path, optimizer):
    master = train(tasks, tmp_path, "keras", optimizer, None, "--devices=2", steps=4, ps=2)

    assert "101 rows of table/embeddings are split over 2 ps" in master.log
    assert "runs whole" not in master.log
    model = PROGRAM["build"](optimizer)
    both = (np.tile(PROGRAM[name], [2, 1]) for name in ("IDS", "LABELS"))
    model.fit(*both, epochs=4, shuffle=False, verbose=0)
    found, expected = weights(tmp_path)[TABLES["keras"]], model.get_layer("table").embeddings
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("kind", TABLES)
def test_lazy_updates_end_on_ps_as_alone(tasks, tmp_path, kind):
    job = kind, "adam", None, "--lazy_updates"
    train(tasks, tmp_path / "alone", *job, steps=4, ps=0)

    master = train(tasks, tmp_path / "split", *job, steps=4, ps=2)

    assert f"101 rows of {TABLES[kind]} are split over 2 ps" in master.log
    assert "updates all" not in master.log
    found, expected = weights(tmp_path / "split"), weights(tmp_path / "alone")
    for name in (name for name in expected if not name.startswith("qnd/")):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6, err_msg=name)


@pytest.mark.parametrize("kind", TABLES)
def test_a_huge_one_is_drawn_in_pieces_evaluated_from_disk_and_started_from(tasks, tmp_path, kind):
    first, second = tmp_path / "first", tmp_path / "second"

    master = train(tasks, first, kind, "adagrad", "huge", steps=1, ps=2)
    whole = train(tasks, first, kind, "adagrad", None, steps=1, ps=0)
    train(tasks, second, kind, "sgd", "huge", f"--init_from={first}", steps=1, ps=1)

    assert master.result.metrics == pytest.approx(whole.result.metrics)
    for name, table in weights(first).items():
        if name in (TABLES[kind], "other/embeddings"):
            assert len(np.unique(table, axis=0)) == 101
            np.testing.assert_array_equal(weights(second)[name][8:50], table[8:50])
    spread = {"keras": 0.1 / 12**0.5, "graph": (2 / 105) ** 0.5}[kind]
    assert weights(first)[TABLES[kind]][8:50].std() == pytest.approx(spread, rel=0.2)


@pytest.mark.parametrize("twist", [None, "penalty"])
def test_only_a_table_that_is_looked_up_is_evaluated_from_disk(twist, monkeypatch):
    monkeypatch.setattr(large_tables, "WHOLE_BYTES", 0)
    with sharded.on_disk():
        model = PROGRAM["build"]("sgd", twist)

    assert sharded.suit_evaluation(model, PROGRAM["batches"]().element_spec) == (not twist)


def test_a_nan_in_any_piece_is_found_as_it_is_written_and_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_slices, "SLICE_BYTES", 16)
    table, prefix = large_tables.OnDisk(tf.TensorSpec([5, 2])), str(tmp_path / "model.ckpt-1")
    tensor_slices.assign(table, np.float32([[0, 1]] * 4 + [[2, np.nan]]))

    def others(prefix):
        tf.raw_ops.SaveV2(prefix=prefix, tensor_names=["a"], shape_and_slices=[""], tensors=[1])

    assert tensor_slices.write(prefix, others, {"table": table}) == "table"
    assert integrity.find_damage(prefix) == "table holds NaN"
    assert not list(tmp_path.glob("*piece*"))


@pytest.mark.parametrize("row", [-1, 5])
def test_a_row_that_is_not_there_is_an_error(row):
    spec = tf.TensorSpec([5, 2])
    on_disk = large_tables.OnDisk(spec)
    tensor_slices.assign(on_disk, np.ones([5, 2], "f"))
    shards = large_tables.Shards(spec, ["CPU:0"] * 2, lambda zeros, _: tf.Variable(zeros))

    for table in (on_disk, shards):
        with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match="is not in"):
            table.gather(tf.constant([row]))
