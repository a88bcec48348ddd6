"""What `training.Loop` keeps in a run's local folder. See docs/format.md."""

import contextlib
import ctypes
import io
import os
import pathlib

from muster.checkpointing import _base
from muster.checkpointing._base import Damage
from muster.checkpointing._local import _files

_MARK = 128  # Bytes. A mark is written in place, with one call.
# Unlike `os.pwrite` it keeps the GIL, which the save that has just begun would take for a while.
_pwrite = ctypes.PyDLL(None).pwrite
_pwrite.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long


class LoopFiles:
    def __init__(self, folder: pathlib.Path, position: int) -> None:
        self._stem = folder / f"loop-{position}"
        self._mark: io.FileIO | None = None

    def marks(self) -> list[bytes]:
        """Those of all the processes that have used the folder."""
        found = []
        for path in self._stem.parent.glob("loop-*.mark"):
            with contextlib.suppress(Damage, OSError):
                found.append(_files.read_undecoded(path))
        return found

    def write_mark(self, mark: bytes) -> None:
        with contextlib.suppress(OSError):
            if not self._mark or self._mark.closed:
                path = self._stem.with_suffix(".mark")
                self._mark = io.FileIO(_files.open_private(path, os.O_WRONLY | os.O_CREAT), "w")
            _pwrite(self._mark.fileno(), mark.ljust(_MARK), _MARK, 0)

    def journals(self) -> list[str]:
        found = []
        for path in self._stem.parent.glob("loop-*.journal"):
            with contextlib.suppress(Damage):
                found.append(_files.read_record(path, dict[str, int | str])["journal"])
        return list(map(str, found))

    def write_journal(self, journal: str) -> None:
        scratch, path = self._stem.with_suffix(".new"), self._stem.with_suffix(".journal")
        _files.write_then_rename(_base.encode_record({"journal": journal}), scratch, path)

    def close(self) -> None:
        if self._mark:
            self._mark.close()
