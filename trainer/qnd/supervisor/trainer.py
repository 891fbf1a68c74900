"""A trainer's process, as its supervisor starts it and sees it."""

import functools
import os
import re
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from qnd.process import supervisor_link
from qnd.supervisor.membership import TrainerLink
from qnd.supervisor.reports import Order
from qnd_api import exit_codes, supervision, topology, variables
from qnd_api.fork_server import Child, ForkServer

# A profiler stops a process for an instant. One that stays stopped holds up all of its peers.
FROZEN_SECONDS = 5.0
# For the fork server's imports, which a stuck volume or a stopped helper can hold up for ever.
IMPORT_SECONDS = 600.0
# For a trainer that has saved to write its result.
EXIT_SECONDS = 1.0
DELIVERY_SECONDS = 600.0
# Python drops what a signal's handler raises within a finalizer.
REMINDER_SECONDS = 60.0
_OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")
_ANSWERS_TO_A_STOP = (exit_codes.SUCCESS, exit_codes.TERMINATED, exit_codes.TRANSIENT)


class TrainerLauncher:
    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self._command, self._folder = command, folder
        self._env = supervision.environment(command, os.environ)
        shared = self._env.pop(variables.FORK_SERVER, None)
        self._server = ForkServer.inherited(int(shared)) if shared else ForkServer.start(self._env)
        self._was_ready, self._started_at = bool(shared), time.monotonic()

    def is_ready(self) -> bool:
        try:
            is_ready = self._server.is_ready()
        except ChildProcessError:
            if not self._was_ready:  # Another would end in the same way.
                raise
            self._server.close()
            self._server, self._was_ready = ForkServer.start(self._env), False
            self._started_at = time.monotonic()
            return False
        if not is_ready and time.monotonic() - self._started_at > IMPORT_SECONDS:
            raise ChildProcessError(f"TensorFlow was not imported in {IMPORT_SECONDS:.0f} s")
        self._was_ready |= is_ready
        return is_ready

    def start(self, task: str, order: Order, addresses: Mapping[str, str]) -> "TrainerProcess":
        """`addresses` are those of the cluster that it is told of."""
        supervisor_link.prepare(self._folder)
        link = TrainerLink(supervisor_link.listen(self._folder))
        argv, env = _in_round(self._command, self._env, task, addresses)
        env |= {variables.HOST_FOLDER: str(self._folder), variables.CRASHES: str(order.crashes)}
        if result_file := env.get(variables.RESULT_FILE):
            with suppress(OSError):
                os.truncate(result_file, 0)
        child = self._server.run(argv, env=env, cwd=".", stdio=(0, 1, 2))
        is_python = supervision.is_python(argv[0])
        return TrainerProcess(child, link, order, task, self._folder, is_python=is_python)


class TrainerProcess:
    def __init__(
        self,
        child: Child,
        link: TrainerLink,
        order: Order,
        task: str,
        folder: Path,
        *,
        is_python: bool,
    ) -> None:
        self.round, self.address, self.view = order.round, order.addresses[task], order.view
        self.link, self.started_at = link, time.monotonic()
        self._child, self._folder, self._is_python = child, folder, is_python
        self._oom_kills = _oom_kills()
        self._awake_at, self._saving_at = self.started_at, -EXIT_SECONDS
        self._told_at, self._ended_at = -REMINDER_SECONDS, 0.0
        self._was_told_to_stop = self._was_killed = False

    @property
    def exit_code(self) -> int | None:
        code = self._child.poll()
        return code and exit_codes.as_in_a_shell(code)

    @property
    def own_code(self) -> int | None:
        """Unless the supervisor ended it. A script that answers a stop with 0 must go on."""
        code = self.exit_code
        if self._was_killed and code == exit_codes.SIGNAL_BASE + signal.SIGKILL:
            return None
        return None if self._was_told_to_stop and code in _ANSWERS_TO_A_STOP else code

    @property
    def has_stepped(self) -> bool:
        return supervisor_link.has_stepped(self._folder)

    @functools.cached_property
    def ran_out_of_memory(self) -> bool:
        """Of one that has ended."""
        was_killed = self.own_code == exit_codes.SIGNAL_BASE + signal.SIGKILL
        return was_killed and _oom_kills() > self._oom_kills

    def regroup(self, *, has_lost_a_worker: bool) -> None:
        if has_lost_a_worker:
            supervisor_link.tell_of_lost_worker(self._folder)
        if time.monotonic() - self._told_at > REMINDER_SECONDS:
            self._signal(signal.SIGTERM)

    def stop(self, number: int) -> None:
        """Have it save, and exit."""
        if not self._was_told_to_stop:
            self._signal(number)

    def _signal(self, number: int) -> None:
        if self.exit_code is not None:
            return
        self._was_told_to_stop, self._told_at = True, time.monotonic()
        # A shell passes no signal on, while Python's workers must outlive their parent's save.
        with suppress(ProcessLookupError):
            (os.kill if self._is_python else os.killpg)(self._child.pid, number)

    def kill(self, *, is_urgent: bool = False) -> None:
        # A large process takes a while to end, and its peers may notice that first.
        if self.exit_code is None and self._state() not in (b"Z", None):
            self._was_killed = True
        elif self.exit_code is None and not is_urgent:
            # The script's parent has yet to deliver its files, and to tell how it has ended.
            self._ended_at = self._ended_at or time.monotonic()
            if time.monotonic() - self._ended_at < DELIVERY_SECONDS:
                return
        self._child.kill()

    def end_without_peers(self) -> None:
        """For each turn of the supervisor's loop. It lives only as long as it has steps to save."""
        now = time.monotonic()
        if self.link.state.saves:
            self._saving_at = now
        elif now - self._saving_at > EXIT_SECONDS:
            self.kill()

    def end_if_frozen(self) -> None:
        """For each turn of the supervisor's loop."""
        now = time.monotonic()
        if b"T" not in (self._state(), _state_of(self._child.pid)):
            self._awake_at = now
        elif now - self._awake_at > FROZEN_SECONDS:
            self._child.kill()

    def _state(self) -> bytes | None:
        """Of the process that does the work."""
        return _state_of(supervisor_link.script_of(self._folder) or self._child.pid)


def _state_of(pid: int) -> bytes | None:
    with suppress(OSError, IndexError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    return None


def _in_round(
    command: Sequence[str], env: Mapping[str, str], task: str, addresses: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The command and environment of a job that has just these tasks."""
    if variables.TF_CONFIG not in env:
        return list(command), dict(env)
    hosts: dict[str, list[str]] = {}
    for name, address in addresses.items():
        hosts.setdefault(name.partition("-")[0], []).append(address)
    role = task.partition("-")[0]
    layout = hosts, role, hosts[role].index(addresses[task])
    ours = tuple(f"--{flag}=" for flag in topology.FLAGS)
    argv = [word for word in command if not word.startswith(ours)]
    if len(argv) < len(command):
        argv += [f"--{flag}={value}" for flag, value in topology.flags(*layout).items()]
    return argv, {**env, variables.TF_CONFIG: topology.tf_config(*layout)}


def _oom_kills() -> int:
    """How many processes the kernel has killed at this container's memory limit."""
    for path in _OOM_COUNTERS:
        with suppress(OSError):
            if match := re.search(r"^oom_kill (\d+)", Path(path).read_text(), re.MULTILINE):
                return int(match[1])
    return 0
