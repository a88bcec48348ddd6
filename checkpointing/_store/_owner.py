"""The right to change a persistent directory. See "One owner" in docs/architecture.md."""

import abc
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from muster.checkpointing import _history
from muster.checkpointing._base import ABSENT, Conflict, Permanent, Store, Unreachable
from muster.checkpointing._formats import UploadPlace
from muster.checkpointing._history import Timeline
from muster.checkpointing._store import _run_record
from muster.checkpointing._store._run_record import RunRecord
from muster.checkpointing._store._steps import Step

OWNERS = "muster-owner"
_ATTEMPTS = 4

T = TypeVar("T")


class Owner(abc.ABC):
    """Makes every change that publishes or deletes a step. One thread uses it at a time.

    The run record names the owner. Reading it before a change is not enough, since a job can be
    paused between the two. So each subclass makes the change itself fail after a takeover.
    """

    def __init__(self, store: Store) -> None:
        self.id, self._store = _history.new_id(), store
        self._seen: RunRecord | None = None
        self._saving = self._claimed = False

    def see(self, record: RunRecord) -> None:
        """Lets this job take over from `record`, unless it has begun to save before."""
        if not self._saving:
            self._seen = record

    def begin_saving(self) -> None:
        """From now on, a job that takes over replaces this one for good."""
        self._saving = True

    def check(self) -> RunRecord:
        """The run record, if this job is the owner or may become it."""
        record, seen = _run_record.read(self._store), self._seen
        if record is None or seen is None or record.run != seen.run:
            raise vanished(self._store)
        unchanged = record.timeline.id == seen.timeline.id
        if self._claimed:  # Only a claim that did not get written may be repeated.
            unchanged &= record.owner == seen.owner
        if record.owner != self.id and not unchanged:
            raise Permanent(
                f"Another job has started saving to {self._store.root}. "
                "Stop one of the two, or give each its own directories."
            )
        return record

    def create(self, run: str, timeline: Timeline, replaced: RunRecord | None) -> RunRecord:
        """Writes the record of a run. If another job has just written one, returns that."""
        wanted = RunRecord(run, timeline, self.id, replaced.version if replaced else ABSENT)

        def attempt() -> RunRecord:
            self._lock()
            if (found := _run_record.read(self._store)) and found != replaced:
                return found
            self._write(wanted)
            return wanted

        return _retrying(attempt)

    def hold(self, timeline: Timeline | None = None) -> RunRecord:
        """Makes or keeps this job the owner, and records `timeline`. Returns the run record."""

        def attempt() -> RunRecord:
            record = self.check()
            if self._lock():
                record = self.check()
            wanted = replace(record, owner=self.id, timeline=timeline or record.timeline)
            self._seen, self._saving, self._claimed = record, True, True
            if wanted != record:
                self._write(wanted)
            return wanted

        return _retrying(attempt)

    @abc.abstractmethod
    def _lock(self) -> bool:
        """Prepares `_write`, and returns whether the record must be read again afterwards."""

    @abc.abstractmethod
    def _write(self, record: RunRecord) -> None:
        """Raises `Conflict` if another job may have written the record since it was read."""

    @abc.abstractmethod
    def cancel_predecessors(self, steps: list[Step]) -> None:
        """After a takeover, makes the changes fail that earlier owners were about to make."""

    @abc.abstractmethod
    def clear_debris(self, steps: list[Step]) -> None:
        """Deletes what unfinished uploads and deletions have left."""

    @abc.abstractmethod
    def stage(self, name: str, old: Step | None, counts: bool) -> UploadPlace:
        """Says where to write the step `name`.

        `old` is what the last listing had of that name. If it `counts`, it must stay restorable.
        """

    @abc.abstractmethod
    def publish(self, place: UploadPlace, name: str) -> None: ...

    @abc.abstractmethod
    def set_aside(self, step: Step) -> None:
        """Moves a step that no longer counts to where no reader takes it for the latest."""

    @abc.abstractmethod
    def rewrite(self, step: Step, path: str, data: bytes) -> None:
        """Puts one small file into a finished step, atomically."""

    @abc.abstractmethod
    def delete(self, step: Step) -> None:
        """A kill at any instant leaves the whole step, or nothing that looks like one."""


def vanished(store: Store) -> Unreachable:
    return Unreachable(f"{store.url(_run_record.RUN_RECORD)} has vanished or been replaced")


def _retrying(attempt: Callable[[], T]) -> T:
    for _ in range(_ATTEMPTS - 1):
        try:
            return attempt()
        except Conflict:
            continue
    return attempt()
