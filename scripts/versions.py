#!/usr/bin/env python3
"""Install qnd beside each supported TensorFlow, and compare it with that one's plain Keras.

`versions.py 2.19 2.20` picks rows by their TensorFlow. Words after `--` go to pytest.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
UV = [str(ROOT / ".venv/bin/uv"), "--quiet"]
TESTS = [
    f"tests/trainer/test_{name}.py"
    for name in (
        *("adapter", "fit_parity", "fit_resume", "fit_own_loop", "fit_notebook"),
        *("keras_parity", "keras_layers", "training_alone", "training_on_ps", "estimator"),
    )
]
# It wants a silent log, and TensorFlow before 2.22 announces its server whatever the level.
_NOISY = "tests/trainer/test_training_on_ps.py::test_the_example_trains_with_an_early_and_a_late"
_FOR_TESTS = ("hypothesis", "ipykernel", "matplotlib", "pandas", "pillow", "psutil", "tensorboard")
# TensorFlow does not say that 2.6 breaks its import.
_NUMPY = "numpy<2.6"
_PYTEST = ("pytest", "pytest-timeout", "pytest-xdist")


class Row(NamedTuple):
    python: str
    build: str
    tensorflow: str
    keras: str


# As in docs/reference/versions.md.
TABLE = (
    Row("3.11", "tensorflow-cpu", "2.19", "3.10"),
    Row("3.12", "tensorflow", "2.20", "3.13"),
    Row("3.13", "tensorflow-cpu", "2.21", "3.15"),
    Row("3.11", "tensorflow-cpu", "2.22", "3.16"),
)


def install(row: Row) -> Path:
    """Returns its Python."""
    folder = ROOT / ".venvs" / row.tensorflow
    python = folder / "bin/python"

    def pip(verb: str, *words: str) -> set[str]:
        command = [UV[0], "pip", verb, f"--python={python}", *words]
        return set(subprocess.check_output(command, cwd=ROOT, text=True).splitlines())

    # The Python of .venv comes first, if it is the right one.
    own = f"{sys.version_info.major}.{sys.version_info.minor}" == row.python
    wanted = sys.executable if own else row.python
    subprocess.run([*UV, "venv", "--clear", f"--python={wanted}", folder], check=True)
    pip("install", "--quiet", f"{row.build}=={row.tensorflow}.*", f"keras=={row.keras}.*", _NUMPY)
    before = pip("freeze")
    pip("install", "--quiet", "--editable=.")
    if changed := before - pip("freeze"):
        sys.exit(f"installing qnd has changed {', '.join(sorted(changed))}")
    pip("install", "--quiet", *_FOR_TESTS, *_PYTEST)
    return python


def main(words: list[str]) -> int:
    split = words.index("--") if "--" in words else len(words)
    rows = [row for row in TABLE if row.tensorflow in words[:split] or not split]
    if len(rows) < split:
        sys.exit(f"the table has TensorFlow {', '.join(row.tensorflow for row in TABLE)}")
    # Or each of the tests' processes would compile TensorFlow.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    failed = []
    for row in rows:
        print(*row, flush=True)
        pytest = [str(install(row)), "-m", "pytest", "--dist=loadgroup", f"--deselect={_NOISY}"]
        options = words[split + 1 :]
        tests = [] if any(word.startswith("tests") for word in options) else TESTS
        if subprocess.call([*pytest, *options, *tests], cwd=ROOT):
            failed.append(row.tensorflow)
    if failed:
        print(f"failed with TensorFlow {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
