"""Decides which steps in RAM count beside Orbax's, and when a step must become persistent."""

import contextlib
import dataclasses
import math
import operator
import os
import pathlib
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp
from absl import logging
from etils import epath

from muster import barrier
from muster.checkpointing import _base, _formats, _history, _local, _store
from muster.checkpointing._adapters import _base_step, _retention
from muster.checkpointing._adapters._base_step import NO_STEP, BaseTracker
from muster.checkpointing._adapters._early_upload import Lacking, OrbaxEarlyUpload, Replay
from muster.checkpointing._adapters._ram_step import Offer, RamStep
from muster.checkpointing._adapters._requests import TreeRequest
from muster.checkpointing._adapters._steps import RamSteps
from muster.checkpointing._base import (
    CheckpointError,
    CheckpointManagerOptions,
    LocalCheckpointOptions,
)
from muster.runtime import _internal as _runtime
from muster.runtime._internal import describe_error, printable

SCRATCH = "muster-scratch"
_PATIENCE = 30.0  # Seconds that a process with an exception waits for the others to end too.
_GRACE = 2.0  # Seconds that a save in flight gets after an exception.

# Has Orbax write the given trees and the step's other items, as that step, and waits for it.
Persist = Callable[[RamStep, dict[str, Any]], None]
T = TypeVar("T")

_open: dict[tuple[pathlib.Path, str], "RamTier"] = {}


@dataclasses.dataclass
class SaveCall:
    """A call to an adapter's `save`."""

    step: int
    offered: Callable[[], Offer]
    metrics: Any
    force: bool
    overwrite: bool = False
    is_in_ram: bool = False  # Whether RAM has taken it.
    ending: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


