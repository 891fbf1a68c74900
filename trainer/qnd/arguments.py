"""Users' functions get an argument only if they ask for it by name."""

import inspect
from collections.abc import Callable
from typing import Any


def asked_for(function: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in parameters}
