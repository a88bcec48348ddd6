"""An open manager, and how it ends: by `close`, an exception, being dropped, or Python's exit."""

import contextlib
import functools
import os
import pathlib
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from absl import logging

from muster import barrier
from muster.checkpointing import _local
from muster.checkpointing._base import BadNumbers, CheckpointError, Drift, Task
from muster.checkpointing._peers import StepSchedule, Votes, cause, failure
from muster.checkpointing._save import LastStep, Saver, Tiers
from muster.checkpointing._session._early_upload import EarlyUpload
from muster.checkpointing._session._ending import GRACE, Cause, Ending, Situation, decide_ending
from muster.checkpointing._session._hand_over import hand_over
from muster.checkpointing._session._last_upload import LastUpload
from muster.checkpointing._session._preemption import PreemptionWatch
from muster.checkpointing._session._ram_run import RamRun
from muster.checkpointing._session._triggers import SaveTriggers
from muster.runtime import _internal as _runtime

_LAST_UPLOAD = "Cannot make the newest step persistent"

sessions: dict["Session", None] = {}  # Those that have not been released, oldest first.


class Session:
    """What outlives a manager until its last upload is over.

    It ends once, in one task of the `saving` thread, so a caller may be interrupted at any time.
    """

    def __init__(
        self,
        tiers: Tiers,
        votes: Votes,
        saver: Saver,
        directory: pathlib.Path,
        cleanups: list[Callable[[], None]],
    ) -> None:
        self.tiers, self.votes, self.saver, self._pid = tiers, votes, saver, os.getpid()
        self._directory, self._cleanups = directory.resolve(), cleanups
        self._last_upload = LastUpload(tiers, votes, saver)
        self._ending: Task | None = None
        self._reported = False  # Whether the caller has been told how it ended.
        self._deadline = GRACE  # Seconds that an exception waits for the ending.
        self._schedule, self._triggers = StepSchedule(tiers.peers, votes.saves.timeout), None
        self.watch = PreemptionWatch()
        self._run: RamRun | None = None
        self.on_clean_end: Callable[[], None] = lambda: None
        if tiers.persistent:
            self._run = RamRun.of(tiers.local.path, tiers.persistent.store.root, saver.view.options)
            self._run.report()
            early = EarlyUpload(tiers.local, votes.early_upload, saver.uploads, self.watch)
            self._triggers = SaveTriggers(
                tiers.persistent, saver, self._schedule, early, votes.saves.leads
            )
            cleanups.append(self._triggers.close)
        sessions[self] = None

    def arrive(self, step: int) -> bool:
        """Collective. Notes the trainer's step, and returns whether the job is to stop."""
        self.watch.reached(step)
        self.saver.pause_for_upload(step)
        if scheduled := self._schedule.arrive(step):
            self.saver.view = self.saver.view.wanting(scheduled.upload)
            if scheduled.stop and self.watch.step is None:
                self.watch.step = step
        if reached := self.watch.reached(step):
            _runtime.progress_page.stopped = True
            hand_over.vote(self.saver, self.votes.saves, bool(scheduled and scheduled.stop))
        return reached

    @property
    def hands_over(self) -> bool:
        return hand_over.leavers is not None

    def last_step(self, step: int) -> LastStep:
        return "locally" if self.hands_over else "everywhere" if step == self.watch.step else None

    @property
    def _forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def _unraised(self) -> CheckpointError | None:
        """A failed save or a lost milestone, which no call has raised yet."""
        return self.saver.error or self.saver.uploads.loss_so_far()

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

    def close(self) -> None:
        try:
            if self._forked or self._reported:
                return
            self.saver.wait(0)  # Starts a save whose caller was interrupted.
            unwinding = sys.exception()
            task = self._end("close in error" if unwinding else "close", unwinding)
            task.wait()
            self._release()
            self.saver.settle()
            self.watch.close()
            _runtime.fail_at_exit(self._directory, False)
            self._reported = True
        except BaseException:
            self.watch.close()
            raise
        if error := self._unraised or task.result or task.error:
            raise error if isinstance(error, barrier.BarrierError) else failure(_LAST_UPLOAD, error)

    def leave(self) -> None:
        """Ends as after a clean exit, in the background. Safe in any thread."""
        if not self._forked:
            self.saver.wait(0)  # Starts a save whose caller was interrupted.
            self._end("exit", None)
            self.watch.close()

    def abandon(self, error: BaseException) -> None:
        """Ends after an exception."""
        self.start_abandoning(error)
        self.finish_abandoning(error)

    def start_abandoning(self, error: BaseException) -> None:
        """The half that must come before an uncaught error's traceback is printed."""
        if self._forked or self not in sessions:
            return
        _runtime.note_error(error)
        if not self._ending:
            self._reported = True  # A later `close` must not hide the error.
        elif (ending := self._decide("error")).stays_alive:
            self._deadline = ending.deadline
        self._end("error", error)

    def finish_abandoning(self, error: BaseException, exiting: bool = False) -> None:
        if self._forked:
            return
        # If the exception has only interrupted `close`, the upload goes on in the background, and
        # only the interpreter's exit waits for it.
        if self._ending and (self._reported or exiting):
            if not self._ending.wait(self._deadline):
                self.votes.abandon(error)
                self._ending.wait(GRACE)
            self._release()
        self.watch.close()

    def wait_if_ending_in(self, directory: pathlib.Path | None) -> None:
        here = directory is None or self._directory == directory.resolve()
        if self._ending and here and not self._forked:
            self._ending.wait()
            self._release()
            self.watch.close()

    def _decide(self, why: Cause) -> Ending:
        """It also keeps the monitor and `muster run` from ending this process, if it must stay."""
        now = Situation(why, bool(self.tiers.persistent), hands_over=self.hands_over)
        group = self.votes.saves
        if why != "exit":  # A finaliser may be calling, and some of these take a request.
            now = now._replace(
                has_peers=group.size > 1,
                is_signalled=self.watch.signalled,
                has_stop_step=self.watch.step is not None,
                has_gone_bad=isinstance(self.saver.standing_error, BadNumbers | Drift),
                is_needed=why == "error" and self._last_upload.announced,
            )
        ending = decide_ending(now, group.timeout, group.store_timeout, self.tiers.peers.stall)
        if ending.stays_alive:
            _runtime.keep_alive(self, True)
            if self not in sessions:
                _runtime.keep_alive(self, False)
        return ending

    def _end(self, why: Cause, error: BaseException | None) -> Task:
        """Starts the ending, unless one has begun. Its result is the error to report."""
        if not self._ending:
            work = self._prepare_ending(why, error)

            def end() -> BaseException | None:
                try:
                    failed = work()
                    # Until `close` raises it. After Ctrl-C, nobody may be waiting any more.
                    if why.startswith("close") and (failed or self._unraised):
                        _runtime.fail_at_exit(self._directory, True)
                    return failed
                except BaseException as error:
                    self.votes.abandon(error)  # The others would wait until their timeout.
                    raise
                finally:
                    self._release()

            self._ending = self._ending or Task(self.saver.thread, end)
        self._ending.start()  # An interrupt may have come between its making and its start.
        return self._ending

    def _prepare_ending(
        self, why: Cause, error: BaseException | None
    ) -> Callable[[], BaseException | None]:
        """Does the caller's part, and returns that of the `saving` thread."""
        began, ending = time.monotonic(), self._decide(why)
        if not error:
            self.on_clean_end()
        if ending.save_wait:
            self.saver.wait(ending.save_wait)
            ending = self._decide(why)  # That save may have failed, or a peer may have left.
        if why == "error":
            self._deadline = ending.deadline
        if ending.action == "hand over":
            if error and not _runtime.is_clean_exit(error):
                logging.warning("Handing over, after this error: %s", cause(error))
            return self._hand_over
        if ending.action == "flush":
            return functools.partial(self._flush, error)
        if ending.action == "abandon":
            self.votes.abandon(error)
            return functools.partial(self._wait_for_upload, began + 2 * GRACE)
        if error:
            if why == "error" and self.watch.signalled:
                message = "Uploading the newest step, as a SIGTERM came before this error: %s"
                logging.warning(message, cause(error))
            self._last_upload.announce(error)  # The others may never join the save in flight.
        return functools.partial(self._upload_last, error, can_raise=why.startswith("close"))

    def _hand_over(self) -> NoReturn:
        for session in list(sessions):  # The process is about to be killed.
            session.leave()
        while self.saver.meet("close") is None:
            pass
        hand_over.evacuate(self.tiers, self.saver, self.votes.saves)
        sessions.pop(self, None)
        while sessions:
            time.sleep(0.01)
        hand_over.park()

    def _flush(self, unwinding: BaseException | None) -> BaseException | None:
        """Uploads with all the processes, or falls back on a last upload if one does not come."""
        saver, last = self.saver, self._last_upload
        try:
            if saver.error and isinstance(saver.error.__cause__, barrier.BarrierError):
                raise saver.error.__cause__  # Do not wait for a missing process a second time.
            while saver.meet("close") is None:
                pass  # Another process was a save ahead, and that save has now failed.
            with _runtime.watchdog_paused():
                saver.uploads.flush()
            if not saver.uploads.error:
                self._sign_off(not unwinding or _runtime.is_clean_exit(unwinding))
            elif last.announced:  # A process has missed the vote, and so the upload.
                return last.run()
            elif isinstance(saver.uploads.error, Drift):  # That one falls back on the step before.
                last.run()
            return saver.uploads.error
        except BaseException as error:
            last.announce(error)
            self.votes.stop_unless_shared(error)
            failed = last.run()
            # Report the barrier's error, which names the missing process.
            if isinstance(error, barrier.BarrierError):
                return error if failed or isinstance(error, barrier.BarrierTimeout) else None
            return failed

    def _upload_last(self, error: BaseException | None, can_raise: bool) -> BaseException | None:
        is_clean = not (error or self.votes.uploads.abandoned)
        self._last_upload.announce(error)
        if not (failed := self._last_upload.run()):
            # The script may have caught an error, and be about to say so with its exit status.
            self._sign_off(is_clean, if_successful=True)
        unraised = None if error else self._unraised
        problems = () if can_raise else (unraised, failed and failure(_LAST_UPLOAD, failed))
        for problem in filter(None, problems):
            logging.error("The manager was not closed, and cannot raise this: %s", problem)
            _runtime.fail_at_exit(self._directory, True)
        return failed

    def _wait_for_upload(self, deadline: float) -> None:
        self.saver.uploads.wait(max(0, deadline - time.monotonic()))

    def _sign_off(self, is_clean: bool, if_successful: bool = False) -> None:
        """Tells outsiders that the newest step is persistent."""
        history, tier = self.saver.uploads.outcome(0)[0], self.tiers.persistent
        if not (self._triggers and self._run and tier):
            return
        self._run.report(is_stored=True)
        is_over = is_clean and not (self.watch.step is not None or self.saver.error)
        is_over = is_over and not self.watch.signalled
        _local.mark_finished(self.tiers.local.path, is_over)
        if self.votes.saves.leads and self.saver.is_trainer:
            self._triggers.close(history.newest.save.step if history.newest else None)
            tier.sign_off(is_over, if_successful)

    def _release(self) -> None:
        """Safe to repeat, from any thread."""
        clean_up(self._cleanups)
        sessions.pop(self, None)
        _runtime.keep_alive(self, False)


