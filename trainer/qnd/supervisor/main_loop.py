"""A task's supervisor: it runs the trainers that the leader's supervisor orders."""

import asyncio
import dataclasses
import os
import signal
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from qnd.contracts.cluster import WORKER, Cluster, find_cluster
from qnd.contracts.membership import Notice, Standing, View
from qnd.process import authentication, exits, logs, network, supervisor_link
from qnd.process.errors import QndError, StalledError, UsageError
from qnd.process.network import Address
from qnd.supervisor.membership import FollowerLink, LeaderLink
from qnd.supervisor.reports import Order, Report
from qnd.supervisor.rounds import MAX_FRUITLESS_ROUNDS, Ending, Rounds
from qnd.supervisor.trainer import TrainerLauncher, TrainerProcess
from qnd_api import exit_codes, records, variables
from qnd_api.progress import RoundLine, as_step, attempt_tag

TURN_SECONDS = 0.04
# How often the leader looks at the size that the job asks for.
SIZE_SECONDS = 0.5
NOTICE_SECONDS = 30
# A later round may take this long to begin, and this long to its first step, or three times as
# long as the first round did. Then the job gives up its pods, and all start afresh.
PATIENCE_SECONDS = 600
# For the followers to hear that the job is over.
SHUTDOWN_SECONDS = 1.0
_CANNOT_SURVIVE = (Standing.STARTING, Standing.FIXED)


def main(command: Sequence[str]) -> int:
    exits.end_start_up()
    try:
        if not command:
            raise UsageError("give the command to run: python -m qnd.host COMMAND [ARGUMENTS]")
        if sys.platform != "linux":
            raise UsageError("restartInPlace needs Linux: turn it off")
        cluster, parent = find_cluster(), os.environ.get(variables.HOST_FOLDER)
        with tempfile.TemporaryDirectory(
            prefix=supervisor_link.SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True
        ) as folder:
            launcher = TrainerLauncher(command, Path(folder))  # It passes the secret on.
            authentication.require_secret(each.host for each in cluster.addresses.values())
            return asyncio.run(_Supervisor(launcher, cluster).run())
    except ChildProcessError as error:
        exits.fail(StalledError(str(error)))
    except QndError as error:
        exits.fail(error)


