"""Inferring and evaluating on several tasks, beside one process; and the record of an origin."""

import json
import random
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from cluster import wait_until
from command import qnd
from fitting import succeed
from qnd.contracts.cluster import find_cluster
from qnd.distributed import work_queue
from training import Tasks, free_ports, weights, write_lines

pytestmark = pytest.mark.thorough

SCRIPT = Path(__file__).parent / "programs/batch.py"
SIZES = {"a/rows.csv": 7, "a/empty.csv": 0, "b/rows.csv": 130, "b/more.csv": 21}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("data"), random.Random(1)
    for name, size in SIZES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_lines(folder / name, (f"{name}#{n},{rng.gauss(0, 1):.3f}" for n in range(size)))
    return folder


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("models")

    def trained(kind):
        kind = "graph" if kind == "graph" else "keras"
        if not (folder / kind).exists():
            args = f"--kind={kind}", f"--train_file={data}/*/*", "--train_steps=3", "--seed=1"
            with Tasks(folder) as tasks:
                task = tasks.start(kind, "--verb=train", *args, script=SCRIPT)
                assert task.wait() == 0, task.log
        return folder / kind / "output"

    return trained


@pytest.mark.parametrize("kind", ["keras", "graph", "file"])
def test_after_lost_tasks_each_row_is_there_once(tasks, data, model_dir, tmp_path, kind):
    hold, out = tmp_path / "hold", tmp_path / "out/predictions"

    def start(name, *more, held=()):
        args = "--verb=infer", f"--kind={kind}", f"--infer_file={data}/*/*", *held
        env = {"QND_MODEL_DIR": str(model_dir(kind)), "QND_OUTPUT_DIR": str(out.parent)}
        own = {"script": SCRIPT, "workers": 2, "name": name, "env": env}
        return tasks.start_job(*args, "--prediction_key=name", *more, master=["--hold="], **own)

    # The workers stick in the middle of their files, and then all tasks are lost.
    hold.touch()
    first = start("first-", held=[f"--hold={hold}"])
    master = first["master-0"]
    finished = "*/[!u]*.jsonl"
    wait_until(lambda: list(out.glob(finished)) or master.process.poll(), "a finished part")
    for task in first.values():
        task.process.kill()
        task.wait()
    done = {path: path.stat().st_ino for path in out.glob(finished)}
    assert done, master.log

    assert succeed(start("second-")).result.step == len(SIZES)

    parts = {str(path.relative_to(out)): path.read_text() for path in out.glob("*/*")}
    assert parts.keys() == {f"{name}.jsonl" for name in SIZES}
    assert done == {path: path.stat().st_ino for path in done}
    assert (out / "_SUCCESS").exists()
    values = weights(model_dir(kind))
    kernel, bias = (
        next(v.item() for n, v in values.items() if n.endswith(w) and "optimizer" not in n)
        for w in ("kernel", "bias")
    )
    for name in SIZES:
        rows = [line.split(",") for line in (data / name).read_text().split()]
        lines = list(map(json.loads, parts[f"{name}.jsonl"].splitlines()))
        assert [line["key"] for line in lines] == [key for key, _ in rows]
        expected = [1 / (1 + np.exp(-kernel * float(x) - bias)) for _, x in rows]
        assert [line["prediction"][0] for line in lines] == pytest.approx(expected, abs=1e-5)

    other = start("third-", "--prediction_key=x")["master-0"]
    assert (other.wait(), "holds predictions of another key" in other.log) == (1, True)


@pytest.mark.parametrize(
    ("kind", "peak"), [("graph", 0), ("keras", 0), ("keras", 1), ("graph", 1), ("file", 0)]
)
def test_several_tasks_evaluate_as_one_does(tasks, data, model_dir, kind, peak):
    args = ["--verb=evaluate", f"--kind={kind}", f"--eval_file={data}/*/*", *["--peak"] * peak]
    alone = tasks.start("alone", *args, f"--model_dir={model_dir(kind)}", script=SCRIPT)

    env = {"QND_MODEL_DIR": str(model_dir(kind))}
    master = succeed(tasks.start_job(*args, script=SCRIPT, workers=2, env=env))

    assert alone.wait() == 0, alone.log
    assert master.result.metrics.keys() == {"loss", "auc", "rmse", *["peak"] * peak}
    assert master.result.metrics == pytest.approx(alone.result.metrics, rel=1e-5)
    assert ("evaluates alone" in master.log) == bool(peak)


def test_a_file_that_a_lost_worker_had_is_handed_out_again():
    master, *workers = (f"localhost:{port}" for port in free_ports(2))
    hosts = {"master_host": master, "worker_hosts": workers[0]}
    has_helped, kept, names = threading.Event(), [], ["lost", "successor"]

    def as_worker(item, out):
        out.write(b"%d by the %s" % (item, names[0].encode()) * 100_000)
        if names[0] == "lost":
            raise LookupError
        has_helped.set()

    def follow_twice():
        with pytest.raises(LookupError):
            work_queue.follow(find_cluster(**hosts, task_type="worker"), "same", as_worker)
        names.pop(0)
        work_queue.follow(find_cluster(**hosts, task_type="worker"), "same", as_worker)

    def as_leader(item, out):
        assert has_helped.wait(60)
        out.write(b"%d by the leader" % item)

    (worker := threading.Thread(target=follow_twice, daemon=True)).start()
    leader = find_cluster(**hosts, task_type="master")
    work_queue.lead(
        leader, "same", range(3), as_leader, lambda n, file: kept.append((n, file.read()))
    )
    worker.join()

    assert [(n, int(text[:1])) for n, text in sorted(kept)] == [(0, 0), (1, 1), (2, 2)]
    assert {len(text) for _, text in kept} == {
        len("0 by the leader"),
        len("0 by the successor") * 100_000,
    }


@pytest.mark.parametrize("guard", ["the trainer", "the command"])
def test_an_output_records_its_origin_and_serves_no_other_sweep(tasks, data, tmp_path, guard):
    (tmp_path / "train.py").write_text(SCRIPT.read_text())
    args = "--verb=train", "--kind=graph", f"--train_file={data}/*/*", "--train_steps=1"
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@b commit -qm a"):
        subprocess.run(["git", *words.split()], cwd=tmp_path, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=tmp_path, text=True).strip()

    assert (
        qnd("run", "train.py", "--sweep=batch_size=16", "--", *args, cwd=tmp_path).returncode == 0
    )

    (run,) = json.loads((tmp_path / "output/train-16/origin.json").read_text())["runs"]
    assert (run["arguments"], run["tasks"]) == ([*args, "--batch_size=16"], {"master": 1})
    assert (run["git"], len(run["code"])) == ({"commit": commit, "changed": False}, 64)
    assert run["versions"].keys() == {"python", "tensorflow", "keras", "qnd"}
    if guard == "the command":
        refusal = qnd("run", "train.py", "--sweep=seed=16", "--", *args, cwd=tmp_path).stderr
    else:
        env = {
            "QND_ORIGIN": '{"sweep": {"seed": "16"}}',
            "QND_OUTPUT_DIR": f"{tmp_path}/output/train-16",
        }
        task = tasks.start("other", *args, "--seed=16", script=SCRIPT, env=env)
        assert task.wait() == 1
        refusal = task.result.error
    assert "another sweep's job, with --batch_size=16" in refusal
