"""Runs programs through a fork server, which has imported TensorFlow once. It needs Linux.

Each program has a connection to the server. The request goes one way as a line of JSON, and the
process id and later the exit code come back as a line each. Closing it ends the program's group.
"""

import importlib.util
import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

_ENDED = "the process that imports TensorFlow and forks the trainer has ended"


class Child:
    """A program that leads a session and a process group. Its methods are `subprocess.Popen`'s.

    Whatever is left of the group is killed once its exit has been seen, as in a container.
    """

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self._connection, self.pid = connection, pid
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if (code := self.poll(timeout)) is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout or 0)
        return code

    def send_signal(self, number: int) -> None:
        # The server reaps it only after the connection has closed, so the id is still its own.
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def poll(self, timeout: float | None = 0) -> int | None:
        if self.returncode is None and _is_readable(self._connection, timeout):
            code = _read_number(self._connection)
            # The kernel kills the programs of a server that has died.
            self.returncode = -signal.SIGKILL if code is None else code
            self._connection.close()
        return self.returncode


class ForkServer:
    """The server and all its programs end when all who hold it have closed it, or have ended.

    A program is forked if its environment agrees with the server's in all that is read at import.
    Otherwise it is started afresh, so it behaves the same either way.
    """

    def __init__(self, control: socket.socket, process: "subprocess.Popen[bytes] | None") -> None:
        self._control, self._process = control, process
        self._knock: socket.socket | None = None
        self._has_answered = False

    @classmethod
    def start(
        cls,
        env: Mapping[str, str],
        *,
        cwd: Path | None = None,
        under: Callable[[list[str]], list[str]] = list,
    ) -> Self:
        """`under` gives a command that runs the server's."""
        package = importlib.util.find_spec("qnd")
        assert package
        assert package.origin
        boot = Path(package.origin).parent / "supervisor/boot.py"
        control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                under([sys.executable, str(boot), str(theirs.fileno())]),
                env=env,
                cwd=cwd,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Out of the terminal's reach: the caller decides what Ctrl-C stops.
                start_new_session=True,
            )
        return cls(control, process)

    @classmethod
    def inherited(cls, descriptor: int) -> Self:
        """Another process has started it, and has handed its `fileno` down."""
        os.set_inheritable(descriptor, False)
        return cls(socket.socket(fileno=descriptor), None)

    def fileno(self) -> int:
        return self._control.fileno()

    def is_ready(self) -> bool:
        """Whether it has finished its imports. Raises if it has ended."""
        if self._knock is None:
            self._knock = self._connect()
        if not self._has_answered and _is_readable(self._knock, 0):
            self._has_answered = _read_number(self._knock) is not None
        # The server sends nothing here, so only its end makes it readable.
        if _is_readable(self._control, 0):
            raise ChildProcessError(_ENDED)
        return self._has_answered

    def run(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str],
        cwd: str | os.PathLike[str],
        stdio: tuple[int, int, int],
    ) -> Child:
        """Any command. The first call waits for the import. One that cannot run exits 127."""
        request = {"argv": list(argv), "env": dict(env), "cwd": os.path.abspath(cwd)}
        connection = self._connect(*stdio)
        with suppress(ConnectionError):
            connection.sendall(json.dumps(request).encode() + b"\n")
            if (pid := _read_number(connection)) is not None:
                return Child(connection, pid)
        connection.close()
        raise ChildProcessError(f"cannot start {argv[0]}: {_ENDED}")

    def _connect(self, *stdio: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._control, [b"+"], [theirs.fileno(), *stdio])
        return ours

    def close(self) -> None:
        for sock in filter(None, (self._control, self._knock)):
            sock.close()
        if self._process:
            self._process.communicate()


def _is_readable(connection: socket.socket, timeout: float | None) -> bool:
    watch = select.poll()
    watch.register(connection, select.POLLIN)
    return bool(watch.poll(None if timeout is None else 1000 * timeout))


def _read_number(connection: socket.socket) -> int | None:
    # With no buffer, so that the connection stays readable while a line is left.
    line = b""
    with suppress(ConnectionError):
        while (byte := connection.recv(1)) not in (b"\n", b""):
            line += byte
    return int(line) if line else None
