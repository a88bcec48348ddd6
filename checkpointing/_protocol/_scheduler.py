"""Starts one upload at a time, and enters its outcome in the history."""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Sequence

from muster.checkpointing._base import CheckpointError, SaveStats, Task
from muster.checkpointing._model import Entry, History
from muster.checkpointing._persistent import Storage
from muster.checkpointing._protocol import _group
from muster.checkpointing._protocol._group import Group
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._replicas import ReplicaCheck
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
        self.replicas: ReplicaCheck | None = None  # Of the last save.
        self._running: tuple[Upload, Task] | None = None
        self._error: CheckpointError | None = None
        self._reported: CheckpointError | None = None
        self.loss: CheckpointError | None = None  # Of a milestone, until the caller takes it.

    def prepare(
        self, group: Group, entries: Sequence[Entry], compare_replicas: bool = True
    ) -> Upload:
        replicas = self.replicas if compare_replicas else None
        return Upload(self._job, group, entries, self.storage, self._stats.copy(), replicas)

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

    def loss_so_far(self) -> CheckpointError | None:
        """`loss`, or that of the running upload, which the other processes may not know yet."""
        hopeless = running[0].hopeless if (running := self._running) else {}
        owed = (entry.save.id for entry in self._agreed.history.owed)
        return self.loss or next((hopeless[name] for name in owed if name in hopeless), None)

    def report(self) -> CheckpointError | None:
        """The error for a local call to raise."""
        self._reported = self.loss_so_far() or self.error
        return self._reported

    @property
    def is_loss_reported(self) -> bool:
        return self._reported is not None and self._reported is self.loss_so_far()

    def finish(self, is_loss_reported: bool = False) -> None:
        """Waits for the running upload, and makes its outcome count."""
        if self._running:
            history, error = self.outcome()
            self.loss = None if is_loss_reported else self.loss_so_far()
            self._agreed.history, self._error, self._running = history, error, None

    def make_room(self, problem: str) -> None:
        """Frees the slots of the milestones that wait for the store, or raises. None is dropped."""
        job = self._job
        deadline = time.monotonic() + job.peers.stall

        def is_in_vain() -> bool:
            return time.monotonic() > deadline or bool(job.votes.uploads.abandoned)

        self.finish()
        while self._agreed.history.overflow:
            if job.votes.saves.lead("patience", problem, is_in_vain, bool):
                steps = [entry.save.step for entry in self._agreed.history.owed]
                raise CheckpointError(
                    f"{problem}: the steps {steps} must reach the store, and fill the local tier "
                    f"until they have. They are safe there, and a later save or a restart uploads "
                    f"them. {self._error}"
                )
            self.start()
            self.finish()
        job.local.prune(self._agreed.history.held, spare=1)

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
