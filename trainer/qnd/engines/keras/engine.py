"""The Keras engine. The cluster's shape picks the way to train, so the script never has to."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import keras
import tensorflow as tf

from qnd.contracts.cluster import PS, WORKER, Cluster
from qnd.contracts.config import RunConfig
from qnd.contracts.data_position import DataPosition
from qnd.contracts.engine import Hooks, InputFn, Merge, Split, Training
from qnd.contracts.model_function import KerasModel
from qnd.contracts.spec import ModeKeys
from qnd.distributed import group, parameter_server
from qnd.engines.keras import coordinated, starting
from qnd.engines.keras.evaluating import KerasEvaluator
from qnd.engines.keras.mirrored import MirroredTraining
from qnd.inputs.iterators import iterating
from qnd.inputs.source_fn import SourceFn, call_input_fn
from qnd.inputs.training_input import TrainingInput
from qnd.inputs.tuning import tuned, unconverted
from qnd.keras_model import blank_weights, building, exporting, state, vocabularies
from qnd.keras_model.embeddings import sharded
from qnd.keras_model.stateless_maps import StatelessMaps
from qnd.process import logs
from qnd.process.errors import UserError
from qnd.runtime import seeding, startup
from qnd.storage import input_signature

# No copy of a larger model is kept between evaluations, or made only to be saved.
_MAX_KEPT_BYTES = 256 << 20
# A leader on ps cannot be expected to have room for a table that no message could bring it.
_MAX_MESSAGE_BYTES = 2 << 30


class KerasEngine:
    def __init__(self, recipe: KerasModel, config: RunConfig, params: Mapping[str, Any]) -> None:
        self._config, self._params = config, params
        self._builder = building.Builder(recipe, config, params)
        # By the input's form, and by what the layers have learnt, which a traced step holds fast.
        self._evaluators: dict[tuple[str, int], KerasEvaluator] = {}
        self._predictors: dict[tuple[str, str], Any] = {}
        self._trained_on: Any = None
        self._mirrored: MirroredTraining | None = None
        self._live_variables: Callable[[], list[Any]] = list
        if config.session_config is not None:
            raise UserError("a Keras model runs in no session, so it takes no session_config")
        tf.debugging.set_log_device_placement(config.log_device_placement)

    @property
    def only_serves(self) -> bool:
        cluster = self._config.cluster
        is_lent = cluster.task.role == WORKER and cluster.tasks(PS) and not cluster.is_leader
        return cluster.task.role == PS or bool(is_lent)

    def serve(self) -> None:
        parameter_server.serve(self._config.replace(cluster=self._config.cluster.led_by_master()))

    @contextmanager
    def training(
        self, input_fn: InputFn, hooks: Hooks = (), saved: DataPosition | None = None
    ) -> Iterator[Training]:
        _refuse(hooks)
        seeding.seed_training(self._config.tf_random_seed)
        feed = TrainingInput(input_fn, self._config, self._params, saved, StatelessMaps)
        with self._training(feed) as training:
            self._trained_on, self._live_variables = training.input_spec, training.variables
            self._mirrored = training if isinstance(training, MirroredTraining) else None
            try:
                yield training
            finally:
                if self._mirrored:
                    self._mirrored.close()
                self._mirrored = None

    @contextmanager
    def _training(
        self, feed: TrainingInput
    ) -> Iterator[MirroredTraining | coordinated.CoordinatedTraining]:
        cluster, builder = self._config.cluster, self._builder
        trainers = cluster.trainers
        if cluster.tasks(PS):
            with startup.reporting_lost_peers(cluster.task, "a ps"):
                coordinated.wait_for_servers(cluster)
                if len(trainers) > 1:
                    yield coordinated.CoordinatedTraining(cluster, builder, feed)
                else:
                    logs.warn("a Keras model's ps serve only workers, so the master trains alone")
                    yield MirroredTraining(builder, feed, group.Group(Cluster()))
                parameter_server.release(self._config.replace(cluster=cluster.led_by_master()))
            return
        tasks = group.of_process(cluster, self._config.stall_timeout_secs)
        lost = startup.reporting_lost_peers(cluster.task, "a peer")
        with lost if tasks.is_shared else nullcontext(), tasks.saving_if_over():
            try:
                yield (training := MirroredTraining(builder, feed, tasks))
            except group.RegroupedError:  # Before it could survive that.
                raise tasks.loss from None
            training.leave()

    def evaluate(
        self,
        input_fn: InputFn,
        checkpoint: str,
        steps: int | None,
        tick: Callable[[], None],
        hooks: Hooks = (),
        merge: Merge | None = None,
    ) -> Mapping[str, Any]:
        _refuse(hooks)
        dataset = self._dataset(input_fn, ModeKeys.EVAL)
        with (
            self._for_evaluation(dataset.element_spec, checkpoint) as (evaluator, step),
            iterating(tuned(dataset if steps is None else dataset.take(steps))) as batches,
        ):
            results = evaluator.run(batches, tick, merge) | {"global_step": step}
        if state.size_of(each.value for each in evaluator.model.variables) > _MAX_KEPT_BYTES:
            del evaluator
            self._evaluators.clear()
            gc.collect()  # A model refers to itself.
        return results

    @contextmanager
    def _for_evaluation(self, spec: Any, checkpoint: str) -> Iterator[tuple[KerasEvaluator, int]]:
        def build(model: Any) -> None:
            building.check_batch(spec)
            building.build_to_evaluate(model, spec)

        saved = state.SavedValues(checkpoint)
        key = str(spec), vocabularies.digest(saved)
        if key not in self._evaluators:
            with sharded.on_disk():
                model = self._for_use(saved, build, "test_step", spec)
            if not sharded.suit_evaluation(model, spec):
                model = self._for_use(saved, build, "test_step", spec)
            self._evaluators = {k: v for k, v in self._evaluators.items() if k[0] != key[0]}
            self._evaluators[key] = KerasEvaluator(model, spec)
        with self._holding(self._evaluators[key].model, saved):
            yield self._evaluators[key], int(saved[state.STEP])

    def predict(
        self, input_fn: InputFn, checkpoint: str, hooks: Hooks = (), split: Split | None = None
    ) -> Iterator[Any]:
        _refuse(hooks)
        dataset = self._dataset(input_fn, ModeKeys.PREDICT)
        if split:
            yield from self._predict_part(dataset, checkpoint, split)
            return
        with self._for_inference(_features(dataset.element_spec), checkpoint) as model:
            predict_step = tf.function(model.predict_step, [dataset.element_spec])
            with iterating(tuned(dataset)) as batches:
                yield from (_as_arrays(predict_step(batch)) for batch in batches)

    def _predict_part(self, dataset: Any, checkpoint: str, split: Split) -> Iterator[Any]:
        """One of many, for which the model is built once."""
        is_spread = type(dataset.element_spec) is tuple
        dataset = dataset.map(unconverted(lambda *batch: split(batch if is_spread else batch[0])))
        spec = dataset.element_spec[0]
        if (key := (str(spec), checkpoint)) not in self._predictors:
            with self._for_inference(_features(spec), checkpoint) as model:
                self._predictors = {key: tf.function(model.predict_step, [spec])}
        with iterating(tuned(dataset)) as batches:
            for batch, keys in batches:
                yield _as_arrays((keys, self._predictors[key](batch)))

    def save_model(self, folder: str, checkpoint: str) -> None:
        saved = state.SavedValues(checkpoint)
        if self._config.cluster.tasks(PS) and saved.largest_bytes() > _MAX_MESSAGE_BYTES:
            logs.say("not writing model.keras, which needs whole tables in memory: use --export")
            return
        if self._mirrored and (model := self._mirrored.model_of(saved, _MAX_KEPT_BYTES)):
            exporting.save(model, folder)
            return
        built = self._builder.for_training(
            self._training_input(checkpoint), prepare=lambda model: vocabularies.load(model, saved)
        )
        state.ModelState(built.model, built.optimizers).load_result(saved)
        exporting.save(built.model, folder)

    def export(self, folder: str, checkpoint: str, receiver_fn: InputFn | None) -> None:
        if receiver_fn:
            raise UserError(
                "a Keras model is exported with the inputs that it was trained on, so it takes "
                "no serving input function: put the preprocessing in the model, and use --export"
            )
        batch, names = input_signature.read_named(checkpoint)
        features = _features(batch)
        with self._for_inference(features, checkpoint) as model:
            exporting.export(model, features, tf.nest.flatten(_features(names)), folder)

    @contextmanager
    def _for_inference(self, features: Any, checkpoint: str) -> Iterator[Any]:
        def build(model: Any) -> None:
            model(tf.nest.map_structure(_symbolic, features))

        saved = state.SavedValues(checkpoint)
        model = blank_weights.build(
            lambda: self._for_use(saved, build, "predict_step", (features,))
        )
        with self._holding(model, saved):
            yield model

    @contextmanager
    def _holding(self, model: Any, saved: state.SavedValues) -> Iterator[None]:
        """Layers that were made outside the model's function also serve the model in training."""
        live = {id(variable) for variable in self._live_variables()}
        shared = [(each, each.numpy()) for each in model.variables if id(each) in live]
        state.ModelState(model).load_result(saved)
        try:
            yield
        finally:
            for variable, value in shared:
                variable.assign(value)

    def _for_use(
        self, saved: state.SavedValues, build: Callable[[Any], None], step: str, batch: Any
    ) -> Any:
        """A model with the variables that its `step` needs, which `build` makes for Keras' own."""
        with self._builder.afresh() as model:
            vocabularies.load(model, saved)
            # Only its own step knows which layers there are, and what each is given.
            if building.overrides(model, "train_step"):
                trained_on = self._training_input(saved.checkpoint)
                if trained_on is not None:
                    building.complete(model, trained_on)
            if building.overrides(model, step):
                building.trace_once(getattr(model, step), batch)
            elif building.overrides(model, "call"):
                with building.fitting():
                    build(model)
            else:
                purpose = "be evaluated" if step == "test_step" else "infer or be exported"
                raise UserError(f"the model has no call and no {step}, so it cannot {purpose}")
        return model

    def _training_input(self, checkpoint: str) -> Any:
        if self._trained_on is None:
            with suppress(UserError):  # A checkpoint may have been copied without the file.
                return input_signature.read(checkpoint)
        return self._trained_on

    def _dataset(self, input_fn: InputFn, mode: str) -> Any:
        dataset = call_input_fn(input_fn, mode, self._config, self._params)
        if isinstance(batches := dataset, keras.utils.PyDataset):
            return SourceFn(function=lambda: batches)()
        if not isinstance(dataset, tf.data.Dataset):
            raise UserError(starting.NO_DATASET)
        return dataset


def _as_arrays(tensors: Any) -> Any:
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), tensors)


def _symbolic(spec: Any) -> Any:
    return keras.KerasTensor(spec.shape, spec.dtype.name)


def _features(batch: Any) -> Any:
    return batch[0] if isinstance(batch, tuple) else batch


def _refuse(hooks: Hooks) -> None:
    if hooks:
        raise UserError("a Keras model runs in no session, so it takes no hooks")
