"""Matches a target to the saved leaves, and builds the restored state from filled buffers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Sharding, SingleDeviceSharding

from muster.checkpointing import _layout, _leaves, _shardings
from muster.checkpointing._layout import Box, Bytes
from muster.checkpointing._leaves import Path, Spec
from muster.runtime import _jax, _placement

_MOST_NAMED = 5


class Saved(NamedTuple):
    """One leaf of a checkpoint, as this process is to get it."""

    path: Path
    spec: Spec
    value: Any = None  # Of a Python leaf.
    sharding: _shardings.Description = None
    differs: bool = False  # It is host-local, and was not the same on every process.
    lost: bool = False  # It differs, and the number of processes has changed.


class Want(NamedTuple):
    """A box of a leaf that this process needs, and the padded memory for it."""

    leaf: int
    box: Box
    dtype: str
    memory: Bytes

    @property
    def array(self) -> np.ndarray[Any, Any]:
        return np.ndarray(_layout.box_shape(self.box), _leaves.dtype_from(self.dtype), self.memory)


class Mismatch(ValueError):
    """The target does not fit the checkpoint."""


class Assembly:
    """Lists the `wants` of a target. Once they are filled, `build` returns the state."""

    def __init__(self, target: Any, saved: Mapping[int, Saved], partial: bool) -> None:
        pairs, self._treedef = jax.tree_util.tree_flatten_with_path(target)
        paths = [_leaves.path_of(keys) for keys, _ in pairs]
        numbers = {_leaves.identity(leaf.path): number for number, leaf in saved.items()}
        found = [numbers.pop(_leaves.identity(path), None) for path in paths]
        if absent := [path for path, number in zip(paths, found, strict=True) if number is None]:
            unused = f", which has {_names([*numbers])} instead" if numbers else ""
            raise Mismatch(f"the target has {_names(absent)}, but not the checkpoint{unused}.")
        if numbers and not partial:
            raise Mismatch(
                f"the checkpoint has {_names([*numbers])}, but not the target. "
                "Pass partial=True to restore only what the target has."
            )
        self.wants: list[Want] = []
        self._rebuilt: dict[int, Sharding] = {}
        self._builders = [
            self._plan(number, saved[number], leaf)
            for number, (_, leaf) in zip(found, pairs, strict=True)
            if number is not None
        ]

    def build(self) -> Any:
        return self._treedef.unflatten([build() for build in self._builders])

    def _want(self, number: int, spec: Spec, box: Box) -> np.ndarray[Any, Any]:
        size = spec.nbytes(_layout.box_shape(box))
        want = Want(number, box, spec.dtype, _layout.allocate(size))
        if size:
            self.wants.append(want)
        return want.array

    def _plan(self, number: int, saved: Saved, target: Any) -> Callable[[], Any]:
        spec = _check(saved, target)
        if spec.kind == "python":
            return lambda: saved.value
        sharding = _sharding_of(target)
        if sharding is not None and spec.dtype != _canonical(spec.dtype):
            sharding = None  # JAX would round it.
        on_host = isinstance(target, np.ndarray | np.generic)
        if on_host or (sharding is None and spec.kind != "jax"):
            array = self._want(number, spec, _layout.whole(spec.shape))
            scalar = spec.kind == "numpy_scalar" or (
                spec.kind == "jax" and isinstance(target, np.generic)
            )
            return lambda: array[()] if scalar else array
        if spec.dtype != _canonical(spec.dtype):
            raise Mismatch(f"{_leaves.label(saved.path)} is {spec}. Turn on jax_enable_x64.")
        committed = (saved.sharding or {}).get("committed", True)
        if sharding is None:
            sharding, committed = self._saved_sharding(saved, committed)
        elif isinstance(target, jax.Array):
            committed = target.committed
        if saved.differs and not sharding.is_fully_addressable:
            raise Mismatch(
                f"{_leaves.label(saved.path)} differed between processes, but the target is one "
                "array across them. Give it a host-local target."
            )
        try:
            devices, boxes = _boxes(sharding, spec.shape)
        except ValueError as error:
            raise Mismatch(
                f"{_leaves.label(saved.path)} does not fit its sharding: {error}"
            ) from None
        arrays = {box: self._want(number, spec, box) for box in dict.fromkeys(boxes)}
        committed = committed or not isinstance(sharding, SingleDeviceSharding)

        def build() -> jax.Array:
            shards = [arrays[box] for box in boxes]
            dtype = _leaves.dtype_from(spec.dtype)
            data = _jax.assemble(spec.shape, dtype, spec.weak, sharding, devices, shards, committed)
            return jax.random.wrap_key_data(data, impl=spec.key_impl) if spec.key_impl else data

        return build

    def _saved_sharding(self, saved: Saved, committed: bool) -> tuple[Sharding, bool]:
        try:
            if id(saved.sharding) not in self._rebuilt:
                self._rebuilt[id(saved.sharding)] = _shardings.rebuild(saved.sharding)
            return self._rebuilt[id(saved.sharding)], committed
        except ValueError as error:
            if saved.spec.shape == ():  # Such as a step count, whose target is still a Python 0.
                return SingleDeviceSharding(jax.local_devices()[0]), False
            raise Mismatch(
                f"the target gives no sharding for {_leaves.label(saved.path)}, and the saved one "
                f"cannot be rebuilt: {error}. Give the target a sharding."
            ) from None


def _names(paths: list[Any]) -> str:
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(map(_leaves.label, paths[:_MOST_NAMED])) + more


def _canonical(dtype: str) -> str:
    return _canonical_for(dtype, bool(_jax.option("jax_enable_x64")))


@functools.cache
def _canonical_for(dtype: str, x64: bool) -> str:
    return _leaves.dtype_name(jax.dtypes.canonicalize_dtype(_leaves.dtype_from(dtype)))


@functools.lru_cache(maxsize=1024)
def _boxes(sharding: Sharding, shape: _leaves.Shape) -> tuple[list[Any], list[Box]]:
    sharding.shard_shape(shape)  # Raises if the mesh does not divide it.
    indices = sharding.addressable_devices_indices_map(shape)
    return list(indices), [_layout.box_of(index or (), shape) for index in indices.values()]


def _sharding_of(target: Any) -> Sharding | None:
    sharding: Sharding | None = getattr(target, "sharding", None)
    # `jax.eval_shape` may name a mesh that has no devices.
    return None if isinstance(getattr(sharding, "mesh", None), AbstractMesh) else sharding


def _spec_of(path: Path, target: Any) -> Spec:
    if type(target) in _leaves.PYTHON_TYPES:
        return Spec("python", type(target).__name__)
    if not (hasattr(target, "shape") and hasattr(target, "dtype")):
        raise Mismatch(
            f"the target has a {type(target).__name__} at {_leaves.label(path)}. "
            "A leaf must be an array, a jax.ShapeDtypeStruct or a Python value."
        )
    if not isinstance(target.dtype, np.dtype) and _placement.is_key(target):
        impl, raw = _key_layout(target.dtype)
        return Spec("jax", "uint32", (*target.shape, *raw), impl)
    return Spec("jax", _leaves.dtype_name(target.dtype), tuple(target.shape))


@functools.cache
def _key_layout(dtype: Any) -> tuple[str, _leaves.Shape]:
    impls = []

    def unwrap(key: jax.Array) -> jax.Array:
        impls.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    raw = jax.eval_shape(unwrap, jax.ShapeDtypeStruct((), dtype)).shape
    return impls[0], raw


def _check(saved: Saved, target: Any) -> Spec:
    """Returns what to restore, or raises if the target is for something else."""
    if saved.lost:
        raise Mismatch(
            f"{_leaves.label(saved.path)} differed between processes, and their number has "
            "changed. Leave it out of the target and pass partial=True."
        )
    spec, wanted = saved.spec, _spec_of(saved.path, target)
    if spec.kind == "python":
        spec = spec._replace(dtype=type(saved.value).__name__)
    if "python" in (spec.kind, wanted.kind):
        # Training turns a Python 0 into an array, and `jax.eval_shape` does too.
        texts = [side.dtype in ("str", "bytes") for side in (spec, wanted)]
        fits = spec.shape == wanted.shape and texts[0] == texts[1]
    else:
        traced = spec.kind != "jax" and not isinstance(target, np.ndarray | np.generic)
        dtype = _canonical(spec.dtype) if traced else spec.dtype
        # A host's strings grow and shrink.
        same = dtype == wanted.dtype or (dtype[1] in "US" and dtype[:2] == wanted.dtype[:2])
        fits = same and spec.shape == wanted.shape and spec.key_impl == wanted.key_impl
    if not fits:
        raise Mismatch(
            f"{_leaves.label(saved.path)} is {spec} in the checkpoint, but the target is {wanted}."
        )
    return spec
