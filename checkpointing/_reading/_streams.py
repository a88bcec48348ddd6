"""Spreads the reads of some bundles over several streams."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from muster.checkpointing import _base
from muster.checkpointing._layout import Piece
from muster.checkpointing._reading import _reader
from muster.checkpointing._reading._reader import Reader

# Each stream waits a round trip between two batches, and one alone may not fill a fast link.
_PER_PEER, _MOST_PEER, _MOST_STORE = 4, 8, 16


def in_streams(
    reader: Reader,
    wanted: Mapping[int, Sequence[Piece]],
    read: Callable[[int, list[Piece], int], None],
) -> None:
    """Calls `read` with a bundle, a batch of its pieces, and the streams that it may use."""
    batches = [[(b, batch) for batch in _reader.batches(pieces)] for b, pieces in wanted.items()]
    # The bundles take turns, so that all their holders are busy.
    work = [unit for turn in itertools.zip_longest(*batches) for unit in turn if unit]
    streams = {
        "local": max(_base.copying_threads(), min(len(wanted), _MOST_PEER)),
        "peer": min(_PER_PEER * len(wanted), _MOST_PEER),
        "persistent": _MOST_STORE,
    }
    most = max((streams[reader.nearest_tier(bundle)] for bundle in wanted), default=1)
    large = sum(batch[0].nbytes > _reader.LARGE for _, batch in work)
    each = max(1, most // max(large, 1))
    _base.in_parallel(lambda unit: read(unit[0], unit[1], each), work, most)
