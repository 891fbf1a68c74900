"""Reads from a program's source what it imports, and whether it knows of the flags that it gets.

Only a hint can come of that: an installed package may import qnd on the script's behalf.
"""

import ast
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from qnd_api import notebooks
from qnd_api.launch import gets_flags, leader_container
from qnd_api.spec import JobSpec

# A program that has any of these finds its place in the cluster by itself.
_CLUSTER_WORDS = (
    *(b"TF_CONFIG", b"TFConfigClusterResolver", b"MultiWorkerMirroredStrategy", b"QND_IS_LEADER"),
    *(b"master_host", b"worker_hosts", b"task_type", b"task_index"),
)


def fit_hint(spec: JobSpec, folder: Path, script: Path) -> str | None:
    if script.suffix != ".py" or not gets_flags(spec, leader_container(spec)):
        return None
    count = len(spec.tasks)
    words = _CLUSTER_WORDS + (b"output_dir",) * (count == 1)
    if _knows_its_job(folder, script, words) is not False:
        return None
    alone = f", and each of its {count} tasks would train alone" if count > 1 else ""
    return (
        f"{script} does not import qnd, yet it gets flags such as --output_dir{alone}:"
        " if it is an ordinary Keras script, add --fit"
    )


def imports_qnd(folder: Path, script: Path) -> bool:
    return _knows_its_job(folder, script, ()) is True


def imported_names(script: Path) -> set[str]:
    """The top-level names that it imports, itself or through the modules beside it."""
    modules = _modules([script], [script.parent]) if script.suffix == ".py" else ()
    imports = (each for *_, tree in modules if tree for each in _imports(tree))
    return {parts[0] for level, parts in imports if not level}


def sources(folder: Path, script: Path) -> Iterator[tuple[str, ast.Module]]:
    """A program's own code and that of the modules which it is sure to import, each by its name."""
    roots = _roots(folder, script)
    own: list[tuple[str, ast.Module]] = []
    if notebooks.is_notebook(script):
        cells = notebooks.read_cells(folder / script)
        own = [(str(cell), cell.tree) for cell in cells if not cell.may_raise]
    starts = [folder / script] if script.suffix == ".py" else []
    for _, tree in own:
        names = (parts for node in sure_imports(tree) for _, parts in _imports(node))
        starts += (file for parts in names for root in roots for file in _files_of(root, parts))
    yield from own
    for path, _, module in _modules(starts, roots, only_sure=True):
        if module:
            yield os.path.relpath(path.resolve(), folder.resolve()), module


def texts(folder: Path, script: Path) -> list[bytes]:
    """A program's own code, and then that of all modules of the project which it may import."""
    roots, own, starts = _roots(folder, script), [], [folder / script]
    if notebooks.is_notebook(script):
        cells = notebooks.read_cells(folder / script)
        names = (parts for cell in cells for _, parts in _imports(cell.tree))
        starts = [file for parts in names for root in roots for file in _files_of(root, parts)]
        own = [notebooks.source_of(cells)]
    return [*own, *(source for _, source, _ in _modules(starts, roots))]


def sure_imports(tree: ast.Module) -> Iterator[ast.Import | ast.ImportFrom]:
    """Any in a `try`, a `with`, an `if` or a function may be optional, or never be reached."""
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node


def _roots(folder: Path, script: Path) -> list[Path]:
    return [(folder / script).parent, folder, folder / "src"]


def _knows_its_job(folder: Path, script: Path, words: tuple[bytes, ...]) -> bool | None:
    """Whether it, or a module of the project that it imports, has qnd or one of the words."""
    for _, source, tree in _modules([folder / script], _roots(folder, script)):
        if tree is None:
            return None  # Running it will say more than a guess.
        has_qnd = any(not level and parts[0] == "qnd" for level, parts in _imports(tree))
        if has_qnd or any(word in source for word in words):
            return True
    return False


def _modules(
    scripts: list[Path], roots: list[Path], *, only_sure: bool = False
) -> Iterator[tuple[Path, bytes, ast.Module | None]]:
    """They, and those under the roots that they import. None for one that cannot be parsed."""
    pending = list(dict.fromkeys(scripts))
    seen = {path.resolve() for path in scripts}
    while pending:
        path = pending.pop()
        try:
            source = path.read_bytes()
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            yield path, b"", None
            continue
        yield path, source, tree
        nodes: Iterable[ast.AST] = sure_imports(tree) if only_sure else [tree]
        for level, parts in (each for node in nodes for each in _imports(node)):
            bases = [path.parent.joinpath(*[".."] * (level - 1))] if level else roots
            found = {file for base in bases for file in _files_of(base, parts)} - seen
            seen |= found
            pending += sorted(found)


def _imports(tree: ast.AST) -> Iterator[tuple[int, list[str]]]:
    """The leading dots and the parts of each name that may be a module's."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)


def _files_of(base: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        files = (base / f"{part}.py", base / part / "__init__.py")
        yield from (file.resolve() for file in files if file.is_file())
        base /= part
