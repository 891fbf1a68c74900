"""One job under `qnd run` or on the cluster, with its leader's log and its processes in reach."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import zipfile
from abc import ABC, abstractmethod
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import h5py
import kubernetes
import process_table
import psutil
import urllib3
from testbed import ROOT, Testbed, run, wait_until

from qnd_api import supervision, variables
from qnd_api.progress import ProgressLine, parse_line
from qnd_api.task_logs import in_pods

QND = Path(sys.executable).with_name("qnd")
_HELPERS = {"-I", "-ISc"}
STEADY = ROOT / "benchmarks/programs/steady.py"
STEADY_FROM_KERAS = STEADY.with_name("steady_from_keras.py")
LEADER = "master-0"
ENDLESS = 100_000
# For what a job has started to end after it.
CLEAN_UP_SECONDS = 60
# Marks a job's processes, so that no fault strikes any other.
_MARK = "CHAOS_JOB"
_ARRIVAL = re.compile(r"(\w+-\d+) has joined")

Spec = dict[str, Any]


def fit_job(epochs: int, *flags: str, **worker: int) -> Spec:
    command = ["python", "-m", "qnd.fit", STEADY.name, f"--epochs={epochs}", *flags]
    # Or each task would take all of so small a model's step.
    env = [{"name": "QND_ALWAYS_SPLIT", "value": "1"}]
    return {"command": command, "injectFlags": False, "worker": worker, "env": env}


def weights_in(output: Path) -> list[float]:
    """Of a job that ran either steady script."""
    if (result := output / "files/result.json").exists():
        return list(json.loads(result.read_text()))
    with zipfile.ZipFile(output / "model.keras") as archive:
        content = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(content) as file:
        paths: list[str] = []
        file["layers"].visit(paths.append)
        nodes = (file["layers"][path] for path in paths)
        return [
            float(x) for node in nodes if isinstance(node, h5py.Dataset) for x in node[...].flat
        ]


class Run(ABC):
    def __init__(self, spec: dict[str, Any], folder: Path) -> None:
        self.name = f"chaos-{uuid.uuid4().hex[:8]}"
        self.folder = folder / self.name
        self.folder.mkdir()
        for script in (STEADY, STEADY_FROM_KERAS):
            shutil.copy(script, self.folder)
        spec = spec | {"env": [*spec.get("env", ()), {"name": _MARK, "value": self.name}]}
        job = {"apiVersion": "tfqnd.dev/v1", "kind": "TFQndJob", "metadata": {"name": self.name}}
        self._manifest = self.folder / "job.json"
        self._manifest.write_text(json.dumps(job | {"spec": spec}))
        counts = {"master": 1} | {r: spec[r]["replicas"] for r in ("ps", "worker") if r in spec}
        self.tasks = [f"{role}-{n}" for role, count in counts.items() for n in range(count)]
        # The leader's progress lines with their times, and the times of each trainer's first.
        self.steps: list[tuple[float, ProgressLine]] = []
        self.resumptions: list[float] = []
        self._is_fresh = True
        self.lines: list[str] = []
        # When the leader's supervisor said that a task had joined.
        self.arrivals: list[tuple[float, str]] = []
        # All that have been seen listening, by the name of the socket's file.
        self.ports: dict[str, int] = {}
        self._marked = process_table.Marked(_MARK, self.name)
        self._searched: list[psutil.Process] = []
        self._trainers: dict[str, psutil.Process] = {}

    @abstractmethod
    def ending(self) -> str | None:
        """Catches up with the log, and says how the job has ended, if it has."""

    @abstractmethod
    def final_output(self) -> Path:
        """Once the job has ended."""

    @abstractmethod
    def keep_logs(self) -> None:
        """Have all tasks' logs in `folder`."""

    @abstractmethod
    def close(self) -> None: ...

    def log(self, line: str, at: float | None = None) -> None:
        with (self.folder / "log").open("a") as log:
            log.write(f"{at or time.time():.2f} {line.rstrip()}\n")

    def note_ports(self) -> None:
        for task, trainer in self.trainers().items():
            pids = [*self.family(trainer), *(x.pid for x in [self.main_process(task)] if x)]
            self.ports |= process_table.tcp_sockets(pids, process_table.LISTENING)

    def left_behind(self) -> list[str]:
        """After `close`."""
        with suppress(TimeoutError):
            wait_until(lambda: not self._remains(), "the clean-up", timeout=CLEAN_UP_SECONDS)
            return []
        return [f"Left {each}" for each in self._remains()]

    def _remains(self) -> list[str]:
        # Any process may have been handed a socket.
        held = {name for pid in psutil.pids() for name in process_table.open_files(pid)}
        return [
            *(f"process {each.pid} {each.info['cmdline']}" for each in self._marked.find()),
            *(f"port {port}" for name, port in self.ports.items() if name in held),
        ]

    def _note(self, at: float, line: str) -> None:
        self.lines.append(line)
        self.arrivals += [(at, task) for task in _ARRIVAL.findall(line.replace("chief", "master"))]
        self._is_fresh |= "qnd: round=" in line or "qnd: resuming from" in line
        report = parse_line(line)
        if isinstance(report, ProgressLine) and report.step > (report.resumed_from or 0):
            self.steps.append((at, report))
            if self._is_fresh:
                self.resumptions.append(at)
            self._is_fresh = False

    def _processes(self) -> list[psutil.Process]:
        ours = self._marked.find()
        # Without the reapers of `qnd run`, and the filter of an import's output.
        return [p for p in ours if (words := p.info["cmdline"]) and not _HELPERS & set(words)]

    def main_process(self, task: str) -> psutil.Process | None:
        """Its host, or with no host its trainer."""
        return _main_process(self._processes(), task)

    def trainer(self, task: str) -> psutil.Process | None:
        return self.trainers().get(task)

    def trainers(self) -> dict[str, psutil.Process]:
        processes = self._processes()
        # A storm asks many times a second, on the cores that the job needs.
        if processes != self._searched or len(self._trainers) < len(self.tasks):
            found = {task: _trainer(processes, task) for task in self.tasks}
            self._searched, self._trainers = processes, {t: x for t, x in found.items() if x}
        return dict(self._trainers)

    def family(self, trainer: psutil.Process) -> list[int]:
        """Under --fit, its child runs the script."""
        return [trainer.pid, *(x.pid for x in self._processes() if x.info["ppid"] == trainer.pid)]

    def output(self) -> Path | None:
        if not (leader := self.main_process(LEADER)):
            return None
        return Path(f"/proc/{leader.pid}/root{leader.info['environ'][variables.OUTPUT_DIR]}")


