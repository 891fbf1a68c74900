"""Globs over a store's objects, which match as they do on a disk."""

import itertools
import re

from wcmatch import glob

from qnd_api import stores
from qnd_api.stores.client import Client, Object

_MAGIC = re.compile(r"[*?\[]")


def fixed_folder(pattern: str) -> str:
    """All that comes before the first part with a wildcard."""
    parts = stores.join(pattern).split("/")
    return "/".join(itertools.takewhile(lambda part: not _MAGIC.search(part), parts))


def find(client: Client, pattern: str) -> list[Object]:
    if found := client.find(pattern):  # A name may hold brackets.
        return [found]
    if (folder := fixed_folder(pattern)) == stores.join(pattern):
        return []
    wanted = stores.relative(stores.join(pattern), folder)
    is_flat = "/" not in wanted and wanted != "**"
    objects = client.children(folder)[0] if is_flat else client.walk(folder)
    # Python's own glob knows no escapes, no [^a] and no [[:alpha:]].
    matcher = glob.compile(
        re.sub(r"[\\^:]", r"\\\g<0>", wanted), flags=glob.GLOBSTAR | glob.FORCEUNIX
    )
    return [each for each in objects if matcher.match(stores.relative(each.url, folder))]
