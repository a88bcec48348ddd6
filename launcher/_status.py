"""What a rendezvous directory says about its latest job. It needs no secret, and writes nothing."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from muster.launcher import _events
from muster.launcher._agreement import RendezvousFiles, RendezvousLog, StoredFiles
from muster.launcher._records import (
    FORMAT,
    PREEMPTED,
    Beacon,
    Cause,
    Details,
    Event,
    LogEntry,
    Marks,
)

_STALE = 15.0  # Seconds without a beacon after which a job is shown as silent.
_PARTS = ("noticing", "starting", "compiling", "restoring", "repeating")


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
    # One of "waiting", "running", "restarting", "silent", "finished", "preempted" or "failed".
    state: str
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
    progressed: float | None  # When it last made a step beyond all earlier ones, on `time.time`.
    local_step: tuple[int, float] | None  # The newest in each tier, and when it was saved.
    persistent_step: tuple[int, float] | None
    saving_seconds: float  # For which saves have held the training up.
    skipped_batches: int
    stragglers: list[dict[str, Any]]  # The event of each process that is one now.
    events: list[dict[str, Any]]


def read_status(directory: str) -> JobStatus:
    return asyncio.run(status_of(StoredFiles(directory)))


async def status_of(files: RendezvousFiles) -> JobStatus:
    return await StatusReader(files).read()


class StatusReader:
    """It reads each entry and event only once, since they never change."""

    def __init__(self, files: RendezvousFiles) -> None:
        self._log = RendezvousLog(files, None)
        self._entries: list[tuple[LogEntry, Details]] = []
        self._events: dict[str, Event | None] = {}

    async def read(self) -> JobStatus:
        log, known = self._log, self._events
        self._entries = entries = await read_entries(log, known=self._entries)
        names, last = await log.event_names(entries[0][0].index), entries[-1][0]
        new = [name for name in names if name not in known]
        known = known | dict(zip(new, await asyncio.gather(*map(log.event, new)), strict=True))
        self._events = {name: known[name] for name in names}
        events = [event for event in self._events.values() if event and event.job == last.job]
        return summarise(entries, await log.beacons(last.index), time.time(), events)


async def read_entries(
    log: RendezvousLog, most: int | None = None, known: Sequence[tuple[LogEntry, Details]] = ()
) -> list[tuple[LogEntry, Details]]:
    """The last ones of the latest job, in order."""
    entries = list[tuple[LogEntry, Details]]()
    for index in (await log.indices())[::-1][:most]:
        if not (found := await log.head(index)) or not found.entry:
            raise ValueError(
                f"Entry {index} of {log.root}/log is damaged, or not in format {FORMAT}. "
                "If a later release of Muster wrote it, use that one."
            )
        if entries and found.entry.job != entries[0][0].job:  # The directory was once emptied.
            break
        if known and found.entry == known[-1][0]:
            return [*known, *entries]
        entries.insert(0, (found.entry, await log.details(index)))
        if found.entry.kind == "open":
            break
    if not entries:
        raise ValueError(
            f"{log.root} holds no job. Give the directory of `muster run --rendezvous`."
        )
    return entries


class _LoggedAttempt(NamedTuple):
    entry: LogEntry
    cause: Cause | None  # Of the restart that began it.
    marks: Marks


def summarise(
    entries: Sequence[tuple[LogEntry, Details]],
    beacons: list[Beacon],
    now: float,
    announced: Sequence[Event] = (),
) -> JobStatus:
    last, details = entries[-1]
    beacon = beacons[-1] if beacons and last.kind != "end" else None
    # An attempt's marks are in the entry after it, or for the latest, in its leader's beacon.
    marks = [*(details.marks for _, details in entries[1:]), beacon.marks if beacon else Marks()]
    attempts = [
        _LoggedAttempt(entry, details.cause, own)
        for (entry, details), own in zip(entries, marks, strict=True)
        if entry.kind == "attempt" and not entry.upload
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
    gauges = [attempt.marks.gauges for attempt in attempts]
    wasted += sum(own.healing for own in gauges)
    state, message = _state(last, beacon, now - end)
    if (
        state in ("waiting", "restarting", "failed", "preempted")
        and attempts
        and attempts[-1].marks.caught_up
    ):
        wasted += max(0, end - (attempts[-1].marks.progressed or end))
    steps = [(round(at - start, 3), step) for a in attempts for at, step in _points(a.marks)]
    measured, seats = (
        steps and end > start,
        (details.sequel.seats if details.sequel else details.members),
    )
    logged = filter(None, itertools.starmap(_events.event_of, entries))
    events = sorted([*logged, *announced], key=lambda event: event.time)
    onward = (a.marks for a in attempts if (a.marks.step or 0) > (a.entry.reached or -1))
    return JobStatus(
        state=state,
        message=message,
        exit_status=(PREEMPTED if last.preempted else last.status) if last.kind == "end" else None,
        step=steps[-1][1] if steps else None,
        hosts=[host.name for host in seats] if attempts else [],
        standbys=[h.name for h in beacon.standbys if h.name not in details.aside] if beacon else [],
        set_aside=list(details.aside),
        started=start if attempts else None,
        seconds=round(end - start, 3),
        first_start_seconds=round(first_start, 3),
        useful_share=round(max(0, 1 - wasted / (end - start)), 4) if measured else None,
        restarts=restarts,
        steps=steps,
        progressed=max((marks.progressed for marks in onward if marks.progressed), default=None),
        local_step=next((own.local for own in reversed(gauges) if own.local), None),
        persistent_step=next((own.stored for own in reversed(gauges) if own.stored), None),
        saving_seconds=round(sum(own.saving for own in gauges), 3),
        skipped_batches=next((own.skipped for own in reversed(gauges) if own.local), 0),
        stragglers=msgspec.to_builtins(_stragglers(events)),
        events=msgspec.to_builtins(events),
    )


def _stragglers(events: Sequence[Event]) -> list[Event]:
    slow: dict[int | None, Event] = {}
    for event in events:
        if event.event == "straggler":
            slow[event.process] = event
        elif event.event == "caught_up":
            slow.pop(event.process, None)
        elif event.event in ("restarted", "drained"):
            slow.clear()
    return list(slow.values())


def _restart(
    before: _LoggedAttempt, after: _LoggedAttempt, start: float, fault: float, end: float
) -> Restart:
    cause, marks = after.cause or Cause("failed", "", fault, fault), after.marks
    stages = [cause.noticed, marks.restoring or marks.stepped, marks.restored or marks.stepped]
    times = [fault, *(min(stage or end, end) for stage in [*stages, marks.caught_up])]
    spans = itertools.pairwise(itertools.accumulate(times, max))
    noticing, starting, restoring, repeating = (b - a for a, b in spans)
    first, later = min(marks.compiling_first, starting), min(marks.compiling_later, repeating)
    parts = noticing, starting - first, first + later, restoring, repeating - later
    return Restart(
        time=round(fault - start, 3),
        kind=cause.kind,
        cause=cause.text,
        host=cause.host,
        step=before.marks.step,
        restored_step=marks.restored_step,
        hosts=after.entry.size,
        seconds_lost={name: round(part, 3) for name, part in zip(_PARTS, parts, strict=True)},
    )


def _points(marks: Marks) -> Iterator[tuple[float, int]]:
    if marks.restored:
        yield marks.restored, marks.restored_step or 0
    if marks.progressed and marks.step is not None:
        yield marks.progressed, marks.step


def _state(last: LogEntry, beacon: Beacon | None, silence: float) -> tuple[str, str]:
    if last.preempted:
        return "preempted", last.text
    if last.kind == "end":
        return "failed" if last.status else "finished", last.text
    if silence > _STALE:
        return "silent", f"no launcher has shown a sign of life for {silence:.0f} s."
    if last.kind == "open" or (beacon and beacon.waiting):
        return "waiting", beacon.waiting if beacon else ""
    if last.upload:
        return "restarting", last.text
    return "restarting" if beacon and beacon.gathering else "running", ""
