"""Reads safetensors files, on a disk or in a bucket. The format has no checksums."""

import ast
import collections
import json
import posixpath
import re
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from muster.checkpointing import _base, _layout
from muster.checkpointing._base import CheckpointError, Damage, Store
from muster.checkpointing._layout import Path, SavedLeaf, Spec, TargetShard

TENSOR_TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
SUFFIX, INDEX = ".safetensors", ".safetensors.index.json"
# In the metadata of an export: its step, and as a record, what the tensors alone do not tell.
STEP_KEY, TREE_KEY = "muster.step", "muster.tree"

_DTYPES = {code: name for name, code in TENSOR_TYPES.items()}
_BLOCK_BYTES = 16 << 20
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.safetensors", re.DOTALL)


class ExportedTree(msgspec.Struct):
    leaves: list[tuple[Path, Spec, _layout.Encoded | None]]
    empties: list[tuple[Path, str]]
    metadata: _layout.Encoded | None
    metrics: str | None
    process_states: list[_layout.Encoded | None] | None = None


class _Tensor(NamedTuple):
    file: str
    start: int
    spec: Spec
    unknown_type: str | None = None  # Such as one of under 8 bits. Only reading it fails.


def shard_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number:05}-of-{count:05}{SUFFIX}"


def model_files(root: str, names: Collection[str]) -> list[str]:
    """Of the files in a folder, the index, or else all the tensor files if they make one model."""
    indices = [name for name in names if name.lower().endswith(INDEX)]
    files = indices or [name for name in names if name.lower().endswith(SUFFIX)]
    shard = next(filter(None, map(_SHARD.fullmatch, files)), None)
    whole = (
        [shard_name(shard[1], n + 1, int(shard[3])) for n in range(int(shard[3]))] if shard else []
    )
    if missing := [name for name in whole if name not in files]:
        raise CheckpointError(
            f"{posixpath.join(root, files[0])} is only a part of a model, which also has "
            f"{missing[0]}. Pass a folder with all {len(whole)} files and their index."
        )
    if len(indices) > 1 or (whole and len(whole) < len(files)):
        raise CheckpointError(
            f"{root} holds several models: {_layout.some_names((name,) for name in files)}. "
            "Pass the index or the file of one."
        )
    return files


