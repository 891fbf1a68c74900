"""With the real pip, on an index that is a folder."""

import json
import subprocess
import sys

import pytest

from packages import write_wheel
from qnd_api import install_packages, versions


@pytest.fixture
def install(tmp_path):
    def run(verb, folder, given, *arguments):
        (tmp_path / folder).mkdir(exist_ok=True)
        words = [verb, tmp_path / folder, given, "--no-index", "--find-links=index", *arguments]
        command = [sys.executable, "-P", install_packages.__file__, *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        if done.returncode:
            return done.stderr.splitlines()[-1]
        return json.loads((tmp_path / folder / install_packages.LIST).read_text())

    return run


@pytest.mark.thorough
def test_a_later_task_gets_the_leaders_versions_although_newer_ones_have_appeared(
    install, tmp_path
):
    index, listed = tmp_path / "index", tmp_path / "list"
    write_wheel(index, "top", 1, "under", "tensorflow", "tensorflow-cpu")
    write_wheel(index, "under", 1)
    wanted = ["--upgrade", "top", "six"]
    resolved = install("resolve", "leader", " ".join(versions.bounds()), *wanted)
    listed.write_text(json.dumps(resolved))
    for name in ("top", "under", "six"):
        write_wheel(index, name, 99)

    assert resolved == ["top==1", "under==1"]
    assert install("repeat", "worker", listed, *wanted) == resolved
    assert (tmp_path / "worker/site/top.py").read_text() == "VERSION = '1'\n"


@pytest.mark.parametrize(
    ("requirement", "named"),
    [("tensorflow==2.15", "tensorflow==2.15"), ("addons", "addons 1 depends on keras<3")],
)
@pytest.mark.thorough(after=1)
def test_a_requirement_for_an_unsupported_version_is_refused_by_name(
    install, tmp_path, requirement, named
):
    for wheel in (("tensorflow", "2.15"), ("keras", "2.15"), ("addons", 1, "keras<3")):
        write_wheel(tmp_path / "index", *wheel)

    error = install("resolve", "leader", " ".join(versions.bounds()), requirement)

    assert f"unsupported version in the image's place: {named}, and qnd needs " in error


@pytest.mark.thorough
def test_a_branch_that_has_moved_since_the_leader_installed_it_is_named(install, tmp_path):
    def commit():
        git = ["git", "-C", project, "-c", "user.name=a", "-c", "user.email=a@example.com"]
        for words in (["init"], ["add", "."], ["commit", "--allow-empty", "--message=a"]):
            subprocess.run([*git, *words], check=True)

    wheel = write_wheel(project := tmp_path / "project", "top", 1).name
    system = 'requires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    (project / "pyproject.toml").write_text(f"[build-system]\n{system}")
    build = f"def build_wheel(to, *_, **__):\n  shutil.copy({wheel!r}, to)\n  return {wheel!r}"
    (project / "backend.py").write_text(f"import shutil\n{build}")
    commit()
    resolved = install("resolve", "leader", "", url := f"git+file://{project}")
    (tmp_path / "list").write_text(json.dumps(resolved))
    commit()

    assert f"{resolved[0]} has changed" in install("repeat", "worker", tmp_path / "list", url)
