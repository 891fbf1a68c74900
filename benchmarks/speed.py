"""An unchanged script at its own batch size: two tasks with a core each, against one core.

All contenders stay alive and take turns of an epoch each, so the machine's drift hits them alike.
"""

import argparse
import functools
import io
import json
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from figures import Figures, Target
from PIL import Image
from processes import started_job

PROGRAM = Path(__file__).parent / "programs/timed_fit.py"
PLAIN, QND, LIMIT, PEER, EARLIER = "python", "qnd", "unconnected", "mirrored", "earlier"
# The first has the traces, and by the end of the second qnd has settled whether to split.
WARM_TURNS = 2
PATIENCE_SECONDS = 300
# A contender has about one turn in six, so this is the default's 5 s of its own work.
SAVE_SECONDS = 30


class Work(NamedTuple):
    batch: int
    steps: int
    target: float


WORKS = {
    "jpeg": Work(32, 32, 1.8),
    "resnet": Work(64, 24, 1.7),
    "transformer": Work(64, 24, 1.7),
    "xla": Work(64, 24, 1.6),
    "tape": Work(64, 40, 1.6),
    "evaluate": Work(128, 24, 1.8),
    "predict": Work(128, 24, 1.8),
    "small": Work(32, 2000, 0.95),
    "grouped": Work(32, 8000, 0.95),
    "pydataset": Work(32, 16, 0.95),
}
# Models that release 0.2.0 gets right.
EARLIER_WORKS = {
    "cnn": Work(128, 30, 0.95),
    "dense": Work(512, 6, 0.95),
    "lstm": Work(128, 30, 0.95),
    "text": Work(128, 30, 0.95),
}


@dataclass(frozen=True)
class Contender:
    python: Sequence[str]
    tasks: int = 1
    # Each is then a job of its own, with its share of the batch.
    is_unconnected: bool = False
    env: Mapping[str, str] = field(default_factory=dict)


class Runner:
    def __init__(self, links: Sequence[io.BufferedIOBase], log: IO[str]) -> None:
        self._links, self._log = links, log

    def turn(self) -> tuple[float, list[Any]]:
        """Its seconds, and what each task has reported."""
        started = time.monotonic()
        for link in self._links:
            link.write(b".")
            link.flush()
        reports = self.reports()
        return time.monotonic() - started, reports

    def reports(self) -> list[Any]:
        try:
            return [json.loads(link.readline()) for link in self._links]
        except (OSError, ValueError):
            raise RuntimeError(Path(self._log.name).read_text()) from None


@contextmanager
def running(contender: Contender, kind: str, work: Work, photos: str) -> Iterator[Runner]:
    jobs = contender.tasks if contender.is_unconnected else 1
    command = [
        *contender.python,
        *map(str, (PROGRAM, kind, work.batch // jobs, work.steps, photos)),
    ]
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        log = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        env = {**contender.env, "TURNS_PORT": str(server.getsockname()[1])}
        workers = ["worker"] * (contender.tasks // jobs - 1)
        for core in range(jobs):
            stack.enter_context(started_job(command, workers, first_core=core, env=env, log=log))
        links = [stack.enter_context(server.accept()[0]) for _ in range(contender.tasks)]
        runner = Runner([stack.enter_context(each.makefile("rwb")) for each in links], log)
        runner.reports()
        yield runner


def race(
    figures: Figures, contenders: Mapping[str, Contender], kind: str, work: Work, photos: str
) -> None:
    results: dict[str, list[float]] = {name: [] for name in contenders}

    def rate(name: str) -> float:
        seconds, reports = runners[name].turn()
        results[name].append(reports[0]["result"])
        for wait in ("input", "exchange") if name == QND else ():
            share = np.mean([each[wait] for each in reports]) / seconds
            figures.add(f"{kind}: {name}'s share of {wait}", float(share))
        return work.batch * work.steps / seconds

    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(running(each, kind, work, photos))
            for name, each in contenders.items()
        }
        for name, runner in runners.items():
            seconds, reports = runner.turn()
            figures.add(f"{kind}: {name}'s first turn, seconds", seconds)
            results[name].append(reports[0]["result"])
            for _ in range(WARM_TURNS - 1):
                runner.turn()
        figures.race({f"{kind}: {name}": functools.partial(rate, name) for name in runners})
    other = results[PLAIN if PLAIN in results else EARLIER]
    figures.add(f"{kind}: difference in the first result", abs(results[QND][0] / other[0] - 1))


def targets_of(figures: Figures, kind: str, work: Work, names: Sequence[str]) -> list[Target]:
    def ratio(above: str, below: str) -> float:
        return figures.paired_ratio(f"{kind}: {above}", f"{kind}: {below}")

    bounds = {PLAIN: work.target, PEER: 1, EARLIER: work.target}
    if LIMIT in names:
        figures.add(f"{kind}: the limit, over python", limit := ratio(LIMIT, PLAIN))
        bounds[PLAIN] = work.target if limit >= work.target else 0.92 * limit
    return [(f"{kind}, over {x}", ratio(QND, x), ">=", bounds[x]) for x in names if x in bounds]


def write_photos(folder: Path, count: int) -> None:
    """Of the size of ImageNet's, and about as many bytes."""
    numbers = np.random.default_rng(0)
    for number in range(count):
        (own := folder / str(number % 10)).mkdir(exist_ok=True)
        coarse = Image.fromarray(numbers.integers(256, size=(94, 125, 3), dtype=np.uint8))
        coarse.resize((500, 375)).save(own / f"{number}.jpg", quality=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKS | EARLIER_WORKS, nargs="+")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--peer", metavar="PYTHON", help="one that has tf_keras")
    parser.add_argument("--no-limit", action="store_true", help="leave out unconnected processes")
    parser.add_argument("--earlier", metavar="PYTHON", help="only compare with this Python's qnd")
    options = parser.parse_args()
    socket.setdefaulttimeout(PATIENCE_SECONDS)
    saves = {"QND_SAVE_SECS": str(SAVE_SECONDS)}
    ours = Contender([sys.executable, "-m", "qnd.fit"], 2, env=saves | {"TURNS_SHARES": "1"})
    contenders = {PLAIN: Contender([sys.executable]), QND: ours}
    if not options.no_limit:
        contenders[LIMIT] = Contender([sys.executable], 2, is_unconnected=True)
    if options.peer:
        contenders[PEER] = Contender([options.peer], 2, env={"TF_USE_LEGACY_KERAS": "1"})
    if options.earlier:
        earlier = Contender([options.earlier, "-m", "qnd.fit"], 2, env=saves)
        contenders = {QND: ours, EARLIER: earlier}
    figures, targets = Figures(options.rounds), list[Target]()
    with tempfile.TemporaryDirectory() as photos:
        for kind in options.only or (EARLIER_WORKS if options.earlier else WORKS):
            work = (WORKS | EARLIER_WORKS)[kind]
            if kind in ("jpeg", "pydataset"):
                write_photos(Path(photos), work.batch * work.steps)
            # XLA cannot compile the peer's exchange on CPUs, and the last two add nothing on it.
            lacks_peer = kind in ("xla", "grouped", "pydataset")
            able = {x: y for x, y in contenders.items() if not (x == PEER and lacks_peer)}
            race(figures, able, kind, work, photos)
            targets += targets_of(figures, kind, work, list(able))
    figures.report(targets, options.json)


if __name__ == "__main__":
    main()
