"""One call of `Model.fit`: Keras' own loop, with steps that are shared, saved and resumed."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

import keras

from qnd.adapter import keras_data, tf_seeds
from qnd.distributed.group import RegroupedError
from qnd.distributed.state_transfer import JoinPoint
from qnd.fit.call_joining import CallJoining
from qnd.fit.callback_proxy import CallbackProxy
from qnd.fit.callbacks import Callbacks
from qnd.fit.calls import streams
from qnd.fit.context import FitContext
from qnd.fit.feeder import Feeder
from qnd.fit.fit_state import FitState
from qnd.fit.large_embeddings import LargeEmbeddings
from qnd.fit.model_sync import ModelSync
from qnd.fit.partial_batches import whole_of
from qnd.fit.reader import Reader, usable
from qnd.fit.resume import rng
from qnd.fit.resume.replay import Stage
from qnd.fit.settings import STALL_SECS
from qnd.fit.shared_datasets import SharedDatasets
from qnd.fit.step_runner import StepRunner
from qnd.fit.trackers.batch_events import BatchEvent
from qnd.fit.worker_group import SyncPoint
from qnd.process import logs, signals, watchdog

_TRAINING = "training"
_SYNCED_EVENTS = ("on_epoch_begin", "on_test_begin", "on_epoch_end", "on_train_end")


class FitCall:
    def __init__(self, context: FitContext, model: Any, arguments: Mapping[str, Any]) -> None:
        context.calls += 1
        context.recorder.begin_call()
        self.model, self._context, self._arguments = model, context, arguments
        self._group, self._number = context.group, context.calls
        self._callbacks = Callbacks(
            arguments["callbacks"],
            arguments["verbose"],
            is_leader=self._group.is_leader,
            root=context.workspace.root,
        )
        self._tables = LargeEmbeddings(
            model, is_lazy=context.settings.lazy_updates, says=self._group.is_leader
        )
        self._synced: ModelSync | None = None
        self._watch = ExitStack()
        self._examples = self._steps = 0
        self._is_interrupted = self._is_validating = self._has_saved_the_end = False
        self._own_test: Any = None
        self._has_drawn_with_a_seed = self._has_another_step = self._is_traced = False

    def run(self, fit: Callable[..., Any]) -> Any:
        group = self._group
        self._state = FitState(self._context, self.model, self._arguments, self._callbacks)
        self._joining = CallJoining(self._context, self._state, self._callbacks)
        self._joining.begin()
        # A callback would take the part of a validation for the whole.
        self._may_cut_validation = not self._joining.hears
        self._syncs_each_batch = self._joining.steers and group.is_shared
        self._replay, self._position = self._state.replay, self._state.position
        given = self._arguments["x"], self._arguments["validation_data"]
        for data in given:
            self._context.catch_up(data)
        self._training = self._feeder(given[0], is_training=True)
        self._testing = self._feeder(given[1], is_training=False)
        self._datasets = [
            SharedDatasets(self._context, each, self._arguments, is_training=each is self._training)
            for each in (self._training, self._testing)
        ]
        self._drawn_before, self._draws_before = rng.read(), self._context.splitter.loose_draws
        relay = CallbackProxy(self._callbacks, self)
        self._take_over()
        outlasting = group.outlasting() if group.is_leader else nullcontext()
        shuffles = self._context.shuffles.in_fit(keras.tree.flatten(given), self._state.shuffles)
        with signals.deferred() as self._stop, outlasting, self._watch, shuffles:
            try:
                with (
                    tf_seeds.drawing_with_a_seed(self._note_draw_with_a_seed),
                    keras_data.dropping_unread_batches(lambda: not self.is_live),
                    keras_data.wrapping_datasets(self._dataset_for),
                    # How far it had read would differ among tasks, and the rest is lost.
                    keras_data.reading_generators_ahead(not group.is_shared),
                ):
                    fit(self.model, **{**self._arguments, "callbacks": [relay], "verbose": 0})
            finally:
                self._context.splitter.tracer.read_settings = dict
                if self.model.train_function == self._train:
                    self.model.train_function = self._own_train
            self._finish()
            if group.is_alone:
                self._leave()
        self._context.recorder.returned(self.model)
        return self.model.history

    def _feeder(self, data: Any, *, is_training: bool) -> Feeder:
        model, group = self.model, self._group
        reader = Reader(data, self._replay, "train" if is_training else "test")
        runner = StepRunner(
            model, group, self._context.splitter, self._tables, is_training=is_training
        )
        always = self._context.settings.always_splits
        return Feeder(model, group, reader, runner, is_training=is_training, always_splits=always)

    def _note_draw_with_a_seed(self) -> None:
        self._has_drawn_with_a_seed = True

    def _dataset_for(self, *made: Any) -> Any:
        return self._datasets[self._is_validating].in_place_of(*made, is_live=self.is_live)

    def _take_over(self) -> bool:
        """Whether the model had a new function."""
        self._tables.prepare()
        self.model.make_train_function()
        is_new: bool = self.model.train_function != self._train
        if is_new:
            self._own_train, self.model.train_function = self.model.train_function, self._train
        return is_new

    def _note_beginning(self) -> None:
        """A replay repeats `on_train_begin`, and nothing that callbacks do after it."""
        self._take_over()
        self._callbacks.note_beginning()

    @property
    def is_live(self) -> bool:
        return self._replay.replaying is None

    def before(self, event: str, *arguments: Any) -> None:
        """Keras has come to this event, in a replay or not."""
        replay = self._replay
        if event == "on_train_begin":
            if self._training.reader.runs_python:  # Keras has looked at its first batches.
                self._training.reader.draws_from |= rng.drawn_since(self._drawn_before)
            self._state.note_settings()
            if replay.replaying not in (None, Stage.RETURN):
                with self.in_callback(event):
                    self._callbacks.all.on_train_begin()
                self._note_beginning()
            if replay.replaying:
                self._state.begin_replay()
        elif event == "on_epoch_begin":
            if replay.replaying == Stage.EPOCH and replay.is_in_last_pass:
                self._resume()
                replay.replaying = None
            self._position.epoch = arguments[0]
            replay.begin_pass()
        elif event == "on_test_begin":
            self._watch.close()
            replay.begin_pass()
        elif event == "on_test_end":
            self._testing.reader.end_pass()
            if self.is_live:
                self._context.recorder.validated(self.model, arguments[0])
        elif event == "on_epoch_end":
            self._watch.close()
            if self.is_live:
                self._training.reader.end_pass()
                self._context.recorder.end_epoch(self.model, self._number, arguments[0])
            self.model.stop_training |= replay.replaying == Stage.RETURN and replay.has_caught_up
        if replay.replaying:
            self._begin_pass(event)

    def in_callback(self, event: str) -> AbstractContextManager[None]:
        is_at_rest = "batch" not in event and "test" not in event
        if is_at_rest and (self._training.reader.runs_python or self._testing.reader.runs_python):
            return self._between_epochs(event)
        return self._context.shuffles.in_callback(event)

    @contextmanager
    def _between_epochs(self, event: str) -> Iterator[None]:
        watching = self._callbacks.script.between_epochs(is_repeated=event.startswith("on_train"))
        with watching, self._context.shuffles.in_callback(event):
            yield

    def _begin_pass(self, event: str) -> None:
        if event in ("on_epoch_begin", "on_test_begin"):
            reader = (self._training if event == "on_epoch_begin" else self._testing).reader
            if reader.runs_python:
                self._state.begin_pass(is_saved_with_it=reader.keeps_its_state)
            reader.begin_pass()

    def after(self, event: str, *arguments: Any) -> None:
        """The script's callbacks have had this event."""
        context, synced = self._context, self._synced
        if event == "on_train_begin":
            self._note_beginning()
        elif event == "on_train_batch_begin":
            self._has_another_step |= self._take_over()
            self._note_batch(arguments[0])
        elif event == "on_train_batch_end":
            self._position.logs = arguments[1]
            self._note_batch(*arguments)
            if synced and self._syncs_each_batch:
                synced.follow_leaders_pace()
            if context.reporter:
                group, step_logs = self._group, self._position.logs
                context.reporter.note_gain(is_none=self._training.runner.step.is_whole)
                context.reporter.stepped(
                    context.step, self._examples, step_logs, group.waits, group.view_of_waits
                )
        elif event == "on_test_batch_end" and self._syncs_each_batch:
            (stops,) = self._group.all_gather(SyncPoint.STEPPED, self.model.stop_evaluating)
            self.model.stop_evaluating = bool(stops[0])
        elif event in _SYNCED_EVENTS and synced:
            synced.follow_leader()
            if event == "on_epoch_end":
                context.recorder.after_epoch(arguments[1] or {})
                self._position.epochs.append((arguments[0], _numbers_in(arguments[1])))
            if event == "on_epoch_end" and arguments[0] == self._arguments["epochs"] - 1:
                self._state.note_end_of_epochs(synced)
        self._begin_pass(event)

    def _note_batch(self, batch: int, step_logs: Mapping[str, Any] | None = None) -> None:
        if self._callbacks.reports_batches and self._group.tasks.survives:
            numbers = None if step_logs is None else _numbers_in(step_logs)
            event = BatchEvent(self._context.step, self._position.epoch, batch, numbers)
            self._position.batches.all.append(event)

    def _train(self, iterator: Any) -> Any:
        replay, context = self._replay, self._context
        while replay.replaying == Stage.STEP and replay.has_caught_up:
            if self._joining.is_behind:
                self._catch_up(iterator)
                continue
            self._resume()
            replay.replaying = None
            if self._joining.is_expected:
                self._joining.join(self._join_point(Stage.STEP))
        if replay.replaying:
            return self._replay_step(iterator)
        # A step that keeps random streams must always go through the same trace.
        wants_batches = self._synced is None or streams.are_kept_by(self._own_train)
        read = self._training.read(iterator, wants_batches=wants_batches)
        while True:
            if self._stop or self._group.is_alone:
                self._save(Stage.STEP)
                self._leave()
            with self._group.together():
                batches, step_logs = self._try_to_step(read)
                break
        self._steps += 1
        taken = len(batches) if isinstance(batches, list) else self.model.steps_per_execution
        context.steps.value, self._examples = context.step + taken, taken * self._training.rows
        watchdog.beat(_TRAINING)
        return step_logs

    def _try_to_step(self, read: Any) -> tuple[Any, Any]:
        """It raises if the group has changed, and has then changed nothing itself."""
        context, saver = self._context, self._context.checkpointer
        is_due = bool(self._steps and saver and saver.schedule.is_due(context.step))
        point = self._join_point(Stage.STEP) if self._group.tasks.survives else None
        batches, saves = self._training.agreed(read, point, saves=is_due)
        if self._synced is None and batches:
            self._meet(usable(whole_of(batches[0])))
        if self._synced and self._syncs_each_batch:
            self._synced.follow_leaders_pace()
        if saves:
            self._position.batches.note_save(context.step)
        if saves and saver:
            self._save(Stage.STEP)
        elif saves and point:
            self._state.note_files()
        if self._group.is_alone:
            raise RegroupedError
        if not self._replay.passes[-1].calls:
            self._watch_for_stalls()
        # A step that has no trace builds the model itself.
        with nullcontext() if self._steps or self._is_traced else self._callbacks.script.building():
            return batches, self._step(self._training, self._own_train, batches)

    def _join_point(self, stage: Stage) -> JoinPoint:
        def read() -> Any:
            assert self._synced
            spool = self._context.workspace.spool
            return self._state.read(self._synced, stage, self._streams(), spool)

        # It may be asked again and again while the tasks wait here.
        hidden = functools.cache(functools.partial(self._hidden_state, stage))
        is_open = functools.partial(self._can_hand_on, stage, hidden)
        return self._joining.point(stage, self._streams, read, is_open)

    def _can_hand_on(self, stage: Stage, hidden_state: Callable[[], str | None]) -> bool:
        """Until it can, the tasks go on with those that are there."""
        if not self._state.has_stepped or self._training.runner.eager_state.is_unknown:
            return False
        view = self._group.tasks.view
        can_go_on = view.is_enough if stage == Stage.STEP else view.has_leader
        hidden = hidden_state()
        if not (view.has_leader or self._group.traces_alike):
            hidden = "the followers have taken other steps than the leader"
        if hidden and not can_go_on:
            self._group.tasks.give_up(f"no task can join fit number {self._number}: {hidden}")
        return not hidden

    def _catch_up(self, iterator: Any = None) -> None:
        """For a newcomer that has come as far as it was told: all that can be done beforehand."""
        self._load_streams()
        self._joining.prepare()
        if self._training.reader.iterator is iterator:
            self._training.reader.catch_up()
        self._joining.ask_again()
        for each in (self._training, self._testing):
            each.reader.note_replay()

    def _step(self, feeder: Feeder, own: Callable[[Any], Any], batches: Any) -> Any:
        try:
            step_logs = feeder.run(own, batches)
        except StopIteration:
            self._replay.count(ran_out=True)
            raise
        self._replay.count()
        return step_logs

    def _watch_for_stalls(self) -> None:
        self._watch.close()
        if self._group.is_shared:
            patience = self._context.settings.stall_secs
            self._watch.enter_context(watchdog.watching(patience, _TRAINING, setting=STALL_SECS))

    def _replay_step(self, iterator: Any) -> Any:
        replay = self._replay
        batch = self._training.pass_over(iterator, wants_batch=self._synced is None)
        if self._synced is None:
            self._meet(batch)
        had_batch = self._training.reader.replay()
        if replay.replaying != Stage.STEP and replay.has_caught_up:
            self.model.stop_training = self._state.was_stopping
            if replay.replaying == Stage.VALIDATION:
                self._resume()
        if not had_batch:
            raise StopIteration
        return self._position.logs

    def _meet(self, batch: Any) -> None:
        """At the first batch: the model is the same in all tasks, and the one that was saved."""
        first: streams.Record = next(iter(self._state.streams.get("train", ())), {})
        with self._state.as_when_traced(first), self._callbacks.script.building():
            traced = self._training.trace(self._own_train, batch, streams.spec_in(first))
            needs_variables = not self.is_live
            synced = ModelSync(
                self.model, self._group, batch, traced, needs_variables=needs_variables
            )
        if traced and self._context.reporter:
            self._context.reporter.step_function = traced.function
        self._synced, self._is_traced = synced, bool(traced)
        self._state.fingerprint.meet(
            batch, self._callbacks.all.params["steps"], self._context.script
        )
        synced.follow_leader()

    def validate(self, evaluate: Callable[[], Any]) -> Any:
        """`fit`'s own call of `evaluate`."""
        replay, model = self._replay, self.model
        if replay.replaying == Stage.VALIDATION and replay.has_caught_up:
            self._state.load_generators(self._training.reader)
            replay.replaying = None
        model.make_test_function()
        own = self._own_test = model.test_function
        go_back = self._bookmark() if self.is_live else None
        model.test_function, self._is_validating = functools.partial(self._test, own), True
        try:
            results = evaluate()
        finally:
            model.test_function, self._is_validating = own, False
        if self._is_interrupted and go_back:
            replay.passes.pop()
            self._save(Stage.VALIDATION, go_back())
            self._leave()
        if self.is_live:
            self._position.validation = self._context.step, results
            self._position.validations.append((self._context.step, _numbers_in(results)))
            if self._context.reporter:
                self._context.reporter.validated(*self._position.validation)
        return results

    def _bookmark(self) -> Callable[[], Any]:
        """A function that goes back to before a validation, and gives the streams as they were."""
        go_back = self._synced.bookmark() if self._synced else None
        drawn, places = rng.read(), self._streams()

        def undo() -> Any:
            if go_back:
                go_back()
            rng.load(drawn)
            return places

        return undo

    def _test(self, own: Callable[[Any], Any], iterator: Any) -> Any:
        if self._replay.replaying:
            self._testing.pass_over(iterator, wants_batch=False)
            if not self._testing.reader.replay():
                raise StopIteration
            return {}
        wants_batches = not self._testing.rows or streams.are_kept_by(own)
        read = self._testing.read(iterator, wants_batches=wants_batches)
        while not (self._group.is_alone or (self._stop and self._may_cut_validation)):
            with self._group.together():
                return self._step(self._testing, own, self._testing.agreed(read)[0])
        if not self._may_cut_validation:
            self._leave()
        self._is_interrupted = True
        self._replay.count(ran_out=True)
        raise StopIteration

    def _leave(self) -> NoReturn:
        if self._context.checkpointer:
            self._context.checkpointer.schedule.wait()
        self._stop.honour()
        raise self._group.tasks.loss

    def _finish(self) -> None:
        context = self._context
        if not self._synced:
            return
        while self._joining.is_behind:
            self._catch_up()
        context.lineage = self._state.lineage()
        if self._replay.replaying:
            self._resume()
            if self._arguments["steps_per_epoch"]:
                context.unread.append((self._arguments["x"], self._training.reader))
            if not self._joining.is_expected:
                logs.say(f"fit number {self._number} had finished before: going on with its result")
                return
            self._joining.join(self._join_point(Stage.RETURN))
        self._save_the_end()
        # Followers hold the state until a leader has had its chance to save it.
        point = self._join_point(Stage.RETURN) if self._group.tasks.survives else None
        self._group.all_gather(SyncPoint.RETURN, at=point)
        self._save_the_end()
        self._state.hand_to_followers()

    def _save_the_end(self) -> None:
        context, saver = self._context, self._context.checkpointer
        is_needed = self._stop or self._group.is_alone or self._state.has_one
        # A newcomer could not make such a call again by itself.
        is_needed = is_needed or self._joining.has_told or self._training.reader.is_own_share
        # A call that ends unsaved is simply made again, and a script may make thousands.
        if (
            saver
            and not self._has_saved_the_end
            and (is_needed or saver.schedule.can_afford_another())
        ):
            self._has_saved_the_end = True
            self._save(Stage.RETURN)
        if context.reporter:
            context.reporter.flush()

    def _save(self, stage: Stage, places: Any = None) -> None:
        reporter = self._context.reporter
        if hidden := self._hidden_state(stage):
            logs.say_once(
                f"a restart will make fit number {self._number} start again, since {hidden}"
            )
        elif self._synced and not self._training.runner.eager_state.is_unknown:
            with reporter.progress.shares.saving() if reporter else nullcontext():
                self._state.save(self._synced, stage, places or self._streams())

    def _hidden_state(self, stage: Stage) -> str | None:
        """Why a save could not bring this call back as it is, if so."""
        if self._has_drawn_with_a_seed:
            return "it calls tf.random eagerly with a seed, whose stream cannot be saved"
        is_known = self.model.train_function in (self._train, self._own_train)
        if self._has_another_step or not is_known:
            return "a callback has made a new train_function"
        script, is_noted = self._callbacks.script, streams.are_noted_for(self._own_train)
        if not (is_noted or self.model.run_eagerly) and script.has_changed_the_model:
            return "a callback has changed the settings of a model whose traces are its own"
        of_the_input = self._training.reader.hidden or self._testing.reader.hidden
        if hidden := of_the_input or script.hidden(has_ended=stage == Stage.RETURN):
            return hidden
        if self._context.shuffles.is_lost:
            return "a callback reads a shuffled dataset in a way that cannot be repeated"
        if self._context.splitter.loose_draws > self._draws_before:
            return "it calls a tf.function of its own that draws from tf.random"
        saved = self._synced.variables if self._synced else list
        runners = self._training.runner, self._testing.runner
        causes = (each.hidden_state or each.eager_state.hidden(saved) for each in runners)
        return next(filter(None, causes), None)

    def _streams(self) -> dict[str, Any]:
        return {name: streams.read(own) for name, own in self._functions().items()}

    def _functions(self) -> dict[str, Any]:
        """Those that Keras has made for the steps."""
        return {"train": self._own_train} | ({"test": self._own_test} if self._own_test else {})

    def _load_streams(self) -> None:
        with self._training.runner.tracing():
            for name, own in self._functions().items():
                records = self._state.streams.get(name, [])
                streams.load(own, records, self._context.splitter, self._state.as_when_traced)

    def _resume(self) -> None:
        assert self._synced
        self._load_streams()
        self._state.resume(self._synced, self._training.reader)
        if self._replay.replaying in (Stage.STEP, Stage.VALIDATION):
            self._watch_for_stalls()


def _numbers_in(results: Mapping[str, Any] | None) -> dict[str, float]:
    return {name: value for name, value in (results or {}).items() if isinstance(value, float)}
