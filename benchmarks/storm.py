"""Strikes job after job with seeded faults, and checks that each ends as it would have anyway."""

import itertools
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from faults import FAULTS, NODE_LOST_SECONDS, struck_with
from holders import Holders
from process_table import ESTABLISHED, open_files, started_at, tcp_sockets
from runs import STEADY, STEADY_FROM_KERAS, LocalRun, Run, Spec, fit_job, weights_in
from testbed import wait_until

# Of 100 steps each.
EPOCHS = 20
# Sums in another order differ in their last bits, and 2,000 steps add that up.
ROUNDING = 1e-4
# Or a job that is struck at each first step would take them all.
FAULTS_A_JOB = 60
# Longer than any back-off, and than a node's outage.
PATIENCE_SECONDS = 150
# Each crash since the last checkpoint that got further counts for backoffLimit and doubles the
# back-off. So after this many faults, the next waits for such a checkpoint.
_FAULTS_A_CHECKPOINT = 3
_POLICY = {"restartInPlace": True, "backoffLimit": 20, "nodeLostSeconds": NODE_LOST_SECONDS}
_DATA = "examples/data/fashion-mnist"
_SAVES = ["--save_checkpoints_secs=1", "--min_eval_frequency=0"]

TRAINING, SAVE = "in training", "in a save"
REGROUP, PREPARING, COPY = "in a regroup", "as a newcomer prepares", "in a state copy"
_CALM = {TRAINING: 2, SAVE: 2}
_RECOVERING = {REGROUP: 2, PREPARING: 3, COPY: 3}
# The share of the faults at a newcomer's moments that strike the newcomer.
_AT_NEWCOMER = 0.6
# A supervisor's turn is 0.04 s, and a new ring needs a few.
_REGROUP_SECONDS = 0.15


@dataclass(frozen=True)
class Kind:
    name: str
    spec: Spec
    # None on parameter servers, where training is asynchronous and all start again at a fault.
    expected: list[float] | None


def _example(name: str, *flags: str) -> Spec:
    files = [f"--train_file={_DATA}/train-*", f"--eval_file={_DATA}/eval-*"]
    roles = {"ps": {"replicas": 1}, "worker": {"replicas": 1}}
    return {
        "command": ["python", f"examples/{name}.py"],
        "args": [*files, *_SAVES, *flags],
        **roles,
    }


def _kinds() -> list[Kind]:
    def fit(*flags: str, **worker: int) -> Spec:
        spec = fit_job(EPOCHS, *flags, **worker)
        return spec | {"env": [*spec["env"], {"name": "QND_SAVE_SECS", "value": "0"}]}

    flags = ["--seed=1", "--batch_size=16", f"--train_steps={100 * EPOCHS}", *_SAVES]
    mirrored = {"command": ["python", STEADY_FROM_KERAS.name], "args": flags}
    all_reduce: Spec = {**mirrored, "worker": {"replicas": 1}}
    with ThreadPoolExecutor() as pool:
        calm, plain = pool.submit(_calm_result, all_reduce), _plain_result()
    # Survivors would else use the CPU that a newcomer needs, and finish the job in a few faults.
    paced = "--step-secs=0.03"
    small = ("--batch_size=8", "--filters=4", "--train_steps=150")
    fits = [
        Kind("fit, some workers needed", fit(paced, replicas=2, minReplicas=1), plain),
        Kind("fit, all workers needed", fit(replicas=2), plain),
        Kind("fit, no worker needed", fit(paced, replicas=1, minReplicas=0), plain),
        Kind("Keras by all-reduce", all_reduce, calm.result()),
    ]
    # Half as often, since each of their faults costs the start of all tasks.
    return [
        *fits,
        Kind("graph on ps", _example("mnist_simple", "--train_steps=1500"), None),
        *fits,
        Kind("Keras on ps", _example("fashion_keras", *small), None),
    ]


