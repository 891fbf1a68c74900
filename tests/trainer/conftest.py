import pytest

from qnd.process import logs
from training import Tasks


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    logs.say_once.cache_clear()
    logs.warn_once.cache_clear()


@pytest.fixture
def tasks(tmp_path):
    with Tasks(tmp_path) as started:
        yield started
