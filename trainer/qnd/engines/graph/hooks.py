"""Calls `tf.compat.v1.train.SessionRunHook`s around a session's runs."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from qnd.engines.graph.model import GraphModel
from qnd.process.errors import UserError

train = tf.compat.v1.train


class HookRunner:
    def __init__(self, graph: Any, *groups: Iterable[Any] | None) -> None:
        self._hooks = [hook for group in groups for hook in group or ()]
        self._graph = graph
        self._session: Any = None
        self.stop_requested = False
        for hook in self._hooks:
            if not isinstance(hook, train.SessionRunHook):
                raise UserError(f"{hook!r} is not a qnd.SessionRunHook")
        self._each(lambda hook: hook.begin())

    def __len__(self) -> int:
        return len(self._hooks)

    def attach(self, session: Any) -> None:
        self._session = session
        self._each(lambda hook: hook.after_create_session(session, train.Coordinator()))

    def end(self) -> None:
        if self._session is not None:
            self._each(lambda hook: hook.end(self._session))

    def make_callable(self, session: Any, fetches: Any) -> Callable[[], Any]:
        if not self._hooks:
            plain: Callable[[], Any] = session.make_callable(fetches)
            return plain
        return lambda: self._run(session, fetches)

    def _run(self, session: Any, fetches: Any) -> Any:
        context = train.SessionRunContext(train.SessionRunArgs(fetches), session)
        options, metadata = tf.compat.v1.RunOptions(), tf.compat.v1.RunMetadata()
        wanted: dict[int, Any] = {}
        feeds: dict[Any, Any] = {}
        with self._graph.as_default():
            for number, hook in enumerate(self._hooks):
                if (request := hook.before_run(context)) is None:
                    continue
                if request.fetches is not None:
                    wanted[number] = request.fetches
                feeds.update(request.feed_dict or {})
                if request.options:
                    options.MergeFrom(request.options)
            results, theirs = session.run((fetches, wanted), feeds, options, metadata)
            for number, hook in enumerate(self._hooks):
                hook.after_run(
                    context, train.SessionRunValues(theirs.get(number), options, metadata)
                )
        self.stop_requested |= context.stop_requested
        return results

    def _each(self, call: Callable[[Any], object]) -> None:
        with self._graph.as_default():
            for hook in self._hooks:
                call(hook)


def run_batches(
    model: GraphModel, session: Any, fetches: Any, hooks: HookRunner, steps: int | None = None
) -> Iterator[Any]:
    """The fetches for each batch of the input, until it ends or a hook asks to stop."""
    with model.running(session) as check_input:
        hooks.attach(session)
        run = hooks.make_callable(session, (fetches, model.updates))
        for _ in itertools.islice(itertools.count(), steps):
            try:
                results, _ = run()
            except (tf.errors.OutOfRangeError, tf.errors.CancelledError):
                check_input()
                break
            yield results
            if hooks.stop_requested:
                break
        hooks.end()
