"""Tells the paths of the system, of Python and of qnd from the user's own."""

import functools
import os
import site
import sys

from qnd.process.supervisor_link import SCRATCH_PREFIX

_SYSTEM = ("/dev", "/proc", "/sys", "/etc", "/lib", "/usr/lib", "/usr/share/fonts", "/var/run")


def is_of_the_system(path: str) -> bool:
    """Also what libraries keep in the home folder. They look after it by themselves."""
    is_of_keras = path.startswith(os.path.expanduser("~/.keras/"))
    is_hidden = path.startswith(os.path.expanduser("~/.")) and not is_of_keras
    return is_hidden or SCRATCH_PREFIX in path or path.startswith(_folders())


@functools.cache
def _folders() -> tuple[str, ...]:
    python = [os.path.join(each, "lib") for each in (sys.prefix, sys.base_prefix)]
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    return tuple(os.path.join(x, "") for x in (*_SYSTEM, *python, *site.getsitepackages(), ours))
