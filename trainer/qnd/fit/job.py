"""Sets a task up around the script, and has Keras' `fit` go through qnd."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from qnd.adapter import keras_models, keras_saving, keras_seeds, tf_datasets
from qnd.contracts.cluster import Cluster
from qnd.contracts.config import RunConfig
from qnd.contracts.membership import Standing
from qnd.distributed import messages
from qnd.fit import ending, keras_functions, sharding, unsupported
from qnd.fit.callbacks import verbosity
from qnd.fit.calls.own_loop import OwnLoop
from qnd.fit.calls.splitter import Splitter
from qnd.fit.context import FitContext
from qnd.fit.fit_call import FitCall
from qnd.fit.joining import Joining
from qnd.fit.parent import Handover
from qnd.fit.reporting import Reporter, StepCount
from qnd.fit.results.recorder import Recorder
from qnd.fit.resume import data_digest, loop_saves
from qnd.fit.resume.checkpoint import Checkpointer
from qnd.fit.resume.run_record import RunConstants
from qnd.fit.script import Script
from qnd.fit.settings import FitSettings
from qnd.fit.trackers import leader_only
from qnd.fit.workdir import dataset_caches, write_hooks
from qnd.fit.workdir.outside import OutsideWrites
from qnd.fit.workdir.workspace import Workspace
from qnd.fit.worker_group import WorkerGroup
from qnd.keras_model.step import fused_adam
from qnd.process import logs, results, signals
from qnd.runtime import seeding, startup
from qnd.script import unread
from qnd.storage import background
from qnd_api import variables

# A follower's failure stops the leader, which may be writing files on its way to the same error.
_LEADERS_SECONDS = 20
_lasting = ExitStack()


@contextmanager
def running(
    cluster: Cluster, settings: FitSettings, script: Script, handover: Handover
) -> Iterator[Workspace]:
    """For the block that runs the script. What it sets up lasts, for the script's exit handlers."""
    signals.handle(lambda number: ending.end(signals.Stopped(number)))
    unsupported.check_keras()
    context, own_loop, constants = _join(cluster, settings, script, handover)
    workspace, checkpointer, reporter = context.workspace, context.checkpointer, context.reporter
    workspace.enter()
    if checkpointer:
        write_hooks.tell_of_opens(checkpointer.reads.note)
        if checkpointer.run.has_run_before:
            dataset_caches.remove_stale_locks()
    else:
        is_near = handover.trainer.has_a_writer_near
        _divert_outside_writes(OutsideWrites(workspace.root, handover.scratch, is_near=is_near))
    for patch in (
        unsupported.watching(context.group),
        keras_seeds.seeding_generators(constants.seed),
        fused_adam.in_one_pass() if constants.fuses_adam else nullcontext(),
        tf_datasets.before_iterating(context.catch_up),
        tf_datasets.counting_reads(),
        keras_saving.after_saving(context.recorder.saved),
        *context.shuffles.patches(),
        *_ModelMethods(context).managers(),
        *context.splitter.patches(),
    ):
        _lasting.enter_context(patch)
    results.send_reports_to(context.recorder.reported)
    # So that a script that sets none has the same data in every task, and after a restart.
    seeding.seed_training(constants.seed)

    def wind_up() -> None:
        if checkpointer and reporter:
            own_loop.save()
            context.recorder.write_history()
            checkpointer.schedule.wait()
            background.wait()
            reporter.close()

    ending.before(wind_up)
    try:
        yield workspace
    except (Exception, SystemExit):
        wind_up()
        context.group.meeting.outlast_the_leader(_LEADERS_SECONDS)
        raise
    ending.honour_stop()
    if checkpointer and reporter:
        own_loop.save()
        context.recorder.finish()
        checkpointer.finish()
        reporter.close()
        _sum_up(context, reporter, has_a_loop=own_loop.has_steps)
    context.joining.end()
    if context.group.tasks.survives:
        context.group.tasks.declare(Standing.FINISHING)


def _divert_outside_writes(outside: OutsideWrites) -> None:
    def await_files(dataset: Any) -> None:
        outside.await_files(lambda: data_digest.files_named_by(dataset))

    outside.divert()
    _lasting.enter_context(tf_datasets.before_iterating(await_files))


