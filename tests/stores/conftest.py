import pytest

from qnd.process import logs
from store import Proxy, Store, serving
from training import Tasks


@pytest.fixture(scope="session")
def store_port(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("store")) as port:
        yield port


@pytest.fixture
def store(store_port, monkeypatch):
    """This process, and the commands that it runs, are given its address and keys."""
    made = Store(f"http://127.0.0.1:{store_port}")
    for name, value in made.variables.items():
        monkeypatch.setenv(name, value)
    logs.say_once.cache_clear()
    logs.warn_once.cache_clear()
    return made


@pytest.fixture
def proxy(store, store_port):
    with Proxy(store_port) as made:
        yield made


@pytest.fixture
def tasks(tmp_path):
    with Tasks(tmp_path) as started:
        yield started
