"""The events that follow from the log and from the passing of time. Pure functions."""

import math

from muster.launcher._records import Details, Event, LogEntry, Marks

_GAPS = 10  # A stall is this many times the longest gap between two new steps.


def event_of(entry: LogEntry, details: Details) -> Event | None:
    cause, text = details.cause, entry.text
    if entry.kind == "open":
        return None
    if entry.kind == "end":
        kind = "preempted" if entry.preempted else "gave_up" if entry.status else "finished"
        text = text or "the job has finished."
    elif entry.upload:
        kind = "uploading"
    elif entry.attempt == 0:
        kind, text, cause = "started", text or f"the job starts on {entry.size} host(s).", None
    else:
        kind = "drained" if cause and cause.kind == "drained" else "restarted"
    step = None if kind == "started" else details.marks.step
    host, why = (cause.host, cause.kind) if cause else (None, None)
    return Event(kind, entry.time, text, step, host, cause=why, job=entry.job)


class StallWatch:
    """Only a step beyond all earlier ones is progress, in whichever attempt it comes."""

    def __init__(self, least: float, now: float) -> None:
        self._least, self._since = least, now
        self._highest, self._longest_gap = -math.inf, 0.0
        self._has_stepped = self._is_reported = False

    def reset(self, now: float) -> None:
        """For a launcher that cannot see the steps."""
        self._since, self._has_stepped = now, False

    def see(self, marks: Marks, reached: int | None, now: float) -> float | None:
        """Returns the seconds of a stall, once for each."""
        self._highest = max(self._highest, -1 if reached is None else reached)
        if marks.progressed and marks.step is not None and marks.step > self._highest:
            gap = now - self._since if self._has_stepped else 0
            self._highest, self._longest_gap = marks.step, max(self._longest_gap, gap)
            self._since, self._has_stepped, self._is_reported = now, True, False
        limit = max(self._least, _GAPS * self._longest_gap)
        if self._is_reported or now - self._since < limit:
            return None
        self._is_reported = True
        return round(limit)
