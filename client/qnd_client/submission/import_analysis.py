"""Notices, from its source, a script that would make nothing of the flags that it gets.

Only a hint can come of that: an installed package may import qnd on the script's behalf.
"""

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path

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
    modules = _modules(script, [script.parent]) if script.suffix == ".py" else ()
    imports = (each for _, tree in modules if tree for each in _imports(tree))
    return {parts[0] for level, parts in imports if not level}


def _knows_its_job(folder: Path, script: Path, words: tuple[bytes, ...]) -> bool | None:
    """Whether it, or a module of the project that it imports, has qnd or one of the words."""
    for source, tree in _modules(
        folder / script, [(folder / script).parent, folder, folder / "src"]
    ):
        if tree is None:
            return None  # Running it will say more than a guess.
        has_qnd = any(not level and parts[0] == "qnd" for level, parts in _imports(tree))
        if has_qnd or any(word in source for word in words):
            return True
    return False


def _modules(script: Path, roots: list[Path]) -> Iterator[tuple[bytes, ast.AST | None]]:
    """It, and those under the roots that it imports. None for one that cannot be parsed."""
    pending, seen = [script], {script}
    while pending:
        path = pending.pop()
        try:
            source = path.read_bytes()
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            yield b"", None
            continue
        yield source, tree
        for level, parts in _imports(tree):
            bases = [path.parent.joinpath(*[".."] * (level - 1))] if level else roots
            found = {file for base in bases for file in _files_of(base, parts)} - seen
            seen |= found
            pending += found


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