def _plain_result() -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(STEADY), f"--epochs={EPOCHS}"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return list(json.loads(Path(folder, "result.json").read_text()))


def _calm_result(spec: Spec) -> list[float]:
    """In qnd's own loop the order of the rows depends on the tasks, so one task would differ."""
    with tempfile.TemporaryDirectory() as folder, closing(LocalRun(spec, Path(folder))) as job:
        if (ending := wait_until(job.ending, "the undisturbed job")) != "Succeeded":
            raise RuntimeError((job.folder / "log").read_text() + ending)
        return weights_in(job.final_output())


class Storm:
    def __init__(self, start: Callable[[Spec], Run], mix: Mapping[str, int], poll: float) -> None:
        self._start, self._mix, self._poll = start, mix, poll
        self._left: deque[str] = deque()
        self._deadline = 0.0
        self._recoveries: dict[str, list[float]] = defaultdict(list)
        self._moments: Counter[str] = Counter()
        self._by_kind: dict[str, Counter[str]] = defaultdict(Counter)
        self._errors: dict[str, list[float]] = defaultdict(list)
        self._failures: list[str] = []

    def blow(self, *, faults: int, minutes: float, seed: int, jobs_at_once: int) -> bool:
        """Returns whether every job ended well. At a limit, those under way run to their end."""
        self._deadline, rng = time.monotonic() + 60 * minutes, random.Random(seed)
        while len(self._left) < faults:
            hundred = [name for name, share in self._mix.items() for _ in range(share)]
            self._left += rng.sample(hundred, min(len(hundred), faults - len(self._left)))
        kinds = itertools.cycle(_kinds())

        def keep_striking(own_seed: float) -> None:
            own = random.Random(own_seed)
            while not self._is_over():
                self._see_through(next(kinds), own)

        try:
            with ThreadPoolExecutor(jobs_at_once) as pool:
                try:
                    list(pool.map(keep_striking, [rng.random() for _ in range(jobs_at_once)]))
                finally:
                    self._deadline = 0
        finally:
            self._report()
        return not self._failures

    def _is_over(self) -> bool:
        return not self._left or time.monotonic() > self._deadline

    def _see_through(self, kind: Kind, rng: random.Random) -> None:
        counts = self._by_kind[kind.name]
        with closing(self._start(kind.spec | {"runPolicy": _POLICY})) as job:
            aim = _Aim(job, rng, self._poll, survives=kind.expected is not None)
            try:
                self._strike(job, aim, counts)
                aim.await_end()
                troubles = self._judge(job, kind)
            except TimeoutError as error:
                troubles = [f"Hung: {error}"]
            if troubles:
                job.keep_logs()
        troubles += job.left_behind()
        counts.update(jobs=1, ports=len(job.ports))
        if kind.expected:
            holders = aim.holders
            counts.update(rounds=holders.rounds, needless=holders.needless_rounds)
            counts.update(dropped=holders.dropped)
        ending = "; ".join(troubles) or "Succeeded"
        print(f"{job.name}, {kind.name}: {ending}; {self._moments.total()} faults", flush=True)
        if troubles:
            self._failures.append(f"{job.folder}, {kind.name}: {ending}")
        elif kind.expected and aim.holders.needless_rounds + aim.holders.dropped:
            print(f"  a survivor was started again: see {job.folder}/log", flush=True)
        else:
            shutil.rmtree(job.folder)

    def _judge(self, job: Run, kind: Kind) -> list[str]:
        if (ending := job.ending()) != "Succeeded":
            return [str(ending).strip()]
        output = job.final_output()
        unfinished = [f"Left {path}" for path in output.rglob("unfinished*")]
        if unfinished or not kind.expected:
            return unfinished
        result = weights_in(output)
        if len(result) != len(kind.expected):
            return [f"Has {len(result)} numbers in its result, not {len(kind.expected)}"]
        errors = [abs(a - b) for a, b in zip(result, kind.expected, strict=True)]
        self._errors[kind.name].append(max(errors))
        # Not by the largest, which may hide a NaN.
        return [] if all(x <= ROUNDING for x in errors) else [f"Differs by {max(errors):.2g}"]

    def _strike(self, job: Run, aim: "_Aim", counts: Counter[str]) -> None:
        last, count = "", 0
        while count < FAULTS_A_JOB:
            moment = aim.await_moment()
            if last and aim.recovered_at:
                self._recoveries[last].append(aim.recovered_at - aim.struck_at)
            if job.ending() or self._is_over():
                return
            if aim.strike(fault := self._left.popleft(), moment):
                last, count = fault, count + 1
                self._moments[moment] += 1
                counts["faults"] += 1
            else:
                last = ""
                self._left.append(fault)

    def _report(self) -> None:
        print("\nfrom a fault until all tasks train again, unless another fault came first")
        for fault, seconds in sorted(self._recoveries.items()):
            spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
            print(f"{fault:20} {len(seconds):4}  {statistics.median(seconds):5.1f} s  ({spread})")
        moments = ", ".join(f"{count} {moment}" for moment, count in self._moments.items())
        print(f"\n{self._moments.total()} faults: {moments}\n{_LEGEND}")
        columns = ("jobs", "faults", "rounds", "needless", "dropped", "ports")
        print(f"{'':26}", *(f"{each:>8}" for each in (*columns, "differs")))
        for name, counts in self._by_kind.items():
            cells = (f"{counts.get(each, ''):>8}" for each in columns)
            errors = self._errors.get(name)
            print(f"{name:26}", *cells, f"{max(errors):8.2g}" if errors else "")
        passed = "every job succeeded, and left no process, port, pod or temporary file"
        print(*self._failures or [passed], sep="\n")


