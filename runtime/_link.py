"""A process's side of its link to `muster run`. Under any other launcher, it has no effect.

The launcher starts the next attempt early, as a spare, and holds it at one of these points. It also
says why it has sent a SIGTERM, and hears what it must know of the process.
"""

import enum
import sys
from typing import Any

import jax

from muster.runtime import _jax

# Tells the launcher's own last upload, as JSON, what each process had reported as its "run".
RAM_RUNS = "MUSTER_RAM_RUNS"

_initialised_before_back_end = False


class Point(enum.IntEnum):
    """Where a spare can be held, in the order in which a script gets there."""

    IMPORTS = 1
    INITIALIZE = 2
    MANAGER = 3


class Notice(enum.IntEnum):
    """Why a launcher has signalled its processes."""

    NONE = 0
    RESTART = 1  # The job starts again on the same hosts.
    LEAVE = 2  # This host goes, and the job may go on without it.
    END = 3


def launcher() -> Any:
    """The link to `muster run`, if that has started this process."""
    module = sys.modules.get("_muster_bootstrap")
    return module.launcher if module else None


def tell_launcher(kind: str, value: Any) -> None:
    """`value` is for JSON. `LocalJob` lists the kinds."""
    if link := launcher():
        link.report(kind, value)


def hold_spare_at(point: Point) -> None:
    """In a spare that may go no further, this blocks until the job before it has ended."""
    global _initialised_before_back_end
    if point is Point.INITIALIZE and not _jax.backend_started():
        _initialised_before_back_end = True
    if link := launcher():
        link.reach(point)


def invite_spare() -> None:
    """Says that the job is under way, and how far a spare can run without taking its devices."""
    if (link := launcher()) and not link.invited:
        if jax.default_backend() == "cpu":
            link.invite(Point.MANAGER)
        elif _initialised_before_back_end:
            link.invite(Point.INITIALIZE)
