"""A search on pods, which the operator drives."""

import json
import math
from contextlib import nullcontext

import pytest

import qnd_client
from cluster import wait_until
from command import User

# The first three are good. Of the others, one is behind them, and one fails. The rest end at once,
# so that the last is drawn from five results.
TRIAL = """
trap 'exit 143' TERM
echo "got $1"
case $HOSTNAME in *-03-*) loss=9 ;; *-04-*) exit 3 ;; *) loss=1 ;; esac
case $HOSTNAME in
  *-0[5-8]-*) echo "$HOSTNAME" | sed 's/.*-0\\([5-8]\\)-.*/\\1/' >/tmp/end ;;
  *) echo "qnd: evaluated step=1 loss=$loss" ;;
esac
until [ -e /tmp/end ]; do sleep 0.2; done
echo "{\\"step\\": 2, \\"metrics\\": {\\"loss\\": $(cat /tmp/end)}}" >$QND_RESULT_FILE
"""


@pytest.mark.parametrize(
    "restarts", [False, pytest.param(True, marks=[pytest.mark.thorough, pytest.mark.exclusive])]
)
def test_a_search_draws_prunes_and_ranks(cluster, namespace, tmp_path, monkeypatch, restarts):
    monkeypatch.setenv("no_proxy", "*")
    (tmp_path / "trial.sh").write_text(TRIAL)
    sweep = qnd_client.submit(
        tmp_path / "trial.sh",
        sweep={"arg:x": "log:1e-3..1"},
        trials=9,
        goal="min:loss",
        prune=True,
        max_parallel=3,
        image=cluster.busybox_image,
        kubeconfig=cluster.kubeconfig,
        namespace=namespace.name,
    )
    for job in sweep[:3]:
        wait_until(lambda job=job: (t := job.status().trial) and t.curve, f"{job.name}'s curve")
    assert (sweep[3].status().reason, sweep[3].status().trial) == ("WaitingForSweep", None)

    with cluster.operator_stopped() if restarts else nullcontext():
        for job, loss in zip(sweep, ("0.5", "NaN", "0.25"), strict=False):
            ending = f"echo {loss} >/tmp/e; mv /tmp/e /tmp/end"
            namespace.kubectl("exec", f"{job.name}-master-0", "--", "sh", "-c", ending, check=False)
    statuses = sweep.wait(timeout=180)

    assert [each.reason for each in statuses[:4]] == ["Completed"] * 3 + ["Pruned"]
    assert (statuses[4].phase, math.isnan(statuses[1].metrics["loss"])) == ("Failed", True)
    (drawn,) = statuses[2].trial.values
    assert sweep.best().name == "trial-02"
    assert f"got {drawn.removeprefix('arg:')}\n" in sweep.best().logs()
    rows = json.loads(User(namespace, tmp_path)("compare", "trial", "-o", "json").stdout)
    assert [row["name"][-1] for row in rows] == list("205678341")
    assert len({row["flags"]["arg:x"] for row in rows}) == 9
