"""The calls that one `fit` has made of its step functions, and their replay after a restart.

Keras' own loop runs again from its first epoch, with steps that do nothing. So it makes the same
iterators and calls a PyDataset's hooks as often, and the data comes in the same order.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


class Stage(enum.StrEnum):
    """What a `fit` was about to do when it was saved."""

    STEP = "step"
    VALIDATION = "validation"
    RETURN = "return"
    # Never saved: it had returned, and has been given more epochs since.
    EPOCH = "epoch"


@dataclass
class Pass:
    """An epoch's training, or a validation."""

    calls: int = 0
    # Whether the last of them found that the input had ended.
    ran_out: bool = False
    # If it began an iterator that runs Python: the input's state then, and the global generators.
    start: Any = None
    # What has changed since the pass before, of the values that both it and callbacks can reach.
    settings: Any = None
    # The first format of save has the generators at its end instead.
    drawn: Any = None


class Replay:
    def __init__(self, earlier: Sequence[Pass] = (), stage: Stage | None = None) -> None:
        self.passes: list[Pass] = []
        self.earlier = earlier
        # None once the replay is over.
        self.replaying = stage

    def begin_pass(self) -> None:
        self.passes.append(Pass())

    def count(self, *, ran_out: bool = False) -> None:
        self.passes[-1].calls += 1
        self.passes[-1].ran_out = ran_out

    @property
    def is_in_last_pass(self) -> bool:
        return len(self.passes) >= len(self.earlier)

    @property
    def has_caught_up(self) -> bool:
        return self.is_in_last_pass and self.passes[-1].calls >= self.earlier[-1].calls

    @property
    def then(self) -> Pass:
        """The current pass, as it was saved."""
        return self.earlier[min(len(self.passes), len(self.earlier)) - 1]

    def replay(self) -> bool:
        """Count one call as it was made. Returns whether it had a batch."""
        now, then = self.passes[-1], self.then
        if now.calls >= then.calls:  # A callback had stopped it here.
            return False
        self.count(ran_out=then.ran_out and now.calls + 1 >= then.calls)
        if now.calls == then.calls:
            now.drawn = then.drawn
        return not now.ran_out
