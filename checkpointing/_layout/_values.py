"""Python values as JSON: the leaves that are no arrays, and what `save` takes beside the state."""

import base64
import collections
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import json
import math
import pathlib
import random
import re
import struct
import zoneinfo
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from muster.barrier._internal import dtype_from, dtype_name
from muster.checkpointing._base import CheckpointError, checksum
from muster.runtime._internal import describe_size

LARGEST_PROCESS_STATE = 16 << 20
LARGEST_METADATA = 1 << 20
LARGEST_METRICS = 16 << 10  # Every process holds those of every kept step.

Encoded = list[Any]  # A Python value as [type, text].

_TIGHT = ",", ":"
_SURROGATE = re.compile("[\ud800-\udfff]")
_BIT_GENERATORS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
_GENERATORS = (
    *(random.Random, np.random.Generator, np.random.RandomState, np.random.SeedSequence),
    *_BIT_GENERATORS.values(),
)


def _pack(*numbers: float) -> str:
    return struct.pack(f">{len(numbers)}d", *numbers).hex()


def _unpack(text: str) -> tuple[float, ...]:
    return struct.unpack(f">{len(text) // 16}d", bytes.fromhex(text))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _encode_items(items: Any) -> list[Encoded]:
    if member := [item for item in items if isinstance(item, enum.Enum)][:1]:
        raise TypeError(f"it holds {member[0]!r}, whose class no target could give back")
    return [encode_value(item) for item in items]


def _encode_set(items: Any) -> list[Encoded]:
    return sorted(_encode_items(items), key=str)  # Equal sets must compare equal across processes.


def is_unicode(text: str) -> bool:
    """False if it has a surrogate, as `os.fsdecode` gives for a byte that is not UTF-8."""
    return text.isascii() or not _SURROGATE.search(text)


def _encode_text(text: str) -> str | list[str]:
    """JSON would join two surrogates into one character, so such text is a list of characters."""
    return text if is_unicode(text) else list(text)


def _encode_datetime(moment: datetime.datetime) -> list[Any]:
    zone, key, name = moment.tzinfo, None, None
    if type(zone) is zoneinfo.ZoneInfo and zone.key:
        key = zone.key
    elif isinstance(zone, datetime.timezone):
        is_named = zone.tzname(None) != datetime.timezone(zone.utcoffset(None)).tzname(None)
        name = zone.tzname(None) if is_named else None
    elif zone is not None:
        raise TypeError(f"its time zone is {zone!r}, and not a ZoneInfo(key) or a timezone")
    return [moment.isoformat(), moment.fold, key, name]


def _decode_datetime(fields: str | list[Any]) -> datetime.datetime:
    text, fold, key, name = (fields, 0, None, None) if isinstance(fields, str) else fields
    moment = datetime.datetime.fromisoformat(text).replace(fold=fold)
    if name is not None:
        offset = moment.utcoffset() or datetime.timedelta()
        return moment.replace(tzinfo=datetime.timezone(offset, name))
    try:
        return moment.replace(tzinfo=zoneinfo.ZoneInfo(key)) if key else moment
    except zoneinfo.ZoneInfoNotFoundError:  # It must not pass for damage.
        raise CheckpointError(
            f"The checkpoint has a time in the zone {key!r}, which this host does not know. "
            "Install the package tzdata."
        ) from None


def _encode_seed(seed: Any) -> Any:
    if type(seed) is not np.random.SeedSequence:
        raise TypeError(f"it draws from a {type(seed).__name__}")
    return _encode_nested(seed.state)


def _decode_seed(fields: Any) -> np.random.SeedSequence:
    return np.random.SeedSequence(**_decode_nested(fields))


def _encode_state(state: dict[str, Any]) -> str:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise TypeError(f"it draws from a {state['bit_generator']}")
    return json.dumps(state, default=np.ndarray.tolist)


def _encode_bits(bits: Any) -> list[Any]:
    """Its draws follow from its state, and the children that it spawns from its seed sequence."""
    seed = bits.seed_seq  # None if it was given a key, or was seeded in the legacy way.
    return [_encode_state(bits.state), None if seed is None else _encode_seed(seed)]


