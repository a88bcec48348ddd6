"""The arrays of an Orbax pytree item: Zarr arrays in an OCDBT database, through tensorstore.

Orbax's own savers take live device arrays and meet through device collectives, which a background
thread must not issue. So Muster writes the same format, from the slots, with the same library.
"""

import dataclasses
import functools
import math
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorstore as ts

from muster.checkpointing import _model
from muster.checkpointing._model import Box, Shape, dtype_from
from muster.checkpointing._persistent._store import ABSENT, Store

MANIFEST = "manifest.ocdbt"
_CHUNK_BYTES = 64 << 20
_CODECS = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}]


@dataclasses.dataclass(frozen=True)
class Storage:
    """Orbax's storage settings."""

    chunk_bytes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # By dotted path.
    file_bytes: int | None = None


@functools.cache
def stored_dtype(name: str) -> np.dtype[Any] | None:
    """The dtype itself if Zarr has it, else raw bytes if it fits in one, else None."""
    dtype = dtype_from(name)
    if dtype.kind not in "SUO" and isinstance(getattr(ts, name, None), ts.dtype):
        return dtype
    return np.dtype(np.uint8) if dtype.itemsize == 1 else None


def _factor(size: int) -> int:
    """The smallest, or 0 if there is no small one."""
    return next((f for f in range(2, min(size, 1024) + 1) if size % f == 0), 0)


def chunk_shape(shard: Shape, itemsize: int, limit: int) -> list[int]:
    """A shape that divides the shard, so that no two processes write to one chunk."""
    chunk = [max(size, 1) for size in shard]
    while math.prod(chunk) * itemsize > limit:
        # An axis whose size is a large prime is not cut, since that would make a flood of tiny
        # chunks.
        cuts = [(size, axis, _factor(size)) for axis, size in enumerate(chunk) if _factor(size)]
        if not cuts:
            break
        _, axis, factor = max(cuts)
        chunk[axis] //= factor
    return chunk


@dataclasses.dataclass(frozen=True)
class Array:
    name: str
    dtype: np.dtype[Any]
    shape: Shape
    shard: Shape

    def chunk(self, storage: Storage) -> list[int]:
        limit = min(storage.chunk_bytes.get(self.name, _CHUNK_BYTES), storage.file_bytes or 2**62)
        return chunk_shape(self.shard, self.dtype.itemsize, limit)


class Item:
    def __init__(
        self, store: Store, path: str, *, ocdbt: bool = True, zarr3: bool = True, upload: str = ""
    ) -> None:
        """Two uploads with different ids can write to one path, and the first to `merge` wins."""
        self._store, self.path, self._ocdbt = store, path, ocdbt
        self._suffix = f"_{upload}" if upload else ""
        self._driver = "zarr3" if zarr3 else "zarr"
        # The cache holds the database's index, but no array data.
        self._context = ts.Context({"cache_pool#ocdbt": {"total_bytes_limit": 32 << 20}})
        self._opened: dict[str, Any] = {}

    def _database(self, part: str = "", storage: Storage | None = None) -> dict[str, Any]:
        base = self._store.spec(posixpath.join(self.path, part))
        if not self._ocdbt:
            return base
        spec: dict[str, Any] = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#ocdbt"}
        if storage:
            spec["config"] = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}
            spec["target_data_file_size"] = storage.file_bytes or 2**31
        return spec

    def _array(self, name: str, database: dict[str, Any]) -> dict[str, Any]:
        kvstore = {**database, "path": f"{database.get('path', '')}{name}/"}
        return {"driver": self._driver, "kvstore": kvstore}

    def open(self, names: Iterable[str], complete: bool = True) -> list[Any]:
        """`complete` says that every chunk was written, so that a missing one is damage."""
        names, database = list(names), self._database()
        options = {"recheck_cached": False, "context": self._context, "read": True}
        with self._store.errors(self.path):
            futures = {
                name: ts.open(
                    self._array(name, database) | {"fill_missing_data_reads": not complete},
                    **options,
                )
                for name in set(names) - self._opened.keys()
            }
            self._opened |= {name: self._store.wait(future) for name, future in futures.items()}
        return [self._opened[name] for name in names]

    def read(self, parts: Sequence[tuple[str, Box, np.ndarray[Any, Any]]]) -> None:
        """Reads each box of the named array into the buffer beside it."""
        arrays = self.open(name for name, _, _ in parts)
        with self._store.errors(self.path):
            futures = []
            for array, (_, box, buffer) in zip(arrays, parts, strict=True):
                view = buffer.view(array.dtype.numpy_dtype)
                target = ts.array(view, copy=False, write=True)
                futures.append(
                    target.write(array[_model.box_slices(box)].translate_to[0] if box else array)
                )
            for future in futures:
                self._store.wait(future)

    def _create(self, array: Array, database: dict[str, Any], storage: Storage, **how: Any) -> Any:
        metadata = {
            "shape": array.shape,
            "data_type": array.dtype.name,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": array.chunk(storage)},
            },
            "codecs": _CODECS,
        }
        spec = self._array(array.name, database)
        spec |= {"metadata": metadata, "store_data_equal_to_fill_value": True}
        return ts.open(spec, context=self._context, **how)

    def write(
        self, process: int, parts: Sequence[tuple[Array, Box, Any]], storage: Storage
    ) -> None:
        """Writes into the database of one process, which `merge` later joins to the others."""
        database = self._database(f"ocdbt.process_{process}{self._suffix}", storage)
        with self._store.errors(self.path):
            transaction = ts.Transaction()
            futures = []
            for array, box, data in parts:
                how = {"open": True, "create": True, "assume_metadata": True}
                target = self._store.wait(self._create(array, database, storage, **how))
                window = target.with_transaction(transaction)[_model.box_slices(box)]
                values = data.view(array.dtype)
                futures.append(window.write(values, can_reference_source_data_indefinitely=True))
            for future in futures:
                self._store.wait(future)
            self._store.wait(transaction.commit_async())

    def merge(self, arrays: Iterable[Array], storage: Storage) -> None:
        """Links every process's chunks into the item's database, and adds the arrays' metadata."""
        own = re.compile(rf"ocdbt\.process_\d+{self._suffix}")
        parts = filter(own.fullmatch, self._store.directories(self.path))
        # Tensorstore would add to a manifest that another job has written. So it gets one in
        # memory, which is stored at the end if there is still none.
        database = self._database(storage=storage) | {"manifest": "memory://"}
        wait = self._store.wait
        with self._store.errors(self.path):
            specs = [database, *map(self._database, parts)]
            root, *others = map(wait, [ts.KvStore.open(s, context=self._context) for s in specs])
            transaction = ts.Transaction(atomic=True)
            target = root.with_transaction(transaction)
            for future in [other.experimental_copy_range_to(target) for other in others]:
                wait(future)
            wait(transaction.commit_async())
            transaction = ts.Transaction(atomic=True)
            how = {"create": True, "transaction": transaction}
            for future in [self._create(array, database, storage, **how) for array in arrays]:
                wait(future)
            wait(transaction.commit_async())
            memory = wait(ts.KvStore.open("memory://", context=self._context))
            manifest = wait(memory.read(MANIFEST))
        if manifest.state == "value":  # A state without arrays has none.
            self._store.write(f"{self.path}/{MANIFEST}", manifest.value, ABSENT)
