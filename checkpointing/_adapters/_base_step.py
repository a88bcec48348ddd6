"""Ties the steps in RAM to the persistent steps that they follow.

Orbax's directory has no run's id. So each step in RAM records which step was the newest there. If a
restart finds another, someone has rolled the directory back or trained on without Muster, and the
steps in RAM belong to a past that is gone.

Where the record cannot name the step, as before Orbax's first, a marker file in the directory
vouches for the steps in RAM. It goes as soon as Orbax has written a later step.
"""

import contextlib
import json
import os
from typing import Literal

import jax
import msgspec

from muster.checkpointing import _history
from muster.checkpointing._adapters._orbax import NO_STEP, OrbaxManager
from muster.checkpointing._formats import STEP_METADATA

MARKER = "muster-anchor"
_MOST_CANDIDATES = 4


class Site(msgspec.Struct, array_like=True):
    """Where a directory is, by its devices and inodes. A bucket has none of those."""

    parent: tuple[int, int] = (0, 0)
    own: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, place: str) -> "Site":
        return cls() if "://" in place else cls(_inode(os.path.dirname(place)), _inode(place))

    def is_still_at(self, place: str) -> bool:
        """Only then is it known that the directory has not been unmounted or moved."""
        return self != Site() and self == Site.of(place)


def _inode(path: str) -> tuple[int, int]:
    with contextlib.suppress(FileNotFoundError):
        found = os.stat(path)
        return found.st_dev, found.st_ino
    return 0, 0


class BaseStep(msgspec.Struct):
    """The persistent step that a step in RAM follows."""

    newest: int  # Orbax's latest step, counting one that is still being written.
    # The steps that a restart may find to be the latest, each with the time of its commit if that
    # is known. Without a `token`, `NO_STEP` has the time at which the directory last changed.
    candidates: list[tuple[int, int | None]]
    token: str = ""  # The same for all the steps that follow from one another.
    site: Site | None = None  # None if the directory could not be marked.


class _Marker(msgspec.Struct):
    token: str
    steps: list[int]  # The steps in RAM with that token go on from any of these.


def _committed_at(orbax: OrbaxManager, step: int) -> int | None:
    with contextlib.suppress(FileNotFoundError, LookupError, ValueError):
        path = orbax.path_of(step) / STEP_METADATA
        stamp = json.loads(path.read_text())["commit_timestamp_nsecs"]
        return stamp if isinstance(stamp, int) else None
    return None


class BaseTracker:
    """Follows Orbax's saves. It reads the store once after each, and only on process 0."""

    def __init__(self, orbax: OrbaxManager, place: str) -> None:
        self._orbax, self._place, self._reads = orbax, place, jax.process_index() == 0
        self._path = orbax.directory / MARKER
        self._token, self._site = _history.new_id(), Site.of(place) if self._reads else None
        self._candidates: dict[int, int | None] = {}
        self._is_settled = False
        self._marker: _Marker | None = None  # What the directory has.
        if self._reads and self._path.exists():
            with contextlib.suppress(msgspec.DecodeError):
                self._marker = msgspec.json.decode(self._path.read_bytes(), type=_Marker)

    def judge(self, base_step: BaseStep) -> Literal["holds", "changed", "unknown"]:
        """For process 0. Is this the directory as the job that recorded `base_step` left it?"""
        latest, candidates = self._orbax.latest, dict(base_step.candidates)
        if latest in self._vouched_for(base_step.token):
            return "holds"
        if latest != NO_STEP:
            stamps = None, _committed_at(self._orbax, latest)
            return "holds" if candidates.get(latest, "") in stamps else "changed"
        if not base_step.token and NO_STEP in candidates:
            changed = None
            with contextlib.suppress(OSError):
                changed = os.stat(self._place).st_mtime_ns
            if candidates[NO_STEP] == changed:
                return "holds"
        site = base_step.site
        return "changed" if site and site.is_still_at(self._place) else "unknown"

    def follow(self, base_step: BaseStep) -> None:
        """This job goes on from the step that has `base_step`."""
        self._token = base_step.token or self._token

    def _vouched_for(self, token: str) -> list[int]:
        marker = self._marker
        return marker.steps if marker and marker.token == token else []

    def vouch(self, step: int) -> None:
        """Lets a restart go on from RAM if it finds `step` to be the latest. Safe in any thread."""
        if not self._reads or step in (steps := self._vouched_for(self._token)):
            return
        marker = _Marker(self._token, [*steps, step][-_MOST_CANDIDATES:])
        self._site = None
        # Each back end has errors of its own. RAM must go on while the store is down, and without
        # a site a restart raises, since it cannot tell why the marker is missing.
        with contextlib.suppress(Exception):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            scratch = self._path.with_suffix(".new")
            scratch.write_bytes(msgspec.json.encode(marker))
            scratch.replace(self._path)
            self._marker, self._site = marker, Site.of(self._place)

    def vouch_without(self, step: int) -> None:
        """Before Orbax deletes that step."""
        self.vouch(max((own for own in self._orbax.steps if own != step), default=NO_STEP))

    def unmark(self) -> None:
        """No step in RAM needs the marker any more."""
        if self._vouched_for(self._token):
            self._remove_marker()

    def _remove_marker(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink(missing_ok=True)
            self._marker = None

    def _add(self, step: int, stamp: int | None) -> None:
        self._candidates.pop(step, None)
        self._candidates = dict([*self._candidates.items(), (step, stamp)][-_MOST_CANDIDATES:])
        self._is_settled = False

    def began(self, step: int) -> None:
        """Orbax has accepted a step. Retention may delete it at once, or any step before it."""
        latest = self._orbax.latest
        self._add(latest, self._candidates.get(latest))
        self._add(step, None)

    def base_step(self) -> BaseStep:
        """For a step that is about to go to RAM."""
        self.settle()
        if (latest := self._orbax.latest) == NO_STEP:
            self.vouch(NO_STEP)
        return BaseStep(latest, list(self._candidates.items()), self._token, self._site)

    def settle(self) -> None:
        """Once Orbax has finished its latest step, only that step will do."""
        if (latest := self._orbax.latest) not in self._candidates:
            self._add(latest, None)
        if not self._reads or self._is_settled or self._orbax.is_saving:
            return
        self._is_settled = True
        # Without a time, the save has failed or is an old release's. The candidates then stay.
        with contextlib.suppress(OSError):
            if latest != NO_STEP and (stamp := _committed_at(self._orbax, latest)):
                self._candidates, self._site = {latest: stamp}, Site.of(self._place)
                if self._marker and latest > max(self._marker.steps, default=NO_STEP):
                    self._remove_marker()
