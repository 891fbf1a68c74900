"""A `--fit` job's result is what plain Keras measures of the model that the job delivers."""

import json
import runpy
from pathlib import Path

import keras
import pytest

from fitting import start_fit, succeed
from qnd_api.metrics import HISTORY_FILE

SCRIPT = Path(__file__).parent / "programs/scored.py"


@pytest.fixture
def run(tasks, tmp_path):
    def run(name, *args, given=(), workers=0, **env):
        env |= {"QND_SET": json.dumps(given)}
        options = {"output": tmp_path / "output", "name": name, "workers": workers, "env": env}
        return start_fit(tasks, SCRIPT, *args, **options)

    return run


def losses_of(path):
    model, data = keras.saving.load_model(path, compile=False), runpy.run_path(str(SCRIPT))
    model.compile(loss="mse")
    return [model.evaluate(*data[name], verbose=0) for name in ("validation", "test")]


def test_the_best_checkpoint_is_the_result_also_after_a_restart_and_under_a_new_name(run, tmp_path):
    assert run("first-", STOP="3")["master-0"].wait() == 143

    result = succeed(run("second-", workers=1)).result

    loss, _ = losses_of(tmp_path / "output/files/model.keras")
    assert result.metrics == pytest.approx({"loss": loss, "double": 2 * loss, "size": 5}, rel=1e-4)
    assert (result.resumed_from, result.metrics_step) == (8, 6)
    source = "fit 1, epoch 3, validation data, saved as model.keras, double, size from qnd.report"
    assert str(result.metrics_source) == source
    *epochs, test, _ = json.loads((tmp_path / "output" / HISTORY_FILE).read_text())["rows"]
    assert [row["epoch"] for row in epochs] == [1, 2, 3, 4, 5]
    assert epochs[2]["val_loss"] == result.metrics["loss"] < epochs[4]["val_loss"] / 2
    assert test["test_loss"] > 2 * loss


@pytest.mark.thorough
def test_restored_weights_are_the_result_and_the_scripts_evaluate_counts(run, tmp_path):
    leader = succeed(run("", given=["KIND=restored"], QND_SEED="7"))

    metrics, source = leader.result.metrics, leader.result.metrics_source
    expected = losses_of(tmp_path / "output/files/model.h5")
    assert [metrics["loss"], metrics["test_loss"]] == pytest.approx(expected, rel=1e-4)
    assert (source.epoch, source.file, source.stale) == (3, "model.h5", None)
    assert f"evaluated {metrics['test_loss']}\n" in leader.log
    assert json.loads((tmp_path / "output/fit/job.json").read_text())["seed"] == 7


def test_a_flag_that_nothing_has_parsed_costs_no_training(run):
    leader = run("", "--rate=0", given=["--rate=0"])["master-0"]

    assert leader.wait() == 2
    assert "scored.py never reads --rate=0" in leader.result.error
    assert "Epoch" not in leader.log
