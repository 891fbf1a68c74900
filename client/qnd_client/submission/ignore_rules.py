"""Which of a folder's files are code: not those that are ignored, or may be secret."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from qnd_api.errors import Error
from qnd_api.names import RECORD_FOLDER
from qnd_client.files import decode

_IGNORE_FILES = (".gitignore", ".qndignore")
_CLUTTER = GitIgnoreSpec.from_lines(
    [".git", ".hg", "__pycache__/", ".*_cache/", ".ipynb_checkpoints/", ".DS_Store"]
)
_SECRETS = GitIgnoreSpec.from_lines(
    [
        *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials"),
        *("*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "*.ppk", "id_rsa*", "id_dsa*", "id_ecdsa*"),
        *("id_ed25519*", "kubeconfig", ".ssh", ".aws", ".kube", ".gnupg", ".docker"),
    ]
)
# One that escapes nothing is Windows' slash.
_BACKSLASH = re.compile(r"\\(?=[\w.]|$)|(?<=\w)\\(?=\*)")

Rules = list[tuple[Path, GitIgnoreSpec]]
Warn = Callable[[str], object]


def walk(folder: Path, warn: Warn) -> Iterator[Path]:
    return _walk(folder, folder, _rules_above(folder, warn), warn)


def _read_rules(folder: Path, names: Sequence[str], warn: Warn) -> Rules:
    rules = []
    for path in filter(Path.is_file, (folder / name for name in names)):
        is_ours, lines = path.name == ".qndignore", []
        for number, line in enumerate(decode(path.read_bytes(), "replace").splitlines(), 1):
            if line.startswith("#"):
                continue
            line = _BACKSLASH.sub("/", line.strip()) if is_ours else line
            if flaw := _flaw(line):
                # What ours lists must never be shipped. Git's means what it does to git.
                if is_ours:
                    raise Error(f"{path}:{number}: {flaw}")
                warn(f"{path}:{number} matches nothing, as for git: {flaw}")
            else:
                lines.append(unicodedata.normalize("NFC", line))
        rules.append((folder, GitIgnoreSpec.from_lines(lines)))
    return rules


def _flaw(line: str) -> str | None:
    if "\ufffd" in line:
        return "it is not UTF-8 or UTF-16 text, so save the file as UTF-8"
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return f"{line} is no pattern; folders are parted by /"
    return None


def _rules_above(folder: Path, warn: Warn) -> Rules:
    """Those of the repository that the folder is in, outermost first."""
    root = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
    if root is None:
        return []
    between = [each for each in reversed(folder.parents) if each.is_relative_to(root)]
    rules = _read_rules(root, [".git/info/exclude"], warn)
    rules += [rule for each in between for rule in _read_rules(each, _IGNORE_FILES, warn)]
    # Whoever runs a script from an ignored folder does not mean to leave out all beside it.
    return [] if folder != root and _is_ignored(folder, rules) else rules


def _is_ignored(path: Path, rules: Rules) -> bool:
    for base, spec in reversed(rules):
        # Neither the locale nor macOS's spelling of accents may hide a name from its rule.
        name = os.fsencode(path.relative_to(base).as_posix()).decode(errors="surrogateescape")
        verdict = spec.check_file(unicodedata.normalize("NFC", name) + "/" * path.is_dir()).include
        if verdict is not None:
            return bool(verdict)
    return False


def _walk(top: Path, folder: Path, rules: Rules, warn: Warn) -> Iterator[Path]:
    rules = rules + _read_rules(folder, _IGNORE_FILES, warn)
    for path in sorted(folder.iterdir()):
        if _is_ignored(path, [(top, _CLUTTER)]) or _is_ignored(path, rules):
            continue
        target = Path(os.path.realpath(path))
        shown = path.relative_to(top)
        if not target.is_relative_to(top) or (path.is_symlink() and not target.is_file()):
            warn(f"not shipping {shown}, a link that leads to no file in the folder")
        elif any(_is_private(each.relative_to(top)) for each in (path, target)):
            warn(f"not shipping {shown}, which may be secret; see --env-from-secret")
        elif path.is_file():
            yield path
        # Virtual environments and qnd's own output are never code.
        elif path.is_dir() and not any(
            (path / mark).exists() for mark in ("pyvenv.cfg", ".qnd-lock", RECORD_FOLDER)
        ):
            yield from _walk(top, path, rules, warn)


def _is_private(path: Path) -> bool:
    return bool(_SECRETS.match_file(path.as_posix().lower()) or ".git" in path.parts)
