"""What comes after an attempt: who runs the next one, or why there is none. Pure functions."""

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from muster.launcher._records import (
    Cause,
    Details,
    Host,
    HostReport,
    LogEntry,
    Marks,
    Seat,
    Settings,
    Streak,
)
from muster.runtime._internal import describe_hosts, join_address

SAME_STEP = 3  # Failures in a row at one step that stop the job.
STRIKES = 3  # Failures within a day for which a host is set aside.

_DAY = 86400.0
_SHORT = 300.0  # Seconds. A script that reports no steps has failed "at the start" within these.
_LONGEST_TEXT = 1000
# A lost host makes the others fail, and so on down the list.
_FIRST_TO_LAST = ("grow", "lost", "hang", "killed", "exited", "raised", "cut off", "failed")


class Gathered(NamedTuple):
    """What a leader has found out by gathering."""

    reports: Mapping[Host, HostReport]  # Of those who have answered, in the order of their causes.
    known: Sequence[Host]  # All who may still be there.
    lost: Cause | None  # About the members who have not.
    marks: Marks  # From the last beacon, in case no member is left.
    preempted: bool
    now: float


class NextEntry(NamedTuple):
    entry: LogEntry
    details: Details


def seat_of(members: Sequence[Host], number: int) -> Seat:
    """Hosts form a ring, in which each watches the two beside it."""
    beside = {(number + step) % len(members) for step in (-1, 1)} - {number}
    return Seat(number, tuple((other, members[other]) for other in sorted(beside)))


def seating(before: Sequence[Host], present: Collection[Host], most: int) -> tuple[Host, ...]:
    """Hosts keep their seats where they can, since their RAM holds those seats' shards."""
    by_name = collections.defaultdict(list)
    for host in sorted(set(present) - set(before), key=_natural, reverse=True):
        by_name[host.name].append(host)
    here = set(present)
    # A launcher that was started again on the same host inherits the seat.
    seats = [h if h in here else by_name[h.name].pop() if by_name[h.name] else None for h in before]
    size = min(len(here), most)
    newcomers = sorted((host for hosts in by_name.values() for host in hosts), key=_natural)
    waiting = iter([*filter(None, seats[size:]), *newcomers])
    return tuple(host or next(waiting) for host in (seats + [None] * size)[:size])


