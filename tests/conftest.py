"""What the whole run shares: markers, the order of tests, and the end of the cluster."""

import compileall
import gc
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import hypothesis
import pytest

import cluster_setup
import no_clouds

E2E = Path(__file__).parent / "e2e"
ON_DEMAND = E2E / "on_demand"

no_clouds.keep_away()

# The tests' models are too small to gain by it, and what they test is the split step.
os.environ["QND_ALWAYS_SPLIT"] = "1"

# A busy machine is no fault, and every run tries the same cases.
hypothesis.settings.register_profile(
    "steady", deadline=None, derandomize=True, suppress_health_check=["too_slow"]
)
hypothesis.settings.load_profile("steady")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run what CI has no time for")
    parser.addoption("--release", action="store_true", help="run only what CI leaves untested")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough(after=0): later cases run only with --thorough")
    config.addinivalue_line("markers", "every_version: --release repeats it on an old cluster")
    config.addinivalue_line("markers", "e2e: needs a cluster (all tests in tests/e2e)")
    config.addinivalue_line("markers", "exclusive: runs while no other test uses the cluster")
    if hasattr(config, "workerinput"):
        config.stash[cluster_setup.RUN_FOLDER] = Path(config.workerinput["run_folder"])
        return
    # Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile all of it.
    for source in ("api", "cli", "client", "trainer"):
        compileall.compile_dir(config.rootpath / source, quiet=2)
    # Only the controlling process outlives all xdist workers, so it takes the cluster down.
    folder = config.stash[cluster_setup.RUN_FOLDER] = Path(tempfile.mkdtemp(prefix="qnd-tests-"))
    config.add_cleanup(lambda: shutil.rmtree(folder))
    config.add_cleanup(lambda: cluster_setup.tear_down(folder))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["run_folder"] = str(node.config.stash[cluster_setup.RUN_FOLDER])


def pytest_ignore_collect(collection_path, config):
    """Pytest does not ask this about a path that is named on its command line."""
    return True if collection_path == ON_DEMAND and not config.getoption("release") else None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """A wrapper, so that `-m` and xdist see the markers."""
    _select(config, items)
    for item in items:
        if E2E in item.path.parents:
            item.add_marker("e2e")
            # Building images and waiting for exclusive tests must not count against a test.
            item.add_marker(pytest.mark.timeout(float(config.getini("timeout")), func_only=True))
        elif _shares_set_up(item):
            # Else each worker would repeat it. xdist starts with the largest groups.
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))
    # Images must build first, and an exclusive test holds up all others on the cluster.
    items.sort(key=lambda item: (E2E in item.path.parents, _is_marked(item, "exclusive")))
    return (yield)


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """`qnd run` lists its jobs there, and by default that is in the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


def pytest_collection_finish():
    # Tracing makes much garbage, and each collection would walk all of TensorFlow's modules.
    gc.freeze()


def _is_marked(item, name):
    return item.get_closest_marker(name) is not None


def _shares_set_up(item):
    fixtures = item._fixtureinfo.name2fixturedefs.values()
    return any(definitions[-1].scope == "module" for definitions in fixtures)


def _select(config, items):
    cases, kept, left_out = Counter(), [], []
    for item in items:
        cases[test := (item.path, item.originalname)] += 1
        mark = item.get_closest_marker("thorough")
        is_thorough = mark and cases[test] > mark.kwargs.get("after", 0)
        if config.getoption("release"):
            runs = (
                is_thorough or _is_marked(item, "every_version") or ON_DEMAND in item.path.parents
            )
        else:
            runs = not is_thorough or config.getoption("thorough")
        (kept if runs else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept
