"""The loop of `qnd run`: observe the processes, plan, act."""

import asyncio
import contextlib
import signal
import threading
from datetime import UTC, datetime
from pathlib import Path

from qnd_api.job import TFQndJob
from qnd_api.planner import Plan, plan
from qnd_api.status import JobStatus, Phase
from qnd_api.tasks import TaskId
from qnd_client.local.processes import TaskProcess
from qnd_client.local.programs import ForkServers, LocalResources, program_of
from qnd_client.merged_log import MergedLog


class ControlLoop:
    def __init__(
        self,
        job: TFQndJob,
        here: LocalResources,
        merged_log: MergedLog,
        *,
        scratch: Path,
        folder: Path,
    ) -> None:
        self._job, self._here, self._merged_log = job, here, merged_log
        self._scratch, self._folder = scratch, folder
        self._servers = ForkServers(scratch=scratch, folder=folder)
        self._processes: dict[str, TaskProcess] = {}
        self._changed = asyncio.Event()
        self.interrupted_by: int | None = None
        self.loop: asyncio.AbstractEventLoop

    def interrupt_soon(self, number: int) -> None:
        with contextlib.suppress(RuntimeError):  # It has just ended.
            self.loop.call_soon_threadsafe(self._interrupt, number)

    async def run(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ():
            self.loop.add_signal_handler(number, self._interrupt, number)
        try:
            while not self._is_over():
                self._changed.clear()
                now = datetime.now(UTC)
                decided = plan(self._job, [p.state for p in self._processes.values()], now)
                self._announce(self._job.status, decided.status)
                self._job.status = decided.status
                await self._act(decided)
                timeout = (decided.wake_at - now).total_seconds() if decided.wake_at else None
                if not self._is_over():
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), timeout)
        finally:
            self._kill_all()
            self._servers.close()

    def _is_over(self) -> bool:
        status = self._job.status
        at_rest = status.ended or status.phase == Phase.SUSPENDED
        return at_rest and all(process.state.exited for process in self._processes.values())

    async def _act(self, decided: Plan) -> None:
        for state in decided.stop:
            self._processes[state.uid].stop()
        # Nothing has run since the plan was made, so the planner has read their last words.
        for uid, process in list(self._processes.items()):
            if process.state.exited and process.state.stopping:
                del self._processes[uid]
                self._changed.set()
        for task in decided.start:
            await self._start(task)

    async def _start(self, task: TaskId) -> None:
        result_file = self._scratch / f"{task.name}.json"
        program = program_of(self._job, task, self._here, result_file=result_file)
        process = TaskProcess(
            task,
            attempt=self._job.status.attempt,
            leads=task == self._job.spec.leader,
            result_file=result_file,
            on_line=self._show,
            on_change=self._changed.set,
        )
        self._processes[process.state.uid] = process
        await process.start(self._servers.serve(program), cwd=self._folder)

    def _show(self, task: TaskId, line: str) -> None:
        self._merged_log.relay(task.name, line)
        if self._merged_log.is_closed and not self.interrupted_by:
            self._interrupt(signal.SIGPIPE)

    def _announce(self, old: JobStatus, new: JobStatus) -> None:
        if new.restarts > old.restarts:
            alone = "in place" if new.planner_state.crashes != old.planner_state.crashes else "it"
            whom = "all tasks" if new.attempt > old.attempt else alone
            self._merged_log.say(f"{new.restart_cause}; restarting {whom}")

    def _interrupt(self, number: int) -> None:
        if self.interrupted_by or self._job.status.ended:
            self._kill_all()
            return
        self.interrupted_by = number
        self._merged_log.say("saving and stopping; press Ctrl-C again to stop at once")
        self._job.spec.suspend = True
        self._changed.set()

    def _kill_all(self) -> None:
        for process in self._processes.values():
            process.kill()
