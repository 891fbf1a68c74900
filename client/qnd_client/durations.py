"""Lengths of time, as people type them."""

import re

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    """In seconds, which is also what a bare number means."""
    if not re.fullmatch(r"(\d+(\.\d+)?[smhd])*(\d+(\.\d+)?)?", text) or not text:
        raise ValueError(f"{text!r} is not a time such as 90s, 10m or 1h30m")
    return sum(
        float(number) * _UNITS[unit] for number, unit in re.findall(r"([\d.]+)([smhd]?)", text)
    )
