"""The results of a `ClusterCoordinator`'s calls."""

from typing import Any

from qnd.adapter.capability import needed_to

_needed = needed_to("train a Keras model on ps")


@_needed
def has_arrived(remote_value: Any) -> bool:
    """Whether a coordinator's result is on this task, so that `fetch` asks no other."""
    return bool(remote_value._has_fetched_to_local)
