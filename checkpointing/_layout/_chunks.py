"""Cuts large pieces into parts that are contiguous in memory. Pure functions."""

import functools
import math

from muster.checkpointing._layout._leaves import Shape, dtype_from
from muster.checkpointing._layout._table import Piece, box_shape, covering, overlap

BLOCK_BYTES = 16 << 20  # No transfer holds more of one piece in one buffer.


def rows_within(shard: Shape, itemsize: int, limit: int) -> Shape:
    """The largest shape of at most `limit` bytes whose boxes are contiguous in a shard."""
    shape = [max(size, 1) for size in shard]
    for axis in range(len(shape)):
        row = itemsize * math.prod(shape[axis + 1 :])
        shape[axis] = max(1, min(shape[axis], limit // row))
        if row <= limit:
            break
    return tuple(shape)


@functools.lru_cache(maxsize=4096)
def chunk_shape(shape: Shape, shard: Shape, itemsize: int, limit: int) -> Shape:
    """The shape of a stored array's chunks. If it can be, it is such that none spans two shards."""
    chunk = list(rows_within(shard, itemsize, limit))
    cut = [axis for axis, size in enumerate(chunk) if 1 < size < shard[axis]]
    for axis in cut:  # There is at most one.
        size, most = shard[axis], chunk[axis]
        counts = range(-(-size // most), 16 * -(-size // most))
        if size == shape[axis]:
            chunk[axis] = -(-size // counts[0])
        else:  # A size with no fitting divisor, such as a prime, would make a flood of tiny chunks.
            chunk[axis] = next((size // n for n in counts if size % n == 0), -(-most // 4))
    return tuple(chunk)


def blocks(piece: Piece, shape: Shape) -> list[Piece]:
    """The parts of a piece in a grid of a contiguous `shape`, in order. They have no padding."""
    found, offset, itemsize = [], piece.offset, dtype_from(piece.dtype).itemsize
    for cell in covering(piece.box, shape):
        box = overlap(cell, piece.box)
        size = itemsize * math.prod(box_shape(box))
        found.append(piece._replace(box=box, offset=offset, nbytes=size, padded=size))
        offset += size
    return found


def block_shape(piece: Piece) -> Shape:
    return rows_within(box_shape(piece.box), dtype_from(piece.dtype).itemsize, BLOCK_BYTES)
