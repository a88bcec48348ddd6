"""Records: JSON files and messages that carry their own checksum and format version.

msgspec checks their types. The text is left to `json`, since msgspec refuses the lone surrogates
that a user's string or path may hold.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import xxhash

from muster.checkpointing._base._errors import CheckpointError, Damage
from muster.runtime._internal import describe_error, describe_size

FORMAT = 3
LARGEST_RECORD = 256 << 20

# The envelope never changes, so any release can tell a newer format from a flipped bit.
_ENVELOPE = re.compile(rb'\{"xxh3":"([0-9a-f]{16})","record":')

T = TypeVar("T")


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def checksummer() -> Any:
    """For data in parts. Its `hexdigest` is the `checksum` of the whole."""
    return xxhash.xxh3_64()


def dump_json(value: Any) -> bytes:
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def encode_record(fields: Any, **encoded: bytes) -> bytes:
    """A record of a struct's or a dict's fields, and of further ones that are JSON already."""
    extra = b"".join(b',"%s":%s' % (name.encode(), value) for name, value in encoded.items())
    fields = msgspec.structs.asdict(fields) if isinstance(fields, msgspec.Struct) else fields
    body = dump_json({"format": FORMAT, **fields})[:-1] + extra + b"}"
    if len(body) > LARGEST_RECORD - 64:
        raise CheckpointError(
            f"A manifest would take {describe_size(len(body))}, over the limit of "
            f"{describe_size(LARGEST_RECORD)}. Save large text or bytes as NumPy arrays."
        )
    return b'{"xxh3":"%s","record":%s}' % (checksum(body).encode(), body)


def check_record_size(size: int, where: str) -> None:
    if not 0 <= size <= LARGEST_RECORD:
        raise Damage(
            f"{where} claims {size} bytes, over the limit of {describe_size(LARGEST_RECORD)}"
        )


def decode_record(data: bytes, where: str, kind: type[T]) -> T:
    envelope = _ENVELOPE.match(data)
    body = data[envelope.end() : -1] if envelope else b""
    if not envelope or not data.endswith(b"}") or checksum(body) != envelope[1].decode():
        claim = re.search(rb'"format":\s*(\d{1,9})', data[:200])
        hint = f", and claims format {int(claim[1])}" if claim and int(claim[1]) > FORMAT else ""
        raise Damage(f"{where} does not match its checksum{hint}")
    with parsing(where):
        record = json.loads(body)
        if record["format"] > FORMAT:
            raise CheckpointError(
                f"{where} has format version {record['format']}, but this release of Muster reads "
                f"up to {FORMAT}. Upgrade jax-muster. Nothing was changed."
            )
        return msgspec.convert(record, kind, str_keys=True)


@contextlib.contextmanager
def parsing(where: str) -> Iterator[None]:
    """Turns a record of the wrong shape into damage."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise Damage(f"{where} is malformed ({describe_error(error)})") from error
