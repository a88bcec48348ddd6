"""What `orbax_v0` and `orbax_v1` call: it puts the parts together, and loads and deletes steps."""

import contextlib
import dataclasses
import functools
import math
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import jax
from etils import epath

from muster.checkpointing import _base, _formats, _history, _local
from muster.checkpointing._adapters import _closing
from muster.checkpointing._adapters._base_step import BaseTracker
from muster.checkpointing._adapters._counting import CountingSteps
from muster.checkpointing._adapters._delivery import Delivery, Persist
from muster.checkpointing._adapters._early_upload import Replay
from muster.checkpointing._adapters._orbax import NO_STEP, OrbaxManager
from muster.checkpointing._adapters._ram_step import RamStep
from muster.checkpointing._adapters._requests import TreeRequest
from muster.checkpointing._adapters._routing import Router, SaveCall
from muster.checkpointing._adapters._steps import RamSteps, warn
from muster.checkpointing._base import (
    CheckpointError,
    CheckpointManagerOptions,
    LocalCheckpointOptions,
)
from muster.runtime import _internal as _runtime

SCRATCH = "muster-scratch"

T = TypeVar("T")


class RamTier:
    """Until `open`, and after `close`, it holds nothing, and the adapter is Orbax's own class.

    Every process makes the same calls, except for the getters and the waits.
    """

    def __init__(
        self,
        directory: Any,
        local_directory: str | os.PathLike[str] | None,
        options: LocalCheckpointOptions | CheckpointManagerOptions | None,
    ) -> None:
        """Comes before Orbax's constructor, which creates the directory and lists it."""
        self._options = _whole_options(options)
        self._local = None if local_directory is None else _local.local_path(local_directory)
        place = str(epath.Path(directory))
        self._place = place if "://" in place else os.path.realpath(place)
        self._closer: _closing.Closer | None = None
        self._is_asked = False  # Whether the script calls `reached_preemption`.
        if self._local:
            _closing.take_over((self._local, self._place))

    def open(self, orbax: OrbaxManager, persist: Persist, replay: Replay) -> None:
        """`orbax` is the manager that writes the persistent directory."""
        if not self._local:
            return
        active = orbax.options.multiprocessing_options.active_processes
        if isinstance(active, Collection) and len(active) < jax.process_count():
            return warn("Muster keeps no step in RAM, since active_processes leaves some out.")
        options, place = self._options, self._place
        if not orbax.is_async:
            options = dataclasses.replace(options, enable_async_checkpointing=False)
        store = _base.Store(place, options.persistent.timeout)
        was_fatal = _closing.is_sigterm_fatal()  # The manager is about to install its handler.
        run, tracker = _base.checksum(os.fsencode(place)), BaseTracker(orbax, place)
        ram = RamSteps(self._local, run, options, functools.partial(_open_latest, orbax, store))
        counting = CountingSteps(orbax, ram, tracker)
        try:
            lost = counting.recover(place, run, options.persistent.recreate)
        except BaseException as error:
            ram.manager.abandon(error)
            raise
        delivery = Delivery(orbax, ram, tracker, counting, store, persist, replay)
        if lost is not None:
            delivery.make_up_for(lost)
        delivery.tell_launcher()
        self._orbax, self._ram, self._tracker = orbax, ram, tracker
        self._counting, self._delivery = counting, delivery
        self._router = Router(orbax, ram, tracker, counting, delivery)
        self._closer = _closing.Closer((self._local, place), orbax, ram, delivery, was_fatal)

    @property
    def is_open(self) -> bool:
        return bool(self._closer and self._closer.is_open)

    @property
    def steps(self) -> dict[int, RamStep]:
        """The steps in RAM that count, in order."""
        return self._counting.steps if self.is_open else {}

    def find(self, step: Any) -> RamStep | None:
        """A step in RAM that counts. `step` may be an array, which cannot be a key."""
        return next((found for own, found in self.steps.items() if own == step), None)

    @contextlib.contextmanager
    def listing_again(self) -> Iterator[None]:
        """Orbax may find that someone has changed its directory, as `open` may."""
        if not self.is_open or not self._ram.steps:
            yield
            return
        self._orbax.wait()  # The listing would lack a step that is still being written.
        before = self._orbax.latest
        yield
        expected = before, *(own.step for own in self._delivery.early.written)
        self._counting.is_stale |= self._orbax.latest not in expected
        self._delivery.tell_launcher()

    # Saving. `Router` has the rules.

    def reached_preemption(self, step: int) -> bool:
        self._is_asked = True
        return self._router.reached_preemption(step)

    def is_preemption_step(self, step: int) -> bool:
        """What Orbax is told. It also asks from its own threads, and about earlier steps."""
        return step == self._delivery.preempted_at and not self._ram.manager.hands_over

    def should_save(self, step: int, ask_orbax: Callable[[], bool]) -> bool:
        return self._router.should_save(step, ask_orbax) if self.is_open else ask_orbax()

    def save(self, call: SaveCall, to_orbax: Callable[[bool, bool], T]) -> T:
        if not (self._closer and self.is_open) or operator.index(call.step) < 0:
            return to_orbax(call.force, call.overwrite)
        call.step = operator.index(call.step)
        self._router.reached_preemption(call.step)
        self._closer.die_if_overdue(call.step)
        try:
            saved = self._router.save(call, to_orbax)
        finally:
            self._delivery.tell_launcher()
        # A script that does not stop by itself must not keep the host that leaves.
        stops_itself = self._is_asked and call.step == self._delivery.preempted_at
        if self._ram.manager.hands_over and not stops_itself:
            self._closer.end("close")
        return saved

    def route(self, ask_policy: Callable[[], bool]) -> bool:
        return self._router.route(ask_policy) if self.is_open else ask_policy()

    # Loading.

    def before_load(self) -> None:
        """A step whose save has failed must not pass for the latest."""
        if self.is_open:
            self._orbax.wait()
            if self._ram.manager.wait_for_save() and self._ram.manager.has_verdict:
                self._ram.forget_failed()

    def note_load(self, step: int) -> None:
        if self.is_open:
            self._counting.loaded = int(step)
            self._ram.manager.forget_bad_numbers()

    def restore(
        self, step: int, requested: Mapping[str, TreeRequest]
    ) -> tuple[RamStep, dict[str, Any]]:
        return self._ram.restore(step, requested)

    def check_items(self, ram_step: RamStep, names: Collection[str]) -> None:
        step, items = ram_step.step, ram_step.items
        if absent := [name for name in names if name not in items]:
            raise KeyError(
                f"Step {step}, which is in RAM, was saved with the items {list(items)}, "
                f"and lacks {absent}. Pass every item to every save, or load an earlier step."
            )
        others = [name for name, item in items.items() if not item.is_tree and name not in names]
        if others and not self._router.has_trained:
            warn(
                "Step %d has the items %s too, which this load leaves out. The step is in RAM, so "
                "a trainer that looks for them in %s does not find them.",
                *(step, others, self._place),
            )

    @contextlib.contextmanager
    def through_the_store(
        self, ram_step: RamStep, items: Collection[str]
    ) -> Iterator[tuple[Any, RamStep, dict[str, Any]]]:
        """For items that only Orbax can load: a folder to write them to, and their trees."""
        scratch, group = self._orbax.directory / SCRATCH, self._ram.manager.group
        message = "To load %s from step %d as asked, Orbax first writes it from RAM to %s."
        warn(message, list(items), ram_step.step, str(scratch))
        self._orbax.wait()
        try:
            yield scratch / str(ram_step.step), *self._ram.trees_for_orbax(ram_step, items)
            group.vote("scratch", None, int, group.store_timeout)  # All have read it.
        finally:
            if group.leads:
                scratch.rmtree(missing_ok=True)

    # Deleting.

    @contextlib.contextmanager
    def deleting(self, step: Any, is_whole: bool = True) -> Iterator[bool]:
        """Deletes a step that is in RAM. Gives whether it did, or else Orbax is to delete it."""
        if not self.is_open or not is_whole or step == self._router.replacing:
            yield False
            return
        ram = self._ram
        with self._delivery.without_early_upload():
            if ram_step := self.find(step):
                ram.delete(ram_step.step)
            elif step == self._orbax.latest:
                # The steps that it has superseded must not count again once it is gone.
                for own in sorted({int(step), *(own for own in ram.steps if own < step)}):
                    ram.delete(own)
                if self.steps:
                    self._tracker.vouch_without(step)
            yield ram_step is not None

    def forget_cancelled(self, step: int) -> None:
        """Orbax has given up writing a step, at the user's wish. RAM must not bring it back."""
        if self.is_open:
            with self._delivery.without_early_upload():
                self._ram.delete(step)

    # Waiting and ending.

    def wait(self, timeout: float = math.inf) -> None:
        if self.is_open and not self._ram.manager.wait_for_save(timeout):
            raise TimeoutError(f"The save to RAM has not ended within {timeout} s.")
        self.check_for_errors()

    def wait_after_orbax(self) -> None:
        """Once Orbax has finished its step."""
        if self.is_open and self._router.has_trained:
            self._tracker.settle()
        self.wait()

    def check_for_errors(self) -> None:
        if self.is_open:
            if self._ram.manager.has_verdict:
                self._ram.forget_failed()
            self._ram.manager.check_for_errors()

    def close(self) -> None:
        """Makes the newest step persistent."""
        error = _unless_clean(sys.exception())
        if self._closer:
            self._closer.end("close in error" if error else "close", error)

    def leave(self, error: BaseException | None) -> None:
        """The end of a `with` block."""
        error = _unless_clean(error)
        if self._closer:
            self._closer.end("error" if error else "close", error)


def _unless_clean(error: BaseException | None) -> BaseException | None:
    return None if error is None or _runtime.is_clean_exit(error) else error


def _whole_options(
    options: LocalCheckpointOptions | CheckpointManagerOptions | None,
) -> CheckpointManagerOptions:
    if not isinstance(options, CheckpointManagerOptions):
        options = LocalCheckpointOptions() if options is None else options
        _base.expect_options("local_options", options, LocalCheckpointOptions)
        return CheckpointManagerOptions(local=options)
    for name, default in vars(_base.PersistentCheckpointOptions()).items():
        found = getattr(options.persistent, name)
        if name not in ("recreate", "timeout") and found != default:
            raise ValueError(
                f"local_options has persistent.{name}={found!r}, but Orbax's own options govern "
                "the persistent directory. Leave it out."
            )
    return options


def _open_latest(orbax: OrbaxManager, store: _base.Store) -> _formats.ForeignStep:
    """The step that a save's numbers are compared with, if RAM has none."""
    if (step := orbax.latest) == NO_STEP:
        raise CheckpointError
    save = _history.SaveInfo("", _history.FOREIGN, step)
    return _formats.ForeignStep(store, orbax.path_of(step).name, save, item_name=None)
