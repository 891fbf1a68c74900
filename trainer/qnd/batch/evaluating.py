"""Evaluates on several tasks, by adding up what each has counted."""

import dataclasses
import hashlib
from contextlib import closing
from typing import IO, Any

import numpy as np

from qnd.batch.trained import TrainedModel
from qnd.contracts.cluster import Cluster
from qnd.contracts.engine import MetricTotals
from qnd.distributed import work_queue
from qnd.inputs.bad_files import naming_bad_files
from qnd.inputs.source_fn import SourceFn
from qnd.process import logs, supervisor_link
from qnd.training.evaluation import Evaluation


class _CountedError(Exception):
    """Ends an evaluation of which only the totals are wanted."""

    def __init__(self, counts: MetricTotals | None) -> None:
        self.totals = counts


def evaluate(
    model: TrainedModel,
    source: SourceFn,
    cluster: Cluster,
    *,
    steps: int | None,
    folder: str | None,
) -> dict[str, Any] | None:
    """The leader gets the metrics, which are those of one task that reads all the files."""
    names = list(source.files or ())
    count = 0 if steps else min(len(names), len(cluster.trainers))
    shares = [names[number::count] for number in range(count)] if count > 1 else []
    identity = hashlib.sha256(repr((model.digest, shares, source.sizes)).encode()).hexdigest()

    def totals_of(part: SourceFn, batches: int | None = None) -> MetricTotals | None:
        def take(counts: MetricTotals | None) -> None:
            raise _CountedError(counts)

        try:
            with naming_bad_files(part):
                model.engine.evaluate(
                    part, model.checkpoint, batches, supervisor_link.note_step, merge=take
                )
        except _CountedError as counted:
            return counted.totals
        return None

    def do(number: int, out: IO[bytes]) -> None:
        if (counts := totals_of(dataclasses.replace(source, files=shares[number]))) is not None:
            np.savez(out, allow_pickle=False, **counts)

    if not cluster.is_leader:
        work_queue.follow(cluster, identity, do)
        return None
    found: dict[int, MetricTotals] = {}

    def keep(number: int, result: IO[bytes]) -> None:
        if result.read(1):
            result.seek(0)
            found[number] = dict(np.load(result))

    is_shared = bool(shares) and totals_of(source, batches=1) is not None
    work_queue.lead(cluster, identity, range(len(shares) * is_shared), do, keep)
    totals: dict[str, Any] | None = None
    if is_shared and len(found) == len(shares):
        totals = {}
        for _, counts in sorted(found.items()):
            totals |= {name: totals.get(name, 0) + value for name, value in counts.items()}
    elif len(cluster.trainers) > 1:
        why = "a metric is not known to add up" if shares else "only whole files can be shared"
        logs.say(f"the leader evaluates alone, since {why}")
    evaluation = Evaluation(
        model.engine, source, folder=folder, steps=steps if totals is None else 1, totals=totals
    )
    with closing(evaluation):
        return evaluation.run(model.checkpoint, supervisor_link.note_step)
