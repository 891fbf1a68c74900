"""Resumes a training loop that the script has written itself.

A restart runs the script's Python again, and skips each call of a traced step: it gets the outputs
that the leader has noted in a journal. The variables that those calls change are then stale. So the
journal also has the value of each whenever anything else has used it, and at the save.

That is exact, since the leader checks as it replays that each call has the inputs that it had, and
that nothing uses a stale variable. Otherwise the script starts again. A follower may go on: its
results do not count, and a call is shared only among tasks that have the same numbers.

Where tasks survive each other, each keeps a journal, and a newcomer replays that of a peer.
"""

import functools
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any, NoReturn, Protocol

import tensorflow as tf

from qnd.adapter import tf_functions, tf_variables
from qnd.distributed.state_transfer import JoinPoint
from qnd.fit import checksums, ending
from qnd.fit.calls import effects
from qnd.fit.calls.shared import SharedFunction
from qnd.fit.reporting import StepCount
from qnd.fit.resume import journal
from qnd.fit.resume.journal import JournalEntry, Kind
from qnd.keras_model import building
from qnd.process import logs, signals
from qnd.process.errors import PeerLostError

# Each save writes all of the journal.
MAX_BYTES = 256 << 20
# A loop may have a few small steps between those that are shared.
_STEPS_APART = 8
_KEY = "qnd_site"


class LoopKeeper(Protocol):
    """What the leader does with its journal."""

    def note_step_function(self, function: Any) -> None: ...

    def stepped(self) -> None: ...

    def resumed(self, *, is_saved: bool) -> None: ...

    def is_save_due(self) -> bool: ...

    def save(self, write: Callable[[], IO[bytes]]) -> None: ...

    def start_again(self) -> NoReturn: ...


class LoopPeers(Protocol):
    """What a task that survives others does with its journal."""

    def before_step(self, ticket: str) -> bool:
        """Returns whether the journal has grown, so that the step may be in it after all."""

    def loop_point(self, ticket: str) -> JoinPoint: ...

    def note_difference(self) -> None: ...


@dataclass
class _CallSite:
    name: str
    written: Sequence[Any]
    trains: bool
    has_run: bool = False


