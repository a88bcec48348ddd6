"""The persistent tier: a run's steps on a file system or in a bucket, and notes about them.

Only the job that owns the directory can publish or delete in it.
"""

from muster.checkpointing._store._abandoned import remove_abandoned, remove_remains, set_aside
from muster.checkpointing._store._conventions import digits_in, items_in
from muster.checkpointing._store._notes import Answer, Claim, Closed, Decisions, Notes, Request
from muster.checkpointing._store._run_record import RUN_RECORD, RunRecord
from muster.checkpointing._store._step_directory import StepDirectory
from muster.checkpointing._store._steps import (
    ASIDE,
    SCRATCH,
    Step,
    displaced_steps,
    inspect_step,
    is_checkpoint,
    marker,
)
from muster.checkpointing._store._tier import PersistentTier
