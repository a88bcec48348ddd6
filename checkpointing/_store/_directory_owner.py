"""The owner of a persistent directory on a file system.

`muster-owner/ID` is a token, which a job takes by renaming it. In it lies the job's *gate*,
`muster-owner/ID/ID`. Every change to the run record or to a step is a rename into or out of the
gate. A successor removes the gate, so a replaced job's renames fail. (Renaming the token would not
be enough on NFS, where a client can go on using a directory under its old name.)
"""

import contextlib
import os
import pathlib
import re

from absl import logging

from muster.checkpointing import _history
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._formats import COMMIT, UploadPlace
from muster.checkpointing._store import _run_record, _steps
from muster.checkpointing._store._owner import OWNERS, Owner
from muster.checkpointing._store._run_record import RunRecord
from muster.checkpointing._store._steps import Step

_GOING_ASIDE = "aside."  # Marks a step in a gate that must not be deleted.


class DirectoryOwner(Owner):
    @property
    def _gate(self) -> str:
        return f"{OWNERS}/{self.id}/{self.id}"

    def _lock(self) -> bool:
        store, token = self._store, f"{OWNERS}/{self.id}"
        if os.path.isdir(store.url(self._gate)):
            return True
        tokens = [name for name in store.directories(OWNERS) if re.fullmatch(r"[0-9a-f]{16}", name)]
        if self.id not in tokens and tokens:
            store.rename(f"{OWNERS}/{tokens.pop()}", token)
        elif self.id not in tokens:
            # Of several jobs that do this at once one succeeds, since the target must be empty.
            first = f"{_history.new_id()}{_steps.SCRATCH}"
            with store.errors(""):
                os.makedirs(store.url(f"{first}/{self.id}"))
            store.rename(first, OWNERS)
        # There are further tokens only if two copies of the directory were merged.
        for holder in {self.id, *tokens}:
            for gate in store.directories(f"{OWNERS}/{holder}"):
                self._empty(f"{OWNERS}/{holder}/{gate}")
                with store.changing(f"{OWNERS}/{holder}/{gate}") as path:
                    os.rmdir(path)
            if holder != self.id:
                store.delete(f"{OWNERS}/{holder}")
        with store.changing(self._gate) as path:
            os.mkdir(path)
        return True

    def _empty(self, gate: str) -> None:
        """Finishes what was on its way through a gate."""
        store = self._store
        with store.changing(gate) as path:
            names = os.listdir(path)
        for name in names:
            if name.startswith(_GOING_ASIDE):
                _steps.move_to(
                    store, _steps.ASIDE, f"{gate}/{name}", name.removeprefix(_GOING_ASIDE)
                )
            else:
                store.delete(f"{gate}/{name}")

    def _write(self, record: RunRecord) -> None:
        self._write_through_gate(_run_record.RUN_RECORD, record.encode())

    def _write_through_gate(self, target: str, data: bytes) -> None:
        # Not `Store.write`, which would make the gate again if it is gone.
        scratch = f"{self._gate}/{os.path.basename(target)}"
        with self._store.changing(scratch) as path, open(path, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._store.rename(scratch, target)

    def rewrite(self, step: Step, path: str, data: bytes) -> None:
        self.hold()
        with self._store.changing(f"{step.name}/{path}") as url:
            pathlib.Path(url).parent.mkdir(exist_ok=True)
        self._write_through_gate(f"{step.name}/{path}", data)

    def _take_in(self, path: str, name: str | None = None) -> str:
        """Moves a directory into the gate, and returns its new path."""
        self.hold()
        inside = f"{self._gate}/{name or _history.new_id()}"
        self._store.rename(path, inside)
        return inside

    def cancel_predecessors(self, steps: list[Step]) -> None:
        """Nothing to do: taking over has removed their gate."""

    def clear_debris(self, steps: list[Step]) -> None:
        try:
            for name in self._store.directories():
                if name.endswith(_steps.SCRATCH):
                    self._take_in(name)
            self._empty(self._gate)
        except CheckpointError as error:  # A replaced job may still be writing there.
            logging.warning("Could not delete an unfinished upload: %s", error)

    def stage(self, name: str, old: Step | None, counts: bool) -> UploadPlace:
        return UploadPlace(f"{name}.{_history.new_id()}{_steps.SCRATCH}")

    def publish(self, place: UploadPlace, name: str) -> None:
        store = self._store
        store.write(f"{place.directory}/{COMMIT}", _steps.marker("Committed", ""))
        inside = self._take_in(place.directory)
        if not os.path.lexists(store.url(name)):
            return store.rename(inside, name)
        # Nobody reads the gate, so the new step must count elsewhere before the old one goes.
        # The last rename passes no gate, but it fails if a successor has touched either place.
        waiting = _steps.move_to(store, _steps.REPLACED, inside, name)
        self._move_aside(name)
        store.rename(waiting, name)
        with contextlib.suppress(OSError):
            os.rmdir(store.url(os.path.dirname(waiting)))

    def set_aside(self, step: Step) -> None:
        self._move_aside(step.name)

    def _move_aside(self, path: str) -> None:
        name = os.path.basename(path)
        inside = self._take_in(path, f"{_GOING_ASIDE}{name}")
        _steps.move_to(self._store, _steps.ASIDE, inside, name)

    def delete(self, step: Step) -> None:
        self._store.delete(self._take_in(step.name))
