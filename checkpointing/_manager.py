"""The checkpoint manager."""

import os
import types
import weakref
from collections.abc import Mapping
from typing import Any, Self

from muster import barrier
from muster.checkpointing import _base, _session
from muster.checkpointing._base import CheckpointManagerOptions, Restored, SaveStats
from muster.checkpointing._history import LARGEST_STEP
from muster.checkpointing._layout import MatchOptions
from muster.checkpointing._pytree import Target
from muster.checkpointing._save import Passed
from muster.runtime import _internal as _runtime
from muster.runtime._internal import Point, check_integer


class CheckpointManager:
    """Saves a training state to host RAM at every step, and now and then to persistent storage.

    ```python
    with CheckpointManager("/dev/shm/run", "gs://bucket/run") as manager:
        if restored := manager.restore(state, donate=True):
            state, start = restored.state, restored.step + 1
        for step in range(start, steps):
            state = train_step(state)
            manager.save(step, state)
    ```

    Every process calls the constructor, `save`, `restore`, `delete`, `reached_preemption` and
    `close`, in the same order. The other calls are local, and answer alike on every process.

    Args:
        local_directory: A directory that only this host sees, normally in RAM.
        persistent_directory: A directory or bucket that all hosts see.
        options: The same on every process.
    """

    _verify_on_open = False
    _run: str | None = None
    _is_asked = False  # Whether the script calls `reached_preemption`.
    _is_supervised = False  # Whether a `training.Loop` is running on it.

    def __init__(
        self,
        local_directory: str | os.PathLike[str],
        persistent_directory: str | os.PathLike[str] | None = None,
        *,
        options: CheckpointManagerOptions | None = None,
    ) -> None:
        options = CheckpointManagerOptions() if options is None else options
        _base.expect_options("options", options, CheckpointManagerOptions)
        _runtime.hold_spare_at(Point.MANAGER)
        with _runtime.watchdog_paused():
            self._session = _session.open_session(
                local_directory, persistent_directory, options, self._verify_on_open, self._run
            )
        self._saver, self._watch = self._session.saver, self._session.watch
        self._parts = self._session.tiers, self._session.votes, self._saver
        weakref.finalize(self, self._session.leave).atexit = False  # The session sees to the exit.

    def save(
        self,
        step: int,
        state: Any,
        *,
        process_state: Any = None,
        custom_metadata: Any = None,
        metrics: Mapping[str, Any] | None = None,
        force: bool = False,
    ) -> bool:
        """Saves `state` if the step is due, and returns whether it did. Every process calls it.

        On return the state may be donated, deleted or changed. The rest happens in the background.

        Args:
            step: A non-negative integer. An earlier step than the latest raises. The latest step
                again is skipped, but gets the metrics that it lacks.
            state: A pytree of JAX or NumPy arrays, references, typed PRNG keys and Python values.
            process_state: This process's own value, up to 16 MiB. It may hold JSON values, tuples,
                bytes, NumPy arrays and random generators.
            custom_metadata: A JSON value for the whole step, up to 1 MiB. Process 0's counts.
            metrics: A dict of JSON values and scalar arrays, up to 16 KiB. Process 0's count.
            force: Writes the step to every tier. It replaces an earlier save of the same step, and
                takes over that one's `process_state` and `custom_metadata` unless it has its own.

        Raises:
            BadNumbers: An array of the previous save had got a NaN or an infinity.
            CheckpointError: The previous local save failed, or a milestone cannot reach the store.
                This step is then not saved. A synchronous save also raises if its upload fails.
        """
        step = self._step(step)
        self._check_unsupervised("save")
        self._session.arrive(step)
        passed = Passed(state, process_state, custom_metadata, metrics)
        saved = self._saver.save(step, bool(force), self._session.last_step(step), passed)
        if saved or step != self.latest_step():  # The restored step is no sign of progress.
            barrier.progress(step)
            _runtime.invite_spare()
        if self._is_overdue(step):
            self._session.close()
        return saved

    def _is_overdue(self, step: int) -> bool:
        """A script that does not stop by itself must not keep the host that leaves."""
        return self._session.hands_over and not (self._is_asked and step == self._watch.step)

    def restore(
        self,
        target: Any = None,
        *,
        step: int | None = None,
        partial: bool = False,
        rename: Mapping[str, str | None] | None = None,
        cast: bool = False,
        keep_missing: bool = False,
        donate: bool = False,
    ) -> Restored | None:
        """Restores the newest step that can be recovered whole. Every process calls it.

        If the next save goes back over later steps, it abandons them all.

        Args:
            target: The state's structure. Arrays or `jax.ShapeDtypeStruct`s give the shapes,
                dtypes and shardings. A leaf without a sharding gets the saved one. With None, the
                state comes back as dicts and lists of NumPy arrays.
            step: Restores exactly this step, or raises.
            partial: Lets the target leave out leaves that were saved.
            rename: Maps a saved dotted path, with all below it, to the target's, or to None.
            cast: Converts to the target's dtypes. It may round a float, but raises for an overflow.
            keep_missing: Keeps the target's own value for a leaf that the checkpoint lacks.
            donate: Deletes each of the target's arrays as its replacement arrives, so that the
                devices never hold both states. If this raises, the target may be gone.

        Returns:
            None only if this run has never committed a checkpoint.

        Raises:
            CheckpointError: Nothing can be recovered, or a peer or the store cannot be reached.
            ValueError: The target does not match. The message lists every difference.
        """
        self._session.check_open()
        self._check_unsupervised("restore")
        step = None if step is None else self._step(step)
        matching = MatchOptions(bool(partial), rename, bool(cast), bool(keep_missing))
        wanted = Target(target, matching, bool(donate))
        with _runtime.restoring() as note_step:
            if restored := _session.restore(*self._parts, wanted, step):
                note_step(restored.step)
        return restored

    def delete(self, step: int) -> None:
        """Deletes a step from every tier, once the uploads have ended. Every process calls it.

        Raises:
            CheckpointError: There is no such step, or the store cannot be reached.
        """
        step = self._step(step)
        with _runtime.watchdog_paused():
            _session.delete(*self._parts, step)

    def best_step(self) -> int | None:
        """The persistent step that the policy's `BestN` ranks highest. None if none has metrics.

        A step counts as soon as its save is accepted, so this may wait for that save to commit.
        """
        self._session.check_process()
        return self._saver.best()

    def latest_step(self) -> int | None:
        """The newest step in any tier, counting a save as soon as it is accepted."""
        return self._saver.view.latest()

    def all_steps(self) -> list[int]:
        """The steps in any tier, in order."""
        return self._saver.view.steps()

    def should_save(self, step: int) -> bool:
        """Whether `save` would save this step."""
        step, view = self._step(step), self._saver.view
        latest = view.latest()
        if latest is not None and step <= latest:
            return False
        return step == self._watch.step or view.upload_due(step) or view.local_due(step)

    def reached_preemption(self, step: int) -> bool:
        """Whether the job should stop, after a SIGTERM to any process or `muster save --stop`.

        Every process calls this or `save` at every step. It turns true on all processes at one
        step, at which `save` acts as forced. If `muster run` goes on with the job, that step stays
        in RAM, and the process ends in `close`.
        """
        self._is_asked = True
        return self._session.arrive(self._step(step))

    def wait_until_finished(self) -> None:
        """Waits for the save and the upload in flight, and then does `check_for_errors`."""
        self._session.check_process()
        self._saver.wait()
        with _runtime.watchdog_paused():
            self._saver.uploads.wait()
        self.check_for_errors()

    def check_for_errors(self) -> None:
        """Raises `CheckpointError` if the last local save or the last upload has failed."""
        if error := self._saver.error or self._saver.uploads.report():
            raise error

    def save_stats(self) -> list[SaveStats]:
        """What the last 100 saves cost this process, oldest first."""
        return [
            SaveStats(s.step, s.seconds.copy(), s.bytes.copy()) for s in self._saver.stats.copy()
        ]

    def close(self) -> None:
        """Makes the newest step persistent and lets go of everything. Every process calls it.

        A clean exit does the same, and a failure then makes the exit status 1. After Ctrl-C the
        work goes on in the background, and a second call waits for it.

        Raises:
            CheckpointError: The last local save failed, or the newest step could not be uploaded.
        """
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: types.TracebackType | None,
    ) -> None:
        """Closes the manager. After an exception it waits for no peer, and fails their waits.

        After a SIGTERM, though, an exception first gets the newest committed step to the store.
        """
        if error is None or _runtime.is_clean_exit(error):
            self.close()
        else:
            self._session.abandon(error)

    def _check_unsupervised(self, call: str) -> None:
        if self._is_supervised:
            raise _base.CheckpointError(
                f"A training.Loop is running on this manager, so leave {call} to it. The options "
                "say which steps it saves, and `loop.report` gives them their metrics."
            )

    def _step(self, step: int) -> int:
        self._session.check_open()
        step = check_integer("step", step, 0)
        if step > LARGEST_STEP:
            raise ValueError(f"step must be below 2**63, but is {step}.")
        return step
