"""images.py against stand-ins for Docker and kubectl, since this machine has one processor type."""

import subprocess
import sys

import pytest

from cluster import ROOT

# An Apple laptop's, with a base image for both processors unless it is called arm-only.
DOCKER = """#!/bin/sh
case "$*" in
  build*arm-only*) echo linux/arm64 >built ;;
  build*--platform=linux/amd64*) echo linux/amd64 >built ;;
  build*) echo linux/arm64 >built ;;
  *inspect*) read -r platform <built; echo "$platform" ;;
  push*) read -r platform <built; echo "$platform" >>pushed ;;
esac
"""


@pytest.mark.parametrize(
    ("options", "nodes", "pushed", "said"),
    [
        ([], "linux/amd64 linux/amd64", None, "Give --platform linux/amd64"),
        (["--platform=linux/amd64"], "linux/amd64", "linux/amd64", ""),
        (["--platform=arm64"], "linux/amd64", "linux/arm64", ""),
        ([], "linux/arm64 windows/amd64", "linux/arm64", ""),
        ([], "linux/arm64 linux/amd64", "linux/arm64", "kubernetes.io/arch"),
        ([], "", "linux/arm64", "runs only on linux/arm64"),
        (["--platform=amd64", "--base-image=arm-only"], "", None, "came out for linux/arm64"),
        (["--platform=x86"], "", None, "give linux/amd64 or linux/arm64"),
    ],
)
@pytest.mark.thorough(after=1)
def test_no_image_is_silently_pushed_for_the_wrong_processor(
    tmp_path, options, nodes, pushed, said
):
    docker = DOCKER.replace("\n", f"\ncd '{tmp_path}'\n", 1)
    for name, text in {"docker": docker, "kubectl": f"#!/bin/sh\necho {nodes}"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "pushed").touch()

    result = subprocess.run(
        [sys.executable, ROOT / "scripts/images.py", "--registry=r.example", "--push", *options],
        env={"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert (tmp_path / "pushed").read_text().split() == ([pushed] * 2 if pushed else [])
    assert (result.returncode == 0) == bool(pushed)
    assert said in result.stderr if said else not result.stderr
