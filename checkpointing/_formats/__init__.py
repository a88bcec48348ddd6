"""The files of one step: Orbax's format, with Zarr and Muster's own records, and safetensors."""

from muster.checkpointing._formats._adapter_step import AdapterStepWriter, adapter_shares
from muster.checkpointing._formats._foreign import ForeignStep, is_item, items_of, state_items
from muster.checkpointing._formats._orbax_metadata import (
    COMMIT,
    METRICS,
    METRICS_ITEM,
    OWN_ITEM,
    STEP_METADATA,
    TREE_METADATA,
    step_metadata,
)
from muster.checkpointing._formats._safetensors import (
    INDEX,
    STEP_KEY,
    SUFFIX,
    TENSOR_TYPES,
    TREE_KEY,
    ExportedTree,
    SafetensorsFiles,
    model_files,
    shard_name,
)
from muster.checkpointing._formats._step_writer import StepWriter, UploadPlace
from muster.checkpointing._formats._stored_step import (
    SUMMARY,
    StoredStep,
    Summary,
    is_own_file,
    own_items_of,
    read_record,
)
from muster.checkpointing._formats._zarr import Storage
