"""What an all-reduce leader keeps at hand, so that it can save when a follower dies unannounced.

The sum that fails may leave a step half applied, so the variables themselves cannot be trusted.
"""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import tensorflow as tf

from qnd.adapter import tf_functions
from qnd.distributed import all_reduce
from qnd.keras_model.state import on_host, size_of
from qnd.process import supervisor_link

Label = TypeVar("Label")
# A model that is larger gets no second copy in memory.
_MAX_BYTES = 512 << 20
# A copy is followed by this many times its own length of training.
_REST_FACTOR = 40
# A copy of this size costs next to nothing, and a larger one is reckoned at this speed.
_SMALL_BYTES = 4 << 20
_BYTES_PER_SECOND = 5e9
# Into memory that has to be asked of the kernel.
_FRESH_BYTES_PER_SECOND = 1e9


def hearing_of_lost_peers() -> AbstractContextManager[None]:
    """A sum may never notice that a peer has frozen or gone silent, while the supervisors do."""
    return supervisor_link.hearing_of_lost_peers(all_reduce.abort)


class Rollback(Generic[Label]):
    """A copy of variables, as often as that slows training by next to nothing."""

    def __init__(self, variables: Sequence[Any], *, is_for_one_step: bool) -> None:
        """A copy for one step stays on its device, in memory that the last one has just freed."""
        self._variables, self._bytes = variables, size_of(variables)
        self._is_for_one_step = is_for_one_step
        # A value that is read stays as it is: its next update copies it.
        read = (lambda each: each.read_value()) if is_for_one_step else on_host
        function = tf.function(lambda: list(map(read, variables)), autograph=False)
        self._read = function.get_concrete_function() if self._bytes <= _MAX_BYTES else None
        self._kept: tuple[Label, Sequence[Any]] | None = None
        self._last_time = time.monotonic() if is_for_one_step else -math.inf

    def renew(self, label: Label) -> None:
        """Between steps. `label` says how far training has come."""
        now = time.monotonic()
        # By size alone. How long a copy has taken says more of the machine's other work.
        speed = _BYTES_PER_SECOND if self._is_for_one_step else _FRESH_BYTES_PER_SECOND
        earned = max(_SMALL_BYTES, (now - self._last_time) / _REST_FACTOR * speed)
        if self._is_for_one_step or self._bytes <= earned:
            self._kept, self._last_time = None, now
        if self._read and self._bytes <= earned:
            self._kept = label, tf_functions.call_flat(self._read, [])

    def forget(self) -> None:
        self._kept = None

    def restore(self) -> tuple[Label, Sequence[Any]] | None:
        """Returns the label and the values that the variables have gone back to, if any."""
        for variable, value in zip(
            self._variables, self._kept[1] if self._kept else (), strict=False
        ):
            variable.assign(value)
        return self._kept
