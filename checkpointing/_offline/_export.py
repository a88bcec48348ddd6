"""Writes a save out as an Orbax checkpoint or a safetensors file, a few shards at a time."""

import collections
import contextlib
import functools
import json
import os
import pathlib
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from muster.checkpointing import _base, _formats, _history, _layout, _reading, _store
from muster.checkpointing._base import CheckpointError, PersistentCheckpointOptions
from muster.checkpointing._formats import COMMIT, TENSOR_TYPES, StepWriter, Storage, UploadPlace
from muster.checkpointing._history import Timeline
from muster.checkpointing._layout import Encoded, SavedLeaf
from muster.checkpointing._offline._archive import Convention, name_like
from muster.checkpointing._reading import Reader
from muster.checkpointing._store import StepDirectory
from muster.runtime._internal import describe_size

Progress = Callable[[int], None]

_WHOLE = "muster-whole"
_METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000  # The safetensors library refuses a larger one.


def to_orbax(
    reader: Reader, timeline: Timeline, usual: Convention, destination: str, progress: Progress
) -> list[str]:
    """Writes `destination/STEP` as `usual`, but named like any steps there, and returns its path.

    An adapter's step gets Orbax's own layout. If that loses a value, a second path has Muster's.
    """
    directory, save = StepDirectory(destination, PersistentCheckpointOptions()), reader.save
    store = directory.store
    if directory.read_run():
        raise CheckpointError(f"{store.root} is a run's persistent directory. Export to a new one.")
    name = name_like(directory.steps(any_prefix=True), save.step) or usual.name
    private = _reading.summarise_private(reader)
    # A bucket cannot rename, so there the commit file alone tells a finished step.
    scratch = "" if store.is_remote else f".{_history.new_id()}{_store.SCRATCH}"

    def plain_writer(path: str) -> StepWriter:
        place = UploadPlace(path + scratch, items=usual.items)
        return StepWriter(store, place, "state", reader, Storage())

    writers = {name: plain_writer(name)}
    if shares := _formats.adapter_shares(private.process_states):
        place = UploadPlace(name + scratch)
        writers[name] = _formats.AdapterStepWriter(store, place, reader, shares)
        if private.differing or not writers[name].suits_orbax:
            writers[f"{_WHOLE}/{name}"] = plain_writer(f"{_WHOLE}/{name}")
    for path in filter(store.entries, writers):
        raise CheckpointError(f"{store.url(path)} exists already. Export to a new place.")
    try:
        for path, writer in writers.items():
            writer.write(0, save.bundles, progress)
            writer.finish(_formats.Summary("", save, timeline), "cpu:0", portable=True)
            store.write(f"{path}{scratch}/{COMMIT}", _store.marker("Committed", ""))
    except BaseException:
        for path in writers:
            store.delete(path + scratch)
        raise
    for path in writers if scratch else ():
        store.rename(path + scratch, path)
    return list(map(store.url, writers))


