"""The owner of a persistent directory in an object store, which cannot rename.

A step is written in place, and its commit file last. Three rules keep a replaced job harmless:

- It changes an object only on condition of a version that it saw *before* it last found itself the
  owner. So it never overwrites or deletes what a successor wrote.
- A commit file counts only while the step's `started` file names the same upload. A successor
  rewrites the `started` file of each unfinished step, and so cancels its upload.
- A deletion is announced in `muster-owner/`, and starts with the commit file. A successor rewrites
  the commit file of each announced step, and so cancels its deletion.
"""

import contextlib
import posixpath
from collections.abc import Callable
from typing import Any

from muster.checkpointing import _base, _formats, _history
from muster.checkpointing._base import ABSENT, Conflict, Damage, Store
from muster.checkpointing._formats import COMMIT, OWN_ITEM, UploadPlace
from muster.checkpointing._store import _run_record, _steps
from muster.checkpointing._store._owner import OWNERS, Owner
from muster.checkpointing._store._run_record import RunRecord
from muster.checkpointing._store._steps import STARTED, Step

Stamps = dict[str, Any]  # By path within a step, as `Store.files` lists them.


class BucketOwner(Owner):
    def __init__(self, store: Store, items: Callable[[], list[str]]) -> None:
        """`items` gives the names of the items that this job's uploads write."""
        super().__init__(store)
        self._items = items

    def _lock(self) -> bool:
        return False

    def _write(self, record: RunRecord) -> None:
        self._store.write(_run_record.RUN_RECORD, record.encode(), record.version)

    def cancel_predecessors(self, steps: list[Step]) -> None:
        for step in steps:
            if step.unfinished:
                self._cancel_upload(step)
        for announcement, stamp in self._store.files(OWNERS).items():
            name = announcement.partition("-")[2]
            self._rewrite(f"{name}/{COMMIT}", lambda old: old + f"Kept by {self.id}.\n".encode())
            self._store.delete_if(f"{OWNERS}/{announcement}", stamp)

    def _rewrite(self, path: str, change: Callable[[bytes], bytes]) -> None:
        old, version = self._store.read_with_version(path)
        self.hold()
        if old is not None:
            with contextlib.suppress(Conflict):  # The predecessor has just deleted it.
                self._store.write(path, change(old), version)

    def _cancel_upload(self, step: Step) -> None:
        cancelled = _steps.marker("Cancelled", _history.new_id())
        self._rewrite(f"{step.name}/{STARTED}", lambda _: cancelled)

    def clear_debris(self, steps: list[Step]) -> None:
        for step in steps:
            if step.unfinished and self._was_started_by_muster(step.name):
                stamps = self._own_files(step.name, self._store.files(step.name))
                self.hold()
                delete_listed(self._store, step.name, stamps)

    def _was_started_by_muster(self, name: str) -> bool:
        if OWN_ITEM in self._store.directories(name):
            return True
        return _steps.upload_in(self._store.read(f"{name}/{COMMIT}")) is not None

    def _own_files(self, name: str, stamps: Stamps) -> Stamps:
        try:
            items = _formats.own_items_of(self._store, name)
        except Damage:
            items = self._items()
        return {path: s for path, s in stamps.items() if _formats.is_own_file(path, items)}

    def stage(self, name: str, old: Step | None, counts: bool) -> UploadPlace:
        if old and self._own_files(name, self._store.files(name)):  # It needs those names.
            step = _steps.inspect_step(self._store, name, old.number)
            self._move(step, _steps.REPLACED if counts else _steps.ASIDE)
            self.hold()
        place = UploadPlace(name, _history.new_id())
        self._store.write(f"{name}/{STARTED}", _steps.marker("Started", place.upload), ABSENT)
        return place

    def publish(self, place: UploadPlace, name: str) -> None:
        store, commit = self._store, f"{name}/{COMMIT}"
        self.hold()
        store.write(commit, _steps.marker("Committed", place.upload), ABSENT)
        if _steps.upload_in(store.read(f"{name}/{STARTED}")) != place.upload:
            # Muster ignores this commit file, but Orbax would not.
            stamp = store.files(name).get(COMMIT)
            if stamp and _steps.upload_in(store.read(commit)) == place.upload:
                store.delete_if(commit, stamp)
            raise Conflict(f"another job has cancelled the upload to {store.url(name)}")

    def rewrite(self, step: Step, path: str, data: bytes) -> None:
        _, version = self._store.read_with_version(f"{step.name}/{path}")
        self.hold()
        self._store.write(f"{step.name}/{path}", data, version)

    def set_aside(self, step: Step) -> None:
        self._move(step, _steps.ASIDE)

    def _move(self, step: Step, place: str) -> None:
        store, stamps = self._store, self._store.files(step.name)
        # The folder's name repeats within a job, so a retry completes the same copy. It differs
        # between jobs, so a replaced job cannot write into it.
        folder = _base.checksum(f"{self.id} {step.save and step.save.id}".encode())
        target = f"{place}/{folder}/{posixpath.basename(step.name)}"

        def copy(path: str) -> None:
            store.copy(f"{step.name}/{path}", f"{target}/{path}")

        self.hold()
        _base.in_parallel(copy, [path for path in stamps if path != COMMIT])
        if COMMIT in stamps:
            self.hold()
            copy(COMMIT)
        self._delete(step.name, stamps)

    def delete(self, step: Step) -> None:
        stamps = self._store.files(step.name)
        self._delete(step.name, self._own_files(step.name, stamps) if step.timeline else stamps)

    def _delete(self, name: str, stamps: Stamps) -> None:
        announcement = f"{self.id}-{name}"
        self._store.write(f"{OWNERS}/{announcement}", b"Being deleted by Muster.\n")
        stamp = self._store.files(OWNERS).get(announcement)
        self.hold()
        delete_listed(self._store, name, stamps)
        if stamp:
            self._store.delete_if(f"{OWNERS}/{announcement}", stamp)


def delete_listed(store: Store, name: str, stamps: Stamps) -> None:
    """The commit file goes first. The `started` file, which marks debris as Muster's, goes last."""
    middle = [path for path in stamps if path not in (COMMIT, STARTED)]
    for paths in ([COMMIT], middle, [STARTED]):
        _base.in_parallel(
            lambda path: store.delete_if(f"{name}/{path}", stamps[path]),
            [path for path in paths if path in stamps],
            threads=32,
        )
    store.remove_empty_folders(name)
