"""The state of one call of `fit`, for a save or for a peer, and how each part is put back."""

import functools
import json
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qnd.adapter import keras_data, keras_optimizers
from qnd.fit import checksums
from qnd.fit.callbacks import Callbacks
from qnd.fit.calls import streams
from qnd.fit.context import FitContext
from qnd.fit.model_sync import ModelSync
from qnd.fit.reader import Reader
from qnd.fit.results.events import EventKind
from qnd.fit.resume import callback_state, fingerprint, read_ahead, rng
from qnd.fit.resume.fingerprint import Fingerprint
from qnd.fit.resume.replay import Pass, Replay, Stage
from qnd.fit.resume.run_record import RECORD
from qnd.fit.resume.script_state import root_of, without_iterators
from qnd.fit.resume.timestamps import Timestamps
from qnd.fit.trackers.batch_events import BatchEvents
from qnd.fit.workdir.blobs import Blobs
from qnd.keras_model import metrics, state
from qnd.process import logs, watchdog
from qnd.training.metrics import as_scalars

# Before the name of a value as it was after the last epoch, if `fit` has changed it since.
_BEFORE_END = "qnd/before_end/"


@dataclass
class FitProgress:
    """How far the call has come."""

    epoch: int = 0
    logs: Mapping[str, Any] = field(default_factory=dict)
    # The step and the results of the last one.
    validation: tuple[int, Any] | None = None
    # The logs of each epoch and the results of each validation, which a new leader reports.
    epochs: list[tuple[int, Any]] = field(default_factory=list)
    validations: list[tuple[int, Any]] = field(default_factory=list)
    batches: BatchEvents = field(default_factory=BatchEvents)


