"""Decides how a manager ends. A pure function."""

import math
from typing import Literal, NamedTuple

GRACE = 2.0  # Seconds that a save or an upload in flight gets after an exception.

# "close in error" is a `close` in a `finally`. A manager that is dropped ends as at an "exit".
Cause = Literal["close", "close in error", "exit", "error"]


class Situation(NamedTuple):
    cause: Cause
    has_store: bool
    has_peers: bool = False
    is_signalled: bool = False  # Some process has got a SIGTERM.
    has_stop_step: bool = False  # The processes have reached the step at which they agreed to stop.
    has_gone_bad: bool = False  # The last save was refused, for its numbers or its replicas.
    is_needed: bool = False  # Another process has begun a last upload.
    hands_over: bool = False  # They have agreed there that the job goes on, in new processes.


class Ending(NamedTuple):
    """What to do. All times are in seconds."""

    # A "flush" meets the other processes at a barrier, and uploads what is owed. A "last upload"
    # needs only their background threads. To "abandon" is to fail their waits, and start nothing.
    # To "hand over" is to meet them, leave the steps in RAM, and wait for the launcher.
    action: Literal["flush", "last upload", "abandon", "hand over"]
    save_wait: float = 0  # What the save in flight gets first.
    deadline: float = math.inf  # How long the caller then waits for the action.
    stays_alive: bool = False  # Whether a launcher must spare this process if another one fails.


def decide_ending(
    now: Situation, timeout: float = math.inf, store_timeout: float = math.inf, stall: float = 0
) -> Ending:
    """The limits are those of a wait for the other processes, for the store, and for one peer."""
    if now.hands_over:
        return Ending("hand over", stays_alive=True)
    if now.cause == "exit":  # The others may be anywhere.
        return Ending("last upload", stays_alive=now.has_store)
    if now.cause != "error":
        # After a SIGTERM and before the agreed step, the others may never come to `close`.
        if now.has_store and now.has_peers and now.is_signalled and not now.has_stop_step:
            return Ending("last upload", GRACE if now.cause == "close in error" else 0)
        return Ending("flush")
    # At the agreed step of a preemption every process saves, and that save is worth a wait.
    save_wait = max(GRACE, stall) if now.has_stop_step else GRACE
    if now.has_store and now.is_signalled:
        return Ending("last upload", save_wait, timeout, stays_alive=True)
    if now.has_store and (now.has_gone_bad or now.is_needed):
        return Ending("last upload", save_wait, store_timeout, stays_alive=True)
    return Ending("abandon", save_wait, 4 * GRACE, stays_alive=now.is_signalled)
