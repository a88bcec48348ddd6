"""What comes after an attempt: who runs the next one, or why there is none. Pure functions."""

import typing
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from muster.launcher import _blame, _seating
from muster.launcher._records import (
    PREEMPTED,
    Cause,
    CauseKind,
    Details,
    Host,
    HostReport,
    LogEntry,
    Marks,
    Sequel,
    Settings,
)
from muster.runtime._internal import Notice, describe_hosts, join_address

TRIES = 3  # Failures in a row before a job gives up, and hosts lost before an upload does.

_LONGEST_TEXT = 1000


class Gathered(NamedTuple):
    """What a leader has found out by gathering."""

    reports: Mapping[Host, HostReport]  # Of those who have answered, in the order of their causes.
    known: Sequence[Host]  # All who may still be there.
    lost: Cause | None  # About the members who have not.
    marks: Marks  # From the last beacon, in case no member is left.
    notices: Mapping[int, Notice]  # By seat, even of hosts that are gone.
    restart: bool  # Someone has asked for one.
    waited: float  # Seconds since the gathering began.
    now: float
    blamed: Sequence[str] = ()  # A host for each wrong result that the training loop has caught.


class NextEntry(NamedTuple):
    entry: LogEntry
    details: Details


class Wait(NamedTuple):
    """Why there is no next entry yet."""

    text: str
    to_check: Sequence[Host] = ()


def is_last(settings: Settings, entry: LogEntry) -> bool:
    """Whether no attempt can follow this one. On a cluster, a hand-over always can."""
    return settings.alone and entry.restarts >= settings.restarts


def decide(
    settings: Settings, entry: LogEntry, details: Details, gathered: Gathered
) -> NextEntry | Wait:
    if entry.kind == "open":
        return _attempt(settings, entry, details, gathered, "")
    if entry.upload:
        return _after_upload(settings, entry, details, gathered)
    reports = [gathered.reports[host] for host in details.members if host in gathered.reports]
    marks = reports[0].marks if reports else gathered.marks
    stepped = details.stepped or bool(marks.progressed)
    details = replace(details, cause=None, marks=marks, stepped=stepped)
    details = _blame.strike(details, gathered.blamed, gathered.now) if gathered.blamed else details
    is_done = len(reports) == entry.size and all(report.outcome.done for report in reports)
    if is_done and not any(report.outcome.stopped for report in reports):
        return _end(entry, details, gathered, 0, "")
    failure = None if is_done else _first_cause(details, gathered)
    planned = _planned_cause(details, gathered, failure)
    cause = planned or failure
    if not cause or _is_preempted(gathered):
        text = f"{failure.text}. The job was preempted." if failure else "the job was preempted."
        return _give_up(entry, replace(details, cause=failure), gathered, PREEMPTED, text)
    details = replace(details, cause=cause)
    if failure and any(report.outcome.diverged for report in reports):
        text = f"{failure.text}. The training has diverged, so no restart can help."
        return _give_up(entry, details, gathered, failure.status, text)
    if planned or cause.kind == "grow":
        return _go_on(settings, entry, details, gathered, f"{cause.text}.")
    furthest = max((r.marks for r in reports), key=lambda m: m.step or 0, default=marks)
    if cause.kind not in ("lost", "cut off") and any(r.outcome.on_trial for r in reports):
        details, cause = _blame.acquit(details), replace(cause, host=None)
    ran = max(0, cause.noticed - entry.time)
    details = _blame.remember(details, cause, furthest, ran, settings.patience, gathered.now)
    return _after_failure(settings, entry, details, gathered, cause)


def _is_preempted(gathered: Gathered) -> bool:
    """Whether someone wants the job to end, or no host is left to go on with it."""
    is_anyone_staying = any(not report.notice for report in gathered.reports.values())
    return Notice.END in gathered.notices.values() or not is_anyone_staying


def _first_cause(details: Details, gathered: Gathered) -> Cause:
    found = (gathered.lost, *(report.outcome.cause for report in gathered.reports.values()))
    causes, kinds = list(filter(None, found)), typing.get_args(CauseKind)
    unknown = Cause("failed", "a launcher lost touch with the job", gathered.now, gathered.now)
    cause = min(causes, key=lambda cause: kinds.index(cause.kind), default=unknown)
    host = details.members[cause.seat].name if cause.seat is not None else None
    errors = {member: report.outcome.error for member, report in gathered.reports.items()}
    own = errors.get(details.members[cause.seat]) if cause.seat is not None else 0
    if own and list(errors.values()).count(own) > 1:  # Such as an outage of the data.
        host = None
    text = cause.text
    if host and cause.kind in ("killed", "exited", "failed"):
        text = f"{text}, on {describe_hosts([host])}"
    began, noticed = (
        min(c.began for c in [cause, *causes]),
        min(c.noticed for c in [cause, *causes]),
    )
    return replace(cause, text=text[:_LONGEST_TEXT], host=host, began=began, noticed=noticed)


