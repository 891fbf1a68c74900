"""The images are built from `constraints.txt`, which `make pins` derives from `pyproject.toml`."""

import re
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from qnd_api import versions

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
COMMON, EXTRAS = PYPROJECT["project"]["dependencies"], PYPROJECT["project"]["optional-dependencies"]
LINES = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#"]


def applying(lines, **environment):
    requirements = map(Requirement, lines)
    return [each for each in requirements if not each.marker or each.marker.evaluate(environment)]


def pins(**environment):
    return {
        canonicalize_name(pin.name): Version(str(pin.specifier).removeprefix("=="))
        for pin in applying(LINES, **environment)
    }


def test_the_file_holds_only_pins():
    assert [line for line in LINES if not re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/@]+)?", line)] == []


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("python", ["3.11", "3.13"])
def test_each_requirement_has_a_pin_that_fits(machine, python):
    image = {"sys_platform": "linux", "platform_machine": machine}
    image |= {"python_version": python, "python_full_version": f"{python}.0"}
    wanted = [*COMMON, *EXTRAS["trainer"], *EXTRAS["gpu"], *PYPROJECT["build-system"]["requires"]]
    pinned = pins(**image)

    for requirement in applying(wanted, **image):
        version = pinned.get(canonicalize_name(requirement.name))
        assert version, f"{requirement} has no pin: run `make pins`"
        assert version in requirement.specifier, f"{requirement} is at {version}: run `make pins`"


def test_what_the_requirements_need_is_pinned_too():
    needed, pending = set(), applying([*COMMON, *EXTRAS["trainer"]])
    while pending:
        name = canonicalize_name(pending.pop().name)
        if name not in needed:
            needed.add(name)
            pending += applying(metadata.requires(name) or [], extra="")

    assert needed - pins().keys() == set()


def test_the_images_have_the_newest_tested_versions_and_the_extras_take_all_supported_ones():
    pinned = pins(sys_platform="linux", platform_machine="x86_64")
    for requirement in map(Requirement, [*EXTRAS["trainer"], *EXTRAS["gpu"]]):
        if framework := versions.FRAMEWORKS.get(requirement.name.removesuffix("-cpu")):
            assert pinned[requirement.name].release[:2] == framework.newest_tested
            assert f"{requirement.name}{requirement.specifier}" in versions.bounds()


def test_the_dockerfile_fetches_only_pinned_versions():
    dockerfile = (ROOT / "Dockerfile").read_text()
    installs = re.findall(r"pip install .*", dockerfile)

    assert installs
    assert all(re.search(r"--no-index|-c \S+/constraints.txt", line) for line in installs)
    # That also makes a changed pin a reason for scripts/images.py to build again.
    assert "!constraints.txt" in (ROOT / ".dockerignore").read_text().splitlines()
