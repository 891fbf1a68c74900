"""Each task measures itself, and the leader tells of every role."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import qnd_client
from qnd.process.network import Address
from qnd.process.usage import link, meter
from qnd.process.usage.sampling import Sampler
from qnd_api.usage import MeterSettings, UsageFigures
from training import scalars

PROGRAMS = Path(__file__).parent / "programs"
SETTINGS = MeterSettings(task="master-0", tasks=3, cpu_requested=2)
MI = 1 << 20


def test_the_means_leave_out_the_start_and_the_peaks_do_not():
    now, cpu, memory = 0, 0, 900
    sampler = Sampler(SETTINGS, clock=lambda: now, measure=lambda: (cpu, memory))
    now, cpu = 100, 10
    sampler.stepped({"input": 50})
    assert sampler.sample(lambda: (0, 70))[0].cpu == 0.1

    memory, waited = 500, 50
    for now in range(110, 121):
        cpu += 1.5 if now < 120 else 0.5
        # It starts again from 0 once, as with a second call of an Estimator.
        waited = 0 if now == 115 else waited + 0.5
        sampler.stepped({"input": waited})
        whole, latest = sampler.sample(lambda: (0.75, 40))

    peaks = {"peak_memory": 900, "peak_gpu_memory": 70, "cpu_requested": 2, "gpu": 0.75}
    assert whole == UsageFigures(cpu=1.4, input=0.45, **peaks)
    assert latest == UsageFigures(cpu=0.5, input=0.5, **peaks)


FAMILY = """
import json, os, time
from qnd.process.usage import processes

shared = b"s" * (200 << 20)
before = processes.measure()
reader, writer = os.pipe()
done, release = os.pipe()
if not os.fork():
    if not os.fork():
        own = b"o" * (100 << 20)
        while time.process_time() < 0.3:
            pass
        os.write(writer, b"x")
    os.close(release)
    os.read(done, 1)
    os._exit(0)
os.read(reader, 1)
print(json.dumps([new - old for old, new in zip(before, processes.measure())]))
"""


def test_a_grandchild_counts_and_what_it_shares_counts_once():
    seconds, size = json.loads(subprocess.check_output([sys.executable, "-c", FAMILY]))

    assert 0.27 < seconds < 0.6
    assert 100 * MI <= size < 120 * MI


def test_only_a_signed_reading_reaches_the_leader(monkeypatch):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        address = Address(*sock.getsockname())
    receiver, figures = link.ReadingReceiver(address), UsageFigures(cpu=0.5, peak_memory=MI)

    with monkeypatch.context() as earlier:
        earlier.setenv("QND_ATTEMPT_ID", "another")
        link.send(link.Reading("worker-0", 0, figures, figures), address)
    link.send(ours := link.Reading("worker-1", 2, figures, figures), address)

    assert next(receiver.receive(30)) == ours


def test_the_leader_adds_up_a_tasks_trainers_and_draws_only_news():
    leader = meter.Meter(SETTINGS, trainer=0, leads=True)
    for task, trainer, cpu in [("worker-0", 0, 9), ("worker-0", 1, 2), ("worker-1", 0, 1)] * 2:
        figures = UsageFigures(cpu=cpu, peak_memory=cpu * MI)
        leader.hear(link.Reading(task, trainer, figures, figures))

    assert leader.line(afresh=True).roles["worker"] == UsageFigures(cpu=6, peak_memory=11 * MI)
    assert leader.curves() == {"usage/worker/cpu": 6, "usage/worker/peak_memory": 11}
    assert leader.curves() == {}
    assert leader.pause_after(0.1) == 0.1 / meter.MOST_OF_A_CORE


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """A stand-in for NVIDIA's library, under NVIDIA's own bindings."""
    folder = tmp_path_factory.mktemp("driver")
    library = folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, PROGRAMS / "nvml.c"], check=True)
    return str(folder)


@pytest.mark.parametrize(
    ("has_driver", "visible", "read"),
    [
        (True, None, [0.5, 3000]),
        (True, "1", [0.75, 2000]),
        (True, "GPU-0a-0b,GPU-1a-1b", [0.5, 2000]),
        (True, "GPU-1a", [0.75, 2000]),
        (True, "GPU-", [None, None]),
        (True, "0,-1,1", [0.25, 1000]),
        (True, "MIG-2a-2b", [None, 3000]),
        (True, "", [None, None]),
        (True, "7", [None, None]),
        (False, "0", [None, None]),
    ],
)
def test_a_task_reads_its_own_gpus(driver, has_driver, visible, read):
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env |= {"LD_LIBRARY_PATH": driver} if has_driver else {}
    env |= {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    code = "from qnd.process.usage.nvml import *; print(list(GpuReader().read()))"
    if not has_driver and os.path.exists("/dev/nvidiactl"):
        pytest.skip("this machine has a driver")

    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == f"{read}\n"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("fit", {"worker": {"replicas": 1}}),
        ("keras", {"worker": {"replicas": 1}}),
        ("graph", {"worker": {"replicas": 1}, "ps": {"replicas": 1}, "evaluator": {"replicas": 1}}),
    ],
)
def test_a_local_job_tells_of_each_role(tmp_path, monkeypatch, kind, spec):
    monkeypatch.chdir(tmp_path)
    Path("a.py").write_bytes((PROGRAMS / "hungry_worker.py").read_bytes())
    job = {"apiVersion": "tfqnd.dev/v1", "kind": "TFQndJob", "spec": spec}
    Path("job.json").write_text(json.dumps(job))

    options = {"fit": kind == "fit", "template": "job.json", "cpu": "2", "memory": "4Gi"}
    job = qnd_client.run("a.py", env={"KIND": kind}, **options)
    status = job.wait()

    assert status.phase == "Succeeded", job.logs()
    assert status.usage.keys() == {"master", *spec}
    for role, used in status.usage.items():
        assert (used.cpu_requested, used.memory_requested) == (2, 4 << 30)
        assert used.cpu < os.cpu_count()
        assert scalars(tmp_path / "output/a", f"usage/{role}/peak_memory")
    master, worker = status.usage["master"], status.usage["worker"]
    assert 350 * MI < worker.peak_memory - master.peak_memory < 650 * MI
    assert worker.input > 0.5 > master.input
    assert master.cpu > 0
    assert master.exchange > 0.5 or kind == "graph"
