"""What the leader keeps in `<output>/fit` so that the script can be run again to where it was."""

import functools
import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from qnd.contracts.engine import Snapshot
from qnd.fit.resume.files_read import FilesRead
from qnd.fit.resume.run_record import RECORD, RunRecord
from qnd.fit.settings import FitSettings
from qnd.fit.workdir import write_hooks
from qnd.fit.workdir.workspace import Workspace
from qnd.keras_model import state
from qnd.process import logs
from qnd.process.errors import UserError
from qnd.storage import background, files, saving
from qnd.storage.checkpoints import Checkpoints
from qnd.training.save_schedule import SaveSchedule, rest_after

_CALL = "call-"


class Checkpointer:
    def __init__(self, settings: FitSettings, workspace: Workspace, run: RunRecord) -> None:
        self.run, self._workspace, self._count = run, workspace, 0
        self.reads = FilesRead(workspace.root, settings.output_dir)
        self.schedule = SaveSchedule(lambda cost: rest_after(cost, settings.save_secs))
        # By call and step: the blobs that each save names, as far as it has been read or written.
        self._blobs: dict[str, dict[int, set[str]]] = {}
        self._has_listed_calls = False
        self._superseded: set[str] = set()
        # By call: the save that this run has last gone on from, or has made.
        self.latest: dict[str, str] = {}

    def load(self, call: str) -> state.SavedValues | None:
        """The newest save of this call of `fit`."""
        checkpoints = self._checkpoints(call)
        checkpoints.take_over()
        checkpoint = checkpoints.to_resume_from() if checkpoints.steps() else None
        return state.SavedValues(checkpoint) if checkpoint else None

    def supersede(self, call: str) -> None:
        """This call has started anew, so its next save replaces all that it has."""
        self._superseded.add(call)

    def save(
        self,
        call: str,
        step: int,
        read: Callable[[], state.Values | None],
        report: Callable[[], None],
        *,
        is_last: bool,
    ) -> bool:
        """Returns whether `read` gave anything to save. `report` is called after the commit."""
        checkpoints = self._checkpoints(call, keep=2 - is_last)

        def tidy() -> None:
            checkpoints.tidy()
            self._prune(call)

        with self.schedule.saving(step):
            if values := read():
                self._note_save()
                files.make_folder(checkpoints.folder)
                for old in checkpoints.steps() if call in self._superseded else ():
                    checkpoints.remove(old)
                self._superseded.discard(call)
                self._blobs.setdefault(call, {})[step] = blobs_in(values)
                saving.save(
                    checkpoints, step, Snapshot(write=functools.partial(state.write, values))
                )
                self.latest[call] = checkpoints.path(step)
                self._workspace.publish()
                self.schedule.follow(checkpoints.folder, tidy, report)
                if is_last:
                    self.schedule.wait()
        return bool(values)

    def save_loop(
        self, step: int, read: Callable[[], IO[bytes]], report: Callable[[], None]
    ) -> None:
        """The journal of the script's own loop."""
        with self.schedule.saving(step):
            blob = self._workspace.blobs.store(read())
            self._workspace.publish()
            self._note_save()

            def commit() -> None:
                self.run.note_loop(blob)
                self._prune()

            self.schedule.follow(self.run.folder, commit, report)

    def finish(self) -> None:
        """At the script's end."""
        self.schedule.wait()
        background.wait()
        if self._count:
            cost, seconds = self.schedule.total_cost, self.schedule.elapsed
            logs.say(
                f"{self._count} save{'s' * (self._count > 1)} took {cost:.2f} s "
                f"of {seconds:.0f} s ({cost / seconds:.1%})"
            )

    def _note_save(self) -> None:
        with write_hooks.paused():
            self.run.note_save(self.reads, self._workspace.written)
        self._count += 1

    def _prune(self, call: str | None = None) -> None:
        """Drop the stored files that no save names any more. Only `call`'s saves have changed."""
        if not self._workspace.blobs.names:
            return
        listed = () if self._has_listed_calls else files.names(self.run.folder)
        calls = {name.removeprefix(_CALL) for name in listed if name.startswith(_CALL)}
        for each in calls | ({call} if call else set()):
            known, checkpoints = self._blobs.get(each, {}), self._checkpoints(each)
            self._blobs[each] = {
                step: known[step] if step in known else _blobs_of(checkpoints.path(step))
                for step in checkpoints.steps()
            }
        self._has_listed_calls = True
        saves = (blobs for steps in self._blobs.values() for blobs in steps.values())
        self._workspace.blobs.keep_only({self.run.loop}.union(*saves))

    def _checkpoints(self, call: str, keep: int | None = None) -> Checkpoints:
        return Checkpoints(os.path.join(self.run.folder, _CALL + call), keep)


def blobs_in(values: state.Values) -> set[str]:
    manifest: dict[str, Any] = json.loads(values[RECORD])["files"]
    return {each for each in manifest.values() if isinstance(each, str)}


def _blobs_of(checkpoint: str) -> set[str]:
    with suppress(UserError):  # It is damaged, so nothing will be resumed from it.
        return blobs_in(state.SavedValues(checkpoint))
    return set()
