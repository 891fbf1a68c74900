"""Tasks that exist only as states, for trying the planner on any order of events."""

import dataclasses
import itertools
from datetime import UTC, datetime, timedelta

from qnd_api.job import TFQndJob
from qnd_api.planner import plan
from qnd_api.tasks import Cause, TaskState

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
GRACE = timedelta(seconds=30)
EVICTED = Cause("Evicted", "was evicted")


def make_job(name="demo", **spec):
    metadata = {"name": name, "namespace": "lab", "uid": "0a1b2c3d"}
    spec = {"command": ["train"], **spec}
    return TFQndJob.model_validate(
        {"apiVersion": "tfqnd.dev/v1", "kind": "TFQndJob", "metadata": metadata, "spec": spec}
    )


class World:
    def __init__(self, *, ps=0, workers=0, evaluators=0, masters=1, **spec):
        counts = {"ps": ps, "worker": workers, "evaluator": evaluators, "master": masters}
        self.job = make_job(**{role: {"replicas": n} for role, n in counts.items()} | spec)
        self.tasks = {}
        self.now = NOON
        self.fenced, self.capacity, self.siblings = False, None, tuple
        self._uids = itertools.count()

    @classmethod
    def running(cls, **spec):
        world = cls(**spec)
        world.settle()
        return world

    @property
    def status(self):
        return self.job.status

    def uids(self):
        return {name: task.uid for name, task in self.tasks.items()}

    def stopping(self):
        return {name for name, task in self.tasks.items() if task.stopping}

    def reconcile(self, *, act=True, blocker=None):
        """With act=False, as an operator that dies right after it has written the status."""
        result = plan(
            self.job,
            self.tasks.values(),
            self.now,
            blocker=blocker,
            capacity=self.capacity,
            fenced=self.fenced,
            siblings=self.siblings,
        )
        # Through JSON, so that nothing is remembered that the API server would not keep.
        self.job.status = type(result.status).model_validate(result.status.to_json())
        if act:
            for task in result.stop:
                self.delete(task.name)
            for task in result.abandon:
                del self.tasks[task.name]
            for task in result.start:
                assert task.name not in self.tasks
                self.tasks[task.name] = TaskState(
                    id=task,
                    uid=str(next(self._uids)),
                    attempt=self.status.attempt,
                    leads=task == self.job.spec.leader,
                )
        return result

    def settle(self, seconds=0):
        """Let tasks start and stop as told, and time pass, until nothing more happens."""
        end = self.now + timedelta(seconds=seconds)
        for _ in range(200):
            before = (self.status, dict(self.tasks))
            result = self.reconcile()
            for name in list(self.tasks):
                self.obey(name)
            if before == (self.status, self.tasks):
                if result.wake_at is None or result.wake_at > end:
                    self.now = end
                    return result
                self.now = result.wake_at
        raise AssertionError("the job never came to rest")

    def obey(self, name):
        """One move of the task's node."""
        task = self.tasks[name]
        if task.node_unreachable:
            return
        if task.stopping and task.running:
            self.exit(name, 143)
        elif task.stopping:
            del self.tasks[name]
        elif not (task.started or task.exited or task.blocker or task.queued):
            self.change(name, started=True, node="node-a")

    def change(self, name, **fields):
        self.tasks[name] = dataclasses.replace(self.tasks[name], **fields)

    def exit(self, name, code, **fields):
        self.change(name, exit_code=code, exited_at=self.now, **fields)

    def delete(self, name):
        if not self.tasks[name].stopping:
            self.change(name, stop_deadline=self.now + GRACE)

    def evict(self, name):
        self.delete(name)
        self.change(name, disruption=EVICTED)

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def edit(self, **fields):
        self.job.spec = type(self.job.spec).model_validate(self.job.spec.to_json() | fields)
        self.job.metadata.generation += 1
