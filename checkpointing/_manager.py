"""The checkpoint manager."""

import atexit
import os
import threading
import types
import weakref
from typing import Any, Self

from muster.barrier import _threads
from muster.checkpointing import _directory, _options, _preemption, _restore, _survey
from muster.checkpointing._errors import CheckpointError
from muster.checkpointing._job import Job
from muster.checkpointing._options import CheckpointManagerOptions
from muster.checkpointing._persistent import PersistentTier
from muster.checkpointing._restore import Restored
from muster.checkpointing._saver import Saver
from muster.checkpointing._stats import SaveStats
from muster.runtime import _checks, _spare
from muster.runtime._bootstrap import Point

_GRACE = 2.0  # Seconds that a save in flight gets when the manager is left without `close`.
_LARGEST_STEP = 2**63 - 1


class CheckpointManager:
    """Saves a training state to host RAM at every step, and now and then to persistent storage.

    ```python
    with CheckpointManager("/dev/shm/run", "gs://bucket/run") as manager:
        if restored := manager.restore(state):
            state, start = restored.state, restored.step + 1
        for step in range(start, steps):
            state = train_step(state)
            manager.save(step, state)
    ```

    Every process calls the constructor, `save`, `restore`, `reached_preemption` and `close`, in
    the same order. The other calls are local, and give the same answer on every process.

    Args:
        local_directory: A directory that only this host sees, normally in RAM.
        persistent_directory: A directory or bucket that all hosts see.
        options: The same on every process.
    """

    _verify_on_open = False

    def __init__(
        self,
        local_directory: str | os.PathLike[str],
        persistent_directory: str | os.PathLike[str] | None = None,
        *,
        options: CheckpointManagerOptions | None = None,
    ) -> None:
        options = CheckpointManagerOptions() if options is None else options
        _options.expect("options", options, CheckpointManagerOptions)
        _spare.reach(Point.MANAGER)
        job = self._job = Job(options)
        try:
            store = None
            if persistent_directory is not None:
                store = PersistentTier(persistent_directory, options.persistent)
            job.open(_directory.normalise(local_directory), store)
            self._saver = Saver(job)
            catalog = _survey.survey(job, self._verify_on_open)
            self._saver.resume(catalog, catalog.latest, fresh=job.is_new)
        except BaseException as error:
            if not isinstance(error, CheckpointError):  # The others have that one too.
                job.abandon(error)
            job.close()
            raise
        self._watch = _preemption.Watch()
        self._closed, self._pid = False, os.getpid()
        self._finalizer = weakref.finalize(self, _leave, job, self._saver, self._watch, self._pid)
        self._finalizer.atexit = False  # `weakref` may run its handler after JAX has shut down.
        _open_managers.add(self)

    def save(
        self,
        step: int,
        state: Any,
        *,
        process_state: Any = None,
        custom_metadata: Any = None,
        force: bool = False,
    ) -> bool:
        """Saves `state` if the step is due, and returns whether it did. Every process calls it.

        On return the state may be donated, deleted or changed. The rest happens in the background.

        Args:
            step: A non-negative integer. The latest step again is skipped. An earlier one raises.
            state: A pytree of JAX or NumPy arrays, typed PRNG keys, Python scalars and strings.
            process_state: This process's own JSON value or bytes, up to 16 MiB.
            custom_metadata: A JSON value for the whole step, up to 1 MiB. Process 0's counts.
            force: Writes the step to every tier that lacks it.

        Raises:
            CheckpointError: The previous local save failed. This step is then not saved.
        """
        step, saver, ledger = self._step(step), self._saver, self._saver.ledger
        self._watch.reached(step)
        force = bool(force) or step == self._watch.step
        latest = ledger.latest()
        if latest is not None and (step < latest or (step == latest and force)):
            saver.settle()  # If that save has failed, it no longer counts.
            saver.raise_error()
            latest = ledger.latest()
        if latest is not None and step < latest:
            raise ValueError(
                f"Cannot save step {step}: the latest step is {latest}. To go back, "
                "restore an earlier step first. To start over, use empty directories."
            )
        if step == latest and not force:
            return False
        if step in ledger.local_steps() and not saver.needs_timeline_for(step):
            saved = saver.persist(step)
        else:
            upload = ledger.upload_due(step) or (force and ledger.has_store)
            if saved := force or upload or ledger.local_due(step):
                saver.save(step, state, process_state, custom_metadata, force, upload)
        if saved and not self._job.options.enable_async_checkpointing:
            saver.settle(uploads=True)
            saver.raise_error()
        _spare.invite()
        return saved

    def restore(
        self, target: Any, *, step: int | None = None, partial: bool = False
    ) -> Restored | None:
        """Restores the newest step that can be recovered whole. Every process calls it.

        The next save abandons whatever came after the restored step.

        Args:
            target: The state's structure. Arrays or `jax.ShapeDtypeStruct`s give the shapes,
                dtypes and shardings. A leaf without a sharding gets the saved one.
            step: Restores exactly this step, or raises.
            partial: Lets the target leave out leaves that were saved.

        Returns:
            None only if this run has never committed a checkpoint.

        Raises:
            CheckpointError: Nothing can be recovered, or a peer or the store cannot be reached.
            ValueError: The target does not match. The message has the leaf's path.
        """
        self._check_open()
        step = None if step is None else self._step(step)
        self._saver.settle(uploads=True)
        with _restore.collector_paused():
            catalog = _survey.survey(self._job)
            restored = _restore.restore(self._job, catalog, target, step, bool(partial))
        if restored:
            self._saver.resume(catalog, restored.step)
        return restored

    def latest_step(self) -> int | None:
        """The newest step in any tier, counting a save as soon as it is accepted."""
        return self._saver.ledger.latest()

    def all_steps(self) -> list[int]:
        """The steps in any tier, in order."""
        return self._saver.ledger.steps()

    def should_save(self, step: int) -> bool:
        """Whether `save` would save this step."""
        step, ledger = self._step(step), self._saver.ledger
        latest = ledger.latest()
        if latest is not None and step <= latest:
            return False
        return step == self._watch.step or ledger.upload_due(step) or ledger.local_due(step)

    def reached_preemption(self, step: int) -> bool:
        """Whether the job should stop, after a SIGTERM to any process. Every process calls it.

        Call this or `save` at every step. It turns true on all processes at one step, at which
        `save` acts as forced.
        """
        return self._watch.reached(self._step(step))

    def wait_until_finished(self) -> None:
        """Waits for the save and the upload in flight, and then does `check_for_errors`."""
        self._saver.wait()
        self._saver.wait_for_upload()
        self.check_for_errors()

    def check_for_errors(self) -> None:
        """Raises `CheckpointError` if the last local save or the last upload has failed."""
        if error := self._saver.error or self._saver.upload_error:
            raise error

    def save_stats(self) -> list[SaveStats]:
        """What the last 100 saves cost this process, oldest first."""
        return [
            SaveStats(s.step, s.seconds.copy(), s.bytes.copy()) for s in self._saver.stats.copy()
        ]

    def close(self) -> None:
        """Makes the newest step persistent and lets go of everything. Every process calls it.

        Raises:
            CheckpointError: The last local save failed, or the newest step could not be uploaded.
        """
        if self._closed:
            return
        try:
            self._saver.settle()
            if self._saver.lost_peers:
                self._saver.raise_error()
            self._job.vote("close", None)  # Fails sooner than an upload would, if one is missing.
            self._saver.persist()
            self._saver.settle(uploads=True)
        except BaseException as error:
            self._abandon(error)
            raise
        self._closed = True
        self._finalizer.detach()
        self._watch.close()
        self._job.close()
        self.check_for_errors()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: types.TracebackType | None,
    ) -> None:
        """Closes the manager. After an exception it waits for no peer, and fails their waits."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._abandon(error)

    def _abandon(self, error: BaseException | None) -> None:
        self._closed = True
        if self._finalizer.detach():
            _leave(self._job, self._saver, self._watch, self._pid, error)

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError("This CheckpointManager is closed. Make a new one to go on.")

    def _step(self, step: int) -> int:
        self._check_open()
        step = _checks.integer("step", step, 0)
        if step > _LARGEST_STEP:
            raise ValueError(f"step must be below 2**63, but is {step}.")
        return step


def _leave(
    job: Job, saver: Saver, watch: _preemption.Watch, pid: int, error: BaseException | None = None
) -> None:
    """Lets go of a manager that was not closed."""
    if os.getpid() != pid:
        return
    if isinstance(threading.current_thread(), _threads.Background):
        # The garbage collector can run in any thread, even one that this would wait for.
        threading.Thread(target=_leave, args=(job, saver, watch, pid, error), daemon=True).start()
        return
    saver.wait(_GRACE)
    job.abandon(error)
    saver.wait(2 * _GRACE)
    saver.wait_for_upload(2 * _GRACE)
    watch.close()
    job.close()


_open_managers: weakref.WeakSet[CheckpointManager] = weakref.WeakSet()


@atexit.register
def _leave_all() -> None:
    for manager in list(_open_managers):
        manager._abandon(None)
