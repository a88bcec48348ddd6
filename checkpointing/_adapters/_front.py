"""All that the adapters need of the core. No other file of theirs touches a manager's insides."""

import dataclasses
import math
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

from muster import barrier
from muster.checkpointing import _local, _reading, _session
from muster.checkpointing._base import CheckpointError, CheckpointManagerOptions, Restored, Task
from muster.checkpointing._formats import Storage
from muster.checkpointing._history import LARGEST_STEP, Entry, History
from muster.checkpointing._layout import MatchOptions, Path
from muster.checkpointing._manager import CheckpointManager
from muster.checkpointing._peers import Group
from muster.checkpointing._pytree import Assembly, Contents, Target
from muster.checkpointing._session import Cause, EarlyTrigger, Ending, RamRun, Situation
from muster.runtime import _internal as _runtime


class AdapterManager(CheckpointManager):
    """For `orbax_compat`, which has both tiers."""

    # Orbax's callers pass `latest_step()` to `restore`, which then may not fall back.
    _verify_on_open = True

    def check_open(self) -> None:
        self._session.check_open()

    def use_storage(self, storage: Storage) -> None:
        """Applies Orbax's storage settings to the uploads that start from now on."""
        self._saver.uploads.storage = storage

    def use_item(self, name: str) -> None:
        """Uploads the state as this item, whichever the directory's steps have."""
        if persistent := self._session.tiers.persistent:
            persistent.items = [name]

    def wait_for_commit(self) -> None:
        """Waits for the save in flight, but for no upload, and raises its error."""
        self._saver.settle_and_raise()

    def held_steps(self) -> set[int]:
        """Every step that a restart could find, including those about to be deleted."""
        view = self._saver.view
        ahead = view.history.before(LARGEST_STEP, force=True)  # A restore abandons nothing.
        return view.held() | dataclasses.replace(view, history=ahead).held()


