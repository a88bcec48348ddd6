"""Looks at a whole state from the host, which only the rare steps that are run twice need."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from muster.checkpointing import _internal as _checkpointing
from muster.runtime import _internal as _runtime


@jax.transfer_guard("allow")
def host_copy(state: Any) -> Callable[[], Any]:
    """Returns what makes the state anew. Replicas take memory only once."""
    treedef: Any
    leaves, treedef = jax.tree.flatten(state)
    makers = list(map(_copy_leaf, leaves))
    return jax.transfer_guard("allow")(lambda: treedef.unflatten([make() for make in makers]))


def _copy_leaf(leaf: Any) -> Callable[[], Any]:
    if isinstance(leaf, jax.Ref):
        held = _copy_leaf(_runtime.array_in(leaf))
        return lambda: jax.new_ref(held())
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(
            "state must hold the first values, since there is no checkpoint, but has a "
            "ShapeDtypeStruct. Initialise it."
        )
    if not isinstance(leaf, jax.Array):
        kept = copy.deepcopy(leaf)
        return lambda: copy.deepcopy(kept)
    if _runtime.is_key(leaf):
        data, impl = _copy_leaf(jax.random.key_data(leaf)), jax.random.key_impl(leaf)
        return lambda: jax.random.wrap_key_data(data(), impl=impl)
    shards = leaf.addressable_shards
    places, devices = [str(shard.index) for shard in shards], [shard.device for shard in shards]
    distinct = dict(zip(places, shards, strict=True))
    values = {place: np.array(_on_host(shard)) for place, shard in distinct.items()}
    build = _runtime.assembler(
        leaf.shape, leaf.dtype, leaf.weak_type, leaf.sharding, leaf.committed
    )
    return lambda: build([values[place].copy() for place in places], devices)


def _on_host(shard: Any) -> np.ndarray[Any, Any]:
    return np.asarray(_checkpointing.twin_of(shard.data))


def _parts(state: Any) -> Iterator[tuple[str, Any]]:
    """Each shard that this process has and each other leaf, with the leaf's name."""
    for keys, leaf in jax.tree.leaves_with_path(state):
        name = _checkpointing.label(_checkpointing.path_of(keys))
        leaf = _runtime.array_in(leaf) if isinstance(leaf, jax.Ref) else leaf
        if isinstance(leaf, jax.Array):
            leaf = jax.random.key_data(leaf) if _runtime.is_key(leaf) else leaf
            yield from ((name, _on_host(shard)) for shard in leaf.addressable_shards)
        elif not callable(leaf):
            yield name, leaf


@jax.transfer_guard("allow")
def checksums(state: Any) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, part in _parts(state):
        if isinstance(part, np.ndarray):
            data: Any = np.ascontiguousarray(part).reshape(-1).view(np.uint8)
        else:
            is_generator = isinstance(part, np.random.Generator)
            data = ascii(part.bit_generator.state if is_generator else part).encode()
        found[name] = found.get(name, "") + _checkpointing.checksum(data)
    return found


@jax.transfer_guard("allow")
def not_finite(state: Any) -> set[str]:
    """The arrays that hold a NaN or an infinity here. Scalars are exempt, as at a save."""
    arrays = ((n, part) for n, part in _parts(state) if isinstance(part, np.ndarray) and part.ndim)
    floats = ((n, part) for n, part in arrays if jax.dtypes.issubdtype(part.dtype, np.inexact))
    return {name for name, part in floats if not np.isfinite(part).all()}


def wait_for(state: Any) -> None:
    leaves = jax.tree.leaves(state)
    jax.block_until_ready([_runtime.array_in(x) if isinstance(x, jax.Ref) else x for x in leaves])
