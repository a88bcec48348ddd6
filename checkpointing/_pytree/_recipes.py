"""How one leaf of a target is made from a saved leaf: the boxes to read, and what they become."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractMesh, Sharding

from muster.checkpointing import _layout
from muster.checkpointing._layout import Box, SavedLeaf, Spec
from muster.checkpointing._pytree import _pinned
from muster.runtime import _internal as _runtime

_CAST = "Pass cast=True to convert it."
_LEAVE_OUT = "Leave it out of the target and pass partial=True."
_DROP = "Pass rename={{{!r}: None}} to leave it out."
REPLACE = "To keep the target's own value, pass rename={{{!r}: None}} and keep_missing=True."
_FAMILIES = dict.fromkeys(["bool", "int", "float", "complex"], "number") | {"bytes": "str"}


class Misfit(Exception):
    """Why a saved leaf will not do. The text follows the leaf's path."""

    def __init__(self, text: str, remedy: str, kind: Any = None) -> None:
        self.text, self.remedy = text, remedy
        self.kind = kind or text  # Misfits of one kind are reported together.


class Recipe(NamedTuple):
    sizes: dict[Box, int]  # The boxes to read, with their bytes.
    build: Callable[[SavedLeaf, dict[Box, Any]], Any]
    # If the result keeps nothing of the buffers, the pinned memory in which they are best.
    staging: Sharding | None = None


def likeness(saved: SavedLeaf, target: Any, layout: Any) -> Any:
    """Everything that `recipe_for` looks at."""
    attributes = [getattr(target, n, None) for n in ("shape", "dtype", "sharding", "committed")]
    own = saved.spec, type(saved.value), id(saved.sharding), saved.differs, saved.lost
    return *own, saved.absent, type(target), layout, *attributes


def _check_present(saved: SavedLeaf, remedy: str) -> None:
    if saved.lost:
        remedy += " An export to safetensors has every process's value."
        raise Misfit("differed between processes, and their number has changed", remedy)
    if saved.absent:
        remedy += " Or load the whole step that Muster saved."
        raise Misfit("is of a type that an Orbax item alone cannot give back", remedy)


def plain_recipe(saved: SavedLeaf) -> Recipe:
    """For a leaf without a target. Raises `Misfit`."""
    _check_present(saved, _DROP)
    return _on_host(saved.spec, saved.spec.kind == "numpy_scalar")


def _on_host(spec: Spec, scalar: bool) -> Recipe:
    if spec.kind == "python":
        return Recipe({}, lambda leaf, _: leaf.value)
    whole, index = _layout.whole_box(spec.shape), () if scalar else ...
    return Recipe({whole: spec.nbytes(spec.shape)}, lambda _, arrays: arrays[whole][index])


def recipe_for(saved: SavedLeaf, target: Any, layout: Any, cast: bool) -> Recipe:
    """Raises `Misfit`, as `build` may too."""
    _check_present(saved, _LEAVE_OUT)
    if isinstance(target, enum.Enum) and saved.spec.kind == "python":
        return Recipe({}, lambda leaf, _: _member(type(target), leaf.value))
    if isinstance(target, jax.Ref) or (saved.spec.ref and isinstance(target, jax.ShapeDtypeStruct)):
        inner = saved._replace(spec=saved.spec._replace(ref=False))
        held = _runtime.array_in(target) if isinstance(target, jax.Ref) else target
        sizes, build, _ = recipe_for(inner, held, layout, cast)
        return Recipe(sizes, lambda leaf, arrays: jax.new_ref(build(leaf, arrays)))
    spec = _result(saved, target, cast)
    boxes, build, staging = _placed(saved, spec, target, layout)
    if spec.dtype == saved.spec.dtype or spec.kind == "python":
        return Recipe(boxes, build, staging)

    def convert(leaf: SavedLeaf, arrays: dict[Box, Any]) -> Any:
        try:
            arrays = {b: _layout.cast(a, _layout.dtype_from(spec.dtype)) for b, a in arrays.items()}
        except ValueError as error:
            raise Misfit(f"cannot be cast: {error}", "Give the target a wider dtype.") from None
        return build(leaf, arrays)

    return Recipe({box: saved.spec.nbytes(_layout.box_shape(box)) for box in boxes}, convert)


