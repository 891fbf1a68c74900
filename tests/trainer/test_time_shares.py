"""A job says where its time goes, and once what holds it up."""

import re
from pathlib import Path

import pytest

from fitting import succeed
from qnd.training.time_shares import TimeShares, advice
from training import scalars

pytestmark = pytest.mark.thorough

SCRIPT = Path(__file__).parent / "programs/one_slow_part.py"
NAMES = ["master-0", "worker-0", "worker-1"]


@pytest.mark.parametrize(
    ("shares", "said"),
    [
        ([{"input": 0.4, "saves": 0.1}], None),
        ([{"input": 0.8}], "training waits for its input 80%"),
        ([{}], None),
        ([{"exchange": 0.9}, {"exchange": 0.8}], None),
        ([{"exchange": 0.7}, {"input": 0.6, "exchange": 0.1}], "worker-0 waits for its input 60%"),
        ([{"exchange": 0.6}, {"exchange": 0.6}, {"exchange": 0.1}], "wait for worker-1 50%"),
        ([{"exchange": 0.1}, {"exchange": 0.6}], "wait for master-0 50%"),
        ([{"exchange": 0.1, "saves": 0.5}, {"exchange": 0.6}], None),
    ],
)
def test_the_advice_names_what_holds_a_job_up(shares, said):
    text = advice(shares, NAMES)

    assert said in text if said else text is None


def test_shares_are_of_the_recent_past_and_advice_comes_once(capsys):
    now, waited = 0, 0
    shares = TimeShares(NAMES[:1], lambda: now)

    for now in range(100):
        waited += 0.9 if now < 60 else 0.1
        shares.add([{"input": waited}])
        if now == 19:
            assert capsys.readouterr() == ("", "")
    with shares.saving():
        now += 5
    shares.add(())  # As when the leader is left alone.

    assert shares.own == pytest.approx({"input": 2 / 25, "saves": 5 / 25})
    assert "".join(capsys.readouterr()).count("waits for its input 90%") == 1


@pytest.mark.parametrize(
    ("kind", "slow", "workers", "said", "large"),
    [
        ("graph", "input", 0, "training waits for its input", "input"),
        ("keras", "step", 1, "wait for worker-0", "exchange"),
        ("fit", "input", 1, "worker-0 waits for its input", "exchange"),
        # It also ends while a thread is reading ahead in Python.
        ("keras", "input", 0, "training waits for its input", "input"),
        ("keras", "input", 1, "worker-0 waits for its input", "exchange"),
        ("fit", "input", 0, "training waits for its input", "input"),
        ("fit", "step", 1, "wait for worker-0", "exchange"),
        ("graph", "step", 0, None, None),
    ],
)
def test_a_job_shows_what_it_waits_for(tasks, kind, slow, workers, said, large):
    words = [*(["qnd.fit", str(SCRIPT)] if kind == "fit" else []), kind, slow, NAMES[workers]]
    script = "-m" if kind == "fit" else SCRIPT

    master = succeed(tasks.start_job(*words, script=script, workers=workers))

    line = [each for each in master.log.splitlines() if "qnd: step=" in each][-2]
    shown = {name: int(share) for name, share in re.findall(r"(\w+)=(\d+)%", line)}
    assert shown.keys() == {"input", "saves", *["exchange"] * workers}
    assert max(shown, key=shown.get) == large if large else shown["input"] < 50
    assert [said in each for each in re.findall(".*of the time.*", master.log)] == [True] * bool(
        said
    )
    assert scalars(master.folder / "output", f"time/{large or 'input'}")


@pytest.mark.parametrize("kind", ["graph", "keras"])
def test_on_ps_the_exchange_is_told_from_the_work(tasks, kind):
    def share(heavy):
        job = tasks.start_job(
            *(kind, heavy, "--train_steps=20"),
            script=SCRIPT.with_name("heavy_on_ps.py"),
            name=heavy,
            ps=1,
            workers=int(kind == "keras"),
        )
        # Not the last line, which comes after the save.
        return int(re.findall(r"(?m)exchange=(\d+)% saves=\d+%$", succeed(job).log)[-1])

    assert share("traffic") > 50 > share("work")
