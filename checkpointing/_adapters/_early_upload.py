"""Gives Orbax's directory the newest step after a SIGTERM, whatever the trainer's thread is doing.

Orbax's manager cannot do that from a thread. It waits for its peers with device collectives, and
numbers its calls in a way that the trainer's own calls rely on. So this drives Orbax's handlers
itself, and votes between the stages. When to start, and with which steps, is as in the core.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from absl import logging

from muster.barrier import _internal as _barrier
from muster.checkpointing import _session
from muster.checkpointing._adapters import _orbax
from muster.checkpointing._adapters._base_step import BaseTracker
from muster.checkpointing._adapters._orbax import NO_STEP, OrbaxManager
from muster.checkpointing._adapters._ram_step import RamStep
from muster.checkpointing._adapters._steps import RamSteps
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._history import Entry
from muster.runtime import _internal as _runtime

_POLL = 0.5  # In seconds.
_BUSY = -1  # In place of the number of pauses, from a process that is in one.

# Gives a handler and its args for each item of a step, which write it without using a device.
Replay = Callable[[RamStep, dict[str, Any]], Mapping[str, tuple[Any, Any]]]
# Gives the steps in RAM that Orbax's directory lacks, and those of them that must get there even if
# they are not the newest.
Lacking = Callable[[], tuple[Mapping[int, RamStep], list[int]]]


class OrbaxEarlyUpload:
    """It writes only while no process is `paused`, and so all learn of a step at the same pause."""

    def __init__(
        self,
        orbax: OrbaxManager,
        ram: RamSteps,
        tracker: BaseTracker,
        replay: Replay,
        lacking: Lacking,
    ) -> None:
        self._orbax, self._ram, self._tracker = orbax, ram, tracker
        self._replay, self._lacking = replay, lacking
        self._group, self._timeout = (
            ram.manager.early_trigger.group,
            ram.manager.group.store_timeout,
        )
        self._lock, self._pauses, self._attempts = threading.RLock(), 0, 0
        self.written: list[RamStep] = []  # Since the last pause.
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        _barrier.start_thread(self._run, "early upload")

    @contextlib.contextmanager
    def paused(self) -> Iterator[list[RamStep]]:
        """Waits for an upload that is running, and gives the steps written since the last pause."""
        with self._lock:
            written, self.written, self._pauses = self.written, [], self._pauses + 1
            yield written

    def wait(self, timeout: float) -> None:
        """For an upload that is running. It is local."""
        if self._lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            self._lock.release()

    def stop(self) -> None:
        self._stop.put(None)
        self._group.abandon(None)

    def _run(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._stop.get(timeout=_POLL)
            self._ram.manager.early_trigger.poll(lambda: bool(self._missing()[0]), self._round)

    def _missing(self) -> tuple[dict[int, RamStep], list[int]]:
        (steps, owed), done = self._lacking(), max((o.step for o in self.written), default=NO_STEP)
        return {step: own for step, own in steps.items() if step > done}, owed

    def _round(self) -> None:
        self._group.vote("awake", None, int)  # The lock must not be held while a peer is asleep.
        if not self._lock.acquire(blocking=False):
            self._group.vote("pauses", _BUSY, int)
            return
        try:
            if len(self._group.vote("pauses", self._pauses, int)) == 1:
                self._upload()
        finally:
            self._lock.release()

    @_runtime.kept_alive()
    def _upload(self) -> None:
        (steps, owed), manager = self._missing(), self._ram.manager
        known = {e.save.id: e for step, e in manager.committed().items() if step in steps}
        owed_ids = [name for name, entry in known.items() if entry.save.step in owed]
        with manager.reading(known):
            wanted = _session.agree_on_saves(self._group, known, owed_ids)
            try:
                for entry in reversed(wanted):  # Once Orbax has a step, no earlier one counts.
                    self._store(steps[entry.save.step], entry)
            except CheckpointError as error:
                if not self._group.abandoned:
                    logging.error("%s. Trying again.", str(error).rstrip("."))

    def _store(self, ram_step: RamStep, entry: Entry) -> None:
        self._attempts, started, group = self._attempts + 1, time.time(), self._group
        problem = f"Cannot make step {ram_step.step} persistent after a SIGTERM"
        with group.together("begun", problem, self._timeout):
            ram_step, trees = self._ram.trees_for_orbax(ram_step, list(ram_step.items), entry)
            items = self._replay(ram_step, trees)
            writer = self._writer(items, entry)
            temporary = writer.get_temporary_path(self._orbax.path_of(ram_step.step))
            if group.leads:
                self._tracker.vouch(ram_step.step)
                _orbax.run_sync(temporary.create())
        with group.together("written", problem, self._timeout), _orbax.signals_namespace("muster"):
            args = ocp.args.Composite(**{name: args for name, (_, args) in items.items()})
            writer.handler.save(temporary.get(), args=args)
        with group.together("committed", problem, self._timeout):
            if group.leads:
                _orbax.commit(writer, temporary, ram_step.custom_metadata, started)
        self.written = [*self.written, ram_step]

    def _writer(self, items: Mapping[str, tuple[Any, Any]], entry: Entry) -> Any:
        # Once the processes are named, Orbax waits for them at the coordinator, not on devices.
        processes = ocp.options.MultiprocessingOptions(
            active_processes=set(range(jax.process_count())),
            barrier_sync_key_prefix=f"{entry.save.id}-{self._attempts}",
        )
        return self._orbax.checkpointer_for(
            items,
            multiprocessing_options=processes,
            enable_async_checkpointing=False,
            async_options=None,
        )
