"""The Docker-free cluster of scripts/cluster.sh, as the benchmarks drive it."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[1]
FASHION_MNIST = os.environ.get("QND_FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qnd"
TOOLS = Path(os.environ.get("QND_TOOLS") or CACHE / "tools") / "bin"

Found = TypeVar("Found")


def run(*command: object, stdin: str = "", env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, input=stdin, env=env, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(words)}\n{result.stdout}{result.stderr}")
    return result.stdout


def wait_until(
    condition: Callable[[], Found | None], what: str, *, timeout: float = 300, poll: float = 0.5
) -> Found:
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(poll)
    return found


def write_fashion_mnist(folder: Path) -> None:
    run(sys.executable, ROOT / "examples/fashion_mnist_to_tfrecords.py", FASHION_MNIST, folder)


class Testbed:
    def __init__(self) -> None:
        try:
            self.kubeconfig = self.script("kubeconfig").strip()
        except RuntimeError:
            raise SystemExit("no cluster: start one as CONTRIBUTING.md says") from None
        direct = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
        self.env = direct | {"KUBECONFIG": self.kubeconfig, "PATH": f"{TOOLS}:{os.environ['PATH']}"}

    def script(self, *arguments: str) -> str:
        return run(ROOT / "scripts/cluster.sh", *arguments)

    def kubectl(self, *arguments: object, stdin: str = "") -> str:
        return run("kubectl", *arguments, stdin=stdin, env=self.env)

    def apply(self, namespace: str, manifest: dict[str, Any]) -> None:
        self.kubectl("apply", "--namespace", namespace, "--filename=-", stdin=json.dumps(manifest))

    @contextlib.contextmanager
    def namespace(self, prefix: str) -> Iterator[str]:
        name = f"{prefix}-{uuid.uuid4().hex[:6]}"
        self.kubectl("create", "namespace", name)
        try:
            self.kubectl("wait", "--namespace", name, "--for=create", "serviceaccount/default")
            yield name
        finally:
            self.kubectl("delete", "namespace", name, "--wait=false")
