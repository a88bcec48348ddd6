"""What every floor needs: errors, options, records, statistics, threads and a store's files.

It knows nothing of states, checkpoints or other processes.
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
from muster.checkpointing._base._files import ABSENT, Store, store_root
from muster.checkpointing._base._options import (
    CheckpointManagerOptions,
    LocalCheckpointOptions,
    PersistentCheckpointOptions,
    comparable_options,
    expect_options,
)
from muster.checkpointing._base._packing import Packed, numbered, pack, unpack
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
