"""Tells, from its code, whether a `PyDataset` gives the same batch whoever asks for it, and when.

It follows each name that `__getitem__` can come to. Whatever it does not know counts against it.
"""

import functools
import pathlib
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import keras
import tensorflow as tf

from qnd.fit.closures import ClosureVariables, instructions_in, names_in
from qnd.fit.resume import digests

# Their functions keep nothing between calls, but for those with _RANDOM in their names.
_TRUSTED = frozenset(
    """
    builtins csv genericpath gzip io _io json math os pathlib pickle posix posixpath re struct
    PIL cv2 h5py keras numpy pandas scipy skimage tensorflow
    """.split()  # noqa: SIM905
)
_RANDOM = "rand"
# These reach what no name shows.
_DYNAMIC = frozenset({"eval", "exec", "getattr", "globals", "setattr", "vars", "__dict__"})
_EFFECTS = frozenset({"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"})
_NOT_IN_A_LOAD = ("init", "post_init", "contains", "eq", "hash", "repr", "setattr", "delattr")
_PLAIN = (type(None), bool, int, float, str, bytes, pathlib.PosixPath)
# Of the objects within lists and dicts, such as a record for each example.
_MAX_WATCHED = 1000


class _ImpureError(Exception):
    pass


def data_behind(dataset: Any) -> list[Any] | None:
    """What a load can read, and could still change in place. None if it may do anything else."""
    if _is_trusted(type(dataset).__getitem__.__module__):
        return None
    try:
        return _CodeWalk().data_behind(dataset)
    except _ImpureError:
        return None


def state_of(data: Sequence[Any]) -> object:
    """Equal for what `data_behind` gave, as long as that has not changed."""

    def shallow(thing: Any) -> Any:
        if not isinstance(thing, list | set | dict):
            return thing
        items = [*thing, *thing.values()] if isinstance(thing, dict) else thing
        return [each if isinstance(each, int | float) else id(each) for each in items]

    return digests.of(list(map(shallow, data)))


def _is_trusted(module: Any) -> bool:
    return str(module).partition(".")[0] in _TRUSTED


class _CodeWalk:
    def __init__(self) -> None:
        self._names: set[str] = set()
        # Of instances, classes and modules. A name may be looked up in any.
        self._namespaces: dict[int, Any] = {}
        self._seen: dict[int, Any] = {}
        self._items: set[int] = set()

    def data_behind(self, dataset: Any) -> list[Any]:
        named = [dataset]
        while named:
            pending = list(named)
            while pending:
                if id(thing := pending.pop()) not in self._seen:
                    self._seen[id(thing)] = thing
                    pending += self._parts(thing)
            spaces = self._namespaces.values()
            found = (x[name] for x in spaces for name in self._names & x.keys())
            named = [each for each in found if id(each) not in self._seen]
        data = list(filter(_is_data, self._seen.values()))
        items = [each for each in data if id(each) in self._items]
        others = [each for each in data if id(each) not in self._items]
        return others + items[:: len(items) // _MAX_WATCHED + 1]

    def _parts(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, list | tuple | set | frozenset | dict):
            every = thing.values() if isinstance(thing, dict) else thing
            items = [each for each in every if type(each) not in _PLAIN]
            self._items.update(map(id, items))
            yield from items
            yield from self._methods(type(thing))
        elif isinstance(thing, MethodType | staticmethod | classmethod):
            yield from (thing.__func__, getattr(thing, "__self__", None))
        elif isinstance(thing, property):
            yield thing.fget
        elif isinstance(thing, BuiltinFunctionType) and not thing.__module__:
            yield thing.__self__
        elif not _is_stateless(thing):
            yield from self._members(thing)

    def _members(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, FunctionType):
            if _may_keep_state(thing.__code__):
                raise _ImpureError
            self._names |= names_in(thing.__code__)
            yield from (thing.__defaults__, thing.__kwdefaults__)
            yield from (value for _, value in ClosureVariables([thing]))
        elif isinstance(thing, type):
            yield thing.__init__  # type: ignore[misc]
            yield from self._methods(thing)
        elif hasattr(thing, "__dict__"):
            self._namespaces[id(thing)] = vars(thing)
            yield from self._methods(type(thing))
        else:
            raise _ImpureError

    def _methods(self, kind: type) -> Iterator[Any]:
        """Those that Python calls with no name in the code."""
        for owner in (each for each in kind.__mro__ if not _is_trusted(each.__module__)):
            members = self._namespaces[id(owner)] = vars(owner)
            special = (x for x in members if x.startswith("__") and x[2:-2] not in _NOT_IN_A_LOAD)
            yield from (members[name] for name in special if callable(members[name]))


def _is_data(thing: Any) -> bool:
    is_code = callable(thing) or isinstance(thing, ModuleType | property | classmethod)
    is_a_librarys = _is_trusted(type(thing).__module__) and not is_code
    return isinstance(thing, list | set | dict) or (is_a_librarys and not isinstance(thing, tuple))


def _is_stateless(thing: Any) -> bool:
    """False for what must be looked into. It raises for what is sure to have a state."""
    is_code = isinstance(thing, ModuleType | type | FunctionType | BuiltinFunctionType)
    owner = thing if is_code else getattr(thing, "__objclass__", type(thing))
    module = owner.__name__ if isinstance(owner, ModuleType) else str(owner.__module__)
    if _RANDOM in f"{module} {owner.__name__}".lower() or isinstance(thing, keras.Layer):
        raise _ImpureError
    is_a_frameworks = module.startswith(("keras", "tensorflow"))
    if not (is_code or isinstance(thing, tf.Tensor)) and (
        is_a_frameworks or hasattr(thing, "__next__")
    ):
        raise _ImpureError
    return _is_trusted(module)


@functools.cache
def _may_keep_state(code: CodeType) -> bool:
    return any(name in _DYNAMIC or _RANDOM in name.lower() for name in names_in(code)) or any(
        each.opname in _EFFECTS or (each.opname == "STORE_DEREF" and each.argval in own.co_freevars)
        for own, each in instructions_in(code)
    )
