"""What a saved state is: its leaves, how they are cut into pieces, and where those lie.

It holds values and pure functions, and touches no file and no other process.
"""

from muster.checkpointing._layout._blueprint import (
    Blueprint,
    Cut,
    Distinct,
    Outline,
    Part,
    draw,
    lone_arrays,
    merge,
    with_stages,
)
from muster.checkpointing._layout._chunks import BLOCK_BYTES, block_shape, blocks, chunk_shape
from muster.checkpointing._layout._leaves import (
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
from muster.checkpointing._layout._matching import (
    MatchOptions,
    Mismatch,
    plain_tree,
    renamed,
    some_names,
    split,
    unmatched,
)
from muster.checkpointing._layout._numbers import (
    INFINITY,
    NAN,
    batches_to_examine,
    cast,
    examine,
    flaws_in,
)
from muster.checkpointing._layout._parity import (
    LARGEST_UNIT,
    Hosts,
    ParityGroup,
    ParityMember,
    Stripes,
    Term,
    fingerprint,
    parity_groups,
)
from muster.checkpointing._layout._piece_map import (
    ABSENT,
    PATIENCE,
    PieceMap,
    PieceOffsets,
    Segment,
)
from muster.checkpointing._layout._placement import Location, Route
from muster.checkpointing._layout._room import USUAL_COPIES, USUAL_KEEP, Fit, fits, slot_bytes
from muster.checkpointing._layout._shardings import (
    ShardingRecord,
    describe_sharding,
    rebuild_sharding,
)
from muster.checkpointing._layout._spans import NOTHING, Ints, Spans
from muster.checkpointing._layout._table import (
    NO_LEAF,
    Arena,
    Box,
    Bytes,
    Description,
    Header,
    Layout,
    Piece,
    TargetShard,
    allocate,
    box_of,
    box_shape,
    box_slices,
    bundle_size,
    cell_of,
    covering,
    overlap,
    pad,
    paste,
    unit_pieces,
    whole_box,
)
from muster.checkpointing._layout._values import (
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
