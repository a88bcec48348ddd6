"""Starts one upload at a time, and enters its outcome in the history."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence

from muster.checkpointing._base import CheckpointError, SaveStats, Task
from muster.checkpointing._model import Entry, History
from muster.checkpointing._persistent import Storage
from muster.checkpointing._protocol import _group
from muster.checkpointing._protocol._group import Group
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._upload import Upload


@dataclasses.dataclass
class Agreed:
    """Holds the current history, for the saver and the scheduler to share."""

    history: History


class UploadScheduler:
    """Every process calls `start` and `finish` at the same points. The other calls are local."""

    def __init__(self, job: Job, agreed: Agreed, stats: collections.deque[SaveStats]) -> None:
        self._job, self._agreed, self._stats = job, agreed, stats
        self.storage = Storage()
        self._running: tuple[Upload, Task] | None = None
        self._error: CheckpointError | None = None

    def prepare(self, group: Group, entries: Sequence[Entry]) -> Upload:
        return Upload(self._job, group, entries, self.storage, self._stats.copy())

    def start(self) -> None:
        """Starts what is owed or due, unless an upload is running."""
        job, history = self._job, self._agreed.history
        if self._running or not (job.persistent and (history.owed or history.due)):
            return
        if (history := history.with_next_upload()).uploading:
            upload = self.prepare(job.votes.uploads, history.uploading)
            task = Task(job.uploading, functools.partial(job.votes.guarded, upload.run))
            self._agreed.history, self._running = history, (upload, task)
            task.start()

    def wait(self, timeout: float = math.inf) -> bool:
        """Whether this process's part of the upload, if there is one, has ended in time."""
        return not (running := self._running) or running[1].wait(timeout)

    def outcome(self, timeout: float = math.inf) -> tuple[History, CheckpointError | None]:
        """The history and the last error, with the running upload's if it ends in time."""
        running, history = self._running, self._agreed.history
        if not running or not running[1].wait(timeout):
            return history, self._error
        upload, task = running
        error = upload.error or (
            _group.failure("Cannot upload", task.error) if task.error else None
        )
        return history.uploaded(upload.over, upload.steps, whole=not error), error

    @property
    def error(self) -> CheckpointError | None:
        return self.outcome(0)[1]

    def finish(self) -> None:
        """Waits for the running upload, and makes its outcome count."""
        if self._running:
            (self._agreed.history, self._error), self._running = self.outcome(), None

    def flush(self) -> None:
        """Makes the newest step persistent, and all that is owed."""
        self.finish()
        if self._job.persistent and self._agreed.history.newest:
            self._agreed.history = self._agreed.history.closing()
            self.start()
            running = self._running
            self.finish()
            if running and running[1].error:
                raise running[1].error
