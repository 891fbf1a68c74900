"""A folder in the helper pod as it was at one moment, though a job saves and prunes in it.

An open file outlives its name. So each file that may go is held open by a sleeping process, and
is read through that. This needs no room in the claim, and no right to write to it.
"""

import re
import shlex
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from qnd_client.transfer.remote_shell import Exec

# Each is a process, in a pod with little memory.
MAX_HELD = 200
MAX_SECONDS = 20
_MIN_ROUNDS = 3
_HOLD_SECONDS = 7 * 24 * 3600
_CHECKPOINT = re.compile(r"(\.index|\.data-\d+-of-\d+|/checkpoint)$")
# What the trainer calls a file or folder until it is whole.
_UNFINISHED = "/unfinished-"
_KNOWN_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
# No path has two slashes in a row.
_FORMAT, _END = "%f|%i|%s|%Y|%y|%n//", "//\n"


@dataclass(frozen=True)
class FileStat:
    """Equal to another if it is the same file under the same name, whatever was written to it."""

    name: str
    inode: int
    mode: int = field(compare=False)
    size: int = field(compare=False)
    modified: tuple[int, str] = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class FolderSnapshot:
    folders: list[str]
    # Where each can be read.
    files: dict[FileStat, str]
    # Where each leads.
    links: dict[str, str]
    # Devices and the like.
    others: list[str]
    unfinished: list[str]
    # Why it may lack files, or mix moments.
    flaw: str | None


def take(shell: Exec, folder: str, *, is_running: bool) -> FolderSnapshot:
    """Lists and holds, until nothing has gone from one listing to the next."""
    holders: dict[FileStat, int] = {}
    before: set[FileStat] | None = None
    deadline, rounds = time.monotonic() + MAX_SECONDS, 0
    while True:
        entries, errors = _list(shell, folder)
        files = [entry for entry in entries if stat.S_ISREG(entry.mode)]
        unfinished = {file for file in files if is_running and _UNFINISHED in file.name}
        now = set(files) - unfinished
        errors = _hold(shell, folder, _likeliest_to_go(now), holders) or errors
        is_still = before is not None and before <= now
        rounds += 1
        is_hopeless = (before == now and not is_running) or time.monotonic() > deadline
        if (is_still and not errors) or (is_hopeless and rounds >= _MIN_ROUNDS):
            break
        before = now
    return FolderSnapshot(
        folders=[
            entry.name
            for entry in entries
            if stat.S_ISDIR(entry.mode) and not (is_running and _UNFINISHED in entry.name)
        ],
        files={
            file: _held_path(holders[file]) if file in holders else folder + file.name[1:]
            for file in sorted(now, key=_safe_order)
        },
        links=_targets(shell, folder, [e.name for e in entries if stat.S_ISLNK(e.mode)]),
        others=[e.name for e in entries if stat.S_IFMT(e.mode) not in _KNOWN_KINDS],
        unfinished=sorted(file.name for file in unfinished),
        flaw=errors or (None if is_still else "its files never stood still"),
    )


def look_again(shell: Exec, paths: Iterable[str]) -> dict[str, FileStat]:
    """Those that still exist, by path."""
    output, _ = shell.run(f"stat -L -c '{_FORMAT}' {shlex.join(paths)}")
    return {entry.name: entry for entry in _parse(output)}


def _targets(shell: Exec, folder: str, links: list[str]) -> dict[str, str]:
    if not links:
        return {}
    each = "readlink \"$name\"; printf '%s' '//\n'"
    output, _ = shell.run(
        f"cd {shlex.quote(folder)} && for name in {shlex.join(links)}; do {each}; done"
    )
    return {
        name: text.removesuffix("\n") for name, text in zip(links, output.split(_END), strict=False)
    }


def _list(shell: Exec, folder: str) -> tuple[list[FileStat], str]:
    find = f"find . -path ./lost+found -prune -o -exec stat -c '{_FORMAT}' {{}} +"
    output, errors = shell.run(f"cd {shlex.quote(folder)} && {find}")
    return _parse(output), errors


def _parse(output: str) -> list[FileStat]:
    rows = (record.split("|", 5) for record in output.split(_END)[:-1])
    return [
        FileStat(name, int(inode), int(mode, 16), int(size), (int(second), exact))
        for mode, inode, size, second, exact, name in rows
    ]


def _likeliest_to_go(files: set[FileStat]) -> list[FileStat]:
    ranked = sorted(files, key=lambda f: (bool(_CHECKPOINT.search(f.name)), f.modified, f.name))
    return ranked[::-1][:MAX_HELD]


def _safe_order(file: FileStat) -> tuple[bool, bool, str]:
    """A checkpoint counts once it has its index, and the state file names checkpoints."""
    return file.name.endswith("/checkpoint"), file.name.endswith(".index"), file.name


def _hold(shell: Exec, folder: str, wanted: list[FileStat], holders: dict[FileStat, int]) -> str:
    """Makes `holders` those of the wanted files. If one could not be held, returns why."""
    spare = [holders.pop(file) for file in holders.keys() - set(wanted)]
    new = [file for file in wanted if file not in holders]
    if not (new or spare):
        return ""
    names = shlex.join(folder + file.name[1:] for file in new)
    output, errors = shell.run(f"""
        for name in {names}; do
            if command exec 3<"$name"; then sleep {_HOLD_SECONDS} >/dev/null 2>&1 & echo $!
            else echo 0; fi
        done
        {f"kill {' '.join(map(str, spare))}" if spare else ""}
    """)
    pids = dict(zip(new, map(int, output.split()), strict=False))
    held = look_again(shell, (_held_path(pid) for pid in pids.values() if pid))
    for file, pid in pids.items():
        if found := held.get(_held_path(pid)):
            # Under its own inode, so that one that was replaced meanwhile is not mistaken.
            holders[FileStat(file.name, found.inode, found.mode, found.size, found.modified)] = pid
    lacking = [file.name for file in new if file not in holders]
    return (errors or f"{lacking[0]} is replaced all the time") if lacking else ""


def _held_path(pid: int) -> str:
    return f"/proc/{pid}/fd/3"
