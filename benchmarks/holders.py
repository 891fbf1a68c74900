"""Which of a job's trainers hold its state, and whether one of them was made to start again.

It goes by the processes, since a leader's successor counts rounds from 1 and may not print them.
"""

import psutil
from process_table import started_at
from runs import LEADER, Run

# Those of one round are forked within a turn of their supervisors.
_TOGETHER_SECONDS = 1.0


class Holders:
    def __init__(self, job: Run) -> None:
        self._job = job
        # The latest of each task, if no fault has struck it.
        self._spared: dict[str, psutil.Process] = {}
        self._struck: set[psutil.Process] = set()
        self._struck_at: dict[str, float] = {}
        self._known: set[psutil.Process] = set()
        # Not the first, and only those that took a step.
        self.rounds = 0
        # Those of them that ended a holder which no fault had struck.
        self.needless_rounds = 0
        # Such holders that were replaced while the others went on.
        self.dropped = 0

    def look(self) -> dict[str, psutil.Process]:
        """Catches up, and returns the trainers that hold the state now."""
        trainers = self._job.trainers()
        new = {task: started_at(x) for task, x in trainers.items() if x not in self._known}
        steps = self._job.steps
        has_stepped = LEADER in new and steps and steps[-1][0] > new[LEADER]
        if has_stepped and not self._has_joined(LEADER, new[LEADER]):
            self._note_round(trainers)
            for task, at in new.items():
                # One that replaces a trainer of this very round is a newcomer, however soon.
                is_first = task == LEADER or self._struck_at.get(task, 0) < new[LEADER]
                if is_first and at < new[LEADER] + _TOGETHER_SECONDS:
                    self._admit(task, trainers[task])
        for task, at in new.items():
            if trainers[task] not in self._known and self._has_joined(task, at):
                if task in self._spared:
                    self.dropped += 1
                    self._job.log(f"STARTED AGAIN {task}, which no fault had struck")
                self._admit(task, trainers[task])
        return {task: each for task, each in trainers.items() if each in self._known}

    def note_struck(self, task: str, trainer: psutil.Process, at: float) -> None:
        self._struck_at[task] = at
        self._struck.add(trainer)
        self._spared = {name: each for name, each in self._spared.items() if each != trainer}

    def _admit(self, task: str, trainer: psutil.Process) -> None:
        self._known.add(trainer)
        if trainer not in self._struck:
            self._spared[task] = trainer

    def _note_round(self, trainers: dict[str, psutil.Process]) -> None:
        # A holder that still runs is a newcomer that has joined this round before its first step.
        self.rounds += not self._known <= set(trainers.values())
        if ended := [task for task, each in self._spared.items() if trainers.get(task) != each]:
            self.needless_rounds += 1
            self._job.log(f"STARTED AGAIN all, though {', '.join(ended)} had the state")
        self._spared = {task: each for task, each in self._spared.items() if task not in ended}

    def _has_joined(self, task: str, since: float) -> bool:
        return any(at > since and task == each for at, each in self._job.arrivals)
