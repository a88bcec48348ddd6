"""A training loop that replays, skips or goes back over bad steps by itself."""

from muster.training._ladder import Diverged
from muster.training._loop import Loop

__all__ = ["Diverged", "Loop"]
