"""How the tasks begin one call of `fit` together, and how a newcomer comes into one under way.

It replays the call as after a restart, towards a state that moves: it asks how far the others
have come, catches up, and asks again, until it is close enough for them to pause.
"""

import json
from collections.abc import Callable
from typing import Any

from qnd.distributed.state_transfer import Answer, JoinPoint, Received, Request
from qnd.fit.callbacks import Callbacks
from qnd.fit.context import FitContext
from qnd.fit.fit_state import FitState
from qnd.fit.joining import FIT, with_files
from qnd.fit.resume.checkpoint import blobs_in
from qnd.fit.resume.replay import Stage
from qnd.fit.resume.run_record import RECORD
from qnd.fit.worker_group import SyncPoint
from qnd.keras_model import state
from qnd.process.errors import PeerLostError


class CallJoining:
    def __init__(self, context: FitContext, fit_state: FitState, callbacks: Callbacks) -> None:
        self._context, self._state, self._joining = context, fit_state, context.joining
        self._group, self._number, self._name = context.group, context.calls, context.call_name
        # Whether any task has a callback that steers batches, and one that hears of a validation.
        self.steers, self.hears = callbacks.may_steer_batches, callbacks.hears_validation
        # The last answer, as long as it is catching up with a live call.
        self._latest: Received | None = None
        # Whether a newcomer may be replaying this call, and so needs its last save.
        self.has_told = False

    def begin(self) -> None:
        group, fit_state, facts = self._group, self._state, self._joining.facts
        start = self._joining.point(
            f"{self._name} start",
            self._is_for_this_call,
            lambda request, _: Answer(facts()) if self._is_for_this_call(request) else None,
        )
        if not group.tasks.has_joined:
            received = self._ask(is_ready=False)
            if not received.ticket:
                self._begin_late(received)
                return
            self._joining.join(received, start)
        steering, hearing, saves = group.all_gather(
            SyncPoint.FIT, self.steers, self.hears, bool(fit_state.saved), at=start
        )
        self.steers, self.hears = any(steering), any(hearing)
        is_elsewhere = saves[0] and not group.is_leader
        fit_state.begin_with(
            self._joining.leaders_save(self._name) if is_elsewhere else fit_state.saved
        )

    def _begin_late(self, received: Received) -> None:
        if received.facts.get("has_passed"):
            self._state.begin_with(self._final(received))
            return
        if self._state.fingerprint.begins_elsewhere(json.loads(received.values[RECORD])):
            self._group.tasks.give_up("the script resumes itself")
            raise self._group.tasks.loss
        self._latest, (self.steers, self.hears) = received, received.facts["callbacks"]
        self._state.begin_with(received.values)

    def _final(self, received: Received) -> state.Values:
        return self._state.saved if self._group.is_leader else received.values

    @property
    def is_behind(self) -> bool:
        """Whether the others will have gone further than it has been told."""
        return bool(self._latest and not self._latest.ticket)

    @property
    def is_expected(self) -> bool:
        """Whether the others have paused for it."""
        return bool(self._latest and self._latest.ticket)

    def prepare(self) -> None:
        """Once its traces are those of the others."""
        assert self._latest
        self._context.splitter.rehearse(self._latest.facts["plans"])

    def ask_again(self) -> None:
        received = self._ask(is_ready=self._joining.receiver.is_close())
        if not received.facts.get("has_passed"):
            self._latest = received
            self._state.go_on_to(received.values)
            return
        final = self._final(received)
        if not final or json.loads(final[RECORD])["stage"] != Stage.RETURN:
            raise PeerLostError(self._group.tasks.task, "the call that it was catching up with")
        self._latest = None
        self._state.go_on_to(final)

    def join(self, point: JoinPoint) -> None:
        assert self._latest
        received, self._latest = self._latest, None
        self._joining.join(received, point)

    def point(
        self,
        stage: Stage,
        streams: Callable[[], Any],
        read: Callable[[], state.Values],
        is_open: Callable[[], bool],
    ) -> JoinPoint:
        """Before a step, or at the call's end."""

        def answer(request: Request, is_paused: bool) -> Answer | None:
            if not self._is_for_this_call(request):
                return None
            self.has_told = True
            facts = self._joining.facts() | {"callbacks": [self.steers, self.hears]}
            if is_paused:
                values, spool = read(), self._context.workspace.spool
                spool.keep_only(blobs_in(values))
                return with_files(facts, values, spool)
            record = self._state.describe(stage, streams())
            return Answer(facts | {"mlflow": ()}, {RECORD: json.dumps(record).encode()})

        passes = self._state.replay.passes
        return self._joining.point(
            f"{self._name} {stage} {len(passes)} {passes[-1].calls}",
            lambda request: self._is_for_this_call(request) and request["is_ready"],
            answer,
            is_open=is_open,
            needs_all=stage == Stage.STEP,
        )

    def _is_for_this_call(self, request: Request) -> bool:
        return bool(request["kind"] == FIT and request["call"] == self._number)

    def _ask(self, *, is_ready: bool) -> Received:
        return self._joining.receiver.ask(
            kind=FIT,
            call=self._number,
            name=self._name,
            is_leader=self._group.is_leader,
            is_ready=is_ready,
        )
