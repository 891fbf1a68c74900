"""One job under `qnd run` or on the cluster, with its leader's log and its processes in reach."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import kubernetes
import psutil
import urllib3
from testbed import ROOT, Testbed, run

from qnd_api import supervision, variables
from qnd_api.progress import ProgressLine, parse_line

QND = Path(sys.executable).with_name("qnd")
STEADY = ROOT / "benchmarks/programs/steady.py"
# Marks a job's processes, so that no fault strikes any other.
_MARK = "CHAOS_JOB"


class Run(ABC):
    def __init__(self, spec: dict[str, Any], folder: Path) -> None:
        self.name = f"chaos-{uuid.uuid4().hex[:8]}"
        self.folder = folder / self.name
        self.folder.mkdir()
        shutil.copy(STEADY, self.folder)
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

    @abstractmethod
    def ending(self) -> str | None:
        """Catches up with the log, and says how the job has ended, if it has."""

    @abstractmethod
    def result(self) -> list[float]: ...

    @abstractmethod
    def close(self) -> None: ...

    def _note(self, at: float, line: str) -> None:
        self._is_fresh |= "qnd: round=" in line or "qnd: resuming from" in line
        report = parse_line(line)
        if isinstance(report, ProgressLine) and report.step > (report.resumed_from or 0):
            self.steps.append((at, report))
            if self._is_fresh:
                self.resumptions.append(at)
            self._is_fresh = False

    def _processes(self) -> list[psutil.Process]:
        everything = psutil.process_iter(["environ", "cmdline"])
        ours = (p for p in everything if (p.info["environ"] or {}).get(_MARK) == self.name)
        # Without the reapers of `qnd run`.
        return [p for p in ours if p.info["cmdline"] and "-I" not in p.info["cmdline"]]

    def main_process(self, task: str) -> psutil.Process | None:
        """Its host, or with no host its trainer."""
        role, _, index = task.replace("master", "chief").partition("-")
        for process in sorted(self._processes(), key=lambda p: p.pid):
            config = json.loads(process.info["environ"].get(variables.TF_CONFIG, "{}"))
            if config.get("task") == {"type": role, "index": int(index)}:
                is_hosted = variables.GENERATION in process.info["environ"]
                if supervision.is_supervised(process.info["cmdline"]) or not is_hosted:
                    return process
        return None

    def trainer(self, task: str) -> psutil.Process | None:
        """A host's trainer is the fork server's child that writes where the host does."""
        host = self.main_process(task)
        if not (host and supervision.is_supervised(host.info["cmdline"])):
            return host
        forked = {p.pid: p for p in self._processes() if "boot.py" in str(p.info["cmdline"])}
        for process in forked.values():
            with suppress(OSError, psutil.Error):
                held = map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())
                if process.ppid() in forked and os.readlink(f"/proc/{host.pid}/fd/1") in held:
                    return process
        return None

    def output(self) -> Path | None:
        if not (leader := self.main_process("master-0")):
            return None
        return Path(f"/proc/{leader.pid}/root{leader.info['environ'][variables.OUTPUT_DIR]}")


class LocalRun(Run):
    def __init__(self, spec: dict[str, Any], folder: Path) -> None:
        super().__init__(spec, folder)
        command = [QND, "run", self._manifest, f"--output-dir={self.folder}/output"]
        self._process = subprocess.Popen(
            list(map(str, command)), cwd=ROOT, stdout=subprocess.PIPE, text=True
        )
        self._last_line = ""
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self) -> None:
        with (self.folder / "log").open("a", buffering=1) as log:
            for line in self._process.stdout or ():
                self._last_line = line
                log.write(f"{time.time():.2f} {line}")
                if line.startswith("master-0"):
                    self._note(time.time(), line)

    def ending(self) -> str | None:
        if self._reader.is_alive():
            return None
        return f"Failed: {self._last_line}" if self._process.wait() else "Succeeded"

    def result(self) -> list[float]:
        return list(json.loads((self.folder / "output/files/result.json").read_text()))

    def close(self) -> None:
        self._process.kill()
        self._reader.join()
        self._process.wait()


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
        log = self._fetch(f"{self._pod_path('master-0')}/log?timestamps=true&tailLines=40")
        for line in log.splitlines():
            with suppress(ValueError):
                at = datetime.fromisoformat(line.partition(" ")[0]).timestamp()
                if at > self._read_up_to:
                    self._read_up_to = at
                    self._note(at, line)
        status = self.status()
        return {"Succeeded": "Succeeded", "Failed": f"Failed: {status.get('message')}"}.get(
            status.get("phase", "")
        )

    def status(self) -> dict[str, Any]:
        path = f"/apis/tfqnd.dev/v1/namespaces/{self.namespace}/tfqndjobs/{self.name}"
        return dict(self.get(path).get("status", {}))

    def pod(self, task: str) -> dict[str, Any]:
        return self.get(self._pod_path(task))

    def get(self, path: str) -> dict[str, Any]:
        return dict(json.loads(self._fetch(path) or "{}"))

    def result(self) -> list[float]:
        self._qnd("pull", self.name, self.folder / "pulled")
        return list(json.loads((self.folder / "pulled/result.json").read_text()))

    def close(self) -> None:
        self._qnd("delete", self.name)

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
