"""Runs the trainer for tests: in this process where that is honest, else as real tasks."""

import functools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from qnd_api import variables
from qnd_api.fork_server import ForkServer
from qnd_api.progress import EvaluationLine, ProgressLine, parse_line
from qnd_api.result import Result

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/mnist_simple.py"
SAMPLE = ROOT / "examples/data/fashion-mnist"
SAMPLE_FLAGS = (f"--train_file={SAMPLE}/train-*", f"--eval_file={SAMPLE}/eval-*")
STEPPING = r"step=\d+ .*loss="
EXIT_SECONDS = 30
# Only a failing test waits this long. A busy machine starts TensorFlow slowly.
PATIENCE_SECONDS = 150
# Importing qnd or TensorFlow here has set some, which would hide a noisy task.
_INHERITED = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "TF2_", "GRPC_"))}
# A job sets the first. Without the second, `python -m qnd.fit` would start over to set it.
ENVIRONMENT = _INHERITED | {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONHASHSEED": "0"}


def progress_lines(log: str) -> list[ProgressLine]:
    return [line for line in map(parse_line, log.splitlines()) if isinstance(line, ProgressLine)]


def evaluation_lines(log: str) -> list[EvaluationLine]:
    return [line for line in map(parse_line, log.splitlines()) if isinstance(line, EvaluationLine)]


def steps_taken(log: str) -> int:
    match = re.search(r"^qnd: this task took (\d+) steps$", log, re.MULTILINE)
    assert match, log
    return int(match[1])


def scalars(folder: Path, tag: str) -> dict[int, float]:
    """A curve by step, as TensorBoard's own reader loads it."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    curve = {event.step: event.value for event in events.Scalars(tag)}
    assert len(curve) == len(events.Scalars(tag)), "the curve is doubled"
    return curve


def drawn_nodes(folder: Path) -> dict[str, Any]:
    """By name, what TensorBoard's server answers to its Graphs tab."""
    from google.protobuf import text_format
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.compat.proto.graph_pb2 import GraphDef
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.graph.graphs_plugin import GraphsPlugin
    from werkzeug.test import Client

    runs = plugin_event_multiplexer.EventMultiplexer({".": str(folder)}).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(folder))
    routes = GraphsPlugin(base_plugin.TBContext(data_provider=provider)).get_plugin_apps()
    assert Client(routes["/info"]).get().json["."]["run_graph"]
    text = Client(routes["/graph"]).get(query_string={"run": "."}).text
    nodes = {node.name: node for node in text_format.Parse(text, GraphDef()).node}
    inputs = (each for node in nodes.values() for each in node.input)
    assert {each.lstrip("^").partition(":")[0] for each in inputs} <= nodes.keys()
    return nodes


def draws_a_dense_layer(folder: Path) -> bool:
    return any("dense" in x and node.op == "MatMul" for x, node in drawn_nodes(folder).items())


def write_lines(path: Path, values: Iterable[object]) -> Path:
    path.write_text("".join(f"{value}\n" for value in values))
    return path


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("", 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in sockets]


def tf_config(cluster: Mapping[str, Sequence[str]], role: str, index: int = 0) -> dict[str, str]:
    config = {"cluster": cluster, "task": {"type": role, "index": index}}
    return {variables.TF_CONFIG: json.dumps(config)}


@contextmanager
def command_line(*args: str) -> Iterator[None]:
    """What a fresh process would have: these arguments, no declared flags and no result."""
    from qnd import FLAGS
    from qnd.process import exits

    with (
        mock.patch.object(sys, "argv", ["train.py", *args]),
        mock.patch.dict(vars(FLAGS), vars(type(FLAGS)())),
        mock.patch.object(exits, "_result", Result()),
    ):
        yield


def run_in_process(args: Sequence[str], *functions: Callable[..., Any], **options: bool) -> Any:
    import qnd

    with command_line(*args):
        return qnd.def_run(**options)(*functions)


def weights(folder: Path) -> dict[str, Any]:
    """The newest checkpoint's values."""
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(folder))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


@functools.cache
def fork_server() -> ForkServer:
    """Forked from a process that has imported TensorFlow, a task starts in no time."""
    return ForkServer.start(ENVIRONMENT)


class TaskProcess:
    """A script in a process of its own, with its log and result in `folder`.

    A `cold` one imports everything itself. `script` may also be Python's "-m" or "-c". The folder
    begins as a copy of `files`.
    """

    def __init__(
        self,
        folder: Path,
        script: Path | str,
        args: Sequence[str],
        env: Mapping[str, str],
        cold: bool,
        files: Path | None,
    ) -> None:
        shutil.copytree(files, folder) if files else folder.mkdir()
        self.folder = folder
        argv = [sys.executable, str(script), *args]
        own = {variables.RESULT_FILE: str(folder / "result"), **env}
        with (folder / "log").open("a") as log, open(os.devnull) as nothing:
            stdio = nothing.fileno(), log.fileno(), log.fileno()
            self.process = (
                subprocess.Popen(argv, cwd=folder, env=_INHERITED | own, stdout=log, stderr=log)
                if cold
                else fork_server().run(argv, cwd=folder, env=ENVIRONMENT | own, stdio=stdio)
            )

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    @property
    def result(self) -> Result:
        return Result.decode((self.folder / "result").read_text())

    def wait(self, timeout: float = PATIENCE_SECONDS) -> int:
        return self.process.wait(timeout)

    def wait_for(self, pattern: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            has_ended = self.process.poll() is not None
            if re.search(pattern, self.log):
                return
            assert not has_ended, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.05)


class Tasks(ExitStack):
    """Starts tasks, and kills those that are left at the end."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def start(
        self,
        name: str,
        *args: str,
        script: Path | str = EXAMPLE,
        env: Mapping[str, str] | None = None,
        cold: bool = False,
        files: Path | None = None,
    ) -> TaskProcess:
        task = TaskProcess(self._folder / name, script, args, env or {}, cold, files)
        self.callback(task.process.wait)
        self.callback(task.process.kill)
        return task

    def start_job(
        self,
        *args: str,
        ps: int = 0,
        workers: int = 0,
        name: str = "",
        master: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> dict[str, TaskProcess]:
        """A master, with its own flags too, and these tasks. A replacement needs `self.cluster`."""
        hosts = (f"localhost:{port}" for port in free_ports(1 + ps + workers))
        sizes = {"chief": 1, "ps": ps, "worker": workers}
        self.cluster = {job: [next(hosts) for _ in range(n)] for job, n in sizes.items() if n}
        names = {
            f"{'master' if job == 'chief' else job}-{index}": tf_config(self.cluster, job, index)
            for job, size in sizes.items()
            for index in range(size)
        }
        return {
            task: self.start(
                name + task,
                *args,
                *(master if task == "master-0" else ()),
                env={**(env or {}), **own},
                **options,
            )
            for task, own in names.items()
        }
