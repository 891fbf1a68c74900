"""Rules for the source of all five parts."""

import ast
import functools
import sys
import tomllib
from collections import defaultdict
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
distributions_by_module = functools.cache(packages_distributions)


@functools.cache
def nodes_in(part):
    kinds = ast.Import | ast.ImportFrom | ast.ClassDef
    trees = ((path, ast.parse(path.read_bytes())) for path in (ROOT / part).rglob("*.py"))
    nodes = ((path, node) for path, tree in trees for node in ast.walk(tree))
    return [(path.relative_to(ROOT), node) for path, node in nodes if isinstance(node, kinds)]


@pytest.mark.parametrize(
    ("part", "extra"),
    [
        *((part, None) for part in ("api", "cli", "client", "operator")),
        *(("trainer", extra) for extra in ("trainer", "gpu")),
    ],
)
def test_all_that_is_imported_is_declared(part, extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = project["dependencies"] + project["optional-dependencies"].get(extra, [])
    declared = {canonicalize_name(Requirement(line).name) for line in listed}
    imported = set()
    for _, node in nodes_in(part):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module.partition(".")[0])
    providers = distributions_by_module()

    assert not {
        name
        for name in imported - sys.stdlib_module_names
        if not name.startswith("qnd")
        if declared.isdisjoint(map(canonicalize_name, [name, *providers.get(name, ())]))
    }


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for part in ("api", "cli", "client", "operator", "trainer"):
        for path, node in nodes_in(part):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path}:{node.lineno}")

    assert "TFQndJob" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