def _join(
    cluster: Cluster, settings: FitSettings, script: Script, handover: Handover
) -> tuple[FitContext, OwnLoop, RunConstants]:
    """Once all tasks are there."""
    config = RunConfig(model_dir=settings.output_dir, cluster=cluster)
    workspace, journal, steps = handover.workspace, handover.scratch / "journal", StepCount()
    checkpointer = reporter = keeper = None
    if run := handover.run:
        leader_only.report_as_the_leader(settings.output_dir, run)
        checkpointer, reporter = Checkpointer(settings, workspace, run), Reporter(config)
        keeper = loop_saves.LoopSaves(checkpointer, reporter, steps)
    else:
        leader_only.leave_reporting_to_the_leader(str(handover.scratch / "reports"))
    tasks = handover.trainer.join(settings.stall_secs)
    group = WorkerGroup(cluster, tasks)
    joining = Joining(group, workspace, checkpointer)
    constants = joining.start(journal)
    startup.prepare(config)
    if tasks.is_shared and tasks.has_joined:
        _declare(group)
    own_loop = OwnLoop(journal.open("r+b"), keeper, steps)
    splitter = Splitter(group, own_loop, always_splits=settings.always_splits)
    joining.attach(own_loop, splitter)
    sharding.rank_and_size = tasks.place
    context = FitContext(
        group=group,
        joining=joining,
        splitter=splitter,
        settings=settings,
        workspace=workspace,
        script=script.digest(),
        checkpointer=checkpointer,
        reporter=reporter,
        recorder=Recorder(steps, workspace, settings.output_dir if reporter else None),
        steps=steps,
    )
    return context, own_loop, constants


def _declare(group: WorkerGroup) -> None:
    """NCCL's sums cannot start again, so a job that has asked for GPUs restarts in place."""
    while True:
        with group.together():
            gpus = messages.total(group.tasks, os.environ.get(variables.GPUS, "0") not in ("", "0"))
            break
    group.tasks.declare(Standing.FIXED if gpus else Standing.SURVIVING)
    if not group.tasks.survives:
        group.use_gpus_together()


def _sum_up(context: FitContext, reporter: Reporter, *, has_a_loop: bool) -> None:
    if context.calls or has_a_loop:
        if reporter.progress.checkpoint != context.step:
            reporter.progress.print()
    elif not context.splitter.has_shared and context.group.size > 1:
        logs.warn(
            "the script never called a Keras model's fit, and made no other call that was worth "
            f"splitting: it only ran {context.group.size} times, once in each task"
        )
    else:
        logs.say("the script never called a Keras model's fit, so a restart runs all of it again")


class _ModelMethods:
    def __init__(self, context: FitContext) -> None:
        self._context = context
        self._call: FitCall | None = None

    def managers(self) -> Iterator[Any]:
        for name, replacement in (
            ("fit", self._fit),
            ("evaluate", self._evaluate),
            ("predict", self._predict),
        ):
            yield keras_models.calling(name, replacement)

    def _fit(self, original: Callable[..., Any], model: Any, arguments: dict[str, Any]) -> Any:
        # One inside another's callback is each task's own affair.
        if self._call or not model.compiled:
            return original(model, **arguments)
        context = self._context
        ending.honour_stop()
        try:
            with (
                ending.on_failure(),
                context.group.reporting_lost_peers(),
                context.splitter.in_fit(),
            ):
                unread.refuse_unparsed()
                unsupported.check_model(model, context.group)
                self._call = FitCall(context, model, arguments)
                return self._call.run(original)
        except Exception:
            context.failures += 1
            raise
        finally:
            self._call, context.joining.finished_calls = None, context.calls

    def _evaluate(self, original: Callable[..., Any], model: Any, arguments: dict[str, Any]) -> Any:
        arguments |= arguments.pop("kwargs")
        if self._call and self._call.model is model and keras_models.is_validation(arguments):
            return self._call.validate(functools.partial(original, model, **arguments))
        with keras_functions.evaluating_by_batches(model, self._context.splitter.tracer):
            found = self._predict(original, model, arguments | {"return_dict": True})
        self._context.recorder.evaluated(model, found)
        return found if arguments["return_dict"] else keras_models.as_evaluate_returns(model, found)

    def _predict(self, original: Callable[..., Any], model: Any, arguments: dict[str, Any]) -> Any:
        if self._context.group.is_shared and sharding.is_own_share(arguments["x"]):
            logs.warn("outside fit, an own_share is only this task's part of the data")
        return original(model, **arguments | {"verbose": verbosity(arguments["verbose"])})
