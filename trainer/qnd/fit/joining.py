"""What a newcomer asks of its peers as its script runs, and what they answer wherever they are.

It needs the job's seed, the result of each call of `fit` that they have finished, and the journal
of a loop of the script's own. It joins them in the call or loop that they are in, or at the end.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qnd.distributed.state_transfer import Answer, JoinPoint, Received, Receiver, Request
from qnd.fit.calls.own_loop import OwnLoop
from qnd.fit.calls.splitter import Splitter
from qnd.fit.resume.checkpoint import Checkpointer, blobs_in
from qnd.fit.resume.run_record import RunConstants
from qnd.fit.trackers import mlflow_runs
from qnd.fit.workdir.blobs import Blobs
from qnd.fit.workdir.workspace import Workspace
from qnd.fit.worker_group import SyncPoint, WorkerGroup
from qnd.keras_model import state
from qnd.process.errors import PeerLostError

# What a request is for.
START, SAVE, FIT, LOOP, END = "start", "save", "fit", "loop", "end"
_JOURNAL = "journal"


def with_files(facts: Mapping[str, Any], values: state.Values, blobs: Blobs) -> Answer:
    return Answer(facts, values, {blob: blobs.read(blob, blob) for blob in blobs_in(values)})


class Joining:
    def __init__(
        self, group: WorkerGroup, workspace: Workspace, checkpointer: Checkpointer | None
    ) -> None:
        self._group, self._workspace, self._checkpointer = group, workspace, checkpointer
        self.receiver = Receiver(group.tasks, workspace.spool.folder)
        self.finished_calls = 0
        self._constants: RunConstants | None = None
        # How much of a peer's journal it has, and whose. None once it runs its loops by itself.
        self._borrowed: tuple[int, str | None] | None = 0, None
        self._paused: Received | None = None
        group.donor.at_once = self._at_once

    def start(self, journal: Path) -> RunConstants:
        """Before the script runs: writes the saved journal."""
        tasks, run = self._group.tasks, self._checkpointer and self._checkpointer.run
        with journal.open("wb") as file:
            if run:
                self._constants = run.constants(is_shared=tasks.is_shared)
                # A newcomer takes a peer's, which goes further.
                file.writelines(self._saved_journal() if tasks.has_joined else ())
                return self._constants
        told = self._of_leader(kind=START, is_member=tasks.has_joined).facts
        self._constants = RunConstants(**told)
        if tasks.has_joined:
            Path(self._workspace.spool.folder, _JOURNAL).replace(journal)
        return self._constants

    def attach(self, own_loop: OwnLoop, splitter: Splitter) -> None:
        self._own_loop, self.splitter = own_loop, splitter
        if self._group.tasks.survives:
            own_loop.share_with(self)

    def leaders_save(self, call: str) -> state.Values:
        return self._of_leader(kind=SAVE, name=call).values

    def _of_leader(self, **request: Any) -> Received:
        if (received := self.receiver.ask(**request)).facts.get("lacks_leader"):
            raise PeerLostError(self._group.tasks.task, "the leader")
        return received

    def _at_once(self, request: Request) -> Answer | None:
        kind, is_leader = request["kind"], self._group.is_leader
        if kind == START and self._constants and not request["is_member"]:
            return Answer(self._constants._asdict())
        if not is_leader and (kind == SAVE or (kind == START and request["is_member"])):
            return Answer({"lacks_leader": True})
        if kind == START and self._constants:
            return Answer(self._constants._asdict(), files={_JOURNAL: self._saved_journal()})
        has_passed = kind == FIT and request["call"] <= self.finished_calls
        if kind == SAVE or (has_passed and (is_leader or request["is_leader"])):
            path = self._checkpointer and self._checkpointer.latest.get(request["name"])
            if not path:
                return Answer({"has_passed": True})
            return with_files({"has_passed": True}, state.SavedValues(path), self._workspace.blobs)
        return None

    def _saved_journal(self) -> Any:
        blob = self._checkpointer and self._checkpointer.run.loop
        return self._workspace.blobs.read(blob, "the script's own loop") if blob else ()

    def point(
        self,
        ticket: str,
        pauses_for: Callable[[Request], bool],
        answer: Callable[[Request, bool], Answer | None],
        **more: Any,
    ) -> JoinPoint:
        """One outside the script's own loop, which a newcomer may still have to replay."""

        def answer_any(request: Request, is_paused: bool) -> Answer | None:
            if request["kind"] != LOOP:
                return answer(request, is_paused)
            # It cannot be ahead of a task that has begun the next call of `fit`.
            return self._journal(request, is_past=True)

        return JoinPoint(ticket=ticket, pauses_for=pauses_for, answer=answer_any, **more)

    def facts(self) -> dict[str, Any]:
        """What a newcomer gets with any state."""
        return {"plans": self.splitter.plans(), "mlflow": mlflow_runs.points()}

    def join(self, received: Received, point: JoinPoint) -> None:
        if received.ticket != point.ticket:
            raise PeerLostError(self._group.tasks.task, "its place among the other tasks")
        self.splitter.rehearse(received.facts["plans"])
        mlflow_runs.make_up_for(received.facts["mlflow"])
        self.receiver.join(received)
        self._group.donor.stand_by(point)

    def end(self) -> None:
        """A follower stays until here, so that a new leader never finds it gone."""

        def is_for_end(request: Request) -> bool:
            return bool(request["kind"] == END)

        def answer(request: Request, _: bool) -> Answer | None:
            return Answer(self.facts() | {"plans": {}}) if is_for_end(request) else None

        point = self.point(END, is_for_end, answer, needs_all=False)
        if not self._group.tasks.has_joined:
            self.join(self.receiver.ask(kind=END), point)
        self._group.all_gather(SyncPoint.END, at=point)

    def loop_point(self, ticket: str) -> JoinPoint:
        return JoinPoint(
            ticket=ticket,
            pauses_for=lambda request: request["kind"] == LOOP and request["is_ready"],
            answer=self._answer_in_loop,
            is_open=self._can_hand_loop_on,
        )

    def _answer_in_loop(self, request: Request, _: bool) -> Answer | None:
        if request["kind"] == LOOP:
            return self._journal(request)
        is_ahead = request["kind"] == END or request.get("call", 0) > self.finished_calls
        if is_ahead and self._group.donor.is_short():
            self._group.tasks.give_up("a new task has not repeated the script's own loop")
        return None

    def _can_hand_loop_on(self) -> bool:
        if not (is_kept := self._own_loop.is_kept) and self._group.donor.is_short():
            self._group.tasks.give_up("the script's own loop has outgrown its journal")
        return is_kept

    def _journal(
        self, request: Request, *, goes_on_alone: bool = False, is_past: bool = False
    ) -> Answer:
        if not (tail := self._own_loop.tail(request["start"])):
            return Answer({"is_lost": True})
        content, end = tail
        facts = {"end": end, "goes_on_alone": goes_on_alone or (is_past and not content)}
        return Answer(self.facts() | facts, files={_JOURNAL: [content]})

    def before_step(self, ticket: str) -> bool:
        group = self._group
        if group.tasks.has_joined or not self._borrowed:
            self._answer_without_meeting(ticket)
            return False
        if self._paused:
            paused, self._paused = self._paused, None
            self.join(paused, self.loop_point(ticket))
            return False
        start, donor = self._borrowed
        received = self.receiver.ask(kind=LOOP, start=start, is_ready=self.receiver.is_close())
        if received.facts.get("is_lost"):
            self.note_difference()
            return False
        if start and received.donor != donor:  # Its journal may hold other calls.
            raise PeerLostError(group.tasks.task, "the task that it was catching up with")
        self._own_loop.extend(Path(self._workspace.spool.folder, _JOURNAL).read_bytes())
        self.splitter.rehearse(received.facts["plans"])
        self._paused = received if received.ticket else None
        is_alone = received.facts["goes_on_alone"]
        self._borrowed = None if is_alone else (received.facts["end"], received.donor)
        return True

    def _answer_without_meeting(self, ticket: str) -> None:
        """Tasks that do not share their steps need not wait for a newcomer, nor it for them."""
        if self._group.donor.is_asked and self._own_loop.is_apart:
            point = JoinPoint(ticket=ticket, pauses_for=lambda _: False, answer=self._answer_alone)
            self._group.donor.answer(point)

    def _answer_alone(self, request: Request, _: bool) -> Answer | None:
        if request["kind"] != LOOP:
            return None
        return self._journal(request, goes_on_alone=request["is_ready"])

    def note_difference(self) -> None:
        """A peer's journal is of no use to this task."""
        self._borrowed = None
        if self._group.is_leader:
            self._group.tasks.give_up("the new leader cannot repeat the others' loop")
            raise self._group.tasks.loss