def _decode_bits(fields: str | list[Any]) -> Any:
    seed: np.random.SeedSequence | None
    if isinstance(fields, str):  # Format 2 has no seed. Every restore makes up the same one.
        state, seed = json.loads(fields), np.random.SeedSequence(int(checksum(fields.encode()), 16))
    else:
        state, seed = json.loads(fields[0]), fields[1] and _decode_seed(fields[1])
    bits = _BIT_GENERATORS[state["bit_generator"]](0)
    bits.__setstate__((state, seed))  # The constructor would take None for a wish for entropy.
    return bits


def _decode_random_state(text: str) -> np.random.RandomState:
    generator = np.random.RandomState(_decode_bits(text))
    generator.set_state(json.loads(text))  # With the spare normal deviate.
    return generator


def _decode_random(text: str) -> random.Random:
    version, words, gauss = json.loads(text)
    generator = random.Random()
    generator.setstate((version, tuple(words), gauss))
    return generator


# Exact for integers of any size and for every NaN, which JSON's own numbers are not.
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bool: (bool, bool),
    int: (hex, lambda text: int(text, 16)),
    float: (_pack, lambda text: _unpack(text)[0]),
    complex: (lambda z: _pack(z.real, z.imag), lambda text: complex(*_unpack(text))),
    str: (_encode_text, "".join),
    bytes: (_base64, base64.b64decode),
    bytearray: (_base64, lambda text: bytearray(base64.b64decode(text))),
    range: (lambda r: [r.start, r.stop, r.step], lambda bounds: range(*bounds)),
    set: (_encode_set, lambda items: set(map(decode_value, items))),
    frozenset: (_encode_set, lambda items: frozenset(map(decode_value, items))),
    collections.deque: (
        lambda queue: [_encode_items(queue), queue.maxlen],
        lambda pair: collections.deque(map(decode_value, pair[0]), pair[1]),
    ),
    fractions.Fraction: (str, fractions.Fraction),
    decimal.Decimal: (str, decimal.Decimal),
    pathlib.PosixPath: (
        lambda path: _encode_text(str(path)),
        lambda text: pathlib.PosixPath("".join(text)),
    ),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.datetime: (_encode_datetime, _decode_datetime),
    datetime.timedelta: (
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    random.Random: (lambda generator: json.dumps(generator.getstate()), _decode_random),
    np.random.Generator: (
        lambda generator: _encode_bits(generator.bit_generator),
        lambda fields: np.random.Generator(_decode_bits(fields)),
    ),
    np.random.RandomState: (
        lambda generator: _encode_state(generator.get_state(legacy=False)),
        _decode_random_state,
    ),
    np.random.SeedSequence: (_encode_seed, _decode_seed),
    **dict.fromkeys(_BIT_GENERATORS.values(), (_encode_bits, _decode_bits)),
}
_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: decode for kind, (_, decode) in _CODECS.items()},
    "json": json.loads,  # What formats 1 and 2 have in place of "nested".
    "nested": lambda text: _decode_nested(json.loads(text)),
}


def is_value(leaf: Any) -> bool:
    return type(leaf) in _CODECS or isinstance(leaf, enum.Enum)


def is_function(leaf: Any) -> bool:
    """Whether a leaf is code, and so is not stored. Any other callable object may hold weights."""
    if isinstance(leaf, functools.partial):
        arguments = jax.tree.leaves((leaf.func, leaf.args, leaf.keywords))
        return all(is_value(argument) or is_function(argument) for argument in arguments)
    kinds = (type, np.dtype, np.ufunc, jax.numpy.ufunc, jax.custom_jvp, jax.custom_vjp)
    return isinstance(leaf, kinds) or inspect.isroutine(leaf)


def encode_value(value: Any) -> Encoded:
    """A member of an enum is stored as its value if that is plain, or else as its name."""
    if isinstance(value, enum.Enum):
        member, value = value, value.value if type(value.value) in _CODECS else value.name
        if isinstance(value, str) and (other := member_of(type(member), value)) is not member:
            raise TypeError(f"it is {member!r}, which would come back as {other!r}")
    if type(value) not in _CODECS:
        raise TypeError(f"it holds a {type(value).__name__}")
    return [type(value).__name__, _CODECS[type(value)][0](value)]


