"""An emergency checkpoint manager: host RAM at every step, peers for lost hosts, then Orbax."""

from muster.checkpointing._base import (
    CheckpointError,
    CheckpointManagerOptions,
    LocalCheckpointOptions,
    PersistentCheckpointOptions,
    SaveStats,
)
from muster.checkpointing._manager import CheckpointManager
from muster.checkpointing._protocol import Restored

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "CheckpointManagerOptions",
    "LocalCheckpointOptions",
    "PersistentCheckpointOptions",
    "Restored",
    "SaveStats",
]