class _Supervisor:
    def __init__(self, launcher: TrainerLauncher, cluster: Cluster) -> None:
        self._launcher, self._cluster = launcher, cluster
        self._task, self._id = str(cluster.task), uuid.uuid4().hex
        self._attempt = os.environ.get(variables.ATTEMPT_ID, "")
        self._trainer: TrainerProcess | None = None
        self._generation = as_step(os.environ.get(variables.GENERATION)) or 0
        # The port that it holds for its next trainer, and for the present one.
        self._port: socket.socket | None = None
        self._last_port: socket.socket | None = None
        self._offered: Address | None = None
        self._sized_at = -SIZE_SECONDS
        self._signal: int | None = None
        self._idle_since = self._noticed_at = time.monotonic()
        self._patience: float | None = None

    async def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._leave, number)
        try:
            return await (self._lead() if self._cluster.is_leader else self._follow())
        finally:
            if self._trainer:
                self._trainer.kill(is_urgent=True)

    async def _lead(self) -> int:
        cluster, link = self._cluster, LeaderLink()
        tasks = [str(task) for task in cluster.addresses] or [self._task]
        fewest = as_step(os.environ.get(variables.MIN_WORKERS))
        rounds = Rounds(tasks, leader=self._task, min_workers=fewest, generation=self._generation)
        own = cluster.addresses.get(cluster.task, Address("127.0.0.1", 0))
        if len(tasks) > 1:
            try:
                await link.listen(own)
            except OSError:
                raise cluster.port_in_use() from None
        while True:
            self._resize(rounds)
            self._look_for_steps(rounds)
            reports = link.reports | {self._task: self._report(link.own_ip or own.host)}
            line, view = rounds.line, rounds.order.view
            rounds.advance(reports, time.monotonic())
            link.send(rounds.order)
            if rounds.order.over:
                await link.until_alone(SHUTDOWN_SECONDS)
                return exit_codes.SUCCESS
            if code := self._final_code(rounds.order):
                return code
            if rounds.is_hopeless:
                raise StalledError(f"{MAX_FRUITLESS_ROUNDS} rounds in a row crashed before a step")
            self._announce(rounds, line, view)
            is_lost = rounds.ending == Ending.PEER_LOST
            self._obey(rounds.order, ", ".join(rounds.missing(reports)), is_over=is_lost)
            if self._trainer and rounds.ending == Ending.REGROUP:
                self._trainer.regroup(has_lost_a_worker=rounds.has_lost_a_worker)
            elif self._trainer and is_lost:
                self._trainer.end_without_peers()
            await link.rest(TURN_SECONDS)

    def _resize(self, rounds: Rounds) -> None:
        path, now = os.environ.get(variables.SIZE_FILE), time.monotonic()
        if not path or now - self._sized_at < SIZE_SECONDS:
            return
        self._sized_at = now
        with suppress(OSError):
            size = records.parse(Path(path).read_bytes()) or {}
            if workers := as_step(size.get("workers")):
                others = [task for task in rounds.tasks if not task.startswith(WORKER)]
                tasks = [*others, *(f"{WORKER}-{number}" for number in range(workers))]
                rounds.resize(tasks, as_step(size.get("min_workers")))

    def _announce(self, rounds: Rounds, before: RoundLine, old: View | None) -> None:
        line, view = rounds.line, rounds.order.view
        is_usual = (before.round, line.tasks, line.crashes) == (0, len(rounds.tasks), 0)
        if line != before and line.tasks and not is_usual:
            logs.line(dataclasses.replace(line, attempt=attempt_tag(self._attempt)))
        if old and view and view.number > 1 and view.addresses != old.addresses:
            logs.say(_describe_change(old, view))

    def _look_for_steps(self, rounds: Rounds) -> None:
        if (trainer := self._trainer) and trainer.round == rounds.order.round:
            waited = time.monotonic() - trainer.started_at
            if trainer.has_stepped:
                rounds.note_step()
                self._patience = self._patience or max(PATIENCE_SECONDS, 3 * waited)
            elif self._patience and waited > self._patience:
                raise StalledError(f"a restart in place brought no step in {self._patience:.0f} s")

    async def _follow(self) -> int:
        leader = self._cluster.trainers[0]
        address = self._cluster.addresses[leader]
        link = FollowerLink(address, self._generation)
        self._touch = asyncio.create_task(link.keep_in_touch())
        while not (code := self._final_code(link.order)):
            report = self._report(link.own_ip)
            if link.order and link.order.over and not report.running:
                return exit_codes.SUCCESS
            link.send(report)
            self._obey(link.order, "its turn" if link.own_ip else f"{leader} at {address}")
            await asyncio.sleep(TURN_SECONDS)
        return code

    def _leave(self, number: int) -> None:
        self._signal = number
        if self._trainer:
            self._trainer.stop(number)

    def _final_code(self, order: Order | None) -> int | None:
        """The supervisor's own exit code, once no later round can help."""
        if trainer := self._trainer:
            if (code := trainer.exit_code) is None:
                return None
            failed_to_save = self._signal and trainer.own_code and not exit_codes.is_transient(code)
            if (order and order.failed == self._id) or trainer.ran_out_of_memory or failed_to_save:
                return code
        return self._signal and exit_codes.SIGNAL_BASE + self._signal

    def _report(self, own_ip: str | None) -> Report:
        report = Report(task=self._task, supervisor=self._id, leaving=self._signal is not None)
        if trainer := self._trainer:
            running = trainer.exit_code is None
            trainer.link.hear()
            report = dataclasses.replace(
                report,
                trainer=trainer.address,
                state=trainer.link.state,
                view=trainer.view,
                round=trainer.round,
                running=running,
                exit_code=None if running else trainer.own_code,
                leaving=report.leaving or (not running and trainer.ran_out_of_memory),
            )
        if own_ip and not report.running and self._launcher.is_ready():
            report = dataclasses.replace(report, address=str(self._next_address(own_ip)))
        return report

    def _next_address(self, host: str) -> Address:
        """Each trainer has a new port, so that none is taken for an earlier one."""
        if not self._port:
            self._port = network.bind(Address(host, 0))
        self._offered = Address(host, self._port.getsockname()[1])
        return self._offered

    def _obey(self, order: Order | None, awaited: str, *, is_over: bool = False) -> None:
        """With no order, the leader's supervisor is out of reach."""
        trainer, now = self._trainer, time.monotonic()
        address = order and order.addresses.get(self._task)
        if trainer and trainer.exit_code is None:
            self._tend(trainer, order, is_over=is_over)
        elif order and address and address == str(self._offered) and not self._signal:
            self._start(order)
        if order and order.round and not _lacks_tasks(order):
            self._idle_since = self._noticed_at = now
        elif trainer and now - self._idle_since > PATIENCE_SECONDS:
            raise StalledError(f"waited {PATIENCE_SECONDS} s for {awaited}")
        elif now - self._noticed_at > NOTICE_SECONDS:
            self._noticed_at = now
            logs.say(f"waiting for {awaited}")

    def _tend(self, trainer: TrainerProcess, order: Order | None, *, is_over: bool) -> None:
        if order:
            named = order.round, order.addresses.get(self._task)
            is_kept = named == (trainer.round, trainer.address)
            trainer.view = order.view if is_kept else trainer.view
        else:
            # A newcomer that nobody can take in would keep the group standing by for ever.
            members = trainer.view.addresses.values() if trainer.view else ()
            is_member = trainer.address in members
            is_kept = is_member and trainer.link.state.standing not in _CANNOT_SURVIVE
        if not is_kept:
            trainer.kill()
        elif trainer.view:
            notice = Notice(
                task=self._task,
                view=trainer.view,
                is_over=is_over,
                is_leaving=self._signal is not None,
                crashes=order.crashes if order else 0,
            )
            trainer.link.tell(notice)
        trainer.end_if_frozen()

    def _start(self, order: Order) -> None:
        for old in (self._last_port, self._trainer and self._trainer.link):
            if old:
                old.close()
        self._last_port, self._port, self._offered = self._port, None, None
        addresses = order.addresses
        trains = order.view and self._task in order.view.tasks
        if order.view and trains and order.view.addresses.get(self._task) != addresses[self._task]:
            # A newcomer is told of its peers as they come and go.
            everyone = {str(task): str(each) for task, each in self._cluster.addresses.items()}
            addresses = everyone | {self._task: addresses[self._task]}
        self._trainer = self._launcher.start(self._task, order, addresses)


def _lacks_tasks(order: Order) -> bool:
    """Whether its members wait, and for more than newcomers that are on their way."""
    view = order.view
    if not view or view.number == 1:
        return False
    return view.tasks[0] not in order.addresses or len(order.addresses) < view.needed


def _describe_change(old: View, view: View) -> str:
    gone = [task for task, each in old.addresses.items() if view.addresses.get(task) != each]
    come = [task for task, each in view.addresses.items() if old.addresses.get(task) != each]
    news = [*(f"{task} has left" for task in gone), *(f"{task} has joined" for task in come)]
    count = f"{len(view.addresses)} of {len(view.tasks)} tasks"
    return f"{', '.join(news)}: {count} {'train on' if view.is_enough else 'wait with the state'}"
