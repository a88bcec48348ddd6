"""Gives the slots memory before a save needs it, and takes back what no save will need.

Fresh memory is several times slower than a copy, so it is taken in the background.
"""

import contextlib
import functools
import time
from collections.abc import Mapping

from muster.checkpointing._base import Task, Worker
from muster.checkpointing._layout import NOTHING, Spans
from muster.checkpointing._local._files import DataFile
from muster.checkpointing._local._manifest import KINDS, Kind
from muster.checkpointing._local._slot import Slot
from muster.checkpointing._local._tier import LocalTier

_BITE = 8 << 20  # A save that needs the same file waits for one of these at most.


class Preallocator:
    """Its methods are for the thread that may change the slots."""

    def __init__(self, tier: LocalTier) -> None:
        self._tier, self._worker = tier, Worker("prepare")
        self._order: list[tuple[DataFile, Spans]] = []  # What the worker is to allocate.

    def trim(self, spare: Mapping[Kind, Spans]) -> None:
        """Frees all that no save has, but for the homes that later saves are likely to write."""
        usage = functools.cache(self._tier.usage)
        for slot in self._tier.slots:
            for kind in KINDS:
                file, needed = slot.files[kind], spare.get(kind, NOTHING)
                if not slot.damage and needed.size < (len(file.memory) or file.attach()):
                    self._order = []
                    file.trim(needed | usage(slot.family).get((slot.number, kind), NOTHING))

    def prepare(
        self, count: int, wanted: Mapping[Kind, tuple[int, Spans]], compared: Slot | None = None
    ) -> None:
        """Readies the slots of the next `count` saves, given each file's size and busy homes.

        It first maps the data of a save that the next is to be `compared` with.
        """
        order, wanted = [], {kind: pair for kind, pair in wanted.items() if pair[1]}
        for (number, kind), spans in compared.usage.items() if compared else ():
            assert compared
            if (file := self._tier.file(compared.family, number, kind)).attach():
                order.append((file, spans))
        with contextlib.suppress(OSError):  # The save that needs the slot reports a full disk.
            for slot in self._tier.free_slots(count if wanted else 0)[:count]:
                for kind, (size, spans) in wanted.items():
                    file = slot.files[kind]
                    if not file.backed.covers(spans.starts, spans.stops).all():
                        if not file.has_vanished:
                            file.reserve(max(size, file.attach()))
                        order.append((file, spans))
        if order:
            self._order = order
            Task(self._worker, functools.partial(self._allocate, order)).start()

    def _allocate(self, order: list[tuple[DataFile, Spans]]) -> None:
        for file, spans in order:
            start = 0
            while (rest := spans - Spans([0], [start])) and self._order is order:
                first = int(rest.starts[0])
                file.back(rest & Spans([first], [start := first + _BITE]))
                time.sleep(0.0001)  # Lets a save take the file's lock.

    def close(self) -> None:
        self._order = []
        self._worker.stop()
