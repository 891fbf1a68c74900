"""An all-reduce follower tells a busy leader from one that hangs."""

from pathlib import Path

import pytest

from fitting import fit_arguments
from training import free_ports, tf_config

SCRIPT = Path(__file__).parent / "programs/held_up.py"

pytestmark = pytest.mark.parametrize("way", ["from_keras", "fit"])


def start(tasks, way, **troubles):
    """Each role's trouble and stall timeout."""
    cluster = dict(zip(troubles, ([f"localhost:{port}"] for port in free_ports(2)), strict=True))
    for role, (trouble, seconds) in troubles.items():
        env = tf_config(cluster, role) | {"QND_STALL_SECS": str(seconds)}
        script, *args = fit_arguments(SCRIPT) if way == "fit" else [SCRIPT]
        yield tasks.start(role, *args, way, trouble, script=script, env=env)


@pytest.mark.thorough
def test_a_follower_waits_for_a_leader_that_is_busy(tasks, way):
    master, worker = start(tasks, way, chief=("busy", 600), worker=("none", 3))

    assert (master.wait(), worker.wait()) == (0, 0), master.log + worker.log


def test_a_follower_gives_up_on_a_leader_whose_own_watchdog_cannot_run(tasks, way):
    _, worker = start(tasks, way, chief=("frozen", 600), worker=("none", 3))

    assert worker.wait() == 75, worker.log
    assert "lost master-0, which has stalled" in worker.result.error
    assert worker.result.error in worker.log


@pytest.mark.thorough(after=1)
def test_a_follower_that_holds_up_the_job_shows_where(tasks, way):
    master, worker = start(tasks, way, chief=("none", 6), worker=("stuck", 6))

    assert (master.wait(), worker.wait()) == (75, 75), master.log + worker.log
    assert "training stalled for 6 s" in worker.result.error
    assert "lost a peer" in master.result.error
    assert "in stuck_in_the_input" in worker.log
