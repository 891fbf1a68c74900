"""A script's callbacks: which of them run in this task, and the state that they gather."""

import io
import os
from collections import Counter, deque
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import keras

from qnd.fit import checksums
from qnd.fit.closures import ClosureVariables
from qnd.fit.resume.object_records import Record
from qnd.fit.resume.script_state import ScriptState
from qnd.fit.trackers import leader_only
from qnd.fit.trackers.batch_events import BatchEvent
from qnd.fit.workdir.overlay import is_within
from qnd.process import logs

_TEST_HOOKS = ("on_test_batch_begin", "on_test_batch_end", "on_test_end")
_BATCH_HOOKS = (
    *("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"),
    "on_test_batch_end",
)


def verbosity(asked: Any) -> Any:
    """A line for each epoch in place of a bar that redraws itself."""
    return asked and 2


class Callbacks:
    def __init__(self, given: Any, verbose: Any, *, is_leader: bool, root: str) -> None:
        if isinstance(given, keras.callbacks.CallbackList):
            given = given.callbacks
        wanted = keras.tree.flatten(given) if given else []
        for each in wanted:
            if isinstance(each, keras.callbacks.BackupAndRestore):
                _keep_backup_within(root, each)
        kept = [each for each in wanted if is_leader or not leader_only.only_reports(each)]
        self.verbose = verbosity(verbose)
        self.all = keras.callbacks.CallbackList(kept, add_history=True, add_progbar=bool(verbose))
        steering = [
            each
            for each in kept
            if not leader_only.only_reports(each)
            and type(each) is not keras.callbacks.BackupAndRestore
        ]
        self.may_steer_batches = any(_has_any(each, _BATCH_HOOKS) for each in steering)
        self.hears_validation = any(_has_any(each, _TEST_HOOKS) for each in steering)
        self.hears_the_end = any(_has_any(each, ("on_train_end",)) for each in steering)
        self.reports_batches = any(
            _has_any(each, _BATCH_HOOKS) and getattr(each, "update_freq", None) != "epoch"
            for each in filter(leader_only.only_reports, wanted)
        )
        self._has_begun = False

    def texts(self) -> dict[str, str]:
        """Their attributes that may be paths."""
        return {
            f"{key}.{name}": os.fsdecode(value)
            for key, each in self._by_key()
            for name, value in (each if isinstance(each, ClosureVariables) else vars(each).items())
            if isinstance(value, str | os.PathLike)
        }

    def note_settings(self, model: Any, inputs: Sequence[Any]) -> None:
        """Before `on_train_begin`. What stays as it is now is the script's."""
        reporters = list(filter(leader_only.only_reports, self.all.callbacks))
        self.script = ScriptState(model, dict(self._by_key()), reporters=reporters, inputs=inputs)

    def note_beginning(self) -> None:
        self._has_begun = True
        self.script.note_beginning()

    def state(self, arrays: MutableMapping[str, Any]) -> dict[str, Any]:
        """As JSON that refers to what it adds to `arrays`."""
        for file in self._open_files():
            file.flush()
        return self.script.read(arrays)

    def load(self, saved: Record, arrays: Mapping[str, Any]) -> list[str]:
        """Returns the names of the variables and the random generators that do not exist yet."""
        missing = self.script.load(saved, arrays)
        for callback in self.all.callbacks:
            if isinstance(callback, keras.callbacks.CSVLogger) and callback.keys:
                callback.append_header = False
        for file in self._open_files():  # What it had written is back.
            file.seek(0, os.SEEK_END)
        return missing

    def begin_reporting(self) -> None:
        """In a new leader, before it loads their state: the replay of a whole call begins none."""
        if not self._has_begun:
            for each in filter(leader_only.only_reports, self.all.callbacks):
                each.on_train_begin()

    def make_up_for(
        self, batches: Sequence[BatchEvent], epochs: Sequence[tuple[int, Any]], *, has_ended: bool
    ) -> None:
        """In a new leader: tell those that only report of what they have missed, in its order."""
        for each in filter(leader_only.only_reports, self.all.callbacks):
            left = deque(batches)
            for epoch, epoch_logs in epochs:
                while left and left[0].epoch <= epoch:
                    left.popleft().tell(each)
                each.on_epoch_end(epoch, dict(epoch_logs))
            for event in left:
                event.tell(each)
            if has_ended:
                each.on_train_end()

    def _by_key(self) -> Iterator[tuple[str, Any]]:
        """By a name that holds even where only the leader has been given some."""
        seen: Counter[str] = Counter()
        for callback in self.all.callbacks:
            if not isinstance(callback, keras.callbacks.ProgbarLogger):
                kind = type(callback).__name__
                seen[kind] += 1
                yield f"{kind} {seen[kind]}", callback
                owners = [callback, *type(callback).__mro__]
                functions = [each for owner in owners for each in vars(owner).values()]
                yield f"around {kind} {seen[kind]}", ClosureVariables(functions)

    def _open_files(self) -> list[Any]:
        values = (value for each in self.all.callbacks for value in vars(each).values())
        files = (value for value in values if isinstance(value, io.IOBase) and not value.closed)
        return [file for file in files if file.writable() and file.seekable()]


def _keep_backup_within(root: str, backup: Any) -> None:
    """Elsewhere all tasks would write one file, and a restart would find a backup from later on."""
    folder = str(backup.backup_dir)
    if "://" in folder or not is_within(os.path.realpath(folder), root):
        name = f"backup-{checksums.of_value(folder):x}"
        logs.say_once(f"BackupAndRestore uses {name} in the working directory, and not {folder}")
        options = backup.save_freq, backup.double_checkpoint, backup.delete_checkpoint
        keras.callbacks.BackupAndRestore.__init__(backup, os.path.join(root, name), *options)


def _has_any(callback: Any, hooks: tuple[str, ...]) -> bool:
    own = (getattr(getattr(callback, hook), "__func__", None) for hook in hooks)
    return list(own) != [getattr(keras.callbacks.Callback, hook) for hook in hooks]
