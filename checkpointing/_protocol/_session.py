"""How a manager ends: by `close`, by an exception, by being dropped, or with the interpreter."""

import functools
import os
import pathlib
import sys
import time
from collections.abc import Callable

from absl import logging

from muster import barrier
from muster.checkpointing._base import BadNumbers, CheckpointError, Drift, Task
from muster.checkpointing._protocol import _commit, _group
from muster.checkpointing._protocol._calendar import Calendar
from muster.checkpointing._protocol._early_upload import EarlyUpload
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._preemption import Watch
from muster.checkpointing._protocol._rescue import Rescue
from muster.checkpointing._protocol._saver import Saver
from muster.checkpointing._protocol._steward import Steward
from muster.runtime import _internal as _runtime

_GRACE = 2.0  # Seconds that a save in flight gets after an exception.
_LAST_UPLOAD = "Cannot make the newest step persistent"

sessions: dict["Session", None] = {}  # Those that have not been released, oldest first.


class Session:
    """What outlives a manager until its last upload is over.

    It ends once, in one task of the `saving` thread, so a caller may be interrupted at any time.
    """

    def __init__(self, job: Job, saver: Saver) -> None:
        self.job, self.saver, self._pid = job, saver, os.getpid()
        self._rescue = Rescue(job, saver.uploads)
        self._ending: Task | None = None
        self._reported = False  # Whether the caller has been told how it ended.
        self._patience = _GRACE  # Seconds that an exception waits for the ending.
        self._calendar, self._steward = Calendar(job), None
        self.watch = Watch()
        if job.persistent:
            early = EarlyUpload(job, saver.uploads, self.watch)
            self._steward = Steward(job, saver, self._calendar, early)
            job.cleanups.append(self._steward.close)
        sessions[self] = None

    def arrive(self, step: int) -> bool:
        """Collective. Notes the trainer's step, and returns whether the job is to stop."""
        self.watch.reached(step)
        if appointment := self._calendar.arrive(step):
            self.saver.view = self.saver.view.wanting(appointment.upload)
            if appointment.stop and self.watch.step is None:
                self.watch.step = step
        return self.watch.reached(step)

    def _sign_off(self, is_clean: bool, if_successful: bool = False) -> None:
        """Tells outsiders that the newest step is persistent."""
        history = self.saver.uploads.outcome(0)[0]
        if self._steward and self.job.persistent and self.job.index == 0 and self.saver.is_trainer:
            self._steward.close(history.newest.save.step if history.newest else None)
            is_preempted = self.watch.step is not None or self.watch.signalled
            is_over = is_clean and not (is_preempted or self.saver.error)
            self.job.persistent.sign_off(is_over, if_successful)

    @property
    def _forked(self) -> bool:
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self._forked:
            raise CheckpointError(
                f"This CheckpointManager belongs to process id {self._pid}, and cannot be used in "
                "a forked child. Save from the parent."
            )

    def check_open(self) -> None:
        self.check_process()
        if self._ending:
            raise CheckpointError("This CheckpointManager is closed. Make a new one to go on.")

    def _end(self, work: Callable[[], BaseException | None]) -> Task:
        """Starts the ending, unless one has begun. Its result is the error to report."""

        def end() -> BaseException | None:
            try:
                return work()
            except BaseException as error:
                self.job.abandon(error)  # Tell the others, who would wait until their timeout.
                raise
            finally:
                self._release()

        self._ending = self._ending or Task(self.job.saving, end)
        self._ending.start()
        return self._ending

    def _release(self) -> None:
        self.job.close()
        sessions.pop(self, None)
        _runtime.hold("rescues", self, False)

    def _stay_alive(self) -> None:
        """Keeps the monitor and `muster run` from ending this process before the release."""
        _runtime.hold("rescues", self, True)
        if self not in sessions:
            _runtime.hold("rescues", self, False)

    def close(self) -> None:
        try:
            if self._forked or self._reported:
                return
            self.saver.wait(0)  # Starts a save whose caller was interrupted.
            ending = self._end(
                self._close_soon() or functools.partial(self._close, sys.exception())
            )
            ending.wait()
            self._release()
            self.saver.settle()
            self.watch.close()
            self._reported = True
        except BaseException:
            self.watch.close()
            raise
        if error := self.saver.error or ending.result or ending.error:
            raise error if isinstance(error, barrier.BarrierError) else _failure(error)

    def _close_soon(self) -> Callable[[], BaseException | None] | None:
        """After a SIGTERM and before the agreed step, the others may never come to `close`."""
        job, error = self.job, sys.exception()
        if job.size == 1 or not job.persistent or self.watch.step is not None or self._ending:
            return None
        if not self.watch.signalled:
            return None
        # `close` is running in a `finally`. The others may not even join the save in flight.
        if error:
            self.saver.wait(_GRACE)
            self._rescue.announce(error)

        def rescue() -> BaseException | None:
            self._rescue.announce(error)
            return self._rescue.run()

        return rescue

    def _close(self, unwinding: BaseException | None) -> BaseException | None:
        try:
            if self.saver.error and isinstance(self.saver.error.__cause__, barrier.BarrierError):
                raise self.saver.error.__cause__  # Do not wait for a missing process a second time.
            while _commit.meet(self.job, "close") is None:
                pass  # Another process was a save ahead, and that save has now failed.
            with _runtime.holding("pauses"):
                self.saver.uploads.flush()
            if not self.saver.uploads.error:
                self._sign_off(not unwinding or _runtime.is_clean_exit(unwinding))
            elif self._rescue.announced:  # A process has missed the vote, and so the upload.
                return self._rescue.run()
            return self.saver.uploads.error
        except BaseException as error:
            self._rescue.announce(error)
            self.job.votes.stop_unless_shared(error)
            failure = self._rescue.run()
            # Report the barrier's error, which names the missing process.
            if isinstance(error, barrier.BarrierError):
                return error if failure or isinstance(error, barrier.BarrierTimeout) else None
            return failure

    def leave(self) -> None:
        """Ends as after a clean exit, in the background. Safe in any thread."""
        if not self._forked:
            if self.job.persistent and not self._ending:
                self._stay_alive()
            self.saver.wait(0)
            self._end(functools.partial(self._leave, None))
            self.watch.close()

    def _leave(self, error: BaseException | None) -> BaseException | None:
        is_clean = not (error or self.job.votes.uploads.abandoned)
        self._rescue.announce(error)
        if not (failure := self._rescue.run()):
            # The script may have caught an error, and be about to say so with its exit status.
            self._sign_off(is_clean, if_successful=True)
        unraised = None if error else self.saver.error or self.saver.uploads.loss_so_far()
        for problem in filter(None, (unraised, failure and _failure(failure))):
            logging.error("The manager was not closed, and cannot raise this: %s", problem)
            _runtime.fail_at_exit(self.job.lease.directory.resolve(), True)
        return failure

    def abandon(self, error: BaseException) -> None:
        """Ends after an exception."""
        self.start_abandoning(error)
        self.finish_abandoning(error)

    def start_abandoning(self, error: BaseException) -> None:
        if self._forked or self not in sessions:
            return
        _runtime.note_error(error)
        job, preempted = self.job, self.watch.signalled
        if preempted or self._needs_rescue:
            self._stay_alive()
        if self._ending:
            self._ending.start()  # The error may have come between its making and its start.
            self._patience = job.options.timeout if preempted else self._patience
            return
        self._reported = True  # A later `close` must not hide the error.
        deadline = time.monotonic() + 2 * _GRACE  # For the save and the upload in flight together.
        # At the agreed step of a preemption every process saves, and that save is worth a wait.
        self.saver.wait(_GRACE if self.watch.step is None else max(_GRACE, job.peers.stall))
        if (job.persistent and preempted) or self._needs_rescue:
            self._stay_alive()
            if preempted:
                message = "Uploading the newest step, as a SIGTERM came before this error: %s"
                logging.warning(message, _group.cause(error))
            self._rescue.announce(error)
            self._patience = job.options.timeout if preempted else job.relay.store_timeout
            self._end(functools.partial(self._leave, error))
        else:
            job.abandon(error)
            self._patience = 4 * _GRACE
            self._end(functools.partial(self._wait_for_upload, deadline))

    @property
    def _needs_rescue(self) -> bool:
        """Whether an exception must wait for the newest step to be persistent, even unpreempted."""
        has_gone_bad = isinstance(self.saver.standing_error, BadNumbers | Drift)
        return bool(self.job.persistent) and (has_gone_bad or self._rescue.announced)

    def _wait_for_upload(self, deadline: float) -> None:
        self.saver.uploads.wait(max(0, deadline - time.monotonic()))

    def finish_abandoning(self, error: BaseException, exiting: bool = False) -> None:
        if self._forked:
            return
        # If the exception has only interrupted `close`, the upload goes on in the background, and
        # only the interpreter's exit waits for it.
        if self._ending and (self._reported or exiting):
            if not self._ending.wait(self._patience):
                self.job.abandon(error)
                self._ending.wait(_GRACE)
            self._release()
        self.watch.close()

    def wait_if_ending_in(self, directory: pathlib.Path | None) -> None:
        here = directory is None or self.job.lease.directory.resolve() == directory.resolve()
        if self._ending and here and not self._forked:
            self._ending.wait()
            self._release()
            self.watch.close()


def _failure(error: BaseException) -> CheckpointError:
    return _group.failure(_LAST_UPLOAD, error)


def wait_for_ending(directory: pathlib.Path) -> None:
    """Lets this process's earlier manager of a local directory finish its last upload."""
    for session in list(sessions):
        session.wait_if_ending_in(directory)
