"""`os.environ` has no hook for what is read of it."""

import os
from collections.abc import Callable
from typing import Any

from qnd.adapter.patching import for_good, intercepted


def on_reading(tell: Callable[[str, str], None], tell_of_listing: Callable[[], None]) -> None:
    """From now on. `tell` gets the name and the value."""

    def read(original: Callable[..., Any], environment: Any, name: Any) -> Any:
        value = original(environment, name)
        tell(os.fsdecode(name), os.fsdecode(value))
        return value

    def list_names(original: Callable[..., Any], environment: Any) -> Any:
        tell_of_listing()
        return original(environment)

    for_good(intercepted(type(os.environ), "__getitem__", read))
    for_good(intercepted(type(os.environ), "__iter__", list_names))
