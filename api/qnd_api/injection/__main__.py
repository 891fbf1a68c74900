"""In the trainer image: copies qnd, and the packages that a task needs, to the given folder."""

import os
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# Beyond what TensorFlow and Keras bring: for stores, saves, serving, patches, notebooks and GPUs.
_NEEDED = (
    *("obstore", "wcmatch", "fastcrc", "aiohttp"),
    *("wrapt", "ipython", "nbformat", "nvidia-ml-py"),
)
# Thousands of files, which only complete what a person types.
_NEEDLESS = ("jedi",)
_OF_OTHER_PARTS = ("qnd_cli", "qnd_client", "qnd_operator")


def _distributions() -> Iterator[metadata.Distribution]:
    yield metadata.distribution("tfqnd")
    seen, pending = set(_NEEDLESS), list(_NEEDED)
    while pending:
        if (name := canonicalize_name(pending.pop())) not in seen:
            seen.add(name)
            yield (distribution := metadata.distribution(name))
            needs = map(Requirement, distribution.requires or ())
            pending += (n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""}))


def copy_to(folder: Path) -> None:
    # The task may be any user, and a Python that has to write its own bytecode.
    os.umask(0)
    for distribution in _distributions():
        (target := folder / "packages" / distribution.name).mkdir(parents=True, exist_ok=True)
        tops = {file.parts[0] for file in distribution.files or ()}
        for top in tops - {"..", "__pycache__", *_OF_OTHER_PARTS}:
            source = Path(str(distribution.locate_file(top)))
            if source.is_dir():
                shutil.copytree(source, target / top, dirs_exist_ok=True)
            else:
                shutil.copy2(source, target)
    for parent, _, _ in os.walk(folder / "packages"):
        os.chmod(parent, 0o777)
    shutil.copy(Path(__file__).with_name("enter.py"), folder)


if __name__ == "__main__":
    copy_to(Path(sys.argv[1]))
