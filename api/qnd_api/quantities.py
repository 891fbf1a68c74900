"""Kubernetes quantities such as `500m` and `10Gi`."""

import re
from decimal import Decimal

PATTERN = r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$"

_FACTORS = {
    **{f"{letter}i": Decimal(1024) ** power for power, letter in enumerate("KMGTPE", start=1)},
    **{letter: Decimal(1000) ** power for power, letter in enumerate("num kMGTPE", start=-3)},
}


def parse_quantity(quantity: str | float) -> Decimal:
    match = re.fullmatch(PATTERN, str(quantity))
    if match is None:
        raise ValueError(f"{quantity!r} is not a quantity such as 2, 500m or 4Gi")
    number, suffix = match[1], match[2] or ""
    return Decimal(number) * _FACTORS[suffix] if suffix in _FACTORS else Decimal(number + suffix)


def format_size(size: int) -> str:
    """Bytes as a quantity that is easy to read, and so is rounded."""
    return f"{size / 2**20:.0f}Mi" if size < 2**30 else f"{round(size / 2**30, 1):g}Gi"
