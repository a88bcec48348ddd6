"""Zarr 3 arrays as keys and values, to be written into an Orbax item.

Tensorstore's own Zarr driver would hold a whole piece and its encoding in memory until they are
committed, and takes far longer to open an array than to write a small one.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorstore as ts
import zstandard

from muster.checkpointing import _layout
from muster.checkpointing._layout import Box, Shape, dtype_from

METADATA = "zarr.json"
_CODECS = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}]

Put = Callable[[str, bytes], None]


@dataclasses.dataclass(frozen=True)
class Storage:
    """Orbax's storage settings."""

    chunk_bytes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # By dotted path.
    file_bytes: int | None = None


def is_known(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "SU" and isinstance(getattr(ts, dtype.name, None), ts.dtype)


@functools.cache
def stored_dtype(name: str) -> np.dtype[Any] | None:
    """In the host's byte order. None for a dtype that neither tensorstore nor a device has."""
    dtype = dtype_from(name)
    dtype = dtype if dtype.isnative else dtype.newbyteorder()
    return dtype if is_known(dtype) or dtype.type.__module__ == "ml_dtypes" else None


@functools.cache
def raw_dtype(name: str) -> str | None:
    """What to read an array as, if tensorstore would refuse its dtype, or refuse or change bytes.

    It refuses a bool that is 2, and extends the sign of an int4.
    """
    dtype = dtype_from(name)
    return None if is_known(dtype) and dtype.itemsize > 1 else f"uint{8 * dtype.itemsize}"


@functools.lru_cache(maxsize=4096)
def _metadata(dtype: np.dtype[Any], shape: Shape, chunk: Shape) -> bytes:
    """As tensorstore itself writes it. It names even a dtype that Orbax must then refuse."""
    grid = {"name": "regular", "configuration": {"chunk_shape": chunk}}
    known = dtype.name if is_known(dtype) else raw_dtype(dtype.name)
    metadata = {"shape": shape, "data_type": known, "chunk_grid": grid, "codecs": _CODECS}
    spec = {"driver": "zarr3", "kvstore": "memory://", "metadata": metadata}
    written = ts.open(spec, create=True).result().spec().to_json()["metadata"]
    return json.dumps(written | {"data_type": dtype.name}).encode()


@dataclasses.dataclass(frozen=True)
class Array:
    name: str
    dtype: np.dtype[Any]
    shape: Shape
    shard: Shape

    def chunk(self, storage: Storage) -> Shape:
        limits = storage.chunk_bytes.get(self.name), storage.file_bytes, _layout.BLOCK_BYTES
        return _layout.chunk_shape(
            self.shape, self.shard, self.dtype.itemsize, min(filter(None, limits))
        )

    def key(self, *parts: str) -> str:
        return _layout.array_prefix(self.name) + "/".join(parts)

    def put_metadata(self, storage: Storage, put: Put) -> None:
        put(self.key(METADATA), _metadata(self.dtype, self.shape, self.chunk(storage)))


class Chunker:
    """Turns one piece, block by block, into the chunks that start within it."""

    def __init__(self, array: Array, piece: Box, storage: Storage, put: Put) -> None:
        self._array, self._piece, self._put = array, piece, put
        self._chunk = array.chunk(storage)
        self._open: dict[Box, np.ndarray[Any, Any]] = {}
        self._missing: dict[Box, int] = {}  # The elements that each open chunk still lacks.

    def add(self, box: Box, values: np.ndarray[Any, Any]) -> None:
        for cell in _layout.covering(box, self._chunk):
            if any(start < low for (start, _), (low, _) in zip(cell, self._piece, strict=True)):
                continue
            if cell == box:
                self._emit(cell, values)
                continue
            if cell not in self._open:
                self._open[cell] = np.zeros(self._chunk, values.dtype)
                self._missing[cell] = math.prod(_layout.box_shape(self._inside(cell)))
            self._missing[cell] -= _layout.paste(self._open[cell], cell, box, values)
            if not self._missing[cell]:
                self._emit(cell, self._open.pop(cell))

    def _inside(self, cell: Box) -> Box:
        return _layout.overlap(cell, _layout.whole_box(self._array.shape))

    def neighbours(self) -> Iterator[Box]:
        """After the last block, the other pieces that its chunks reach into."""
        cells = map(self._inside, self._open)
        yield from {b for c in cells for b in _layout.covering(c, self._array.shard)} - {
            self._piece
        }

    def add_neighbours(self, box: Box, values: np.ndarray[Any, Any]) -> None:
        for cell, chunk in self._open.items():
            _layout.paste(chunk, cell, box, values)

    def close(self) -> None:
        for cell, chunk in self._open.items():
            self._emit(cell, chunk)

    def _emit(self, cell: Box, values: np.ndarray[Any, Any]) -> None:
        indices = (str(start // size) for (start, _), size in zip(cell, self._chunk, strict=True))
        values = values.astype(self._array.dtype, copy=False)  # It may swap the bytes.
        data = zstandard.compress(values.reshape(-1).view(np.uint8).data, 1)
        self._put(self._array.key("c", *indices), data)
