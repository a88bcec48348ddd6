"""Starts one upload at a time, and enters its outcome in the history."""

import collections
import functools
import math
import time
from collections.abc import Sequence

from muster.checkpointing._base import CheckpointError, SaveStats, Task, Worker
from muster.checkpointing._formats import Storage
from muster.checkpointing._history import Entry, History, Ledger, SaveInfo
from muster.checkpointing._peers import Group, Votes, failure
from muster.checkpointing._save._checks import ReplicaCheck
from muster.checkpointing._save._tiers import Tiers
from muster.checkpointing._save._upload import Upload
from muster.runtime import _internal as _runtime


class Uploader:
    """`start` and `finish` are collective, and so is every method that calls them."""

    def __init__(
        self,
        tiers: Tiers,
        votes: Votes,
        ledger: Ledger,
        thread: Worker,
        stats: collections.deque[SaveStats],
    ) -> None:
        self._tiers, self._votes, self._ledger = tiers, votes, ledger
        self._thread, self._stats = thread, stats
        self.storage = Storage()
        self.replicas: ReplicaCheck | None = None  # Of the last save.
        self._running: tuple[Upload, Task] | None = None
        self._error: CheckpointError | None = None
        self._reported: CheckpointError | None = None
        self.loss: CheckpointError | None = None  # Of a milestone, until the caller takes it.
        self.taken_early: set[str] = set()  # Saves that may be stored, unknown to the history.

    def prepare(
        self, group: Group, entries: Sequence[Entry], compare_replicas: bool = True
    ) -> Upload:
        replicas = self.replicas if compare_replicas else None
        return Upload(self._tiers, group, entries, self.storage, self._stats.copy(), replicas)

    def start(self) -> None:
        """Starts what is owed or due, unless an upload is running."""
        history = self._ledger.history
        if self._running or not (self._tiers.persistent and (history.owed or history.due)):
            return
        if entries := self._ledger.begin_upload():
            upload = self.prepare(self._votes.uploads, entries)
            task = Task(self._thread, functools.partial(self._votes.guarded, upload.run))
            self._running = upload, task
            task.start()

    def wait(self, timeout: float = math.inf) -> bool:
        """Whether this process's part of the upload, if there is one, has ended in time."""
        return not (running := self._running) or running[1].wait(timeout)

    def outcome(self, timeout: float = math.inf) -> tuple[History, CheckpointError | None]:
        """The history and the last error, with the running upload's if it ends in time."""
        running, history = self._running, self._ledger.history
        if not running or not running[1].wait(timeout):
            return history, self._error
        upload, task = running
        error = upload.error or (failure("Cannot upload", task.error) if task.error else None)
        return history.uploaded(upload.over, upload.steps, whole=not error), error

    @property
    def error(self) -> CheckpointError | None:
        return self.outcome(0)[1]

    def loss_so_far(self) -> CheckpointError | None:
        """`loss`, or that of the running upload, which the other processes may not know yet."""
        hopeless = running[0].hopeless if (running := self._running) else {}
        owed = (entry.save.id for entry in self._ledger.history.owed)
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
        if running := self._running:
            with _runtime.watchdog_paused():  # The next save may be waiting for this thread.
                error, upload = self.outcome()[1], running[0]
            self.loss = None if is_loss_reported else self.loss_so_far()
            self._ledger.end_upload(upload.over, upload.steps, whole=not error)
            self._error, self._running = error, None

    def make_room(self, problem: str) -> None:
        """Frees the slots of the milestones that wait for the store, or raises. None is dropped."""
        deadline = time.monotonic() + self._tiers.peers.stall

        def is_in_vain() -> bool:
            return time.monotonic() > deadline or bool(self._votes.uploads.abandoned)

        self.finish()
        while self._ledger.history.is_full:
            if self._votes.saves.lead("patience", problem, is_in_vain, bool):
                steps = [entry.save.step for entry in self._ledger.history.owed]
                raise CheckpointError(
                    f"{problem}: the steps {steps} must reach the store, and fill the local tier "
                    f"until they have. They are safe there, and a later save or a restart uploads "
                    f"them. {self._error}"
                )
            self.start()
            self.finish()
        self._tiers.local.prune(self._ledger.history.held, spare=1)

    def flush(self) -> None:
        """Makes the newest step persistent, and all that is owed."""
        self.finish()
        if self._tiers.persistent and self._ledger.history.newest:
            self._ledger.owe_newest()
            self.start()
            running = self._running
            self.finish()
            if running and running[1].error:
                raise running[1].error

    def start_milestone(self, entry: Entry, has_failed: bool) -> bool:
        """Has a kept step uploaded as that very step. Returns whether that takes an upload."""
        ledger = self._ledger
        if not self._tiers.persistent or ledger.history.is_persistent(entry):
            return False
        self._tiers.local.mark(entry.save, "keep")
        ledger.owe(entry)
        # Some processes may know already that the running upload has failed, and some not yet.
        if entry in ledger.history.uploading and not has_failed:
            return False
        self.finish()
        self.start()
        return entry in ledger.history.uploading

    def amend(self, entry: Entry, save: SaveInfo) -> None:
        """Gives an entry the particulars of `save`, in every tier that has it."""
        ledger, group = self._ledger, self._votes.saves
        if entry in ledger.history.uploading or ledger.history.is_persistent(entry):
            self.finish()
        tier, problem = self._tiers.persistent, f"Cannot add metrics to step {save.step}"
        if tier and ledger.history.is_persistent(entry):
            ledger.amend(save, group.lead("amend", problem, lambda: tier.amend(save), list[int]))
        entry.save = save  # An early upload that begins after this has the new particulars.
        self._tiers.local.mark(save, None)
        if tier and not ledger.history.is_persistent(entry):

            def amend_early_upload() -> None:
                if save.id in self.taken_early:
                    with tier.uploading:
                        tier.amend(save)

            group.lead("amend early", problem, amend_early_upload, None)
