"""The one way in which the adapter replaces a member of another library."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

# Holds for a `with` block.
Patch = AbstractContextManager[Any]
_lasting = ExitStack()


def replaced(owner: Any, name: str, value: Any) -> Patch:
    original = getattr(owner, name)  # Now, so that the caller is told if it is missing.
    own = getattr(owner, "__dict__", {})
    original = own.get(name, original)

    @contextmanager
    def patch() -> Iterator[None]:
        was_own = name in own
        setattr(owner, name, value)
        try:
            yield
        finally:
            if was_own or name not in own:  # A property keeps its value elsewhere.
                setattr(owner, name, original)
            else:
                delattr(owner, name)

    return patch()


def intercepted(owner: Any, name: str, instead: Callable[..., Any]) -> Patch:
    """A call of the member becomes `instead(member, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def call(*positional: Any, **named: Any) -> Any:
        return instead(original, *positional, **named)

    # AutoGraph would otherwise rewrite the hook when it is called in a `tf.function`.
    vars(call)["autograph_info__"] = None
    return replaced(owner, name, call)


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
