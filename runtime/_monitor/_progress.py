"""The memory that a process shares with its monitor, and with `muster run`."""

import ctypes
import mmap
import os
from typing import Self

from muster.runtime._tls import memory_file

PAGE = 4096
NO_STEP = -1

_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None)


class ProgressPage(ctypes.Structure):
    """Times are on `time.monotonic`. A time or a limit of 0 means that there is none."""

    _fields_ = (
        # Written by the process.
        ("step", ctypes.c_int64),  # The last one that was finished or restored.
        ("progressed", ctypes.c_double),
        ("report_after", ctypes.c_double),  # The limits of the open `watchdog` blocks.
        ("end_after", ctypes.c_double),
        ("changed", ctypes.c_double),  # When a block last began or ended.
        ("pauses", ctypes.c_int64),  # Open calls of Muster's that have timeouts of their own.
        ("last_uploads", ctypes.c_int64),  # Last uploads, for which the process must stay alive.
        ("awake", ctypes.c_double),  # When a background thread last got the GIL.
        ("waiting", ctypes.c_double),  # For how long the main thread has only waited for JAX.
        ("left_behind_after", ctypes.c_double),  # The limit on that, once a peer has finished.
        ("restoring", ctypes.c_double),
        ("restored", ctypes.c_double),
        ("restored_step", ctypes.c_int64),
        ("compiling", ctypes.c_double),  # The seconds so far, and those before the restore.
        ("compiling_first", ctypes.c_double),
        ("stopped", ctypes.c_bool),  # It has come to the agreed step of a preemption.
        ("on_trial", ctypes.c_bool),  # If it fails now, that is the batch's fault.
        ("diverged", ctypes.c_bool),  # No restart can help.
        ("skipped", ctypes.c_int64),  # Batches, over the whole run.
        ("local_step", ctypes.c_int64),  # The newest in each tier, and its time on `time.time`.
        ("local_time", ctypes.c_double),
        ("stored_step", ctypes.c_int64),
        ("stored_time", ctypes.c_double),
        ("saving", ctypes.c_double),  # The seconds for which saves have held the trainer up.
        ("healing", ctypes.c_double),  # The seconds in which `training.Loop` has repeated steps.
        ("ram", ctypes.c_int64),  # The bytes of the slots, on one process of each directory.
        # Written by the launcher.
        ("notice", ctypes.c_int64),
        ("hang_timeout", ctypes.c_double),
        ("start_timeout", ctypes.c_double),
        ("is_heard", ctypes.c_bool),  # It prints the events itself.
        ("stalled", ctypes.c_double),  # Asks for a hang report. The monitor clears it.
        # Written by the monitor.
        ("port", ctypes.c_int64),  # Where the hub listens.
        ("incomplete", ctypes.c_bool),  # The job lacks a process.
        ("exit_status", ctypes.c_int64),  # The process must exit now.
    )

    @classmethod
    def of(cls, page: int) -> Self:
        return cls.from_buffer(mmap.mmap(page, PAGE))

    def move_to(self, page: int) -> None:
        """Maps another page at the same address, so that all references to this object follow."""
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        _libc.mmap(ctypes.byref(self), ctypes.c_size_t(PAGE), access, flags, page, ctypes.c_long(0))


def new_page() -> int:
    """The descriptor of a fresh progress page."""
    page = memory_file()
    os.ftruncate(page, PAGE)
    progress_page = ProgressPage.of(page)
    progress_page.step = progress_page.restored_step = NO_STEP
    return page
