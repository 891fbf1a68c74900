"""A process that removes the helper pod if the command is killed before it can."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def standing_by(login: Mapping[str, str | None], pod: str) -> Iterator[None]:
    """Unless the block runs to its end, the pod is deleted once this process has gone."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, json.dumps(login), pod],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    yield
    process.kill()
    process.communicate()


def _main(login: str, pod: str) -> None:
    sys.stdin.read()
    # Only now, since it is slow and seldom needed.
    from qnd_api.kube.resources import PODS
    from qnd_client.cluster.api import Api

    api = Api(**json.loads(login))
    if found := api.get(PODS, pod):
        api.delete(PODS, found)


if __name__ == "__main__":
    _main(*sys.argv[1:])