def _main_process(processes: list[psutil.Process], task: str) -> psutil.Process | None:
    role, _, index = task.replace("master", "chief").partition("-")
    for process in processes:
        config = json.loads(process.info["environ"].get(variables.TF_CONFIG, "{}"))
        is_keeper = in_pods.is_keeper(process.info["cmdline"])
        if config.get("task") == {"type": role, "index": int(index)} and not is_keeper:
            is_hosted = variables.GENERATION in process.info["environ"]
            if supervision.is_supervised(process.info["cmdline"]) or not is_hosted:
                return process
    return None


def _trainer(processes: list[psutil.Process], task: str) -> psutil.Process | None:
    """A host's trainer is the fork server's child that writes where the host does."""
    host = _main_process(processes, task)
    if not (host and supervision.is_supervised(host.info["cmdline"])):
        return host
    forked = {p.pid: p.info["ppid"] for p in processes if "boot.py" in str(p.info["cmdline"])}
    servers = {pid for pid, parent in forked.items() if parent not in forked}
    with suppress(OSError):
        output = os.readlink(f"/proc/{host.pid}/fd/1")
        children = (each for each in processes if each.info["ppid"] in servers)
        return next((x for x in children if output in process_table.open_files(x.pid)), None)
    return None


class LocalRun(Run):
    def __init__(self, spec: Spec, folder: Path, qnd: Path = QND) -> None:
        super().__init__(spec, folder)
        command = [qnd, "run", self._manifest, f"--output-dir={self.folder}/output"]
        # Of its own, so that all that is left in it is this job's.
        self._temporary = Path(tempfile.mkdtemp(prefix=f"{self.name}-"))
        self._process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            env=os.environ | {_MARK: self.name, "TMPDIR": str(self._temporary)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._last_line = ""
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._last_line = line
            if line.startswith(LEADER):
                self._note(time.time(), line)
            self.log(line)

    def ending(self) -> str | None:
        if self._reader.is_alive():
            return None
        return f"Failed: {self._last_line}" if self._process.wait() else "Succeeded"

    def final_output(self) -> Path:
        return self.folder / "output"

    def keep_logs(self) -> None:
        """They are there already."""

    def close(self) -> None:
        self._process.kill()
        self._reader.join()
        self._process.wait()
        with suppress(TimeoutError):  # Then `left_behind` names the files.
            wait_until(self._remove_temporary, "the clean-up", timeout=5)

    def _remove_temporary(self) -> bool:
        with suppress(OSError):
            self._temporary.rmdir()
        return not self._temporary.exists()

    def _remains(self) -> list[str]:
        return [*super()._remains(), *map(str, self._temporary.glob("*"))]


class ClusterRun(Run):
    def __init__(self, spec: dict[str, Any], folder: Path, testbed: Testbed, space: str) -> None:
        apart = {"topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
        pod = {"topologySpreadConstraints": [apart | {"maxSkew": 1, "labelSelector": {}}]}
        shared = {"storageClassName": "shared", "accessModes": ["ReadWriteMany"]}
        super().__init__(spec | {"template": {"spec": pod}, "output": shared}, folder)
        self.testbed, self.namespace = testbed, space
        # Starting kubectl for each look would slow the pods.
        self._api = kubernetes.config.new_client_from_config(testbed.kubeconfig)
        self._read_up_to = 0.0
        self._qnd("submit", self._manifest)

    def ending(self) -> str | None:
        log = self._fetch(f"{self._pod_path(LEADER)}/log?timestamps=true&tailLines=100")
        for line in log.splitlines():
            with suppress(ValueError):
                at = datetime.fromisoformat(line.partition(" ")[0]).timestamp()
                if at > self._read_up_to:
                    self._read_up_to = at
                    self._note(at, line)
                    self.log(line.partition(" ")[2], at)
        status = self.status()
        return {"Succeeded": "Succeeded", "Failed": f"Failed: {status.get('message')}"}.get(
            status.get("phase", "")
        )

    def status(self) -> dict[str, Any]:
        path = f"/apis/tfqnd.dev/v1/namespaces/{self.namespace}/tfqndjobs/{self.name}"
        return dict(self.get(path).get("status", {}))

    def pod(self, task: str) -> dict[str, Any]:
        return self.get(self._pod_path(task))

    def node(self, task: str) -> str:
        return str(self.pod(task).get("spec", {}).get("nodeName", ""))

    def get(self, path: str) -> dict[str, Any]:
        return dict(json.loads(self._fetch(path) or "{}"))

    def final_output(self) -> Path:
        self._qnd("pull", "--all", self.name, self.folder / "output")
        return self.folder / "output"

    def keep_logs(self) -> None:
        (self.folder / "status.json").write_text(json.dumps(self.status(), indent=1))
        for task in self.tasks:
            log = self._fetch(f"{self._pod_path(task)}/log?timestamps=true")
            (self.folder / f"{task}.log").write_text(log)

    def close(self) -> None:
        self._qnd("delete", self.name)

    def _remains(self) -> list[str]:
        """A pod's temporary files go with it. The namespace has one job at a time."""
        pods = self.testbed.kubectl("get", "pods", "--namespace", self.namespace, "--output=name")
        return [*super()._remains(), *pods.split()]

    def _qnd(self, *arguments: object) -> None:
        run(QND, "--namespace", self.namespace, *arguments, env=self.testbed.env)

    def _pod_path(self, task: str) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}-{task}"

    def _fetch(self, path: str) -> str:
        request = self._api.param_serialize("GET", path, auth_settings=["BearerToken"])
        with suppress(urllib3.exceptions.HTTPError):
            response = self._api.call_api(*request, _request_timeout=5)
            return str(response.read().decode()) if response.status == 200 else ""
        return ""
