"""The process that runs the script, as its parent forks it, signals it and waits for it."""

import json
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from qnd.process import children, supervisor_link
from qnd_api import exit_codes

PASSED_ON = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class ScriptProcess:
    """Made in both processes. `pid` is 0 in the child."""

    def __init__(self) -> None:
        # The signal by which the parent was told to stop before the script had ended.
        self.stopped_by: int | None = None
        self._code: int | None = None
        reader, writer = os.pipe()
        self.pid = children.fork()
        self._pipe = writer if self.pid else reader
        os.close(reader if self.pid else writer)
        if self.pid:
            supervisor_link.note_script(self.pid)

    def await_start(self) -> Any:
        """In the child: what the parent has given `run`."""
        with open(self._pipe, "rb") as pipe:
            if not (message := pipe.read()):
                os._exit(exit_codes.FAILURE)
        return json.loads(message)

    def run(self, message: Any, on_stop: Callable[[int], None]) -> int:
        """Let it start. Returns its exit code, or the signal that has killed it, negated."""

        def stop(number: int, _: FrameType | None) -> None:
            if self._code is None:
                # Whoever presses Ctrl-C twice does not want to wait.
                is_urgent = self.stopped_by == number == signal.SIGINT
                on_stop(number)
                self.stopped_by = number
                # A terminal has sent it the SIGINT as well, and it must not count two.
                self._signal(signal.SIGKILL if is_urgent else signal.SIGTERM)

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        for number in PASSED_ON:
            signal.signal(number, lambda each, _: self._signal(each))
        with suppress(BrokenPipeError), open(self._pipe, "w") as pipe:
            json.dump(message, pipe)
        # As a container's first process, it also gets the orphans.
        while (ended := os.wait())[0] != self.pid:
            pass
        self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self._code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
