"""Shows the launcher what each tier holds, for its metrics."""

import contextlib
import time

from muster.checkpointing import _local
from muster.checkpointing._history import SaveInfo
from muster.checkpointing._local import LocalTier
from muster.runtime._internal import progress_page

_PERIOD = 5  # Seconds.


def show_local(save: SaveInfo, local: LocalTier) -> None:
    now = time.time()
    if local.position == 0 and now // _PERIOD != progress_page.local_time // _PERIOD:
        with contextlib.suppress(OSError):
            progress_page.ram = _local.folder_size(local.path)
    progress_page.local_step, progress_page.local_time = save.step, now


def show_stored(save: SaveInfo) -> None:
    progress_page.stored_step, progress_page.stored_time = save.step, save.time or time.time()
