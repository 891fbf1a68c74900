"""How checkpoints lie in a store.

A file is cut into pieces whose names are never used again. It exists once its folder's record lists
it. So one conditional write commits a checkpoint, no upload can overwrite another's, and a writer
that dies leaves no multipart upload, which no listing would show.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from qnd_api import records, stores
from qnd_api.stores.client import PIECE_BYTES, Client, Object

RECORD = ".qnd-commits.json"
PIECES = ".qnd-pieces"
FORMAT = 1

# By a file's name: the objects that it is made of.
Files = dict[str, list[Object]]


def decode(client: Client, url: str, content: bytes) -> dict[str, Any]:
    """Of this record, or of any other that has a format."""
    record = records.parse(content) or {}
    if not isinstance(record.get("format"), int):
        raise client.error(f"{url} is damaged: restore it, or use another output", False)
    if record["format"] > FORMAT:
        raise client.error(f"{url} was written by a newer qnd: use that", False)
    return record


def pieces_of(folder: str, file: Mapping[str, Any]) -> list[Object]:
    size = file["size"]
    return [
        Object(
            stores.join(folder, PIECES, f"{file['id']}-{number}"),
            min(PIECE_BYTES, size - start),
            file["time"],
        )
        for number, start in enumerate(range(0, max(size, 1), PIECE_BYTES))
    ]


def files_among(client: Client, folder: str, objects: Iterable[Object]) -> Files:
    """What a disk would hold in their place, by the names under the folder."""
    plain: Files = {}
    committed: Files = {}
    for each in objects:
        name = stores.relative(each.url, folder)
        parent, base = os.path.split(name)
        if base == RECORD and (found := client.read(each.url)):
            for own, file in decode(client, each.url, found[0])["files"].items():
                committed[os.path.join(parent, own)] = pieces_of(stores.join(folder, parent), file)
        elif base != RECORD and os.path.basename(parent) != PIECES:
            plain[name] = [each]
    return plain | committed
