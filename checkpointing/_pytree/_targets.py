"""Matches a target to the saved leaves, and builds the restored state from filled buffers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Sharding

from muster.checkpointing import _model
from muster.checkpointing._model import Box, Path, SavedLeaf, Spec, TargetShard
from muster.runtime import _internal as _runtime

_MOST_NAMED = 5


class Mismatch(ValueError):
    """The target does not fit the checkpoint."""


class Assembly:
    """Lists the `shards` that a target needs. Once they are filled, `build` returns the state."""

    def __init__(self, target: Any, saved: Mapping[int, SavedLeaf], partial: bool) -> None:
        self._treedef: Any
        pairs, self._treedef = jax.tree_util.tree_flatten_with_path(target)
        paths = [_model.path_of(keys) for keys, _ in pairs]
        numbers = {_model.path_identity(leaf.path): number for number, leaf in saved.items()}
        found = [numbers.pop(_model.path_identity(path), None) for path in paths]
        if absent := [path for path, number in zip(paths, found, strict=True) if number is None]:
            unused = f", which has {_names([*numbers])} instead" if numbers else ""
            raise Mismatch(f"the target has {_names(absent)}, but not the checkpoint{unused}.")
        if numbers and not partial:
            raise Mismatch(
                f"the checkpoint has {_names([*numbers])}, but not the target. "
                "Pass partial=True to restore only what the target has."
            )
        self.shards: list[TargetShard] = []
        self._leaves: list[tuple[SavedLeaf, _Recipe, dict[Box, Any]]] = []
        arena = _model.Arena()
        recipes: dict[Any, _Recipe] = {}  # Most leaves share a recipe with others.
        for number, (_, leaf) in zip(found, pairs, strict=True):
            assert number is not None
            source = saved[number]
            likeness = (
                source.spec,
                type(source.value),
                id(source.sharding),
                source[4:],
                _likeness(leaf),
            )
            recipe = recipes.get(likeness) or recipes.setdefault(likeness, _recipe(source, leaf))
            arrays = {}
            for box, size in recipe.sizes.items():
                shard = TargetShard(number, box, source.spec.dtype, arena.allocate(size))
                arrays[box] = shard.array
                if size:
                    self.shards.append(shard)
            self._leaves.append((source, recipe, arrays))

    def build(self) -> Any:
        leaves = [recipe.build(source, arrays) for source, recipe, arrays in self._leaves]
        return self._treedef.unflatten(leaves)


class _Recipe(NamedTuple):
    sizes: dict[Box, int]  # The boxes to read, with their bytes.
    build: Callable[[SavedLeaf, dict[Box, Any]], Any]


def _likeness(target: Any) -> Any:
    """Everything about a target leaf that `_recipe` looks at."""
    names = ("shape", "dtype", "sharding", "committed")
    return type(target), *[getattr(target, name, None) for name in names]


def _recipe(saved: SavedLeaf, target: Any) -> _Recipe:
    spec = _check(saved, target)
    if spec.kind == "python":
        return _Recipe({}, lambda leaf, _: leaf.value)
    rounded = spec.dtype != _canonical(spec.dtype)  # A device would round it, as it does float64.
    on_host = isinstance(target, np.ndarray | np.generic)
    if on_host or (spec.kind != "jax" and (rounded or _sharding_of(target) is None)):
        whole = _model.whole_box(spec.shape)
        scalar = (
            isinstance(target, np.generic) if spec.kind == "jax" else spec.kind == "numpy_scalar"
        )
        index = () if scalar else ...
        return _Recipe({whole: spec.nbytes(spec.shape)}, lambda _, arrays: arrays[whole][index])
    if rounded:
        raise Mismatch(f"{_model.label(saved.path)} is {spec}. Turn on jax_enable_x64.")

    sharding, committed = _placement_for(saved, target)
    try:
        sharding.shard_shape(spec.shape)
    except ValueError as error:
        raise Mismatch(f"{_model.label(saved.path)} does not fit its sharding: {error}") from None
    indices = sharding.addressable_devices_indices_map(spec.shape)
    devices, boxes = list(indices), [_model.box_of(i or (), spec.shape) for i in indices.values()]
    assemble = _runtime.assembler(
        spec.shape, _model.dtype_from(spec.dtype), spec.weak, sharding, committed
    )

    def build(_: SavedLeaf, arrays: dict[Box, Any]) -> jax.Array:
        data = assemble([arrays[box] for box in boxes], devices)
        return jax.random.wrap_key_data(data, impl=spec.key_impl) if spec.key_impl else data

    return _Recipe({box: spec.nbytes(_model.box_shape(box)) for box in boxes}, build)


def _placement_for(saved: SavedLeaf, target: Any) -> tuple[Sharding, bool]:
    """The sharding, and whether the array is committed to it."""
    sharding, committed = _sharding_of(target), (saved.sharding or {}).get("committed", True)
    if isinstance(target, jax.Array):
        committed = target.committed
    if sharding is None:
        try:
            sharding = _model.rebuild_sharding(saved.sharding)
        except ValueError as error:
            if saved.spec.shape == ():  # Such as a step count, whose target is still a Python 0.
                return _runtime.single_device_sharding(jax.local_devices()[0]), False
            raise Mismatch(
                f"the target gives no sharding for {_model.label(saved.path)}, and the saved one "
                f"cannot be rebuilt: {error}. Give the target a sharding."
            ) from None
    if saved.differs and not sharding.is_fully_addressable:
        raise Mismatch(
            f"{_model.label(saved.path)} differed between processes, but the target is one "
            "array across them. Give it a host-local target."
        )
    return sharding, committed or not _runtime.is_single_device_sharding(sharding)


def _names(paths: list[Any]) -> str:
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(map(_model.label, paths[:_MOST_NAMED])) + more


def _canonical(dtype: str) -> str:
    return _model.dtype_name(jax.dtypes.canonicalize_dtype(_model.dtype_from(dtype)))


def _sharding_of(target: Any) -> Sharding | None:
    sharding: Sharding | None = getattr(target, "sharding", None)
    # `jax.eval_shape` may name a mesh that has no devices.
    return None if isinstance(getattr(sharding, "mesh", None), AbstractMesh) else sharding


def _spec_of(path: Path, target: Any) -> Spec:
    if type(target) in _model.PYTHON_TYPES:
        return Spec("python", type(target).__name__)
    if not (hasattr(target, "shape") and hasattr(target, "dtype")):
        raise Mismatch(
            f"the target has a {type(target).__name__} at {_model.label(path)}. "
            "A leaf must be an array, a jax.ShapeDtypeStruct or a Python value."
        )
    if not isinstance(target.dtype, np.dtype) and _runtime.is_key(target):
        impl, raw = _key_layout(target.dtype)
        return Spec("jax", "uint32", (*target.shape, *raw), impl)
    return Spec("jax", _model.dtype_name(target.dtype), tuple(target.shape))


def _key_layout(dtype: Any) -> tuple[str, _model.Shape]:
    impls = []

    def unwrap(key: jax.Array) -> jax.Array:
        impls.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    raw = jax.eval_shape(unwrap, jax.ShapeDtypeStruct((), dtype)).shape
    return impls[0], raw


def _check(saved: SavedLeaf, target: Any) -> Spec:
    """Returns what to restore, or raises if the target is for something else."""
    if saved.lost:
        raise Mismatch(
            f"{_model.label(saved.path)} differed between processes, and their number has "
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
        # The width of a NumPy string array changes with its contents, so it is not compared.
        same = dtype == wanted.dtype or (dtype[1] in "US" and dtype[:2] == wanted.dtype[:2])
        fits = same and spec.shape == wanted.shape and spec.key_impl == wanted.key_impl
    if not fits:
        raise Mismatch(
            f"{_model.label(saved.path)} is {spec} in the checkpoint, but the target is {wanted}."
        )
    return spec
