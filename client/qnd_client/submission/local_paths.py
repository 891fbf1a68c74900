"""Finds the paths of this machine that a job names, and that its pods will not have."""

import ast
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from qnd_api import assignments, names
from qnd_api.launch import expand, leader_container
from qnd_api.spec import JobSpec

# Any Linux has these, or what the program means by them.
_OF_THE_SYSTEM = re.compile(
    r"/(dev|proc|sys|etc|usr|s?bin|lib\w*|run|var/run|app)(/|$)|/(var/)?tmp/*$|~/\.|/+$"
)
# These are somebody's own, even if this machine does not have them.
_PERSONAL = re.compile(r"/(home|Users|content|kaggle/input)/\w|[A-Za-z]:[\\/]\w")
_MAX_LENGTH = 1024


def find(
    spec: JobSpec, sources: Sequence[tuple[str, ast.Module]], folder: Path | None
) -> Iterator[str]:
    """Only warnings, since the program may never use the path, or may make it."""
    container = leader_container(spec)
    words = [expand(word, {}) for word in container.get("args", ())]
    variables = {each["name"]: each.get("value", "") for each in container.get("env", ())}
    # A default is of no account where the job gives that flag, constant or variable a value.
    given = {word.partition("=")[0].lstrip("-") for word in words if re.match(r"-|\w+=", word)}
    assigned = assignments.parse_all(spec.set)
    given |= {each.name for each in assigned}
    places = {
        **{each.value: f"the value of {each.label}" for each in assigned},
        **{part: "an argument" for word in words for part in re.split("[=,]", word)},
        **{expand(value, {}): f"the variable {name}" for name, value in variables.items()},
    }
    for name, tree in sources:
        for line, text in _texts(tree, {*given, *variables}):
            places.setdefault(text, f"{name}, line {line}")
    mounts = [
        *(names.OUTPUT_PATH, names.CODE_PATH),
        *(mount.mount_path for mount in spec.data),
        *(str(each.get("mountPath")) for each in _mounts(container.get("volumeMounts"))),
    ]
    for path, place in places.items():
        if _is_local(path) and not any(PurePosixPath(path).is_relative_to(m) for m in mounts):
            unless = ", unless the image does" * ("image" in container)
            yield f"{place} names {path}, which the pods will not have{unless}: " + _way_out(
                path, folder
            )


def _mounts(listed: object) -> list[dict[str, object]]:
    """A template's are unchecked until the API server sees the pod."""
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _way_out(path: str, folder: Path | None) -> str:
    whole = Path(os.path.expanduser(path))
    if folder and whole.is_relative_to(folder):
        return f"the job runs in a copy of {folder}, so write {whole.relative_to(folder)}"
    return "upload data with `qnd push` and mount it with --data, and write to a relative path"


def _is_local(path: str) -> bool:
    if len(path) > _MAX_LENGTH or not path.isprintable() or _OF_THE_SYSTEM.match(path):
        return False
    if _PERSONAL.match(path):
        return True
    # Of a pattern or a format, the folder before its first gap.
    fixed = re.sub(r"[^/]*[*?\[{%].*", "", path)
    is_whole = path.startswith(("/", "~/")) and not _OF_THE_SYSTEM.match(fixed)
    return is_whole and os.path.exists(os.path.expanduser(fixed))


def _texts(tree: ast.Module, given: Collection[str]) -> Iterator[tuple[int, str]]:
    pending: list[ast.AST] = [tree]
    while pending:
        children = list(ast.iter_child_nodes(node := pending.pop()))
        match node:
            case ast.Constant(value=str(text)):
                yield node.lineno, text
            case ast.Expr(value=ast.Constant()):  # A docstring.
                children = []
            # Only the first part can be the start of a path.
            case ast.JoinedStr():
                children = children[:1]
            case ast.BinOp(op=ast.Add()):
                children = [node.left]
            case ast.Assign(targets=[ast.Name(id=name)]) if name in given:
                children = []
            case ast.Call(args=arguments):
                firsts = (each.value for each in arguments[:2] if isinstance(each, ast.Constant))
                children *= not any(str(each).lstrip("-") in given for each in firsts)
        pending += reversed(children)
