"""The `def_*` functions: each declares its flags and returns the body of a command."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from qnd.commands import batch_jobs, standard_flags
from qnd.commands.flags import FLAGS, is_given, parse_flags
from qnd.contracts.cluster import EVALUATOR, Cluster, find_cluster
from qnd.contracts.config import RunConfig, StoppingRule, WarmStartSettings
from qnd.contracts.engine import InputFn
from qnd.contracts.model_function import KerasModel, as_model_fn
from qnd.contracts.spec import ModeKeys
from qnd.estimator.estimator import Estimator
from qnd.estimator.experiment import EvalSpec, Experiment, TrainSpec
from qnd.inputs.source_fn import SourceFn
from qnd.process import exits, logs
from qnd.process.errors import UsageError
from qnd.storage import paths
from qnd.training.exporters import FinalExporter
from qnd_api import variables

Model = Callable[..., Any] | KerasModel
Convert = Callable[[Any], Any]


class RunCommand(Protocol):
    def __call__(
        self,
        model_fn: Model,
        train_input_fn: InputFn,
        eval_input_fn: InputFn | None = None,
        serving_input_fn: InputFn | None = None,
    ) -> dict[str, Any] | None: ...


class ServeCommand(Protocol):
    def __call__(
        self,
        model_fn: Model | str,
        preprocess_fn: Convert | None = None,
        postprocess_fn: Convert | None = None,
        serving_input_fn: InputFn | None = None,
    ) -> None: ...


def def_run(batch_inputs: bool = True, prepare_filename_queues: bool = True) -> RunCommand:
    """Declare the flags of a training command, and return the function that runs it.

    That is `run(model_fn, train_input_fn, eval_input_fn=None, serving_input_fn=None)`. It returns
    the evaluation of the job's result, or `None` in a task that does not evaluate.

    - `batch_inputs`: input functions give single examples, which qnd shuffles and batches.
      If false, they give batches.
    - `prepare_filename_queues`: input functions get the files of `--train_file` and `--eval_file`.
      If false, they find their own data and those flags do not exist.
    """
    inputs = _Inputs(batch_inputs, prepare_filename_queues)
    inputs.declare(standard_flags.TRAIN_FILES | standard_flags.EVAL_FILES)
    standard_flags.declare(
        standard_flags.TRAINING, standard_flags.EVALUATION, standard_flags.CLUSTER
    )

    def run(
        model_fn: Model,
        train_input_fn: InputFn,
        eval_input_fn: InputFn | None = None,
        serving_input_fn: InputFn | None = None,
    ) -> dict[str, Any] | None:
        with exits.reported():
            parse_flags()
            config = _training_config()
            cluster = config.cluster
            if prepare_filename_queues:
                eval_input_fn = _reader_of_eval_data(train_input_fn, eval_input_fn)
            if config.eval_every_epoch and eval_input_fn is None:
                raise UsageError("--eval_every_epoch needs data to evaluate on: give --eval_file")
            stopping_rule = _stopping_rule(config, has_data=eval_input_fn is not None)
            # A task looks only for the files that it reads: it may not have the others.
            if cluster.task in cluster.trainers:
                train_input_fn = inputs.source(train_input_fn, ModeKeys.TRAIN)
            eval_spec = None
            if eval_input_fn and (cluster.task.role == EVALUATOR or cluster.is_leader):
                source = inputs.source(eval_input_fn, ModeKeys.EVAL)
                eval_spec = EvalSpec(source, FLAGS.eval_steps, start_delay_secs=0, throttle_secs=0)
            exports = FLAGS.export or serving_input_fn
            return Experiment(
                estimator=Estimator(as_model_fn(model_fn), config=config),
                train_spec=TrainSpec(train_input_fn, FLAGS.train_steps),
                eval_spec=eval_spec,
                min_eval_frequency=FLAGS.min_eval_frequency,
                stopping_rule=stopping_rule,
                exporters=[FinalExporter("", serving_input_fn)] if exports else [],
            ).run()

    return run


def_train_and_evaluate = def_run


def def_evaluate(
    batch_inputs: bool = True, prepare_filename_queues: bool = True
) -> Callable[[Model | str, InputFn], dict[str, Any]]:
    """Declare the flags of a command that evaluates a checkpoint on `--eval_file`.

    Returns `evaluate(model_fn, input_fn)`, which returns the metrics.
    """
    inputs = _Inputs(batch_inputs, prepare_filename_queues)
    inputs.declare(standard_flags.EVAL_FILES)
    standard_flags.declare(standard_flags.EVALUATION, standard_flags.MODEL, standard_flags.CLUSTER)

    def evaluate(model_fn: Model | str, input_fn: InputFn) -> dict[str, Any]:
        with exits.reported():
            config, cluster = _lone_config(), batch_jobs.own_cluster()
            source = inputs.source(input_fn, ModeKeys.EVAL)
            is_own = config.model_dir == FLAGS.output_dir
            if is_own and cluster is None and not isinstance(model_fn, str):
                return batch_jobs.estimator_of(model_fn, config).evaluate(source, FLAGS.eval_steps)
            model = batch_jobs.open_model(model_fn, config, evaluates=True)
            from qnd.batch import evaluating

            folder = None if is_own else paths.eval_dir(FLAGS.output_dir, None)
            results = evaluating.evaluate(
                model, source, cluster or Cluster(), steps=FLAGS.eval_steps, folder=folder
            )
            if results is None:
                raise SystemExit(0)  # The rest of the script is for the leader.
            return results

    return evaluate


def def_infer(
    batch_inputs: bool = True, prepare_filename_queues: bool = True
) -> Callable[[Model | str, InputFn], Iterator[Any]]:
    """Declare the flags of a command that predicts for the examples of `--infer_file`.

    Returns `infer(model_fn, input_fn)`, which gives the predictions in the input's order.
    """
    inputs = _Inputs(batch_inputs, prepare_filename_queues)
    inputs.declare(standard_flags.INFER_FILES)
    standard_flags.declare(standard_flags.PREDICTIONS, standard_flags.MODEL, standard_flags.CLUSTER)

    def infer(model_fn: Model | str, input_fn: InputFn) -> Iterator[Any]:
        with exits.reported():
            config, cluster = _lone_config(), batch_jobs.own_cluster()
            source = inputs.source(input_fn, ModeKeys.INFER)
            folder = batch_jobs.predictions_dir(is_job=cluster is not None)
            if folder is None and not isinstance(model_fn, str):
                return batch_jobs.estimator_of(model_fn, config).predict(source)
            model = batch_jobs.open_model(model_fn, config)
            from qnd.batch import inferring
            from qnd.runtime.predictions import each_example

            if folder is None:
                batches = model.engine.predict(source, model.checkpoint)
                return (row for batch in batches for row in each_example(batch))
            cluster = cluster or Cluster()
            inferring.infer(model, source, cluster, folder, FLAGS.prediction_key)
            if not cluster.is_leader:
                raise SystemExit(0)  # The rest of the script is for the leader.
            return iter(())

    return infer


def def_serve() -> ServeCommand:
    """Declare the flags of a command that answers HTTP requests with a checkpoint.

    Returns `serve(model_fn, preprocess_fn=None, postprocess_fn=None, serving_input_fn=None)`.
    For a `--fit` job, `model_fn` is the name under which the script saved its model.
    """
    standard_flags.declare(standard_flags.RUNTIME, standard_flags.SERVING, standard_flags.MODEL)

    def serve(
        model_fn: Model | str,
        preprocess_fn: Convert | None = None,
        postprocess_fn: Convert | None = None,
        serving_input_fn: InputFn | None = None,
    ) -> None:
        with exits.reported():
            trained = batch_jobs.open_model(model_fn, config := _lone_config())
            from qnd.serving import http, predictor

            model = predictor.Predictor(
                trained.engine,
                config,
                trained.checkpoint,
                serving_input_fn,
                preprocess_fn,
                postprocess_fn,
            )
            http.serve(model, FLAGS.ip_address, FLAGS.port, max_body_bytes=FLAGS.max_body_bytes)

    return serve


@dataclasses.dataclass(frozen=True)
class _Inputs:
    batch_inputs: bool
    has_files: bool

    def declare(self, files: standard_flags.Group) -> None:
        standard_flags.declare(standard_flags.RUNTIME, standard_flags.BATCHING)
        if self.has_files:
            standard_flags.declare(files, standard_flags.FILE_QUEUE)

    def source(self, function: InputFn, mode: str) -> SourceFn:
        if isinstance(function, SourceFn):  # From `qnd.inputs`, with settings of its own.
            # An evaluation must end.
            is_endless = mode == ModeKeys.EVAL and not (function.epochs or FLAGS.eval_steps)
            return dataclasses.replace(function, epochs=1) if is_endless else function
        files: dict[str, Any] = {}
        if self.has_files:
            flag = f"{mode}_file"
            if getattr(FLAGS, flag) is None:
                raise UsageError(f"--{flag} is missing: give a path or a glob (see --help)")
            files["files"] = paths.find_files(getattr(FLAGS, flag), f"--{flag}")
            files["filename_capacity"] = FLAGS.filename_queue_capacity
        is_training = mode == ModeKeys.TRAIN
        return SourceFn(
            function=function,
            mode=mode,
            shuffles=is_training,
            epochs=FLAGS.num_epochs if is_training else 1,
            batch_size=FLAGS.batch_size,
            batch_inputs=self.batch_inputs,
            example_capacity=FLAGS.batch_queue_capacity,
            threads=FLAGS.num_batch_threads,
            outlives_a_run=True,
            **files,
        )


def _reader_of_eval_data(train_input_fn: InputFn, eval_input_fn: InputFn | None) -> InputFn | None:
    reader = eval_input_fn or train_input_fn
    if not FLAGS.eval_file:
        # One from `qnd.inputs` has its data with it.
        return eval_input_fn if isinstance(eval_input_fn, SourceFn) else None
    if isinstance(reader, SourceFn):
        logs.warn("--eval_file is not read: the input function from qnd.inputs has its own data")
    return reader


def _runtime_config(cluster: Cluster) -> RunConfig:
    paths.check_scheme(FLAGS.output_dir, "--output_dir")
    if cluster.is_leader and not is_given("output_dir"):
        _warn_if_outside_the_jobs_output(FLAGS.output_dir)
    return RunConfig(
        model_dir=FLAGS.output_dir,
        tf_random_seed=FLAGS.seed,
        num_cores=FLAGS.num_cores,
        log_device_placement=FLAGS.log_device_placement,
        cluster=cluster,
    )


def _warn_if_outside_the_jobs_output(folder: str) -> None:
    jobs = os.environ.get(variables.OUTPUT_DIR)
    if jobs and not f"{os.path.realpath(folder)}/".startswith(f"{os.path.realpath(jobs)}/"):
        logs.warn(
            f"using {folder}, so the job's output {jobs} gets nothing: give --output_dir to choose"
        )


def _lone_config() -> RunConfig:
    parse_flags()
    return _runtime_config(Cluster()).replace(model_dir=batch_jobs.model_dir())


def _training_config() -> RunConfig:
    cluster = find_cluster(**{name: getattr(FLAGS, name) for name in standard_flags.CLUSTER})
    same_name = (
        *("save_summary_steps", "save_checkpoints_steps", "save_checkpoints_secs"),
        *("keep_checkpoint_max", "keep_checkpoint_every_n_hours"),
        *("stall_timeout_secs", "profile_steps", "eval_every_epoch", "lazy_updates"),
    )
    return _runtime_config(cluster).replace(
        **{name: getattr(FLAGS, name) for name in same_name},
        warm_start=None if FLAGS.init_from is None else WarmStartSettings(FLAGS.init_from),
    )


def _stopping_rule(config: RunConfig, *, has_data: bool) -> StoppingRule | None:
    patience_from = FLAGS.early_stopping_patience_from
    if FLAGS.early_stopping_patience is None:
        if patience_from:
            raise UsageError("--early_stopping_patience_from needs --early_stopping_patience")
        return None
    if not has_data or not (FLAGS.min_eval_frequency or config.eval_every_epoch):
        raise UsageError(
            "early stopping needs evaluations: give --eval_file, and do not turn them off"
        )
    return StoppingRule(
        metric=FLAGS.early_stopping_metric,
        patience=FLAGS.early_stopping_patience,
        mode=FLAGS.early_stopping_mode,
        patience_from=patience_from,
    )
