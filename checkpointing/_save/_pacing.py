"""Picks the interval for `max_overhead` from the measured costs of steps and saves."""

import collections
import math
import os
import statistics
import time

import psutil

_WINDOW = 5
_GROWTH = 1.05  # Proposals lie on a geometric scale, so that a vote has few distinct ballots.
# A save also slows the next step, by evicting its caches. No timer here sees that, so add a margin.
_MARGIN = 1.15


def interval_for(budget: float, save_seconds: float, step_seconds: float) -> float:
    """The mean number of steps between two saves."""
    needed = _MARGIN * save_seconds / (budget * max(step_seconds, 1e-9))
    return 1 if needed <= 1 else float(_GROWTH ** math.ceil(math.log(needed, _GROWTH)))


def _idle_seconds() -> float:
    """So far, and on average over the cores that this process may use."""
    cores = psutil.cpu_times(percpu=True)
    own = [cores[core] for core in os.sched_getaffinity(0) if core < len(cores)]
    return statistics.fmean(core.idle for core in own or cores)


class Pacer:
    def __init__(self, budget: float | None) -> None:
        self.budget = budget
        self.interval = 1.0  # The one that the processes last agreed on.
        # What the last save cost after it had returned. Its CPU seconds come out of the training's
        # as far as the cores are busy, and the next step waits for the copy from the devices.
        self.background = self.stall = 0.0
        self._saves: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._steps: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._last: tuple[int, float, float] | None = None

    def observe(self, step: int, blocked: float, is_typical: bool) -> None:
        """Notes a save that has just returned.

        Args:
            step: Its step.
            blocked: The seconds for which it held up the caller.
            is_typical: False if it had to set up a slot, unlike later saves.
        """
        last, self._last = self._last, (step, now := time.perf_counter(), idle := _idle_seconds())
        if last and step > last[0]:
            busy = min(1, max(0, 1 - (idle - last[2]) / (now - last[1])))
            hidden = self.stall + busy * self.background
            self._steps.append((now - last[1] - blocked) / (step - last[0]))
            self._saves.extend([blocked + hidden] * is_typical)

    def proposal(self) -> float | None:
        if not self.budget or not self._saves:
            return None
        # A pause for evaluation must not pass for slow steps, but faster steps must count at once.
        step_seconds = min(statistics.median(self._steps), self._steps[-1])
        return interval_for(self.budget, statistics.fmean(self._saves), step_seconds)
