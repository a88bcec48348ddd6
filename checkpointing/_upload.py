"""Copies a committed save from the slots to the persistent tier, in the background."""

import collections
import itertools
import threading
import time

import jax
from absl import logging

from muster import barrier
from muster.barrier import _threads
from muster.checkpointing import _job, _stats
from muster.checkpointing._catalog import Entry
from muster.checkpointing._errors import CheckpointError
from muster.checkpointing._job import Job
from muster.checkpointing._orbax_item import Storage
from muster.checkpointing._persistent import PersistentTier
from muster.checkpointing._stats import SaveStats
from muster.checkpointing._stored_step import StepWriter
from muster.checkpointing._timeline import Timeline

_PAUSES = (0.25, 1.0)  # Seconds before each further try. After those, a later save takes over.


class Upload:
    """Every process runs one for the same save, and all end with the same outcome."""

    def __init__(
        self,
        job: Job,
        store: PersistentTier,
        entry: Entry,
        timeline: Timeline,
        storage: Storage,
        stats: SaveStats,
    ) -> None:
        self._job, self._store, self.entry = job, store, entry
        self._timeline, self._storage, self._stats = timeline, storage, stats
        self.done = threading.Event()
        self.error: CheckpointError | None = None
        self.steps: list[int] = []  # What the tier holds afterwards.
        self.thread = _threads.start(self._run, "upload")

    def _run(self) -> None:
        try:
            for attempt in itertools.count():
                try:
                    return self._attempt(attempt)
                except CheckpointError as error:
                    if attempt == len(_PAUSES) or self._job.abandoned:
                        raise
                    if self._job.index == 0:
                        logging.warning("%s. Trying again.", error)
                    time.sleep(_PAUSES[attempt])
        except Exception as error:
            self.error = _job.failure(self._failure, error)
            if not isinstance(error, CheckpointError | barrier.BarrierError):
                self._job.abandon(error)
            if self._job.index == 0 and not self._job.abandoned:
                logging.error(
                    "%s. Local saves go on, and a later one will be uploaded.", self.error
                )
        finally:
            self.done.set()

    @property
    def _failure(self) -> str:
        return f"Cannot upload step {self.entry.save.step}"

    def _attempt(self, attempt: int) -> None:
        job, store, stats, save = self._job, self._store, self._stats, self.entry.save
        with _stats.phase(stats, "upload_start"):
            staged = job.lead(
                "upload start",
                self._failure,
                lambda: store.stage(save.step, f"{save.id}-{attempt}", self._timeline),
            )
        item = job.options.persistent.item_name
        writer = StepWriter(store.files, staged, item, job.reader(self.entry), self._storage)
        stats.bytes["upload"] = 0
        deadline = time.monotonic() + job.options.persistent.timeout

        def progress(count: int) -> None:
            stats.bytes["upload"] += count
            if job.abandoned or time.monotonic() > deadline:
                raise TimeoutError("the upload ran out of time")

        with (
            job.together("upload", self._failure, job.store_timeout),
            _stats.phase(stats, "upload"),
        ):
            for bundle in self._share():
                writer.write(job.index, bundle, progress)

        def publish() -> list[int]:
            writer.finish(store.summary(save, self._timeline), str(jax.local_devices()[0]))
            return store.publish(staged, save.step, self._timeline)

        with _stats.phase(stats, "upload_commit"):
            self.steps = job.lead("upload commit", self._failure, publish)

    def _share(self) -> list[int]:
        """The bundles that this process uploads: each goes to its least busy holder."""
        shares: dict[int, list[int]] = collections.defaultdict(list)
        for bundle in self.entry.save.bundles:
            shares[min(self.entry.holders[bundle], key=lambda p: len(shares[p]))].append(bundle)
        return shares[self._job.index]