def to_safetensors(reader: Reader, destination: str, progress: Progress) -> str:
    """Python values go into the file's metadata, as their `repr`."""
    path = pathlib.Path(destination).expanduser()
    if "://" in destination or path.exists():
        raise CheckpointError(f"{destination} exists or is not local. Export to a new local file.")
    save, private = reader.save, _reading.summarise_private(reader)
    leaves = _every_value(reader, private.differing)
    _check_names(list(leaves.values()))
    metadata, dtypes, offsets, size = {}, {}, {}, 0
    for i, leaf in leaves.items():
        if leaf.spec.kind == "python":
            with contextlib.suppress(ValueError):  # An int may be too long. The record has it.
                metadata[_layout.dotted(leaf.path)] = repr(leaf.value)
        else:
            dtypes[i] = _safetensors_dtype(leaf.path, leaf.spec.dtype)
    metadata[_formats.STEP_KEY] = str(save.step)
    metadata[_formats.TREE_KEY] = _tree_record(reader, leaves.values(), private.process_states)
    header: dict[str, Any] = {_METADATA: metadata}
    for i in sorted(dtypes, key=lambda i: -dtypes[i].itemsize):  # Keeps every tensor aligned.
        shape = leaves[i].spec.shape
        offsets[i], size = size, size + dtypes[i].itemsize * int(np.prod(shape, dtype=np.int64))
        header[_layout.dotted(leaves[i].path)] = {
            "dtype": TENSOR_TYPES[dtypes[i].name],
            "shape": shape,
            "data_offsets": [offsets[i], size],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise CheckpointError(
            f"The step's Python values and process states need a header of "
            f"{describe_size(len(text))}, and safetensors allows {describe_size(_LARGEST_HEADER)}. "
            "Export to a directory."
        )
    start = 8 + len(text)

    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{save.id}.partial")
    try:
        with open(scratch, "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            os.posix_fallocate(file.fileno(), 0, start + size)
        for bundle in save.bundles:
            home = None if bundle < save.shared else bundle
            pieces = [piece for piece in reader.pieces(bundle) if (piece.leaf, home) in leaves]
            for batch in _reading.batches(pieces):
                for piece, buffer in zip(batch, reader.load(bundle, batch), strict=True):
                    shape = leaves[i := (piece.leaf, home)].spec.shape
                    tensor = np.memmap(scratch, dtypes[i], "r+", start + offsets[i], shape or (1,))
                    tensor.reshape(shape)[_layout.box_slices(piece.box)] = piece.view(buffer)
                    progress(piece.nbytes)
        scratch.rename(path)
    finally:
        scratch.unlink(missing_ok=True)
    return str(path)


def _every_value(reader: Reader, differing: list[int]) -> dict[tuple[int, int | None], SavedLeaf]:
    """By number and private bundle. A leaf that differs becomes one for each process."""
    shared, values, found = reader.save.shared, functools.cache(reader.private_values), {}
    for i, leaf in _reading.saved_leaves(reader, shared).items():
        if i not in differing:
            found[i, leaf.bundle] = leaf
            continue
        for process in reader.layout.leaves[i].holders or range(reader.save.processes):
            spec, value = values(shared + process)[i]
            path = (*leaf.path, f"process_{process}")
            found[i, shared + process] = SavedLeaf(path, spec, _layout.decode_value(value))
    return found


def _check_names(leaves: list[SavedLeaf]) -> None:
    counts = collections.Counter(_layout.dotted(leaf.path) for leaf in leaves)
    for leaf in leaves:
        name = _layout.dotted(leaf.path)
        is_reserved = name == _METADATA and leaf.spec.kind != "python"
        if is_reserved or counts[name] > 1 or not _layout.is_unicode(name):
            raise CheckpointError(
                f"A safetensors file cannot name a leaf {name!r}: the name is taken, or is not "
                "UTF-8. Export to a directory."
            )


def _tree_record(
    reader: Reader, leaves: Iterable[SavedLeaf], process_states: list[Encoded | None]
) -> str:
    """What `load` needs to give each leaf its type back. It names no devices."""
    described = []
    for path, spec, value, *_ in leaves:
        kind = "numpy" if spec.kind == "jax" and not spec.key_impl else spec.kind
        encoded = _layout.encode_value(value) if kind == "python" else None
        described.append((path, spec._replace(kind=kind, sharding=None), encoded))
    empties, metadata = reader.layout.table.empties, reader.header.metadata
    states = process_states if any(process_states) else None
    tree = _formats.ExportedTree(described, empties, metadata, reader.save.metrics, states)
    return _base.encode_record(tree).decode()


def _safetensors_dtype(path: _layout.Path, name: str) -> np.dtype[Any]:
    """The dtype itself, or for one that safetensors lacks, such as int4, one that holds it."""
    dtype = _layout.dtype_from(name)
    if dtype.name in TENSOR_TYPES:
        return np.dtype(dtype.name)  # In the host's byte order.
    for wider in (np.int8, np.float32, np.complex64):
        if np.can_cast(dtype, wider):
            return np.dtype(wider)
    raise CheckpointError(
        f"{_layout.label(path)} is {name}, which safetensors cannot hold. Export to a directory."
    )
