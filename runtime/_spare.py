"""The points at which a spare job waits for its turn, as the job's own processes see them.

`muster run` starts the next attempt early, and holds it at one of these. Under any other launcher,
nothing here has an effect.
"""

import enum
import sys
from typing import Any

import jax

from muster.runtime import _jax

_initialised_before_back_end = False


class Point(enum.IntEnum):
    """Where a spare can be held, in the order in which a script gets there."""

    IMPORTS = 1
    INITIALIZE = 2
    MANAGER = 3


def launcher() -> Any:
    """The link to `muster run`, if that has started this process."""
    module = sys.modules.get("_muster_bootstrap")
    return module.launcher if module else None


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