def _planned_cause(details: Details, gathered: Gathered, failure: Cause | None) -> Cause | None:
    """Whatever fails after a notice uses up no restart, or a warning would be worse than none."""
    now = gathered.now - gathered.waited
    times = (failure.began, failure.noticed) if failure else (details.marks.progressed or now, now)
    if names := [details.members[seat].name for seat in sorted(gathered.notices)]:
        text = f"host {describe_hosts(names)} has left"
        text = f"hosts {describe_hosts(names)} have left" if len(names) > 1 else text
        return Cause("drained", text, *times, host=names[0])
    return Cause("requested", "a restart was asked for", *times) if gathered.restart else None


def _after_failure(
    settings: Settings, entry: LogEntry, details: Details, gathered: Gathered, cause: Cause
) -> NextEntry | Wait:
    streak = details.streak if cause.kind not in ("lost", "cut off") else None
    patience = settings.patience if details.stepped else 0
    if streak and streak.count >= TRIES and streak.seconds >= patience:
        first = streak.causes[0]
        where = f"after step {streak.step}" if details.stepped else "before its first step"
        lasting = f", for {streak.seconds:.0f} s" if patience else ""
        text = f"the job has failed {streak.count} times in a row {where}{lasting}, so it stops."
        return _give_up(
            entry, details, gathered, first.status, f"{text} First cause: {first.text}."
        )
    if entry.restarts >= settings.restarts:
        first = details.first_cause or cause
        sequel = f" No restart is left. First cause: {first.text}." if first != cause else ""
        return _give_up(entry, details, gathered, first.status, f"{cause.text}.{sequel}")
    if gathered.waited < (pause := _blame.pause(streak, patience)):
        return Wait(f"{cause.text}. No step was made, so the next attempt waits {pause:.0f} s.")
    entry = replace(entry, restarts=entry.restarts + 1)
    text = f"{cause.text}. Restart {entry.restarts} of {settings.restarts}."
    return _attempt(settings, entry, details, gathered, text)


def _go_on(
    settings: Settings, entry: LogEntry, details: Details, gathered: Gathered, text: str
) -> NextEntry | Wait:
    upload = _is_step_leaving(details, gathered) and _upload(
        entry, details, gathered, Sequel(None, text, details.members)
    )
    return upload or _attempt(settings, entry, details, gathered, text)


def _is_step_leaving(details: Details, gathered: Gathered) -> bool:
    """Whether a host is about to go with shards that it has not handed over."""
    reports = (gathered.reports.get(host) for host in details.members)
    return any(r and r.notice and r.outcome.holds and not r.outcome.evacuated for r in reports)


def _give_up(
    entry: LogEntry, details: Details, gathered: Gathered, status: int, text: str
) -> NextEntry:
    upload = _upload(entry, details, gathered, Sequel(status, text, details.members))
    return upload or _end(entry, details, gathered, status, text)


def _upload(
    entry: LogEntry, details: Details, gathered: Gathered, sequel: Sequel
) -> NextEntry | None:
    """An attempt of the hosts whose RAM may have a step that the store lacks, if there are any."""
    seated = set(details.members)
    members = tuple(
        host
        for host, report in gathered.reports.items()
        if report.outcome.holds and report.state == "ready"
        if host in seated or not report.notice
    )
    if not members:
        return None
    text = f"putting the newest step into the store, from the RAM of {len(members)} host(s)."
    details = replace(details, sequel=replace(sequel, tries=sequel.tries + 1))
    return _seat(replace(entry, upload=True), details, gathered, members, text)


