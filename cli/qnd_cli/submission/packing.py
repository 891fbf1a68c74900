"""Packs a script's folder into an archive that fits a ConfigMap."""

import gzip
import io
import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from qnd_cli import display
from qnd_cli.errors import UserError

# A ConfigMap holds 1 MiB.
MAX_ARCHIVE_BYTES = 1_000_000
# Beyond these there is no point in trying.
MAX_RAW_BYTES = 20_000_000
MAX_FILES = 10_000
_LARGEST_SHOWN = 5

_IGNORE_FILES = (".gitignore", ".qndignore")
_CLUTTER = GitIgnoreSpec.from_lines([".git", ".hg", "__pycache__/", ".*_cache/", ".DS_Store"])
_SECRETS = GitIgnoreSpec.from_lines(
    [
        *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials"),
        *("*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "*.ppk", "id_rsa*", "id_dsa*", "id_ecdsa*"),
        *("id_ed25519*", "kubeconfig", ".ssh", ".aws", ".kube", ".gnupg", ".docker"),
    ]
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\\n|\s)+[\w+/:]")

Rules = list[tuple[Path, GitIgnoreSpec]]


def pack(folder: Path, *, always: Sequence[Path]) -> bytes:
    folder = folder.resolve()
    try:
        sizes = {folder / path: (folder / path).stat().st_size for path in always}
        for path in _walk(folder, folder, _rules_above(folder)):
            sizes[path] = path.stat().st_size
            if len(sizes) > MAX_FILES:
                raise _too_large(folder, sizes, f"more than {MAX_FILES} files")
        if (total := sum(sizes.values())) > MAX_RAW_BYTES:
            raise _too_large(folder, sizes, display.describe_size(total))
        archive = _archive(folder, sorted(sizes), needed={folder / path for path in always})
    except OSError as error:
        raise UserError(
            f"cannot read {error.filename}: {error.strerror}; add it to .qndignore"
        ) from None
    if len(archive) > MAX_ARCHIVE_BYTES:
        raise _too_large(folder, sizes, f"{display.describe_size(len(archive))} when packed")
    return archive


def _read_rules(folder: Path, names: Sequence[str]) -> Rules:
    rules = []
    for path in filter(Path.is_file, (folder / name for name in names)):
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
        try:
            rules.append((folder, GitIgnoreSpec.from_lines(lines)))
        except ValueError as error:
            raise UserError(f"{path}: {error}") from None
    return rules


def _rules_above(folder: Path) -> Rules:
    """Those of the repository that the folder is in, outermost first."""
    root = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
    if root is None:
        return []
    between = [each for each in reversed(folder.parents) if each.is_relative_to(root)]
    rules = _read_rules(root, [".git/info/exclude"])
    rules += [rule for each in between for rule in _read_rules(each, _IGNORE_FILES)]
    # Whoever runs a script from an ignored folder does not mean to leave out all beside it.
    return [] if folder != root and _is_ignored(folder, rules) else rules


def _is_ignored(path: Path, rules: Rules) -> bool:
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(base).as_posix() + "/" * path.is_dir()).include
        if verdict is not None:
            return bool(verdict)
    return False


def _walk(top: Path, folder: Path, rules: Rules) -> Iterator[Path]:
    rules = rules + _read_rules(folder, _IGNORE_FILES)
    for path in sorted(folder.iterdir()):
        if _is_ignored(path, [(top, _CLUTTER)]) or _is_ignored(path, rules):
            continue
        target = Path(os.path.realpath(path))
        shown = path.relative_to(top)
        if not target.is_relative_to(top) or (path.is_symlink() and not target.is_file()):
            display.warn(f"not shipping {shown}, a link that leads to no file in the folder")
        elif any(_is_private(each.relative_to(top)) for each in (path, target)):
            display.warn(f"not shipping {shown}, which may be secret; see --env-from-secret")
        elif path.is_file():
            yield path
        # Virtual environments and qnd's own output are never code.
        elif path.is_dir() and not any(
            (path / mark).exists() for mark in ("pyvenv.cfg", ".qnd-lock")
        ):
            yield from _walk(top, path, rules)


def _is_private(path: Path) -> bool:
    return bool(_SECRETS.match_file(path.as_posix().lower()) or ".git" in path.parts)


def _archive(folder: Path, files: Sequence[Path], *, needed: set[Path]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in files:
            content, name = path.read_bytes(), path.relative_to(folder).as_posix()
            if _PRIVATE_KEY.search(content):
                if path in needed:
                    raise UserError(f"{name} holds a private key: pass it with --env-from-secret")
                display.warn(
                    f"not shipping {name}, which holds a private key; see --env-from-secret"
                )
                continue
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755 if path.stat().st_mode & 0o100 else 0o644
            # Fixed, for an archive that repeats. Zip files, and so wheels, know no earlier year.
            entry.mtime = 315_619_200
            archive.addfile(entry, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), mtime=0)


def _too_large(folder: Path, sizes: dict[Path, int], amount: str) -> UserError:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_LARGEST_SHOWN]
    lines = [f"  {display.describe_size(sizes[p]):>9}  {p.relative_to(folder)}" for p in largest]
    return UserError(
        f"{folder} holds {amount}, and code may be 1 MB when packed. The largest files:\n"
        + "\n".join(lines)
        + "\nList them in .gitignore or .qndignore. Upload data with `qnd push`, and put large"
        " code in an --image."
    )
