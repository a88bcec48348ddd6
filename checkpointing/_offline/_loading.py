"""`load`: one checkpoint, read without a manager."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from muster.checkpointing._base import Restored
from muster.checkpointing._layout import MatchOptions
from muster.checkpointing._offline import _finder
from muster.checkpointing._offline._archive import Gone
from muster.checkpointing._offline._finder import Found
from muster.checkpointing._offline._readers import Readers
from muster.runtime import _internal as _runtime

_TRIES = 5  # To catch a step of a live job before its retention does.


def load(
    directory: str | os.PathLike[str],
    target: Any = None,
    *,
    step: int | None = None,
    partial: bool = False,
    rename: Mapping[str, str | None] | None = None,
    cast: bool = False,
    keep_missing: bool = False,
    donate: bool = False,
) -> Restored:
    """Reads a checkpoint. It needs no manager, writes nothing, and reads only the leaves asked for.

    ```python
    params = load("gs://bucket/run", rename={"opt_state": None}).state["params"]
    ```

    If the target's arrays span processes, all of those call it. Otherwise it is local.

    Args:
        directory: A persistent directory, Muster's or Orbax's, one of its steps, one item of a
            step, a safetensors file, or a directory of such files.
        target: As for `CheckpointManager.restore`. With None, the state comes back as dicts and
            lists of NumPy arrays.
        step: By default, the newest.
        partial: Lets the target leave out leaves that were saved.
        rename: Maps a saved dotted path, with all below it, to the target's, or to None to drop it.
        cast: Converts to the target's dtypes. It may round a float, but raises for an overflow.
        keep_missing: Keeps the target's own value for a leaf that the checkpoint lacks.
        donate: Deletes each of the target's arrays as its replacement arrives.

    Raises:
        CheckpointError: There is no such checkpoint, it is damaged, or the store is unreachable.
        ValueError: The target does not match. The message lists every difference.
    """
    step = None if step is None else _runtime.check_integer("step", step, 0)
    readers = Readers(
        target, MatchOptions(bool(partial), rename, bool(cast), bool(keep_missing)), bool(donate)
    )

    def attempt() -> Restored:
        return readers.read(readers.lead(lambda: _finder.find(directory, step), Found))

    with _runtime.watchdog_paused():
        for _ in range(_TRIES - 1):
            with contextlib.suppress(Gone):
                return attempt()
        return attempt()
