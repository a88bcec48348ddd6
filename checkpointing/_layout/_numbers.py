"""Looks at the numbers in arrays: for NaNs and infinities, and for casts that would change them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from muster.checkpointing import _base
from muster.checkpointing._layout._leaves import dtype_from
from muster.checkpointing._layout._table import Piece

NAN, INFINITY = 1, 2  # The flaws that some numbers can have, as bits.
_BLOCK = 2 << 20  # Bytes that the search still finds in the cache after their checksum.


@functools.cache
def _is_inexact(name: str) -> bool:
    return bool(jnp.issubdtype(dtype_from(name), jnp.inexact))


@functools.cache
def _codes(dtype: np.dtype[Any]) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
    """For a float of one or two bytes, each bit pattern's flaws, and the patterns with any."""
    codes = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype).astype(np.float32)
    flaws = (NAN * np.isnan(values) + INFINITY * np.isinf(values)).astype(np.uint8)
    return flaws, codes[flaws > 0]


def flaws_in(data: Any, name: str) -> int:
    """NumPy's `max` passes a NaN on at the speed of memory, but only for its own wide floats."""
    if not _is_inexact(name):
        return 0
    values = np.frombuffer(data, dtype_from(name))
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    if values.itemsize > 2 or not values.dtype.isnative:
        if np.isfinite(top := values.max()) and np.isfinite(values.min()):
            return 0
        return NAN * bool(np.isnan(top)) + INFINITY * bool(np.isinf(values).any())
    flaws, codes = _codes(values.dtype)
    bits = values.view(codes.dtype)
    if values.itemsize == 1:
        has_any = any((bits == code).any() for code in codes)
    else:  # Each sign's flaws are its top patterns, and a signed view puts the positive ones first.
        has_any = bits.view(np.int16).max() >= codes[0] or bits.max() >= codes[len(codes) // 2]
    return int(np.bitwise_or.reduce(flaws[bits])) if has_any else 0


def batches_to_examine(pieces: Sequence[Piece]) -> Iterator[range]:
    """Cuts adjacent pieces into runs of one dtype that fit the cache, or that are one piece."""
    first = 0
    for number, piece in enumerate(pieces[1:], 1):
        start = pieces[first]
        if piece.dtype != start.dtype or piece.offset + piece.nbytes - start.offset > _BLOCK:
            yield range(first, number)
            first = number
    yield range(first, len(pieces))


def examine(data: memoryview, pieces: Sequence[Piece]) -> tuple[list[str], list[int]]:
    """The checksum and the flaws of each piece of a batch, for one read of the memory.

    `data` starts with the first piece. The padding between pieces can only cause a closer look.
    """
    first, last = pieces[0], pieces[-1]
    if first.nbytes > _BLOCK:
        total, flaws = _base.checksummer(), 0
        for start, stop in itertools.pairwise([*range(0, first.nbytes, _BLOCK), first.nbytes]):
            total.update(data[start:stop])
            flaws |= flaws_in(data[start:stop], first.dtype)
        return [total.hexdigest()], [flaws]
    parts = [data[(start := p.offset - first.offset) : start + p.nbytes] for p in pieces]
    checksums = list(map(_base.checksum, parts))
    if flaws_in(data[: last.offset + last.nbytes - first.offset], first.dtype):
        return checksums, [flaws_in(part, first.dtype) for part in parts]
    return checksums, [0] * len(pieces)


def cast(values: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Floats may be rounded. Raises ValueError for any other change, such as an overflow."""
    with np.errstate(all="ignore"):
        try:
            result = values.astype(dtype)
        except TypeError:  # NumPy cannot convert between some of the narrow types.
            result = values.astype(np.float32).astype(dtype)
        if jnp.issubdtype(dtype, jnp.inexact) and jnp.issubdtype(values.dtype, jnp.inexact):
            changed = np.isfinite(result) != np.isfinite(values)
            if dtype.itemsize == 1:  # Some of these saturate.
                limits: Any = jnp.finfo
                changed |= np.abs(values.astype(np.float64)) > 1.5 * float(limits(dtype).max)
        else:
            changed = result.real.astype(np.longdouble) != values.astype(np.longdouble)
    if changed.any():
        raise ValueError(f"it holds {values[changed][0]}, which {dtype} cannot")
    return result
