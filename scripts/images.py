#!/usr/bin/env python3
"""Build the operator and trainer images, then push them or load them into a test cluster.

Uses only the standard library, so that it runs before any virtual environment exists.
"""

import argparse
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import node_images
import platforms

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qnd"
BOOTSTRAPPED_BASE = "localhost/qnd-base:bookworm"
CERTIFICATES = "/etc/ssl/certs"


@dataclass(frozen=True, kw_only=True)
class Image:
    name: str
    target: str
    build_args: tuple[str, ...]
    dockerfile: str = "Dockerfile"


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, cwd=ROOT, stdout=sys.stderr)


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def succeeds(*command: str) -> bool:
    return bool(shutil.which(command[0])) and not (
        subprocess.run(command, capture_output=True).returncode
    )


def find_builder() -> str:
    if succeeds("docker", "info"):
        return "docker"
    if shutil.which("buildah"):
        return "buildah"
    sys.exit("Building images needs a running Docker engine, or buildah.")


def bootstrap_base() -> None:
    """Make a base image from Debian's packages, for machines that reach no image registry."""
    if succeeds("buildah", "inspect", "--type=image", BOOTSTRAPPED_BASE):
        return
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        rootfs = Path(folder, "rootfs")
        packages = "python3,python3-venv,ca-certificates"
        run("debootstrap", "--variant=minbase", f"--include={packages}", "bookworm", rootfs)
        shutil.rmtree(rootfs / "var/cache/apt/archives")
        container = output("buildah", "from", "scratch")
        run("buildah", "add", "--quiet", container, rootfs, "/")
        run("buildah", "commit", "--quiet", "--rm", container, BOOTSTRAPPED_BASE)


def fingerprint(image: Image) -> str:
    """A hash of all in the checkout that the image is made from."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    digest = hashlib.sha256(repr(image).encode())
    sources = [line[1:] for line in lines if line.startswith("!") and image.target != "own"]
    for name in [image.dockerfile, *sources]:
        for path in sorted([ROOT / name, *(ROOT / name).rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(f"{path.relative_to(ROOT)}\0{path.stat().st_mode}\0".encode())
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def build(image: Image, *, builder: str, platform: str | None = None) -> None:
    options = [f"--file={image.dockerfile}", f"--target={image.target}", f"--tag={image.name}"]
    options += [f"--build-arg={argument}" for argument in image.build_args]
    if platform:
        options.append(f"--platform={platform}")
    if builder == "buildah":
        # chroot works where containers cannot nest; a package proxy may need our certificates.
        options += ["--layers", "--isolation=chroot", f"--volume={CERTIFICATES}:{CERTIFICATES}:ro"]
    run(builder, "build", *options, ".")
    if platform:
        platforms.check_built(image.name, built=platform_of(image, builder), wanted=platform)


def platform_of(image: Image, builder: str) -> str:
    fields = "{{.Os}}/{{.Architecture}}"
    if builder == "buildah":
        fields = "{{.OCIv1.OS}}/{{.OCIv1.Architecture}}"
    return output(builder, "inspect", "--type=image", f"--format={fields}", image.name)


def export(image: Image, *, wanted: str) -> Path:
    """Build into an OCI folder, unless it is up to date. Old layers there are not written again."""
    layout = CACHE / "images" / image.name.replace("/", "_").replace(":", "_")
    stamp = layout / "fingerprint"
    if not stamp.exists() or stamp.read_text() != wanted:
        build(image, builder="buildah")
        layout.mkdir(parents=True, exist_ok=True)
        stamp.unlink(missing_ok=True)
        (layout / "index.json").unlink(missing_ok=True)
        # Unlike push, commit can write uncompressed layers, which it recognises the next time.
        container = output("buildah", "from", "--pull-never", image.name)
        destination = f"oci:{layout}:{image.name}"
        run("buildah", "commit", "-q", "--rm", "--disable-compression", container, destination)
        used = set(node_images.blobs_of(layout).values())
        for path in set(layout.glob("blobs/*/*")) - used:
            path.unlink()
        stamp.write_text(wanted)
    return layout


def load_kind(image: Image, *, builder: str, cluster: str) -> None:
    if builder == "docker":
        run("kind", "load", "docker-image", f"--name={cluster}", image.name)
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "image.tar")
        run("buildah", "push", image.name, f"docker-archive:{archive}:{image.name}")
        run("kind", "load", "image-archive", f"--name={cluster}", archive)


def parse_arguments() -> argparse.Namespace:
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    parser = argparse.ArgumentParser(description="Build qnd's operator and trainer images.")
    option = parser.add_argument
    option("--registry", default="localhost", help="prefix of the images' names (localhost)")
    option("--tag", default=version, help=f"their tag ({version})")
    option("--gpu", action="store_true", help="also build qnd-trainer-gpu, with CUDA")
    option("--for-tests", action="store_true", help="also build qnd-own, which has no qnd")
    option("--base-image", help="an image with Python 3.11 or newer")
    option("--platform", type=platforms.parse, help="linux/amd64 or linux/arm64 (this machine's)")
    option("--builder", choices=["docker", "buildah"], help="default: docker if its engine runs")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--push", action="store_true", help="push to --registry")
    where("--kind", nargs="?", const="kind", metavar="CLUSTER", help="load into a kind cluster")
    where("--local", action="store_true", help="load into the cluster of scripts/cluster.sh")
    arguments = parser.parse_args()
    if arguments.push and arguments.registry == "localhost":
        parser.error("--push needs --registry")
    if arguments.local and arguments.builder == "docker":
        parser.error("--local builds with buildah, not docker")
    if arguments.local and arguments.platform:
        parser.error("--local builds for this machine: leave out --platform")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    builder = "buildah" if arguments.local else arguments.builder or find_builder()
    base = arguments.base_image or (BOOTSTRAPPED_BASE if arguments.local else None)
    variants = [("operator", "operator", 0), ("trainer", "trainer", 0)]
    if arguments.gpu:
        variants.append(("trainer-gpu", "trainer", 1))
    if arguments.for_tests:
        variants.append(("own", "own", 0))
    images = [
        Image(
            name=f"{arguments.registry}/qnd-{name}:{arguments.tag}",
            target=target,
            build_args=(f"GPU={gpu}", *([f"BASE_IMAGE={base}"] if base else [])),
            dockerfile="tests/e2e/own.Dockerfile" if target == "own" else "Dockerfile",
        )
        for name, target, gpu in variants
    ]

    if arguments.local:
        node_images.nodes()  # Fails before a long build if the cluster is down.
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "images.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if base == BOOTSTRAPPED_BASE:
            bootstrap_base()
        for image in images:
            # Taken first, so that an edit during the build counts as a change next time.
            inputs = fingerprint(image)
            if arguments.local:
                node_images.load(image.name, export(image, wanted=inputs))
            else:
                build(image, builder=builder, platform=arguments.platform)
            if arguments.push:
                if not arguments.platform:
                    platforms.check_push(image.name, built=platform_of(image, builder))
                run(builder, "push", image.name)
            if arguments.kind:
                load_kind(image, builder=builder, cluster=arguments.kind)
            print(image.name, inputs, flush=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"failed: {' '.join(map(str, error.cmd))}")
    except FileNotFoundError as error:
        sys.exit(f"not found: {error.filename}")
