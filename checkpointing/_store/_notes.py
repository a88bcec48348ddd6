"""Small files by which a job and outsiders talk. No checkpoint depends on them."""

import contextlib
import time
from collections.abc import Sequence
from typing import ClassVar, TypeVar

import msgspec

from muster.checkpointing import _base
from muster.checkpointing._base import Damage, Store
from muster.checkpointing._history import SaveInfo
from muster.checkpointing._store._run_record import RUN_RECORD
from muster.runtime import _internal as _runtime

_TIMEOUT = 10.0
# For another Python. A directory that has been deleted by then must not come back.
_LATE_WRITE = f"""
import tensorstore
spec, path, text = argument
store = tensorstore.KvStore.open(spec).result()
if store.read({RUN_RECORD!r}).result({_TIMEOUT}).state == "value":
    store.write(path, text).result({_TIMEOUT})
"""


class Note(msgspec.Struct):
    folder: ClassVar[str]


class Claim(Note):
    """A follower has yet to read the steps from `start` on, but for the saves that are `done`."""

    folder = "readers"
    expires: float  # Since the epoch, by the follower's clock.
    start: int
    done: list[str]

    def covers(self, save: SaveInfo) -> bool:
        return save.step >= self.start and save.id not in self.done


class Closed(Note):
    """Has a timeline's id for its name, and says that the run has ended on that timeline."""

    folder = "closed"


class Request(Note):
    """From `muster save`, which counts `beat` up until it has an answer."""

    folder = "requests"
    stop: bool
    beat: int


class Answer(Note):
    """Has its request's name. The job counts `beat` up until the step is persistent."""

    folder = "answers"
    beat: int
    step: int | None = None
    error: str | None = None


class Decisions(Note):
    """Has its run's id for its name. It holds the journal of `training.Loop`."""

    folder = "training"
    journal: str


N = TypeVar("N", bound=Note)


class Notes:
    def __init__(self, store: Store) -> None:
        self._store = Store(store.root, min(store.timeout, _TIMEOUT))

    def write(self, name: str, note: Note) -> None:
        self._store.write(_path(type(note), name), _base.encode_record(note))

    def write_after_success(self, name: str, note: Note) -> None:
        """Writes it once this process has exited, if its status is 0."""
        argument = self._store.spec(""), _path(type(note), name), _base.encode_record(note).decode()
        _runtime.run_after_success(self._store.root, _LATE_WRITE, argument)

    def read(self, kind: type[N], name: str) -> N | None:
        if (data := self._store.read(_path(kind, name))) is not None:
            with contextlib.suppress(Damage):
                return _base.decode_record(data, self._store.url(_path(kind, name)), kind)
        return None

    def names(self, kind: type[Note]) -> list[str]:
        return self._store.keys(_path(kind, ""))

    def all(self, kind: type[N]) -> dict[str, N]:
        found = {name: self.read(kind, name) for name in self.names(kind)}
        return {name: note for name, note in found.items() if note is not None}

    def remove(self, kind: type[Note], name: str) -> None:
        self._store.remove(_path(kind, name))

    def claimed(self, saves: Sequence[SaveInfo]) -> list[SaveInfo]:
        """The saves that a live follower still wants."""
        claims = []
        for name, claim in self.all(Claim).items() if saves else ():
            if claim.expires > time.time():
                claims.append(claim)
            else:
                with contextlib.suppress(_base.CheckpointError):  # It may be another user's.
                    self.remove(Claim, name)
        return [save for save in saves if any(claim.covers(save) for claim in claims)]


def _path(kind: type[Note], name: str) -> str:
    return f"muster-notes/{kind.folder}/{name}"