class RamTier:
    """A step in RAM counts while it is newer than Orbax's latest, and no longer.

    Until `open`, and after `close`, it holds nothing, and the adapter is Orbax's own class.
    Every process makes the same calls, except for the getters and the waits.
    """

    def __init__(
        self,
        directory: Any,
        local_directory: str | os.PathLike[str] | None,
        options: LocalCheckpointOptions | CheckpointManagerOptions | None,
    ) -> None:
        """Comes before Orbax's constructor, which creates the directory and lists it."""
        if not isinstance(options, CheckpointManagerOptions):
            options = LocalCheckpointOptions() if options is None else options
            _base.expect_options("local_options", options, LocalCheckpointOptions)
            options = CheckpointManagerOptions(local=options)
        _check_persistent(options.persistent)
        self._options = options
        self._local = None if local_directory is None else _local.local_path(local_directory)
        place = str(epath.Path(directory))
        self._place = place if "://" in place else os.path.realpath(place)
        if self._local and (earlier := _open.get((self._local, self._place))):
            earlier._give_way()
        self._pid, self._thread = os.getpid(), threading.local()
        self._ram: RamSteps | None = None
        self._is_stale = False  # Nothing in RAM counts, and the next save deletes it.
        self._is_urgent = False  # The next step goes to Orbax, whatever its policy says.
        self._loaded: int | None = None  # The last step that was loaded since the last save.
        self._has_trained = False
        self._owed: list[int] = []  # Steps in RAM that the last job died before Orbax had written.
        self._unasked: int | None = None  # The last step that Muster gave Orbax of its own accord.
        self._replacing: int | None = None
        self._preempted_at: int | None = None

    def open(self, orbax: Any, persist: Persist, replay: Replay) -> None:
        """`orbax` is the `CheckpointManager` that writes the persistent directory."""
        if not self._local:
            return
        active = orbax._options.multiprocessing_options.active_processes
        if isinstance(active, Collection) and len(active) < jax.process_count():
            return _warn("Muster keeps no step in RAM, since active_processes leaves some out.")
        self._orbax, self._persist = orbax, persist
        self._tracker = BaseTracker(orbax, self._place)
        self._store = _base.Store(self._place, self._options.persistent.timeout)
        if not isinstance(orbax._checkpointer, ocp.AsyncCheckpointer):
            self._options = dataclasses.replace(self._options, enable_async_checkpointing=False)
        was_fatal = (
            not _runtime.coordinator() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        )
        run = _base.checksum(os.fsencode(self._place))
        ram = RamSteps(self._local, run, self._options, self._open_latest)
        try:
            ram.find()
            self._is_stale = not self._counts(ram, run)
        except BaseException as error:
            ram.manager.abandon(error)
            raise
        self._in_place_of_default = signal.getsignal(signal.SIGTERM) if was_fatal else None
        self._rescue = OrbaxEarlyUpload(
            orbax, ram, self._tracker, self._options, replay, self._lacking
        )
        self._ram, _open[self._local, self._place] = ram, self

    def _open_latest(self) -> _formats.ForeignStep:
        if (step := self._latest) == NO_STEP:
            raise CheckpointError
        name = self._orbax._get_write_step_directory(step, self._orbax.directory).name
        save = _history.SaveInfo("", _history.FOREIGN, step)
        return _formats.ForeignStep(self._store, name, save, item_name=None)

    def _counts(self, ram: RamSteps, run: str) -> bool:
        """Whether to go on from what earlier jobs have left in RAM. Process 0 decides."""
        if ram.manager.is_stranded:
            _warn("The steps in RAM cannot be recovered. Only those in %s are left.", self._place)
        if not ram.steps:
            return False
        ram_step, ballot = ram.steps[max(ram.steps)], None
        base_step = ram_step.header.base_step
        if jax.process_index() == 0:
            taken = [ram.steps[step] for step in ram_step.header.owed if step in ram.steps]
            kept = [own.step for own in taken if _retention.would_keep(self._orbax, own)]
            ballot = [self._latest, self._tracker.judge(base_step), kept]
        latest, verdict, kept = barrier.broadcast(ballot, "muster.checkpointing anchor")
        if ram_step.step <= latest:
            return False
        if verdict == "unknown" and not self._options.persistent.recreate:
            raise CheckpointError(
                f"Step {ram_step.step} is in RAM, but {printable(self._place)} has no trace of its "
                "run, and may not be the directory that the run had. RAM was not changed."
                "\n  If the directory is not mounted or has been moved, put it back."
                "\n  To go on from RAM, pass local_options=CheckpointManagerOptions("
                "persistent=PersistentCheckpointOptions(recreate=True))."
                f"\n  To start afresh, run `muster clean LOCAL_DIRECTORY {run}` on every host."
            )
        if verdict == "changed":
            _warn(
                "Ignoring step %d in RAM: %s has been emptied, rolled back or written by another "
                "job since. The next save deletes it.",
                *(ram_step.step, self._place),
            )
            return False
        self._tracker.follow(base_step)
        self._owed = [step for step in kept if step > latest]
        if base_step.newest > latest and base_step.newest not in self._owed:
            self._make_up_for(base_step.newest)
        return True

    def _make_up_for(self, step: int) -> None:
        self._is_urgent = True
        message = "Orbax did not finish step %d, and RAM has lost it. A later step takes its place."
        _warn(message, step)

    @property
    def is_open(self) -> bool:
        return self._ram is not None

    @property
    def _latest(self) -> int:
        return _base_step.latest_of(self._orbax)

    @property
    def steps(self) -> dict[int, RamStep]:
        """The steps in RAM that count, in order."""
        ram = self._ram
        return self._counting(ram.steps.values()) if ram and ram.steps else {}

    def _counting(self, steps: Collection[RamStep]) -> dict[int, RamStep]:
        latest = math.inf if self._is_stale else self._latest
        newer = (ram_step for ram_step in steps if ram_step.step > latest)
        return {h.step: h for h in newer if not h.header.is_passing or h.step in self._owed}

    def _lacking(self) -> Lacking | None:
        """For the rescue's thread."""
        if not (ram := self._ram) or (self._preempted_at is not None and not self._is_urgent):
            return None
        return Lacking(list(self._counting(ram.candidates).values()), self._owed)

    def ram_step(self, step: Any) -> RamStep | None:
        """A step in RAM that counts. `step` may be an array, which cannot be a key."""
        return next((ram_step for own, ram_step in self.steps.items() if own == step), None)

    @contextlib.contextmanager
    def listing_again(self) -> Iterator[None]:
        """Orbax may find that someone has changed its directory, as `open` may."""
        if not self._ram or not self._ram.steps:
            yield
            return
        self._wait_for_orbax()  # The listing would lack a step that is still being written.
        before = self._latest
        yield
        self._is_stale |= self._latest not in (before, *(h.step for h in self._rescue.written))

    def _wait_for_orbax(self) -> None:
        self._orbax._wait_until_finished()  # The adapter's public one also waits for RAM.

    def reached_preemption(self, step: int) -> bool:
        assert self._ram
        step, self._has_trained = operator.index(step), True
        if (reached := self._ram.manager.reached_preemption(step)) and self._preempted_at is None:
            self._preempted_at, self._is_urgent = step, True
        return reached

    def is_preemption_step(self, step: int) -> bool:
        """What Orbax is told. It also asks from its own threads, and about earlier steps."""
        return step == self._preempted_at

    def should_save(self, step: int, ask_orbax: Callable[[], bool]) -> bool:
        """Whether a save of this step would go to either tier. It is local."""
        if not self._ram or (step := operator.index(step)) <= self._latest:
            return (self.is_open and self._rolls_back(step)) or ask_orbax()
        base = self._going_back_to(step, force=False, overwrite=False)
        newest = max((own for own in self.steps if base is None or own <= base), default=None)
        if self._is_urgent or (step != newest and self._ram.manager.is_due(step, newest)):
            return True
        # Asked on one process alone, this policy of Orbax's would put that process out of step.
        if jax.process_count() > 1 and self._orbax._is_continuous_checkpointing_enabled():
            return step != newest
        return ask_orbax()

    def _rolls_back(self, step: int) -> bool:
        """Whether the trainer goes on from an earlier step than Orbax's latest."""
        return self._loaded is not None and self._loaded < step < self._latest

    def _going_back_to(self, step: int, force: bool, overwrite: bool) -> int | None:
        """If a save of `step` shows that the trainer has gone back, the last step that is valid."""
        assert self._ram
        if self._is_stale:
            return NO_STEP
        newest = max(self._ram.steps, default=NO_STEP)
        if step > newest or (step == newest and (force or overwrite)):
            return None
        if self._loaded is not None and self._loaded < newest:
            return min(self._loaded, step - 1)
        is_new = step >= self._latest if overwrite else step > self._latest
        return step - 1 if is_new and step < newest else None

    def save(self, call: SaveCall, to_orbax: Callable[[bool, bool], T]) -> T:
        """`to_orbax` makes Orbax's own call, with `force` and `overwrite`.

        Orbax checks the arguments and then asks its policy, which the adapter leaves to `route`.
        """
        if not (ram := self._ram) or operator.index(call.step) < 0:
            return to_orbax(call.force, call.overwrite)
        call.step = operator.index(call.step)
        try:
            self._arrive(call)
            with call.ending:
                self._thread.call = call
                if saved := to_orbax(False, call.overwrite or call.step == self._unasked):
                    self._tracker.began(call.step)
                    self._is_urgent &= call.step < self._latest
                return saved
        except CheckpointError as error:
            if ram.manager.is_verdict(error):
                self._store_last_good(ram)
            raise
        finally:
            self._thread.call = self._replacing = None
            ram.manager.pin(ram.manager.pinned[-1:])  # Orbax writes one step at a time.

    def _arrive(self, call: SaveCall) -> None:
        assert self._ram
        step = call.step
        self.reached_preemption(step)
        self._die_if_overdue(step)
        if (base := self._going_back_to(step, call.force, call.overwrite)) is not None:
            with self._without_rescue():
                self._ram.delete_after(max(base, NO_STEP))
                self._is_stale = False
        if self._rolls_back(step) and not (call.force or call.overwrite):
            self._roll_back()
        self._catch_up(self._ram)
        if step != self._loaded:  # The restored step is no sign of progress.
            barrier.progress(step)
            self._loaded = None
        self._tracker.settle()
        writing = self._orbax._finalize_thread.get()
        if not writing or not (writing.is_alive() or writing.exception):
            self._ram.manager.pin([])

    def _roll_back(self) -> None:
        """Orbax would skip every step up to its latest, and a restart would go on from there."""
        assert self._loaded is not None
        with self._without_rescue(), _runtime.watchdog_paused():
            self._wait_for_orbax()
            steps = _retention.abandon_after(self._orbax, self._store, self._loaded)
        self._unasked = None if self._unasked in steps else self._unasked
        _warn(
            "This run goes on from step %d, so the steps %s have been moved to %s.",
            *(self._loaded, steps, self._store.url(_store.ASIDE)),
        )

    def route(self, ask_policy: Callable[[], bool]) -> bool:
        """Within `save`, puts the step into RAM, and returns whether Orbax is to write it too."""
        call, self._thread.call = getattr(self._thread, "call", None), None
        if not call or not (ram := self._ram):
            return ask_policy()
        step, latest, newest = call.step, self._latest, max(self.steps, default=None)
        is_urgent = self._is_urgent and step > latest
        is_due = call.force or is_urgent or ask_policy()
        is_wanted = step > latest and (call.overwrite or step != newest)
        is_wanted = is_wanted and ram.manager.is_due(step, newest)
        replaces = step == latest and (call.overwrite or step == self._unasked)
        if not is_due:
            if is_wanted:
                call.is_in_ram = ram.save(step, call.offered, self._tracker.base_step())
            elif step == newest:
                ram.add_metrics(step, call.metrics)
            return False
        if step > latest or replaces:
            base_step, is_passing = self._tracker.base_step(), not is_wanted and newest is None
            try:
                call.is_in_ram = ram.save(step, call.offered, base_step, True, is_passing)
                if not call.is_in_ram and newest is None:
                    ram.check(step, call.offered, base_step)
            except CheckpointError:
                self._is_urgent = True  # Otherwise Orbax would get no step for a whole interval.
                raise
        call.ending.enter_context(self._without_rescue())
        if is_urgent:
            call.ending.enter_context(_retention.keeping(self._orbax, step))
        if step == self._latest and (call.overwrite or step == self._unasked):
            self._replacing = step
            self._vouch_without(step)
        if step == self._unasked:  # Orbax's own class would not have this step, and would save it.
            self._unasked = None
            if any(info.step == step for info in self._orbax._checkpoints):
                self._wait_for_orbax()
                ocp.CheckpointManager.delete(self._orbax, step)
        self._unasked = step if is_urgent and not call.force else self._unasked
        return True

    @contextlib.contextmanager
    def _without_rescue(self) -> Iterator[None]:
        """Collective. Surrounds every change to Orbax's directory, or to which steps count."""
        with self._rescue.paused() as written:
            for ram_step in written:
                if ram_step.step > self._latest:
                    self._orbax._checkpoints.append(_retention.info_of(ram_step))
                self._tracker.began(ram_step.step)
                self._unasked = None if ram_step.step in self._owed else ram_step.step
            yield

    def _give_to_orbax(self, ram_step: RamStep, trees: dict[str, Any]) -> None:
        self._wait_for_orbax()
        if ram_step.step < max(self.steps):
            self._tracker.vouch(ram_step.step)
        with _retention.keeping(self._orbax, ram_step.step):
            self._persist(ram_step, trees)
        self._tracker.began(ram_step.step)

    def _catch_up(self, ram: RamSteps) -> None:
        """Writes the steps that Orbax did not finish. A save would free their slots."""
        if not self._owed:
            return
        with self._without_rescue(), _runtime.watchdog_paused():
            for ram_step in [
                ram_step for ram_step in self.steps.values() if ram_step.step in self._owed
            ]:
                try:
                    found = ram.trees_for_orbax(ram_step, list(ram_step.items))
                except CheckpointError:  # Only now are its arrays read.
                    self._make_up_for(ram_step.step)
                else:
                    self._give_to_orbax(*found)
                ram.restore(max(ram.steps), {})  # The next save goes on from the last restore.
            self._owed = []

    def _store_last_good(self, ram: RamSteps) -> None:
        """After a save has failed on every process. It never hides that failure."""
        try:
            ram.manager.meet("close", _PATIENCE)  # Another process may be leaving with the error.
            self._store_newest(ram)
        except Exception as error:
            logging.error("The newest step may be in RAM only: %s", describe_error(error))

    def _store_newest(self, ram: RamSteps) -> None:
        with self._without_rescue(), _runtime.watchdog_paused(), _runtime.kept_alive():
            self._wait_for_orbax()
            self._catch_up(ram)
            if steps := self.steps:
                ram_step = steps[max(steps)]
                ram.manager.compare_replicas(ram_step.step)
                ram.warn_of_own_values(ram_step.step)
                self._give_to_orbax(*ram.trees_for_orbax(ram_step, list(ram_step.items)))
                self._unasked = ram_step.step

    def _die_if_overdue(self, step: int) -> None:
        """A SIGTERM ends a lone process that has no handler. Muster only puts that off."""
        is_overdue = self._preempted_at is not None and step > self._preempted_at
        handler = self._in_place_of_default
        if is_overdue and handler and signal.getsignal(signal.SIGTERM) is handler:
            self.close(None)
            signal.raise_signal(signal.SIGTERM)

    def before_load(self) -> None:
        """A step whose save has failed must not pass for the latest."""
        if ram := self._ram:
            self._wait_for_orbax()
            if ram.manager.wait_for_save() and ram.manager.has_verdict:
                ram.forget_failed()

    def note_load(self, step: int) -> None:
        self._loaded = int(step)
        if self._ram:
            self._ram.manager.forget_bad_numbers()

    def restore(
        self, step: int, requested: Mapping[str, TreeRequest]
    ) -> tuple[RamStep, dict[str, Any]]:
        assert self._ram
        return self._ram.restore(step, requested)

    def check_items(self, ram_step: RamStep, names: Collection[str]) -> None:
        if absent := [name for name in names if name not in ram_step.items]:
            raise KeyError(
                f"Step {ram_step.step}, which is in RAM, was saved with the items {list(ram_step.items)}, "
                f"and lacks {absent}. Pass every item to every save, or load an earlier step."
            )
        others = [n for n, item in ram_step.items.items() if not item.is_tree and n not in names]
        if others and not self._has_trained:
            _warn(
                "Step %d has the items %s too, which this load leaves out. The step is in RAM, so "
                "a trainer that looks for them in %s does not find them.",
                *(ram_step.step, others, self._place),
            )

    @contextlib.contextmanager
    def through_the_store(
        self, ram_step: RamStep, items: Collection[str]
    ) -> Iterator[tuple[Any, RamStep, dict[str, Any]]]:
        """For items that only Orbax can load: a directory to write them to, and their trees."""
        assert self._ram
        scratch = self._orbax.directory / SCRATCH
        message = "To load %s from step %d as asked, Orbax first writes it from RAM to %s."
        _warn(message, list(items), ram_step.step, str(scratch))
        self._wait_for_orbax()
        try:
            yield scratch, *self._ram.trees_for_orbax(ram_step, items)
            barrier.wait("muster.checkpointing scratch", timeout=self._options.persistent.timeout)
        finally:
            if jax.process_index() == 0:
                scratch.rmtree(missing_ok=True)

    @contextlib.contextmanager
    def deleting(self, step: Any, is_whole: bool = True) -> Iterator[bool]:
        """Deletes a step that is in RAM. Gives whether it did, or else Orbax is to delete it."""
        if not (ram := self._ram) or not is_whole or step == self._replacing:
            yield False
            return
        with self._without_rescue():
            if ram_step := self.ram_step(step):
                ram.delete(ram_step.step)
            elif step == self._latest:
                # The steps that it has superseded must not count again once it is gone.
                for own in sorted({int(step), *(own for own in ram.steps if own < step)}):
                    ram.delete(own)
                if self.steps:
                    self._vouch_without(step)
            yield ram_step is not None

    def forget_cancelled(self, step: int) -> None:
        """Orbax has given up writing a step, at the user's wish. RAM must not bring it back."""
        if ram := self._ram:
            with self._without_rescue():
                ram.delete(step)

    def _vouch_without(self, step: int) -> None:
        others = (info.step for info in self._orbax._checkpoints if info.step != step)
        self._tracker.vouch(int(max(others, default=NO_STEP)))

    def wait(self, timeout: float = math.inf) -> None:
        if (ram := self._ram) and not ram.manager.wait_for_save(timeout):
            raise TimeoutError(f"The save to RAM has not ended within {timeout} s.")
        self.check_for_errors()

    def check_for_errors(self) -> None:
        if ram := self._ram:
            if ram.manager.has_verdict:
                ram.forget_failed()
            ram.manager.check_for_errors()

    def tidy(self) -> None:
        """Once Orbax has finished. It is local."""
        if self._ram and self._has_trained:
            self._tracker.settle()

    @property
    def must_store(self) -> bool:
        """Whether even an exception makes the newest step persistent, and so waits for peers."""
        if not (ram := self._ram) or os.getpid() != self._pid:
            return False
        manager = ram.manager
        return manager.is_signalled or (manager.wait_for_save(_GRACE) and manager.has_verdict)

    def leave(self, error: BaseException | None) -> None:
        """The end of a `with` block."""
        if error is None or _runtime.is_clean_exit(error) or self.must_store:
            self.close(error)
        else:
            self._abandon(error)

    def close(self, unwinding: BaseException | None) -> None:
        """Makes the newest step persistent. A failure never hides an error that is `unwinding`."""
        if not (ram := self._ram) or os.getpid() != self._pid:
            return
        is_clean = unwinding is None or _runtime.is_clean_exit(unwinding)
        try:
            ram.manager.meet("close", None if is_clean else _PATIENCE)
            failure = ram.settle()
            self._make_persistent(ram)
            self._release()
            ram.manager.close()
        except BaseException as error:
            self._abandon(error)
            if is_clean or not isinstance(error, Exception):
                raise
            logging.error("The newest step may be in RAM only: %s", describe_error(error))
        else:
            if failure and is_clean:
                raise failure

    def _make_persistent(self, ram: RamSteps) -> None:
        self._store_newest(ram)
        if self._is_stale:  # It counts again if the user puts Orbax's steps back.
            return
        if ram.steps:  # Otherwise they would count again once the user deletes Orbax's latest.
            ram.delete_after(NO_STEP)
        self._tracker.unmark()

    def _release(self) -> None:
        if (ram := self._ram) and self._local:
            self._ram = None
            del _open[self._local, self._place]
            self._rescue.stop()
            ram.release()

    def _abandon(self, error: BaseException) -> None:
        if (ram := self._ram) and os.getpid() == self._pid:
            self._release()
            ram.manager.abandon(error)

    def _give_way(self) -> None:
        """Orbax lets a script open a directory again without closing it, but RAM has one user."""
        if (ram := self._ram) and os.getpid() == self._pid:
            _warn("%s was opened again. Only the new manager keeps steps in RAM.", self._place)
            with self._without_rescue():
                self._wait_for_orbax()
                self._release()
            ram.manager.close()


def _check_persistent(options: _base.PersistentCheckpointOptions) -> None:
    for name, default in vars(_base.PersistentCheckpointOptions()).items():
        if name not in ("recreate", "timeout") and (found := getattr(options, name)) != default:
            raise ValueError(
                f"local_options has persistent.{name}={found!r}, but Orbax's own options govern "
                "the persistent directory. Leave it out."
            )


def _warn(message: str, *values: Any) -> None:
    if jax.process_index() == 0:
        logging.warning(message, *(printable(v) if isinstance(v, str) else v for v in values))


@_runtime.on("script ended", "adapters")
def _finish_at_exit() -> None:
    for key, tier in [] if _runtime.uncaught_error() else list(_open.items()):
        try:
            tier.close(None)
        except Exception as error:
            message = "The manager was not closed, and its newest step may be in RAM only: %s"
            logging.error(message, describe_error(error))
            _runtime.fail_at_exit(key, True)


@_runtime.on("crash", "adapters")
def _on_crash(error: BaseException) -> None:
    """Comes before the open managers are abandoned, which would upload nothing."""
    for tier in list(_open.values()):
        if tier.must_store:
            tier.close(error)
