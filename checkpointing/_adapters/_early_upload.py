"""Gives Orbax's directory the newest step after a SIGTERM, whatever the trainer's thread is doing.

Orbax's manager cannot do that from a thread. It waits for its peers with device collectives, and
numbers its calls in a way that the trainer's own calls rely on. So this drives Orbax's handlers
itself, and votes between the stages.
"""

import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp
from absl import logging

from muster import barrier
from muster.barrier import _internal as _barrier
from muster.checkpointing._adapters import _orbax
from muster.checkpointing._adapters._base_step import BaseTracker
from muster.checkpointing._adapters._ram_step import RamStep
from muster.checkpointing._adapters._steps import RamSteps
from muster.checkpointing._base import CheckpointError, CheckpointManagerOptions
from muster.checkpointing._history import Entry
from muster.runtime import _internal as _runtime

# Both in seconds.
_POLL = 0.5
_PATIENCE = 3.0  # What the loop gets to reach the agreed step.

# Gives a handler and its args for each item of a step, which write it without using a device.
Replay = Callable[[RamStep, dict[str, Any]], Mapping[str, tuple[Any, Any]]]


class Lacking(NamedTuple):
    """The steps in RAM that Orbax's directory lacks."""

    steps: list[RamStep]
    owed: list[int]  # Those that must get there, even if they are not the newest.


class OrbaxEarlyUpload:
    """It writes only while no process is `paused`, and so all learn of a step at the same pause."""

    def __init__(
        self,
        orbax: Any,
        ram: RamSteps,
        tracker: BaseTracker,
        options: CheckpointManagerOptions,
        replay: Replay,
        lacking: Callable[[], Lacking | None],
    ) -> None:
        """`lacking` gives None once the loop has dealt with the SIGTERM itself."""
        self._orbax, self._ram, self._tracker, self._replay = orbax, ram, tracker, replay
        self._lacking, self._timeout = lacking, options.timeout + options.persistent.timeout
        self._name = barrier.unique_name("muster.checkpointing rescue")
        self._scope = (*_barrier.current_scope.get(), self._name)
        self._lock, self._pauses, self._attempts = threading.RLock(), 0, 0
        self.written: list[RamStep] = []  # Since the last pause.
        self._has_begun = False
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        _barrier.start_thread(self._run, "rescue")

    @contextlib.contextmanager
    def paused(self) -> Iterator[list[RamStep]]:
        """Waits for a rescue that is running, and gives the steps written since the last pause."""
        with self._lock:
            written, self.written, self._pauses = self.written, [], self._pauses + 1
            yield written

    def stop(self) -> None:
        self._stop.put(None)
        if self._has_begun:
            _barrier.abandon_scope(self._scope, None)

    def _sleep(self, seconds: float) -> bool:
        """False if it is to stop."""
        try:
            self._stop.get(timeout=seconds)
        except queue.Empty:
            return True
        return False

    def _is_called_for(self) -> bool:
        """A process that is stuck in C cannot pass a SIGTERM on to JAX, so it sets a key."""
        is_called_for = self._ram.manager.has_news(ask_jax=jax.process_index() == 0)
        with contextlib.suppress(_runtime.ServiceError):
            if coordinator := _runtime.coordinator():
                key = f"muster/rescue/{_barrier.digest(self._scope)}"
                if is_called_for:
                    coordinator.set(key, b"")
                return coordinator.get(key, 0) is not None
        return is_called_for

    def _run(self) -> None:
        while not self._is_called_for():
            if not self._sleep(_POLL):
                return
        self._has_begun = True
        # A barrier fails once a peer has closed its manager or died. Neither leaves work to do.
        with _barrier.scope_at(self._scope), contextlib.suppress(barrier.BarrierError):
            while self._sleep(_PATIENCE) and self._round():
                pass

    def _vote(self, ballot: Any) -> list[tuple[int, Any]]:
        return _barrier.vote(ballot, "rescue", self._timeout)

    def _round(self) -> bool:
        """Returns whether to go on."""
        self._vote(None)  # The lock must not be held while a peer is still asleep.
        if not self._lock.acquire(blocking=False):
            self._vote({"pauses": None})
            return True
        try:
            if (lacking := self._lacking()) is None:
                ballots = self._vote({"pauses": self._pauses})
                return len(ballots) > 1
            committed = self._ram.manager.committed()
            done = max((ram_step.step for ram_step in self.written), default=-1)
            own = {h.step: h for h in lacking.steps if h.step in committed and h.step > done}
            saves = sorted((step, committed[step].save.id) for step in own)
            with self._ram.manager.reading([name for _, name in saves]):
                shared = self._agree_on(saves)
                for step in (step for step in shared if step in (*lacking.owed, shared[-1])):
                    self._store(own[step], committed[step])
            return True
        except CheckpointError as error:
            logging.error("%s. Trying again.", str(error).rstrip("."))
            return True
        finally:
            self._lock.release()

    def _agree_on(self, saves: list[tuple[int, str]]) -> list[int]:
        """The steps of the saves that every process has. Empty if their pauses differ."""
        ballots = [cast for _, cast in self._vote({"pauses": self._pauses, "saves": saves})]
        if any(ballot["pauses"] != self._pauses for ballot in ballots):
            return []
        return [s[0] for s in saves if all(list(s) in b.get("saves", ()) for b in ballots)]

    @_runtime.kept_alive()
    def _store(self, ram_step: RamStep, entry: Entry) -> None:
        self._attempts, started = self._attempts + 1, time.time()
        orbax, problem = self._orbax, f"Cannot make step {ram_step.step} persistent after a SIGTERM"
        with self._together(problem):
            ram_step, trees = self._ram.trees_for_orbax(ram_step, list(ram_step.items), entry)
            writer, args = self._writer(self._replay(ram_step, trees))
            path = orbax._get_write_step_directory(ram_step.step, orbax.directory)
            temporary = writer.get_temporary_path(path)
            if is_first := jax.process_index() == 0:
                self._tracker.vouch(ram_step.step)
                _orbax.run_sync(temporary.create())
        with self._together(problem), _orbax.signals_namespace("muster"):
            writer.handler.save(temporary.get(), args=args)
        with self._together(problem):
            if is_first:
                writer._save_step_metadata(temporary.get(), ram_step.custom_metadata)
                writer.handler.finalize(temporary.get())
                _orbax.run_sync(_orbax.commit(temporary, checkpoint_start_time=started))
        self.written = [*self.written, ram_step]

    @contextlib.contextmanager
    def _together(self, problem: str) -> Iterator[None]:
        cause = None
        try:
            yield
        except Exception as error:
            cause = _runtime.describe_error(error)
        for process, text in self._vote(cause):
            raise CheckpointError(f"{problem}: on process {process}, {text}")

    def _writer(self, items: Mapping[str, tuple[Any, Any]]) -> tuple[Any, Any]:
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for name, (handler, args) in items.items():
            registry.add(name, type(args), handler)
        # Once the processes are named, Orbax waits for them at the coordinator, not on devices.
        processes = ocp.options.MultiprocessingOptions(
            active_processes=set(range(jax.process_count())),
            barrier_sync_key_prefix=f"{_barrier.digest(self._scope)}-{self._attempts}",
        )
        options = dataclasses.replace(
            self._orbax._options,
            multiprocessing_options=processes,
            enable_async_checkpointing=False,
            async_options=None,
        )
        writer = self._orbax._configure_checkpointer_from_handler_registry(registry, options)
        return writer, ocp.args.Composite(**{name: args for name, (_, args) in items.items()})
