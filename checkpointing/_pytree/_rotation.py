"""Picks the replicas that a save checks although it does not write them."""

import contextlib
import random
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from muster.checkpointing import _base
from muster.checkpointing._layout import Box, Path
from muster.checkpointing._pytree._plan import Plan
from muster.runtime import _internal as _runtime

_SHARE = 1 / 32  # Of the cost of a save.
# Fixed costs, as the bytes that could be copied in the same time.
_SAVE, _TRANSFER, _SAMPLE, _BUNDLE, _SKIP = 6 << 20, 16 << 10, 64 << 10, 128 << 10, 32 << 10

Replica = tuple[Path, Box, int]  # With the number of the addressable shard. It holds in any plan.


class Sample(NamedTuple):
    """An addressable shard that should equal a piece of the save."""

    bundle: int
    leaf: int
    replica: Replica
    position: int
    nbytes: int


def samples_of(plan: Plan) -> list[Sample]:
    """All the shards that this process has, and does not write."""
    found = []
    for i, position in plan.positions.items():
        leaf, spec = plan.layout.leaves[i], plan.structure.specs[position]
        boxes = plan.structure.shards.get(position, {})
        # The piece of a host-local leaf is the whole leaf, which only a whole shard can equal.
        if 0 in spec.shape or (leaf.spec is None and len(boxes) != 1):
            continue
        nbytes = spec.nbytes(leaf.shard if leaf.spec else spec.shape)
        for box, shards in boxes.items():
            bundle = plan.layout.bundle_of(leaf, box) if leaf.spec else plan.private_bundle
            unwritten = shards[1:] if bundle in plan.pieces else shards
            found += [Sample(bundle, i, (leaf.path, box, n), position, nbytes) for n in unwritten]
    return sorted(found)


def checksum_of_shard(shard: Any) -> str:
    return _base.checksum(np.ascontiguousarray(shard).reshape(-1).view(np.uint8))


class Sampling:
    """The checksums of one save's unwritten replicas, as far as they have been taken."""

    def __init__(self, wanted: list[Sample], arrays: dict[int, Any]) -> None:
        self.wanted = wanted  # Those that the snapshot is to read.
        self.checksums: dict[Replica, str] = {}
        self.arrays = arrays  # Weak references to the leaves that cannot change, by position.

    @jax.transfer_guard("allow")
    def take_late(self, samples: Iterable[Sample]) -> None:
        """After the save, reads those that it has left out, if their arrays are still alive."""
        for sample in samples:
            source = self.arrays.get(sample.position)
            if sample.replica not in self.checksums and source and (array := source()) is not None:
                with contextlib.suppress(RuntimeError, ValueError):  # It has been donated.
                    data = jax.random.key_data(array) if _runtime.is_key(array) else array
                    shard = twin_of(data.addressable_shards[sample.replica[2]].data)
                    self.checksums[sample.replica] = checksum_of_shard(shard)


def twin_of(shard: Any) -> Any:
    """An array keeps its host copy for life, so read one that nothing else refers to."""
    return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


class Rotation:
    """Goes round all the unwritten replicas. One that is larger than the budget is saved up for.

    It keeps its place and its credit when the structure of the state changes.
    """

    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._credit = 0.0
        # A job that restarts often would otherwise check the same few every time.
        self._next = random.Random().randrange(1 << 30)
        # The array that each replica was last read from, and its checksum. It is not read again.
        self._known: dict[Replica, tuple[Any, str]] = {}

    def take(self, plan: Plan, samples: list[Sample], leaves: list[Any], whole: bool) -> Sampling:
        """`samples` are those of the plan. With `whole`, it takes them all."""
        if samples is not self._samples:
            self._adopt(samples)
        sampling = Sampling([], {i: weakref.ref(leaves[i]) for i in plan.structure.immutable})
        self._credit += _SHARE * (_SAVE + _TRANSFER * len(plan.transfers) + plan.size)
        bundle = None
        for _ in samples:
            sample = samples[self._next]
            source, checksum = self._known.get(sample.replica, (None, ""))
            is_known = source and source() is leaves[sample.position]
            cost = _SKIP if is_known else sample.nbytes + _SAMPLE
            cost += _BUNDLE * (sample.bundle != bundle)
            if cost > self._credit and not whole:
                return sampling
            self._credit -= cost
            self._next, bundle = (self._next + 1) % len(samples), sample.bundle
            if is_known:
                sampling.checksums[sample.replica] = checksum
            else:
                sampling.wanted.append(sample)
        self._credit = 0
        return sampling

    def _adopt(self, samples: list[Sample]) -> None:
        numbers = {sample.replica: number for number, sample in enumerate(samples)}
        turn = self._samples[self._next].replica if self._samples else None
        number = numbers[turn] if turn in numbers else self._next % (len(samples) or 1)
        self._samples, self._next = samples, number
        self._known = {key: known for key, known in self._known.items() if key in numbers}

    def remember(self, sampling: Sampling) -> None:
        for sample in sampling.wanted:
            if source := sampling.arrays.get(sample.position):
                self._known[sample.replica] = source, sampling.checksums[sample.replica]
