"""Where a local job's lines go: to its output's `logs/`, and to whoever watches."""

import uuid

from qnd_api import stores
from qnd_api.folders import DiskFolder, StoreFolder
from qnd_api.task_logs.segments import LogStream
from qnd_api.task_logs.writing import STORE_PAUSE_SECONDS, LogShipper, StreamWriter
from qnd_api.tasks import TaskState
from qnd_client import console, store_credentials
from qnd_client.local.records import Record
from qnd_client.merged_log import QND, MergedLog

_CLOSE_SECONDS = 10


def folder_of(record: Record) -> DiskFolder | StoreFolder:
    """The output. For one that only TensorFlow can reach, what stands in for it here."""
    if stores.is_url(record.output):
        return StoreFolder(store_credentials.local_client(record.job.spec), record.output)
    return DiskFolder(record.folder.parent)


class RunLog:
    def __init__(self, record: Record, screen: MergedLog | None, prefix: str) -> None:
        self._screen, self._prefix, self._tasks = screen, prefix, len(record.job.spec.tasks)
        pause = STORE_PAUSE_SECONDS * stores.is_url(record.output)
        self._shipper = LogShipper(folder_of(record), pause=pause, warn=console.warn)
        self._writers: dict[str, StreamWriter] = {}
        self._uid = uuid.uuid4().hex

    def relay(self, task: TaskState, line: str) -> None:
        self._keep(task.name, task.attempt, task.uid, line)
        if self._screen:
            self._screen.relay(self._prefix + task.name, line)

    def say(self, text: str) -> None:
        self._keep(QND, 1, self._uid, text)
        self.show(text)

    def show(self, text: str) -> None:
        """Of no use to a later reader."""
        if self._screen:
            self._screen.say(text)

    def close(self) -> None:
        self._shipper.close(_CLOSE_SECONDS)

    def _keep(self, speaker: str, attempt: int, uid: str, line: str) -> None:
        if uid not in self._writers:
            stream = LogStream.begin(speaker, attempt, uid)
            self._writers[uid] = StreamWriter(self._shipper, stream, tasks=self._tasks)
        self._writers[uid].write(line)
