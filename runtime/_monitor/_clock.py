"""Keeps the time for which others have been silent, or a process has made no progress."""

import math
import time
from collections.abc import Callable

from muster.runtime._monitor._progress import ProgressPage
from muster.runtime._monitor._verdict import Timer

_LONGEST_GAP = 0.5  # Seconds. Its owner reads the clock more often than this.
_ASLEEP = 10.0  # Seconds.


class Clock:
    """Counts only the time in which its owner was running.

    So a process that was suspended or starved does not wake to find all others overdue.
    """

    def __init__(self, source: Callable[[], float] = time.monotonic) -> None:
        self._source, self._read, self._counted = source, source(), 0.0

    def __call__(self) -> float:
        before, self._read = self._read, self._source()
        self._counted += min(self._read - before, _LONGEST_GAP)
        return self._counted


class Stopwatch:
    def __init__(self, progress_page: ProgressPage) -> None:
        self._progress = progress_page
        self._seen = (0.0, 0.0)
        self._read = self._idle = self._starting = 0.0
        self._unchanged = math.inf
        self.reported = False  # Whether the present stall has had its report.

    def read(self, now: float) -> Timer:
        progress_page, passed, self._read = self._progress, now - self._read, now
        before, self._seen = self._seen, (progress_page.progressed, progress_page.changed)
        # A pause excuses the other processes too, unless this one has been stopped in it.
        paused = (
            progress_page.pauses or progress_page.last_uploads
        ) and time.monotonic() - progress_page.awake < _ASLEEP
        steady = before[1] == self._seen[1] and not paused
        self._unchanged = self._unchanged + passed if steady else 0
        if before != self._seen:
            self._idle, self.reported = 0, False
        elif not paused:
            self._idle += passed
        if progress_page.start_timeout and not progress_page.progressed:
            self._starting += passed
            if self._starting >= progress_page.start_timeout:
                return Timer(
                    self._starting, 0, progress_page.start_timeout, math.inf, starting=True
                )
        if seconds := progress_page.stalled:
            return Timer(seconds, seconds, 0, math.inf, is_asked=True)
        # `--hang-timeout` is the outermost block. One that only reports can postpone its end.
        flag = progress_page.hang_timeout if progress_page.progressed else 0
        end_after = progress_page.end_after or (flag and max(flag, progress_page.report_after))
        return Timer(self._idle, progress_page.report_after or flag, end_after, self._unchanged)

    def has_run_out(self, now: float) -> bool:
        timer = self.read(now)
        limits = (
            timer.end_after,
            0 if self.reported and not timer.is_asked else timer.report_after,
        )
        return any(0 < limit <= timer.idle for limit in limits)