_LEGEND = """
A state copy lasts as long as a newcomer has a connection to a peer and has not joined.
rounds    times that all trainers started again, and took a step
needless  those of them in which a trainer had the state, and no fault had struck it
dropped   such trainers that were replaced while the others went on
ports     listening sockets that were seen, and looked for after the job's end
differs   from plain python's weights and History; by all-reduce, from the job's without faults
"""


class _Aim:
    """Chooses the moments and the victims of one job's faults."""

    def __init__(self, job: Run, rng: random.Random, poll: float, *, survives: bool) -> None:
        self._job, self._rng, self._poll, self._survives = job, rng, poll, survives
        self.holders = Holders(job)
        self.struck_at = 0.0
        self.recovered_at: float | None = None
        self._struck: set[psutil.Process] = set()
        self._last_struck = dict.fromkeys(job.tasks, 0.0)
        self._checkpoint, self._unsaved_faults = 0, 0

    def await_moment(self) -> str:
        """The one that has come, which is training if the chosen one was missed."""
        self.recovered_at = None
        if (saved := self._last_checkpoint()) > self._checkpoint:
            self._checkpoint, self._unsaved_faults = saved, 0
        may_follow = self.struck_at and self._unsaved_faults < _FAULTS_A_CHECKPOINT
        moments = _CALM | (_RECOVERING if may_follow else {})
        if time.time() - self.struck_at > _REGROUP_SECONDS:  # The fault itself took longer.
            moments.pop(REGROUP, None)
        if not self._survives:
            moments.pop(COPY, None)
        (moment,) = self._rng.choices(list(moments), list(moments.values()))
        if moment == REGROUP:
            time.sleep(self._rng.uniform(0, _REGROUP_SECONDS))
            return moment
        if moment == PREPARING:
            self._await(lambda: self._newcomers() or self._is_whole(), "a new trainer")
            time.sleep(self._rng.uniform(0, 1))
            if self._newcomers():
                return moment
        if moment == COPY and self._await_copy():
            return moment
        self._await(self._is_whole, "all tasks to train")
        self.recovered_at = time.time() if self.struck_at and not self._job.ending() else None
        self._job.note_ports()
        if self._unsaved_faults >= _FAULTS_A_CHECKPOINT:
            self._await(lambda: self._last_checkpoint() > self._checkpoint, "a further checkpoint")
        time.sleep(self._rng.uniform(0, 0.1))
        return SAVE if moment == SAVE and self._await_save() else TRAINING

    def strike(self, fault: str, moment: str) -> bool:
        job, rng = self._job, self._rng
        holders, trainers = self.holders.look(), job.trainers()
        # Else it would mostly be the last holder, and the job would go back to its checkpoint.
        at_newcomer = moment in (PREPARING, COPY) and rng.random() < _AT_NEWCOMER

        def rank(task: str) -> tuple[bool, float]:
            # A task that dies again and again is held back, and the storm would idle.
            return at_newcomer and task in holders, self._last_struck[task] + rng.uniform(0, 8)

        for task in sorted(job.tasks, key=rank):
            if trainers.get(task) in self._struck and moment == REGROUP:  # It is dying anyway.
                continue
            victims, began = struck_with(fault, job, task), time.time()
            if FAULTS[fault](job, task):
                job.log(f"FAULT {fault} {task} {moment}", began)
                for victim in trainers.keys() & set(victims):
                    self.holders.note_struck(victim, trainers[victim], began)
                    self._struck.add(trainers[victim])
                self.struck_at = self._last_struck[task] = began
                self._unsaved_faults += 1
                return True
        return False

    def await_end(self) -> None:
        while not self._job.ending():
            self._await_step_after(self._last_step())

    def _await_step_after(self, step: int) -> None:
        self._await(lambda: self._last_step() > step, "a step or the job's end")

    def _await(self, condition: Callable[[], object], what: str) -> None:
        def has_come() -> object:
            has_ended = self._job.ending()
            self.holders.look()
            return has_ended or condition()

        wait_until(has_come, what, timeout=PATIENCE_SECONDS, poll=self._poll)

    def _last_step(self) -> int:
        return max((line.step for _, line in self._job.steps), default=0)

    def _last_checkpoint(self) -> int:
        return max((line.checkpoint or 0 for _, line in self._job.steps), default=0)

    def _newcomers(self) -> list[psutil.Process]:
        holders = self.holders.look()
        found = [x for task, x in self._job.trainers().items() if task not in holders]
        return [each for each in found if each not in self._struck]

    def _is_whole(self) -> bool:
        job = self._job
        trainers = self.holders.look() if self._survives else job.trainers()
        if len(trainers) < len(job.tasks) or not job.steps:
            return False
        # A victim that saves as it ends, or is frozen, is still there. Few get over their fault.
        is_dying = self._struck & set(trainers.values()) and time.time() < self.struck_at + 10
        since = max(self.struck_at, *map(started_at, trainers.values()))
        return not is_dying and job.steps[-1][0] > since

    def _await_copy(self) -> bool:
        """A newcomer's first questions are answered at once, so it takes two looks in a row."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        held, checked = set[str](), set[str]()
        while time.monotonic() < deadline and not (self._job.ending() or self._is_whole()):
            families = [self._job.family(each) for each in self._newcomers()]
            for _ in range(10):
                files = (name for pids in families for x in pids for name in open_files(x))
                before, held = held, {name for name in files if name.startswith("socket")}
                # The kernel's table is slow to read, so only for a socket that is new.
                if lasting := before & held - checked:
                    checked |= lasting
                    linked = (x for pids in families for x in tcp_sockets(pids, ESTABLISHED))
                    if lasting & set(linked) and self.holders.look() and self._newcomers():
                        return True
                time.sleep(0.015)
        return False

    def _await_save(self) -> bool:
        output, deadline = self._job.output(), time.monotonic() + 5
        while output and time.monotonic() < deadline:
            with suppress(OSError):
                if any(any(output.glob(f"{at}unfinished-*")) for at in ("", "fit/call-1/")):
                    return True
            time.sleep(0.004)
        return False
