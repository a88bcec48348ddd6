"""`follow`: the steps of a live run, as they appear."""

import contextlib
import math
import os
import queue
import time
from collections.abc import Iterator, Mapping
from typing import Any

from absl import logging

from muster.barrier import _internal as _barrier
from muster.checkpointing import _history
from muster.checkpointing._base import CheckpointError, Restored, Unreachable
from muster.checkpointing._layout import MatchOptions
from muster.checkpointing._offline._archive import Gone
from muster.checkpointing._offline._finder import Found, StepFinder
from muster.checkpointing._offline._readers import Readers
from muster.checkpointing._store import Claim, Closed, Notes
from muster.runtime import _internal as _runtime
from muster.runtime._internal import printable

# All in seconds.
LEASE = 120.0  # A claim lasts this long. It allows for clocks that are a minute apart.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class _Claimant:
    """Tells the job's retention which steps to spare, for as long as this process lives."""

    def __init__(self, finder: StepFinder, start: int) -> None:
        self._notes, self._name, self._start = Notes(finder.store), _history.new_id(), start
        self._done: list[str] = []
        self._pid, self._warned = os.getpid(), False
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._write()
        self._thread = _barrier.start_thread(self._renew, "claim")

    def _write(self) -> None:
        try:
            self._notes.write(self._name, Claim(time.time() + LEASE, self._start, self._done))
        except CheckpointError as error:
            if not self._warned:
                logging.warning("Retention may delete steps before they are read: %s", error)
            self._warned = True

    def _renew(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._stop.get(timeout=LEASE / 10)
            self._write()

    def release(self, done: set[str]) -> None:
        if done - set(self._done):
            self._done = sorted(done)
            self._write()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._stop.put(None)
            self._thread.join(LEASE / 10)
            with contextlib.suppress(CheckpointError):
                self._notes.remove(Claim, self._name)


class _Watcher:
    """What the first of the readers knows."""

    def __init__(self, finder: StepFinder, start: int) -> None:
        self.finder, self._start = finder, start
        self._done: set[str] = set()
        self._last = ""  # The id of the save that was found last.
        self._claimant: _Claimant | None = None
        self._warned: set[str] = set()

    def next(self) -> Found | bool:
        """The next step, or else whether the run has ended."""
        try:
            return self._look()
        except Unreachable as error:
            self._warn(f"Cannot look for new steps, for now: {error}")
            return False

    def _look(self) -> Found | bool:
        finder, record = self.finder, self.finder.check_run()
        if record:  # Otherwise nobody would read a claim, and the path may be a mistake.
            self._claimant = self._claimant or _Claimant(finder, self._start)
            self._claimant.release(self._done)
        # The job writes this note after its last step, so look for the note first.
        closed = bool(record and Notes(finder.store).read(Closed, record.timeline.id))
        steps = finder.steps(record)
        if not record and not steps:
            self._warn(f"Waiting for a run to start in {finder.store.root}, which has none.")
        if steps:  # An empty listing may come from a lost mount.
            self._done &= {step.save.id for step in steps if step.save}
        for step in steps:
            if step.number >= self._start and not step.save:
                self._warn(f"Skipping step {step.number}: {step.damage}.")
            elif step.number >= self._start and step.save and step.save.id not in self._done:
                self._done.add(step.save.id)
                self._last = step.save.id
                return finder.found(step)
        return closed

    def look_again(self) -> None:
        """The last step has vanished. It may only have moved, as another save took its place."""
        self._done.discard(self._last)
        self.finder.directory.forget()

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logging.warning("%s", printable(text))

    def close(self) -> None:
        if self._claimant:
            self._claimant.close()


def follow(
    directory: str | os.PathLike[str],
    target: Any = None,
    *,
    timeout: float | None = None,
    start: int = 0,
    partial: bool = False,
    rename: Mapping[str, str | None] | None = None,
    cast: bool = False,
    keep_missing: bool = False,
) -> Iterator[Restored]:
    """Yields each persistent step of a run in order, as it appears.

    ```python
    for restored in follow("gs://bucket/run", {"params": params}, partial=True):
        evaluate(restored.step, restored.state["params"])
    ```

    Retention spares a step until this asks for the next, or its process has died. It ends after the
    last step of a run that has closed with no preemption. The other arguments are those of `load`.

    Args:
        timeout: Seconds to wait for the next step, before it raises `TimeoutError`.
        start: Skips the steps before this one.
    """
    patience = math.inf if timeout is None else _runtime.check_seconds("timeout", timeout)
    watcher = _Watcher(StepFinder(directory), _runtime.check_integer("start", start, 0))
    readers = Readers(target, MatchOptions(bool(partial), rename, bool(cast), bool(keep_missing)))
    return _follow(watcher, readers, patience)


def _follow(watcher: _Watcher, readers: Readers, patience: float) -> Iterator[Restored]:
    with contextlib.closing(watcher):
        while True:
            with _runtime.watchdog_paused():
                if not (found := _wait_for_step(watcher, readers, patience)):
                    return
                try:
                    restored = [readers.read(found)]
                except Gone as error:
                    logging.warning("%s Going on with the next step.", error)
                    watcher.look_again()
                    continue
            yield restored.pop()  # Holds no reference, or the next step would double the memory.


def _wait_for_step(watcher: _Watcher, readers: Readers, patience: float) -> Found | None:
    """None once the run has ended."""
    deadline, pause = time.monotonic() + patience, _FIRST_PAUSE

    def look() -> tuple[Found | bool, bool]:
        return watcher.next(), time.monotonic() >= deadline

    while True:
        news, is_late = readers.lead(look, tuple[Found | bool, bool])
        if news:
            return None if news is True else news
        if is_late:
            root = printable(watcher.finder.store.root)
            raise TimeoutError(f"No new step has appeared in {root} for {patience:g} s.")
        time.sleep(max(_FIRST_PAUSE, min(pause, deadline - time.monotonic())))
        pause = min(1.5 * pause, _LONGEST_PAUSE)
