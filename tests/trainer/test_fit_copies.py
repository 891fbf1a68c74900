"""A saved model is found again after the script has moved or copied it."""

import os
import shutil
from pathlib import Path

import pytest

from qnd.fit.results.copies import content_of, copies_of
from qnd.fit.results.events import ScriptEvent, result_of

WEIGHTS = "variables/variables.data-00000-of-00001"


def saved(step, name, part=""):
    Path(name, part).parent.mkdir(parents=True, exist_ok=True)
    Path(name, part).write_text(f"weights {step}")
    return ScriptEvent(kind="save", step=step, file=name, weights=[step], **content_of(name))


def validated(step):
    place = {"step": step, "fit": 1, "epoch": step}
    return ScriptEvent(kind="epoch", weights=[-step], measured={"loss": step}, **place)


@pytest.mark.parametrize(
    ("part", "act", "file", "loss"),
    [
        ("", lambda: None, "second", 2),
        ("", lambda: Path("other").write_text("weights 3"), "second", 2),
        ("", lambda: os.rename("second", "model"), "model", 2),
        ("", lambda: shutil.copy("first", "model"), "model", 1),
        ("", lambda: os.replace("first", "second"), "second", 1),
        (WEIGHTS, lambda: None, "second", 2),
        (WEIGHTS, lambda: shutil.copytree("first", "served/1"), "served/1", 1),
    ],
)
def test_the_result_follows_a_files_content(tmp_path, monkeypatch, part, act, file, loss):
    monkeypatch.chdir(tmp_path)
    events = [validated(1), saved(1, "first", part), validated(2), saved(2, "second", part)]
    act()

    events += list(copies_of(events, ".", sorted(map(str, Path().rglob("*")))))

    result = result_of(events, 2, os.path.exists)
    assert (result.source.file, result.metrics) == (file, {"loss": loss})
