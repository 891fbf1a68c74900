"""A pod's first process: runs the task's command, and copies what that prints to the output.

It outlives a task that crashes or is killed, and so has its last lines. The pod's own log gets
each line first, as it would without this.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from qnd_api import exit_codes, stores, variables
from qnd_api.folders import DiskFolder, StoreFolder
from qnd_api.line_buffer import LineBuffer
from qnd_api.task_logs.relay import FINDING_SECONDS, RelayClient, RelayServer
from qnd_api.task_logs.segments import LogStream
from qnd_api.task_logs.writing import STORE_PAUSE_SECONDS, LogDestination, LogShipper, StreamWriter

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# What a container runtime reports for a command that cannot be started.
_START_ERROR = 128
# The most that a pipe can hold.
_CHUNK_BYTES = 1 << 20
# Each delays the task's end, and so a restart.
_LINGER_SECONDS = 1.0
_CLOSE_SECONDS = 5.0


def main(command: Sequence[str]) -> int:
    settings = json.loads(os.environ.pop(variables.LOGS))
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for name in (*_PASSED_ON, "SIGCHLD"):
        signal.signal(getattr(signal, name), lambda *_: None)
    pipe, theirs = os.pipe()
    uid = os.environ.pop(variables.POD_UID)
    try:
        child = subprocess.Popen(command, stdout=theirs, stderr=theirs, close_fds=False)
    except OSError as error:
        lacks = f"the image has no {command[0]}: use one that has it"
        is_missing = isinstance(error, FileNotFoundError)
        print(lacks if is_missing else f"cannot run {command[0]}: {error.strerror}", flush=True)
        return _START_ERROR

    key = f"{os.environ.get(variables.SECRET, '').strip()}/{os.environ[variables.ATTEMPT_ID]}/logs"
    output, troubles = settings["output"], list[str]()
    relay = RelayClient(tuple(settings["leader"]), key) if "leader" in settings else None
    pause = STORE_PAUSE_SECONDS * stores.is_url(output)
    try:
        shipper = LogShipper(relay or _folder(output), pause=pause, warn=troubles.append)
    except ImportError as error:  # The image's own packages may not suit the store's client.
        print(f"qnd: warning: this log is not kept in the output: {error}", flush=True)
        return _copy_until_exit(child.pid, pipe, woken, lambda _: None)
    server = _listen(tuple(settings["listens"]), key, shipper) if "listens" in settings else None
    stream = LogStream.begin(settings["task"], settings["attempt"], uid)
    writer = StreamWriter(shipper, stream, tasks=settings["tasks"])

    code = _copy_until_exit(child.pid, pipe, woken, writer.write)
    if server:
        server.linger(_LINGER_SECONDS, settings["others"])
    if relay:
        shipper.close(_LINGER_SECONDS if relay.has_connected else FINDING_SECONDS)
    else:
        shipper.close(_CLOSE_SECONDS)
    # A failed task's last line must stay its last, and a leader may well end before the others.
    if troubles and not (code or relay):
        print(f"qnd: warning: {troubles[0]}", flush=True)
    return code


def _folder(output: str) -> LogDestination:
    if not stores.is_url(output):
        return DiskFolder(output)
    from qnd_api.stores.client import Client

    return StoreFolder(Client(environment=os.environ), output)


def _listen(address: tuple[str, int], key: str, shipper: LogShipper) -> RelayServer | None:
    is_dual = not address[0] and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    with suppress(OSError):  # On the host's network, the port may be taken.
        listener = socket.create_server(address, family=family, dualstack_ipv6=is_dual)
        return RelayServer(listener, key, shipper)
    return None


def _copy_until_exit(pid: int, pipe: int, woken: int, keep: Callable[[str], None]) -> int:
    # Buffered, since a raw write that a signal cuts short leaves out the rest.
    lines, code, out = LineBuffer(), None, os.fdopen(sys.stdout.fileno(), "wb", closefd=False)
    while True:
        # What the task has left running may never close the pipe.
        ready = select.select([pipe, woken], [], [], None if code is None else 0)[0]
        if pipe in ready:
            data = os.read(pipe, _CHUNK_BYTES)
            with suppress(OSError):
                out.write(data)
                out.flush()
            for line in lines.feed(data):
                keep(line)
        if code is not None:
            for line in lines.finish():
                keep(line)
            return code
        for number in set(os.read(woken, 256) if woken in ready else ()):
            if number != signal.SIGCHLD and code is None:
                os.kill(pid, number)
            elif code is None:
                code = _reap(pid)


def _reap(pid: int) -> int | None:
    """As a container's first process, it also gets the orphans."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == pid:
            return exit_codes.as_in_a_shell(os.waitstatus_to_exitcode(ended[1]))
    return None
