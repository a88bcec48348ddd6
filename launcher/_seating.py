"""Which host gets which seat of an attempt. Pure functions."""

import collections
import re
from collections.abc import Collection, Iterable, Sequence

from muster.launcher._records import Host, Seat


def seat_of(members: Sequence[Host], number: int) -> Seat:
    """Hosts form a ring, in which each watches the two beside it."""
    beside = {(number + step) % len(members) for step in (-1, 1)} - {number}
    return Seat(number, tuple((other, members[other]) for other in sorted(beside)))


def seating(before: Sequence[Host], present: Collection[Host], most: int) -> tuple[Host, ...]:
    """Hosts keep their seats where they can, since their RAM holds those seats' shards."""
    by_name = collections.defaultdict(list)
    for host in sorted(set(present) - set(before), key=natural, reverse=True):
        by_name[host.name].append(host)
    here = set(present)
    # A launcher that was started again on the same host inherits the seat.
    seats = [h if h in here else by_name[h.name].pop() if by_name[h.name] else None for h in before]
    size = min(len(here), most)
    newcomers = sorted((host for hosts in by_name.values() for host in hosts), key=natural)
    waiting = iter([*filter(None, seats[size:]), *newcomers])
    return tuple(host or next(waiting) for host in (seats + [None] * size)[:size])


def natural(host: Host) -> tuple[list[str], str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", host.name)], host.id


def usable(ready: Iterable[Host], aside: Sequence[str], least: int) -> list[Host]:
    """Hosts that were set aside are used only if the job could not run without them."""
    ranked = sorted(ready, key=lambda host: aside.index(host.name) if host.name in aside else -1)
    return ranked[: max(least, sum(host.name not in aside for host in ranked))]
