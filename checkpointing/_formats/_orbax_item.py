"""The arrays of an Orbax pytree item: Zarr arrays in an OCDBT database, through tensorstore.

Orbax's own savers take live device arrays and meet through device collectives, which a background
thread must not issue. So Muster writes the same format, from the slots, with the same library.
"""

import collections
import json
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorstore as ts

from muster.checkpointing import _base, _layout
from muster.checkpointing._base import ABSENT, Damage, Store
from muster.checkpointing._formats._zarr import METADATA, Put, Storage
from muster.checkpointing._layout import Box

MANIFEST = "manifest.ocdbt"
_FILE_BYTES = 8 << 20  # A file is closed once it has this much. Each is a stream of its own.
_BATCH_BYTES = 48 << 20
_BATCHES = 3  # That may be on their way to the store.
_COALESCING = {  # Reads of adjacent chunks share a request.
    "experimental_read_coalescing_threshold_bytes": 16 << 10,
    "experimental_read_coalescing_merged_bytes": _FILE_BYTES,
    "experimental_read_coalescing_interval": "1ms",
}


class _Database:
    """A new database, whose manifest stays in memory until `close`.

    GCS allows one write a second to an object. And given a manifest in the store, tensorstore would
    add to one that another job has written.
    """

    def __init__(self, store: Store, path: str, storage: Storage) -> None:
        self._store, self._path = store, path
        self.context = ts.Context({"cache_pool#ocdbt": {"total_bytes_limit": 32 << 20}})
        spec = _ocdbt(store, path) | {
            "manifest": "memory://",
            "config": {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8},
            "target_data_file_size": storage.file_bytes or _FILE_BYTES,
        }
        self._root = store.wait(ts.KvStore.open(spec, context=self.context))
        self._lock = threading.Lock()
        self._commits: collections.deque[Any] = collections.deque()
        self._begin()

    def _begin(self) -> None:
        self.batch, self._bytes = self._root.with_transaction(ts.Transaction(atomic=True)), 0

    def put(self, key: str, value: bytes) -> None:
        """Safe in several threads. It waits while the store is behind."""
        with self._lock, self._store.errors(self._path):
            self._store.wait(self.batch.write(key, value))
            self._bytes += len(value)
            if self._bytes >= _BATCH_BYTES:
                self._commit(_BATCHES)

    def _commit(self, pending: int) -> None:
        self._commits.append(self.batch.transaction.commit_async())
        self._begin()
        while len(self._commits) > pending:
            self._store.wait(self._commits.popleft())

    def close(self) -> None:
        with self._store.errors(self._path):
            self._commit(0)
            memory = self._store.wait(ts.KvStore.open("memory://", context=self.context))
            manifest = self._store.wait(memory.read(MANIFEST))
        if manifest.state == "value":  # A database without keys has none.
            self._store.write(f"{self._path}/{MANIFEST}", manifest.value, ABSENT)


def _ocdbt(store: Store, path: str) -> dict[str, Any]:
    spec = {"driver": "ocdbt", "base": store.spec(path), "cache_pool": "cache_pool#ocdbt"}
    return spec | _COALESCING if store.is_remote else spec


class Item:
    def __init__(
        self, store: Store, path: str, *, ocdbt: bool = True, zarr3: bool = True, upload: str = ""
    ) -> None:
        """Two uploads with different ids can write to one path, and the first to `merge` wins."""
        self._store, self.path, self._ocdbt = store, path, ocdbt
        self._suffix = f"_{upload}" if upload else ""
        self._driver = "zarr3" if zarr3 else "zarr"
        # The cache holds the database's index, but no array data.
        self._context = ts.Context({"cache_pool#ocdbt": {"total_bytes_limit": 128 << 20}})
        self._opened: dict[str, Any] = {}

    def open(
        self, names: Iterable[str], complete: bool = True, dtypes: Mapping[str, str] | None = None
    ) -> list[Any]:
        """`complete` says that every chunk was written, so that a missing one is damage.

        The arrays in `dtypes` are opened as that unsigned integer, whatever their metadata says.
        """
        names, dtypes = list(names), dtypes or {}
        options = {"recheck_cached": False, "context": self._context, "read": True}
        with self._store.errors(self.path):
            new = set(names) - self._opened.keys()
            assumed = self._metadata_as({name: dtypes[name] for name in new & dtypes.keys()})
            futures = {}
            for name in new:
                spec = {"kvstore": self._kvstore(name), "fill_missing_data_reads": not complete}
                if name in assumed:
                    spec |= {"metadata": assumed[name], "open": True, "assume_metadata": True}
                futures[name] = ts.open({"driver": self._driver, **spec}, **options)
            self._opened |= {name: self._store.wait(future) for name, future in futures.items()}
        return [self._opened[name] for name in names]

    def _kvstore(self, name: str) -> dict[str, Any]:
        base = _ocdbt(self._store, self.path) if self._ocdbt else self._store.spec(self.path)
        return {**base, "path": base.get("path", "") + _layout.array_prefix(name)}

    def _metadata_as(self, dtypes: Mapping[str, str]) -> dict[str, Any]:
        reads, found = {}, {}
        for name in dtypes:
            kvstore = self._store.wait(ts.KvStore.open(self._kvstore(name), context=self._context))
            reads[name] = kvstore.read(METADATA, staleness_bound=0)
        for name, read in reads.items():
            if (result := self._store.wait(read)).state != "value":
                raise Damage(f"{self._store.url(self.path)} has no value for {name!r}")
            with _base.parsing(self._store.url(self.path)):
                found[name] = json.loads(result.value) | {
                    "data_type": dtypes[name],
                    "fill_value": 0,
                }
        return found

    def read(self, parts: Sequence[tuple[str, Box, np.ndarray[Any, Any]]]) -> None:
        """Reads each box of the named array into the buffer beside it."""
        arrays = self.open(name for name, _, _ in parts)
        with self._store.errors(self.path):
            futures = []
            for array, (_, box, buffer) in zip(arrays, parts, strict=True):
                target = ts.array(buffer.view(array.dtype.numpy_dtype), copy=False, write=True)
                source = array[_layout.box_slices(box)].translate_to[0] if box else array
                futures.append(target.write(source))
            for future in futures:
                self._store.wait(future)

    def write(self, process: int, produce: Callable[[Put], None], storage: Storage) -> None:
        """Writes the database of one process, which `merge` later joins to the others."""
        path = f"{self.path}/ocdbt.process_{process}{self._suffix}"
        with self._store.errors(path):
            database = _Database(self._store, path, storage)
        produce(database.put)
        database.close()

    def merge(self, produce: Callable[[Put], None], storage: Storage) -> None:
        """Links every process's chunks into the item's database, and adds what `produce` puts."""
        own, store = re.compile(rf"ocdbt\.process_\d+{self._suffix}"), self._store
        parts = filter(own.fullmatch, store.directories(self.path))
        with store.errors(self.path):
            root = _Database(store, self.path, storage)
            specs = [_ocdbt(store, posixpath.join(self.path, part)) for part in parts]
            others = map(store.wait, [ts.KvStore.open(s, context=root.context) for s in specs])
            for future in [other.experimental_copy_range_to(root.batch) for other in others]:
                store.wait(future)
        produce(root.put)
        root.close()
