"""Keeps several peers, cores or requests to a store busy at once."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from muster.barrier import _internal as _barrier
from muster.checkpointing._base._errors import Damage

_MOST_STREAMS = 8

T = TypeVar("T")
U = TypeVar("U")


def copying_threads() -> int:
    """How many threads may copy and checksum at once. One core cannot use a host's memory fully."""
    return max(1, min(_MOST_STREAMS, len(os.sched_getaffinity(0)) // 2))


def in_parallel(
    work: Callable[[T], object], items: Sequence[T], threads: int = _MOST_STREAMS
) -> None:
    """Works on several items at once.

    If some fail, raises `Damage` in preference to other errors.
    """
    # One proof of damage is enough to fall back, even if other copies were unreachable.
    _barrier.in_parallel(work, items, threads, lambda error: not isinstance(error, Damage))


def in_parallel_then_in_order(
    fetch: Callable[[T], U], consume: Callable[[T, U], object], items: Sequence[T], threads: int
) -> None:
    """Each thread fetches an item, and consumes it once all the earlier ones have been."""
    turns = [threading.Lock() for _ in items]
    for turn in turns:
        turn.acquire()
    consumed = 0

    def work(number: int) -> None:
        nonlocal consumed
        try:
            fetched = fetch(items[number])
            if number:
                turns[number - 1].acquire()
            if consumed == number:  # Otherwise an earlier one has failed, and raises.
                consume(items[number], fetched)
                consumed += 1
        finally:
            turns[number].release()

    in_parallel(work, range(len(items)), threads)
