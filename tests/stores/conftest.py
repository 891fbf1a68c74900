import pytest

from other_clouds import GoogleStandIn, azure_variables, azurite, google_variables
from qnd.process import logs
from store import Proxy, Store, serving, variables_for
from training import Tasks

VARIABLES = {"s3": variables_for, "gs": google_variables, "az": azure_variables}


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("store")) as port:
        yield port


@pytest.fixture(scope="session")
def gs_port(s3_port):
    with GoogleStandIn(s3_port) as server:
        yield server.server_port


@pytest.fixture(scope="session")
def az_port(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("azurite")
    with azurite(folder, is_required=pytestconfig.getoption("release")) as port:
        yield port


@pytest.fixture
def scheme():
    """`every_cloud` gives the others."""
    return "s3"


@pytest.fixture
def store_port(scheme, request):
    return request.getfixturevalue(f"{scheme}_port")


@pytest.fixture
def store(scheme, store_port, monkeypatch):
    """This process, and the commands that it runs, are given its address and keys."""
    made = Store(f"http://127.0.0.1:{store_port}", scheme, VARIABLES[scheme])
    for name, value in made.variables.items():
        monkeypatch.setenv(name, value)
    logs.say_once.cache_clear()
    logs.warn_once.cache_clear()
    return made


@pytest.fixture
def proxy(store, scheme, store_port):
    with Proxy(store_port, VARIABLES[scheme]) as made:
        yield made


@pytest.fixture
def tasks(tmp_path):
    with Tasks(tmp_path) as started:
        yield started
