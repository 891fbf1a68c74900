"""A user's input function with all that it needs to become an Estimator's `input_fn`."""

import functools
import glob
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qnd.contracts.spec import ModeKeys
from qnd.process.arguments import asked_for
from qnd.storage import paths
from qnd_api import stores

if TYPE_CHECKING:
    from qnd.inputs.deferred_maps import Stateless

# Shares whose sizes differ by less count as even.
_EVEN_SPREAD = 0.01


@dataclass(frozen=True, kw_only=True)
class Source:
    function: Callable[..., Any]
    mode: str = ModeKeys.EVAL
    # None when the function finds its own data.
    files: Sequence[str] | None = None
    shuffles: bool = False
    # None repeats for ever.
    epochs: int | None = 1
    batch_size: int = 64
    batch_inputs: bool = True
    example_capacity: int = 1024
    filename_capacity: int = 32
    threads: int = 1
    seed: int | None = None
    # This task's index among those that share the data.
    shard: int = 0
    shards: int = 1
    # An Estimator's own `input_fn`, which batches and may repeat by itself.
    is_plain: bool = False
    # The function gives each task other data, so there is nothing to share.
    shares_itself: bool = False
    # Whether a run that ended at its last step leaves the rest of its epochs to the next.
    outlives_a_run: bool = False
    # Known from an earlier call. Arrays need no graph, and the function may need to be outside one.
    gives_arrays: bool = False
    # What it has given for all files, by seed. A later stream of one training need not load that.
    kept: dict[int, Any] | None = None
    # From the job's seed: what gives each element its own noise, where the engine can.
    stateless_maps: "Callable[[int], Stateless] | None" = None

    @property
    def is_training(self) -> bool:
        return self.mode == ModeKeys.TRAIN

    @functools.cached_property
    def is_stored(self) -> bool:
        return any(map(stores.is_url, self.files or ()))

    def shares_by_record(self, readers: int) -> bool:
        return readers > 1 and len(self.files or ()) < readers and not self.shares_itself

    def files_of(self, share: int, readers: int) -> list[str]:
        files = list(self.files or ())
        return files if self.shares_by_record(readers) else files[share::readers]

    @functools.cached_property
    def sizes(self) -> list[int] | None:
        """The files' bytes, unless it would take too long to ask for each."""
        try:
            return [paths.size_of(file) for file in self.files or ()]
        except OSError:
            return None

    def takes_turns(self, readers: int) -> bool:
        """Whether each reader moves on to the next share with each epoch.

        One that kept a small share would show it more often than the others show theirs.
        """
        if readers == 1 or self.shares_itself:
            return False
        if self.shares_by_record(readers) or self.sizes is None:
            return True
        shares = [sum(self.sizes[share::readers]) for share in range(readers)]
        return max(shares) > (1 + _EVEN_SPREAD) * min(shares)

    def call(self, *positional: Any, **named: Any) -> Any:
        named |= asked_for(self.function, mode=self.mode, batch_size=self.batch_size)
        if self.is_stored and "filenames" in named:
            from qnd.inputs import remote_files

            files = named.pop("filenames")
            returned = remote_files.call(functools.partial(self.function, **named), files)
        elif any(map(glob.has_magic, named.get("filenames") or ())):
            from qnd.inputs import listing

            with listing.as_they_are(set(named["filenames"])):
                returned = self.function(*positional, **named)
        else:
            returned = self.function(*positional, **named)
        # tf.data would stack a list into one tensor.
        return tuple(returned) if isinstance(returned, list) else returned
