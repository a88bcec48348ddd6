"""What this process must write for a state of a given structure. Made once, used at every save."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from muster.checkpointing import _base, _model
from muster.checkpointing._model import Layout, Leaf, Location, Path, Piece, Replicas, Spec, Table
from muster.runtime import _internal as _runtime


class Transfer(NamedTuple):
    """One copy from a leaf into a piece."""

    piece: Piece
    offset: int  # Of the piece, in the data file.
    shard: int | None  # Which addressable shard. None if the leaf itself will do.
    part: tuple[Any, ...] = (...,)  # Where it goes in the piece.


def signature(leaves: list[Any]) -> list[Any]:
    """Equal for two states exactly if one plan serves both. It runs at every save: keep it fast."""
    return [(x.aval, x.sharding) if type(x) is _runtime.PlainArray else _token(x) for x in leaves]


def _token(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
        return leaf.shape, leaf.dtype, leaf.sharding
    if isinstance(leaf, np.ndarray | np.generic):
        return type(leaf), leaf.dtype, leaf.shape
    return None if type(leaf) in _model.PYTHON_TYPES else type(leaf)


class Plan:
    def __init__(self, state: Any, index: int, locations: Sequence[Location], copies: int) -> None:
        self.treedef: Any
        pairs, self.treedef = jax.tree_util.tree_flatten_with_path(state)
        values = [leaf for _, leaf in pairs]
        self.signature = signature(values)
        paths = [_model.path_of(keys) for keys, _ in pairs]
        _check_names(paths)
        shared, private = _model.Shardings(), _model.Shardings()
        is_shared = [_is_shared(value, len(locations)) for value in values]
        self.specs = [
            _model.spec_of(path, value, shared if flag else private)
            for path, value, flag in zip(paths, values, is_shared, strict=True)
        ]
        self.keys = [i for i, spec in enumerate(self.specs) if spec.key_impl]
        self.arrays = [i for i, spec in enumerate(self.specs) if spec.kind == "jax"]
        values = self.unwrap(values)

        arrays = {i: values[i] for i, flag in enumerate(is_shared) if flag and values[i].size}
        grids = _Grids()
        cuts = {i: grids.cut(array) for i, array in arrays.items()}
        sizes = [(grid, self.specs[i].nbytes(shard)) for i, (grid, shard) in cuts.items()]
        placement = _model.place_bundles(locations, copies, grids.replicas, sizes)
        leaves = [
            Leaf(path, spec if flag else None)
            for path, spec, flag in zip(paths, self.specs, is_shared, strict=True)
        ]
        for (i, (_, shard)), number in zip(cuts.items(), placement.leaf_maps, strict=True):
            leaves[i] = leaves[i]._replace(shard=shard, map=number)
        self.layout = Layout(Table(leaves, placement.maps, shared.descriptions, _empties(state)))
        self.routes = placement.routes
        self.table = _base.dump_json(self.layout.table)
        self.digest = _base.checksum(self.table)
        self.private_shardings = private.descriptions
        self.private_bundle = self.layout.shared + index
        self.holders = {b: [*r.writers, *r.receivers] for b, r in enumerate(self.routes)}
        self.incoming = [b for b, route in enumerate(self.routes) if index in route.receivers]

        self.offsets: dict[int, int] = {}
        self.pieces: dict[int, list[Piece]] = {}
        self.size = 0
        for bundle, route in enumerate(self.routes):
            if bundle == self.private_bundle:
                self._add(bundle, self.layout.private_pieces(self.private_specs))
            elif index in route.writers:
                self._add(bundle, self.layout.shared_pieces(bundle))
        self.transfers = [
            transfer
            for bundle, pieces in self.pieces.items()
            for piece in pieces
            for transfer in _transfers(
                values[piece.leaf], piece, self.offsets[bundle] + piece.offset
            )
        ]

    def _add(self, bundle: int, pieces: list[Piece]) -> None:
        self.offsets[bundle], self.pieces[bundle] = self.size, pieces
        self.size += _model.bundle_size(pieces)

    @property
    def private_specs(self) -> list[Spec]:
        return [self.specs[i] for i in self.layout.private_leaves]

    def unwrap(self, values: list[Any]) -> list[Any]:
        """Replaces typed PRNG keys by their raw data, in place."""
        for i in self.keys:
            values[i] = jax.random.key_data(values[i])
        return values

    def views(self, memory: memoryview) -> list[Any]:
        """For each transfer, the array within a data file's memory that it fills."""
        return [t.piece.view(memory, t.offset)[t.part] for t in self.transfers]

    def outline(self) -> dict[str, str]:
        """A phrase for each leaf, to show how two processes' states differ."""
        return {_model.label(leaf.path): self._phrase(leaf) for leaf in self.layout.leaves}

    def _phrase(self, leaf: Leaf) -> str:
        if leaf.spec is None or leaf.spec.sharding is None:
            return "host-local"
        sharding = self.layout.table.shardings[leaf.spec.sharding] or {}
        weak = "weak " if leaf.spec.weak else ""
        return f"{weak}{leaf.spec} sharded {sharding.get('spec')} over {sharding.get('axes')}"


def _is_shared(value: Any, processes: int) -> bool:
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        return False
    return processes == 1 or not value.sharding.is_fully_addressable


def _check_names(paths: list[Path]) -> None:
    seen: dict[str, Path] = {}
    for path in paths:
        if (other := seen.setdefault(_model.dotted(path), path)) is not path:
            raise ValueError(
                f"Cannot save the leaves at {other!r} and {path!r}: Orbax's format would call "
                f"both {_model.dotted(path)!r}. Rename one."
            )


def _empties(state: Any) -> list[tuple[Path, str]]:
    def childless(node: Any) -> bool:
        return not jax.tree.leaves(node, is_leaf=lambda child: child is not node)

    def kind(node: Any) -> str:
        plain: dict[type, str] = {list: "List", tuple: "Tuple"}
        return "Dict" if isinstance(node, Mapping) else plain.get(type(node), "None")

    pairs, _ = jax.tree_util.tree_flatten_with_path(state, is_leaf=childless)
    return [(_model.path_of(keys), kind(node)) for keys, node in pairs if childless(node)]


class _Grids:
    """The distinct ways in which the arrays are cut, with the processes that hold each cell."""

    def __init__(self) -> None:
        self.replicas: list[list[Replicas]] = []
        self._numbers: dict[Any, int] = {}

    def cut(self, array: Any) -> tuple[int, _model.Shape]:
        shape, sharding = array.shape, array.sharding
        shard = tuple(sharding.shard_shape(shape))
        key = (sharding, tuple(size // step for size, step in zip(shape, shard, strict=True)))
        if key not in self._numbers:
            cells = collections.defaultdict(set)
            for device, index in sharding.devices_indices_map(shape).items():
                cells[_model.cell_of(_model.box_of(index, shape), shape)].add(device.process_index)
            self._numbers[key] = len(self.replicas)
            self.replicas.append([tuple(sorted(cells[cell])) for cell in range(len(cells))])
        return self._numbers[key], shard


def _transfers(value: Any, piece: Piece, offset: int) -> list[Transfer]:
    if not isinstance(value, jax.Array) or value.is_fully_replicated:
        return [Transfer(piece, offset, None)]
    boxes = {_model.box_of(s.index, value.shape): i for i, s in enumerate(value.addressable_shards)}
    if piece.box in boxes:
        return [Transfer(piece, offset, boxes[piece.box])]
    # A host-local array that is spread over this process's devices is saved as one piece.
    return [Transfer(piece, offset, i, _model.box_slices(box)) for box, i in boxes.items()]
