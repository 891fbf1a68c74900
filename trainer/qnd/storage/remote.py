"""This process's client for object storage."""

import functools
import os

from qnd.process import logs, supervisor_link, watchdog
from qnd.process.errors import StorageError, StorageOutageError
from qnd_api import stores
from qnd_api.stores.client import Client, is_known_to_job


def client() -> Client:
    # A notebook may set the keys after a first try without.
    settings = tuple(pair for pair in os.environ.items() if stores.is_setting(pair[0]))
    return _client(settings)


@functools.lru_cache(maxsize=1)
def _client(settings: tuple[tuple[str, str], ...]) -> Client:
    return Client(
        environment=dict(settings),
        is_patient=is_known_to_job(os.environ) or supervisor_link.has_ever_stepped(),
        warn=logs.warn,
        on_request=watchdog.extend,
        error=lambda text, may_pass: (StorageOutageError if may_pass else StorageError)(text),
    )
