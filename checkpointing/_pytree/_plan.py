"""What this process must write for a state of a given structure. Made once, used at every save."""

from typing import Any, NamedTuple

from muster.checkpointing import _base, _layout
from muster.checkpointing._layout import (
    Blueprint,
    Layout,
    ParityGroup,
    Piece,
    PieceOffsets,
    ShardingRecord,
)
from muster.checkpointing._pytree._structure import Structure

WHOLE = (...,)


class Transfer(NamedTuple):
    """One copy from a leaf into a piece."""

    piece: int  # Its number among the homes.
    position: int
    shard: int | None  # Which addressable shard. None if the leaf itself will do.
    part: tuple[Any, ...] = WHOLE  # Where it goes in the piece.


class Plan:
    def __init__(self, structure: Structure, blueprint: Blueprint, index: int) -> None:
        self.structure, self.blueprint, self.routes = structure, blueprint, blueprint.routes
        self.layout = layout = Layout(blueprint.table)
        self.table = _base.dump_json(layout.table)
        self.digest = _base.checksum(self.table)
        # For each leaf of the table that this process has, its position in the state.
        self.positions = {
            i: structure.positions[leaf.path]
            for i, leaf in enumerate(layout.leaves)
            if leaf.path in structure.positions
        }
        self.holders = {b: [*r.writers, *r.receivers] for b, r in enumerate(self.routes)}
        self.groups: dict[bool, dict[int, ParityGroup]] = {}  # By whether it has private bundles.
        self.incoming = [b for b, route in enumerate(self.routes) if index in route.receivers]

        self.private_bundle = layout.shared + index
        self.private_positions = [self.positions[i] for i in layout.leaves_in(self.private_bundle)]
        self._shardings = _layout.Distinct[ShardingRecord]()
        self.private_shardings = self._shardings.values
        self.private_specs = list(map(self._private_spec, self.private_positions))

        self.pieces = {
            bundle: layout.shared_pieces(bundle)
            for bundle, route in enumerate(self.routes[: layout.shared])
            if index in route.writers
        }
        self.pieces[self.private_bundle] = layout.private_pieces(
            self.private_bundle, self.private_specs
        )
        self.homes = PieceOffsets(layout, self.pieces)
        self.size = self.homes.size
        self.transfers = [
            t for pair in enumerate(self.homes.pieces) for t in self._transfers(*pair)
        ]
        # For each piece, the position of its leaf if that cannot change in place.
        origins = (self.positions[piece.leaf] for piece in self.homes.pieces)
        self.origins = [i if i in structure.immutable else None for i in origins]

    def _private_spec(self, position: int) -> _layout.Spec:
        if (spec := self.structure.specs[position]).kind != "jax":
            return spec
        record = self.structure.local_sharding(position)
        return spec._replace(sharding=self._shardings.number(record))

    def _transfers(self, number: int, piece: Piece) -> list[Transfer]:
        position = self.positions[piece.leaf]
        shards = self.structure.shards.get(position)
        if shards is None or _layout.whole_box(self.structure.specs[position].shape) in shards:
            return [Transfer(number, position, None)]
        if piece.box in shards:
            return [Transfer(number, position, shards[piece.box][0])]
        # A host-local array that is spread over this process's devices is saved as one piece.
        return [
            Transfer(number, position, numbers[0], _layout.box_slices(box))
            for box, numbers in shards.items()
        ]