def decode_value(encoded: Encoded | None) -> Any:
    return None if encoded is None else _DECODERS[encoded[0]](encoded[1])


def member_of(kind: type[enum.Enum], stored: Any) -> enum.Enum:
    """Raises ValueError if the enum has no such member."""
    named = kind.__members__.get(stored) if isinstance(stored, str) else None
    return named if named is not None and type(named.value) not in _CODECS else kind(stored)


def _encode_nested(value: Any) -> Any:
    """What JSON holds exactly stays as it is, but for a list. All else is [type, ...]."""
    kind = type(value)
    if (
        value is None
        or kind is bool
        or (kind is int and value.bit_length() <= 64)
        or (kind is float and math.isfinite(value))
        or (kind is str and is_unicode(value))
    ):
        return value
    if kind in (int, float, str, bytes, *_GENERATORS):
        return encode_value(value)
    if kind in (list, tuple):
        return [kind.__name__, *map(_encode_nested, value)]
    if kind is dict:
        return ["dict", *(_encode_nested(x) for k, v in value.items() for x in (_key(k), v))]
    if kind is np.ndarray or isinstance(value, np.generic):
        tag = "array" if kind is np.ndarray else "scalar"
        return [tag, dtype_name(value.dtype), value.shape, _base64(value.tobytes())]
    return _encode_nested(_number(value))


def _decode_nested(item: Any) -> Any:
    match item:
        case ["list", *items]:
            return list(map(_decode_nested, items))
        case ["tuple", *items]:
            return tuple(map(_decode_nested, items))
        case ["dict", *items]:
            values = list(map(_decode_nested, items))
            return dict(zip(values[::2], values[1::2], strict=True))
        case ["array" | "scalar" as tag, dtype, shape, text]:
            array = np.ndarray(shape, dtype_from(dtype), bytearray(base64.b64decode(text)))
            return array if tag == "array" else array[()]
        case [_, _]:
            return decode_value(item)
    return item


def _key(key: Any) -> str:
    if not isinstance(key, str):
        raise TypeError(f"it has the key {key!r}, and not a str")
    return key


def _number(value: Any) -> Any:
    is_scalar = isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0
    if is_scalar and getattr(value.dtype, "kind", "O") not in "MmO":  # A typed key has no kind.
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")


def _as_json(value: Any) -> Any:
    """The plain form of a value that Orbax is to read as JSON. A tuple stays one."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, dict):
        return {_as_json(_key(key)): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_as_json, value))
    if isinstance(value, str):
        return str.__str__(value)
    return json.loads(json.dumps(value, default=_number))


def _dump(what: str, value: Any, limit: int, convert: Callable[[Any], Any]) -> Any:
    try:
        content = value if type(value) is bytes else json.dumps(convert(value), separators=_TIGHT)
    except (TypeError, ValueError, RecursionError) as error:
        more = ", and may hold NumPy arrays and random generators" * (what == "process_state")
        raise TypeError(f"{what} must be a JSON value or bytes{more}: {error}.") from None
    if len(content) > limit:
        raise ValueError(
            f"{what} takes {describe_size(len(content))}, over the limit of "
            f"{describe_size(limit)}. Put large values in the state, as NumPy arrays."
        )
    return content


def encode_extra(what: str, value: Any, limit: int) -> Encoded | None:
    """Takes a copy of `process_state`, or of `custom_metadata`, which Orbax reads too."""
    if value is None:
        return None

    def convert(value: Any) -> Any:
        return _encode_nested(value if what == "process_state" else _as_json(value))

    content = _dump(what, value, limit, convert)
    return encode_value(content) if isinstance(content, bytes) else ["nested", content]


def encode_metrics(metrics: dict[str, Any], limit: int) -> str:
    """As JSON, which is how Orbax and its policies have them."""
    return str(_dump("metrics", metrics, limit, _as_json))
