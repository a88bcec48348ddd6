"""Samples whether the main thread works or waits, so that the hub can name a slow process.

Every process has the same step time, since collectives make the others wait for the slowest. What
tells them apart is that the slow one is in its own code meanwhile, and the others are in JAX's.
"""

import collections
import contextlib
import functools
import os
import random
import re
import sys
import threading
import time
import types
from typing import Literal, NamedTuple

import jax

from muster.runtime import _jax
from muster.runtime._monitor import Batch, ProgressPage, is_library, is_musters, ping_seconds

_PERIOD = 0.1  # Seconds, on average. It varies, so that it cannot fall in step with the loop.
_GLANCE = 0.0005  # Seconds in which a main thread that only waits for the GIL shows that it runs.
_FEWEST_STEPS, _MOST_SAMPLES = 6, 10_000  # In a batch.
_UNUSUAL = 1.5  # A step that takes this many times the median has had extra work, such as logging.
_FUTEX = {"x86_64": b"202", "ppc64le": b"221"}.get(os.uname().machine, b"98")
_WAITS_FOR_PEERS = re.compile(r"/(jax|numpy|orbax)/")


class _Stretch(NamedTuple):
    """From one sample that saw a new step to the next."""

    seconds: float  # For each step.
    steps: int
    places: list[str | None]  # Where each sample found it working.


class Sampler:
    """For one background thread."""

    def __init__(self, progress_page: ProgressPage) -> None:
        self._page, main, self._random = progress_page, threading.main_thread(), random.Random()
        self._thread = main.ident or 0
        self._clock = time.pthread_getcpuclockid(self._thread)
        self._call = f"/proc/self/task/{main.native_id}/syscall"
        self._seen, self._worked = (0, 0.0), time.monotonic()
        self._places: list[str | None] = []
        self._stretches: list[_Stretch] = []

    def pause(self) -> float:
        return _PERIOD * self._random.uniform(0.5, 1.5)

    def sample(self, processes: int) -> Batch | None:
        (step, since), self._seen = self._seen, (self._page.step, self._page.progressed)
        place, now, page = self._working_place(), time.monotonic(), self._page
        if place or page.pauses or page.last_uploads or since != self._seen[1]:
            self._worked = now
        page.waiting = now - self._worked
        if not since or page.pauses:
            self._places = []
            return None
        if since != self._seen[1]:
            if (steps := self._seen[0] - step) > 0:
                seconds = (self._seen[1] - since) / steps
                self._stretches.append(_Stretch(seconds, steps, self._places))
            self._places = []
        if len(self._places) < _MOST_SAMPLES:
            self._places.append(place)
        steps = sum(stretch.steps for stretch in self._stretches)
        seconds = sum(stretch.steps * stretch.seconds for stretch in self._stretches)
        if steps < _FEWEST_STEPS or seconds < 1.5 * ping_seconds(processes):
            return None
        stretches, self._stretches = self._stretches, []
        return _summary(stretches, steps, seconds)

    def _working_place(self) -> str | None:
        used = time.clock_gettime_ns(self._clock)
        time.sleep(_GLANCE)
        frame = sys._current_frames().get(self._thread)
        call = b"running"
        if time.clock_gettime_ns(self._clock) == used:
            with contextlib.suppress(OSError), open(self._call, "rb", buffering=0) as file:
                call = file.read(16).split()[0]
        return _place(frame, call)


@functools.lru_cache(maxsize=1024)
def _kind(path: str) -> Literal["own", "muster", "peers", "library"]:
    if is_musters(path):
        return "own" if path.endswith("training/_feeds.py") else "muster"
    return ("peers" if _WAITS_FOR_PEERS.search(path) else "library") if is_library(path) else "own"


def _place(frame: types.FrameType | None, call: bytes) -> str | None:
    """The innermost frame of the user's own code, or None if it waits for JAX or for Muster."""
    frames, kinds = [], list[str]()
    while frame and "own" not in kinds and "_bootstrap" not in frame.f_code.co_filename:
        frames.append(frame)
        kinds.append(_kind(frame.f_code.co_filename))
        frame = frame.f_back
    # A jitted function has no frame, and waits on a futex. So does a queue, but in `threading`.
    is_waiting = kinds[:1] == ["peers"] if call != _FUTEX else kinds[:1] != ["library"]
    if not kinds or "muster" in kinds or (is_waiting and call != b"running"):
        return None
    # An installed trainer has no code that looks like its own, and nor has a data library.
    is_named = kinds[-1] == "own" and not frames[-1].f_code.co_filename.endswith("_feeds.py")
    shown = frames[-1] if is_named else frames[0]
    code = shown.f_code
    return f"{os.path.basename(code.co_filename)}:{shown.f_lineno} in {code.co_name}"


def _summary(stretches: list[_Stretch], steps: int, seconds: float) -> Batch:
    counted = 0
    for median in sorted(stretches, key=lambda stretch: stretch.seconds):
        if 2 * (counted := counted + median.steps) >= steps:
            break
    usual = (s for s in stretches if s.seconds <= _UNUSUAL * median.seconds)
    places = collections.Counter(place for s in usual for place in s.places if place)
    samples = sum(len(stretch.places) for stretch in stretches)
    is_on_cpu = _jax.backend_started() and jax.default_backend() == "cpu"
    most = dict(places.most_common(3))
    return Batch(samples, places.total(), most, seconds / steps, 0.0 if is_on_cpu else None)
