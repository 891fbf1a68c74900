"""The loop of `qnd run`: observe the processes, plan, act."""

import asyncio
import contextlib
from datetime import UTC, datetime
from pathlib import Path

from qnd_api import run_marks
from qnd_api.errors import Error
from qnd_api.job import TFQndJob
from qnd_api.planner import Plan, plan
from qnd_api.status import JobStatus, Phase
from qnd_api.tasks import TaskId
from qnd_client.local import records
from qnd_client.local.processes import TaskProcess
from qnd_client.local.programs import ForkServers, LocalResources, program_of
from qnd_client.local.records import Record
from qnd_client.local.run_log import RunLog


class ControlLoop:
    def __init__(
        self, job: TFQndJob, record: Record, here: LocalResources, log: RunLog, *, scratch: Path
    ) -> None:
        """`job` is the record's, as it runs here."""
        self._job, self._record, self._here, self._log = job, record, here, log
        self._scratch, self._folder = scratch, record.settings.workdir
        self._servers = ForkServers(scratch=scratch, folder=self._folder)
        self._is_stored = True
        self._processes: dict[str, TaskProcess] = {}
        self._changed = asyncio.Event()
        self.interrupted_by: int | None = None
        self.loop: asyncio.AbstractEventLoop

    def interrupt_soon(self, number: int) -> None:
        with contextlib.suppress(RuntimeError):  # It has just ended.
            self.loop.call_soon_threadsafe(self._interrupt, number)

    async def run(self) -> None:
        try:
            while not self._is_over():
                self._changed.clear()
                decided = self._plan(now := datetime.now(UTC))
                self._announce(self._job.status, decided.status)
                self._store(decided.status)
                await self._act(decided)
                timeout = (decided.wake_at - now).total_seconds() if decided.wake_at else None
                if not self._is_over():
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), timeout)
            if self._job.status.ended:  # Or it would still count the last task to exit as running.
                self._store(self._plan(datetime.now(UTC)).status)
        finally:
            self._kill_all()
            self._servers.close()

    def _plan(self, now: datetime) -> Plan:
        tasks = [process.state for process in self._processes.values()]
        return plan(self._job, tasks, now, siblings=self._siblings)

    def _siblings(self) -> list[TFQndJob]:
        own = self._record
        return [each.job for each in records.of_sweep(own) if each.folder != own.folder]

    def _store(self, status: JobStatus) -> None:
        self._job.status = status
        if self._is_stored and status == self._record.job.status:
            return
        self._record.job.status = status.model_copy(deep=True)
        try:
            self._record.save()
        except Error as error:
            if self._is_stored:
                self._log.show(f"warning: the job's status is not up to date: {error.message}")
            self._is_stored = False
        else:
            self._is_stored = True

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
            on_line=self._log.relay,
            on_change=self._changed.set,
        )
        self._processes[process.state.uid] = process
        await process.start(self._servers.serve(program), cwd=self._folder)

    def _announce(self, old: JobStatus, new: JobStatus) -> None:
        if new.restarts > old.restarts:
            alone = "in place" if new.planner_state.crashes != old.planner_state.crashes else "it"
            whom = "all tasks" if new.attempt > old.attempt else alone
            self._log.say(f"{new.restart_cause}; restarting {whom}")

    def _interrupt(self, number: int) -> None:
        if self.interrupted_by or self._job.status.ended:
            self._kill_all()
            return
        self.interrupted_by = number
        self._log.show("saving and stopping; press Ctrl-C again to stop at once")
        with contextlib.suppress(OSError):
            run_marks.mark(run_marks.STOPPING, self._here.marks)
        self._job.spec.suspend = True
        self._changed.set()

    def _kill_all(self) -> None:
        for process in self._processes.values():
            process.kill()
