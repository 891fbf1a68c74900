"""What it costs a task to measure its usage, in CPU time, which a busy machine does not distort.

python benchmarks/usage.py
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from qnd.process.network import Address
from qnd.process.usage import link, meter
from qnd.storage.summaries import Summaries
from qnd_api.usage import MeterSettings, UsageFigures

ROLES = ("master", "worker", "ps", "evaluator")
FIGURES = UsageFigures(cpu=1, peak_memory=1 << 30, gpu=0.5, peak_gpu_memory=1, input=0, exchange=0)
HOLDER = "import sys; held = b'x' * (256 << 20); print(flush=True); sys.stdin.read()"


def seconds_of(call: Callable[[], object], times: int) -> float:
    began = time.thread_time()
    for _ in range(times):
        call()
    return (time.thread_time() - began) / times


def main() -> None:
    leader = meter.Meter(MeterSettings(task="master-0", tasks=4), trainer=0, leads=True)
    waits, address = {"input": 1.0, "exchange": 2.0}, Address("127.0.0.1", 0)
    receiver = link.ReadingReceiver(address)
    address = Address(*receiver._socket.getsockname())

    def sample() -> None:
        leader.sampler.sample(None)

    def exchange() -> None:
        link.send(link.Reading("worker-0", 0, FIGURES, FIGURES), address)
        leader.hear(next(receiver.receive(1)))

    def draw() -> None:
        for role in ROLES:
            leader.hear(link.Reading(f"{role}-0", 0, FIGURES, FIGURES))
        summaries.write(1, leader.curves())

    def show(what: str, seconds: float, every: float | None = None) -> None:
        share = f", {seconds / every:.3%} of a core" if every else ""
        print(f"{what}: {seconds * 1e6:.1f} µs{share}")

    show("each step", seconds_of(lambda: leader.sampler.stepped(waits), 100_000))
    show("each sample", seconds_of(sample, 1000), meter.SECONDS)
    show("each reading, sent and received", seconds_of(exchange, 1000), meter.SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        summaries = Summaries(folder)
        show("four roles' curves", seconds_of(draw, 200), meter.SECONDS)
        summaries.close()
    command, pipe = [sys.executable, "-c", HOLDER], subprocess.PIPE
    children = [subprocess.Popen(command, stdin=pipe, stdout=pipe) for _ in range(4)]
    for child in children:
        assert child.stdout
        child.stdout.readline()
    cost, count = seconds_of(sample, 20), sum(map(str.isdecimal, os.listdir("/proc")))
    what = f"each sample with 4 children of 256 MiB, among {count} processes"
    show(what, cost, max(meter.SECONDS, leader.pause_after(cost)))
    for child in children:
        child.communicate()


if __name__ == "__main__":
    main()