def _after_upload(
    settings: Settings, entry: LogEntry, details: Details, gathered: Gathered
) -> NextEntry | Wait:
    sequel = details.sequel
    assert sequel
    reports = filter(None, map(gathered.reports.get, details.members))
    stored = next((report.marks for report in reports if report.outcome.done), None)
    is_needed = sequel.status is not None or _is_step_leaving(details, gathered)
    may_try = not stored and gathered.lost and is_needed and sequel.tries < TRIES
    if may_try and (again := _upload(entry, details, gathered, sequel)):
        return again
    result = " The newest step could not be stored, and stays in the hosts' RAM."
    if stored:
        result = "" if stored.step is None else f" Step {stored.step} is in the store."
    entry, details = (
        replace(entry, upload=False),
        replace(details, members=sequel.seats, sequel=None),
    )
    if sequel.status is not None:
        return _end(entry, details, gathered, sequel.status, sequel.text + result)
    if _is_preempted(gathered):
        return _end(entry, details, gathered, PREEMPTED, f"the job was preempted.{result}")
    return _attempt(settings, entry, details, gathered, sequel.text + result)


def _attempt(
    settings: Settings, entry: LogEntry, details: Details, gathered: Gathered, text: str
) -> NextEntry | Wait:
    staying = {h: r for h, r in gathered.reports.items() if r.state == "ready" and not r.notice}
    unfit = {host: r.check_output for host, r in staying.items() if r.check == "failed"}
    ready = [host for host in staying if host not in unfit]
    before = details.members if entry.kind == "attempt" else ()
    if settings.alone and unfit and gathered.waited >= settings.patience * details.stepped:
        return _give_up(
            entry, details, gathered, 1, "this host's check has failed, so the job stops."
        )
    if len(ready) < settings.least:
        return Wait(_describe_lack(settings, before, ready, unfit))
    usable = _seating.usable(ready, details.aside, settings.least)
    members = _seating.seating(details.members, usable, settings.most)
    blamed, proven = details.cause and details.cause.host, set(before)
    suspects = (host for host in members if host not in proven or host.name == blamed)
    if unchecked := [host for host in suspects if staying[host].check != "passed"]:
        return Wait("waiting for the hosts' checks.", unchecked)
    seated = {host.name for host in members}
    if left_out := [h.name for h in before if h.name in details.aside and h.name not in seated]:
        text += f" Set aside for failing again and again: {describe_hosts(left_out)}."
    text += _describe_unfit(unfit)
    if len(members) != (len(before) or settings.most):
        text += f" Running on {len(members)} of {settings.most} hosts."
    entry = replace(
        entry,
        attempt=entry.attempt + 1,
        generation=entry.generation + gathered.restart,
        reached=max(
            (n for n in (details.marks.step, entry.reached) if n is not None), default=None
        ),
    )
    details = replace(details, streak=None) if gathered.restart else details
    following, details = _seat(entry, details, gathered, members, text.strip())
    return NextEntry(following, replace(details, absent=details.absent[: 2 * settings.most]))


def _describe_lack(
    settings: Settings, before: Sequence[Host], ready: list[Host], unfit: Mapping[Host, str]
) -> str:
    if settings.alone:
        return "waiting for this host to pass its check."
    names, count = {host.name for host in (*ready, *unfit)}, settings.least - len(ready)
    gone = describe_hosts(host.name for host in before if host.name not in names)
    present = describe_hosts(sorted(host.name for host in ready))
    return (
        f"waiting for {count} more host{'s' * (count > 1)}: the job needs {settings.least}, "
        f"and has {len(ready)} ({present}).{gone and f' Missing: {gone}.'}{_describe_unfit(unfit)}"
    )


def _describe_unfit(unfit: Mapping[Host, str]) -> str:
    if not unfit:
        return ""
    names, output = describe_hosts(host.name for host in unfit), next(iter(unfit.values()))
    return f" Standing aside after a failed check: {names} ({output})."


def _seat(
    entry: LogEntry, details: Details, gathered: Gathered, members: tuple[Host, ...], text: str
) -> NextEntry:
    here = {h for h, r in gathered.reports.items() if r.state == "ready" and not r.notice}
    standbys = tuple(sorted(here - set(members), key=_seating.natural))
    known = dict.fromkeys([*(host.name for host in gathered.known), *details.absent])
    names = {host.name for host in (*here, *members)}
    absent = tuple(name for name in known if name not in names)
    following = replace(
        entry,
        index=entry.index + 1,
        kind="attempt",
        time=gathered.now,
        leader=members[0],
        text=text,
        size=len(members),
        outsiders=len(standbys) + len(absent),
        coordinator=join_address(members[0].address, gathered.reports[members[0]].port),
    )
    return NextEntry(following, replace(details, members=members, standbys=standbys, absent=absent))


def _end(
    entry: LogEntry, details: Details, gathered: Gathered, status: int, text: str
) -> NextEntry:
    end = replace(
        entry, index=entry.index + 1, kind="end", time=gathered.now, status=status, text=text
    )
    return NextEntry(end, details)
