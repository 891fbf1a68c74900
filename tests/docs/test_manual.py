"""The manual agrees with itself and with the code."""

import itertools
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from qnd_api.job import TFQndJob
from qnd_cli.main import qnd

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
SOURCE = ("api", "cli", "client", "operator", "trainer")
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")


def read(path):
    return path.read_text(encoding="utf-8")


def texts(*folders):
    files = (file for folder in folders for file in (ROOT / folder).rglob("*"))
    return [read(file) for file in files if file.suffix in (".py", ".j2", ".yaml", ".txt", ".sh")]


def blocks(*languages):
    found = (match for page in PAGES for match in BLOCK.findall(read(page)))
    return [block for language, block in found if language in languages]


def links(page):
    for link in re.findall(r"\]\(([^)]*)\)", BLOCK.sub("", read(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", read(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_not_stale(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/reference.py", tmp_path], check=True)

    written = {page.name: read(page) for page in tmp_path.iterdir()}

    assert len(written) == 4
    assert written == {name: read(DOCS / "reference" / name) for name in written}, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]

    assert broken == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"

    assert {target for target, _ in links(index)} == set(DOCS.rglob("*.md")) - {index}


def test_pages_that_the_code_names_exist():
    code = "\n".join(texts(*SOURCE, "benchmarks", "charts", "examples", "manifests", "scripts"))

    named = set(re.findall(r"\bdocs/[\w/-]+\.md|\b[A-Z]+\.md", code))

    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_commands_in_examples_have_real_verbs_and_options():
    shell = "\n".join(blocks("sh", "console")).replace("\\\n", " ")
    commands = re.findall(r"(?m)^(?:\$ )?qnd (.*)", shell)

    assert commands
    for command in commands:
        verb, *words = shlex.split(command, comments=True)
        known = {flag for option in qnd.commands[verb].params for flag in option.opts}
        own = itertools.takewhile(lambda word: word != "--", words)
        assert {word for word in own if word.startswith("-")} <= known, command


def test_manifests_in_examples_are_valid():
    manifests = [each for each in map(yaml.safe_load, blocks("yaml")) if "kind" in each]

    assert [TFQndJob.model_validate(each).metadata.name for each in manifests] == ["fashion"]


def test_variables_and_metrics_in_the_manual_are_in_the_code():
    manual = "\n".join(map(read, DOCS.rglob("*.md")))
    code = "\n".join(texts(*SOURCE))

    named = set(re.findall(r"\bQND_[A-Z_]+|\bqnd_[a-z_]+", manual))

    assert "QND_IS_LEADER" in named
    # Prometheus' client adds the ending to a counter's name.
    assert [name for name in named if name.removesuffix("_total") not in code] == []


def test_every_chart_value_is_listed():
    values = yaml.safe_load(read(ROOT / "charts/qnd-operator/values.yaml"))
    names = [
        name
        for key, value in values.items()
        for name in ([f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key])
    ]
    page = read(DOCS / "reference/operator.md")

    assert [name for name in names if f"`{name}`" not in page] == []