def _natural(host: Host) -> tuple[list[str], str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", host.name)], host.id


def is_last(settings: Settings, entry: LogEntry) -> bool:
    """Whether no attempt can follow this one."""
    return entry.restarts >= settings.restarts and not settings.grow


def decide(
    settings: Settings, entry: LogEntry, details: Details, gathered: Gathered
) -> NextEntry | str:
    """The next entry, or what the job is waiting for."""
    if entry.kind == "open":
        return _attempt(settings, entry, details, gathered, "")
    reports = {
        n: gathered.reports[h] for n, h in enumerate(details.members) if h in gathered.reports
    }
    marks = next((report.marks for report in reports.values()), gathered.marks)
    details = replace(details, cause=None, marks=marks)
    if len(reports) == entry.size and all(report.done for report in reports.values()):
        return _end(
            entry, details, gathered, 0, "the job was preempted." if gathered.preempted else ""
        )
    cause = _first_cause(details, gathered)
    details = replace(details, cause=cause)
    if gathered.preempted:
        return _end(entry, details, gathered, cause.status, f"{cause.text}. The job was preempted.")
    if cause.kind == "grow":
        return _attempt(settings, entry, details, gathered, f"{cause.text}.")
    step = reports[cause.seat].marks.step if cause.seat in reports else marks.step
    details = _remember(details, cause, step, gathered.now - entry.time, gathered.now)
    if (streak := details.streak) and len(streak.causes) >= SAME_STEP:
        first = streak.causes[0]
        where = "before its first step" if step is None else f"after step {step}"
        text = f"the job has failed {SAME_STEP} times in a row {where}, so it stops."
        return _end(entry, details, gathered, first.status, f"{text} First cause: {first.text}.")
    if entry.restarts >= settings.restarts:
        first = details.first_cause or cause
        sequel = f" No restart is left. First cause: {first.text}." if first != cause else ""
        return _end(entry, details, gathered, first.status, f"{cause.text}.{sequel}")
    entry = replace(entry, restarts=entry.restarts + 1)
    text = f"{cause.text}. Restart {entry.restarts} of {settings.restarts}."
    return _attempt(settings, entry, details, gathered, text)


def _first_cause(details: Details, gathered: Gathered) -> Cause:
    causes = [
        cause for cause in (gathered.lost, *(r.cause for r in gathered.reports.values())) if cause
    ]
    unknown = Cause("failed", "a launcher lost touch with the job", gathered.now, gathered.now)
    cause = min(causes, key=lambda cause: _FIRST_TO_LAST.index(cause.kind), default=unknown)
    host = details.members[cause.seat].name if cause.seat is not None else None
    text = cause.text
    if host and cause.kind in ("killed", "exited", "failed"):
        text = f"{text}, on {describe_hosts([host])}"
    began, noticed = (
        min(c.began for c in [cause, *causes]),
        min(c.noticed for c in [cause, *causes]),
    )
    return replace(cause, text=text[:_LONGEST_TEXT], host=host, began=began, noticed=noticed)


def _remember(details: Details, cause: Cause, step: int | None, ran: float, now: float) -> Details:
    streak = details.streak if details.streak and details.streak.step == step else None
    # Hosts that drop out say nothing about the step.
    if cause.kind not in ("lost", "cut off"):
        earlier = streak.causes if streak else ()
        streak = Streak(step, (*earlier, cause)) if step is not None or ran < _SHORT else None
    strikes = [strike for strike in details.strikes if now - strike[1] < _DAY]
    strikes += [(cause.host, now)] if cause.host else []
    aside = tuple(name for name in details.aside if name in dict(strikes))
    twice = streak and [c.host for c in streak.causes[-2:]] == [cause.host] * 2
    often = sum(name == cause.host for name, _ in strikes) >= STRIKES
    if cause.host and cause.host not in aside and (twice or often):
        aside = (*aside, cause.host)
    first = details.first_cause or cause
    return replace(details, first_cause=first, streak=streak, strikes=tuple(strikes), aside=aside)


def _usable(ready: Iterable[Host], aside: Sequence[str], least: int) -> list[Host]:
    """Hosts that were set aside are used only if the job could not run without them."""
    ranked = sorted(ready, key=lambda host: aside.index(host.name) if host.name in aside else -1)
    return ranked[: max(least, sum(host.name not in aside for host in ranked))]


def _attempt(
    settings: Settings, entry: LogEntry, details: Details, gathered: Gathered, text: str
) -> NextEntry | str:
    ready = [host for host, report in gathered.reports.items() if report.state == "ready"]
    before = details.members if entry.kind == "attempt" else ()
    names = {host.name for host in gathered.reports}
    if len(ready) < settings.least:
        gone = describe_hosts(host.name for host in before if host.name not in names)
        missing = gone and f" Missing: {gone}."
        present = describe_hosts(sorted(host.name for host in ready))
        count = settings.least - len(ready)
        return (
            f"waiting for {count} more host{'s' * (count > 1)}: the job needs {settings.least}, "
            f"and has {len(ready)} ({present}).{missing}"
        )
    members = seating(details.members, _usable(ready, details.aside, settings.least), settings.most)
    seated = {host.name for host in members}
    if left_out := [h.name for h in before if h.name in details.aside and h.name not in seated]:
        text += f" Set aside for failing again and again: {describe_hosts(left_out)}."
    if len(members) != (entry.size or settings.most):
        text += f" Running on {len(members)} of {settings.most} hosts."
    standbys = tuple(sorted(set(ready) - set(members), key=_natural))
    known = dict.fromkeys([*(host.name for host in gathered.known), *details.absent])
    here = {host.name for host in ready}
    absent = tuple(name for name in known if name not in here)[: 2 * settings.most]
    following = replace(
        entry,
        index=entry.index + 1,
        kind="attempt",
        time=gathered.now,
        leader=members[0],
        text=text.strip(),
        attempt=entry.attempt + 1,
        size=len(members),
        outsiders=len(standbys) + len(absent),
        coordinator=join_address(members[0].address, gathered.reports[members[0]].port),
        reached=max(
            (n for n in (details.marks.step, entry.reached) if n is not None), default=None
        ),
    )
    return NextEntry(following, replace(details, members=members, standbys=standbys, absent=absent))


def _end(
    entry: LogEntry, details: Details, gathered: Gathered, status: int, text: str
) -> NextEntry:
    end = replace(
        entry, index=entry.index + 1, kind="end", time=gathered.now, status=status, text=text
    )
    return NextEntry(end, details)
