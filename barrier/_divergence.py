"""Finds processes that are blocked at different barriers and wait for each other."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from muster.barrier._responder import Status, Waiting

enabled = True


def detect_divergence(enable: bool) -> None:
    """Switches on or off the early failure of waits that are stuck on each other. It starts on.

    Switch it off if a thread that has never used a barrier or a scope may yet arrive at one.
    No cycle that runs through this process then fails before its timeout.
    """
    global enabled
    enabled = bool(enable)


@dataclasses.dataclass(frozen=True)
class Cycle:
    missing: dict[str, list[int]]  # By the key of each wait in the cycle.
    certain: bool  # False if another thread could still break it.


def find(
    start: str,
    missing: list[int],
    statuses: dict[int, Status],
    ask: Callable[[Iterable[int]], Mapping[int, Status]],
    absentees: Callable[[Waiting], list[int]],
) -> Cycle | None:
    """Follows who waits for whom, from the wait `start`. Adds what it learns to `statuses`.

    Statuses come from different moments, so a wait in one may have ended since. That is why every
    wait is looked up again at the end: if none has been decided by then, all were open at once.

    Args:
        start: The key of a wait.
        missing: The processes that it lacks.
        statuses: Theirs.
        ask: Fetches more statuses.
        absentees: The members that a wait lacks, or none if it has been decided.
    """
    lacks = {start: missing}
    waits: dict[str, Waiting] = {}
    asked = set(missing)
    frontier = set(missing)
    while frontier:
        statuses.update(ask(frontier - asked))
        asked |= frontier
        for process in frontier & statuses.keys():
            waits.update({w["key"]: w for w in statuses[process]["waits"] if w["blocked"]})
        lacks.update({key: absentees(wait) for key, wait in waits.items() if key not in lacks})
        frontier = {process for absent in lacks.values() for process in absent} - asked

    if not _cycle(start, lacks, statuses, certain=False):
        return None
    lacks = {key: absentees(wait) for key, wait in waits.items()}
    for certain in (True, False):
        if keys := _cycle(start, lacks, statuses, certain):
            return Cycle({key: lacks[key] for key in keys}, certain)
    return None


def _cycle(
    start: str, lacks: Mapping[str, list[int]], statuses: Mapping[int, Status], certain: bool
) -> set[str]:
    """The waits on any cycle through `start`."""
    edges: dict[str, set[str]] = {key: set() for key in lacks}
    for key, absent in lacks.items():
        for status in filter(None, map(statuses.get, absent)):
            on_its_way = any(wait["key"] == key for wait in status["waits"])
            if not on_its_way and not (certain and status["may_arrive"]):
                blocked = [
                    w for w in status["waits"] if w["blocked"] and (w["main"] or not certain)
                ]
                edges[key] |= {wait["key"] for wait in blocked}
    return {key for key in _reachable(start, edges) if start in _reachable(key, edges)}


def _reachable(start: str, edges: Mapping[str, set[str]]) -> set[str]:
    seen: set[str] = set()
    frontier = edges.get(start, set())
    while frontier:
        seen |= frontier
        frontier = {target for key in frontier for target in edges.get(key, ())} - seen
    return seen
