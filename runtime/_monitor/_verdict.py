"""Decides whether a job hangs, and words the report. Pure functions."""

import collections
from collections.abc import Collection, Mapping
from typing import NamedTuple

from muster.runtime._text import describe_group, describe_groups, printable

HANG_STATUS = 124  # As `timeout` exits.
SILENT = "does not answer: its host is down, frozen or cut off"


class Timer(NamedTuple):
    """One process's watchdog, in seconds. A limit of 0 means that there is none."""

    idle: float
    report_after: float
    end_after: float
    unchanged: float  # Since a `watchdog` block began or ended, or a pause was over.
    starting: bool = False  # The limit is that of `--start-timeout`.
    is_asked: bool = False  # The launcher has seen no new step for that long, and wants a report.


class Place(NamedTuple):
    host: str
    condition: str = ""  # Such as "is stopped".
    step: int | None = None
    frames: Collection[str] = ()


class Verdict(NamedTuple):
    seconds: float
    ends: bool
    report: str
    summary: str
    culprit: int | None


def overdue(timers: Collection[Timer]) -> Timer | None:
    """The timer that has run out, if any has. One that ends the job comes first."""

    def excused(limit: float) -> bool:
        # The others may be waiting for a process that is in a slow phase, or has just left one.
        return any(t.unchanged < limit or max(t.idle, limit) < t.report_after for t in timers)

    ending = {t.end_after: t for t in timers if 0 < t.end_after <= t.idle}
    reporting = {t.report_after: t for t in timers if 0 < t.report_after <= t.idle}
    for limit, timer in ending.items():
        if timer.starting or not excused(limit):
            return timer
    due = (t for at, t in reporting.items() if t.is_asked or not excused(at))
    return next((timer._replace(end_after=0) for timer in due), None)


def verdict(timer: Timer, places: Mapping[int, Place]) -> Verdict:
    """One line for each group of equal processes, the odd ones out first."""
    equal = collections.defaultdict(list)
    for process, place in sorted(places.items()):
        equal[place.condition, place.step, *place.frames].append(process)

    def oddness(group: list[int]) -> tuple[bool, int, int]:
        place = places[group[0]]
        return not place.condition, len(group), -1 if place.step is None else place.step

    groups = sorted(equal.values(), key=oddness)
    clear = len(groups) > 1 and oddness(groups[0]) < oddness(groups[1])
    culprit = groups[0][0] if clear and len({places[p].host for p in groups[0]}) == 1 else None
    lines = describe_groups(groups, lambda group: _line(group, places), "elsewhere")
    limit = timer.end_after or timer.report_after
    what = f"no progress {'within the first' if timer.starting else 'for'} {limit:g} s"
    ending = ", so the job ends" if timer.end_after else ""
    report = "\n  ".join([f"{what}{ending}.", *lines])
    summary = f"{what}: {'; '.join(lines[: 1 if clear else 2])}"
    return Verdict(timer.idle, bool(timer.end_after), report, summary, culprit)


def _line(group: list[int], places: Mapping[int, Place]) -> str:
    place = places[group[0]]
    line = describe_group(group, (places[p].host for p in group), place.condition or "is")
    if place.frames:
        line += f" at {', called from '.join(place.frames)}"
    elif not place.condition:
        line += " in no Python code"
    if place.step is not None:
        line += f", after step {place.step}"
    return printable(line)
