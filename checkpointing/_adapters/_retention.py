"""What Orbax's retention would do with a step from RAM."""

import datetime
from typing import Any

import jax
from orbax.checkpoint.checkpoint_manager import CheckpointInfo
from orbax.checkpoint.checkpoint_managers import PreservationContext

from muster import barrier
from muster.checkpointing._adapters._held import Held


def info_of(held: Held) -> Any:
    return CheckpointInfo(held.step, datetime.datetime.now(datetime.UTC), held.metrics)


def would_keep(orbax: Any, held: Held) -> bool:
    kept = orbax._preservation_policy.should_preserve(
        [*orbax._checkpoints, info_of(held)], context=PreservationContext()
    )
    return bool(kept[-1])


def would_refuse(orbax: Any, held: Held) -> bool:
    """Collective. Orbax raises if it moves a step to `todelete_subdir` that is there already."""
    if not (trash := orbax._options.todelete_subdir):
        return False
    verdict = None
    if jax.process_index() == 0:
        place = orbax._get_write_step_directory(held.step, orbax.directory / trash)
        verdict = place.exists() and not would_keep(orbax, held)
    return bool(barrier.broadcast(verdict, "muster.checkpointing trash"))
