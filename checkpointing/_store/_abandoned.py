"""Moves and removes abandoned steps, without owning the persistent directory."""

import posixpath

from muster.checkpointing import _base, _history
from muster.checkpointing._base import CheckpointError, Store
from muster.checkpointing._formats import COMMIT
from muster.checkpointing._history import SaveInfo
from muster.checkpointing._store import _bucket_owner, _steps


def set_aside(store: Store, name: str) -> None:
    """Moves a step out of sight in a directory that Orbax manages, and that so has no owner."""
    if not store.is_remote:
        if store.entries(name):
            _steps.move_to(store, _steps.ASIDE, name, name)
        return
    stamps, target = store.files(name), f"{_steps.ASIDE}/{_history.new_id()}/{name}"
    for paths in (stamps.keys() - {COMMIT}, stamps.keys() & {COMMIT}):
        _base.in_parallel(lambda path: store.copy(f"{name}/{path}", f"{target}/{path}"), [*paths])
    _bucket_owner.delete_listed(store, name, stamps)


def remove_abandoned(store: Store, name: str, save: SaveInfo) -> None:
    """Deletes the step at `name`, but only if it is still `save`."""
    if store.is_remote:
        stamps = store.files(name)
        _check(store, name, save)
        return _bucket_owner.delete_listed(store, name, stamps)
    if not name.startswith(f"{_steps.ASIDE}/"):
        # Out of the job's reach first, so that the job cannot replace it after the check.
        moved = _steps.move_to(store, _steps.ASIDE, name, posixpath.basename(name))
        try:
            _check(store, moved, save)
        except CheckpointError:
            store.rename(moved, name)
            raise
        name = moved
    store.rename(name, f"{name}{_steps.SCRATCH}")
    store.delete(posixpath.dirname(name))


def _check(store: Store, name: str, save: SaveInfo) -> None:
    if _steps.inspect_step(store, name, save.step).save != save:
        raise CheckpointError(f"A live job has just replaced step {save.step}. Try again.")


def remove_remains(store: Store) -> int:
    """Deletes all else that was set aside, such as damaged steps, and returns its bytes."""
    folders = store.directories(_steps.ASIDE)
    size = store.size(_steps.ASIDE) if folders else 0
    for folder in folders:
        store.delete(f"{_steps.ASIDE}/{folder}")
    return size
