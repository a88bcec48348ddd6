"""Long lists of numbers as short text. Pure functions.

Most lists that have an item for each host or device repeat a pattern. Their differences then
compress to a few dozen bytes, however large the job.
"""

import base64
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import zstandard

from muster.checkpointing._base._records import LARGEST_RECORD

Packed = list[int] | str
_SHORT = 32  # A list of no more numbers stays readable.


def pack(numbers: Sequence[int] | np.ndarray[Any, Any]) -> Packed:
    if len(numbers) <= _SHORT:
        return [int(number) for number in numbers]
    steps = np.diff(np.asarray(numbers, np.int64), prepend=0).astype("<i4")
    return base64.b64encode(zstandard.compress(steps.tobytes())).decode()


def unpack(packed: Packed) -> list[int]:
    """Raises ValueError for text that `pack` has not made."""
    if not isinstance(packed, str):
        return packed
    try:
        if zstandard.frame_content_size(data := base64.b64decode(packed)) > LARGEST_RECORD:
            raise ValueError("a list of numbers is too long")
        steps = zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    return list(np.frombuffer(steps, "<i4").cumsum().tolist())


def numbered(values: Iterable[Hashable]) -> Packed:
    """A number for each value, which equal values share."""
    numbers: dict[Hashable, int] = {}
    return pack([numbers.setdefault(value, len(numbers)) for value in values])
