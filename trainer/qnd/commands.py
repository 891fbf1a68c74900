"""The `def_*` functions: each declares its flags and returns the body of a command."""

from collections.abc import Callable
from typing import Any, Protocol

from qnd import exits, paths, standard_flags
from qnd.cluster import EVALUATOR, find_cluster
from qnd.config import RunConfig
from qnd.errors import UsageError
from qnd.estimator import Estimator
from qnd.experiment import Experiment
from qnd.flags import FLAGS, parse_flags
from qnd.inputs.source import Source
from qnd.model_function import as_model_fn
from qnd.spec import ModeKeys


class Run(Protocol):
    def __call__(
        self,
        model_fn: Callable[..., Any],
        train_input_fn: Callable[..., Any],
        eval_input_fn: Callable[..., Any] | None = None,
    ) -> None: ...


def def_run(batch_inputs: bool = True, prepare_filename_queues: bool = True) -> Run:
    """Declare the flags of a training command, and return the function that runs it.

    Args:
        batch_inputs: Input functions give single examples, which qnd shuffles and batches.
            If false, they give batches.
        prepare_filename_queues: Input functions get the files of --train_file and --eval_file.
            If false, they find their own data and those flags do not exist.
    """
    standard_flags.declare(
        standard_flags.RUNTIME,
        standard_flags.TRAINING,
        standard_flags.CLUSTER,
        standard_flags.BATCHING,
        standard_flags.FILES if prepare_filename_queues else {},
    )

    def source(function: Callable[..., Any], mode: str, config: RunConfig) -> Source:
        flag = f"{mode}_file"
        trainers = config.cluster.trainers if mode == ModeKeys.TRAIN else [config.cluster.task]
        files: dict[str, Any] = {}
        if prepare_filename_queues:
            files["files"] = paths.find_files(getattr(FLAGS, flag), f"--{flag}")
            files["filename_capacity"] = FLAGS.filename_queue_capacity
        return Source(
            function=function,
            mode=mode,
            batch_size=FLAGS.batch_size,
            batch_inputs=batch_inputs,
            example_capacity=FLAGS.batch_queue_capacity,
            shard=trainers.index(config.cluster.task),
            shards=len(trainers),
            **files,
        )

    def run(
        model_fn: Callable[..., Any],
        train_input_fn: Callable[..., Any],
        eval_input_fn: Callable[..., Any] | None = None,
    ) -> None:
        with exits.reported():
            parse_flags()
            config = _run_config()
            cluster = config.cluster
            # A task looks only for the files that it reads: it may not have the others.
            train_input = eval_input = None
            if cluster.task in cluster.trainers:
                train_input = source(train_input_fn, ModeKeys.TRAIN, config)
            if prepare_filename_queues:
                eval_input_fn = (eval_input_fn or train_input_fn) if FLAGS.eval_file else None
            is_evaluator = cluster.task.role == EVALUATOR
            if is_evaluator and eval_input_fn is None:
                raise UsageError("the evaluator has no data: give --eval_file, or remove it")
            if eval_input_fn and (is_evaluator or cluster.is_leader):
                eval_input = source(eval_input_fn, ModeKeys.EVAL, config)
            Experiment(
                estimator=Estimator(as_model_fn(model_fn), config=config),
                train_input_fn=train_input,
                eval_input_fn=eval_input,
                train_steps=FLAGS.train_steps,
                eval_steps=FLAGS.eval_steps,
                min_eval_frequency=FLAGS.min_eval_frequency,
            ).run()

    return run


def _run_config() -> RunConfig:
    paths.check_scheme(FLAGS.output_dir, "--output_dir")
    return RunConfig(
        model_dir=FLAGS.output_dir,
        save_summary_steps=FLAGS.save_summary_steps,
        save_checkpoints_steps=FLAGS.save_checkpoints_steps,
        save_checkpoints_secs=FLAGS.save_checkpoints_secs,
        num_cores=FLAGS.num_cores,
        stall_timeout_secs=FLAGS.stall_timeout_secs,
        log_device_placement=FLAGS.log_device_placement,
        cluster=find_cluster(**{name: getattr(FLAGS, name) for name in standard_flags.CLUSTER}),
    )
