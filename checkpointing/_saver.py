"""Takes saves from snapshot to commit to upload, and keeps track of what is held."""

import collections
import functools
import itertools
import threading
import time
from typing import Any

import jax
from absl import logging

from muster import barrier
from muster.barrier import _threads
from muster.checkpointing import _commit, _job, _leaves, _pacing, _plan, _restore, _stats
from muster.checkpointing._catalog import Catalog, Entry
from muster.checkpointing._commit import Draft
from muster.checkpointing._errors import CheckpointError
from muster.checkpointing._job import Job
from muster.checkpointing._ledger import Ledger
from muster.checkpointing._orbax_item import Storage
from muster.checkpointing._plan import Plan
from muster.checkpointing._snapshot import Snapshot
from muster.checkpointing._stats import SaveStats
from muster.checkpointing._timeline import Timeline
from muster.checkpointing._upload import Upload

_RECENT_SAVES = 100


class Saver:
    """One thread works here at a time: the caller's, or the background thread of one save.

    Whatever it decides rests on votes alone, so every process holds the same state.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self.ledger = Ledger(job.options, job.store is not None)
        self.storage = Storage()
        self.stats: collections.deque[SaveStats] = collections.deque(maxlen=_RECENT_SAVES)
        self.error: CheckpointError | None = None  # Of the last local save.
        self._upload_error: CheckpointError | None = None
        self._numbers = itertools.count()
        self._idle = threading.Event()
        self._idle.set()
        self._plan: Plan | None = None
        budget = job.options.local.max_overhead
        self._pacer = _pacing.Pacer(budget) if budget else None
        self._interval = 1
        self._background_cpu = 0.0
        self._upload: Upload | None = None
        self._upload_owed = False

    def resume(self, catalog: Catalog, base: int | None, fresh: bool = False) -> None:
        """Goes on from step `base`. Nothing is abandoned until the next save."""
        keep = self._job.options.local.max_to_keep
        usable = [entry for entry in catalog.live if entry.recoverable]
        earlier = [entry for entry in usable if base is not None and entry.save.step <= base]
        self._kept = [entry for entry in earlier if entry.local][-keep:]
        self._persistent = sorted({entry.save.step for entry in earlier if entry.stored})
        self._newest = usable[-1] if usable else None
        self._stranded = base is None and catalog.has_traces
        self._timeline = catalog.timeline or Timeline.first()
        self._next_timeline: Timeline | None = None
        if not (fresh and catalog.timeline):
            known = [entry.save for entry in catalog.known]
            self._next_timeline = self._timeline.branch(self._new_id(), base, known)
        later = [entry for entry in catalog.live if base is None or entry.save.step > base]
        self._inherited: set[str] | None = {entry.save.id for entry in self._kept + later}
        self._upload_owed, self.ledger.last_due = False, None
        self._publish()

    def _new_id(self) -> str:
        """The same on every process, and never seen before."""
        return f"{self._job.id}-{next(self._numbers)}"

    def _publish(self) -> None:
        ledger = self.ledger
        uploading = [self._upload.entry.save.step] if self._upload else []
        ledger.local = [entry.save.step for entry in self._kept]
        ledger.persistent = sorted({*self._persistent, *uploading})
        ledger.accepted, ledger.interval = None, self._interval

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the local save in flight. It changes nothing, so it is not collective."""
        self._idle.wait(timeout)

    def wait_for_upload(self, timeout: float | None = None) -> None:
        if upload := self._upload:
            upload.done.wait(timeout)

    @property
    def upload_error(self) -> CheckpointError | None:
        upload = self._upload
        return upload.error if upload and upload.done.is_set() else self._upload_error

    def settle(self, uploads: bool = False) -> None:
        """Waits for the save in flight, and enters its outcome in the ledger."""
        self.wait()
        if uploads:
            self._end_upload()
        self._publish()

    @property
    def lost_peers(self) -> bool:
        """Whether the last save failed because a process did not come."""
        return bool(self.error and isinstance(self.error.__cause__, barrier.BarrierError))

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error:
            raise error

    def save(
        self, step: int, state: Any, process_state: Any, metadata: Any, force: bool, upload: bool
    ) -> None:
        if self._stranded:  # The caller may have taken a `latest_step()` of None for a new run.
            raise CheckpointError(f"{_restore.NOTHING_LEFT} `restore` says what is missing.")
        stats = SaveStats(step)
        with _stats.phase(stats, "wait"):
            self.settle()
        self.raise_error()
        draft = Draft(self._new_id(), stats, force)
        try:
            self._snapshot(draft, state, process_state, metadata)
        except BaseException as error:
            # The other processes may have had better luck, so this one must still vote.
            draft.error, draft.refused = error, not isinstance(error, OSError | MemoryError)
        self._idle.clear()
        _threads.start(functools.partial(self._finish, draft, upload), "save")
        # Not after a failed computation: the others may be stuck in it, and would never vote.
        if isinstance(draft.error, TypeError | ValueError):
            self.wait()  # If any other process has accepted the step, this one must count it too.
        if not draft.refused or (self._idle.is_set() and self.error):
            self.stats.append(stats)
            self.ledger.accepted = step
            self.ledger.last_due = step if upload else self.ledger.last_due
        if draft.error and draft.refused:
            if not self._job.options.enable_async_checkpointing:
                self.settle()
                self.error = None  # The others raise it from this same call.
            raise draft.error

    def _snapshot(self, draft: Draft, state: Any, process_state: Any, metadata: Any) -> None:
        job, stats = self._job, draft.stats
        draft.metadata = _leaves.encode_extra("custom_metadata", metadata, _leaves.LARGEST_METADATA)
        own = _leaves.encode_extra("process_state", process_state, _leaves.LARGEST_PROCESS_STATE)
        with _stats.phase(stats, "snapshot"):
            leaves, treedef = jax.tree.flatten(state)
            plan = self._plan
            warm = plan and plan.treedef == treedef and plan.signature == _plan.signature(leaves)
            if not plan or not warm:
                plan = self._plan = Plan(state, job.index, job.sites, job.options.local.copies)
            draft.plan, stats.bytes["snapshot"] = plan, plan.size
            try:
                draft.snapshot = Snapshot(plan, leaves.copy(), own)
                computing = draft.snapshot.await_step() if self._pacer else 0.0
                if self._inherited is not None:
                    # A damaged manifest may be all that shows there was a commit.
                    job.local.prune(self._inherited, 1, damaged=bool(self._newest))
                draft.slot = job.local.acquire()
                warm = warm and draft.slot.files["own"].is_ready(plan.size)
                draft.snapshot.copy(draft.slot.files["own"])
            except (RuntimeError, ValueError, TypeError):
                for leaf, value in zip(plan.layout.leaves, leaves, strict=True):
                    _leaves.check_alive(leaf.path, value)
                raise
        if self._pacer:
            blocked = stats.seconds["wait"] + stats.seconds["snapshot"] - computing
            self._pacer.observe(
                stats.step, blocked, blocked + self._background_cpu if warm else None
            )

    def _finish(self, draft: Draft, upload: bool) -> None:
        try:
            started = time.thread_time()
            self._commit(draft, upload)
            self._background_cpu = time.thread_time() - started
        except Exception as error:
            if not isinstance(error, _commit.Refused):
                self.error = _job.failure(_commit.failure(draft.stats.step), error)
                if not self._job.abandoned:
                    logging.error("%s", self.error)
            self._upload_owed |= upload and not draft.refused
            if (
                draft.slot
                and draft.slot.state == "json"
                and isinstance(error, barrier.BarrierError)
            ):
                # All had voted for it before one went missing, so a restart may have it. If this
                # job goes on instead, its next save takes the slot back.
                self._inherited = self._held()
            elif draft.slot:
                self._job.local.discard(draft.slot)
        finally:
            self._idle.set()

    def _commit(self, draft: Draft, upload: bool) -> None:
        job = self._job
        timeline = self._next_timeline or self._timeline
        news = {
            "uploading": bool(self._upload and not self._upload.done.is_set()),
            "upload": upload or self._upload_owed,
            "interval": self._pacer and self._pacer.proposal(),
        }
        everyone = _commit.agree(job, draft, timeline, news)
        self._interval = max(
            (n["interval"] for n in everyone if n["interval"]), default=self._interval
        )
        if self._next_timeline:  # It may get recorded even if this save fails.
            self._timeline, self._newest = timeline, self._kept[-1] if self._kept else None
        entry = _commit.commit(job, draft, self._next_timeline)
        self._next_timeline = None
        self._kept = [*self._kept, entry][-job.options.local.max_to_keep :]
        self._newest, self._inherited = entry, None

        self._upload_owed = any(n["upload"] for n in everyone)
        if draft.force or not any(n["uploading"] for n in everyone):
            self._end_upload()
        self._upload_owed &= entry.save.step not in self._persistent
        with _stats.phase(draft.stats, "prune"):
            held = self._held()
            # A slot that an upload has let go is kept for the next one.
            most = job.options.local.max_to_keep + 1 + bool(job.store)
            job.local.prune(held, most - len(held))
        if self._upload_owed and not self._upload:
            self._start_upload(entry, draft.stats)

    def _held(self) -> set[str]:
        pinned = [self._upload.entry] if self._upload else []
        return {entry.save.id for entry in self._kept + pinned}

    def _start_upload(self, entry: Entry, stats: SaveStats) -> None:
        assert self._job.store
        self._upload_owed = False
        self._upload = Upload(
            self._job, self._job.store, entry, self._timeline, self.storage, stats
        )

    def _end_upload(self) -> None:
        if upload := self._upload:
            upload.done.wait()
            self._upload_error, self._upload = upload.error, None
            if upload.error:
                self._upload_owed = True
            else:
                self._persistent = upload.steps

    def needs_timeline_for(self, step: int) -> bool:
        """Whether uploading a restored step must be a save of its own, to abandon later ones."""
        return bool(self._job.store and self._next_timeline and step not in self._persistent)

    def persist(self, step: int | None = None) -> bool:
        """Starts to upload a kept step, by default the newest, unless the tier has it."""
        self.settle()
        matches = [entry for entry in self._kept if entry.save.step == step]
        entry = self._newest if step is None else matches[-1]
        uploading = self._upload and self._upload.entry is entry
        if not self._job.store or not entry or entry.stored:
            return False
        if uploading and step is not None and not self._upload_failed():
            return False
        self._end_upload()
        if entry.stored or entry.save.step in self._persistent:
            return False
        stats = next(
            (s for s in self.stats if s.step == entry.save.step), SaveStats(entry.save.step)
        )
        self._start_upload(entry, stats)
        self._publish()
        return True

    def _upload_failed(self) -> bool:
        """Collective. The upload ends everywhere alike, but not at the same instant."""
        assert self._upload
        return bool(self._job.vote("upload failed", self._upload.error and True))