def clean_up(cleanups: list[Callable[[], None]]) -> None:
    """Calls them all, last first, even if one raises."""
    with contextlib.ExitStack() as stack:
        for cleanup in cleanups:
            stack.callback(cleanup)


def wait_for_ending(directory: pathlib.Path) -> None:
    """Lets this process's earlier manager of a local directory finish its last upload."""
    for session in list(sessions):
        session.wait_if_ending_in(directory)


@_runtime.on("crash", "managers")
def _start_abandoning(error: BaseException) -> None:
    for session in list(sessions):
        session.start_abandoning(error)


@_runtime.on("crash printed", "managers")
def _finish_abandoning(error: BaseException) -> None:
    for session in list(sessions):
        session.finish_abandoning(error, exiting=True)


@_runtime.on("exit", "managers")
def _on_exit() -> None:
    if crash := _runtime.uncaught_error():
        _start_abandoning(crash)
        return _finish_abandoning(crash)
    ending = list(sessions)
    for session in ending:
        session.leave()
    if ending:
        catcher = _runtime.SigtermCatcher()  # A preemption must not cut the last upload short.
        for session in ending:
            session.wait_if_ending_in(None)
        catcher.close()


@_runtime.on("forked", "managers")
def _in_child() -> None:
    if sessions:
        _runtime.skip_teardown()
