"""One task as a process group, seen the way the planner sees a pod."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import subprocess
import uuid
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from qnd_api import exit_codes, variables
from qnd_api.line_buffer import LineBuffer
from qnd_api.progress import FIELDS, read_report
from qnd_api.result import MAX_BYTES, Result
from qnd_api.tasks import TaskId, TaskState
from qnd_client.local import reaper
from qnd_client.local.programs import Program

TAIL_LINES = 30


class TaskProcess(asyncio.SubprocessProtocol):
    def __init__(
        self,
        task: TaskId,
        *,
        attempt: int,
        leads: bool,
        result_file: Path,
        on_line: Callable[[TaskState, str], None],
        on_change: Callable[[], None],
    ) -> None:
        uid = uuid.uuid4().hex
        self.state = TaskState(id=task, uid=uid, attempt=attempt, leads=leads, node="localhost")
        self.tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._result_file, self._on_line, self._on_change = result_file, on_line, on_change
        self._transport: asyncio.SubprocessTransport | None = None
        self._lines = LineBuffer()
        self._grace, self._attempt_id = timedelta(), ""

    async def start(self, program: Program, *, cwd: Path) -> None:
        argv, self._grace = program.argv, program.grace
        self._attempt_id = program.env[variables.ATTEMPT_ID]
        self._result_file.unlink(missing_ok=True)
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self,
                *reaper.command(argv),
                env=program.env,
                pass_fds=program.descriptors,
                cwd=cwd,
                stdin=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # Out of the terminal's reach, so that Ctrl-C stops the tasks in our order.
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            self._record_exit(reaper.START_ERROR, Result(error=f"cannot run {argv[0]}: {why}"))

    def stop(self) -> None:
        self.state = dataclasses.replace(self.state, stop_deadline=datetime.now(UTC) + self._grace)
        self._signal(signal.SIGTERM)
        asyncio.get_running_loop().call_later(self._grace.total_seconds(), self.kill)
        self._on_change()

    def kill(self) -> None:
        if self._transport and (lifeline := self._transport.get_pipe_transport(0)):
            lifeline.close()

    def _signal(self, number: int) -> None:
        if self._transport and not self.state.exited:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._transport.get_pid(), number)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport
        self.state = dataclasses.replace(self.state, started=True)
        self._on_change()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        for line in self._lines.feed(data):
            self._take_line(line)

    def process_exited(self) -> None:
        # For a reaper that was killed, or that is not on Linux. That closes the pipe too, unless
        # a child has left the group.
        self._signal(signal.SIGKILL)
        assert self._transport is not None
        asyncio.get_running_loop().call_later(1, self._transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        for line in self._lines.finish():
            self._take_line(line)
        assert self._transport is not None
        code = self._transport.get_returncode() or 0
        self._transport.close()
        words = ""
        with contextlib.suppress(OSError), self._result_file.open("rb") as file:
            words = file.read(MAX_BYTES).decode(errors="replace")
        result = Result.decode(words or ("\n".join(self.tail) if code else ""))
        self._record_exit(exit_codes.as_in_a_shell(code), result)

    def _take_line(self, line: str) -> None:
        self.tail.append(line[:MAX_BYTES])
        self._on_line(self.state, line)
        if report := read_report(line, self._attempt_id):
            news: dict[str, Any] = {FIELDS[type(report)]: report}
            self.state = dataclasses.replace(self.state, **news)
            self._on_change()

    def _record_exit(self, code: int, result: Result) -> None:
        now = datetime.now(UTC)
        self.state = dataclasses.replace(self.state, exit_code=code, exited_at=now, result=result)
        self._on_change()
