"""Notices a flag, an argument or a variable that the job has set and the script never reads.

Every job of a sweep would train alike, and the best of them would be chosen by chance.
Where it cannot tell, the value counts as read.
"""

import argparse
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from qnd.adapter import argparse_hooks, environ_hooks
from qnd.process import exits
from qnd.process.errors import UsageError
from qnd_api import variables
from qnd_api.assignments import Assignment, Target

# These read on behalf of their caller.
_GO_BETWEENS = (__name__, "qnd.adapter.", "collections.abc", "_collections_abc")
# These only pass on or record what they read. argparse is followed more closely.
_BYSTANDERS = frozenset({
    "qnd", "qnd_api", "argparse", "multiprocessing", "IPython", "traitlets",
    "mlflow", "wandb", "comet_ml", "clearml", "neptune",
})  # fmt: skip
# Libraries read these outside Python, or before the script starts.
_OF_LIBRARIES = (
    *("QND_", "TF_", "KERAS_", "XLA_", "CUDA_", "NCCL_", "NVIDIA_", "OMP_", "KMP_", "MKL_"),
    *("ONEDNN_", "DNNL_", "OPENBLAS_", "GRPC_", "MALLOC_", "LD_", "PYTHON"),
)


@dataclass
class _Watched:
    given: Assignment
    is_read: bool = False
    # What argparse has stored it as. From then on, only a read of that counts.
    attribute: str | None = None


class _Watch:
    def __init__(self) -> None:
        self.script = ""
        self.values: list[_Watched] = []
        # The file that last went through all variables, as a copy does.
        self.lister: str | None = None


_watch = _Watch()


def watch(given: Iterable[Assignment], script: str) -> None:
    """Only in the leader, since a ps reads little."""
    if os.environ.get(variables.IS_LEADER) == "0":
        return
    _watch.script = script
    _watch.values = [
        _Watched(each)
        for each in given
        if each.word or (each.target == Target.VARIABLE and not each.name.startswith(_OF_LIBRARIES))
    ]
    if any(each.given.word for each in _watch.values):
        sys.argv = _Words(sys.argv)
        argparse_hooks.parse_with(_parse)
        argparse_hooks.on_reading_attributes(_note_attribute)
    if any(not each.given.word for each in _watch.values):
        environ_hooks.on_reading(_note_variable, _note_listing)


def note_flag(attribute: str) -> None:
    for each in _watch.values:
        each.is_read |= each.attribute is not None and attribute in (each.attribute, "__dict__")


def refuse_unparsed() -> None:
    """When training begins, so that a mistake costs none."""
    _refuse(each for each in _watch.values if each.given.word and each.attribute is None)


def refuse_unread() -> None:
    """At the script's end."""
    # What reads it may have run before a restart, or may run in the evaluator.
    if exits.has_resumed() or os.environ.get(variables.HAS_EVALUATOR):
        refuse_unparsed()
    else:
        _refuse(_watch.values)


def _refuse(values: Iterable[_Watched]) -> None:
    if (unread := next((each for each in values if not each.is_read), None)) is None:
        return
    given = unread.given
    if unread.attribute:
        cause = f"parses {given.key} and never uses its value: use it where the script needs it"
    elif given.word:
        cause = f"never reads {given.word}: parse it, or name a top-level constant instead"
    else:
        cause = f'never reads the variable {given.name}: read os.environ["{given.name}"] in it'
    raise UsageError(f"{_watch.script} {cause}")


def _reader() -> FrameType | None:
    """Who is reading, unless that is a bystander."""
    frame = inspect.currentframe()
    while frame and ((name := _module_of(frame)) == "os" or name.startswith(_GO_BETWEENS)):
        frame = frame.f_back
    return None if frame and _module_of(frame).partition(".")[0] in _BYSTANDERS else frame


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _noting(name: str) -> Callable[..., Any]:
    def method(self: list[str], *positional: Any) -> Any:
        if positional != (0,) and _reader():
            for each in _watch.values:
                is_here = each.attribute is None and list.__contains__(self, each.given.word)
                each.is_read |= is_here
        return getattr(list, name)(self, *positional)

    return method


class _Words(list[str]):
    """The command line, or what a parser has left of it."""

    __getitem__, __iter__, __contains__ = map(_noting, ("__getitem__", "__iter__", "__contains__"))
    __add__, copy, index, pop = map(_noting, ("__add__", "copy", "index", "pop"))


def _parse(
    method: Callable[..., Any],
    parser: argparse.ArgumentParser,
    args: Sequence[str] | None = None,
    namespace: Any = None,
) -> Any:
    words = list.copy(sys.argv) if args is None else list(args)
    result = method(parser, args if args is None else words, namespace)
    parsed, left = result if isinstance(result, tuple) else (result, [])
    for each in _watch.values:
        if each.given.word in words and not list.__contains__(left, each.given.word):
            attribute = argparse_hooks.stored_as(parser, each.given.key)
            if attribute and isinstance(parsed, argparse.Namespace):
                each.is_read &= each.attribute is not None
                each.attribute = attribute
            elif each.attribute is None:  # Or a subcommand's parser has taken it.
                each.is_read = True
    return (parsed, _Words(list.copy(left))) if isinstance(result, tuple) else result


def _note_attribute(name: str) -> None:
    if _reader():
        note_flag(name)


def _note_listing() -> None:
    frame = _reader()
    _watch.lister = frame and frame.f_code.co_filename


def _note_variable(name: str, value: str) -> None:
    for each in _watch.values:
        if (Target.VARIABLE, name, value) == each.given and (frame := _reader()):
            file = frame.f_code.co_filename
            is_copy = file == _watch.lister and "pydantic_settings" not in file
            each.is_read |= not (is_copy and _is_installed(file))


def _is_installed(file: str) -> bool:
    return "-packages" in file or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
