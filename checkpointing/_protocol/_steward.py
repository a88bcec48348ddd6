"""The thread that finds reasons to upload: a SIGTERM, and on process 0 the clock or a request."""

import contextlib
import dataclasses
import math
import queue
import time

from absl import logging

from muster.barrier import _internal as _barrier
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._persistent import Answer, Request
from muster.checkpointing._protocol._calendar import Appointment, Calendar
from muster.checkpointing._protocol._early_upload import EarlyUpload
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._saver import Saver
from muster.runtime._internal import describe_error

# All in seconds.
_PERIOD = 2.0  # Between looks at the store.
_STALE = 60.0  # A request that stays unchanged for this long has lost its sender.


@dataclasses.dataclass
class _Errand:
    appointment: Appointment
    earlier: tuple[CheckpointError | None, ...]  # The errors from before the request.
    beat: int = 0


class Steward:
    def __init__(self, job: Job, saver: Saver, calendar: Calendar, early: EarlyUpload) -> None:
        assert job.persistent
        self._tier, self._saver, self._calendar = job.persistent, saver, calendar
        self._early, self._is_first = early, job.index == 0
        interval = job.options.persistent.save_interval_seconds
        self._interval = interval if interval and self._is_first else math.inf
        self._booked_after = math.nan  # The time of the upload before the clock's last appointment.
        self._looked = -math.inf
        # The requests that were there when the job began to listen, and since when. Their senders
        # may be gone, so they count only once they change.
        self._old: dict[str, Request] | None = None
        self._began = math.inf
        self._errands: dict[str, _Errand] = {}
        self._answered: set[str] = set()
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = _barrier.start_thread(self._run, "steward")

    def _run(self) -> None:
        while True:
            due = self._saver.last_upload + self._interval - time.monotonic()
            with contextlib.suppress(queue.Empty):
                return self._stop.get(timeout=min(max(due, 0.05), _PERIOD / 4))
            try:
                self._early.poll()
                # A manager that only restores must not answer.
                if not (self._is_first and self._calendar.count):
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
            self._calendar.book(Appointment("due"))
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
            elif name not in {*self._errands, *self._answered} and self._tier.may_own():
                errand = _Errand(Appointment("keep", request.stop), self._errors())
                self._calendar.book(errand.appointment)
                self._errands[name] = errand

    def _errors(self) -> tuple[CheckpointError | None, ...]:
        return self._saver.last_error, self._saver.uploads.error

    def _answer(self, last: int | None = None) -> None:
        """`last` is the final step of a job that has ended, which serves for every request."""
        for name, errand in list(self._errands.items()):
            wanted, published = errand.appointment.step, self._tier.published
            is_done = wanted is not None and published is not None and published >= wanted
            error = next((str(e) for e in self._errors() if e and e not in errand.earlier), None)
            step = published if is_done else None if error else last
            errand.beat += 1
            self._tier.notes.write(name, Answer(errand.beat, step, error))
            if step is not None or error:
                self._answered.add(name)
                del self._errands[name]

    def close(self, last: int | None = None) -> None:
        """Safe to repeat."""
        self._stop.put(None)
        self._thread.join(_PERIOD)
        with contextlib.suppress(CheckpointError):
            self._answer(last)
