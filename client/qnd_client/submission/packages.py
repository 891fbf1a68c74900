"""The packages that a job installs: those that it is given, or else those that its files list."""

import re
import shlex
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from qnd_api.errors import Error
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_client.files import read_text
from qnd_client.submission.projects import PYPROJECT, Project
from qnd_client.submission.request import JobRequest

REQUIREMENTS = "requirements.txt"
# The image has these in builds of its own, beside which pip would put a second.
_PROVIDED = re.compile(r"(tfqnd|tensorflow([-_](cpu|gpu|macos|metal))?)(?![\w.-])", re.IGNORECASE)
# A frozen list pins these to the releases that go with its own TensorFlow.
_COMPANIONS = re.compile(
    r"(keras|tensorboard|tensorflow[-_](estimator|intel|io[-_]gcs[-_]filesystem))(?![\w.-])",
    re.IGNORECASE,
)
_PATH_OPTIONS = ("-r", "--requirement", "-c", "--constraint")


@dataclass(frozen=True, kw_only=True)
class Packages:
    # Arguments for pip: those of --requirements, and those that the project's files give unasked.
    given: list[str] = field(default_factory=list)
    found: list[str] = field(default_factory=list)
    # What must be shipped for them.
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find(request: JobRequest, folder: Path | None, project: Project | None) -> Packages:
    if request.requirements and request.no_requirements:
        raise Error("give --requirements or --no-requirements, not both")
    is_off = bool(request.requirements or request.no_requirements or request.image)
    try:
        own = _of_project(project) if project else Packages()
    except Error:
        if not is_off:
            raise
        own = Packages()
    if request.requirements:
        given, files = _given(Path(request.requirements), folder)
        return Packages(given=given, found=own.found, files=files)
    if is_off:
        unused = () if request.no_requirements else own.files
        hints = [f"with --image, {path} is installed only with --requirements" for path in unused]
        return Packages(found=own.found, notes=hints)
    return own


def as_written(own: Json, listed: Sequence[str], packages: Packages) -> Json:
    """The manifest with what its files ask for, whatever the options are.

    A job that replaces another can then tell an edit of those files from an earlier option.
    """
    return merge(own, {"spec": {"pip": [*listed, *packages.found]}}) if packages.found else own


def with_options(
    spec: Json, listed: Sequence[str], packages: Packages, request: JobRequest
) -> Json:
    has_own_image = request.image and spec.get("pip") == [*listed, *packages.found]
    if not (request.requirements or request.no_requirements or has_own_image):
        return spec
    return merge(spec, {"pip": [*listed, *packages.given] or None})


def _given(path: Path, folder: Path | None) -> tuple[list[str], list[Path]]:
    if not path.is_file():
        raise Error(f"cannot read --requirements {path}: no such file")
    if path.suffix == ".toml":
        return _dependencies(path), []
    if folder is None or not path.resolve().is_relative_to(folder.resolve()):
        raise Error(f"--requirements {path} is not shipped: put it in the script's folder")
    inside = path.resolve().relative_to(folder.resolve())
    return ["-r", inside.as_posix()], [inside]


def _of_project(project: Project) -> Packages:
    pyproject = project.folder / PYPROJECT
    found = _dependencies(pyproject) if project.is_whole and pyproject.is_file() else []
    places = (project.script.with_name(REQUIREMENTS), Path(REQUIREMENTS))
    path = next((each for each in places if (project.folder / each).is_file()), None)
    files: list[Path] = []
    if path and (lines := list(_lines(project.folder, path, files))):
        left_out = [x for _, x in lines if _PROVIDED.match(x) or _COMPANIONS.match(x)]
        words = ["-r", path.as_posix()]
        if left_out:
            words = [w for file, x in lines if x not in left_out for w in _words(file, x)]
        has_packages = any(not x.startswith("--") and x not in left_out for _, x in lines)
        notes = [f"installing {path}; --no-requirements leaves it out"] * has_packages
        warnings = []
        if pins := [each for each in left_out if re.search("==|<|~=|@", each.partition(";")[0])]:
            warnings.append(
                f"the job keeps its own TensorFlow and qnd, and leaves out {', '.join(pins)}: "
                f"give --requirements {path} to install all of it"
            )
        found += words * has_packages
        return Packages(found=found, files=files, notes=notes, warnings=warnings)
    # Such a script has always been run without them.
    with suppress(Error):
        if not project.is_whole and pyproject.is_file() and _dependencies(pyproject):
            hint = f"the dependencies in {PYPROJECT} come only with --requirements {PYPROJECT}"
            return Packages(warnings=[hint])
    return Packages(found=found)


def _lines(folder: Path, path: Path, read: list[Path]) -> Iterator[tuple[Path, str]]:
    """As pip reads them, each with its file. It adds that, and all that it includes, to `read`."""
    read.append(path)
    bare = (re.sub(r"(^|\s)#.*", "", line) for line in read_text(folder / path).splitlines())
    text = "\n".join(bare).replace("\\\n", "")
    for line in filter(None, map(str.strip, text.splitlines())):
        included = re.fullmatch(r"(?:-r|--requirement)[\s=]*(?!.*://)(.+)", line)
        if not included:
            # Hashes bind pip to the whole list, and have no place on a command line.
            yield path, re.sub(r"\s+--hash[=\s]\s*\S+", "", line)
            continue
        other = (folder / path.parent / included[1].strip("'\"")).resolve()
        if not other.is_relative_to(folder.resolve()):
            raise Error(
                f"{path} includes {included[1]}, which is not shipped: "
                "give that file with --requirements, or add --no-requirements"
            )
        if (inside := other.relative_to(folder.resolve())) not in read:
            yield from _lines(folder, inside, read)


def _words(file: Path, line: str) -> list[str]:
    if not line.startswith("-"):
        return [line]
    try:
        option, *values = shlex.split(re.sub(r"^(--[\w-]+)=", r"\1 ", line))
    except ValueError as error:
        raise Error(f"{file}: cannot read `{line}`: {error}") from None
    if option in _PATH_OPTIONS:
        values = [each if "://" in each else (file.parent / each).as_posix() for each in values]
    return [option, *values]


def requested(folder: Path, words: Sequence[str]) -> Iterator[str]:
    """What these arguments for pip ask for: requirements, and any options as they are."""
    rest = iter(words)
    for word in rest:
        if word in ("-r", "--requirement"):
            yield from (line for _, line in _lines(folder, Path(next(rest, "")), []))
        else:
            yield word


def _dependencies(path: Path) -> list[str]:
    try:
        listed = tomllib.loads(read_text(path)).get("project", {}).get("dependencies", [])
        return [each for each in listed if not _PROVIDED.match(each.strip())]
    except tomllib.TOMLDecodeError as error:
        raise Error(f"{path} is not valid TOML: {error}") from None
    except (AttributeError, TypeError):
        raise Error(f"{path}: project.dependencies must be a list of texts") from None
