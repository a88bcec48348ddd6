"""Asks the live job of a persistent directory for a step, through the directory."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable

from muster.checkpointing import _history
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._offline._finder import StepFinder
from muster.checkpointing._store import Answer, Notes, Request

# All in seconds.
_PERIOD = 1.2  # GCS allows one write a second to an object.
_TO_HEAR = 7.0
_TO_ANSWER_AGAIN = 30.0


def request_save(directory: str | os.PathLike[str], stop: bool, heard: Callable[[], None]) -> int:
    """Returns the step, once it is persistent."""
    finder, name = StepFinder(directory), _history.new_id()
    notes, root = Notes(finder.store), finder.store.root
    if not finder.check_run():
        raise CheckpointError(f"{root} is not the persistent directory of a run. Check the path.")
    last, deadline = None, time.monotonic() + _TO_HEAR
    try:
        for beat in itertools.count():
            if not last:
                notes.write(name, Request(stop, beat))
            time.sleep(_PERIOD)
            if (answer := notes.read(Answer, name)) and answer != last:
                if answer.step is not None:
                    return answer.step
                if answer.error:
                    raise CheckpointError(f"The job has failed to save: {answer.error}")
                if not last:
                    heard()
                last, deadline = answer, time.monotonic() + _TO_ANSWER_AGAIN
            if time.monotonic() > deadline:
                break
    finally:
        with contextlib.suppress(CheckpointError):
            notes.remove(Request, name)
            notes.remove(Answer, name)
    if last:
        raise CheckpointError(f"The job in {root} has gone silent before it saved a step.")
    raise CheckpointError(
        f"No live job is saving to {root}: none has answered within {_TO_HEAR:g} s. "
        "A job listens from its first call of `save`."
    )
