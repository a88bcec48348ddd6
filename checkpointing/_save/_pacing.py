"""Picks the interval for `max_overhead` from the measured costs of steps and saves."""

import collections
import math
import statistics
import time

_WINDOW = 5
_GROWTH = 1.25  # Proposals lie on a geometric scale, so that a vote has few distinct ballots.
# A save also slows the next step, by evicting its caches. No timer here sees that, so add a margin.
_MARGIN = 1.25


def interval_for(budget: float, save_seconds: float, step_seconds: float) -> int:
    needed = _MARGIN * save_seconds / (budget * max(step_seconds, 1e-9))
    return 1 if needed <= 1 else math.ceil(_GROWTH ** math.ceil(math.log(needed, _GROWTH)))


class Pacer:
    def __init__(self, budget: float | None) -> None:
        self.budget = budget
        self.interval = 1  # The one that the processes last agreed on.
        # What the last save cost after it had returned: its CPU seconds, which may come out of the
        # training's share, and the copy from the devices, for which the next step has to wait.
        self.background = 0.0
        self._saves: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._steps: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._last: tuple[int, float] | None = None

    def observe(self, step: int, blocked: float, cost: float | None) -> None:
        """Notes a save that has just returned.

        Args:
            step: Its step.
            blocked: The seconds for which it held up the caller.
            cost: Those, and `background`. None if it had to set up a slot, unlike later saves.
        """
        now = time.perf_counter()
        if self._last and step > self._last[0]:
            self._steps.append((now - self._last[1] - blocked) / (step - self._last[0]))
        self._last = step, now
        if cost is not None:
            self._saves.append(cost)

    def proposal(self) -> int | None:
        if not self.budget or not self._saves or not self._steps:
            return None
        # A pause for evaluation must not pass for slow steps, but faster steps must count at once.
        step_seconds = min(statistics.median(self._steps), self._steps[-1])
        return interval_for(self.budget, statistics.fmean(self._saves), step_seconds)
