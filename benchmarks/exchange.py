"""The exchange alone on 2 to 16 tasks, and from that a projection for large models. Needs root."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from processes import Host, run_job

PROGRAMS = Path(__file__).parent / "programs"
TASKS = (2, 4, 8, 16)
SMALL, LARGE = 64, 2_500_000
LARGE_MEGABYTES = LARGE * 4e-6
# Low enough that the link and not the CPU limits 16 tasks on two cores.
LIMITED_GBITS = 0.2
# Long enough that the delay and not the CPU limits 16 tasks and their relays on two cores.
RELAY_SECONDS = 0.02
BUCKET_MEGABYTES = 2.1
# What the projection assumes.
BATCH, GBITS, DELAY_SECONDS = 256, 10, 50e-6
MACHINES, SPEEDS = (2, 4, 8, 16, 32, 64), (1, 100)


@contextmanager
def limited_hosts(count: int) -> Iterator[list[Host]]:
    """Network namespaces on a switch of their own, each of which sends at a limited rate."""

    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True)

    switch, *names = (f"qnd-exchange-{os.getpid()}-{n}" for n in range(count + 1))
    with ExitStack() as stack:
        for name in (switch, *names):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add name switch up type bridge")
        for at, name in enumerate(names):
            ip(f"-n {switch} link add name port{at} type veth peer name eth0 netns {name}")
            ip(f"-n {switch} link set dev port{at} master switch up")
            ip(f"-n {name} address add 10.98.0.{at + 1}/24 dev eth0")
            ip(f"-n {name} link set dev eth0 up")
            limit = f"tbf rate {LIMITED_GBITS}gbit burst 128kb latency 200ms"
            ip(f"netns exec {name} tc qdisc add dev eth0 root {limit}")
        yield [Host(f"10.98.0.{at + 1}", ["ip", "netns", "exec", x]) for at, x in enumerate(names)]


def last_line(program: str, *words: object, tasks: int = 1, **options: Any) -> Any:
    command = [sys.executable, str(PROGRAMS / program), *map(str, words)]
    return json.loads(run_job(command, ["worker"] * (tasks - 1), **options).log[-1][1])


def megabytes_sent(megabytes: float, tasks: int) -> float:
    return 2 * megabytes * (tasks - 1) / tasks


def cpu_costs() -> tuple[float, float]:
    """One task's CPU seconds for a hop and for a MB that it sends, at the most tasks."""
    small, large = last_line("timed_sum.py", SMALL, LARGE, tasks=(tasks := max(TASKS)))
    return small[1] / (tasks - 1), large[1] / megabytes_sent(LARGE_MEGABYTES, tasks)


def exchange_seconds(laps: float, megabytes: float, tasks: int, hop: float, per_mb: float) -> float:
    """The projection's formula. A small sum is one lap of the ring, and a large one two."""
    return laps * (tasks - 1) * hop + megabytes_sent(megabytes, tasks) * per_mb


def measure_limited(hosts: Sequence[Host]) -> None:
    print("tasks, then ms and CPU ms: of a small sum, of 10 MB, and of 10 MB on the limited link")
    for tasks in TASKS:
        small, large = last_line("timed_sum.py", SMALL, LARGE, tasks=tasks)
        (limited,) = last_line("timed_sum.py", LARGE, tasks=tasks, hosts=hosts)
        least = megabytes_sent(LARGE_MEGABYTES, tasks) * 8 / LIMITED_GBITS
        cells = (f"{1000 * each:8.2f}" for each in (*small, *large, *limited))
        print(f"{tasks:5}", *cells, f"(the link alone takes {least:.0f})", flush=True)


def measure_delayed(hop: float, per_mb: float) -> None:
    print(f"with a delay of {1000 * RELAY_SECONDS:.0f} ms")
    print("tasks, then ms as measured and by the formula: of a small sum, and of 10 MB")
    for tasks in TASKS:
        found = last_line("timed_sum.py", SMALL, LARGE, f"--delay={RELAY_SECONDS}", tasks=tasks)
        cells = []
        for (seconds, _), laps, megabytes in zip(found, (1, 2), (0, LARGE_MEGABYTES), strict=True):
            cells += [
                seconds,
                exchange_seconds(laps, megabytes, tasks, hop + RELAY_SECONDS, per_mb),
            ]
        print(f"{tasks:5}", *(f"{1000 * each:8.1f}" for each in cells), flush=True)


def gain(step: Mapping[str, float], machines: int, speed: int, hop: float, per_mb: float) -> float:
    def compute(rows: float) -> float:
        return (step["fixed"] + rows * step["per_row"]) / speed

    # One more small sum agrees on the batch.
    laps = step["exchanges"] + 1 + 2 * step["megabytes"] / BUCKET_MEGABYTES
    link = hop + DELAY_SECONDS, per_mb + 8e-3 / GBITS
    exchange = exchange_seconds(laps, step["megabytes"], machines, *link)
    return compute(BATCH) / (compute(BATCH / machines) + exchange)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-delay", action="store_true", help="this part needs no root")
    options = parser.parse_args()
    hop, per_mb = cpu_costs()
    print(f"CPU ms for a hop: {1000 * hop:.3f}, for a MB: {1000 * per_mb:.3f}")
    measure_delayed(hop, per_mb)
    if options.only_delay:
        return
    with limited_hosts(max(TASKS)) as hosts:
        measure_limited(hosts)
    for model in ("resnet50", "bert"):
        print(model, step := last_line("timed_step.py", model, first_core=0))
        for speed in SPEEDS:
            gains = (f"{n}: {gain(step, n, speed, hop, per_mb):.1f}" for n in MACHINES)
            print(f"  projected for machines {speed} times as fast as a core here:", *gains)


if __name__ == "__main__":
    main()
