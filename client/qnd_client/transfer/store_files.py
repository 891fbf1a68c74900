"""Lists, uploads and removes what is at a URL, as the files that a disk would show."""

import posixpath
from pathlib import Path

from qnd_api import stores
from qnd_api.errors import Error
from qnd_api.stores import commits
from qnd_api.stores.client import in_parallel
from qnd_client import console
from qnd_client.files import LocalFile, accessing, files_to_push
from qnd_client.store_credentials import own_client
from qnd_client.transfer.claim_files import DirectoryEntry


def entries(url: str) -> list[DirectoryEntry]:
    client = own_client()
    if one := client.find(url):
        return [DirectoryEntry(posixpath.basename(one.url), one.size)]
    objects, folders = client.children(url)
    files = commits.files_among(client, url, objects)
    if not (files or folders or client.contents(url)[1]):
        raise Error(f"{url} holds no files")
    found = [DirectoryEntry(name, sum(p.size for p in parts)) for name, parts in files.items()]
    found += [DirectoryEntry(name, None) for name in folders if name != commits.PIECES]
    return sorted(found, key=lambda entry: entry.name)


def remove(url: str, *, recursive: bool) -> None:
    client = own_client()
    one, (inner, marks) = client.find(url), client.contents(url)
    if not (one or inner or marks):
        raise Error(f"{url} is no object; a checkpoint's files go only with their whole folder")
    if not (one or recursive):
        raise Error(f"{stores.join(url)} is a folder: add -r")
    client.delete(each.url for each in (one, *(inner if recursive else ())) if each)
    if recursive:
        # A mark that has the folder's very name lies beside it.
        client.delete({*marks, f"{stores.join(url)}/"})


def push(folder: Path, url: str) -> None:
    """Each file takes its name only once it is whole."""
    files, client = files_to_push(folder), own_client()
    if odd := next((file for file in files if not str(file.name).isprintable()), None):
        raise Error(f"a store cannot hold the name {str(odd.name)!r}: rename the file")
    size = sum(file.size for file in files)
    client.find(url)
    with console.progress_bar(of_bytes=True) as bar:
        row = bar.add_task(url, total=size)

        def send(file: LocalFile) -> None:
            with accessing(file.path):
                client.upload(file.path, stores.join(url, str(file.name)))
            bar.advance(row, file.size)

        in_parallel(send, files)
    console.say(f"pushed {len(files)} files, {console.describe_size(size)}, to {url}")
