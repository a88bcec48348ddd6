"""Reads safetensors files, on a disk or in a bucket. The format has no checksums."""

import ast
import collections
import json
import struct
from collections.abc import Mapping, Sequence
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
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
# In the metadata of an export: its step, and as a record, what the tensors alone do not tell.
STEP_KEY, TREE_KEY = "muster.step", "muster.tree"

_DTYPES = {code: name for name, code in TENSOR_TYPES.items()}
_BLOCK_BYTES = 16 << 20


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


class SafetensorsFiles:
    """The tensors of one file, or of all the files of a sharded model."""

    def __init__(self, store: Store, files: Sequence[str]) -> None:
        self._store, self._tensors = store, {file: dict[str, _Tensor]() for file in files}
        with _base.parsing(store.url(files[0])):
            notes = {file: self._read_header(file) for file in files}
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

    def _read(self, file: str, start: int, count: int) -> bytes:
        if (data := self._store.read(file, slice(start, start + count))) is None:
            raise CheckpointError(f"{self._store.url(file)} does not exist.")
        return data

    def _read_header(self, file: str) -> dict[str, str]:
        """Notes its tensors, and returns its metadata."""
        where, (size,) = self._store.url(file), struct.unpack("<Q", self._read(file, 0, 8))
        _base.check_record_size(size, f"the header of {where}")
        header = json.loads(self._read(file, 8, size))
        notes = header.pop("__metadata__", None) or {}
        for name, fields in header.items():
            if fields["dtype"] not in _DTYPES:
                raise CheckpointError(
                    f"Cannot read {where}: the tensor {name!r} is {fields['dtype']}."
                )
            spec = Spec("numpy", _DTYPES[fields["dtype"]], tuple(fields["shape"]))
            start, stop = fields["data_offsets"]
            if min(start, *spec.shape, 0) < 0 or stop - start != spec.nbytes(spec.shape):
                raise Damage(f"{where} gives the tensor {name!r} the wrong size")
            self._tensors[file][name] = _Tensor(file, 8 + size + start, spec)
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
            tensor = tensors[_layout.dotted(self.leaves[target.leaf].path)]
            row = tensor.spec.nbytes(tensor.spec.shape[1:])
            (low, high), rows = (*target.box, (0, 1))[0], max(1, _BLOCK_BYTES // row)
            for first in range(low, high, rows):
                blocks.append((target, tensor, first, min(first + rows, high), row))

        def read(block: tuple[TargetShard, _Tensor, int, int, int]) -> None:
            target, (file, start, spec), first, last, row = block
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
