"""The leader gives each of its actions a turn between steps, in the order of their list."""

from collections.abc import Sequence

from qnd.contracts.engine import Steps


class Action:
    """One job of the leader's. It overrides the moments that concern it."""

    # Set to end training.
    has_seen_enough = False

    def next_step(self, step: int) -> int | None:
        """Asked before steps are taken: the step at which it must have its turn."""
        return None

    def wants_summary(self, step: int) -> bool:
        return False

    def after(self, steps: Steps) -> None:
        pass

    def finish(self, *, is_cut_short: bool) -> None:
        """No more steps will come. If training was cut short, a later run will go on with it."""

    def close(self) -> None:
        pass


class Leader:
    """In any other task it has no actions."""

    def __init__(self, actions: Sequence[Action]) -> None:
        self._actions = actions

    @property
    def has_seen_enough(self) -> bool:
        return any(action.has_seen_enough for action in self._actions)

    def plan(self, step: int, pace: int) -> tuple[int, bool]:
        """How many steps to take before something is due, and whether that is a summary."""
        due = [action.next_step(step) for action in self._actions]
        count = max(1, min([pace, *(at - step for at in due if at is not None)]))
        return count, any(action.wants_summary(step + count) for action in self._actions)

    def after(self, steps: Steps) -> None:
        for action in self._actions:
            action.after(steps)

    def finish(self, *, is_cut_short: bool) -> None:
        for action in self._actions:
            action.finish(is_cut_short=is_cut_short)

    def close(self) -> None:
        for action in self._actions:
            action.close()
