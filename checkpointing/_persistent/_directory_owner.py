"""The owner of a persistent directory on a file system.

`muster-owner/ID` is a token, which a job takes by renaming it. In it lies the job's *gate*,
`muster-owner/ID/ID`. Every change to the run record or to a step is a rename into or out of the
gate. A successor removes the gate, so a replaced job's renames fail. (Renaming the token would not
be enough on NFS, where a client can go on using a directory under its old name.)
"""

import os
import re

from absl import logging

from muster.checkpointing import _model
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._persistent import _run_record, _steps
from muster.checkpointing._persistent._orbax_metadata import COMMIT
from muster.checkpointing._persistent._owner import OWNERS, Owner
from muster.checkpointing._persistent._run_record import RunRecord
from muster.checkpointing._persistent._steps import Step
from muster.checkpointing._persistent._stored_step import Staged

_GOING_ASIDE = "aside."  # Marks a step in a gate that must not be deleted.


class DirectoryOwner(Owner):
    @property
    def _gate(self) -> str:
        return f"{OWNERS}/{self.id}/{self.id}"

    def _lock(self) -> bool:
        files, token = self._files, f"{OWNERS}/{self.id}"
        if os.path.isdir(files.url(self._gate)):
            return True
        tokens = [name for name in files.directories(OWNERS) if re.fullmatch(r"[0-9a-f]{16}", name)]
        if self.id not in tokens and tokens:
            files.rename(f"{OWNERS}/{tokens.pop()}", token)
        elif self.id not in tokens:
            # Of several jobs that do this at once one succeeds, since the target must be empty.
            first = f"{_model.new_id()}{_steps.SCRATCH}"
            with files.errors(""):
                os.makedirs(files.url(f"{first}/{self.id}"))
            files.rename(first, OWNERS)
        # There are further tokens only if two copies of the directory were merged.
        for holder in {self.id, *tokens}:
            for gate in files.directories(f"{OWNERS}/{holder}"):
                self._empty(f"{OWNERS}/{holder}/{gate}")
                with files.changing(f"{OWNERS}/{holder}/{gate}") as path:
                    os.rmdir(path)
            if holder != self.id:
                files.delete(f"{OWNERS}/{holder}")
        with files.changing(self._gate) as path:
            os.mkdir(path)
        return True

    def _empty(self, gate: str) -> None:
        """Finishes what was on its way through a gate."""
        files = self._files
        with files.changing(gate) as path:
            names = os.listdir(path)
        for name in names:
            if name.startswith(_GOING_ASIDE):
                _steps.move_aside(files, f"{gate}/{name}", name.removeprefix(_GOING_ASIDE))
            else:
                files.delete(f"{gate}/{name}")

    def _write(self, record: RunRecord) -> None:
        # Not `Store.write`, which would make the gate again if it is gone.
        scratch = f"{self._gate}/{_run_record.RUN_RECORD}"
        with self._files.changing(scratch) as path, open(path, "wb") as file:
            file.write(record.encode())
            file.flush()
            os.fsync(file.fileno())
        self._files.rename(scratch, _run_record.RUN_RECORD)

    def _take_in(self, path: str, name: str | None = None) -> str:
        """Moves a directory into the gate, and returns its new path."""
        self.hold()
        inside = f"{self._gate}/{name or _model.new_id()}"
        self._files.rename(path, inside)
        return inside

    def cancel_predecessors(self, steps: list[Step]) -> None:
        """Removing their gate has done that."""

    def clear_debris(self, steps: list[Step]) -> None:
        try:
            for name in self._files.directories():
                if name.endswith(_steps.SCRATCH):
                    self._take_in(name)
            self._empty(self._gate)
        except CheckpointError as error:  # A replaced job may still be writing there.
            logging.warning("Could not delete an unfinished upload: %s", error)

    def stage(self, name: str, number: int) -> Staged:
        return Staged(f"{name}.{_model.new_id()}{_steps.SCRATCH}")

    def publish(self, staged: Staged, name: str) -> None:
        files = self._files
        files.write(f"{staged.directory}/{COMMIT}", _steps.marker("Committed", ""))
        inside = self._take_in(staged.directory)
        if os.path.lexists(files.url(name)):
            self._move_aside(name)
        files.rename(inside, name)

    def set_aside(self, step: Step) -> None:
        self._move_aside(step.name)

    def _move_aside(self, name: str) -> None:
        _steps.move_aside(self._files, self._take_in(name, f"{_GOING_ASIDE}{name}"), name)

    def delete(self, step: Step) -> None:
        self._files.delete(self._take_in(step.name))
