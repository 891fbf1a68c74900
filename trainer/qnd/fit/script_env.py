"""The variables that a script sets before it imports TensorFlow or Keras, which qnd loads first."""

import ast
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace

_IMPORT = re.compile(r"(from|import) (.*, )?(tensorflow|keras)\b")
_SETTING = re.compile(r"(os\.)?environ(\[|\.setdefault\(|\.update\()")
# A notebook's `%env NAME=VALUE`.
_MAGIC = re.compile(
    r"get_ipython\(\)\.run_line_magic\('(?:set_)?env', '(\w+) *[= ] *([^'$\\{]*)'\)"
)
# Another Keras is refused when the script asks for it.
_REFUSED = ("KERAS_BACKEND", "TF_USE_LEGACY_KERAS")


def find(source: bytes) -> dict[str, str]:
    """Those of top-level statements that need nothing but the environment."""
    environ = dict(os.environ)
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for text in map(ast.unparse, ast.parse(source).body):
            if _IMPORT.match(text):
                break
            if magic := _MAGIC.fullmatch(text):
                environ[magic[1]] = magic[2]
            elif _SETTING.match(text):
                scope = {"os": SimpleNamespace(environ=environ), "environ": environ}
                with suppress(Exception):  # It needs more, or the script will raise it.
                    exec(text, scope | {"__builtins__": {"str": str}})
    changed = ((name, value) for name, value in environ.items() if value != os.environ.get(name))
    return {n: value for n, value in changed if isinstance(value, str) and n not in _REFUSED}


@contextmanager
def applied(source: bytes) -> Iterator[None]:
    """Only for this block, since the script will set them itself."""
    presets = find(source)
    before = {name: os.environ[name] for name in presets if name in os.environ}
    os.environ.update(presets)
    try:
        yield
    finally:
        for name in presets:
            os.environ.pop(name, None)
        os.environ.update(before)
