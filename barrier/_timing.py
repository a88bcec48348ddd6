"""How long barriers take, and who makes them take it."""

import collections
import dataclasses
from collections.abc import Iterable

from muster.barrier import _exchange, _process

_NOISE = 0.01  # Seconds.


@dataclasses.dataclass(frozen=True)
class WaitTimes:
    """How long the waits under one name kept this process waiting.

    Attributes:
        name: The explicit name, or else the call site.
        scope: The scopes around it, outermost first.
        processes: Its members, or None for all.
        count: How many waits have ended.
        total: Their seconds together.
        longest: The seconds of the longest.
        last: The seconds of the latest.
    """

    name: str
    scope: tuple[str, ...]
    processes: tuple[int, ...] | None
    count: int
    total: float
    longest: float
    last: float


def wait_times() -> list[WaitTimes]:
    """This process's time at each barrier so far, the most costly first. It waits for nobody."""
    times = [
        WaitTimes(c.label, c.name.scope, c.name.members, c.waits, c.total, c.longest, c.last)
        for c in list(_process.member().channels.values())
        if c.waits
    ]
    return sorted(times, key=lambda entry: -entry.total)


def stragglers(*, processes: Iterable[int] | None = None, timeout: float = 300) -> dict[int, float]:
    """The seconds for which each process, by coming last, held up all the rest. Worst first.

    Every member calls this, and all get the same answer. It covers each one's last 256 waits.
    Whoever waited least came last, so the hosts' clocks need not agree.

    It counts only your own barriers, and is empty if nobody has come 10 ms late to any of them.
    A slow process that holds the others up in a collective makes a `straggler` event instead.
    """
    recent = _process.member().recent.copy()
    own = [f"{key[:8]}-{count} {seconds:.6f}" for key, count, seconds in recent]
    gathered = _exchange.all_gather(own, processes=processes, timeout=timeout)
    waits = collections.defaultdict(list)
    for process, entries in gathered.items():
        for key, seconds in map(str.split, entries):
            waits[key].append((float(seconds), process))
    delays = dict.fromkeys(gathered, 0.0)
    for (shortest, last), *others in map(sorted, waits.values()):
        if others and others[0][0] - shortest >= _NOISE:
            delays[last] += others[0][0] - shortest
    return dict(sorted(delays.items(), key=lambda item: -item[1])) if any(delays.values()) else {}