class FrontManager(CheckpointManager):
    """For `orbax_v0` and `orbax_v1`. It has no persistent tier, since Orbax does the uploads.

    Every process makes the same calls, unless one says otherwise.
    """

    _verify_on_open = AdapterManager._verify_on_open

    def __init__(
        self,
        local_directory: os.PathLike[str],
        run: str,
        options: CheckpointManagerOptions,
        stored: Callable[[], Contents],
    ) -> None:
        """`stored` opens the step that a save's numbers are compared with if RAM has none."""
        self._run = run
        super().__init__(local_directory, options=options)
        self._saver.flaws.outside = stored
        self._pinned: dict[int, Entry] = {}
        self._restored: dict[int, Entry] = {}  # Since the last save.
        votes = self._session.votes
        assert votes.saves.scope
        # For the trainer's thread. Its votes fail as soon as those of the saves do.
        self.group = Group(
            options.timeout,
            options.timeout + options.persistent.timeout,
            (*votes.saves.scope, "adapter"),
        )
        self.early_trigger = EarlyTrigger(votes.early_upload, self._watch)

    @property
    def _history(self) -> History:
        return self._saver.ledger.history

    @property
    def is_stranded(self) -> bool:
        """Whether it was opened on commits of which none can be recovered."""
        return self._saver.view.history.stranded

    @property
    def hands_over(self) -> bool:
        return self._session.hands_over

    def _is_overdue(self, step: int) -> bool:
        return False  # The adapter has more to do after a save, and then decides for itself.

    def tell_launcher(self, place: str, first_name: str, is_stored: bool) -> None:
        run = RamRun.of(self._session.tiers.local.path, place, self._saver.view.options)
        run.report(is_orbaxs=True, first_name=first_name, is_stored=is_stored)

    def mark_finished(self) -> None:
        _local.mark_finished(self._session.tiers.local.path, True)

    def ending(self, cause: Cause) -> Ending:
        """How to end, with Orbax's directory for a store. It is local."""

        def decide() -> Ending:
            now = Situation(
                cause,
                has_store=True,
                has_peers=self.group.size > 1,
                is_signalled=self._watch.signalled,
                has_stop_step=self._watch.step is not None,
                has_gone_bad=self._saver.wait(0) and self.has_verdict,
                hands_over=self.hands_over,
            )
            return _session.decide_ending(now, self.group.timeout, self.group.store_timeout)

        self._saver.wait(decide().save_wait)
        return decide()  # That save may have failed.

    def is_due(self, step: int, latest: int | None) -> bool:
        """By the local options, if `latest` is the newest step that still counts."""
        options, view = self._saver.view.options.local, self._saver.view
        if self.hands_over:
            return True
        if options.should_save_fn:
            return bool(options.should_save_fn(step, latest))
        return (latest is None and bool(options.max_overhead)) or view.local_due(step)

    def wait_for_save(self, timeout: float = math.inf) -> bool:
        return self._saver.wait(timeout)

    def meet_to_end(self, timeout: float | None) -> None:
        """Waits for every process. A save that another has begun meanwhile fails."""
        self._session.check_open()
        saver, votes = self._saver, self._session.votes

        def meet() -> None:
            while saver.meet("close", None, timeout) is None:
                pass  # That process comes here next, or hangs and leaves it to the early upload.

        saver.wait()
        task = Task(saver.thread, lambda: votes.guarded(meet))
        task.wait()
        saver.settle()
        if task.error:
            raise task.error

    def delete_after(self, step: int) -> None:
        """Deletes all later steps, whole or not, and goes on from `step`, which may be -1."""
        with _runtime.watchdog_paused():
            _session.delete_after(*self._parts, step)

    def abandon(self, error: BaseException) -> None:
        self._session.abandon(error)

    def forget_bad_numbers(self) -> None:
        self._saver.forget_bad_numbers()

    @property
    def has_verdict(self) -> bool:
        """Whether the last save has failed, and all processes are there to learn that."""
        return self.is_verdict(self._saver.error)

    def is_verdict(self, error: BaseException | None) -> bool:
        is_own = error is self._saver.last_error
        if error is None or not is_own:
            return False
        has_stopped = self._session.votes.saves.abandoned
        return not (has_stopped or isinstance(error.__cause__, barrier.BarrierError))

    def settle(self) -> CheckpointError | None:
        """Waits for the save in flight. Its error is then the caller's to raise."""
        try:
            self._saver.settle_and_raise()
        except CheckpointError as error:
            return error
        return None

    @property
    def pinned(self) -> list[int]:
        return sorted(self._pinned)

    def pin(self, steps: Collection[int]) -> None:
        """Keeps these committed steps in their slots, beyond `max_to_keep`. It is local."""
        committed = self.committed()
        self._pinned = {step: committed[step] for step in sorted(steps) if step in committed}

    def put(self, step: int, state: Any, is_checked_in_full: bool, **arguments: Any) -> None:
        """Saves the step, in place of any earlier save of it."""
        saver, owed = self._saver, tuple(self._pinned.values())
        if is_checked_in_full:
            saver.compare_all_replicas()
        if self._history.before(step, force=True).owed != owed:
            saver.wait()  # Only one thread changes the history at a time.
            saver.ledger.owe_only(owed, step)
        self._restored = {}
        self.save(step, state, force=True, **arguments)

    def compare_replicas(self, step: int) -> None:
        """Those that the step's save has left out, as far as the trainer still has them."""

        def compare(_: object) -> None:
            problem, check = f"Cannot make step {step} persistent", self._saver.uploads.replicas
            with self._session.votes.saves.together("replicas", problem):
                if check and check.save.step == step:
                    check.compare_the_rest()

        self._saver.call("replicas", compare)

    def differing(self, step: int) -> list[Path]:
        """The leaves of which each process has a value of its own. It asks every process."""
        reader = self._session.tiers.reader(self.committed()[step])
        return [reader.layout.leaves[i].path for i in _reading.summarise_private(reader).differing]

    def fetch(self, step: int, targets: Mapping[str, Any]) -> Restored:
        # A leaf is matched by its dotted path, so a flat dict can stand for the trees.
        restored = self.restore(targets, step=step, partial=True, cast=True)
        assert restored
        self._restored = self._restored | {e.save.step: e for e in self._history.kept}
        return restored

    def committed(self) -> dict[int, Entry]:
        """The saves that this process knows to be committed. Safe in any thread."""
        return self._restored | self._pinned | {e.save.step: e for e in self._history.kept}

    def reading(self, saves: Collection[str]) -> AbstractContextManager[None]:
        """Keeps later saves out of the slots of these. Safe in any thread."""
        return self._session.tiers.local.pinning(saves)

    def peek(self, entry: Entry, targets: Mapping[str, Any]) -> Restored:
        """Like `fetch`, but with no vote and no effect on later saves. Safe in any thread.

        In a job of another size than the save's, it reads the own values of process 0.
        """
        group, size = self._session.votes.saves, entry.save.processes
        reader = self._session.tiers.reader(entry)
        process = group.index if group.size == size else 0, size
        contents = _reading.SaveContents(reader, _reading.summarise_private(reader), process)
        target = Target(targets, MatchOptions(partial=True, cast=True))
        return Assembly(contents, target, in_stages=True).read(process)
