"""The files that `qnd init` writes."""

import math
import random
from pathlib import Path

import jinja2

from qnd_api.errors import Error
from qnd_api.job import to_job_name

# Each file, and the template that it is made from.
_FILES = {"train.py": "train.py.j2", "infer.py": "infer.py.j2", "job.yaml": "job.yaml.j2"}
_FIT_FILES = {"train.py": "fit.py.j2", "job.yaml": "job.yaml.j2"}


def write_starter(folder: Path, *, fit: bool = False) -> list[str]:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    name = to_job_name(folder.resolve().name)
    files = {
        file: templates.get_template(template).render(name=name, fit=fit)
        for file, template in (_FIT_FILES if fit else _FILES).items()
    }
    files |= {"data/train.csv": _spirals(3000, seed=0), "data/eval.csv": _spirals(300, seed=1)}
    try:
        if taken := [file for file in files if (folder / file).exists()]:
            raise Error(f"{folder} already holds {', '.join(taken)}: give a new folder")
        if not (folder / ".gitignore").exists():
            files[".gitignore"] = "/output/\n" + ("/*.keras\n" if fit else "/model/\n")
        for file, text in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text)
    except OSError as error:
        raise Error(f"cannot write {error.filename}: {error.strerror}") from None
    return list(files)


def _spirals(rows: int, *, seed: int) -> str:
    rng = random.Random(seed)
    lines = ["x,y,arm"]
    for _ in range(rows):
        arm, radius = rng.randrange(3), rng.uniform(0.1, 1)
        angle = arm * math.tau / 3 + 4 * radius + rng.gauss(0, 0.2)
        lines.append(f"{radius * math.cos(angle):.3f},{radius * math.sin(angle):.3f},{arm}")
    return "\n".join(lines) + "\n"
