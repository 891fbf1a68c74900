"""A timeline of a few steps, for Perfetto or chrome://tracing."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_profiler
from qnd.process import logs, supervisor_link
from qnd.storage.records import RecordFile
from qnd.training.leader import Action


class Profiler(Action):
    def __init__(self, steps: tuple[int, int] | None, folder: str) -> None:
        self._steps, self._folder = steps, folder
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def next_step(self, step: int) -> int | None:
        """Start or stop now that `step` is done. Returns the step after which to ask again."""
        if self._steps is None:
            return None
        first, last = self._steps
        if step < first - 1:
            return first - 1
        if step >= last:
            self.close()
            return None
        if self._scratch is None:
            self._scratch = supervisor_link.temporary_folder()
            tf.profiler.experimental.start(self._scratch.name)
        return last

    def finish(self, *, is_cut_short: bool) -> None:
        self.close()

    def close(self) -> None:
        if self._scratch is None or self._steps is None:
            return
        tf.profiler.experimental.stop()
        timeline = RecordFile("timeline-{}-{}.json".format(*self._steps), format=None)
        with self._scratch as scratch:
            events = [e for file in Path(scratch).rglob("*.xplane.pb") for e in _events(file)]
        timeline.write(self._folder, {"traceEvents": events})
        logs.say(f"wrote {timeline.path(self._folder)}")
        self._scratch = self._steps = None


def _events(file: Path) -> Iterator[dict[str, Any]]:
    for process, plane in enumerate(tf_profiler.parse_profile(file.read_bytes()).planes):
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": plane.name}}
        for thread, line in enumerate(plane.lines):
            ids = {"pid": process, "tid": thread}
            yield {"ph": "M", "name": "thread_name", "args": {"name": line.name}, **ids}
            for event in line.events:
                yield {
                    "ph": "X",
                    "name": plane.event_metadata[event.metadata_id].name,
                    "ts": line.timestamp_ns / 1e3 + event.offset_ps / 1e6,
                    "dur": event.duration_ps / 1e6,
                    **ids,
                }