class OwnLoop:
    def __init__(self, file: IO[bytes], keeper: LoopKeeper | None, steps: StepCount) -> None:
        """`file` holds the journal that was saved, if any. A follower has no `keeper`."""
        self._file, self._keeper, self._steps = file, keeper, steps
        self._peers: LoopPeers | None = None
        # During a step.
        self.join_point: JoinPoint | None = None
        # Where the replay has come to. None once it is over.
        self._position = 0 if file.seek(0, os.SEEK_END) else None
        self._sites: dict[str, _CallSite] = {}
        self._digests: Counter[int] = Counter()
        # By id, those that have changed since the journal last had their value, and their names.
        self._stale: dict[int, tuple[Any, str, int]] = {}
        self._is_writing, self._is_saved, self._is_in_call = keeper is not None, True, False
        self._own_thread: threading.Thread | None = None
        self._lock = threading.RLock()
        self._watch: ExitStack | None = None
        self._taken, self._met_at, self._is_borrowed = 0, 0, False

    @property
    def has_steps(self) -> bool:
        return self._taken > 0

    @property
    def is_kept(self) -> bool:
        return self._is_writing

    @property
    def is_apart(self) -> bool:
        """Whether it has stepped for a while without meeting the other tasks."""
        return self._taken - self._met_at >= _STEPS_APART

    def note_meeting(self) -> None:
        self._met_at = self._taken

    def share_with(self, peers: LoopPeers) -> None:
        self._peers, self._is_writing = peers, True

    def tail(self, start: int) -> tuple[bytes, int] | None:
        """Between steps: the journal from there, with the last values, and where it goes on."""
        if not self._is_writing:
            return None
        with self._as_ours(), tf.init_scope():
            end = self._file.seek(0, os.SEEK_END)
            if self._position is not None or start == end:
                return b"", start
            self._with_last_values().seek(start)
            content = self._file.read()
            self._file.truncate(self._file.seek(end))
        return content, end

    def extend(self, content: bytes) -> None:
        """Have it replay a peer's `tail`."""
        if not content:
            return
        self._position, self._is_borrowed = self._file.seek(0, os.SEEK_END), True
        self._file.write(content)
        self._is_saved = True
        vars(self).pop("_last_step", None)

    def call(self, shared: SharedFunction, inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
        """In place of `run`, for a call that no tape records."""
        is_on = self._is_writing or self._position is not None or self._peers
        with self._as_ours():
            site = self._site(shared) if is_on else None
        if not (site and (site.trains or self._stale_in(shared.function))):
            self.use_in(shared.function)
            return run()
        with signals.deferred(), self._as_ours():
            key = self._checksum(shared, site, inputs)
            peers, ticket = site.trains and self._peers, f"{site.name} {key} {self._taken}"
            while not (entry := self._replayed(site, key)):
                if not (peers and self._position is None and peers.before_step(ticket)):
                    break
            if entry:
                dtypes = (each.dtype for each in shared.split.graph.outputs)
                outputs = list(map(tf.io.parse_tensor, entry.contents, dtypes))
                return tf_functions.pack_outputs(shared.function, outputs)
            self.join_point = peers.loop_point(ticket) if peers else None
            try:
                is_noted = self._is_writing and self._position is None
                return self._noted(site, key, run) if is_noted else self._counted(site, run)
            finally:
                self.join_point = None

    def _counted(self, site: _CallSite, run: Callable[[], Any]) -> Any:
        outputs = run()
        self._taken += site.trains
        self._steps.value += site.trains
        return outputs

    def use_in(self, function: Any) -> None:
        """From any thread, before a call that is not in the journal."""
        for variable in self._stale_in(function) if self._keeper or self._peers else ():
            self._use(variable)

    def _stale_in(self, function: Any) -> list[Any]:
        return [x for x in function.variables if id(x) in self._stale] if self._stale else []

    def _use(self, variable: Any) -> None:
        if threading.current_thread() is not self._own_thread:
            with self._as_ours(), tf.init_scope(), ending.on_failure():
                if id(variable) in self._stale:
                    self._note_value(variable)

    def save(self) -> None:
        """At any time. A call that has failed may have changed only some of its variables."""
        if self._keeper and self._is_writing and not (self._is_saved or self._is_in_call):
            with self._as_ours(), tf.init_scope():
                end = self._file.seek(0, os.SEEK_END)
                self._keeper.save(self._with_last_values)
                self._file.truncate(self._file.seek(end))
                self._is_saved = True

    def _with_last_values(self) -> IO[bytes]:
        for variable, site, place in self._stale.values():
            journal.append(self._file, Kind.LAST, site, place, [variable.read_value()])
        self._file.seek(0)
        return self._file

    @contextmanager
    def _as_ours(self) -> Iterator[None]:
        with self._lock:
            before, self._own_thread = self._own_thread, threading.current_thread()
            try:
                yield
            finally:
                self._own_thread = before

    def _site(self, shared: SharedFunction) -> _CallSite | None:
        """None for a function that a replay cannot skip."""
        known = vars(shared)
        if _KEY not in known:
            known[_KEY] = None
            written = effects.variables_written(shared) if shared.is_loaded(shared.name) else None
            if written is not None:
                self._digests[digest := shared.split.digest] += 1
                name = f"{digest:x}-{self._digests[digest]}"
                trains = any(each.trainable for each in written)
                known[_KEY] = self._sites[name] = _CallSite(name, written, trains)
                if trains and self._keeper:
                    self._keeper.note_step_function(shared.function)
        return known[_KEY]  # type: ignore[no-any-return]

    def _checksum(self, shared: SharedFunction, site: _CallSite, inputs: Sequence[Any]) -> int:
        """The first also covers the weights that it starts from."""
        tensors = [each for each in inputs if each.dtype != tf.resource]
        if not site.has_run:
            site.has_run, variables = True, building.captured_variables(shared.function.graph)
            tensors += [each.read_value() for each in variables if id(each) not in self._stale]
        return checksums.of_tensors(tensors)

    def _noted(self, site: _CallSite, key: int, run: Callable[[], Any]) -> Any:
        self._is_in_call = True
        try:
            outputs = self._counted(site, run)
        except PeerLostError:  # The call has been undone.
            self._is_in_call = False
            raise
        flat = [x for x in tf.nest.flatten(outputs, expand_composites=True) if x is not None]
        journal.append(self._file, Kind.STEP if site.trains else Kind.CALL, site.name, key, flat)
        self._make_stale(site)
        self._is_in_call = self._is_saved = False
        if site.trains and self._keeper:
            self._keeper.stepped()
        if self._has_room_for(0) and self._keeper and self._keeper.is_save_due():
            self.save()
        return outputs

    def _make_stale(self, site: _CallSite) -> None:
        if (self._keeper or self._peers) and not self._watch:
            self._watch = ExitStack()
            self._watch.enter_context(tf_variables.before_each_use(self._on_use))
        self._stale |= {id(each): (each, site.name, at) for at, each in enumerate(site.written)}

    def _on_use(self, variable: Any) -> None:
        # A trace reads nothing, and its calls are seen by themselves.
        if id(variable) in self._stale and tf.executing_eagerly():
            self._use(variable)

    def _note_value(self, variable: Any) -> None:
        if self._position is not None:
            self._start_again_if_leading()
        elif self._has_room_for((variable.shape.num_elements() or 0) * variable.dtype.size):
            _, site, place = self._stale.pop(id(variable))
            journal.append(self._file, Kind.VALUE, site, place, [variable.read_value()])

    def _start_again_if_leading(self) -> None:
        if self._keeper and self._peers and self._is_borrowed:
            self._peers.note_difference()
        if self._keeper:
            self._keeper.start_again()

    def _has_room_for(self, size: int) -> bool:
        if self._is_writing and self._file.tell() + size > MAX_BYTES:
            self.save()
            self._is_writing, self._stale = False, {}
            logs.say(
                "the script's own loop is saved no further, since it has read more than "
                f"{MAX_BYTES >> 20} MiB of its variables and outputs: a restart goes on from here"
            )
        return self._is_writing

    def _replayed(self, site: _CallSite, key: int) -> JournalEntry | None:
        """This call's entry. The variables are then as Python had found them after it."""
        if self._position is None:
            return None
        entries = journal.entries(self._file, self._position)
        entry = next(entries) if self._keeper else self._next(entries, site)
        if entry and (entry.site, entry.key) != (site.name, key):
            if not self._stale:
                if self._peers and self._is_borrowed:
                    self._peers.note_difference()
                logs.say_once("the script's own loop starts again, since it differs from its save")
                self._end_replay(entry.start)
                return None
            self._start_again_if_leading()
        if entry:
            self._counted(site, lambda: self._make_stale(site))
            self._load_values(entries)
        return entry

    def _next(self, entries: Iterator[JournalEntry], site: _CallSite) -> JournalEntry | None:
        """For a follower, which passes over the calls that only the leader has made."""
        passed: list[JournalEntry] = []
        for entry in entries:
            if entry.is_a_call and entry.site == site.name:
                self._assign(passed)
                return entry
            if entry.kind == Kind.STEP:
                break
            passed += [entry] * (not entry.is_a_call)
        else:
            if site.trains:
                lasts = (each.start for each in passed if each.kind == Kind.LAST)
                self._end_replay(next(lasts, self._file.tell()))
        return None

    def _load_values(self, entries: Iterator[JournalEntry]) -> None:
        end = None
        for entry in entries:
            if entry.is_a_call:
                self._position = entry.start
                if not self._keeper:
                    self._load_if_last(itertools.chain([entry], entries))
                return
            self._assign([entry])
            end = end if end is not None or entry.kind != Kind.LAST else entry.start
        self._end_replay(self._file.tell() if end is None else end)
        if self._keeper:
            self._keeper.resumed(is_saved=self._is_saved)

    def _load_if_last(self, entries: Iterator[JournalEntry]) -> None:
        """After a follower's last step, since it may never come to the calls that are left."""
        if self._position is not None and self._position > self._last_step:
            self._assign(each for each in entries if not each.is_a_call)

    @functools.cached_property
    def _last_step(self) -> int:
        entries = journal.entries(self._file)
        return max((each.start for each in entries if each.kind == Kind.STEP), default=-1)

    def _assign(self, values: Iterable[JournalEntry]) -> None:
        for entry in values:
            if site := self._sites.get(entry.site):
                variable = site.written[entry.key]
                variable.assign(tf.io.parse_tensor(entry.contents[0], variable.dtype))
                if entry.kind == Kind.VALUE:
                    self._stale.pop(id(variable), None)

    def _end_replay(self, end: int) -> None:
        self._position, self._is_saved = None, not self._is_borrowed
        self._file.truncate(self._file.seek(end))
