"""Keeps several peers, or several requests to a store, busy at once."""

import collections
import contextlib
from collections.abc import Callable, Sequence

from muster.barrier import _threads
from muster.checkpointing._errors import Damage

_MOST_STREAMS = 8


def in_parallel(work: Callable[[int], object], items: Sequence[int]) -> None:
    """Works on several bundles or steps at once. Raises the gravest error."""
    queue = collections.deque(items)
    errors: list[Exception] = []

    def drain() -> None:
        with contextlib.suppress(IndexError):
            while not errors:
                item = queue.popleft()
                try:
                    work(item)
                except Exception as error:
                    errors.append(error)

    # Not an executor, which refuses work once the interpreter has begun to exit.
    threads = [_threads.start(drain, "read") for _ in items[1:_MOST_STREAMS]]
    drain()
    for thread in threads:
        thread.join()
    if errors:
        # Proven damage settles the matter, whatever else could not be reached.
        raise min(errors, key=lambda error: not isinstance(error, Damage))
