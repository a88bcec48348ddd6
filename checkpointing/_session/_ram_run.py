"""What `muster run` learns of a run, so that it can store the newest step and free the RAM."""

import pathlib
import re
from typing import Any

import msgspec

from muster.checkpointing._base import CheckpointError, CheckpointManagerOptions
from muster.runtime import _internal as _runtime


class RamRun(msgspec.Struct, kw_only=True):
    local: str  # The run's folder in a process's local directory.
    store: str
    is_stored: bool = False  # Whether the store is known to have the newest step.
    is_orbaxs: bool = False  # The store is the directory of an adapter's Orbax manager.
    first_name: str | None = None  # That of step 1, if the script has chosen a format.
    item: str = "state"
    interface: str | None = None
    timeout: float

    @classmethod
    def of(cls, folder: pathlib.Path, store: str, options: CheckpointManagerOptions) -> "RamRun":
        names = options.persistent.step_name_format
        return cls(
            local=str(folder),
            store=store,
            first_name=names and names.build_name(1),
            item=options.persistent.item_name,
            interface=options.local.interface,
            timeout=options.persistent.timeout,
        )

    def build_name(self, step: int) -> str:
        """As one of Orbax's name formats has it."""
        if not (match := re.fullmatch(r"(.*?)(0*1)", self.first_name or "1", re.DOTALL)):
            raise CheckpointError(f"Only the script can name a step like {self.first_name!r}.")
        return match[1] + str(step).zfill(len(match[2]))

    def report(self, **changes: Any) -> None:
        _runtime.tell_launcher("run", msgspec.to_builtins(msgspec.structs.replace(self, **changes)))
