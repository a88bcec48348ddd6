"""Catches the hangs that are not at a barrier. The process's monitor keeps the time."""

import contextlib
import threading
import time
from collections.abc import Iterator

from muster.runtime import _internal as _runtime
from muster.runtime._internal import progress_page

_lock = threading.RLock()
_blocks: dict[object, tuple[float, bool]] = {}  # The open ones, outermost first.


def progress(step: int) -> None:
    """Says that this process has finished a step. It is local, and costs under a microsecond.

    `CheckpointManager.save` calls it for you.
    """
    progress_page.step = step if type(step) is int else _runtime.check_integer("step", step)
    progress_page.progressed = time.monotonic()


@contextlib.contextmanager
def watchdog(timeout: float, *, exit: bool = True) -> Iterator[None]:
    """Reports where every process is, and ends the job, when `progress` stops for too long.

    ```python
    with barrier.watchdog(timeout=600):
        for step in range(steps):
            ...
            barrier.progress(step)
    ```

    Every process enters it. Blocks nest, the innermost rules, and the clock starts again when one
    begins or ends.

    Args:
        timeout: The seconds that may pass without progress.
        exit: Whether every process then exits, with status 124. Otherwise it only reports.
    """
    timeout, block = _runtime.check_seconds("timeout", timeout), object()
    _runtime.start_monitor()
    try:
        with _lock:
            _blocks[block] = timeout, bool(exit)
            _publish()
        yield
    finally:
        with _lock:
            _blocks.pop(block, None)
            _publish()


def _publish() -> None:
    limits = [*reversed(_blocks.values())]
    innermost = limits[0][0] if limits else 0
    progress_page.changed = time.monotonic()
    progress_page.report_after = innermost
    progress_page.end_after = next((max(timeout, innermost) for timeout, ends in limits if ends), 0)


_runtime.on("forked", "watchdog")(_blocks.clear)
_runtime.start_monitor_for_launcher()
