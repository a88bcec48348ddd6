"""Small values as bytes, without pickle: a line of JSON, then the raw bytes that it refers to."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from muster.runtime import _internal as _runtime
from muster.runtime._internal import describe_size

# Lets a caller carry more types: an encoder returns a JSON value, or None if it does not apply.
Extension = Callable[[Any], Any]

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}


def dtype_name(dtype: np.dtype[Any]) -> str:
    """A name from which `dtype_from` rebuilds the dtype. Raises TypeError if there is none."""
    name = dtype.name if dtype.isnative and dtype.kind not in "SUMm" else dtype.str
    try:
        if not dtype.hasobject and dtype_from(name) == dtype:
            return name
    except TypeError:
        pass
    raise TypeError(f"arrays of dtype {dtype} are not supported")


def dtype_from(name: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(name)  # JAX has registered bfloat16 and its kin.
    if dtype.hasobject:
        raise TypeError("arrays of objects are not supported")
    return dtype


def is_bare_array(value: Any) -> bool:
    """Other subclasses would lose what they add, such as a mask, a unit or a meaning of `*`."""
    kind = type(value)
    is_literal = isinstance(value, np.ndarray) and kind.__module__.startswith("jax.")
    return kind in (np.ndarray, np.memmap) or is_literal


class Encoder:
    def __init__(self, limit: int, extension: Extension | None = None) -> None:
        self.nodes: dict[str, list[Any]] = {}  # The custom pytree nodes met, by description.
        self._limit, self._extension = limit, extension
        self._blobs = bytearray()
        self._budget = limit

    def encode(self, value: Any) -> bytes:
        try:
            data = json.dumps(self._walk(value), separators=(",", ":")).encode() + b"\n"
        except RecursionError:
            raise ValueError("the value holds itself, or is nested too deeply") from None
        self._budget = self._limit
        self._spend(len(data) + len(self._blobs))
        return data + self._blobs

    def _spend(self, count: int) -> None:
        self._budget -= count
        if self._budget < 0:
            raise ValueError(f"the value is over the limit of {describe_size(self._limit)}")

    def _blob(self, data: bytes) -> list[int]:
        self._blobs += data
        return [len(self._blobs) - len(data), len(self._blobs)]

    def _walk(self, value: Any) -> Any:
        kind = type(value)
        self._spend(len(value) if kind in (str, bytes) else 1)
        if kind is str and not value.isascii():  # JSON would join two surrogates into one.
            return ["str", *self._blob(value.encode(errors="surrogatepass"))]
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is bytes:
            return ["bytes", *self._blob(value)]
        if kind in (list, tuple):
            return [kind.__name__, *map(self._walk, value)]
        if kind is dict:
            return ["dict", *([self._walk(k), self._walk(v)] for k, v in value.items())]
        if is_bare_array(value) or isinstance(value, np.generic | jax.Array):
            return self._array(value)
        if self._extension and (extra := self._extension(value)) is not None:
            return ["extension", extra]
        children, node = jax.tree.flatten(value, is_leaf=lambda x: x is not value)
        if jax.tree_util.treedef_is_leaf(node) and children:
            raise TypeError(f"values of type {kind.__name__} are not supported")
        # A function in a static field has another address in each process.
        description = re.sub(r" at 0x[0-9a-f]+", "", str(node))
        alike = self.nodes.setdefault(description, [])
        alike.append(node)
        identity = [description, len(alike) - 1, kind.__module__, kind.__name__]
        return ["node", *identity, *map(self._walk, children)]

    def _array(self, value: Any) -> Any:
        if _runtime.is_key(value):
            return ["key", str(jax.random.key_impl(value)), self._walk(jax.random.key_data(value))]
        if isinstance(value, jax.Array) and not (
            value.is_fully_addressable or value.is_fully_replicated
        ):
            raise TypeError("an array that is sharded across processes is not host-local")
        self._spend(value.nbytes)
        tag = "scalar" if isinstance(value, np.generic) else "array"
        with jax.transfer_guard("allow"):
            data = np.asarray(value).tobytes()
        return [tag, dtype_name(value.dtype), value.shape, *self._blob(data)]


def decode_values(data: bytes, nodes: Mapping[str, Any], extension: Extension | None = None) -> Any:
    """Rebuilds a value. A custom pytree node needs its like among `nodes`, unless a named tuple."""
    header, _, blobs = data.partition(b"\n")

    def build(item: Any) -> Any:
        match item:
            case ["bytes", start, stop]:
                return blobs[start:stop]
            case ["str", start, stop]:
                return blobs[start:stop].decode(errors="surrogatepass")
            case ["list" | "tuple" as kind, *items]:
                return _SEQUENCES[kind](map(build, items))
            case ["dict", *pairs]:
                return {build(key): build(value) for key, value in pairs}
            case ["array" | "scalar" as kind, dtype, shape, start, stop]:
                array = np.ndarray(shape, dtype_from(dtype), bytearray(blobs[start:stop]))
                return array if kind == "array" else array[()]
            case ["key", impl, bits]:
                with jax.transfer_guard("allow"):
                    return jax.random.wrap_key_data(build(bits), impl=impl)
            case ["extension", extra] if extension:
                return extension(extra)
            case ["node", description, number, module, name, *children]:
                alike = nodes.get(description, [None])
                like = alike[min(number, len(alike) - 1)]
                return _node(like, module, name, [*map(build, children)])
        return item

    return build(json.loads(header))


def _node(like: Any, module: str, name: str, children: list[Any]) -> Any:
    if like is not None:
        return like.unflatten(children)
    kind = getattr(sys.modules.get(module), name, None)
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, children)
    raise TypeError(
        f"Received a {name}, which this process can only rebuild from one of its own. "
        "Pass a value of the same structure, or send plain dicts, lists and tuples."
    )
