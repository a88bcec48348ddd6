"""Which steps stay in Orbax's directory: by its retention, and after a rollback."""

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any

import jax
from orbax.checkpoint import checkpoint_managers as policies
from orbax.checkpoint.checkpoint_manager import CheckpointInfo

from muster.barrier import _internal as _barrier
from muster.checkpointing import _base, _history, _store
from muster.checkpointing._adapters._ram_step import RamStep
from muster.checkpointing._base import CheckpointError


def info_of(ram_step: RamStep) -> Any:
    return CheckpointInfo(ram_step.step, datetime.datetime.now(datetime.UTC), ram_step.metrics)


def would_keep(orbax: Any, ram_step: RamStep) -> bool:
    kept = orbax._preservation_policy.should_preserve(
        [*orbax._checkpoints, info_of(ram_step)], context=policies.PreservationContext()
    )
    return bool(kept[-1])


@contextlib.contextmanager
def keeping(orbax: Any, step: int) -> Iterator[None]:
    """Around a save of the step that a restart needs. Retention spares it until the next save."""
    if jax.process_index() == 0 and (trash := orbax._options.todelete_subdir):
        old = orbax._get_write_step_directory(step, orbax.directory / trash)
        if old.exists():  # Orbax raises if it moves a step to the trash that is there already.
            old.rename(old.with_name(f"{old.name}.{_history.new_id()}"))
    own = orbax._preservation_policy
    orbax._preservation_policy = policies.AnyPreservationPolicy([own, policies.CustomSteps([step])])
    try:
        yield
    finally:
        orbax._preservation_policy = own


def abandon_after(orbax: Any, store: _base.Store, base: int) -> list[int]:
    """Collective. Sets the later steps aside, the newest last, and returns them."""
    steps, cause = sorted(int(i.step) for i in orbax._checkpoints if i.step > base), None
    try:
        for step in steps if jax.process_index() == 0 else []:
            _store.set_aside(store, orbax._get_write_step_directory(step, orbax.directory).name)
    except CheckpointError as error:
        cause = str(error)
    for _, text in _barrier.vote(cause, "muster.checkpointing rollback", store.timeout):
        raise CheckpointError(f"Cannot go back to step {base}: {text}")
    orbax._checkpoints.delete_if(lambda info: info.step > base)
    return steps
