"""The one training loop. With its `Leader`, it owns schedules, progress and signals."""

import dataclasses
import math
import time
from contextlib import ExitStack, closing

from qnd.contracts.config import RunConfig
from qnd.contracts.engine import Engine, Hooks, InputFn, Steps, Training
from qnd.inputs.bad_files import naming_bad_files
from qnd.process import logs, signals, watchdog
from qnd.process.errors import NanError, PeerLostError, UserError
from qnd.process.usage import meter
from qnd.storage import input_signature, origin, output_folder
from qnd.storage.checkpoints import Checkpoints, position_of, step_of
from qnd.training.leader import Leader
from qnd.training.leader_options import LeaderOptions
from qnd.training.progress import ProgressTracker
from qnd.training.schedules import next_pace

# Leaves room for a model that gathers gradients over many batches for each global step.
_MAX_STEPS_WITHOUT_ADVANCE = 1000
# Skipping to a saved position in the data is no stall, unless it is slower than this.
_SLOWEST_ROWS_PER_SECOND = 100
_TRAINING = "training"


def train(
    engine: Engine,
    input_fn: InputFn,
    config: RunConfig,
    options: LeaderOptions,
    *,
    until: int | None,
    hooks: Hooks,
) -> None:
    """Do this task's share of training up to the global step `until`."""
    checkpoints = Checkpoints.of(config)
    with ExitStack() as stack:
        checkpoint = None
        if config.is_chief:
            stack.enter_context(output_folder.claimed(checkpoints.folder))
            origin.record(checkpoints.folder, config.cluster)
            checkpoints.take_over()
            checkpoint = checkpoints.to_resume_from()
        stack.enter_context(naming_bad_files(input_fn))
        saved = position_of(checkpoint) if checkpoint else None
        training = stack.enter_context(engine.training(input_fn, hooks, saved))
        step = training.start(checkpoint, until)
        resumed_from = step if checkpoint else None
        progress = ProgressTracker(step=step, steps=until, resumed_from=resumed_from, config=config)
        # A peer may have given it later steps. A save on ps may hold more than its name says.
        if checkpoint and config.num_worker_replicas > 1 and not config.num_ps_replicas:
            progress.checkpoint = step_of(checkpoint)
        stop = stack.enter_context(signals.deferred())
        # Only from here: peers that wait for a node or an image are no stall.
        stack.enter_context(watchdog.watching(config.stall_timeout_secs, _TRAINING))
        actions = []
        if config.is_chief:
            input_signature.write(checkpoints.folder, training.input_spec)
            actions = options.actions(config, training, progress, stop, until)
        leader = stack.enter_context(closing(Leader(actions)))
        if training.position:
            watchdog.beat(_TRAINING, training.position.rows_to_skip / _SLOWEST_ROWS_PER_SECOND)

        last = _take_steps(training, progress, leader, stop, until)
        is_interrupted = bool(last and last.interrupted)
        is_cut_short = is_interrupted or bool(stop)
        progress.reach(training.halt(stopping=is_cut_short))
        if config.is_chief:
            leader.finish(is_cut_short=is_cut_short)
            if training.position and not (is_interrupted or stop):
                # Last of all: until then, a restart must not take the epochs anew.
                ended = dataclasses.replace(training.position, ending="data" if last else "steps")
                checkpoints.note_position(checkpoints.steps()[-1], ended)
        else:
            progress.print()
        if is_interrupted and not stop:
            raise PeerLostError(config.cluster.task)
    logs.say(f"this task took {progress.taken} steps")


def _take_steps(
    training: Training,
    progress: ProgressTracker,
    leader: Leader,
    stop: signals.StopRequest,
    until: int | None,
) -> Steps | None:
    """Returns the last ones, if no more could be taken."""
    pace, without_advance = 1, 0
    while not (stop or leader.has_seen_enough) and (until is None or progress.step < until):
        count, summarize = leader.plan(progress.step, pace)
        started = time.monotonic()
        steps = training.run(count, summarize=summarize)
        pace = next_pace(pace, steps.taken, time.monotonic() - started)
        has_advanced = steps.global_step != progress.step
        without_advance = 0 if has_advanced else without_advance + steps.taken
        if without_advance >= _MAX_STEPS_WITHOUT_ADVANCE:
            raise UserError(
                "train_op never advances the global step: pass "
                "global_step=tf.compat.v1.train.get_global_step() to the optimizer's minimize"
            )
        if steps.loss is not None and math.isnan(steps.loss):
            raise NanError("the loss", steps.global_step)
        if steps.taken:
            meter.stepped(steps.waits[0] if steps.waits else {})
        progress.add(steps)
        leader.after(steps)
        if has_advanced:
            watchdog.beat(_TRAINING)
        if steps.finished or steps.interrupted:
            return steps
    return None
