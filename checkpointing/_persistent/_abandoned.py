"""Removes abandoned steps from a persistent directory, which a live job may be using."""

import posixpath

from muster.checkpointing._base import CheckpointError
from muster.checkpointing._model import Save
from muster.checkpointing._persistent import _bucket_owner, _steps
from muster.checkpointing._persistent._store import Store


def remove_abandoned(files: Store, name: str, save: Save) -> None:
    """Deletes the step at `name`, but only if it is still `save`."""
    if files.is_remote:
        stamps = files.files(name)
        _check(files, name, save)
        return _bucket_owner.delete_listed(files, name, stamps)
    if not name.startswith(f"{_steps.ASIDE}/"):
        # Out of the job's reach first, so that the job cannot replace it after the check.
        moved = _steps.move_aside(files, name, name)
        try:
            _check(files, moved, save)
        except CheckpointError:
            files.rename(moved, name)
            raise
        name = moved
    files.rename(name, f"{name}{_steps.SCRATCH}")
    files.delete(posixpath.dirname(name))


def _check(files: Store, name: str, save: Save) -> None:
    if _steps.inspect_step(files, name, save.step).save != save:
        raise CheckpointError(f"A live job has just replaced step {save.step}. Try again.")


def remove_remains(files: Store) -> int:
    """Deletes all else that was set aside, such as damaged steps, and returns its bytes."""
    size = files.size(_steps.ASIDE) if files.directories(_steps.ASIDE) else 0
    for folder in files.directories(_steps.ASIDE):
        files.delete(f"{_steps.ASIDE}/{folder}")
    return size
