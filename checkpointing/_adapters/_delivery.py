"""The changes that Muster makes to Orbax's directory of its own accord.

It writes the steps that Orbax did not finish and the newest step of a job, and moves away those
that a rollback abandons.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from absl import logging

from muster.checkpointing import _base, _store
from muster.checkpointing._adapters._base_step import BaseTracker
from muster.checkpointing._adapters._counting import CountingSteps
from muster.checkpointing._adapters._early_upload import OrbaxEarlyUpload, Replay
from muster.checkpointing._adapters._orbax import NO_STEP, OrbaxManager
from muster.checkpointing._adapters._ram_step import RamStep
from muster.checkpointing._adapters._steps import RamSteps, warn
from muster.checkpointing._base import CheckpointError
from muster.runtime import _internal as _runtime

PATIENCE = 30.0  # Seconds that a process with an exception waits for the others to end too.

# Has Orbax write the given trees and the step's other items, as that step, and waits for it.
Persist = Callable[[RamStep, dict[str, Any]], None]


class Delivery:
    """Every process makes the same calls."""

    def __init__(
        self,
        orbax: OrbaxManager,
        ram: RamSteps,
        tracker: BaseTracker,
        counting: CountingSteps,
        store: _base.Store,
        persist: Persist,
        replay: Replay,
    ) -> None:
        self._orbax, self._ram, self._tracker, self._counting = orbax, ram, tracker, counting
        self._store, self._persist = store, persist
        self.is_urgent = False  # The next step goes to Orbax, whatever its policy says.
        self.unasked: int | None = None  # The last step that Muster gave Orbax of its own accord.
        self.preempted_at: int | None = None
        self._told: bool | None = None
        self.early = OrbaxEarlyUpload(orbax, ram, tracker, replay, self._lacking)

    def _lacking(self) -> tuple[dict[int, RamStep], list[int]]:
        """For the early upload's thread."""
        if self.preempted_at is not None and not self.is_urgent:
            return {}, []  # The loop has dealt with the SIGTERM itself.
        return self._counting.among(self._ram.candidates), self._counting.owed

    @contextlib.contextmanager
    def without_early_upload(self) -> Iterator[None]:
        """Surrounds every change to Orbax's directory, or to which steps count."""
        with self.early.paused() as written:
            for own in written:
                if own.step > self._orbax.latest:
                    self._orbax.note_written(own.step, own.metrics)
                self._tracker.began(own.step)
                self.unasked = None if own.step in self._counting.owed else own.step
            yield

    def tell_launcher(self, is_over: bool = False) -> None:
        """Whether it should give Orbax's directory the newest step, if this job dies."""
        is_stored = is_over or self._counting.is_stale
        if is_stored != self._told:
            self._told, name = is_stored, self._orbax.path_of(1).name
            self._ram.manager.tell_launcher(self._store.root, name, is_stored)
        if is_over and not self._ram.steps:
            self._ram.manager.mark_finished()

    def make_up_for(self, step: int) -> None:
        self.is_urgent = True
        message = "Orbax did not finish step %d, and RAM has lost it. A later step takes its place."
        warn(message, step)

    def catch_up(self) -> None:
        """Writes the steps that Orbax did not finish. A save would free their slots."""
        ram, counting = self._ram, self._counting
        if not counting.owed:
            return
        with self.without_early_upload(), _runtime.watchdog_paused():
            for owed in [own for own in counting.steps.values() if own.step in counting.owed]:
                try:
                    found = ram.trees_for_orbax(owed, list(owed.items))
                except CheckpointError:  # Only now are its arrays read.
                    self.make_up_for(owed.step)
                else:
                    self._give_to_orbax(*found)
                ram.restore(max(ram.steps), {})  # The next save goes on from the last restore.
            counting.owed = []

    def store_newest(self) -> None:
        with self.without_early_upload(), _runtime.watchdog_paused(), _runtime.kept_alive():
            self._orbax.wait()
            self.catch_up()
            if steps := self._counting.steps:
                ram, newest = self._ram, steps[max(steps)]
                ram.manager.compare_replicas(newest.step)
                ram.warn_of_own_values(newest.step)
                self._give_to_orbax(*ram.trees_for_orbax(newest, list(newest.items)))
                self.unasked = newest.step

    def store_last_good(self) -> None:
        """After a save has failed on every process. It never hides that failure."""
        try:
            # Another process may be leaving with the error.
            self._ram.manager.meet_to_end(PATIENCE)
            self.store_newest()
        except Exception as error:
            log_unstored(error)

    def empty_ram(self) -> None:
        """At the end of a job, once Orbax has the newest step."""
        if self._counting.is_stale:  # It counts again if the user puts Orbax's steps back.
            return
        # Otherwise they would count again once the user deletes Orbax's latest.
        if self._ram.steps:
            self._ram.delete_after(NO_STEP)
        self._tracker.unmark()

    def _give_to_orbax(self, ram_step: RamStep, trees: dict[str, Any]) -> None:
        self._orbax.wait()
        if ram_step.step < max(self._counting.steps):
            self._tracker.vouch(ram_step.step)
        with self._orbax.keeping(ram_step.step):
            self._persist(ram_step, trees)
        self._tracker.began(ram_step.step)

    def roll_back(self, base: int) -> None:
        """Orbax would skip every step up to its latest, and a restart would go on from there."""
        orbax, group = self._orbax, self._ram.manager.group

        def set_aside() -> None:
            for step in steps:  # The newest goes last.
                _store.set_aside(self._store, orbax.path_of(step).name)

        with self.without_early_upload(), _runtime.watchdog_paused():
            orbax.wait()
            steps = [step for step in orbax.steps if step > base]
            group.lead("rollback", f"Cannot go back to step {base}", set_aside, None)
            orbax.note_gone(steps)
        self.unasked = None if self.unasked in steps else self.unasked
        warn(
            "This run goes on from step %d, so the steps %s have been moved to %s.",
            *(base, steps, self._store.url(_store.ASIDE)),
        )


def log_unstored(error: BaseException) -> None:
    logging.error("The newest step may be in RAM only: %s", _runtime.describe_error(error))
