"""`qnd exec`: a program in a running task, on this process's standard streams."""

import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from qnd_api import names
from qnd_api.errors import Error
from qnd_api.kube.resources import PODS
from qnd_api.model import Json
from qnd_client.cluster.api import Api
from qnd_client.cluster.channels import OUTCOME, RESIZE, STDERR, STDIN, STDOUT, Channels

_CLOSE = 255
_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash || exec sh"]


def execute(api: Api, job: Json, task: str | None, command: Sequence[str]) -> int:
    """Returns the program's exit code."""
    pod = _pod_of(api, job, task)
    has_terminal = sys.stdin.isatty() and sys.stdout.isatty() and sys.platform != "win32"
    streams = ["stdin", "stdout", "tty" if has_terminal else "stderr"]
    query = [*(("command", word) for word in command or _SHELL), ("container", names.CONTAINER)]
    channels = Channels(api, pod, "exec", query + [(each, "true") for each in streams], closes=True)

    def send_input() -> None:
        while (data := os.read(sys.stdin.fileno(), 65536)) and channels.send(STDIN, data):
            pass
        if channels.can_close:
            channels.send(_CLOSE, bytes([STDIN]))

    outcome = b""
    with _raw(channels) if has_terminal else nullcontext():
        threading.Thread(target=send_input, daemon=True).start()
        for channel, data in channels:
            if channel == OUTCOME:
                outcome += data
            elif channel in (STDOUT, STDERR):
                stream = (sys.stdout if channel == STDOUT else sys.stderr).buffer
                stream.write(data)
                stream.flush()
    channels.close()
    if not outcome:
        raise Error(f"the connection to {pod} broke")
    status = json.loads(outcome)
    causes = status.get("details", {}).get("causes", ())
    codes = [int(each["message"]) for each in causes if each.get("reason") == "ExitCode"]
    if status.get("status") != "Success" and not codes:
        raise Error(f"cannot run that in {pod}: {status.get('message')}")
    return max(codes, default=0)


def _pod_of(api: Api, job: Json, task: str | None) -> str:
    name = job["metadata"]["name"]
    pods = api.items(PODS, labelSelector=f"{names.JOB_LABEL}={name},{names.INDEX_LABEL}")
    running = {
        pod["metadata"]["name"].removeprefix(f"{name}-"): pod["metadata"]
        for pod in pods
        if pod["status"].get("phase") == "Running"
    }
    for own, metadata in running.items():
        leads = metadata["labels"].get(names.LEADER_LABEL) == "true"
        if task in (own, own.removesuffix("-0")) or (leads and not task):
            return str(metadata["name"])
    phase = job.get("status", {}).get("phase", "Pending")
    advice = f"give --task one of {', '.join(running)}" if running else f"the job is {phase}"
    raise Error(f"{task or 'the leader'} of {name} is not running: {advice}")


@contextmanager
def _raw(channels: Channels) -> Iterator[None]:
    import termios
    import tty

    def resize(*_: object) -> None:
        columns, lines = shutil.get_terminal_size()
        size = json.dumps({"Width": columns, "Height": lines}).encode()
        # The signal may have come in the middle of a frame.
        threading.Thread(target=channels.send, args=(RESIZE, size), daemon=True).start()

    settings, handler = termios.tcgetattr(sys.stdin), signal.signal(signal.SIGWINCH, resize)
    try:
        tty.setraw(sys.stdin, termios.TCSANOW)
        resize()
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, settings)
        signal.signal(signal.SIGWINCH, handler)
