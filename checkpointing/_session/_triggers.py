"""The thread that finds reasons to upload: a SIGTERM, and on process 0 the clock or a request."""

import contextlib
import dataclasses
import math
import queue
import time

from absl import logging

from muster.barrier import _internal as _barrier
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._peers import ScheduledSave, StepSchedule
from muster.checkpointing._save import Saver
from muster.checkpointing._session._early_upload import EarlyUpload
from muster.checkpointing._store import Answer, PersistentTier, Request
from muster.runtime._internal import describe_error

# All in seconds.
_PERIOD = 2.0  # Between looks at the store.
_STALE = 60.0  # A request that stays unchanged for this long has lost its sender.


@dataclasses.dataclass
class _PendingRequest:
    save: ScheduledSave
    earlier: tuple[CheckpointError | None, ...]  # The errors from before the request.
    beat: int = 0


class SaveTriggers:
    def __init__(
        self,
        tier: PersistentTier,
        saver: Saver,
        schedule: StepSchedule,
        early: EarlyUpload,
        is_first: bool,
    ) -> None:
        self._tier, self._saver, self._schedule = tier, saver, schedule
        self._early, self._is_first = early, is_first
        self._interval = (is_first and tier.options.save_interval_seconds) or math.inf
        self._booked_after = math.nan  # The time of the upload before the clock last asked.
        self._looked = -math.inf
        # The requests that were there when the job began to listen, and since when. Their senders
        # may be gone, so they count only once they change.
        self._old: dict[str, Request] | None = None
        self._began = math.inf
        self._pending: dict[str, _PendingRequest] = {}
        self._answered: set[str] = set()
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = _barrier.start_thread(self._run, "triggers")

    def _run(self) -> None:
        while True:
            due = self._saver.last_upload + self._interval - time.monotonic()
            with contextlib.suppress(queue.Empty):
                return self._stop.get(timeout=min(max(due, 0.05), _PERIOD / 4))
            try:
                self._early.poll()
                # A manager that only restores must not answer.
                if not (self._is_first and self._schedule.count):
                    continue
                self._watch_clock()
                if time.monotonic() - self._looked >= _PERIOD:
                    self._looked = time.monotonic()
                    self._hear()
                    self._answer()
            except BaseException as error:
                message = "Cannot save by the clock or on request, for now: %s"
                logging.log_every_n_seconds(logging.WARNING, message, 600, describe_error(error))

    def _watch_clock(self) -> None:
        last = self._saver.last_upload
        if time.monotonic() >= last + self._interval and last != self._booked_after:
            self._schedule.book(ScheduledSave("due"))
            self._booked_after = last

    def _hear(self) -> None:
        requests = self._tier.notes.all(Request)
        if self._old is None:
            self._old, self._began = requests, time.monotonic()
        self._answered &= requests.keys()
        for name, request in requests.items():
            if request == self._old.get(name):
                if time.monotonic() - self._began > _STALE:
                    self._tier.notes.remove(Request, name)
            elif name not in {*self._pending, *self._answered} and self._tier.may_own():
                pending = _PendingRequest(ScheduledSave("keep", request.stop), self._errors())
                self._schedule.book(pending.save)
                self._pending[name] = pending

    def _errors(self) -> tuple[CheckpointError | None, ...]:
        return self._saver.last_error, self._saver.uploads.error

    def _answer(self, last: int | None = None) -> None:
        """`last` is the final step of a job that has ended, which serves for every request."""
        for name, pending in list(self._pending.items()):
            wanted, published = pending.save.step, self._tier.published
            is_done = wanted is not None and published is not None and published >= wanted
            error = next((str(e) for e in self._errors() if e and e not in pending.earlier), None)
            step = published if is_done else None if error else last
            pending.beat += 1
            self._tier.notes.write(name, Answer(pending.beat, step, error))
            if step is not None or error:
                self._answered.add(name)
                del self._pending[name]

    def close(self, last: int | None = None) -> None:
        """Safe to repeat."""
        self._stop.put(None)
        self._thread.join(_PERIOD)
        with contextlib.suppress(CheckpointError):
            self._answer(last)
