"""Finds the modules that a program is sure to import, and that its pods will not have."""

import ast
import functools
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from qnd_api.errors import Error
from qnd_client.submission import ignore_rules, packages
from qnd_client.submission.import_analysis import sure_imports

# The top-level modules of the trainer image, beside the standard library. A test keeps it true.
IMAGE_MODULES = Path(__file__).with_name("image_modules.txt")
# The image's Python has these, and the client's may be too new to.
_OLD_STANDARD = (
    "aifc asynchat asyncore audioop cgi cgitb chunk crypt distutils imghdr imp lib2to3 mailcap "
    "nntplib pipes smtpd sndhdr sunau telnetlib uu xdrlib"
)
# A program that has any of these may find its modules in a way of its own.
_OWN_WAYS = re.compile(r"sys\.(path|meta_path|modules)|addsitedir|\bpip\b")
# Options of pip that bring no package.
_HARMLESS = re.compile(r"--?(?!e|r|-editable|-requirement)[\w-]+([=\s].*)?", re.DOTALL)


def find(
    sources: Sequence[tuple[str, ast.Module]], folder: Path, pip: Sequence[str]
) -> Iterator[str]:
    """Warnings, for a job on qnd's own image. It is silent wherever it cannot know."""
    known = {*sys.stdlib_module_names, *_OLD_STANDARD.split(), *IMAGE_MODULES.read_text().split()}
    places: dict[str, str] = {}
    for name, tree in sources:
        for node in sure_imports(tree):
            for module in _top_level(node):
                places.setdefault(module, f"{name}, line {node.lineno}")
    if not (lacking := places.keys() - known - {"__main__"}):
        return
    text = "\n".join(ast.unparse(tree) for _, tree in sources)
    shipped = [path.relative_to(folder) for path in ignore_rules.walk(folder, lambda _: None)]
    lacking -= {part.partition(".")[0] for path in shipped for part in path.parts}
    # A notebook may write a module, or fetch one.
    lacking = {name for name in lacking if not re.search(rf"\b{name}\.(py|git|zip)\b", text)}
    if not lacking or _OWN_WAYS.search(re.sub(r"(?m)^get_ipython\(\).*\bpip\b.*", "", text)):
        return
    if (installed := _installed(folder, pip, places)) is None:
        return
    for module in (each for each in places if each in lacking - installed):
        yield f"{places[module]} imports {module}, {_why(module, folder, has_pip=bool(pip))}"


def _why(module: str, folder: Path, *, has_pip: bool) -> str:
    if (folder / f"{module}.py").is_file() or any((folder / module).glob("*.py")):
        return "which is not shipped: take it out of .gitignore or .qndignore"
    package = next(iter(_distributions().get(module, ())), "its package")
    unless = ", unless a requirement brings it along" * has_pip
    return f"which qnd's image lacks: add {package} to {packages.REQUIREMENTS}{unless}"


def _top_level(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name.partition(".")[0] for alias in node.names]
    return [] if node.level else [str(node.module).partition(".")[0]]


def _installed(folder: Path, pip: Sequence[str], imported: Collection[str]) -> set[str] | None:
    """The modules that pip will bring, by this Python's own packages. None if it may be any."""
    try:
        lines = [each for each in packages.requested(folder, pip) if not _HARMLESS.fullmatch(each)]
        required, unknown = required_by(map(Requirement, lines))
    except (Error, InvalidRequirement):  # A path, a URL or `-e`.
        return None
    by_name = {canonicalize_name(module): module for module in imported}
    if not unknown <= by_name.keys():
        return None
    return {by_name[name] for name in by_name.keys() & (required | unknown)} | modules_of(required)


def required_by(requirements: Iterable[Requirement]) -> tuple[set[str], set[str]]:
    """These distributions and all that they need: those that are installed here, and the rest."""
    pending, seen = list(requirements), set[tuple[str, str]]()
    unknown = set[str]()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        extras = {(name, extra) for extra in ("", *requirement.extras)} - seen
        seen |= extras
        try:
            needs = list(map(Requirement, metadata.requires(name) or ())) if extras else []
        except metadata.PackageNotFoundError:
            unknown.add(name)
            continue
        for _, extra in extras:
            pending += (x for x in needs if not x.marker or x.marker.evaluate({"extra": extra}))
    return {name for name, _ in seen} - unknown, unknown


def modules_of(distributions: Collection[str]) -> set[str]:
    return {
        module
        for module, names in (_distributions().items() if distributions else ())
        if module.isidentifier() and any(canonicalize_name(x) in distributions for x in names)
    }


_distributions = functools.cache(metadata.packages_distributions)
