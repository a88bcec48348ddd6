"""What a rendezvous directory says about its latest job. It needs no secret, and writes nothing."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from muster.launcher._agreement import RendezvousFiles, RendezvousLog, StoredFiles
from muster.launcher._records import FORMAT, Beacon, Cause, Details, LogEntry, Marks

_STALE = 15.0  # Seconds without a beacon after which a job is shown as silent.
_PARTS = ("noticing", "starting", "restoring", "repeating")


@dataclasses.dataclass(frozen=True)
class Restart:
    """Times are in seconds since the job's first attempt began."""

    time: float  # Of the fault.
    kind: str
    cause: str
    host: str | None
    step: int | None  # The last one before the fault.
    restored_step: int | None
    hosts: int  # After it.
    seconds_lost: dict[str, float]


@dataclasses.dataclass(frozen=True)
class JobStatus:
    state: str  # "waiting", "running", "restarting", "silent", "finished" or "failed".
    message: str
    exit_status: int | None
    step: int | None
    hosts: list[str]  # In the order of their processes.
    standbys: list[str]
    set_aside: list[str]
    started: float | None  # On `time.time`.
    seconds: float
    first_start_seconds: float
    useful_share: float | None
    restarts: list[Restart]
    steps: list[tuple[float, int]]  # A few known points of the step over time.


def read_status(directory: str) -> JobStatus:
    return asyncio.run(status_of(StoredFiles(directory)))


async def status_of(files: RendezvousFiles) -> JobStatus:
    log, entries = RendezvousLog(files, None), list[tuple[LogEntry, Details]]()
    for index in reversed(await log.indices()):
        if not (found := await log.head(index)) or not found.entry:
            raise ValueError(
                f"Entry {index} of {files.root}/log is damaged, or not in format {FORMAT}. "
                "If a later release of Muster wrote it, use that one."
            )
        entries.insert(0, (found.entry, await log.details(index)))
        if found.entry.kind == "open":
            break
    if not entries:
        raise ValueError(
            f"{files.root} holds no job. Give the directory of `muster run --rendezvous`."
        )
    return summarise(entries, await log.beacons(entries[-1][0].index), time.time())


class _LoggedAttempt(NamedTuple):
    entry: LogEntry
    cause: Cause | None  # Of the restart that began it.
    marks: Marks


def summarise(
    entries: Sequence[tuple[LogEntry, Details]], beacons: list[Beacon], now: float
) -> JobStatus:
    last, details = entries[-1]
    beacon = beacons[-1] if beacons and last.kind != "end" else None
    # An attempt's marks are in the entry after it, or for the latest, in its leader's beacon.
    marks = [*(details.marks for _, details in entries[1:]), beacon.marks if beacon else Marks()]
    attempts = [
        _LoggedAttempt(entry, details.cause, own)
        for (entry, details), own in zip(entries, marks, strict=True)
        if entry.kind == "attempt"
    ]
    end = max(last.time, beacon.time if beacon else 0)
    start = attempts[0].entry.time if attempts else end
    # Each attempt has until the next fault to catch up, so that no second is counted twice.
    faults = [start, *(a.cause.began if a.cause else a.entry.time for a in attempts[1:]), end]
    faults = list(itertools.accumulate(faults, max))
    restarts = [
        _restart(attempts[n - 1], attempts[n], start, faults[n], faults[n + 1])
        for n in range(1, len(attempts))
    ]
    stepped = attempts[0].marks.stepped if attempts else None
    first_start = max(0, min(stepped or faults[1], faults[1]) - start)
    wasted = first_start + sum(sum(restart.seconds_lost.values()) for restart in restarts)
    state, message = _state(last, beacon, now - end)
    if state in ("waiting", "restarting", "failed") and attempts and attempts[-1].marks.caught_up:
        wasted += max(0, end - (attempts[-1].marks.progressed or end))
    steps = [(round(at - start, 3), step) for a in attempts for at, step in _points(a.marks)]
    measured = steps and end > start
    return JobStatus(
        state=state,
        message=message,
        exit_status=last.status if last.kind == "end" else None,
        step=steps[-1][1] if steps else None,
        hosts=[host.name for host in details.members] if attempts else [],
        standbys=[h.name for h in beacon.standbys if h.name not in details.aside] if beacon else [],
        set_aside=list(details.aside),
        started=start if attempts else None,
        seconds=round(end - start, 3),
        first_start_seconds=round(first_start, 3),
        useful_share=round(max(0, 1 - wasted / (end - start)), 4) if measured else None,
        restarts=restarts,
        steps=steps,
    )


def _restart(
    before: _LoggedAttempt, after: _LoggedAttempt, start: float, fault: float, end: float
) -> Restart:
    cause, marks = after.cause or Cause("failed", "", fault, fault), after.marks
    stages = [cause.noticed, marks.restoring or marks.stepped, marks.restored or marks.stepped]
    times = [fault, *(min(stage or end, end) for stage in [*stages, marks.caught_up])]
    spans = itertools.pairwise(itertools.accumulate(times, max))
    return Restart(
        time=round(fault - start, 3),
        kind=cause.kind,
        cause=cause.text,
        host=cause.host,
        step=before.marks.step,
        restored_step=marks.restored_step,
        hosts=after.entry.size,
        seconds_lost={part: round(b - a, 3) for part, (a, b) in zip(_PARTS, spans, strict=True)},
    )


def _points(marks: Marks) -> Iterator[tuple[float, int]]:
    if marks.restored:
        yield marks.restored, marks.restored_step or 0
    if marks.progressed and marks.step is not None:
        yield marks.progressed, marks.step


def _state(last: LogEntry, beacon: Beacon | None, silence: float) -> tuple[str, str]:
    if last.kind == "end":
        return "failed" if last.status else "finished", last.text
    if silence > _STALE:
        return "silent", f"no launcher has shown a sign of life for {silence:.0f} s."
    if last.kind == "open" or (beacon and beacon.waiting):
        return "waiting", beacon.waiting if beacon else ""
    return "restarting" if beacon and beacon.gathering else "running", ""
