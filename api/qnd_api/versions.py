"""The versions of TensorFlow and Keras that qnd works with, and those that a Python has."""

import importlib.util
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

Minor = tuple[int, ...]


class Framework(NamedTuple):
    title: str
    oldest: Minor
    newest_tested: Minor
    # The names under which its builds are installed.
    distributions: tuple[str, ...]


_BUILDS = ("", "-cpu", "-aarch64", "-cpu-aws", "-intel", "-macos", "-rocm")
FRAMEWORKS = {
    "tensorflow": Framework(
        "TensorFlow",
        (2, 19),
        (2, 22),
        (*(f"tensorflow{build}" for build in _BUILDS), "tf-nightly", "tf-nightly-cpu"),
    ),
    "keras": Framework("Keras", (3, 10), (3, 16), ("keras", "keras-nightly")),
}
# Of a framework that is there, but was not installed by pip.
UNKNOWN = "of an unknown version"

# By module. None for one that is missing.
Found = Mapping[str, str | None]


def _dotted(minor: Minor) -> str:
    return ".".join(map(str, minor))


SUPPORTED = " and ".join(
    f"{each.title} {_dotted(each.oldest)} to {_dotted(each.newest_tested)}"
    for each in FRAMEWORKS.values()
)


def installed() -> Found:
    """Without importing them."""
    return {module: _version_of(module) for module in FRAMEWORKS}


def _version_of(module: str) -> str | None:
    if not ((spec := importlib.util.find_spec(module)) and spec.origin):
        return None
    # Beside the module itself, since a job's requirements may hide the image's.
    beside = [str(Path(spec.origin).parents[1])]
    names = FRAMEWORKS[module].distributions
    found = (each for name in names for each in metadata.distributions(name=name, path=beside))
    return next((each.version for each in found), UNKNOWN)


def describe(found: Found) -> str:
    titled = ((FRAMEWORKS[module].title, version) for module, version in found.items())
    return " and ".join(f"{title} {v}" if v else f"no {title}" for title, v in titled)


def _minor(version: str) -> Minor:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def refusal(found: Found) -> str | None:
    """Why qnd cannot train with these."""
    for module, version in found.items():
        if version is None or () < _minor(version) < FRAMEWORKS[module].oldest:
            return (
                f"qnd needs {SUPPORTED}, and found {describe(found)}: "
                "install those, or use an image that has them"
            )
    return None


def is_tested(found: Found) -> bool:
    return all(
        FRAMEWORKS[module].oldest <= _minor(version or "") <= FRAMEWORKS[module].newest_tested
        for module, version in found.items()
    )


def bounds() -> list[str]:
    """As constraints for pip."""
    frameworks = FRAMEWORKS.values()
    return [f"{name}>={_dotted(each.oldest)}" for each in frameworks for name in each.distributions]
