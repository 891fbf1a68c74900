"""What earlier releases stored must open in this one. Add to these files; never rewrite them."""

import json
import runpy
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

import qnd
from qnd_api.job import Job
from qnd_api.planner import plan
from qnd_api.tasks import TaskState
from training import command_line

HERE = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(HERE.glob("job-*.json")), ids=lambda path: path.name)
def test_a_stored_job_that_is_running_is_left_alone(path):
    stored = json.loads(path.read_text())
    job = Job.model_validate(stored)
    running = {"attempt": job.status.attempt, "started": True, "node": "node-0"}
    tasks = [
        TaskState(id=t, uid=t.name, leads=t == job.spec.leader, **running) for t in job.spec.tasks
    ]

    result = plan(job, tasks, datetime.now(UTC))

    assert (result.start, result.stop, result.status) == ((), (), job.status)
    assert result.status.to_json().keys() >= stored["status"].keys()


def test_a_stored_keras_checkpoint_evaluates_resumes_and_exports(tmp_path):
    folder = shutil.copytree(HERE / "keras-0.1", tmp_path / "model")
    with command_line():
        program = runpy.run_path(str(HERE.parent / "trainer/programs/line.py"))
        estimator = qnd.Estimator(qnd.from_keras(program["build"]), folder)

        def input_fn():
            return program["batches"](8)

        assert estimator.evaluate(input_fn)["mae"] == pytest.approx(0.713858, abs=1e-5)
        assert Path(estimator.export_saved_model(tmp_path).decode(), "saved_model.pb").exists()
        estimator.train(input_fn, steps=1)

    assert estimator.get_variable_value("optimizer/sgd/iteration") == 41
