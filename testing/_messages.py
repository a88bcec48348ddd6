"""What a test sends to its processes and gets back. Code goes by name: nothing is pickled."""

import enum
import functools
import importlib
import importlib.util
import inspect
import os
import pathlib
import sys
from typing import Any

import jax
import numpy as np
from etils import epath

from muster.barrier import _internal as _barrier

_LARGEST = 1 << 30
_MAIN = "__muster_main__"  # A script gets another name, so that its main block does not run.


def reference(thing: Any) -> list[str | None]:
    """Where another process finds a function or a class."""
    name = getattr(thing, "__qualname__", "<unnamed>")
    module = sys.modules.get(getattr(thing, "__module__", ""))
    file = getattr(module, "__file__", None)
    if "<" in name or module is None or (module.__name__ == "__main__" and not file):
        raise TypeError(
            f"{thing!r} cannot be imported by other processes. Define it at the top level of a "
            "file, and pass what it needs as arguments"
        )
    return [module.__name__, file and os.path.abspath(file), name]


def resolve(name: str, file: str | None, qualified: str) -> Any:
    if name == _MAIN and name not in sys.modules and _is_main(file):
        name = "__main__"
    elif name == "__main__":
        name = _MAIN
    return functools.reduce(getattr, qualified.split("."), _load(name, file))


def _is_main(file: str | None) -> bool:
    return os.path.abspath(getattr(sys.modules["__main__"], "__file__", "")) == file


def _load(name: str, file: str | None) -> Any:
    if name in sys.modules or file is None:
        return importlib.import_module(name)
    try:
        found = importlib.util.find_spec(name)
    except ImportError:
        found = None
    if found and found.origin and os.path.samefile(found.origin, file):
        return importlib.import_module(name)
    # pytest can import a file under a name that no path leads to.
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _describe(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return ["epath" if isinstance(value, epath.Path) else "path", os.fspath(value)]
    if isinstance(value, np.dtype):
        return ["dtype", _barrier.dtype_name(value)]
    if isinstance(value, enum.Enum):
        return ["enum", reference(type(value)), value.name]
    if isinstance(value, jax.sharding.PartitionSpec):
        return ["spec", list(value)]
    if isinstance(value, set | frozenset | range):
        parts = [value.start, value.stop, value.step] if isinstance(value, range) else [*value]
        return [type(value).__name__, encode(parts).hex()]
    if inspect.isclass(value) or inspect.isfunction(value):
        return ["code", reference(value)]
    return None


def _rebuild(description: Any) -> Any:
    match description:
        case ["path", text]:
            return pathlib.Path(text)
        case ["epath", text]:
            return epath.Path(text)
        case ["dtype", name]:
            return _barrier.dtype_from(name)
        case ["enum", where, name]:
            return resolve(*where)[name]
        case ["spec", axes]:
            return jax.sharding.PartitionSpec(
                *(tuple(a) if isinstance(a, list) else a for a in axes)
            )
        case ["range", parts]:
            return range(*decode(bytes.fromhex(parts)))
        case ["set" | "frozenset" as kind, parts]:
            return (set if kind == "set" else frozenset)(decode(bytes.fromhex(parts)))
    return resolve(*description[1])


def encode(value: Any) -> bytes:
    try:
        return _barrier.Encoder(_LARGEST, _describe).encode(value)
    except TypeError as error:
        raise TypeError(
            f"Cannot send a value between a test and its processes: {error}. Use JSON values, "
            "bytes, arrays, paths, and top-level functions and classes."
        ) from None


def decode(data: bytes) -> Any:
    return _barrier.decode_values(data, {}, _rebuild)
