"""Writes a save out as safetensors, in one file or in shards with an index."""

import collections
import contextlib
import functools
import json
import os
import pathlib
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from muster.checkpointing import _base, _formats, _layout, _reading
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._formats import TENSOR_TYPES
from muster.checkpointing._layout import Encoded, MatchOptions, SavedLeaf
from muster.checkpointing._reading import Reader
from muster.runtime._internal import describe_size

_METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000  # The safetensors library refuses a larger one.

_Key = tuple[int, int | None]  # A leaf's number, and its private bundle.


class Selection(NamedTuple):
    only: str | None
    rename: Mapping[str, str | None]
    cast: str | None
    shard_bytes: int


def to_safetensors(
    reader: Reader, destination: str, selection: Selection, progress: Callable[[int], None]
) -> str:
    """Python values go into the first file's metadata, as their `repr`."""
    path, private = pathlib.Path(destination).expanduser(), _reading.summarise_private(reader)
    index, stem = path.with_name(path.stem + _formats.INDEX), path.stem
    leaves, empties = _selected(_every_value(reader, private.differing), reader, selection)
    _check_names(list(leaves.values()))
    groups = _shards(leaves, selection.shard_bytes)
    names = [_formats.shard_name(stem, n + 1, len(groups)) for n in range(len(groups))]
    paths = list(map(path.with_name, names)) if len(groups) > 1 else [path]
    if "://" in destination or any(taken.exists() for taken in (path, index, *paths)):
        raise CheckpointError(f"{destination} exists or is not local. Export to a new local file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = {p: p.with_name(f"{p.name}.{reader.save.id}.partial") for p in (*paths, index)}
    try:
        places: dict[_Key, tuple[pathlib.Path, int]] = {}
        for file, group in zip(paths, groups, strict=True):
            states = private.process_states if file == paths[0] and not selection.only else []
            record = _tree_record(
                reader, group.values(), empties if file == paths[0] else [], states
            )
            places |= _lay_out(scratch[file], group, reader.save.step, record)
        _fill(reader, leaves, places, progress)
        for file in paths:
            scratch[file].rename(file)
        if len(paths) > 1:
            scratch[index].write_text(_index(names, groups))
            scratch[index].rename(index)
    finally:
        for partial in scratch.values():
            partial.unlink(missing_ok=True)
    return str(index if len(paths) > 1 else path)


def _selected(
    leaves: dict[_Key, SavedLeaf], reader: Reader, selection: Selection
) -> tuple[dict[_Key, SavedLeaf], list[tuple[_layout.Path, str]]]:
    keys, empties = list(leaves), list(reader.layout.table.empties)
    paths = {n: leaves[key].path for n, key in enumerate(keys)}
    only = MatchOptions(rename={"": None, selection.only: ""} if selection.only else None)
    if selection.only and not any(map(only.moved, paths.values())):
        tops = _layout.some_names(dict.fromkeys(path[:1] for path in paths.values()))
        raise CheckpointError(f"--only {selection.only!r} fits no saved leaf. The step has {tops}.")
    for matching in only, MatchOptions(rename=selection.rename):
        paths, problems = _layout.renamed(paths, dict(empties), matching)
        if problems and matching is not only:
            raise CheckpointError(f"Cannot export: {' '.join(problems)}")
        empties = [(new, kind) for old, kind in empties if (new := matching.moved(old)) is not None]
    chosen = {keys[n]: leaves[keys[n]]._replace(path=path) for n, path in paths.items()}
    for key, leaf in chosen.items():
        if selection.cast and leaf.spec.kind != "python" and is_float(leaf.spec.dtype):
            chosen[key] = leaf._replace(spec=leaf.spec._replace(dtype=selection.cast))
    return chosen, empties


def is_float(name: str) -> bool:
    return bool(jnp.issubdtype(_layout.dtype_from(name), jnp.floating))


def _size(leaf: SavedLeaf) -> int:
    if leaf.spec.kind == "python":
        return 0
    return _safetensors_dtype(leaf).itemsize * int(np.prod(leaf.spec.shape, dtype=np.int64))


def _shards(leaves: dict[_Key, SavedLeaf], limit: int) -> list[dict[_Key, SavedLeaf]]:
    """A tensor that is larger than the limit has a file of its own."""
    groups, size = [dict[_Key, SavedLeaf]()], 0
    for key, leaf in leaves.items():
        if size and _size(leaf) and size + _size(leaf) > limit:
            groups, size = [*groups, {}], 0
        groups[0 if leaf.spec.kind == "python" else -1][key] = leaf
        size += _size(leaf)
    return groups


def _index(names: list[str], groups: list[dict[_Key, SavedLeaf]]) -> str:
    pairs = [(n, leaf) for n, group in zip(names, groups, strict=True) for leaf in group.values()]
    homes = {_layout.dotted(leaf.path): n for n, leaf in pairs if leaf.spec.kind != "python"}
    total = sum(_size(leaf) for _, leaf in pairs)
    return json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2)


