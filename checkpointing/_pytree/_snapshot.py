"""Takes a state out of the caller's hands, and into a slot."""

import collections
import itertools
import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from muster.checkpointing import _base, _layout
from muster.checkpointing._layout import ABSENT, PATIENCE, PieceMap
from muster.checkpointing._pytree import _pinned
from muster.checkpointing._pytree._plan import WHOLE, Plan
from muster.checkpointing._pytree._rotation import Sampling, checksum_of_shard, twin_of
from muster.runtime import _internal as _runtime


def _default_bound() -> int:
    """XLA caps each GPU's pinned memory, and takes the inputs and any offloading from it too."""
    return (int(os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64)) << 30) // 4


def await_step(state: Any, thoroughly: bool) -> None:
    """Most states come from one computation, so that a wait for one array will do."""
    kinds = jax.Array, jax.Ref
    arrays = (leaf for leaf in reversed(jax.tree.leaves(state)) if isinstance(leaf, kinds))
    for leaf in arrays if thoroughly else itertools.islice(arrays, 1):
        (_runtime.array_in(leaf) if isinstance(leaf, jax.Ref) else leaf).block_until_ready()


class Room(Protocol):
    """Where the pieces of a save go. Each is known by its number among the plan's homes."""

    old: PieceMap  # What the last save has of them.
    piece_map: PieceMap

    def claim(self, numbers: Sequence[int]) -> None: ...

    def arrays(self, numbers: Sequence[int]) -> list[Any]: ...

    def held(self, number: int) -> np.ndarray[Any, Any]: ...

    def is_unchanged(self, number: int, part: tuple[Any, ...], value: Any) -> bool: ...


def _same_arrays(plan: Plan, leaves: list[Any], old: PieceMap) -> set[int]:
    """The pieces that the last save took from the very same immutable arrays."""
    return {
        number
        for number, (origin, position) in enumerate(zip(old.origins, plan.origins, strict=True))
        if origin is not None
        and position is not None
        and origin() is leaves[position]
        and old.slots[number] != ABSENT
        and not leaves[position].is_deleted()
    }


