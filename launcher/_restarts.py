"""Runs a job again after each failure, from a spare job if one is ready."""

import contextlib
import itertools
import signal
from collections.abc import Callable, Iterator

from muster.launcher._local_job import FailedProcess, LocalJob
from muster.runtime._internal import Point

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_Start = Callable[[int, Point | None], LocalJob]  # Takes the attempt, and where to hold it.
_Say = Callable[[str], None]


def supervise(
    start: _Start, restarts: int, furthest: Point | None, say: _Say
) -> FailedProcess | None:
    """Runs attempts until one succeeds. If none does, returns the first failure."""
    signals, failures = _Forwarder(), []
    with signals.installed(), contextlib.ExitStack() as jobs:
        job = jobs.enter_context(start(0, None))
        for following in itertools.count(1):
            signals.attach(job)
            spare = None
            # Start the spare only after the first save, so that it does not slow the recovery.
            safe = following <= restarts and job.wait_until_under_way()
            if furthest and safe and not signals.endings:
                try:
                    spare = jobs.enter_context(start(following, min(furthest, safe)))
                except OSError as error:
                    say(f"cannot start a spare job: {error}.")
            while spare and not job.loses_a_process(1):
                if spare.loses_a_process():
                    spare = _released(spare, say)
            if not (failure := job.wait()):
                return None
            job.close()
            failures.append(failure)
            again = following <= restarts and not signals.endings
            sequel = f" Restart {following} of {restarts}." if again else ""
            say(f"{failure}.{sequel}")
            if not again:
                break
            job = (spare and _released(spare, say)) or jobs.enter_context(start(following, None))
    return failures[0]


def _released(spare: LocalJob, say: _Say) -> LocalJob | None:
    """Lets a spare take over, or clears it away if it cannot."""
    if spare.release():
        return spare
    spare.close()
    say("the spare job has ended. A restart will start afresh.")
    return None


def forwarded_signals() -> list[signal.Signals]:
    """Under nohup, SIGHUP stays ignored."""
    return [n for n in _FORWARDED if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]


class _Forwarder:
    """Forwards signals to the job. A second Ctrl-C kills it."""

    def __init__(self) -> None:
        self.endings: list[int] = []
        self._job: LocalJob | None = None

    def attach(self, job: LocalJob) -> None:
        self._job = job
        if self.endings:  # It came while the job was starting.
            job.send_signal(self.endings[-1])

    def _forward(self, number: int, frame: object) -> None:
        insistent = number == signal.SIGINT and number in self.endings
        if number in ENDING:
            self.endings.append(number)
        if self._job:
            self._job.send_signal(signal.SIGKILL if insistent else number)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self._forward) for number in forwarded_signals()}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