class SafetensorsFiles:
    """The tensors of some files, or those that a sharded model's index lists."""

    def __init__(self, store: Store, files: Sequence[str]) -> None:
        self._store, self._homes = store, dict[str, str]()
        with _base.parsing(store.url(index := files[0])):
            if index.lower().endswith(INDEX):
                listed = json.loads(self._read(index))["weight_map"]
                self._homes = {name: posixpath.basename(file) for name, file in listed.items()}
                files = sorted(set(self._homes.values()))
            self._tensors = {file: dict[str, _Tensor]() for file in files}
            notes = {file: self._read_header(file) for file in files}
            for name, file in self._homes.items():
                if name not in self._tensors[file]:
                    raise Damage(
                        f"{store.url(file)} lacks the tensor {name!r}, which {index} lists"
                    )
            steps = {int(own[STEP_KEY]) for own in notes.values() if STEP_KEY in own}
            if len(steps) > 1:
                raise CheckpointError(
                    f"{store.root} holds exports of the steps {sorted(steps)}. Pass a single file."
                )
            self.step = max(steps, default=-1)
            # An export comes first, since only that has more than leaves.
            ordered = sorted(files, key=lambda file: TREE_KEY not in notes[file])
            first, *_ = trees = [self._tree(file, notes[file]) for file in ordered]
            self.leaves = {
                number: SavedLeaf(path, spec, _layout.decode_value(value))
                for number, (path, spec, value) in enumerate(x for t in trees for x in t.leaves)
            }
            self.empties = [empty for tree in trees for empty in tree.empties]
            self.metadata, self.metrics = _layout.decode_value(first.metadata), first.metrics
            states = first.process_states
            self.process_states = [*map(_layout.decode_value, states)] if states else None
        names = collections.Counter(_layout.dotted(leaf.path) for leaf in self.leaves.values())
        if twice := [name for name, count in names.items() if count > 1]:
            raise CheckpointError(
                f"Cannot read {store.root}: the tensor {twice[0]!r} is in two files."
            )

    def _read(self, file: str, start: int = 0, count: int | None = None) -> bytes:
        part = None if count is None else slice(start, start + count)
        if (data := self._store.read(file, part)) is None:
            raise CheckpointError(f"{self._store.url(file)} does not exist.")
        return data

    def _read_header(self, file: str) -> dict[str, str]:
        """Notes its tensors, and returns its metadata."""
        where, (size,) = self._store.url(file), struct.unpack("<Q", self._read(file, 0, 8))
        _base.check_record_size(size, f"the header of {where}")
        header = json.loads(self._read(file, 8, size))
        notes = header.pop("__metadata__", None) or {}
        for name, fields in header.items():
            if self._homes and self._homes.get(name) != file:
                continue
            unknown = None if fields["dtype"] in _DTYPES else str(fields["dtype"])
            spec = Spec("numpy", _DTYPES.get(fields["dtype"], "uint8"), tuple(fields["shape"]))
            start, stop = fields["data_offsets"]
            has_size = unknown or stop - start == spec.nbytes(spec.shape)
            if min(start, *spec.shape, 0) < 0 or not has_size:
                raise Damage(f"{where} gives the tensor {name!r} the wrong size")
            self._tensors[file][name] = _Tensor(file, 8 + size + start, spec, unknown)
        return dict(notes)

    def _tree(self, file: str, notes: dict[str, str]) -> ExportedTree:
        if TREE_KEY in notes:
            return _base.decode_record(
                notes[TREE_KEY].encode(), self._store.url(file), ExportedTree
            )
        # Another program wrote the file, or it is of format 1, which had values only as text.
        tensors = self._tensors[file].items()
        leaves: list[Any] = [(_layout.split(n) or ("",), t.spec, None) for n, t in tensors]
        for name in notes.keys() - {STEP_KEY} if STEP_KEY in notes else ():
            value = _layout.encode_value(_from_repr(notes[name]))
            leaves.append((_layout.split(name), Spec("python"), value))
        return ExportedTree(leaves, [], None, None)

    def fill(self, targets: Sequence[TargetShard]) -> Mapping[str, int]:
        """Reads the whole rows that each target overlaps."""
        tensors, blocks = collections.ChainMap(*self._tensors.values()), []
        for target in targets:
            tensor = tensors[name := _layout.dotted(self.leaves[target.leaf].path)]
            if tensor.unknown_type:
                raise CheckpointError(
                    f"Cannot read {self._store.url(tensor.file)}: the tensor {name!r} is "
                    f"{tensor.unknown_type}. Leave it out, with rename or partial."
                )
            row = tensor.spec.nbytes(tensor.spec.shape[1:])
            (low, high), rows = (*target.box, (0, 1))[0], max(1, _BLOCK_BYTES // row)
            for first in range(low, high, rows):
                blocks.append((target, tensor, first, min(first + rows, high), row))

        def read(block: tuple[TargetShard, _Tensor, int, int, int]) -> None:
            target, (file, start, spec, _), first, last, row = block
            data = self._read(file, start + first * row, (last - first) * row)
            box = ((first, last), *_layout.whole_box(spec.shape[1:]))[: len(spec.shape)]
            values = np.frombuffer(data, _layout.dtype_from(spec.dtype))
            values = values.astype(target.array.dtype, copy=False)  # An export may have widened it.
            _layout.paste(target.array, target.box, box, values.reshape(_layout.box_shape(box)))

        _base.in_parallel(read, blocks)
        return {"persistent": sum((last - first) * row for _, _, first, last, row in blocks)}


def _from_repr(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except ValueError:  # It holds a NaN or an infinity.
        return complex(text) if "j" in text else float(text)
