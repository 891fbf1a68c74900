"""What supervisors exchange: each says how it is, and the leader's says how all should be."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qnd.contracts.membership import MemberState, Standing, View, view_from


@dataclass(frozen=True, kw_only=True)
class Report:
    """One supervisor's state."""

    task: str
    # Tells it from the supervisors that had this task before.
    supervisor: str
    # Where its next trainer will listen. None until it is ready to start one.
    address: str | None = None
    leaving: bool = False
    # The others describe its last trainer, which its address names.
    trainer: str | None = None
    round: str | None = None
    running: bool = False
    # Set only if the trainer ended of itself.
    exit_code: int | None = None
    state: MemberState = field(default_factory=MemberState)
    # The last that it has been told of. A leader's successor goes on from there.
    view: View | None = None

    @property
    def survives(self) -> bool:
        """Whether its last trainer has said that it outlives its peers."""
        return self.state.standing in (Standing.SURVIVING, Standing.FINISHING)

    @property
    def has_state(self) -> bool:
        return self.running and self.survives

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> "Report":
        state, view = MemberState(**fields.pop("state")), view_from(fields.pop("view"))
        return cls(state=state, view=view, **fields)


@dataclass(frozen=True, kw_only=True)
class Order:
    """How all supervisors should be. Any trainer that it does not name is killed."""

    round: str | None = None
    addresses: Mapping[str, str] = field(default_factory=dict)
    # Those of them that train together. The others are newcomers.
    view: View | None = None
    crashes: int = 0
    # The leader's script has succeeded.
    over: bool = False
    # The supervisor whose trainer's error is its own, and no effect of another fault.
    failed: str | None = None

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> "Order":
        return cls(view=view_from(fields.pop("view")), **fields)