class FitState:
    def __init__(
        self, context: FitContext, model: Any, arguments: Mapping[str, Any], callbacks: Callbacks
    ) -> None:
        self._context, self._model, self._callbacks = context, model, callbacks
        self._arguments, self._parent = arguments, context.lineage
        self._files = context.workspace.mark()
        self._timestamps = Timestamps(self._files, callbacks.texts())
        self.fingerprint = Fingerprint(
            context.group,
            context.calls,
            context.settings.output_dir,
            model,
            arguments,
            root=context.workspace.root,
        )
        self._before_end: tuple[state.Values, dict[str, Any]] | None = None
        self.replay, self.position = Replay(), FitProgress()
        self._values: state.Values = {}
        self._record: Mapping[str, Any] = {}
        self.saved: state.Values = self._load() if context.checkpointer else {}
        self.has_one = bool(self.saved)

    def begin_with(self, values: state.Values) -> None:
        """Those of a save, of a peer, or none."""
        context, arguments, self._values = self._context, self._arguments, values
        record = json.loads(values[RECORD]) if values else {}
        self._timestamps.follow(record.get("timestamps", {}))
        if record and self.fingerprint.begins_elsewhere(record):
            self._leave_to_the_script(record)
            record = {}
        elif record and fingerprint.gets_more_epochs(record, arguments):
            record |= record.get("before_end", {}) | {"stage": Stage.EPOCH}
            earlier = (name for name in self._values if name.startswith(_BEFORE_END))
            own = {name.removeprefix(_BEFORE_END): self._values[name] for name in earlier}
            self._values = ChainMap(own, self._values)  # type: ignore[arg-type]
        self._began = record.get("began") or [context.step, arguments["initial_epoch"]]
        self.has_one &= bool(record)
        self._aim_at(record)

    def go_on_to(self, values: state.Values) -> None:
        """For a replay that has caught up, and is given a later state."""
        self._values = values
        self._timestamps.follow((record := json.loads(values[RECORD])).get("timestamps", {}))
        self._aim_at(record)
        self._context.shuffles.follow(self.shuffles)

    def _aim_at(self, record: Mapping[str, Any]) -> None:
        self._record = record
        self.replay.earlier = [Pass(**each) for each in record.get("passes", ())]
        self.replay.replaying = Stage(record["stage"]) if record else None
        self.streams: Mapping[str, Any] = record.get("streams", {})
        self.shuffles: Sequence[int] = record.get("shuffles", ())
        self.was_stopping = bool(record.get("stops"))

    def _load(self) -> state.Values:
        """In the leader: this call's save, if it descends from what the calls before have done."""
        context = self._context
        assert context.checkpointer
        if not (values := context.checkpointer.load(context.call_name)):
            return {}
        record = json.loads(values[RECORD])
        # The first format of save names no parent.
        is_stale = record["parent"] != self._parent if "parent" in record else context.has_gone_on
        if is_stale or self.fingerprint.begins_elsewhere(record):
            context.checkpointer.supersede(context.call_name)
        else:
            self.fingerprint.hold_to(record, context.checkpointer.run)
        if is_stale:
            logs.say(
                f"fit number {context.calls} starts again, since the training before it has changed"
            )
            return {}
        context.checkpointer.latest[context.call_name] = values.checkpoint
        return values

    def _leave_to_the_script(self, record: Mapping[str, Any]) -> None:
        """It has loaded its own checkpoint. As under `python`, it finds the files that it wrote."""
        context = self._context
        context.group.say_once(
            f"fit number {context.calls} goes on from the script's own initial_epoch, not its save"
        )
        self._restore_files(record)
        context.recorder.load_call(
            record.get("events", ()),
            self._timestamps.renamed,
            last_epoch=self._arguments["initial_epoch"],
        )
        context.steps.value, self._values = int(self._values[state.STEP]), {}
        if record.get("steps"):
            step, epoch = record["began"]
            epochs = max(0, self._arguments["initial_epoch"] - epoch)
            context.steps.value = step + epochs * record["steps"]
        context.has_gone_on = True
        if self._arguments["initial_epoch"] >= self._arguments["epochs"]:
            context.lineage = record.get("lineage", context.lineage)
        if context.reporter:
            context.reporter.resumed(context.step, None)

    def _restore_files(self, record: Mapping[str, Any]) -> None:
        self._context.workspace.restore(
            record["files"],
            renamed=self._timestamps.renamed,
            left_over=record.get("stamped", ()),
        )

    def lineage(self) -> str:
        """Of the calls after this one, once it has finished."""
        if self.replay.replaying == Stage.RETURN:
            return str(self._record.get("lineage", self._parent))
        calls = [each.calls for each in self.replay.passes]
        start = self._arguments["initial_epoch"]
        return f"{checksums.of_value([self._parent, self._context.script, start, calls]):x}"

    def note_end_of_epochs(self, synced: ModelSync) -> None:
        """More epochs would go on from here, before the best or the averaged weights are put in."""
        may_change = self._callbacks.hears_the_end or keras_optimizers.averages_of(
            self._model.optimizer
        )
        if may_change and (self._context.checkpointer or self._context.group.tasks.survives):
            values = synced.read()
            self._before_end = (
                values,
                {"callbacks": self._callbacks.state(values), "generators": rng.read()},
            )

    def note_settings(self) -> None:
        """Before `on_train_begin`."""
        context, callbacks = self._context, self._callbacks
        callbacks.note_settings(self._model, [self._arguments[x] for x in ("x", "validation_data")])
        call = {"call": context.calls}
        context.splitter.tracer.read_settings = lambda: callbacks.script.for_a_trace() | call

    @contextmanager
    def as_when_traced(self, trace: streams.Record) -> Iterator[None]:
        """For a block that makes this trace again. One from an earlier call is there already."""
        then, script = trace.get("settings") or {}, self._callbacks.script
        is_own = then.get("call") == self._context.calls and then["changed"]
        with script.as_for(then) if is_own else nullcontext(), streams.drawing_as_then(trace):
            yield

    def begin_pass(self, *, is_saved_with_it: bool) -> None:
        """Over an input that runs Python, and so may read what callbacks have changed."""
        replay, script = self.replay, self._callbacks.script
        if not replay.replaying:
            replay.passes[-1].settings = script.for_the_input(may_skip=is_saved_with_it)
        elif settings := replay.then.settings:
            read_ahead.wait()
            script.replay_for_the_input(settings)
            replay.passes[-1].settings = settings

    def begin_replay(self) -> None:
        keras_data.set_first_epoch(self._model, self._record.get("first_epoch"))

    def note_files(self) -> None:
        """When the leader saves. A new leader must not bring back those that have gone since."""
        self._context.workspace.look()

    def describe(self, stage: Stage, traces: Any) -> dict[str, Any]:
        """All that a replay needs to come this far."""
        record = self.fingerprint.record() | {
            "stage": stage,
            "epoch": self.position.epoch,
            "passes": list(map(vars, self.replay.passes)),
            "first_epoch": keras_data.first_epoch_of(self._model),
            "stops": bool(self._model.stop_training),
            "streams": traces,
            "shuffles": self._context.shuffles.read(),
            "parent": self._parent,
            "began": self._began,
        }
        return record | {"lineage": self.lineage()} if stage == Stage.RETURN else record

    def read(self, synced: ModelSync, stage: Stage, traces: Any, into: Blobs) -> state.Values:
        """The script's files go `into` the output for a save, and into the spool for a peer."""
        context, position = self._context, self.position
        values = synced.read() | {state.STEP: np.int64(context.step)}
        metric_values = [each.numpy() for each in metrics.variables_of(self._model)]
        progress = [position.logs, position.validation, metric_values]
        record: dict[str, Any] = self.describe(stage, traces) | {
            "callbacks": self._callbacks.state(values),
            "generators": rng.read(),
            "progress": callback_state.encode(progress, values),
            "files": context.workspace.keep(self._files, into),
            "events": context.recorder.of_call(),
        }
        written = context.workspace.written
        record["timestamps"], record["stamped"] = self._timestamps.record(written)
        if into is context.workspace.spool:
            reports = [position.epochs, position.validations]
            record["reports"] = callback_state.encode(reports, values)
            record["batches"] = list(position.batches.all)
        if stage == Stage.RETURN and self._before_end:
            earlier, record["before_end"] = self._before_end
            values |= {
                _BEFORE_END + name: value
                for name, value in earlier.items()
                if name not in values or not np.array_equal(value, values[name])
            }
        return values | {RECORD: json.dumps(record).encode()}

    @property
    def has_stepped(self) -> bool:
        return any(each.calls for each in self.replay.passes)

    def save(self, synced: ModelSync, stage: Stage, traces: Any) -> None:
        context = self._context
        if not (context.checkpointer and context.reporter and self.has_stepped):
            return
        reporter = context.reporter

        def read() -> state.Values | None:
            if synced.has_nan():
                return None
            reporter.flush()
            return self.read(synced, stage, traces, context.workspace.blobs)

        watchdog.beat("saving")
        report = functools.partial(reporter.progress.saved, context.step)
        self.has_one |= context.checkpointer.save(
            context.call_name, context.step, read, report, is_last=stage == Stage.RETURN
        )

    def resume(self, synced: ModelSync, reader: Reader) -> None:
        """The replay has come to where the call was saved."""
        context, values, record, position = self._context, self._values, self._record, self.position
        stage = self.replay.replaying
        if reader.runs_python:
            read_ahead.wait()
        if self._is_reading:
            self._callbacks.script.note_replay()
        is_from_a_peer = "reports" in record
        own = json.loads(self.saved[RECORD]) if is_from_a_peer and self.saved else {}
        if is_from_a_peer:
            self._callbacks.begin_reporting()
        if own:
            self._take_leaders_part(own)
        self._restore_files(record)
        self.note_files()
        context.shuffles.catch_up()
        context.has_gone_on |= stage != Stage.RETURN
        callbacks = _renamed(record["callbacks"], self._timestamps.renamed)
        is_in_an_epoch = stage in (Stage.STEP, Stage.VALIDATION)
        if is_in_an_epoch:
            # A callback may make at an epoch's start what it needs later and no save can hold.
            drawn, input_state = rng.read(), reader.state.read()
            self._callbacks.load(without_iterators(callbacks), values)
            with self._callbacks.script.keeping_all_but(callbacks):
                self._callbacks.all.on_epoch_begin(position.epoch)
            rng.load(drawn)
        for name in self._callbacks.load(callbacks, values):
            logs.warn(f"a callback's {name} is not made yet, so it does not get its saved state")
        if is_in_an_epoch:  # It may share a generator with a callback, and have read ahead.
            reader.state.load(input_state)
        synced.load(
            values, with_generator=not self._is_reading or rng.KERAS not in reader.draws_from
        )
        if stage != Stage.VALIDATION:  # The input has yet to hear of the epoch's end.
            self.load_generators(reader)
        position.logs, position.validation, metric_values = callback_state.decode(
            record["progress"], values
        )
        if stage != Stage.EPOCH:  # Keras has just reset them.
            for variable, value in zip(
                metrics.variables_of(self._model), metric_values, strict=False
            ):
                variable.assign(value)
        context.steps.value, self._values = int(values[state.STEP]), {}
        if context.reporter:
            loss = position.logs.get("loss")
            context.reporter.resumed(context.step, loss, is_saved=not is_from_a_peer)
        if is_from_a_peer:
            self._take_reports(values, own)
        events = record["events"] if "events" in record else self._events_of_first_format(record)
        context.recorder.load_call(events, self._timestamps.renamed)
        self.saved = {}
        context.workspace.spool.keep_only(())

    def _events_of_first_format(self, record: Mapping[str, Any]) -> list[dict[str, Any]]:
        """It has only the last validation."""
        if not self.position.validation:
            return []
        step, results = self.position.validation
        epoch = max(1, record["epoch"] + (record["stage"] in (Stage.RETURN, Stage.EPOCH)))
        place = {"step": step, "fit": self._context.calls, "epoch": epoch}
        return [
            {"kind": EventKind.EPOCH, "model": self._model.name, "measured": as_scalars(results)}
            | place
        ]

    def _take_leaders_part(self, own: Mapping[str, Any]) -> None:
        """In a new leader: the files and callbacks that no follower has, as of its last save."""
        context, theirs = self._context, self._record
        self._timestamps.follow(own.get("timestamps", {}))
        renamed = self._timestamps.renamed
        known = set(map(renamed, theirs["files"]))
        files = {name: x for name, x in own["files"].items() if renamed(name) not in known}
        self._restore_files({**own, "files": files})
        shared = theirs["callbacks"]
        callbacks = {k: v for k, v in own["callbacks"].items() if root_of(k) not in shared}
        self._callbacks.load(_renamed(callbacks, renamed), self.saved)
        if context.checkpointer and int(self.saved[state.STEP]) > int(self._values[state.STEP]):
            context.checkpointer.supersede(context.call_name)

    def _take_reports(self, values: state.Values, own: Mapping[str, Any]) -> None:
        """A new leader reports what has happened since its `own` save."""
        position, record, reporter = self.position, self._record, self._context.reporter
        position.epochs, position.validations = callback_state.decode(record["reports"], values)
        position.batches = BatchEvents(record["batches"])
        if "before_end" in record:
            names = (name for name in values if name.startswith(_BEFORE_END))
            earlier = {name.removeprefix(_BEFORE_END): values[name] for name in names}
            self._before_end = earlier, record["before_end"]
        if reporter:
            step, epoch = (int(self.saved[state.STEP]), own["epoch"]) if own else (-1, 0)
            epoch += own.get("stage") == Stage.RETURN
            missed = [each for each in position.epochs if each[0] >= epoch]
            batches = position.batches.since(step, epoch)
            self._callbacks.make_up_for(batches, missed, has_ended=record["stage"] == Stage.RETURN)
            for step, results in position.validations[-max(1, len(missed)) :]:
                reporter.validated(step, results)

    def load_generators(self, reader: Reader) -> None:
        """Not those of the input, which has drawn again, and may have been ahead when saved."""
        rng.load(self._record["generators"], but=reader.draws_from if self._is_reading else ())

    @property
    def _is_reading(self) -> bool:
        """Whether the input goes on with the iterator that the replay has left."""
        if self.replay.replaying == Stage.EPOCH:
            return bool(self._arguments["steps_per_epoch"])
        return self.replay.replaying != Stage.RETURN

    def hand_to_followers(self) -> None:
        """The script goes on with what its callbacks hold, and with its random generators."""

        def read() -> state.Values:
            arrays: dict[str, Any] = {}
            record = [self._callbacks.state(arrays), rng.read()]
            return arrays | {RECORD: json.dumps(record).encode()}

        if told := self._context.group.tell(read):
            callbacks, drawn = json.loads(told[RECORD])
            self._callbacks.load(callbacks, told)
            rng.load(drawn)


def _renamed(record: Any, renamed: Callable[[str], str]) -> Any:
    """A callback may have noted the name of a file that it has written."""
    if isinstance(record, dict):
        return {k: v if k == "array" else _renamed(v, renamed) for k, v in record.items()}
    if isinstance(record, list):
        return [_renamed(each, renamed) for each in record]
    return renamed(record) if isinstance(record, str) else record
