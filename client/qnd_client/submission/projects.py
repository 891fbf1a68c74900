"""Finds the folder that a program needs, and how to start it there."""

import itertools
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from qnd_api import fit, notebooks
from qnd_api.errors import Error
from qnd_api.launch import escape
from qnd_api.model import Json
from qnd_client.submission import import_analysis

# A notebook has no other way to run than under --fit.
INTERPRETERS = {".py": ["python"], ".sh": ["sh"], notebooks.SUFFIX: ["python", "-m", fit.MODULE]}
PYPROJECT = "pyproject.toml"
_MARKS = (PYPROJECT, "setup.py", "setup.cfg", ".git")
_LAYOUTS = (".", "src")


@dataclass(frozen=True, kw_only=True)
class Project:
    folder: Path
    # The program's own file, in that folder.
    script: Path
    name: str
    command: list[str]
    # Where, in that folder, Python must look beyond its usual places.
    python_path: list[str] = field(default_factory=list)
    is_whole: bool = False

    @property
    def spec(self) -> Json:
        env = [{"name": "PYTHONPATH", "value": ":".join(self.python_path)}]
        return {"command": self.command} | ({"env": env} if self.python_path else {})


def of_script(path: Path, requirements: Path | None) -> Project:
    """The script's own folder, unless it imports from one above, or its requirements are there."""
    if not path.is_file():
        raise Error(f"cannot read {path}: no such file")
    path = Path(os.path.abspath(path))
    above, root = _folders_above(path.parent), path.parent
    wanted = import_analysis.imported_names(path) - {"qnd", *sys.stdlib_module_names}
    missing = {name for name in wanted if not _holds(path.parent, name)}
    for folder in above:
        if found := {n for n in missing for lay in _LAYOUTS if _holds(folder / lay, n)}:
            root, missing = folder, missing - found
    if requirements and (home := Path(os.path.abspath(requirements)).parent) in above:
        root = min(root, home, key=lambda folder: len(folder.parts))
    is_whole = root != path.parent
    if is_whole:  # A package's files may need those beside it, such as pyproject.toml.
        root = next((f for f in above[above.index(root) :] if (f / PYPROJECT).is_file()), root)
    script = path.relative_to(root)
    word = f"./{script.as_posix()}" if script.as_posix().startswith("-") else script.as_posix()
    between = [f for f in above if is_whole and f.is_relative_to(root)]
    places = (f / lay for f in between for lay in _LAYOUTS)
    python_path = [p for p in places if p == root or any(_holds(p, name) for name in wanted)]
    return Project(
        folder=root,
        script=script,
        name=path.stem,
        command=[*INTERPRETERS[path.suffix], escape(word)],
        python_path=[place.relative_to(root).as_posix() for place in python_path],
        is_whole=is_whole,
    )


def of_module(module: str) -> Project:
    parts = module.split(".")
    if not all(map(str.isidentifier, parts)):
        raise Error(f"-m {module}: give a module's name, such as package.train")
    files = (Path(*parts, "__main__.py"), Path(*parts).with_suffix(".py"))
    folders = (Path.cwd(), *_folders_above(Path.cwd()))
    for folder, layout, file in itertools.product(folders, _LAYOUTS, files):
        if (folder / layout / file).is_file():
            return Project(
                folder=folder,
                script=layout / file,
                name=parts[-1],
                command=["python", "-m", module],
                python_path=[layout] if layout != "." else [],
                is_whole=True,
            )
    raise Error(f"there is no module {module} in {Path.cwd()} or its src: go to the project's root")


def _folders_above(folder: Path) -> list[Path]:
    """Nearest first, up to the project's root, or else to the current folder."""
    lineage = [folder, *folder.parents]
    roots = (each for each in lineage if any((each / mark).exists() for mark in _MARKS))
    top = next(roots, Path.cwd())
    is_too_wide = top not in lineage or top == Path.home() or top == top.parent
    return [] if is_too_wide else lineage[1 : lineage.index(top) + 1]


def _holds(folder: Path, name: str) -> bool:
    return (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py"))
