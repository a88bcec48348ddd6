"""The leaves of a state: their paths, their kinds, and Python values as JSON."""

import base64
import functools
import json
import math
import struct
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import jax
import msgspec
import numpy as np

from muster.barrier import _internal as _barrier
from muster.checkpointing._model import _shardings
from muster.runtime import _internal as _runtime
from muster.runtime._internal import describe_size, printable

LARGEST_PROCESS_STATE = 16 << 20
LARGEST_METADATA = 1 << 20

Path = tuple[str | int, ...]
Size = Annotated[int, msgspec.Meta(ge=0)]
Shape = tuple[Size, ...]
Encoded = list[Any]  # A Python value as [type, text].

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


def label(path: Path) -> str:
    return printable(dotted(path))


def path_identity(path: Path) -> tuple[str, ...]:
    """A path for comparing. Index 0 equals key '0', since libraries convert between the two."""
    return tuple(map(str, path))


class Shardings:
    """Numbers the distinct shardings of some leaves."""

    def __init__(self) -> None:
        self.descriptions: list[_shardings.ShardingRecord] = []
        self._numbers: dict[str, int] = {}
        self._seen: dict[tuple[Any, bool], int] = {}

    def number(self, array: jax.Array) -> int:
        key = (array.sharding, bool(array.committed))
        if key not in self._seen:
            description = _shardings.describe_sharding(*key)
            number = self._numbers.setdefault(json.dumps(description), len(self.descriptions))
            self.descriptions[number : number + 1] = [description]
            self._seen[key] = number
        return self._seen[key]


def spec_of(path: Path, leaf: Any, shardings: Shardings) -> Spec:
    """Raises TypeError or ValueError, with the path, for a leaf that cannot be saved."""
    try:
        if type(leaf) in PYTHON_TYPES:
            return Spec("python")
        if isinstance(leaf, np.ndarray | np.generic) and not isinstance(leaf, np.ma.MaskedArray):
            kind: Any = "numpy" if isinstance(leaf, np.ndarray) else "numpy_scalar"
            return Spec(kind, dtype_name(leaf.dtype), leaf.shape)
        if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
            raise TypeError(f"it is a {type(leaf).__name__}")
    except TypeError as error:
        raise TypeError(
            f"Cannot save {label(path)}: {error}. A leaf must be a JAX or NumPy array, "
            "a Python scalar, a string or bytes. Convert it, or leave it out of the state."
        ) from None
    check_alive(path, leaf)
    impl = str(jax.random.key_impl(leaf)) if _runtime.is_key(leaf) else None
    data = jax.random.key_data(leaf) if impl else leaf
    weak = bool(getattr(data, "weak_type", False))
    return Spec("jax", dtype_name(data.dtype), data.shape, impl, weak, shardings.number(leaf))


def check_alive(path: Path, leaf: Any) -> None:
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(
            f"Cannot save {label(path)}: it has been donated or deleted. "
            "Save the state that the training step returned."
        )


def _pack(*numbers: float) -> str:
    return struct.pack(f">{len(numbers)}d", *numbers).hex()


def _unpack(text: str) -> tuple[float, ...]:
    return struct.unpack(f">{len(text) // 16}d", bytes.fromhex(text))


# Exact for integers of any size and for every NaN, which JSON's own numbers are not.
PYTHON_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bool: (bool, bool),
    int: (hex, lambda text: int(text, 16)),
    float: (_pack, lambda text: _unpack(text)[0]),
    complex: (lambda z: _pack(z.real, z.imag), lambda text: complex(*_unpack(text))),
    str: (str, str),
    bytes: (lambda data: base64.b64encode(data).decode(), base64.b64decode),
}
_DECODERS = {kind.__name__: decode for kind, (_, decode) in PYTHON_TYPES.items()}
_DECODERS["json"] = json.loads


def encode_value(value: Any) -> Encoded:
    return [type(value).__name__, PYTHON_TYPES[type(value)][0](value)]


def decode_value(encoded: Encoded | None) -> Any:
    return None if encoded is None else _DECODERS[encoded[0]](encoded[1])


def encode_extra(what: str, value: Any, limit: int) -> Encoded | None:
    """Takes a copy of `process_state` or `custom_metadata`."""
    if value is None:
        return None
    try:
        content = value if type(value) is bytes else json.dumps(value, default=_plain_number)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"{what} must be a JSON value or bytes: {error}.") from None
    if len(content) > limit:
        raise ValueError(
            f"{what} takes {describe_size(len(content))}, over the limit of "
            f"{describe_size(limit)}. Put large values in the state, as NumPy arrays."
        )
    if isinstance(content, bytes):
        return encode_value(content)
    _check_keys(what, value)
    return ["json", content]


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0:
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")


def _check_keys(what: str, value: Any) -> None:
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise TypeError(
                f"{what} has the key {odd[0]!r}, which JSON would turn into text. Use str keys."
            )
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_keys(what, item)
