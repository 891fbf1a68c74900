"""In the user's image: `enter.py COMMAND...` runs it, with the packages that this image lacks.

The pod's own PYTHONPATH would replace the image's, so it is extended here. Any Python 3 can run
this file, if only to say that it is too old.
"""

import importlib.util
import os
import platform
import signal
import sys
from pathlib import Path

_OLDEST = (3, 11)
_CANNOT_RUN = 127


def _link_missing(packages: Path, site: Path) -> None:
    """All of a distribution or none of it, so that nothing of the image's is hidden."""
    for distribution in packages.iterdir():
        entries = list(distribution.iterdir())
        modules = [each.stem for each in entries if each.suffix in ("", ".py")]
        # A bare folder, such as /qnd, has no origin.
        if not any(spec and spec.origin for spec in map(importlib.util.find_spec, modules)):
            for each in entries:
                (site / each.name).symlink_to(each)


def _append(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), str(folder)]))


def main(command: "list[str]") -> None:
    here = Path(__file__).parent
    site, programs, scratch = (here / name for name in ("site", "bin", "tmp"))
    for folder in (site, programs, scratch):
        folder.mkdir()
    if sys.version_info >= _OLDEST:
        _link_missing(here / "packages", site)
    else:
        refusal = (
            f"qnd: error: the image has Python {platform.python_version()}, and qnd needs "
            f"{_OLDEST[0]}.{_OLDEST[1]} or newer: use a newer image"
        )
        if "qnd.host" in command:
            sys.exit(refusal)
        # A program that never imports qnd still runs.
        (site / "qnd.py").write_text(f"raise SystemExit({refusal!r})\n")
    (programs / "python").symlink_to(sys.executable)
    if "QND_REQUIREMENTS" in os.environ:
        _append("PYTHONPATH", Path(os.environ["QND_REQUIREMENTS"]).with_name("site"))
    _append("PYTHONPATH", site)
    _append("PATH", programs)
    if not os.access(os.environ.get("TMPDIR", "/tmp"), os.W_OK):
        os.environ["TMPDIR"] = str(scratch)
    if not os.access(os.path.expanduser("~"), os.W_OK):
        os.environ.setdefault("MPLCONFIGDIR", str(scratch / "matplotlib"))
    # Python ignores them, and would pass that on.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"qnd: error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(_CANNOT_RUN)


if __name__ == "__main__":
    main(sys.argv[1:])
