"""What every floor needs: errors, options, checksummed records, statistics and threads.

It touches no state, no checkpoint and no other process.
"""

from muster.checkpointing._base._errors import (
    BadNumbers,
    CheckpointError,
    Conflict,
    Damage,
    Drift,
    Permanent,
    Silent,
    Unreachable,
)
from muster.checkpointing._base._options import (
    CheckpointManagerOptions,
    LocalCheckpointOptions,
    PersistentCheckpointOptions,
    comparable_options,
    expect_options,
)
from muster.checkpointing._base._parallel import (
    copying_threads,
    in_parallel,
    in_parallel_then_in_order,
)
from muster.checkpointing._base._records import (
    FORMAT,
    LARGEST_RECORD,
    check_record_size,
    checksum,
    checksummer,
    decode_record,
    dump_json,
    encode_record,
    parsing,
)
from muster.checkpointing._base._restored import Restored
from muster.checkpointing._base._stats import EVENT, PHASES, SaveStats, phase
from muster.checkpointing._base._worker import Task, Worker
