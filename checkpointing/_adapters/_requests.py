"""Turns what a caller asks of Orbax into a target for Muster, and the result into Orbax's answer.

It covers the requests whose meaning is plain. For any other it raises `NeedsOrbax`, and the adapter
hands the item to Orbax itself.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from muster.checkpointing._adapters._outline import TreeLeaf, TreeOutline, named_leaves

_NUMBER_KINDS = {bool: "b", int: "iu", float: "f"}


class NeedsOrbax(Exception):
    """Only Orbax knows what this request means."""


class LeafRequest(NamedTuple):
    """How one leaf is to come back. None leaves a property as it was saved."""

    form: Literal["jax", "numpy"] | type | None = None  # A type is that of a Python value.
    dtype: Any = None
    shape: tuple[int, ...] | None = None
    sharding: Any = None


def request_like(target: Any) -> LeafRequest:
    """For a leaf of an abstract tree."""
    if isinstance(target, jax.Array | jax.ShapeDtypeStruct):
        sharding: Any = target.sharding
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
            raise NeedsOrbax
        return LeafRequest("jax", target.dtype, target.shape, sharding)
    if type(target) is np.ndarray:
        return LeafRequest("numpy", target.dtype, target.shape)
    if type(target) in (*_NUMBER_KINDS, str):
        return LeafRequest(type(target))
    raise NeedsOrbax


class TreeRequest:
    """One item. Without a `tree` to give the structure, it comes back as dicts and lists."""

    def __init__(
        self,
        outline: TreeOutline,
        item: str,
        tree: Any,
        requests: Mapping[str, LeafRequest] | None,
        partial: bool,
    ) -> None:
        self._outline, self._item, saved = outline, item, outline.leaves_of(item)
        self._treedef: Any = None if tree is None else jax.tree.structure(tree)
        names = list(saved if tree is None else named_leaves(item, tree))
        self._requests = dict.fromkeys(names, LeafRequest()) if requests is None else requests
        if not (self._requests.keys() == set(names) <= saved.keys()):
            raise NeedsOrbax
        if len(names) < len(saved) and not partial:
            raise NeedsOrbax
        self.leaves = [saved[name] for name in names]
        self.targets = {leaf.name: _target(leaf, self._requests[leaf.name]) for leaf in self.leaves}

    def build(self, restored: Mapping[str, Any]) -> Any:
        def value_of(leaf: TreeLeaf) -> Any:
            return _granted(restored[leaf.name], leaf, self._requests[leaf.name])

        if self._treedef is None:
            return self._outline.plain(self._item, value_of)
        return self._treedef.unflatten(map(value_of, self.leaves))


def _target(leaf: TreeLeaf, request: LeafRequest) -> Any:
    if leaf.key_impl:
        return _key_target(leaf, request)
    if request.shape is not None and tuple(request.shape) != leaf.shape:
        raise NeedsOrbax
    own = leaf.target()
    if leaf.kind == "str" or request.form is str:
        if leaf.kind != "str" or request.form not in (None, str):
            raise NeedsOrbax
        return own
    if request.dtype is not None and jax.dtypes.issubdtype(request.dtype, jax.dtypes.prng_key):
        raise NeedsOrbax
    dtype = leaf.numpy_dtype if request.dtype is None else np.dtype(request.dtype)
    form = request.form or leaf.kind
    if isinstance(form, type):
        if leaf.shape or dtype != leaf.numpy_dtype or dtype.kind not in _NUMBER_KINDS.get(form, ""):
            raise NeedsOrbax
    elif form == "jax":
        has_place = request.sharding is not None or leaf.kind == "jax"
        if not has_place or dtype != jax.dtypes.canonicalize_dtype(dtype):
            raise NeedsOrbax
    elif form != "numpy" and dtype != leaf.numpy_dtype:
        raise NeedsOrbax
    if leaf.is_value:
        return own
    if form == "jax":
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=request.sharding)
    return np.broadcast_to(np.zeros((), dtype), leaf.shape)


def _key_target(leaf: TreeLeaf, request: LeafRequest) -> Any:
    """Orbax returns a typed PRNG key even if it is asked for the key's raw data."""
    key, sharding = leaf.target(), request.sharding
    is_raw = request.dtype is not None and request.dtype == leaf.numpy_dtype
    if request.form not in (None, "jax") or not (is_raw or request.dtype in (None, key.dtype)):
        raise NeedsOrbax
    if request.shape is not None and tuple(request.shape) != (leaf.shape if is_raw else key.shape):
        raise NeedsOrbax
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec[: key.ndim]))
    return leaf.target(sharding)


def _granted(value: Any, leaf: TreeLeaf, request: LeafRequest) -> Any:
    """Muster keeps a Python value apart from an array, where Orbax converts one to the other."""
    if request.form == "numpy":
        return np.asarray(value, request.dtype)
    if leaf.is_value and request.form == "jax":
        number = np.asarray(value).astype(
            leaf.numpy_dtype if request.dtype is None else request.dtype
        )
        return jax.make_array_from_callback((), request.sharding, lambda _: number)
    is_scalar = isinstance(request.form, type) or (not request.form and leaf.kind == "numpy_scalar")
    return value.item() if is_scalar and not leaf.is_value else value
