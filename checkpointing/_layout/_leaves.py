"""The leaves of a state: their paths and their kinds."""

import functools
import math
from typing import Annotated, Any, Literal, NamedTuple

import jax
import msgspec
import numpy as np

from muster.barrier import _internal as _barrier
from muster.checkpointing._layout import _shardings, _values
from muster.runtime import _internal as _runtime
from muster.runtime._internal import printable

Path = tuple[str | int, ...]
Size = Annotated[int, msgspec.Meta(ge=0)]
Shape = tuple[Size, ...]

_MOST_AXES = 32  # That tensorstore can write.

dtype_from = functools.lru_cache(maxsize=256)(_barrier.dtype_from)
dtype_name = functools.lru_cache(maxsize=256)(_barrier.dtype_name)


class Spec(NamedTuple):
    """What a leaf is. A typed PRNG key has the dtype and shape of its raw data."""

    kind: Literal["jax", "numpy", "numpy_scalar", "python"]
    dtype: str = ""
    shape: Shape = ()
    key_impl: str | None = None
    weak: bool = False
    sharding: int | None = None  # An index into the list of shardings beside it.
    ref: bool = False  # It is the array in a `jax.Ref`.

    def nbytes(self, shape: Shape) -> int:
        return 0 if self.kind == "python" else math.prod(shape) * dtype_from(self.dtype).itemsize

    def __str__(self) -> str:
        if self.kind == "python":
            return f"a Python {self.dtype or 'value'}"
        if self.key_impl:
            return f"key<{self.key_impl}>{list(self.shape[:-1])}"
        return f"{self.dtype}{list(self.shape)}"


class SavedLeaf(NamedTuple):
    """One leaf of a checkpoint, as this process is to get it."""

    path: Path
    spec: Spec
    value: Any = None  # Only a Python leaf has one.
    sharding: _shardings.ShardingRecord = None
    differs: bool = False  # It is host-local, and was not the same on every process.
    lost: bool = False  # It differs, and the number of processes has changed.
    bundle: int | None = None  # The private bundle to take it from.
    staged: bool = False  # Only some of the processes had it, as with a stage of a pipeline.
    absent: bool = False  # Its value is in the rest of the step, and this item was read alone.


def path_of(keys: tuple[Any, ...]) -> Path:
    """A key path as Orbax sees it. A state that is a single leaf gets the name 'value'."""
    return tuple(map(_key_name, keys)) or ("value",)


def _key_name(key: Any) -> str | int:
    if isinstance(key, jax.tree_util.DictKey):
        return str.__str__(str(key.key))  # A plain str, even if `__str__` gives a subclass.
    if isinstance(key, jax.tree_util.SequenceKey):
        return int(key.idx)
    if isinstance(key, jax.tree_util.FlattenedIndexKey):
        return int(key.key)
    return str(getattr(key, "name", key))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def array_prefix(name: str) -> str:
    """How the keys of an array of this name begin in an Orbax item, by tensorstore's rule."""
    return "" if name in ("", "/") else f"{name.removesuffix('/')}/"


def label(path: Path) -> str:
    return printable(dotted(path))


def path_identity(path: Path) -> tuple[str, ...]:
    """A path for comparing. Index 0 equals key '0', since libraries convert between the two."""
    return tuple(map(str, path))


def spec_of(path: Path, leaf: Any) -> Spec:
    """Raises TypeError or ValueError, with the path, for a leaf that cannot be saved."""
    if isinstance(leaf, jax.Ref) and not isinstance(leaf, jax.core.Tracer):
        return spec_of(path, _runtime.array_in(leaf))._replace(ref=True)
    try:
        if _values.is_value(leaf):
            _values.encode_value(leaf)  # A set may hold something else.
            return Spec("python")
        if isinstance(leaf, np.generic) or _barrier.is_bare_array(leaf):
            kind: Any = "numpy" if isinstance(leaf, np.ndarray) else "numpy_scalar"
            return _writable(path, Spec(kind, dtype_name(leaf.dtype), leaf.shape))
        if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
            raise TypeError(f"it is a {type(leaf).__name__}")
        if _runtime.is_key(leaf) and not isinstance(jax.random.key_impl(leaf), str):
            raise TypeError(f"it is a {leaf.dtype}, which JAX cannot make again from its name")
    except TypeError as error:
        raise TypeError(
            f"Cannot save {label(path)}: {error}. A leaf must be a JAX or NumPy array, "
            "a plain Python value or a function. Convert it, or leave it out of the state."
        ) from None
    check_alive(path, leaf)
    impl = str(jax.random.key_impl(leaf)) if _runtime.is_key(leaf) else None
    data = jax.random.key_data(leaf) if impl else leaf
    weak = bool(getattr(data, "weak_type", False))
    return _writable(path, Spec("jax", dtype_name(data.dtype), data.shape, impl, weak))


def _writable(path: Path, spec: Spec) -> Spec:
    if len(spec.shape) > _MOST_AXES:
        raise ValueError(
            f"Cannot save {label(path)}: it has {len(spec.shape)} axes, and Orbax's format allows "
            f"{_MOST_AXES}. Reshape it."
        )
    return spec


def check_alive(path: Path, leaf: Any) -> None:
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(
            f"Cannot save {label(path)}: it has been donated or deleted. "
            "Save the state that the training step returned."
        )
