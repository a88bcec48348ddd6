"""What a job remembers of its failures: how long they have gone on, and whose fault they are.

Pure functions.
"""

import re
import zlib
from collections.abc import Iterable

from msgspec.structs import replace

from muster.launcher._records import Cause, Details, Marks, Streak

STRIKES = 3  # Failures within a day for which a host is set aside.

_DAY = 86400.0
_SHORT = 300.0  # Seconds. A script that reports no steps has failed "at the start" within these.
_LONGEST_PAUSE = 60.0


def culprit(text: str, reporter: int | None) -> int | None:
    """Every process raises a `CheckpointError`, so the first to report one is there by chance.

    Its text names those that had the trouble. Process 0 has the store's, which is no host's fault.
    """
    if not (found := re.search(r"(?:raised|after) CheckpointError: (.*)", text, re.DOTALL)):
        return reporter
    named = set(map(int, re.findall(r"process (\d+): ", found[1])))
    return named.pop() or None if len(named) == 1 else None


def digest(error: str) -> int:
    """Without its numbers, since each host may read a file of its own. 0 for no error."""
    return zlib.crc32(re.sub(r"\d+", "", error).encode(errors="replace"))


def pause(streak: Streak | None, patience: float) -> float:
    """Seconds before the next attempt: none after a first failure, and then 1, 2, 4 and so on."""
    if not streak or streak.count < 2:
        return 0
    return max(0, min(2.0 ** min(streak.count - 2, 16), _LONGEST_PAUSE, patience - streak.seconds))


def remember(
    details: Details, cause: Cause, marks: Marks, ran: float, patience: float, now: float
) -> Details:
    """After an attempt that failed `ran` seconds from its start."""
    streak = details.streak
    is_long = marks.step is None and ran >= _SHORT
    if streak and (is_long or _has_progressed(streak, marks)):
        streak = None
    details = replace(details, first_cause=details.first_cause or cause, streak=streak)
    if cause.kind in ("lost", "cut off") or is_long:  # These say nothing about the step.
        return strike(details, [cause.host], now)
    if not streak:
        return strike(replace(details, streak=Streak(marks.step, (cause,), 1)), [cause.host], now)
    details = _blame_again(details, streak, cause, now)
    assert details.streak
    longer = replace(
        details.streak,
        step=marks.step if streak.step is None else streak.step,
        causes=(streak.causes[0], *streak.causes[1:][-1:], cause),
        count=streak.count + 1,
        seconds=streak.seconds + pause(streak, patience) + ran,
        restored=marks.restored_step,
    )
    return replace(details, streak=longer)


def _has_progressed(streak: Streak, marks: Marks) -> bool:
    """A job that has fallen back to an old step progresses too, if its saves do."""

    def is_later(step: int | None, before: int | None) -> bool:
        return step is not None and (before is None or step > before)

    has_saved = streak.restored is not None and is_later(marks.restored_step, streak.restored)
    return has_saved or (bool(marks.progressed) and is_later(marks.step, streak.step))


def _blame_again(details: Details, streak: Streak, cause: Cause, now: float) -> Details:
    """A failure that follows the step to another host was not the first host's."""
    suspect, seated = streak.causes[-1].host, {host.name for host in details.members}
    if streak.blameless:
        return details
    if suspect and suspect == cause.host:
        return replace(details, aside=tuple(dict.fromkeys([*details.aside, suspect])))
    if suspect and (cause.host or suspect not in seated):
        strikes = _without_last_strike(details, suspect)
        was_aside = suspect in details.aside and suspect not in seated
        aside = tuple(name for name in details.aside if name != suspect)
        streak = replace(streak, blameless=was_aside)
        details = replace(details, strikes=strikes, aside=aside, streak=streak)
    return details if streak.blameless else strike(details, [cause.host], now)


def acquit(details: Details) -> Details:
    """The last failure was the doing of a batch, so its host is cleared of it."""
    host = details.streak.causes[-1].host if details.streak else None
    count = sum(name == host for name, _ in details.strikes)
    aside = tuple(name for name in details.aside if name != host or count > STRIKES)
    return replace(details, strikes=_without_last_strike(details, host), aside=aside)


def _without_last_strike(details: Details, host: str | None) -> tuple[tuple[str, float], ...]:
    own = [mark for mark in details.strikes if mark[0] == host]
    return tuple(mark for mark in details.strikes if mark not in own[-1:])


def strike(details: Details, hosts: Iterable[str | None], now: float) -> Details:
    """Counts a fault against each host, and forgets those that are a day old."""
    blamed = [(name, now) for name in hosts if name]
    strikes = [mark for mark in details.strikes if now - mark[1] < _DAY] + blamed
    names = [name for name, _ in strikes]
    aside = [name for name in details.aside if name in names]
    aside += [name for name, _ in blamed if names.count(name) >= STRIKES]
    return replace(details, strikes=tuple(strikes), aside=tuple(dict.fromkeys(aside)))