def _lay_out(
    path: pathlib.Path, leaves: dict[_Key, SavedLeaf], step: int, record: str
) -> dict[_Key, tuple[pathlib.Path, int]]:
    """Writes a file's header, and returns where each tensor goes."""
    metadata, dtypes, offsets, size = {}, {}, {}, 0
    for key, leaf in leaves.items():
        if leaf.spec.kind == "python":
            with contextlib.suppress(ValueError):  # An int may be too long. The record has it.
                metadata[_layout.dotted(leaf.path)] = repr(leaf.value)
        else:
            dtypes[key] = _safetensors_dtype(leaf)
    # Version 4 of `transformers` refuses metadata without a format that it knows.
    metadata |= {"format": "pt", _formats.STEP_KEY: str(step), _formats.TREE_KEY: record}
    header: dict[str, Any] = {_METADATA: metadata}
    for key in sorted(dtypes, key=lambda key: -dtypes[key].itemsize):  # Keeps every tensor aligned.
        offsets[key], size = size, size + _size(leaves[key])
        header[_layout.dotted(leaves[key].path)] = {
            "dtype": TENSOR_TYPES[dtypes[key].name],
            "shape": leaves[key].spec.shape,
            "data_offsets": [offsets[key], size],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise CheckpointError(
            f"The step's Python values and process states need a header of "
            f"{describe_size(len(text))}, and safetensors allows {describe_size(_LARGEST_HEADER)}. "
            "Export to a directory."
        )
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        os.posix_fallocate(file.fileno(), 0, 8 + len(text) + size)
    return {key: (path, 8 + len(text) + offset) for key, offset in offsets.items()}


def _fill(
    reader: Reader,
    leaves: dict[_Key, SavedLeaf],
    places: dict[_Key, tuple[pathlib.Path, int]],
    progress: Callable[[int], None],
) -> None:
    for bundle in reader.save.bundles:
        home = None if bundle < reader.save.shared else bundle
        pieces = [piece for piece in reader.pieces(bundle) if (piece.leaf, home) in places]
        for batch in _reading.batches(pieces):
            for piece, buffer in zip(batch, reader.load(bundle, batch), strict=True):
                leaf, (path, start) = leaves[piece.leaf, home], places[piece.leaf, home]
                values, shape = piece.view(buffer), leaf.spec.shape
                if leaf.spec.dtype != piece.dtype:
                    try:
                        values = _layout.cast(values, _layout.dtype_from(leaf.spec.dtype))
                    except ValueError as error:
                        name = _layout.label(leaf.path)
                        raise CheckpointError(f"Cannot cast {name}: {error}.") from None
                tensor = np.memmap(path, _safetensors_dtype(leaf), "r+", start, shape or (1,))
                tensor.reshape(shape)[_layout.box_slices(piece.box)] = values
                progress(piece.nbytes)


def _every_value(reader: Reader, differing: list[int]) -> dict[_Key, SavedLeaf]:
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
    reader: Reader,
    leaves: Iterable[SavedLeaf],
    empties: list[tuple[_layout.Path, str]],
    process_states: list[Encoded | None],
) -> str:
    """What `load` needs to give each leaf its type back. It names no devices."""
    described = []
    for path, spec, value, *_ in leaves:
        kind = "numpy" if spec.kind == "jax" and not spec.key_impl else spec.kind
        encoded = _layout.encode_value(value) if kind == "python" else None
        described.append((path, spec._replace(kind=kind, sharding=None), encoded))
    metadata = reader.header.metadata
    states = process_states if any(process_states) else None
    tree = _formats.ExportedTree(described, empties, metadata, reader.save.metrics, states)
    return _base.encode_record(tree).decode()


def _safetensors_dtype(leaf: SavedLeaf) -> np.dtype[Any]:
    """The dtype itself, or for one that safetensors lacks, such as int4, one that holds it."""
    path, dtype = leaf.path, _layout.dtype_from(name := leaf.spec.dtype)
    if dtype.name in TENSOR_TYPES:
        return np.dtype(dtype.name)  # In the host's byte order.
    for wider in (np.int8, np.float32, np.complex64):
        if np.can_cast(dtype, wider):
            return np.dtype(wider)
    raise CheckpointError(
        f"{_layout.label(path)} is {name}, which safetensors cannot hold. Export to a directory."
    )
