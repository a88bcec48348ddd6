"""The local tier: a host's directory and its slots.

It keeps saves, but does not decide which.
"""

from muster.checkpointing._local._directory import (
    LIVE,
    Lease,
    folder_size,
    has_commits,
    is_finished,
    live_runs,
    local_path,
    mark_finished,
    recorded_timeline,
    remove_run,
    run_path,
    run_size,
    runs_in,
    split_run_path,
)
from muster.checkpointing._local._loop_files import LoopFiles
from muster.checkpointing._local._manifest import Kind, Manifest
from muster.checkpointing._local._memory import is_in_ram, memory_pools
from muster.checkpointing._local._preallocator import Preallocator
from muster.checkpointing._local._slot import Slot
from muster.checkpointing._local._sources import OwnSlots, PinnedSlots, drop_damaged, fill_buffers
from muster.checkpointing._local._tier import LocalTier
from muster.checkpointing._local._writer import SlotWriter
