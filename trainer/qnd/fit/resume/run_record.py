"""`fit/job.json`: what has made an output's saves, and whether a run may go on from them."""

import json
import os
import secrets
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from qnd.fit.resume import files_read
from qnd.fit.resume.replay import Stage
from qnd.fit.script import Script
from qnd.fit.settings import FitSettings
from qnd.fit.workdir import write_hooks
from qnd.keras_model import state
from qnd.process import logs
from qnd.process.errors import UsageError, UserError
from qnd.storage import files
from qnd.storage.checkpoints import Checkpoints
from qnd.storage.records import RecordFile
from qnd_api import variables
from qnd_api.fit import STATE_FOLDER

# In a save: the JSON that describes it, and in that the clue to its script.
RECORD, SCRIPT = "qnd/fit/record", "the script's text or arguments"
_FILE = RecordFile("job.json")


class RunConstants(NamedTuple):
    """What is the same in each task, and after a restart on any number of them."""

    # For a script that sets none.
    seed: int
    # One task alone keeps to Keras' own bits. A saved loop fits only the trace that it had.
    fuses_adam: bool


class RunRecord:
    """For the leader. It changes only with a save, or when the script has finished."""

    def __init__(self, settings: FitSettings, script: Script) -> None:
        self.folder = os.path.join(settings.output_dir, STATE_FOLDER)
        self.is_asked_to_resume, self._output = settings.resumes, settings.output_dir
        self.script = script.digest()
        self._job, *restarts = variables.standing(os.environ)
        self._stored: dict[str, Any] = _FILE.read(self.folder) or {}
        # The first format names no job.
        theirs = self._stored.get("job", self._job if restarts > [1, 0] else None)
        self.is_same_job = bool(self._job) and theirs == self._job
        self.has_run_before = bool(self._stored)
        self._goes_on = not self._stored.get("finished")
        self._goes_on &= self._stored.get("script", self.script) == self.script

    def check(self) -> None:
        """Before the script starts. Nobody must take an earlier run's result for this one's."""
        if self.is_same_job or self.is_asked_to_resume or not self._stored:
            return
        stored = self._stored if "script" in self._stored else self._from_last_save()
        if stored.get("script", self.script) != self.script:
            raise self.refusal("the script or its arguments have changed since")
        if changed := files_read.changed(stored.get("read", {})):
            raise self.refusal(f"{logs.listed(changed, 3)} changed since")
        if stored.get("finished"):
            raise self.refusal("it had finished")

    def refusal(self, cause: str) -> UserError:
        return UserError(
            f"{self._output} holds an earlier run, and {cause}: add --resume to go on from it "
            f"({variables.RESUME}=1 in a manifest), or --fresh to delete it and start again"
        )

    def constants(self, *, is_shared: bool) -> RunConstants:
        if "seed" not in self._stored:
            given = os.environ.get(variables.SEED, "").strip()
            if given and not (given.isdecimal() and int(given) < 2**31):
                raise UsageError(f"{variables.SEED}={given} is not a number from 0 to 2**31 - 1")
            self._update(seed=int(given) if given else secrets.randbits(31), fuses_adam=is_shared)
        return RunConstants(int(self._stored["seed"]), bool(self._stored.get("fuses_adam")))

    @property
    def loop(self) -> str | None:
        """The blob with the journal of the script's own loop."""
        return self._stored.get("loop")

    def note_loop(self, blob: str | None) -> None:
        self._update(loop=blob)

    def runs_of(self, tracker: str) -> Sequence[str]:
        """The ids of the script's runs so far, unless it begins its work anew."""
        return list(self._stored.get(f"{tracker}_runs", ())) if self._goes_on else ()

    def note_runs(self, tracker: str, ids: Sequence[str]) -> None:
        with write_hooks.paused():
            self._update(**{f"{tracker}_runs": list(ids)})

    def note_save(self, reads: files_read.FilesRead, changed: Collection[str]) -> None:
        read, written = reads.record([*self._stored.get("written", ()), *changed])
        self._update(job=self._job, script=self.script, finished=False, read=read, written=written)

    def note_finished(self) -> None:
        self._update(job=self._job, script=self.script, finished=True)

    def _update(self, **fields: Any) -> None:
        if self._stored | fields != self._stored:
            self._stored |= fields
            files.make_folder(self.folder)
            _FILE.write(self.folder, self._stored)

    def _from_last_save(self) -> dict[str, Any]:
        """The first format has only a seed."""
        numbers = (name.removeprefix("call-") for name in files.names(self.folder))
        last = max((int(each) for each in numbers if each.isdecimal()), default=None)
        checkpoints = Checkpoints(os.path.join(self.folder, f"call-{last}"))
        if (step := checkpoints.newest_whole_step()) is None:
            return {}
        record = json.loads(state.SavedValues(checkpoints.path(step))[RECORD])
        return {"script": record["clues"][SCRIPT], "finished": record["stage"] == Stage.RETURN}
