"""On any cluster and through any stop, a job sees each row once an epoch and steps as Keras does.

Cases are drawn from fixed seeds. QND_DRAWS=N draws N more.
"""

import itertools
import json
import os
import random
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from fitting import succeed
from training import drawn_nodes, write_lines

DRAWN = Path(__file__).parent / "programs/drawn.py"
PROGRAM = runpy.run_path(str(DRAWN))
MODELS, OPTIMIZERS = PROGRAM["MODELS"], list(PROGRAM["OPTIMIZERS"])
# As (ps, workers, devices). With one worker a job on ps has no race, so Keras can be its judge.
SHAPES = [(0, 0, 1), (0, 0, 2), (0, 0, 3), (0, 1, 1), (0, 2, 1), (0, 1, 2), (1, 1, 1)]


def draw(seed):
    rng = random.Random(seed)
    # Each model and each optimizer is sure to come up.
    case = {"model": MODELS[seed % len(MODELS)], "optimizer": OPTIMIZERS[seed % len(OPTIMIZERS)]}
    case["input"] = rng.choice(["queue", "dataset", "arrays"])
    sizes = [rng.randint(8, 40) for _ in range(rng.randint(1, 4))]
    epochs, batch = rng.randint(1, 3), rng.randint(2, 5)
    shapes = [rng.choice(SHAPES[1:-1]), rng.choice(SHAPES)]
    rng.shuffle(shapes)
    replicas = max(1, shapes[0][1] + 1 - shapes[0][0]) * shapes[0][2]
    stop = rng.randint(1, max(1, epochs * sum(sizes) // (batch * replicas) - 1))
    return case, sizes, epochs, batch, shapes, stop


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
@pytest.mark.parametrize("seed", range(len(MODELS) + int(os.environ.get("QND_DRAWS", 0))))
@pytest.mark.thorough(after=1)
def test_a_job_that_stops_and_goes_on_in_another_shape_ends_as_keras_does(seed, tasks, tmp_path):
    print(drawn := draw(seed))
    check(tasks, tmp_path, *drawn)


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
@pytest.mark.parametrize("style", ["dataset", "arrays"])
@pytest.mark.thorough(after=1)
def test_a_table_that_is_updated_by_rows_ends_as_in_keras(tasks, tmp_path, style):
    case = {"model": "masked", "optimizer": "adagrad", "input": style}
    check(tasks, tmp_path, case, [12, 9], 2, 3, [(1, 1, 1), (0, 1, 1)], 4)


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
def test_endless_input_whose_batches_have_one_size_ends_as_in_keras(tasks, tmp_path):
    case = {"model": "normalized", "optimizer": "sgd", "input": "queue", "devices": 1}
    flags = [f"--train_file={write_lines(tmp_path / 'rows', range(20))}", "--seed=1"]
    flags += [f"--output_dir={tmp_path}/output", "--train_steps=5", "--batch_size=3"]
    env = {"CASE": json.dumps(case), "SEEN": str(tmp_path)}

    master = succeed(tasks.start_job(*flags, script=DRAWN, workers=1, env=env))

    steps = PROGRAM["steps_seen"](tmp_path)
    assert (list(map(len, steps)), "runs whole" in master.log) == ([6] * 5, False)
    assert_ends_as_keras(case, steps, tmp_path)


def check(tasks, tmp_path, case, sizes, epochs, batch, shapes, stop):
    rows = itertools.count()
    for number, size in enumerate(sizes):
        write_lines(tmp_path / f"rows-{number}", itertools.islice(rows, size))
    flags = [f"--train_file={tmp_path}/rows-*", f"--output_dir={tmp_path}/output", "--seed=1"]
    flags += [f"--num_epochs={epochs}", f"--batch_size={batch}"]

    for run, (ps, workers, devices) in enumerate(shapes):
        env = {"CASE": json.dumps(case | {"devices": devices}), "SEEN": str(tmp_path)}
        until = [] if run else [f"--train_steps={stop}"]
        job = tasks.start_job(
            *flags, *until, name=f"{run}-", script=DRAWN, ps=ps, workers=workers, env=env
        )
        for task in job.values():
            assert task.wait() == 0, task.log
            assert "runs whole" not in task.log

    steps = PROGRAM["steps_seen"](tmp_path)
    assert Counter(itertools.chain(*steps)) == dict.fromkeys(range(sum(sizes)), epochs)
    assert len(steps) == job["master-0"].result.step
    assert_ends_as_keras(case, steps, tmp_path)


def assert_ends_as_keras(case, steps, tmp_path):
    assert any(node.op == "MatMul" for node in drawn_nodes(tmp_path / "output").values())
    expected = PROGRAM["replay"](case, steps)
    found = PROGRAM["build"](case)
    found.load_weights(tmp_path / "output/model.keras")
    for ours, theirs in zip(found.weights, expected.weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4, err_msg=ours.path)
