"""Turns what the missing processes said into facts and a short message. Pure functions."""

import collections
from collections.abc import Iterable, Mapping

from muster.barrier._errors import State, Whereabouts
from muster.barrier._responder import Departure, Status
from muster.runtime._internal import describe_hosts, describe_processes

_MOST_GROUPS = 8

_PLURALS = {"is": "are", "does": "do"}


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
    if len(ordered) > _MOST_GROUPS:
        ordered.insert(_MOST_GROUPS - 1, ordered.pop())  # Keep the largest group in it too.
    lines = [_line(group, whereabouts) for group in ordered[:_MOST_GROUPS]]
    if rest := [process for group in ordered[_MOST_GROUPS:] for process in group]:
        lines.append(f"{describe_processes(rest)}: elsewhere, see the exception's .whereabouts")
    return "".join(f"\n  {line}" for line in lines)


def _line(group: list[int], whereabouts: Mapping[int, Whereabouts]) -> str:
    places = [whereabouts[process] for process in group]
    hosts = describe_hosts(place.host or "unknown host" for place in places)
    verb, space, rest = places[0].detail.partition(" ")
    if len(group) > 1:
        verb = _PLURALS.get(verb, verb)
    line = f"{describe_processes(group)} ({hosts}) {verb}{space}{rest}"
    if waited := [place.seconds for place in places if place.seconds is not None]:
        line += f", for {max(waited):.0f} s"
    return line