class Snapshot:
    """A piece that changed at the last save is copied. Any other is compared with it first."""

    def __init__(
        self,
        plan: Plan,
        leaves: list[Any],
        room: Room,
        sampling: Sampling,
        bound: int | None,
    ) -> None:
        """Starts the transfers from the devices, of up to `bound` bytes from each."""
        self.plan, self.sampling = plan, sampling
        specs, self._room = plan.structure.specs, room
        python = [i for i in plan.private_positions if specs[i].kind == "python"]
        self.values = {i: _layout.encode_value(leaves[i]) for i in python}
        same = _same_arrays(plan, leaves, room.old)
        room.piece_map.origins = [
            None if i is None else weakref.ref(leaves[i]) for i in plan.origins
        ]
        self._transfers = (
            [t for t in plan.transfers if t.piece not in same] if same else plan.transfers
        )
        self.size = plan.size - int(plan.homes.padded[list(same)].sum())  # The bytes that it reads.
        is_busy = (room.old.slots == ABSENT) | (room.old.heat == PATIENCE)
        is_busy[list(same)] = False
        self._busy = np.flatnonzero(is_busy).tolist()
        leaves = plan.structure.unwrap(leaves.copy())
        self._sources: list[Any] = [
            leaves[position] if shard is None else leaves[position].addressable_data(shard)
            for _, position, shard, _ in self._transfers
        ]
        # Not `addressable_data`, which gives a fully replicated array's first shard for any index.
        self._sources += [
            leaves[s.position].addressable_shards[s.replica[2]].data for s in sampling.wanted
        ]
        self._targets: dict[int, Any] = {}  # The array of each piece that has been claimed.
        self._changed: list[tuple[int, Any]] = []  # Sources that wait for their pieces' claims.
        self._caller, self._writers, self._cancelled = threading.get_ident(), set[int](), False
        self._bound = bound or _default_bound()
        self._waiting: dict[int, Any] = {}  # The device of each source that has yet to move.
        self._moving: dict[int, Any] = {}
        self._staged: set[int] = set()  # Those that are moving to pinned memory.
        if _pinned.needs_transfers():
            for i, source in enumerate(self._sources):
                if isinstance(source, jax.Array):
                    self._sources[i] = source.addressable_data(0)
                    (self._waiting[i],) = self._sources[i].sharding.device_set
            self._start_wave()

    def _start_wave(self) -> None:
        """Starts the transfers that fit within the bound. A larger shard goes alone, unpinned."""
        load: collections.Counter[Any] = collections.Counter()
        for i, device in self._moving.items():
            load[device] += self._sources[i].nbytes
        pinned = {}
        for i, device in list(self._waiting.items()):
            shard = self._sources[i]
            if load[device] and load[device] + shard.nbytes > self._bound:
                continue
            load[device] += shard.nbytes
            self._moving[i] = self._waiting.pop(i)
            if shard.nbytes <= self._bound and (place := _pinned.staging_memory(device)):
                pinned[i] = place
            else:
                self._sources[i] = twin_of(shard)
                self._sources[i].copy_to_host_async()
        # The runtime makes a later donation wait for these, so training overlaps them until then.
        shards = [self._sources[i] for i in pinned]
        staged = jax.device_put(shards, list(pinned.values()), may_alias=False)
        for i, array in zip(pinned, staged, strict=True):
            self._sources[i] = array
        self._staged.update(pinned)

    def _claim(self, pieces: list[int]) -> None:
        self._room.claim(pieces)
        self._targets.update(zip(pieces, self._room.arrays(pieces), strict=True))

    def copy(self) -> None:
        """Copies all but the last staged wave. After this, the caller may change the state."""
        self._claim(self._busy)
        while self._waiting:
            self._land(list(self._moving)[: -(-len(self._moving) // 2)])  # The rest keeps moving.
            self._start_wave()
        self._land([i for i in self._moving if i not in self._staged])
        if not self._moving and len(self._targets) == len(self._transfers) == len(self._sources):
            for (piece, _, _, part), source in zip(self._transfers, self._sources, strict=False):
                if source is None or part is not WHOLE or piece not in self._targets:
                    break
                self._targets[piece][...] = source  # The usual case, with no call in between.
            else:
                self._sources = []
        for i, source in enumerate(self._sources):
            if source is not None and i not in self._moving:
                self._deliver(i, source)
        self._write_changed(threads=1)

    def await_transfers(self) -> float:
        """For the background. Returns the seconds."""
        start = time.perf_counter()
        jax.block_until_ready([self._sources[i] for i in self._moving])
        return time.perf_counter() - start

    def drain(self) -> None:
        """Copies the staged shards as they arrive, and lets go of each. For the background."""
        self._land(list(self._moving))

    def _land(self, sources: list[int]) -> None:
        def land(i: int) -> None:
            with jax.transfer_guard("allow"):
                self._deliver(i, np.asarray(self._sources[i]))
            del self._moving[i]

        _base.in_parallel(land, sources, _base.copying_threads())
        self._write_changed(_base.copying_threads())

    def _write_changed(self, threads: int) -> None:
        if not self._changed:
            return
        changed, self._changed = self._changed, []
        parts = {self._transfers[i].piece: self._transfers[i].part for i, _ in changed}
        self._claim(list(parts))
        for piece, part in parts.items():
            if part is not WHOLE:  # Its other parts may have been found unchanged, and let go of.
                self._targets[piece][...] = self._room.held(piece)
        _base.in_parallel(lambda pair: self._deliver(*pair), changed, threads)

    def _deliver(self, i: int, source: Any) -> None:
        self._writers.add(thread := threading.get_ident())
        try:
            if self._cancelled:
                return
            if i >= len(self._transfers):
                sample = self.sampling.wanted[i - len(self._transfers)]
                self.sampling.checksums[sample.replica] = checksum_of_shard(source)
            elif (transfer := self._transfers[i]).piece in self._targets:
                self._targets[transfer.piece][transfer.part] = source
            elif not self._room.is_unchanged(transfer.piece, transfer.part, source):
                self._changed.append((i, source))
            self._sources[i] = None
        finally:
            self._writers.discard(thread)

    def cancel(self) -> None:
        """After Ctrl-C its threads can outlive the call. On return, none will write any more."""
        self._cancelled = True
        while self._writers - {self._caller}:
            time.sleep(0.001)
        self._sources, self._changed = [None] * len(self._sources), []

    @property
    def threads(self) -> int:
        """For checksums. On the CPU back end, training needs the other cores."""
        return _base.copying_threads() if self._staged else 1
