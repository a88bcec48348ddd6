"""Writes one step to the persistent tier. See docs/format.md.

Shared leaves go into an ordinary Orbax item, as do the first holder's host-local leaves. A second
item holds the table, the checksums, and every process's private bundle.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from absl import logging

from muster.checkpointing import _base, _layout, _reading
from muster.checkpointing._base import ABSENT, CheckpointError, Store
from muster.checkpointing._formats import _orbax_metadata, _stored_step, _zarr
from muster.checkpointing._formats._orbax_item import Item
from muster.checkpointing._formats._orbax_metadata import OPAQUE, OWN_ITEM, Node
from muster.checkpointing._formats._stored_step import (
    HEADER,
    SUMMARY,
    BundleRecord,
    StepHeader,
    Summary,
)
from muster.checkpointing._formats._zarr import Array, Chunker, Put, Storage
from muster.checkpointing._layout import Piece, SavedLeaf, Spec
from muster.checkpointing._reading import Reader

_THREADS = 4  # Each holds up to three blocks.
_REQUESTS = 16


def _array(path: _layout.Path, spec: Spec, shard: _layout.Shape) -> Array | None:
    dtype = _zarr.stored_dtype(spec.dtype)
    return None if dtype is None else Array(_layout.dotted(path), dtype, spec.shape, shard)


class UploadPlace(NamedTuple):
    """Where one upload writes."""

    directory: str
    upload: str = ""  # Its id, in an object store, where a replaced job may write there too.
    items: tuple[str, ...] = ()  # Those that the directory's steps have, for this one to have too.


class StepWriter:
    """Writes all of a step but its commit file, and overwrites nothing."""

    def __init__(
        self, store: Store, place: UploadPlace, item: str, reader: Reader, storage: Storage
    ) -> None:
        self._store, self._reader, self._storage = store, reader, storage
        self._step, self._upload, self._usual_items, self._item_name = *place, item

    @functools.cached_property
    def _items(self) -> dict[str, Item]:
        names, layout = self._usual_items or (self._item_name,), self._reader.layout
        paths = [leaf.path for leaf in layout.leaves] + [path for path, _ in layout.table.empties]
        if len(names) > 1 and {path[0] if path[1:] else None for path in paths} != set(names):
            message = "The state is no dict of the trees %s, so it is saved as the one item %r."
            logging.log_first_n(logging.WARNING, message, 1, names, self._item_name)
            names = (self._item_name,)
        return {n: Item(self._store, f"{self._step}/{n}", upload=self._upload) for n in names}

    def _locate(self, path: _layout.Path) -> tuple[str, _layout.Path]:
        return _stored_step.locate(list(self._items), path)

    def _create(self, path: str, data: bytes) -> None:
        # S3 tells versions apart by content, so a replaced job's conditional delete would match an
        # equal file of its successor's. The upload's id, spelled in blanks, makes each one unique.
        bits = f"{int(self._upload, 16):b}" if self._upload else ""
        self._store.write(path, data + bits.replace("0", " ").replace("1", "\t").encode(), ABSENT)

    def _create_record(self, path: str, record: msgspec.Struct) -> None:
        fields = msgspec.structs.asdict(record)
        unique = {"upload": self._upload} if self._upload else {}
        self._store.write(f"{self._step}/{path}", _base.encode_record(fields | unique), ABSENT)

    def write(self, process: int, bundles: Sequence[int], progress: Callable[[int], None]) -> None:
        """Uploads a process's share. `progress` gets each batch's bytes, and may raise to stop."""
        reader = self._reader
        work = [(b, batch) for b in bundles for batch in _reading.batches(reader.pieces(b))]
        parts: dict[int, list[int]] = {bundle: [] for bundle in bundles}

        def upload(puts: dict[str, Put], bundle: int, batch: list[Piece]) -> None:
            last = batch[-1]
            chunkers = [self._chunker(bundle, piece, puts) for piece in batch]

            def take(blocks: list[Piece], buffers: list[Any]) -> None:
                for chunker, block, data in zip(chunkers, blocks, buffers, strict=True):
                    if chunker:
                        chunker.add(block.box, block.view(data))
                if bundle >= reader.layout.shared:
                    parts[bundle].append(blocks[0].offset)
                    end = blocks[-1].offset + blocks[-1].padded
                    padding = bytes(
                        last.offset + last.padded - end if end >= last.offset + last.nbytes else 0
                    )
                    path = _stored_step.data_file(self._step, bundle, blocks[0].offset)
                    self._create(path, b"".join([*buffers, padding]))
                progress(sum(block.nbytes for block in blocks))

            if batch[0].nbytes > _reading.LARGE:
                reader.stream_once(bundle, batch[0], lambda block, data: take([block], [data]))
            else:
                take(batch, reader.load(bundle, batch))
            for piece, chunker in zip(batch, chunkers, strict=True):
                if chunker:
                    self._complete(piece.leaf, chunker)

        def produce(puts: dict[str, Put]) -> None:
            """Opens the next item's database, or once all are open, fills them."""
            if name := next((name for name in self._items if name not in puts), None):
                self._items[name].write(process, lambda p: produce(puts | {name: p}), self._storage)
            else:
                _base.in_parallel(lambda unit: upload(puts, *unit), work, _THREADS)

        def record(bundle: int) -> None:
            contents = BundleRecord(reader.save.id, reader.describe(bundle), sorted(parts[bundle]))
            self._create_record(f"{OWN_ITEM}/bundle-{bundle}.json", contents)

        # A private bundle's record lists its data files. The others need not wait for the data.
        late = {bundle for bundle, _ in work if bundle >= reader.layout.shared}
        writes = [functools.partial(produce, {})]
        writes += [functools.partial(record, bundle) for bundle in bundles if bundle not in late]
        _base.in_parallel(lambda write: write(), writes, _REQUESTS)
        _base.in_parallel(record, list(late), _REQUESTS)

    def _chunker(self, bundle: int, piece: Piece, puts: dict[str, Put]) -> Chunker | None:
        """None for a piece that does not go into Orbax's item."""
        layout = self._reader.layout
        leaf, shard = layout.leaves[piece.leaf], _layout.box_shape(piece.box)
        item, path = self._locate(leaf.path)
        array = _array(path, leaf.spec or Spec("numpy", piece.dtype, shard), shard)
        speaks = array and layout.speaks_for(bundle, piece.leaf)
        return Chunker(array, piece.box, self._storage, puts[item]) if array and speaks else None

    def _complete(self, leaf: int, chunker: Chunker) -> None:
        reader, layout = self._reader, self._reader.layout
        for box in chunker.neighbours():
            bundle = layout.bundle_of(layout.leaves[leaf], box)
            piece = reader.index(bundle)[leaf, box]
            reader.stream(
                bundle, piece, lambda b, data: chunker.add_neighbours(b.box, b.view(data))
            )
        chunker.close()

    def finish(self, summary: Summary, device: str, portable: bool = False) -> None:
        """Joins what all have written. A `portable` step names no mesh, so it opens anywhere."""
        reader, store, step = self._reader, self._store, self._step
        contents = {name: self._nodes(name, portable) for name in self._items}

        def check_that_all_have_written() -> None:
            written = store.files(f"{step}/{OWN_ITEM}")
            if absent := [b for b in reader.save.bundles if f"bundle-{b}.json" not in written]:
                raise CheckpointError(
                    f"{store.url(step)} lacks {reader.contents(absent[0])}, which a process has "
                    "written. The persistent directory must be the same place on every host."
                )

        def describe_arrays(item: str, put: Put) -> None:
            nodes, scalars = contents[item]
            for array in filter(None, (node.array for node in nodes)):
                array.put_metadata(self._storage, put)
            for array, number in scalars:
                Chunker(array, (), self._storage, put).add((), number)

        files = {
            f"{item}/{name}": json.dumps(content).encode()
            for item, (nodes, _) in contents.items()
            for name, content in self._item_files(item, nodes, device).items()
        }
        records = self._records(summary, {n: _base.checksum(data) for n, data in files.items()})
        handlers, metrics = self._handlers(), self._metrics()
        metadata = _layout.decode_value(reader.header.metadata)
        about = _orbax_metadata.step_metadata(handlers, metadata, metrics)
        files[_orbax_metadata.STEP_METADATA] = json.dumps(about).encode()
        files |= {_orbax_metadata.METRICS: metrics.encode()} if metrics else {}
        for item in (*handlers, *self._items):
            files[f"{item}/{_orbax_metadata.COMMIT}"] = _orbax_metadata.COMMITTED
        writes: list[Callable[[], None]] = [
            check_that_all_have_written,
            *(
                functools.partial(item.merge, functools.partial(describe_arrays, n), self._storage)
                for n, item in self._items.items()
            ),
            *(functools.partial(self._create_record, *pair) for pair in records),
            *(functools.partial(self._create, f"{step}/{p}", data) for p, data in files.items()),
        ]
        _base.in_parallel(lambda write: write(), writes, _REQUESTS)

    @property
    def suits_orbax(self) -> bool:
        """Whether Orbax can read every leaf."""
        return all(n.type != OPAQUE for item in self._items for n in self._nodes(item, True)[0])

    def _handlers(self) -> dict[str, str]:
        trees = dict.fromkeys(self._items, _orbax_metadata.PYTREE_HANDLER)
        return {OWN_ITEM: _orbax_metadata.JSON_HANDLER} | trees

    def _metrics(self) -> str | None:
        return self._reader.save.metrics

    def _item_files(self, item: str, nodes: list[Node], device: str) -> dict[str, Any]:
        return _orbax_metadata.item_files(nodes, self._storage, device)

    def _records(self, summary: Summary, files: dict[str, str]) -> list[tuple[str, msgspec.Struct]]:
        (first, *more), own, save = self._items, self._reader.header, self._reader.save
        header = StepHeader(own.table, own.metadata, save.id, first, tuple(more), files)
        return [(HEADER, header), (SUMMARY, summary)]

    @functools.cached_property
    def _leaves(self) -> dict[int, SavedLeaf]:
        return _reading.saved_leaves(self._reader, self._reader.layout.shared)

    def _nodes(self, item: str, portable: bool) -> tuple[list[Node], list[tuple[Array, Any]]]:
        """The item's nodes, and the Python numbers among them, which have yet to be written."""
        layout = self._reader.layout
        empties = [(*self._locate(path), kind) for path, kind in layout.table.empties]
        nodes = [Node(path, kind) for home, path, kind in empties if home == item]
        scalars: list[tuple[Array, Any]] = []
        for i, leaf in enumerate(layout.leaves):
            (home, path), spec = self._locate(leaf.path), self._leaves[i].spec
            if home != item:
                continue
            if isinstance(value := self._value(i), str):
                nodes.append(_orbax_metadata.string_node(path, value))
            elif (
                isinstance(value, int | float | complex)
                and (number := np.asarray(value)).dtype != object
            ):
                array = Array(_layout.dotted(path), number.dtype, (), ())
                nodes.append(Node(path, "scalar", array))
                scalars.append((array, number))
            elif spec.kind != "python" and (found := _array(path, spec, leaf.shard or spec.shape)):
                on_devices = spec.key_impl or (spec.kind == "jax" and not portable)
                named = leaf.spec and spec.sharding is not None and not portable
                sharding = layout.table.shardings[spec.sharding or 0] if named else None
                is_number = spec.kind == "numpy_scalar" and np.issubdtype(found.dtype, np.number)
                kind = "jax.Array" if on_devices else "scalar" if is_number else "np.ndarray"
                kind = kind if _zarr.is_known(found.dtype) else OPAQUE
                nodes.append(Node(path, kind, found, None, spec.key_impl, sharding))
            else:  # Muster finds it in the private bundle.
                nodes.append(Node(path, OPAQUE))
        return nodes, scalars

    def _value(self, number: int) -> Any:
        """That of a Python leaf, or of an `np.str_`, which to Orbax is a string like any other."""
        leaf, reader = self._leaves[number], self._reader
        if leaf.spec.kind != "numpy_scalar" or _layout.dtype_from(leaf.spec.dtype).kind != "U":
            return leaf.value
        assert leaf.bundle is not None
        piece = reader.index(leaf.bundle).get((number, ()))  # An empty one has no bytes.
        return piece.view(reader.load(leaf.bundle, [piece])[0]).item() if piece else ""
