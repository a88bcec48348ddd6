"""An emergency checkpoint manager: host RAM at every step, peers for lost hosts, then Orbax."""

from muster.checkpointing._errors import CheckpointError
from muster.checkpointing._manager import CheckpointManager
from muster.checkpointing._options import (
    CheckpointManagerOptions,
    LocalCheckpointOptions,
    PersistentCheckpointOptions,
)
from muster.checkpointing._restore import Restored
from muster.checkpointing._stats import SaveStats

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "CheckpointManagerOptions",
    "LocalCheckpointOptions",
    "PersistentCheckpointOptions",
    "Restored",
    "SaveStats",
]
