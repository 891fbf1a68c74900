"""Looks at the versions of TensorFlow and Keras before qnd first relies on them."""

import functools

from qnd.process import logs
from qnd.process.errors import UserError
from qnd_api import versions


@functools.cache
def check() -> None:
    found = versions.installed()
    if refusal := versions.refusal(found):
        raise UserError(refusal)
    if not versions.is_tested(found):
        logs.say_on_stderr(
            f"this is {versions.describe(found)}, and qnd is tested with {versions.SUPPORTED}. "
            "It checks each part that it relies on, and says if one is missing"
        )