def _member(kind: type[enum.Enum], value: Any) -> enum.Enum:
    try:
        return _layout.member_of(kind, value)
    except ValueError:
        raise Misfit(f"is {value!r}, which {kind.__name__} does not have", REPLACE) from None


def _placed(saved: SavedLeaf, spec: Spec, target: Any, layout: Any) -> Recipe:
    if spec.kind == "python":
        return _on_host(spec, True)
    rounded = spec.dtype != _canonical(spec.dtype)  # A device would round it, as it does float64.
    on_host = isinstance(target, np.ndarray | np.generic)
    if on_host or (spec.kind != "jax" and (rounded or sharding_of(target) is None)):
        is_scalar = isinstance(target, np.generic)
        return _on_host(spec, is_scalar if spec.kind == "jax" else spec.kind == "numpy_scalar")
    if rounded:
        raise Misfit(f"is {spec}", "Turn on jax_enable_x64.")

    sharding, committed = _placement_for(saved, target)
    try:
        sharding.shard_shape(spec.shape)
    except ValueError as error:
        raise Misfit(f"does not fit its sharding: {error}", "Shard it otherwise.") from None
    indices = sharding.addressable_devices_indices_map(spec.shape)
    devices, boxes = list(indices), [_layout.box_of(i or (), spec.shape) for i in indices.values()]
    assemble = _runtime.assembler(
        spec.shape, _layout.dtype_from(spec.dtype), spec.weak, sharding, committed
    )

    def build(_: SavedLeaf, arrays: dict[Box, Any]) -> Any:
        nonlocal layout
        data: Any = assemble([arrays[box] for box in boxes], devices)
        if layout is not None and data.format.layout == layout:  # It is the device's default.
            layout = None
        if layout is not None:  # Shard by shard, since another process may have failed by now.
            own = {shard.device: shard.data for shard in data.addressable_shards}
            parts = [jax.device_put(own[d], Format(layout, own[d].sharding)) for d in devices]
            data = assemble(jax.block_until_ready(parts), devices)
        return jax.random.wrap_key_data(data, impl=spec.key_impl) if spec.key_impl else data

    is_copied = devices and sharding.memory_kind == "device"
    staging = _pinned.staging_memory(devices[0]) if is_copied else None
    return Recipe({box: spec.nbytes(_layout.box_shape(box)) for box in boxes}, build, staging)


def _placement_for(saved: SavedLeaf, target: Any) -> tuple[Sharding, bool]:
    """The sharding, and whether the array is committed to it."""
    sharding, committed = sharding_of(target), (saved.sharding or {}).get("committed", True)
    if isinstance(target, jax.Array):
        committed = target.committed
    if sharding is None:
        try:
            sharding = _layout.rebuild_sharding(saved.sharding)
        except ValueError as error:
            if saved.spec.shape == ():  # Such as a step count, whose target is still a Python 0.
                return _runtime.single_device_sharding(jax.local_devices()[0]), False
            text = f"has no sharding in the target, and the saved one cannot be rebuilt: {error}"
            raise Misfit(text, "Give the target a sharding.") from None
    if saved.differs and not sharding.is_fully_addressable:
        text = "differed between processes, but the target is one array across them"
        raise Misfit(text, "Give it a host-local target.")
    return sharding, committed or not _runtime.is_single_device_sharding(sharding)


def _canonical(dtype: str) -> str:
    return _layout.dtype_name(jax.dtypes.canonicalize_dtype(_layout.dtype_from(dtype)))


