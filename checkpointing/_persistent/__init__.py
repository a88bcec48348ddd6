"""The persistent tier: steps in Orbax's format, on a file system or in a bucket.

Only the job that owns the directory can publish or delete in it.
"""

from muster.checkpointing._persistent._abandoned import remove_abandoned, remove_remains, set_aside
from muster.checkpointing._persistent._adapter_step import AdapterStepWriter, adapter_shares
from muster.checkpointing._persistent._conventions import digits_in, items_in
from muster.checkpointing._persistent._foreign import ForeignStep, items_of
from muster.checkpointing._persistent._gcs import BucketLayout
from muster.checkpointing._persistent._notes import Answer, Claim, Closed, Notes, Request
from muster.checkpointing._persistent._orbax_metadata import COMMIT, STEP_METADATA
from muster.checkpointing._persistent._run_record import RUN_RECORD, RunRecord
from muster.checkpointing._persistent._safetensors import (
    STEP_KEY,
    TENSOR_TYPES,
    TREE_KEY,
    ExportedTree,
    SafetensorsFiles,
)
from muster.checkpointing._persistent._step_directory import StepDirectory
from muster.checkpointing._persistent._step_writer import StepWriter, UploadPlace
from muster.checkpointing._persistent._steps import (
    ASIDE,
    SCRATCH,
    Step,
    displaced_steps,
    inspect_step,
    is_checkpoint,
    listing_of,
    marker,
    timeline_after_copied_steps,
)
from muster.checkpointing._persistent._store import Store
from muster.checkpointing._persistent._stored_step import (
    StoredStep,
    Summary,
)
from muster.checkpointing._persistent._tier import PersistentTier
from muster.checkpointing._persistent._zarr import Storage
