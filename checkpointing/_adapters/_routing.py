"""What a call to `save` means: whether its step goes to RAM, to Orbax, to both or to neither."""

import contextlib
import dataclasses
import operator
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from muster import barrier
from muster.checkpointing._adapters._base_step import BaseTracker
from muster.checkpointing._adapters._counting import CountingSteps
from muster.checkpointing._adapters._delivery import Delivery
from muster.checkpointing._adapters._orbax import OrbaxManager
from muster.checkpointing._adapters._ram_step import Offer
from muster.checkpointing._adapters._steps import RamSteps
from muster.checkpointing._base import CheckpointError

T = TypeVar("T")


@dataclasses.dataclass
class SaveCall:
    """A call to an adapter's `save`."""

    step: int
    offered: Callable[[], Offer]
    metrics: Any
    force: bool
    overwrite: bool = False
    is_in_ram: bool = False  # Whether RAM has taken it.
    # What `route` begins, and what lasts until Orbax's own call has returned.
    around_orbax: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


class Router:
    """Every process makes the same calls, except for `should_save`."""

    def __init__(
        self,
        orbax: OrbaxManager,
        ram: RamSteps,
        tracker: BaseTracker,
        counting: CountingSteps,
        delivery: Delivery,
    ) -> None:
        self._orbax, self._ram, self._tracker = orbax, ram, tracker
        self._counting, self._delivery = counting, delivery
        self._thread = threading.local()
        self.has_trained = False
        self.replacing: int | None = None  # A step that Orbax deletes within the running `save`.

    def reached_preemption(self, step: int) -> bool:
        step, delivery, self.has_trained = operator.index(step), self._delivery, True
        reached = self._ram.manager.reached_preemption(step)
        if reached and delivery.preempted_at is None:
            delivery.preempted_at = step
            delivery.is_urgent |= not self._ram.manager.hands_over
        return reached

    def should_save(self, step: int, ask_orbax: Callable[[], bool]) -> bool:
        """Whether a save of this step would go to either tier."""
        counting = self._counting
        if (step := operator.index(step)) <= self._orbax.latest:
            return counting.rolls_back(step) or ask_orbax()
        base = counting.going_back_to(step, force=False, overwrite=False)
        newest = max((own for own in counting.steps if base is None or own <= base), default=None)
        if self._delivery.is_urgent or (step != newest and self._ram.manager.is_due(step, newest)):
            return True
        # Asked on one process alone, this policy of Orbax's would put that process out of step.
        if jax.process_count() > 1 and self._orbax.is_continuous:
            return step != newest
        return ask_orbax()

    def save(self, call: SaveCall, to_orbax: Callable[[bool, bool], T]) -> T:
        """`to_orbax` makes Orbax's own call, with `force` and `overwrite`.

        Orbax checks the arguments and then asks its policy, which the adapter leaves to `route`.
        """
        manager, delivery = self._ram.manager, self._delivery
        try:
            self._arrive(call)
            with call.around_orbax:
                self._thread.call = call
                if saved := to_orbax(False, call.overwrite or call.step == delivery.unasked):
                    self._tracker.began(call.step)
                    delivery.is_urgent &= call.step < self._orbax.latest
                return saved
        except CheckpointError as error:
            if manager.is_verdict(error):
                delivery.store_last_good()
            raise
        finally:
            self._thread.call = self.replacing = None
            manager.pin(manager.pinned[-1:])  # Orbax writes one step at a time.

    def _arrive(self, call: SaveCall) -> None:
        """Settles which steps this one follows."""
        step, counting, delivery = call.step, self._counting, self._delivery
        if (base := counting.going_back_to(step, call.force, call.overwrite)) is not None:
            with delivery.without_early_upload():
                counting.go_back_to(base)
        if counting.rolls_back(step) and not (call.force or call.overwrite):
            assert counting.loaded is not None
            delivery.roll_back(counting.loaded)
        delivery.catch_up()
        if step != counting.loaded:  # The restored step is no sign of progress.
            barrier.progress(step)
            counting.loaded = None
        self._tracker.settle()
        if not self._orbax.has_unfinished_step:
            self._ram.manager.pin([])

    def route(self, ask_policy: Callable[[], bool]) -> bool:
        """Within `save`, puts the step into RAM, and returns whether Orbax is to write it too."""
        call, self._thread.call = getattr(self._thread, "call", None), None
        if not call:
            return ask_policy()
        step, ram = call.step, self._ram
        is_new, newest = step > self._orbax.latest, max(self._counting.steps, default=None)
        is_urgent = self._delivery.is_urgent and is_new
        is_due = call.force or is_urgent or ask_policy()
        is_wanted = is_new and (call.overwrite or step != newest)
        is_wanted = is_wanted and ram.manager.is_due(step, newest)
        if is_wanted and not is_due:
            call.is_in_ram = ram.save(step, call.offered, self._tracker.base_step())
            is_due = is_urgent = ram.manager.hands_over and not call.is_in_ram
        elif step == newest and not is_due:
            ram.add_metrics(step, call.metrics)
        if is_due:
            self._check(call, is_passing=not is_wanted and newest is None)
            self._make_way(call, is_urgent)
        return is_due

    def _replaces_latest(self, call: SaveCall) -> bool:
        may_replace = call.overwrite or call.step == self._delivery.unasked
        return may_replace and call.step == self._orbax.latest

    def _check(self, call: SaveCall, is_passing: bool) -> None:
        """A step that is due goes through RAM, where the checks are, before Orbax gets it."""
        step, ram, base = call.step, self._ram, self._tracker.base_step()
        is_latest = step > self._orbax.latest or self._replaces_latest(call)
        try:
            if not ram.steps:
                self._orbax.wait()  # Its latest step is the one that the numbers are compared with.
            if is_latest:
                call.is_in_ram = ram.save(step, call.offered, base, True, is_passing)
            if not call.is_in_ram:
                ram.check(step, call.offered, base, is_latest and not self._counting.steps)
        except CheckpointError:
            # Otherwise Orbax would get no step for a whole interval.
            self._delivery.is_urgent |= is_latest
            raise

    def _make_way(self, call: SaveCall, is_urgent: bool) -> None:
        """Readies Orbax's directory for the step."""
        step, delivery = call.step, self._delivery
        call.around_orbax.enter_context(delivery.without_early_upload())
        if is_urgent:
            call.around_orbax.enter_context(self._orbax.keeping(step))
        if self._replaces_latest(call):
            self.replacing = step
            self._tracker.vouch_without(step)
        if step == delivery.unasked:  # Orbax's own class would lack this step, and would save it.
            delivery.unasked = None
            if step in self._orbax.steps:
                self._orbax.delete(step)
        if is_urgent and not call.force:
            delivery.unasked = step
