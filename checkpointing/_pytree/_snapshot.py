"""Takes a state out of the caller's hands, and into a slot."""

import functools
import time
from typing import Any

import jax
import numpy as np

from muster.checkpointing import _base, _model
from muster.checkpointing._model import Description, Encoded, Piece
from muster.checkpointing._pytree._plan import Plan
from muster.runtime import _internal as _runtime


@functools.cache
def staging_memory(device: Any) -> jax.sharding.Sharding | None:
    """Where a device's shards go on their way to the slot. None copies them straight there.

    On CPU a shard is host memory already, and a view that outlived `save` would stop the next
    step from reusing the donated buffer, which costs far more than the copy.
    """
    return None if device.platform == "cpu" else pinned_memory(device)


def pinned_memory(device: Any) -> jax.sharding.Sharding | None:
    if any(memory.kind == "pinned_host" for memory in device.addressable_memories()):
        return _runtime.single_device_sharding(device, memory_kind="pinned_host")
    return None


class Snapshot:
    def __init__(self, plan: Plan, leaves: list[Any], process_state: Encoded | None) -> None:
        """Starts every transfer from the devices at once."""
        self._plan = plan
        self._values = [
            _model.encode_value(leaves[i]) if plan.specs[i].kind == "python" else None
            for i in plan.layout.private_leaves
        ]
        self._process_state = process_state
        leaves = plan.unwrap(leaves)
        self._sources: list[Any] = [
            leaves[piece.leaf] if shard is None else leaves[piece.leaf].addressable_data(shard)
            for piece, _, shard, _ in plan.transfers
        ]
        self._staged: set[int] = set()
        self._targets: list[Any] = []
        device = jax.local_devices()[0]
        if device.platform != "cpu" or staging_memory(device):
            self._start_transfers()

    def _start_transfers(self) -> None:
        shards, places = {}, []
        for i, source in enumerate(self._sources):
            if isinstance(source, jax.Array):
                shard = self._sources[i] = source.addressable_data(0)
                if place := staging_memory(*shard.sharding.device_set):
                    shards[i] = shard
                    places.append(place)
                else:
                    shard.copy_to_host_async()
        # The runtime makes a later donation wait for these, so training overlaps them until then.
        staged = jax.device_put(list(shards.values()), places, may_alias=False)
        for i, array in zip(shards, staged, strict=True):
            self._sources[i] = array
        self._staged = set(shards)

    def await_step(self) -> float:
        """Waits for the computation that `copy` would wait for, and returns the seconds."""
        start = time.perf_counter()
        for i, source in enumerate(self._sources):
            if i not in self._staged and hasattr(source, "block_until_ready"):
                source.block_until_ready()
        return time.perf_counter() - start

    def copy(self, targets: list[Any]) -> None:
        """Copies what is not staged. After this, the caller may do as it likes with the state."""
        self._targets = targets
        for i, target in enumerate(self._targets):
            if i not in self._staged:
                target[...] = self._sources[i]
        self._sources = [s if i in self._staged else None for i, s in enumerate(self._sources)]

    def drain(self) -> None:
        """Copies the staged shards as they arrive, and lets go of each. For the background."""

        def move(i: int) -> None:
            self._targets[i][...] = np.asarray(self._sources[i])
            self._sources[i] = None

        _base.in_parallel(move, sorted(self._staged), self._threads)

    @property
    def _threads(self) -> int:
        """On the CPU back end, where nothing is staged, training needs the other cores."""
        return _base.copying_threads() if self._staged else 1

    def _checksums(self, data: memoryview, pieces: list[Piece]) -> str:
        sums = [""] * len(pieces)

        def take(piece: Piece) -> None:
            sums[piece.number] = _base.checksum(data[piece.offset : piece.offset + piece.nbytes])

        _base.in_parallel(take, pieces, self._threads)
        return "".join(sums)

    @property
    def has_private(self) -> bool:
        return bool(self._values) or self._process_state is not None

    def describe(self, memory: memoryview) -> dict[int, Description]:
        """Takes the checksums, and returns the description of each bundle written here."""
        plan = self._plan
        descriptions: dict[int, Description] = {
            bundle: {"checksums": self._checksums(memory[plan.offsets[bundle] :], pieces)}
            for bundle, pieces in plan.pieces.items()
        }
        descriptions[plan.private_bundle] |= {
            "specs": plan.private_specs,
            "shardings": plan.private_shardings,
            "values": self._values,
            "process_state": self._process_state,
        }
        return descriptions
