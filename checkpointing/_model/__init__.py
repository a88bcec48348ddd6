"""What a checkpoint is: its leaves, where their shards lie, and which saves count.

It holds values and pure functions, and touches no file and no other process.
"""

from muster.checkpointing._model._blueprint import (
    Blueprint,
    Cut,
    Outline,
    Part,
    draw,
    lone_arrays,
    merge,
    with_stages,
)
from muster.checkpointing._model._catalog import (
    Catalog,
    Entry,
    Holding,
    Inventory,
    Listing,
    UploadMark,
    join_catalog,
)
from muster.checkpointing._model._chunks import BLOCK_BYTES, block_shape, blocks, chunk_shape
from muster.checkpointing._model._digest import Digest, catalog_from, digest_of
from muster.checkpointing._model._history import History
from muster.checkpointing._model._layout import (
    NO_LEAF,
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
    paste,
    unit_pieces,
    whole_box,
)
from muster.checkpointing._model._leaves import (
    Path,
    SavedLeaf,
    Shape,
    Size,
    Spec,
    array_prefix,
    check_alive,
    dotted,
    dtype_from,
    dtype_name,
    label,
    path_identity,
    path_of,
    spec_of,
)
from muster.checkpointing._model._matching import (
    Leeway,
    Mismatch,
    plain_tree,
    renamed,
    some_names,
    split,
    unmatched,
)
from muster.checkpointing._model._numbers import (
    INFINITY,
    NAN,
    batches_to_examine,
    cast,
    examine,
    flaws_in,
)
from muster.checkpointing._model._packing import Packed, numbered, pack, unpack
from muster.checkpointing._model._parity import (
    LARGEST_UNIT,
    Hosts,
    Member,
    ParityGroup,
    Stripes,
    Term,
    fingerprint,
    members_of,
    parity_groups,
)
from muster.checkpointing._model._placement import Location, Replicas, Route, place_bundles
from muster.checkpointing._model._retention import (
    best,
    cut_short,
    is_milestone,
    ranking,
    retained,
)
from muster.checkpointing._model._room import shortage, slot_bytes, slot_count
from muster.checkpointing._model._shardings import (
    ShardingRecord,
    describe_sharding,
    rebuild_sharding,
)
from muster.checkpointing._model._spans import NOTHING, Flags, Ints, Spans
from muster.checkpointing._model._step_view import StepView
from muster.checkpointing._model._stock import ABSENT, PATIENCE, Homes, Run, Stock
from muster.checkpointing._model._timeline import FOREIGN, LARGEST_STEP, SaveInfo, Timeline, new_id
from muster.checkpointing._model._values import (
    LARGEST_METADATA,
    LARGEST_METRICS,
    LARGEST_PROCESS_STATE,
    Encoded,
    decode_value,
    encode_extra,
    encode_metrics,
    encode_value,
    is_function,
    is_unicode,
    is_value,
    member_of,
)
