"""Tells a batch that kills a process from an outage or a bug, which fails any batch.

Each process leaves a mark of the step that it is at. After a death, the next attempt gives each
step that may have caused it another batch first, and throws that result away. Only if that works is
the step's own batch on trial, and a death during the trial convicts it.
"""

import contextlib
from collections.abc import Iterator

import jax
import msgspec

from muster.checkpointing._internal import Supervisor
from muster.runtime._internal import progress_page


class Mark(msgspec.Struct, frozen=True, array_like=True):
    attempt: int
    first: int = 0  # A death now may be the doing of the steps from `first` to `last`.
    last: int = -1
    deaths: int = 0  # Of earlier attempts, at about this step.
    on_trial: int | None = None  # The batch of step `last`.
    is_loading: bool = False


class DeathMarks:
    def __init__(self, supervisor: Supervisor, judged: int) -> None:
        """Collective. It reads those of the last attempt. `judged` is the journal's."""
        self._files, own = supervisor.files, []
        for data in supervisor.files.marks():
            with contextlib.suppress(msgspec.DecodeError):
                own.append(msgspec.json.decode(data, type=Mark))
        own.sort(key=lambda mark: mark.attempt, reverse=True)
        own = [mark for mark in own if mark.attempt == own[0].attempt]
        hosts = [marks for _, marks in supervisor.vote("marks", own, list[Mark])]
        last = max((marks[0].attempt for marks in hosts if marks), default=0)
        found = [m for marks in hosts for m in marks if m.attempt == last and m.last >= 0]
        self._attempt = max(last, judged) + 1
        self._deaths = max((mark.deaths + 1 for mark in found), default=0)
        first = min((mark.first for mark in found), default=0)
        self._suspects = range(first, max((mark.last + 1 for mark in found), default=0))
        trials = [mark for mark in found if mark.on_trial is not None and last > judged]
        self.convicted = max(trials, key=lambda mark: mark.is_loading, default=None)
        # A host without a mark has been replaced, which explains one death.
        self._is_explained = self._deaths == 1 and not all(
            marks and marks[0].attempt == last for marks in hosts
        )
        # An accelerator reports the failure of a step while the host is at the next.
        self._lag = int(jax.default_backend() != "cpu")
        self._has_stepped = False

    def control(self, step: int, steps: int) -> int | None:
        """The step whose batch must try this one first, if any must. It may be poison too."""
        if step not in self._suspects or self._is_explained:
            return None
        later = range(self._suspects.stop, steps)
        others = later or range(self._suspects.start - 1, -1, -1)
        return others[(self._deaths - 1) % len(others)] if others else None

    def enter(self, step: int, on_trial: int | None = None, is_loading: bool = False) -> None:
        first, last, suspects = max(0, step - self._lag), step, self._suspects
        if on_trial is not None:
            first = step
        elif suspects and not self._has_stepped:  # An outage must not hide where the job died.
            first, last = min(first, suspects.start), max(last, suspects[-1])
        deaths = self._deaths if step < suspects.stop else 0
        self._write(Mark(self._attempt, first, last, deaths, on_trial, is_loading))
        progress_page.on_trial = on_trial is not None

    @contextlib.contextmanager
    def loading(self, step: int, on_trial: int | None) -> Iterator[None]:
        self.enter(step, on_trial, is_loading=True)
        yield
        if on_trial is not None:
            self.enter(step, on_trial)

    def leave(self, step: int) -> None:
        """The body has returned from a step that counts."""
        self._has_stepped = True
        if progress_page.on_trial:
            self.enter(step)

    def clear(self) -> None:
        progress_page.on_trial = False
        self._write(Mark(self._attempt))
        self._files.close()

    def _write(self, mark: Mark) -> None:
        self._files.write_mark(msgspec.json.encode(mark))
