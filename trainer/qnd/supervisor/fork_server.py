"""The fork server's loop: a child for each request, and its exit code for whoever asked."""

import ctypes
import json
import os
import selectors
import signal
import socket
from contextlib import suppress
from dataclasses import dataclass

_PR_SET_PDEATHSIG = 1
_STREAMS = 3
_ENDED = os.WEXITED | os.WNOHANG | os.WNOWAIT


@dataclass(frozen=True, kw_only=True)
class Request:
    argv: list[str]
    env: dict[str, str]
    cwd: str


def serve(control: socket.socket) -> Request | None:
    """Returns in each child with its request, and in the server once `control` has closed."""
    server = os.getpid()
    children: dict[socket.socket, int] = {}
    told: set[int] = set()
    wakeup_reader, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # Not epoll, whose set a child would share.
    selector = selectors.PollSelector()
    for sock in (control, wakeup_reader):
        selector.register(sock, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is wakeup_reader:
                wakeup_reader.recv(4096)
                _tell_of_exits(children, told)
            elif key.fileobj is not control:
                selector.unregister(key.data)
                told.discard(children[key.data])
                _end(key.data, children.pop(key.data))
            elif descriptors := socket.recv_fds(control, 1, 1 + _STREAMS)[1]:
                connection, stdio = socket.socket(fileno=descriptors[0]), descriptors[1:]
                if not (line := _read_request(connection, stdio)):
                    continue
                if pid := os.fork():
                    for stream in stdio:
                        os.close(stream)
                    children[connection] = pid
                    selector.register(connection, selectors.EVENT_READ, connection)
                    continue
                _become_a_process(server, stdio)
                try:
                    connection.sendall(b"%d\n" % os.getpid())
                except ConnectionError:  # Whoever asked has died.
                    os._exit(1)
                for sock in (control, wakeup_reader, wakeup_writer, connection, *children):
                    sock.close()
                return Request(**json.loads(line))
            else:
                for connection, pid in children.items():
                    _end(connection, pid)
                return None


def _read_request(connection: socket.socket, stdio: list[int]) -> bytes | None:
    """None from one who has died, or who gives no streams and only asks whether we are there."""
    with suppress(ConnectionError), connection.makefile("rb") as file:
        if not stdio:
            connection.sendall(b"0\n")
        elif (line := file.readline()).endswith(b"\n"):
            return line
    connection.close()
    for stream in stdio:
        os.close(stream)
    return None


def _become_a_process(server: int, stdio: list[int]) -> None:
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server:
        os._exit(1)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # A shell's background job hands down its deafness to Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, stream in enumerate(stdio):
        os.dup2(stream, number)
        os.close(stream)


def _tell_of_exits(children: dict[socket.socket, int], told: set[int]) -> None:
    for connection, pid in children.items():
        # Left unreaped, so that nothing else gets its id while a signal may still be sent to it.
        if pid not in told and (end := os.waitid(os.P_PID, pid, _ENDED)):
            told.add(pid)
            code = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
            with suppress(ConnectionError):
                connection.sendall(b"%d\n" % code)


def _end(connection: socket.socket, pid: int) -> None:
    connection.close()
    for kill in (os.kill, os.killpg):  # It may not have its group yet.
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
