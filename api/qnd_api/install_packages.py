"""Installs `spec.pip` beside the packages that a Python already has, without changing those.

    python install_packages.py resolve FOLDER BOUNDS PIP_ARGUMENT...
    python install_packages.py repeat FOLDER LIST_FILE PIP_ARGUMENT...

`resolve` lets pip choose within BOUNDS, and prints the list that it has installed. `repeat` waits
for LIST_FILE to hold such a list, and installs the same. Afterwards FOLDER/site belongs on
PYTHONPATH. The operator hands this file's text to images that may hold no qnd and any Python 3, so
it uses the standard library alone.
"""

import importlib.util
import json
import re
import shutil
import site
import subprocess
import sys
import time
import venv
from pathlib import Path

SITE, LIST = "site", "requirements.json"
RESOLVED = "qnd: requirements: "
_POLL_SECONDS = 0.2
_PIN = re.compile(r"[\w.-]+==\S+")
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu")


class PackageFolder:
    """A virtual environment. `pip install --target` would fetch TensorFlow or NumPy again."""

    def __init__(self, folder: Path) -> None:
        self._folder, home = folder, folder / "venv"
        venv.create(home, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
        self._pip = [str(home / "bin/python"), "-m", "pip", "--disable-pip-version-check"]
        self._packages = next(home.glob("lib/python*/site-packages"))
        (folder / SITE).symlink_to(self._packages.relative_to(folder))
        self._inherited = self._packages / "inherited.pth"
        paths = [*site.getsitepackages(), folder / "aliases"]
        self._inherited.write_text("".join(f"{path}\n" for path in paths))
        self._alias_tensorflow()

    def _alias_tensorflow(self) -> None:
        """Either build meets a requirement of the other, or pip would put a second beside it."""
        infos = (
            info
            for path in site.getsitepackages()
            for name in _TENSORFLOWS
            for info in Path(path).glob(f"{name.replace('-', '_')}-*.dist-info")
        )
        for info in list(infos)[:1]:
            version = info.stem.partition("-")[2]
            for name in _TENSORFLOWS:
                alias = self._folder / "aliases" / f"{name.replace('-', '_')}-{version}.dist-info"
                alias.mkdir(parents=True)
                fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
                (alias / "METADATA").write_text(fields)

    def lines(self, *command: str) -> "list[str]":
        return subprocess.check_output([*self._pip, *command]).decode().splitlines()

    def install(self, arguments: "list[str]", constraints: "list[str]") -> "list[str]":
        """Returns what the folder then holds."""
        file = self._folder / "constraints.txt"
        file.write_text("".join(f"{line}\n" for line in constraints))
        command = [*self._pip, "install", "--no-input", "--constraint", str(file), *arguments]
        said = []
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as pip:
            for line in pip.stdout or ():
                said.append(line.decode(errors="replace").strip())
                print(said[-1], file=sys.stderr)  # As the error, which must stay the last line.
        if pip.returncode:
            sys.exit(f"qnd: error: {_explain(said)}")
        frozen = self.lines("freeze", "--path", str(self._packages))
        found = [line for line in frozen if not line.startswith("#")]
        self._inherited.unlink()
        if any(self._packages.glob("*.pth")):
            # An editable install is such a file, which Python ignores in a folder of PYTHONPATH.
            hook = "import os, site\nsite.addsitedir(os.path.dirname(__file__))\n"
            (self._packages / "sitecustomize.py").write_text(hook)
        (self._folder / LIST).write_text(json.dumps(found))
        return found


def _explain(said: "list[str]") -> str:
    """In one line, since a job's status shows the last."""
    causes = [line for line in said if re.match(r"The user requested|\S+ \S+ depends on", line)]
    ours = [line.split()[-1] for line in causes if "(constraint)" in line]
    theirs = [line.replace("The user requested ", "") for line in causes if "(constr" not in line]
    if ours and ">=" in ours[0]:
        return (
            f"a requirement would put an unsupported version in the image's place: "
            f"{'; '.join(theirs[:3])}, and qnd needs {ours[0]}. Leave it out, or raise it"
        )
    if ours:
        return f"the job's tasks need {ours[0]}, and this one cannot get it: submit the job again"
    errors = [line.partition(" ")[2] for line in said if line.startswith("ERROR: ")]
    return f"pip could not install the requirements: {'; '.join(causes[:3] or errors[-1:])}"


def resolve(folder: Path, bounds: str, arguments: "list[str]") -> None:
    print(RESOLVED + json.dumps(PackageFolder(folder).install(arguments, bounds.split())))


def repeat(folder: Path, list_file: Path, arguments: "list[str]") -> None:
    if not list_file.read_text():
        print("qnd: waiting for the leader to resolve the requirements", flush=True)
    while not list_file.read_text():
        time.sleep(_POLL_SECONDS)
    wanted = json.loads(list_file.read_text())
    if (folder / LIST).exists() and json.loads((folder / LIST).read_text()) == wanted:
        return
    for each in folder.iterdir():
        each.unlink() if each.is_symlink() or each.is_file() else shutil.rmtree(each)
    packages = PackageFolder(folder)
    upgrades = {"-U", "--upgrade"} & set(arguments)
    # What the leader had no need to upgrade may have a newer release by now.
    kept = packages.lines("list", "--format=freeze") if upgrades else []
    pins = {re.sub(r"[-_.]+", "-", re.split("==| @ ", x)[0].lower()): x for x in [*kept, *wanted]}
    found = packages.install(arguments, list(filter(_PIN.fullmatch, pins.values())))
    # No constraint can hold a branch to its commit.
    for line in sorted(set(wanted) - set(found)):
        if " @ " in line:
            sys.exit(
                f"qnd: error: {line} has changed since the job began: pin it, and submit again"
            )


if __name__ == "__main__":
    verb, place, given, *words = sys.argv[1:]
    if verb == "resolve":
        resolve(Path(place), given, words)
    else:
        repeat(Path(place), Path(given), words)