def sharding_of(target: Any) -> Sharding | None:
    sharding: Sharding | None = getattr(target, "sharding", None)
    # `jax.eval_shape` may name a mesh that has no devices.
    return None if isinstance(getattr(sharding, "mesh", None), AbstractMesh) else sharding


def layout_of(target: Any) -> Layout | None:
    """The order of a target's elements in device memory, if it has one."""
    if not isinstance(target, _runtime.PlainArray | jax.ShapeDtypeStruct | jax.Ref):
        return None
    is_plain = isinstance(target.dtype, np.dtype) and (sharding := sharding_of(target)) is not None
    layout = (
        target.format.layout if is_plain and sharding and sharding.addressable_devices else None
    )
    return layout if isinstance(layout, Layout) else None


def _spec_of(target: Any) -> Spec:
    if _layout.is_value(target):
        return Spec("python", "int" if isinstance(target, enum.Enum) else type(target).__name__)
    if _layout.is_function(target) or not (hasattr(target, "shape") and hasattr(target, "dtype")):
        remedy = "A leaf must be an array, a jax.ShapeDtypeStruct or a Python value."
        raise Misfit(f"is a {type(target).__name__} in the target", remedy)
    if not isinstance(target.dtype, np.dtype) and _runtime.is_key(target):
        impl, raw = _key_layout(target.dtype)
        return Spec("jax", "uint32", (*target.shape, *raw), impl)
    return Spec("jax", _layout.dtype_name(target.dtype), tuple(target.shape))


def _key_layout(dtype: Any) -> tuple[str, _layout.Shape]:
    impls = []

    def unwrap(key: jax.Array) -> jax.Array:
        impls.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    raw = jax.eval_shape(unwrap, jax.ShapeDtypeStruct((), dtype)).shape
    return impls[0], raw


def _result(saved: SavedLeaf, target: Any, cast: bool) -> Spec:
    """What to restore. Raises if the target is for something else."""
    spec, wanted = saved.spec, _spec_of(target)
    if spec.kind == "python":
        spec = spec._replace(dtype=type(saved.value).__name__)
    text = f"is {spec} in the checkpoint, but the target is {wanted}"
    if spec.shape != wanted.shape:
        raise Misfit(text, REPLACE)
    if "python" in (spec.kind, wanted.kind):
        # Training turns a Python 0 into an array, and `jax.eval_shape` does too.
        sides = [s.dtype if s.kind == "python" else "number" for s in (spec, wanted)]
        if len({_FAMILIES.get(side, side) for side in sides}) > 1:
            raise Misfit(text, REPLACE)
        return spec
    if cast and _can_cast(spec, wanted):
        weak = spec.weak and spec.dtype == wanted.dtype
        kind = "jax" if wanted.key_impl else spec.kind
        return spec._replace(kind=kind, dtype=wanted.dtype, key_impl=wanted.key_impl, weak=weak)
    traced = spec.kind != "jax" and not isinstance(target, np.ndarray | np.generic)
    dtype = _canonical(spec.dtype) if traced else spec.dtype
    # The width of a NumPy string array changes with its contents, so it is not compared.
    same = dtype == wanted.dtype or (dtype[1] in "US" and dtype[:2] == wanted.dtype[:2])
    if same and spec.key_impl == wanted.key_impl:
        return spec
    if _can_cast(spec, wanted):
        raise Misfit(text, _CAST, (spec.dtype, spec.key_impl, wanted.dtype, wanted.key_impl))
    raise Misfit(text, REPLACE)


def _can_cast(spec: Spec, wanted: Spec) -> bool:
    """Between kinds of number, and between a typed PRNG key and its raw data."""
    if spec.key_impl or wanted.key_impl:
        return spec.dtype == wanted.dtype and not (spec.key_impl and wanted.key_impl)
    old, new = _layout.dtype_from(spec.dtype), _layout.dtype_from(wanted.dtype)
    numbers = all(jnp.issubdtype(d, jnp.number) or d.kind == "b" for d in (old, new))
    return numbers and (old.kind != "c" or new.kind == "c")
