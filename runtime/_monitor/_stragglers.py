"""Decides which process holds the others up. Pure functions, and the batches that they judge."""

import collections
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_FEW, _MANY = 3, 12  # Batches. A plain case shows in a few, and a slight one in many.
_LEAST_EXCESS = 0.15  # As a share of the time.
_SIGMAS = 5.0  # Or sampling alone would raise an alarm in a month.
_DEVICE_RATIO, _DEVICE_EXCESS, _DEVICE_BATCHES = 1.3, 0.05, 6


class Batch(NamedTuple):
    """Samples of a process's main thread, over a few steps and seconds."""

    samples: int
    working: int
    places: dict[str, int]  # The commonest, of those that found it working.
    step_seconds: float
    device: float | None  # The CPU time of XLA's threads, as a share. None on an accelerator.


class Straggler(NamedTuple):
    process: int
    text: str | None  # None if it has recovered.


def _share(batches: Sequence[Batch]) -> float:
    return sum(b.working for b in batches) / max(1, sum(b.samples for b in batches))


def _usual(values: Mapping[int, float]) -> float:
    """That of a healthy process, so of two the lower."""
    return statistics.median_low(values.values())


class Stragglers:
    def __init__(self, size: int) -> None:
        self._size, self._slow, self._fresh = size, set[int](), set[int]()
        self._batches: dict[int, list[Batch]] = collections.defaultdict(list)

    def add(self, process: int, batch: Batch) -> list[Straggler]:
        """Returns what is new. It judges once every process has sent another batch."""
        self._batches[process] = [*self._batches[process][1 - _MANY :], batch]
        self._fresh.add(process)
        if len(self._fresh) < self._size:
            return []
        self._fresh.clear()
        slow = dict([*self._slow_devices(), *self._slow_hosts(_MANY), *self._slow_hosts(_FEW)])
        news = [Straggler(p, text) for p, text in slow.items() if p not in self._slow]
        recovered = self._slow.difference(slow).intersection(self._plainly_healthy())
        self._slow = (self._slow | slow.keys()) - recovered
        return news + [Straggler(p, None) for p in sorted(recovered)]

    def _slow_hosts(self, count: int) -> Iterator[tuple[int, str]]:
        recent = {p: batches[-count:] for p, batches in self._batches.items()}
        usual = _usual({p: _share(batches) for p, batches in recent.items()})
        for process, batches in recent.items():
            share, samples = _share(batches), sum(batch.samples for batch in batches)
            mean = (share + usual) / 2
            noise = math.sqrt(2 * mean * (1 - mean) / max(1, samples))
            is_steady = all(_share([b]) > usual + _LEAST_EXCESS / 2 for b in batches[-_FEW:])
            extra, step = share - usual, batches[-1].step_seconds
            if len(batches) >= _FEW and is_steady and extra >= max(_LEAST_EXCESS, _SIGMAS * noise):
                text = f"it spends {extra * step:.2g} s of each {step:.2g} s step"
                yield process, f"{text} at {_odd_place(process, recent)}, while they wait"

    def _devices(self) -> dict[int, list[float]]:
        return {
            process: [batch.device or 0 for batch in batches[-_DEVICE_BATCHES:]]
            for process, batches in self._batches.items()
        }

    def _slow_devices(self) -> Iterator[tuple[int, str]]:
        devices = self._devices()
        usual = _usual({process: statistics.fmean(own) for process, own in devices.items()})
        for process, own in devices.items() if usual else ():
            least = max(_DEVICE_RATIO * usual, usual + _DEVICE_EXCESS)
            if len(own) == _DEVICE_BATCHES and min(own) >= least:
                ratio = statistics.fmean(own) / usual
                yield process, f"its devices compute for {ratio:.1f} times as long as theirs"

    def _plainly_healthy(self) -> Iterator[int]:
        shares = {p: _share(batches[-2 * _FEW :]) for p, batches in self._batches.items()}
        devices = {process: statistics.fmean(own) for process, own in self._devices().items()}
        host, device = _usual(shares) + _LEAST_EXCESS / 3, _usual(devices) + _DEVICE_EXCESS / 2
        return (p for p in shares if shares[p] <= host and devices[p] <= device)


def _odd_place(process: int, recent: Mapping[int, Sequence[Batch]]) -> str:
    """Where it is found more often than the others are."""
    counts: dict[str, float] = collections.defaultdict(float)
    for other, batches in recent.items():
        for place, count in (pair for batch in batches for pair in batch.places.items()):
            counts[place] += count if other == process else -count / (len(recent) - 1)
    return max(counts, key=counts.__getitem__)
