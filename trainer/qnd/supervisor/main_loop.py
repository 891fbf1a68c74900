"""A task's supervisor: it runs a trainer for each round that the leader's supervisor orders."""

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
from pathlib import Path

from qnd.contracts.cluster import Cluster, find_cluster
from qnd.process import exits, logs, supervisor_link
from qnd.process.errors import QndError, StalledError, UsageError
from qnd.process.network import Address
from qnd.supervisor.membership import FollowerLink, LeaderLink
from qnd.supervisor.rounds import MAX_FRUITLESS_ROUNDS, Ending, Order, Report, Rounds
from qnd.supervisor.trainer import TrainerLauncher, TrainerProcess
from qnd_api import exit_codes, variables
from qnd_api.progress import as_step, attempt_tag

TURN_SECONDS = 0.04
NOTICE_SECONDS = 30
# A later round may take this long to begin, and this long to its first step, or three times as
# long as the first round did. Then the job gives up its pods, and all start afresh.
PATIENCE_SECONDS = 600
# For the followers to hear that the job is over.
SHUTDOWN_SECONDS = 1.0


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
            return asyncio.run(_Supervisor(TrainerLauncher(command, Path(folder)), cluster).run())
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
        self._port: socket.socket | None = None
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
        cluster = self._cluster
        tasks = [str(task) for task in cluster.addresses] or [self._task]
        fewest = as_step(os.environ.get(variables.MIN_WORKERS))
        rounds = Rounds(tasks, leader=self._task, min_workers=fewest)
        link = LeaderLink(set(tasks) - {self._task}, self._attempt)
        if len(tasks) > 1:
            try:
                await link.listen(cluster.addresses[cluster.task])
            except OSError:
                raise cluster.port_in_use() from None
        while True:
            self._look_for_steps(rounds)
            reports, line = link.reports | {self._task: self._report(link.own_ip)}, rounds.line
            rounds.advance(reports, time.monotonic())
            link.send(rounds.order)
            if rounds.order.over:
                await link.until_alone(SHUTDOWN_SECONDS)
                return exit_codes.SUCCESS
            if code := self._final_code(rounds.order):
                return code
            if rounds.is_hopeless:
                raise StalledError(f"{MAX_FRUITLESS_ROUNDS} rounds in a row crashed before a step")
            if rounds.line != line and (rounds.line.round > 1 or rounds.line.tasks < len(tasks)):
                logs.line(dataclasses.replace(rounds.line, attempt=attempt_tag(self._attempt)))
            self._obey(rounds.order, ", ".join(rounds.missing(reports)))
            if self._trainer and rounds.ending == Ending.REGROUP:
                self._trainer.regroup(has_lost_a_worker=rounds.has_lost_a_worker)
            elif self._trainer and rounds.ending == Ending.PEER_LOST:
                self._trainer.end_without_peers()
            await asyncio.sleep(TURN_SECONDS)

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
        generation = as_step(os.environ.get(variables.GENERATION)) or 0
        link = FollowerLink(address, self._attempt, generation)
        self._touch = asyncio.create_task(link.keep_in_touch())
        while not (code := self._final_code(link.order)):
            report = self._report(link.own_ip)
            if link.order.over and not report.running:
                return exit_codes.SUCCESS
            link.send(report)
            self._obey(link.order, "a round" if link.own_ip else f"{leader} at {address}")
            await asyncio.sleep(TURN_SECONDS)
        return code

    def _leave(self, number: int) -> None:
        self._signal = number
        if self._trainer:
            self._trainer.stop(number)

    def _final_code(self, order: Order) -> int | None:
        """The supervisor's own exit code, once no later round can help."""
        if trainer := self._trainer:
            if (code := trainer.exit_code) is None:
                return None
            failed_to_save = self._signal and trainer.own_code and not exit_codes.is_transient(code)
            if order.failed == self._id or trainer.ran_out_of_memory or failed_to_save:
                return code
        return self._signal and exit_codes.SIGNAL_BASE + self._signal

    def _report(self, own_ip: str | None) -> Report:
        report = Report(task=self._task, supervisor=self._id, leaving=self._signal is not None)
        if trainer := self._trainer:
            running = trainer.exit_code is None
            report = dataclasses.replace(
                report,
                round=trainer.round,
                running=running,
                exit_code=None if running else trainer.own_code,
                leaving=report.leaving or (not running and trainer.ran_out_of_memory),
            )
        if own_ip and not report.running and self._launcher.is_ready():
            report = dataclasses.replace(report, address=str(self._next_address(own_ip)))
        return report

    def _next_address(self, ip: str) -> Address:
        """Each round has new ports, so that a trainer of an earlier one cannot join it."""
        if self._port is None or self._port.getsockname()[0] != ip:
            self._port = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
            # While it does not listen, it keeps the port from all but the trainer.
            self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._port.bind((ip, 0))
        return Address(ip, self._port.getsockname()[1])

    def _obey(self, order: Order, awaited: str) -> None:
        trainer, now = self._trainer, time.monotonic()
        is_wanted = order.includes(self._task, self._id) and not self._signal
        if trainer and trainer.exit_code is None:
            self._idle_since = self._noticed_at = now
            if trainer.round != order.round:
                trainer.kill()
            trainer.end_if_frozen()
        elif is_wanted and not (trainer and trainer.round == order.round):
            self._last_port, self._port = self._port, None
            self._trainer = self._launcher.start(self._task, order)
        elif order.round:
            self._idle_since = self._noticed_at = now
        elif trainer and now - self._idle_since > PATIENCE_SECONDS:
            raise StalledError(f"waited {PATIENCE_SECONDS} s for {awaited}")
        elif now - self._noticed_at > NOTICE_SECONDS:
            self._noticed_at = now
            logs.say(f"waiting for {awaited}")
