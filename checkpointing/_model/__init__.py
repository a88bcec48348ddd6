"""What a checkpoint is: its leaves, where their shards lie, and which saves count.

It holds values and pure functions, and touches no file and no other process.
"""

from muster.checkpointing._model._catalog import (
    Catalog,
    Entry,
    Holding,
    Inventory,
    Listing,
    UploadMark,
    join_catalog,
)
from muster.checkpointing._model._history import History
from muster.checkpointing._model._layout import (
    Arena,
    Box,
    Bytes,
    Description,
    Header,
    Layout,
    Leaf,
    Piece,
    Table,
    TargetShard,
    allocate,
    box_of,
    box_shape,
    box_slices,
    bundle_size,
    cell_of,
    covering,
    overlap,
    whole_box,
)
from muster.checkpointing._model._leaves import (
    LARGEST_METADATA,
    LARGEST_PROCESS_STATE,
    PYTHON_TYPES,
    Encoded,
    Path,
    SavedLeaf,
    Shape,
    Shardings,
    Size,
    Spec,
    check_alive,
    decode_value,
    dotted,
    dtype_from,
    dtype_name,
    encode_extra,
    encode_value,
    label,
    path_identity,
    path_of,
    spec_of,
)
from muster.checkpointing._model._placement import Location, Replicas, place_bundles
from muster.checkpointing._model._retention import cut_short, retained
from muster.checkpointing._model._shardings import ShardingRecord, rebuild_sharding
from muster.checkpointing._model._timeline import FOREIGN, SaveInfo, Timeline, new_id
