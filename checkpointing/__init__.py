"""An emergency checkpoint manager: host RAM at every step, peers for lost hosts, then Orbax."""

from muster.checkpointing._base import (
    BadNumbers,
    CheckpointError,
    CheckpointManagerOptions,
    LocalCheckpointOptions,
    PersistentCheckpointOptions,
    Restored,
    SaveStats,
)
from muster.checkpointing._manager import CheckpointManager
from muster.checkpointing._offline import follow, load

__all__ = [
    "BadNumbers",
    "CheckpointError",
    "CheckpointManager",
    "CheckpointManagerOptions",
    "LocalCheckpointOptions",
    "PersistentCheckpointOptions",
    "Restored",
    "SaveStats",
    "follow",
    "load",
]
