"""All that Muster's other packages may use of `checkpointing`, beyond its public names."""

from muster.checkpointing._base import EVENT, PHASES, Damage, Drift, checksum
from muster.checkpointing._formats import TENSOR_TYPES
from muster.checkpointing._history import FALLBACK_STEPS, FOREIGN, Entry
from muster.checkpointing._layout import SavedLeaf, dotted, label, path_of
from muster.checkpointing._local import (
    LIVE,
    LocalTier,
    live_runs,
    local_path,
    remove_run,
    run_path,
    run_size,
    runs_in,
)
from muster.checkpointing._offline import (
    Gone,
    Run,
    Selection,
    is_float,
    open_runs,
    request_save,
    to_orbax,
    to_safetensors,
)
from muster.checkpointing._pytree import twin_of
from muster.checkpointing._salvage import SALVAGE, release
from muster.checkpointing._save import Supervision
from muster.checkpointing._store import ASIDE, RUN_RECORD, remove_abandoned, remove_remains
from muster.checkpointing._supervisor import Supervisor
