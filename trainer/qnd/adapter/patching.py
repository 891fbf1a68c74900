"""The one way in which the adapter replaces a member of another library."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

# Holds for a `with` block.
Patch = AbstractContextManager[Any]
_lasting = ExitStack()


def replaced(owner: Any, name: str, value: Any) -> Patch:
    return _patch(owner, name, lambda _: value)


def intercepted(owner: Any, name: str, instead: Callable[..., Any]) -> Patch:
    """A call of the member becomes `instead(member, ...)`."""

    def wrap(original: Any) -> Any:
        @functools.wraps(original, updated=())
        def call(*positional: Any, **named: Any) -> Any:
            return instead(original, *positional, **named)

        # AutoGraph would otherwise rewrite the hook when it is called in a `tf.function`.
        vars(call)["autograph_info__"] = None
        return call

    return _patch(owner, name, wrap)


def _patch(owner: Any, name: str, change: Callable[[Any], Any]) -> Patch:
    getattr(owner, name)  # Now, so that the caller is told if it is missing.

    @contextmanager
    def patch() -> Iterator[None]:
        # Only now, since another patch may have been put on it meanwhile.
        member, own = getattr(owner, name), getattr(owner, "__dict__", {})
        original, was_own = own.get(name, member), name in own
        setattr(owner, name, change(member))
        try:
            yield
        finally:
            if was_own or name not in own:  # A property keeps its value elsewhere.
                setattr(owner, name, original)
            else:
                delattr(owner, name)

    return patch()


def for_good(patch: Patch) -> None:
    """Have it hold for the rest of the process."""
    _lasting.enter_context(patch)


def together(patches: Iterable[Patch]) -> Patch:
    ready = list(patches)

    @contextmanager
    def patch() -> Iterator[None]:
        with ExitStack() as stack:
            for each in ready:
                stack.enter_context(each)
            yield

    return patch()
