"""Sync points that name themselves, over any subset of processes, and that explain a hang."""

from muster.barrier._divergence import detect_divergence
from muster.barrier._errors import BarrierError, BarrierTimeout, Whereabouts
from muster.barrier._exchange import all_gather, broadcast
from muster.barrier._naming import scope
from muster.barrier._timing import WaitTimes, stragglers, wait_times
from muster.barrier._wait import barrier_sync_fn, unique_name, wait, wait_async
from muster.barrier._watchdog import progress, watchdog

__all__ = [
    "BarrierError",
    "BarrierTimeout",
    "WaitTimes",
    "Whereabouts",
    "all_gather",
    "barrier_sync_fn",
    "broadcast",
    "detect_divergence",
    "progress",
    "scope",
    "stragglers",
    "unique_name",
    "wait",
    "wait_async",
    "wait_times",
    "watchdog",
]
