"""Runs the tutorial's commands, and checks the model and the predictions that they bring."""

import json
import os
import re
import subprocess

from cluster import ROOT
from command import QND


def follow(folder, env, prelude):
    """`prelude` is shell text that makes `qnd` run them in one place or the other."""
    script = [prelude]
    for kind, block in re.findall(
        r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text()
    ):
        script.append(block if kind == "sh" else f"cat >predict.py <<'END'\n{block}END")
    env = env | {"PATH": f"{QND.parent}{os.pathsep}{env['PATH']}"}

    done = subprocess.run(
        ["bash", "-ec", "\n".join(script)], cwd=folder, env=env, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"learning_rate.*\ntrain-0-01 +Succeeded .*\ntrain-0-0001 ", done.stdout)
    assert (folder / "spirals/model.keras").exists()
    for name in ("train.csv", "eval.csv"):
        arms = [int(line[-1]) for line in (folder / "spirals/data" / name).read_text().split()[1:]]
        part = folder / f"spirals/result/predictions/{name}.jsonl"
        lines = list(map(json.loads, part.read_text().splitlines()))
        assert [line["key"] for line in lines] == list(range(len(arms)))
        right = (line["prediction"][arm] > 0.5 for line, arm in zip(lines, arms, strict=True))
        assert sum(right) > 0.9 * len(arms)
    return done.stdout
