"""The state of one name, and of one wait under it."""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from muster.barrier._naming import CallSite, Name
from muster.runtime._internal import describe_processes


class Channel:
    """The waits under one scope, name and member set. They take place one after another."""

    def __init__(self, name: Name, site: CallSite, size: int) -> None:
        self.name = name
        self.key = name.key()
        self.label = name.text if name.explicit else site.line
        self.members: Sequence[int] = name.members or range(size)
        # Seconds in which members that are all present can be expected to get a request through.
        self.patience = 0.25 + len(self.members) / 250
        self.count = 0
        self.queue: collections.deque[Meeting] = collections.deque()
        # The service's barrier that all members have agreed to reuse, and the count it is good for.
        self.native: str | None = None
        self.native_count = 0
        self.native_proven = False
        self.service_ids: list[int] | None = None
        self.waits = 0
        self.total = self.longest = self.last = 0.0


@dataclasses.dataclass(slots=True, eq=False)
class Meeting:
    """One wait. `body` does its work, and `finish` is told when that has ended."""

    channel: Channel
    count: int
    site: CallSite
    timeout: float
    thread: threading.Thread
    blocking: bool
    body: Callable[["Meeting"], Any]
    finish: Callable[["Meeting"], None]
    started: float
    on_roll: bool = False  # Whether the roll call holds this arrival.
    result: Any = None
    error: BaseException | None = None

    @property
    def key(self) -> str:
        return f"{self.channel.key}-{self.count}"

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def title(self) -> str:
        """Such as `'eval' #12`, or `train.py:88 in main #3`."""
        name = self.channel.name
        return f"{repr(name.text) if name.explicit else self.site.line} #{self.count}"

    @property
    def place(self) -> str:
        """The title, with whatever else tells this barrier from others."""
        name = self.channel.name
        notes = [self.site.line] if name.explicit else []
        if name.members:
            notes.append(f"for {describe_processes(name.members)}")
        if name.scope:
            notes.append(f"in scope {'/'.join(name.scope)!r}")
        return f"{self.title} ({', '.join(notes)})" if notes else self.title
