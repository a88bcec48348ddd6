"""The report of a failed wait: where the missing processes are. All read it, so it stays small.

One member words the message for all. The whereabouts of each missing process come with it while
they are short. Longer ones stay at the coordinator, for the members that look at them.
"""

import collections
import functools
import json
import secrets
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
from absl import logging

from muster.barrier._errors import State, Whereabouts
from muster.barrier._responder import Departure, Status
from muster.runtime import _internal as _runtime
from muster.runtime._internal import describe_group, describe_groups

LONGEST_ENCLOSURE = 4096  # Bytes.


def locate(
    family: str,
    missing: Iterable[int],
    statuses: Mapping[int, Status],
    departures: Mapping[int, Departure],
    hosts: Mapping[int, str],
) -> dict[int, Whereabouts]:
    found = {}
    for process in missing:
        if gone := departures.get(process):
            state: State = "raised" if gone["raised"] else "exited"
            found[process] = Whereabouts(state, gone["host"], gone["reason"])
        elif process in statuses:
            found[process] = _from_status(family, statuses[process])
        else:
            detail = "does not answer: dead, frozen, or yet to import muster.barrier"
            found[process] = Whereabouts("silent", hosts.get(process), detail)
    return found


def _from_status(family: str, status: Status) -> Whereabouts:
    same = [wait for wait in status["waits"] if wait["family"] == family]
    blocked = [wait for wait in status["waits"] if wait["main"]]
    if not same and not blocked:
        detail = f"is not at a barrier; main thread: {', called from '.join(status['frames'])}"
        return Whereabouts("running", status["host"], detail, frames=tuple(status["frames"]))
    wait = (same or blocked)[0]
    state: State = "same_barrier" if same else "other_barrier"
    where = "at this barrier with another count or other members:" if same else "waiting at"
    detail = f"is {where} {wait['place']}"
    return Whereabouts(
        state, status["host"], detail, wait["label"], wait["seconds"], (wait["line"],)
    )


def describe(whereabouts: Mapping[int, Whereabouts]) -> str:
    """One indented line for each group of processes in the same state, rarest first."""
    groups: dict[str, list[int]] = collections.defaultdict(list)
    for process, place in sorted(whereabouts.items()):
        groups[place.detail].append(process)
    # Dead processes and small groups are the likely cause, so list them before the report is cut.
    ordered = sorted(
        groups.values(),
        key=lambda group: (whereabouts[group[0]].state not in ("raised", "silent"), len(group)),
    )
    describe = functools.partial(_line, whereabouts=whereabouts)
    lines = describe_groups(ordered, describe, "elsewhere, see the exception's .whereabouts")
    return "".join(f"\n  {line}" for line in lines)


def _line(group: list[int], whereabouts: Mapping[int, Whereabouts]) -> str:
    places = [whereabouts[process] for process in group]
    line = describe_group(group, (p.host or "unknown host" for p in places), places[0].detail)
    if waited := [place.seconds for place in places if place.seconds is not None]:
        line += f", for {max(waited):.0f} s"
    return line


class Report(msgspec.Struct, frozen=True):
    """Where the missing processes are."""

    lines: str = ""
    enclosed: bytes = b""  # Their whereabouts,
    key: str = ""  # or else the key that holds them.


class Failure(msgspec.Struct, frozen=True):
    cause: str
    timed_out: bool
    missing: bytes  # From `pack_processes`.
    report: Report | None  # None if it is yet to come.


def pack_processes(processes: Collection[int]) -> bytes:
    """A bit for each process, compressed: some dozens of bytes, unless they lie at random."""
    bits = np.zeros(max(processes, default=0) + 1, bool)
    bits[list(processes)] = True
    return zlib.compress(np.packbits(bits).tobytes())


def unpack_processes(data: bytes) -> tuple[int, ...]:
    bits = np.unpackbits(np.frombuffer(zlib.decompress(data), np.uint8))
    return tuple(np.flatnonzero(bits).tolist())


def write(coordinator: _runtime.Coordinator, whereabouts: Mapping[int, Whereabouts]) -> Report:
    lines, data = describe(whereabouts), _pack(whereabouts)
    if len(data) <= LONGEST_ENCLOSURE:
        return Report(lines, enclosed=data)
    # Not in the roll, which is deleted while members still hold their errors.
    key = f"muster/whereabouts/{secrets.token_hex(8)}"
    coordinator.set(key, data)
    return Report(lines, key=key)


def read(coordinator: _runtime.Coordinator, report: Report) -> dict[int, Whereabouts]:
    try:
        data = coordinator.get(report.key, 0) if report.key else report.enclosed
    except _runtime.ServiceError as error:
        logging.warning("The whereabouts went with the coordination service: %s", error)
        return {}
    return _unpack(data) if data else {}


def _pack(whereabouts: Mapping[int, Whereabouts]) -> bytes:
    """Says each distinct place once."""
    groups: dict[tuple[Any, ...], list[Any]] = {}
    for process, place in whereabouts.items():
        shared = place.state, place.detail, place.barrier, place.frames
        seconds = None if place.seconds is None else round(place.seconds, 1)
        groups.setdefault(shared, []).append((process, place.host, seconds))
    return zlib.compress(json.dumps(list(groups.items())).encode())


def _unpack(data: bytes) -> dict[int, Whereabouts]:
    return {
        process: Whereabouts(state, host, detail, barrier, seconds, tuple(frames))
        for (state, detail, barrier, frames), members in json.loads(zlib.decompress(data))
        for process, host, seconds in members
    }
