"""How a tensor lies among the replicas, and what else is known of it before it is computed."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from qnd.keras_model.step.graph import Node
from qnd.keras_model.step.sizes import Dims, Size


@dataclass(frozen=True)
class Split:
    """The axis holds `blocks` equal runs. Of each, a replica has the share that it has of rows."""

    axis: int
    blocks: int = 1


class Partial(enum.Enum):
    """Each replica has a term, and the tensor is their sum."""

    SUM = enum.auto()


PARTIAL = Partial.SUM
# None means that each replica has all of it.
Layout = Split | Partial | None


@dataclass(frozen=True, kw_only=True)
class Facts:
    """For a TensorList they are those of its elements."""

    dims: Dims | None
    # The elements of a small integer tensor, such as a shape, as nested lists of sizes.
    elements: Any = None
    layout: Layout = None
    # Of one that is whole: how it would be split, if a split operation asked for it.
    hint: Split | None = None
    is_from_rows: bool = False
    # Whether it can be computed first: from whole tensors, before any effect.
    is_early: bool = False
    is_list: bool = False
    is_empty_list: bool = False

    @property
    def split(self) -> Split | None:
        return self.layout if isinstance(self.layout, Split) else self.hint


@dataclass(frozen=True)
class Site:
    """What a rule is told."""

    node: Node
    inputs: Sequence[Facts]
    outputs: Sequence[Dims | None]

    def rank(self, at: int = 0) -> int:
        return len(self.dims(at))

    def dims(self, at: int = 0) -> Dims:
        return _known(self.inputs[at].dims)  # type: ignore[no-any-return]

    def output_dims(self, at: int = 0) -> Dims:
        return _known(self.outputs[at])  # type: ignore[no-any-return]

    def elements(self, at: int) -> Any:
        return _known(self.inputs[at].elements)

    def constants(self, at: int) -> list[int]:
        """Of a scalar or a vector."""
        given: list[Size] = x if isinstance(x := self.elements(at), list) else [x]
        return [_known(each if isinstance(each, int) else None) for each in given]

    def axes(self, at: int, rank: int) -> list[int]:
        return [each % max(rank, 1) for each in self.constants(at)]


class NotKnownError(Exception):
    """A rule needs what only a run would tell, and so does not apply."""


class NotSplittableError(Exception):
    """The message completes "it ..."."""


def _known(thing: Any) -> Any:
    if thing is None:
        raise NotKnownError
    return thing


@dataclass(frozen=True)
class Sharding:
    """A way to run an operation on a replica's share: each input's and output's split axis."""

    inputs: Mapping[int, int]
    outputs: Sequence[int | Partial]
    # For each input that is a shape, the element that must become the share's size.
    shapes: Mapping[int, int] = field(default_factory=dict)
    # Whether the split axis is as long in the outputs as in the inputs.
    keeps_size: bool = True
    # The outputs' blocks for each of the inputs'.
    blocks: Fraction = Fraction(1)
    # In place of the operation itself. It gets the inputs, the replica's share and `copy`.
    compute: Callable[..., Sequence[Any]] | None = None
