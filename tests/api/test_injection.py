"""`enter.py` on this machine. tests/e2e/test_own_image.py has it in a real image."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from qnd_api import injection

SHOW = "import added, own, json; print(added.ORIGIN, own.ORIGIN, hasattr(json, 'ORIGIN'))"


def test_only_what_the_image_lacks_is_added_and_its_own_path_is_kept(tmp_path):
    for name in ("added", "own", "json"):
        (folder := tmp_path / "runtime/packages" / name).mkdir(parents=True)
        (folder / f"{name}.py").write_text("ORIGIN = 'qnd'")
    (tmp_path / "image/added").mkdir(parents=True)
    (tmp_path / "image/own.py").write_text("ORIGIN = 'image'")
    enter = shutil.copy(Path(injection.__file__).with_name("enter.py"), tmp_path / "runtime")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "image"), "PATH": ""}

    said = subprocess.check_output([sys.executable, enter, "python", "-c", SHOW], env=env)

    assert said == b"qnd image False\n"
