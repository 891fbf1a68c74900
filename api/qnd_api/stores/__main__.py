"""What pods run to bring a store's files to their disk.

data URL FOLDER
code URL SHA256 FILE
board URL [TENSORBOARD'S ARGUMENTS]
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from qnd_api import exit_codes
from qnd_api.stores import downloads
from qnd_api.stores.client import Client, is_known_to_job
from qnd_api.stores.errors import StoreError

_FOLLOW_SECONDS = 5


def _say(text: str) -> None:
    print(f"qnd: {text}", file=sys.stderr)


def _board(client: Client, url: str, arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        downloads.follow_events(client, url, Path(folder))
        board = subprocess.Popen(["tensorboard", f"--logdir={folder}", *arguments])
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return board.wait(_FOLLOW_SECONDS)
                downloads.follow_events(client, url, Path(folder))
        finally:
            board.terminate()


def main(verb: str, url: str, *rest: str) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(exit_codes.SIGNAL_BASE + number))
    client = Client(environment=os.environ, is_patient=is_known_to_job(os.environ), warn=_say)
    try:
        if verb == "board":
            return _board(client, url, list(rest))
        if verb == "code":
            downloads.fetch_code(client, url, rest[0], Path(rest[1]))
        else:
            _say(f"fetched {downloads.fetch_data(client, url, Path(rest[0]))} files from {url}")
    except StoreError as error:
        _say(f"error: {error}")
        return exit_codes.TRANSIENT if error.may_pass else exit_codes.FAILURE
    return exit_codes.SUCCESS


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
