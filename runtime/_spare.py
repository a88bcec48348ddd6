"""The points at which a spare job waits for its turn, as the job's own processes see them.

`muster run` starts the next attempt early, and holds it at one of these. Under any other launcher,
nothing here has an effect.
"""

import sys

import jax

from muster.runtime import _bootstrap, _jax
from muster.runtime._bootstrap import Point

_initialised_before_back_end = False


def _launcher() -> _bootstrap.Launcher | None:
    module = sys.modules.get(_bootstrap.MODULE)
    return module.launcher if module else None


def reach(point: Point) -> None:
    """In a spare that may go no further, this blocks until the job before it has ended."""
    global _initialised_before_back_end
    if point is Point.INITIALIZE and not _jax.backend_started():
        _initialised_before_back_end = True
    if launcher := _launcher():
        launcher.reach(point)


def invite() -> None:
    """Says that the job is under way, and how far a spare can run without taking its devices."""
    if (launcher := _launcher()) and not launcher.invited:
        if jax.default_backend() == "cpu":
            launcher.invite(Point.MANAGER)
        elif _initialised_before_back_end:
            launcher.invite(Point.INITIALIZE)
