"""The loop: it feeds the body, saves, and carries out what the ladder decides."""

import dataclasses
import functools
import math
import numbers
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn

import msgspec

from muster import barrier
from muster.checkpointing import BadNumbers, CheckpointManager, Restored
from muster.checkpointing._internal import FALLBACK_STEPS, Drift, Supervision, Supervisor
from muster.runtime import _internal as _runtime
from muster.runtime._internal import check_integer, progress_page
from muster.training import _audit, _feeds, _ladder, _states
from muster.training._ladder import Decision, Diverged, Journal, Trouble
from muster.training._poison import DeathMarks
from muster.training._reports import BadValue, Reports

_KEY = "muster.training"

_Turns = Generator[tuple[int, Any], None, None]


class _LoopMetadata(msgspec.Struct):
    """A checkpoint's `custom_metadata`, under `_KEY`."""

    journal: str
    losses: str = ""
    stride: _feeds.Stride | None = None


class Loop:
    """Runs your training step, saves it, and heals the steps that go bad.

    ```python
    loop = training.Loop(manager, state, batch_at, steps=100_000)
    for step, batch in loop:
        loop.state, loss = train_step(loop.state, batch)
        loop.report(loss=loss)
    ```

    The constructor restores the newest checkpoint, if there is one. Every process makes the same
    calls, and reaches the same decisions.

    Args:
        manager: Its options say which steps are saved. The loop also saves every 100th locally.
        state: The first state, and the target of a restore, which may delete its arrays.
        data: A function from a batch's index to the batch, or an iterator with `get_state` and
            `set_state`. Step `s` gets batch `s`, and each skip moves all later steps on by one.
        steps: How many updates to make. They are numbered from 0.
        spike_sigmas: A reported `loss` is bad if it lies this many standard deviations above the
            last 128 good ones. 6 is usual.
        max_skips: How many batches the whole run may skip.
        audit_every: Runs one step in this many twice, and compares the results.

    Attributes:
        state: The body reads it and assigns the next. It may donate it.
        repeating: True while the body repeats a step, or tries one whose result is thrown away.
        finished: True once the last step is known to be good. False after a preemption.
        restored: The checkpoint that the constructor found, without its state, or None.

    Raises:
        Diverged: Nothing has helped. The last good step is in the store.
    """

    def __init__(
        self,
        manager: CheckpointManager,
        state: Any,
        data: Any,
        *,
        steps: int,
        spike_sigmas: float | None = None,
        max_skips: int = 1000,
        audit_every: int | None = None,
    ) -> None:
        if not isinstance(manager, CheckpointManager):
            raise TypeError(
                "manager must be a muster.checkpointing.CheckpointManager, but is a "
                f"{type(manager).__module__}.{type(manager).__name__}."
            )
        if spike_sigmas is not None and not (
            isinstance(spike_sigmas, numbers.Real) and 0 < float(spike_sigmas) < math.inf
        ):
            raise ValueError(f"spike_sigmas must be a positive number, but is {spike_sigmas!r}.")
        self._steps = check_integer("steps", steps, 0)
        self._max_skips = check_integer("max_skips", max_skips, 0)
        every = None if audit_every is None else check_integer("audit_every", audit_every, 1)
        self._feed, self._supervisor = _feeds.feed_of(data), Supervisor(manager)
        self._auditor = _audit.Auditor(self._supervisor, every)
        self._reports = Reports(spike_sigmas and float(spike_sigmas))
        self.state, self.repeating, self.finished = state, False, False
        self.restored: Restored | None = None
        self._step = 0  # The next to run.
        self._furthest = -1  # That the body has been given.
        # The last steps that were saved, known to be good, and known to have equal replicas.
        self._saved = self._good = self._compared = -1
        self._is_thorough = True  # Whether the last save has compared all the replicas.
        self._careful: set[int] = set()  # The steps that are saved and judged at once.
        self._accused: tuple[int, list[int]] = -1, []  # Who is to blame if that step turns good.
        self._has_begun = self._is_in_body = self._is_stopping = False
        self._agree_on(steps=self._steps, max_skips=self._max_skips, audit_every=every)
        self._start()

    @property
    def skipped(self) -> tuple[int, ...]:
        """The indices of the batches that the whole run has skipped, in order."""
        return self._journal.skipped

    def report(self, **values: Any) -> None:
        """Makes the step bad unless all these scalars are finite. It never waits for a device.

        `loss` is also watched for spikes. A step that goes to the store has them as its metrics.
        """
        if not self._is_in_body:
            raise RuntimeError("report belongs in the body of `for step, batch in loop`.")
        self._reports.add(self._step, values)

    def _agree_on(self, **own: int | None) -> None:
        (_, first), *others = self._supervisor.vote("arguments", own, dict[str, int | None])
        for process, other in others:
            name = next(name for name in first if first[name] != other[name])
            raise ValueError(
                f"{name} is {first[name]!r} on process 0, but {other[name]!r} on process "
                f"{process}. Give every process the same."
            )

    def _start(self) -> None:
        supervisor, progress_page.diverged = self._supervisor, False
        journals = [msgspec.json.decode(j, type=Journal) for j in supervisor.read_journals()]
        self._adopt(max(journals, key=lambda journal: journal.serial, default=Journal()))
        self._marks = marks = DeathMarks(supervisor, self._journal.judged)
        supervisor.on_clean_end(marks.clear)
        if restored := supervisor.restore(self.state):
            self.state = restored.state
            if self._journal.voids(restored.step, self._journal_in(restored)):
                restored = supervisor.restore(self.state, self._journal.base)
                assert restored
                self._careful.add(restored.step + 1)
            self._resume(restored)
            self.restored = dataclasses.replace(restored, state=None)
            self._furthest = restored.step
        if (mark := marks.convicted) and mark.last >= self._step:
            facts = mark.last, mark.is_loading, mark.attempt, self._max_skips
            if mark.on_trial == self._journal.batch_of(mark.last):
                self._carry_out(_ladder.skip_poison(self._journal, *facts), mark.last)

    def _adopt(self, journal: Journal) -> None:
        self._journal, self._encoded = journal, msgspec.json.encode(journal).decode()
        progress_page.skipped = len(journal.skipped)

    def _record_in(self, restored: Restored) -> _LoopMetadata:
        """A script that called the manager itself has left none."""
        metadata = restored.custom_metadata
        found = metadata.get(_KEY) if isinstance(metadata, dict) else None
        return msgspec.convert(found, _LoopMetadata) if found else _LoopMetadata(self._encoded)

    def _journal_in(self, restored: Restored) -> Journal:
        return msgspec.json.decode(self._record_in(restored).journal, type=Journal)

    def _resume(self, restored: Restored) -> None:
        record, step = self._record_in(restored), restored.step
        if (journal := self._journal_in(restored)).serial > self._journal.serial:
            self._adopt(journal)  # The checkpoint has been copied here from another run.
        self.state, self._step = restored.state, step + 1
        self._saved = self._good = self._compared = step
        self._is_thorough = True
        self._reports.rewind(step, record.losses)
        self._feed.resume(restored, self._journal.batch_of(step) + 1)
        self._feed.stride = record.stride

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self._has_begun:
            raise RuntimeError("A Loop runs once. Make a new one to go on from the newest step.")
        self._has_begun = True
        return self._run()

    def _run(self) -> _Turns:
        self._supervisor.take_charge(True)
        try:
            while self._step < self._steps and not self._is_stopping:
                began, furthest = time.monotonic(), self._furthest
                yield from self._take_step(self._step)
                if self._step != furthest + 2:  # It was not a new step, or has led to a rollback.
                    progress_page.healing += time.monotonic() - began
            self._marks.clear()
            self.finished = not self._is_stopping
        finally:
            self._supervisor.take_charge(False)
            self._is_in_body = self.repeating = False

    def _take_step(self, step: int) -> _Turns:
        batch, control = self._journal.batch_of(step), self._marks.control(step, self._steps)
        is_suspect = control is not None and (control > step or self._feed.goes_back)
        is_audited, flaw = self._auditor.is_due(step), None
        # No checkpoint comes before step 0, and nothing that is run twice has one of its own.
        rewind = self._bookmark() if step == 0 or is_suspect or is_audited else None
        flawed = _states.not_finite(self.state) if step == 0 else None
        if rewind and is_suspect and control is not None:
            yield from self._turn(step, self._journal.batch_of(control), is_dry=True)
            self._pause(step)
            rewind()
        yield from self._turn(step, batch, on_trial=is_suspect)
        if is_suspect:
            self._pause(step)
        self._marks.leave(step)
        while rewind and is_audited and not self._auditor.accepts(step, self.state):
            barrier.progress(step - 1)
            rewind()
            yield from self._turn(step, batch)
        if flawed is not None and (new := _states.not_finite(self.state) - flawed):
            flaw = f"{min(new)} is no longer finite"
        try:
            self._finish_step(step, flaw)
        except (BadNumbers, Drift) as error:
            self._heal(error, rewind)

    def _bookmark(self) -> Callable[[], None]:
        make, seek, step = _states.host_copy(self.state), self._feed.bookmark(), self._step

        def rewind() -> None:
            self.state = None  # The devices may have no room for two.
            self.state = make()
            self._reports.forget(step)
            seek()

        return rewind

    def _turn(self, step: int, index: int, is_dry: bool = False, on_trial: bool = False) -> _Turns:
        """Gives the body one batch. A dry turn must get past the suspect without loading it."""
        own, unreadable = self._journal.batch_of(step), self._journal.unreadable
        with self._marks.loading(step, index if on_trial else None):
            batch = self._feed.get(index, (*unreadable, *range(own, index)))
        self.repeating = is_dry or step <= self._furthest
        self._furthest = self._furthest if is_dry else max(self._furthest, step)
        self._is_in_body = True
        yield step, batch
        self._is_in_body = False

    def _pause(self, step: int) -> None:
        """Waits until every process has come through the turn."""
        _states.wait_for([self.state, self._reports.of(step)])
        self._supervisor.vote("turn", None, None)
        barrier.progress(step - 1)

    def _finish_step(self, step: int, flaw: str | None) -> None:
        supervisor, is_last = self._supervisor, step == self._steps - 1
        self._is_stopping = supervisor.stops_at(step)
        is_careful = step == 0 or step in self._careful or is_last or self._is_stopping
        is_fallback = step % FALLBACK_STEPS == 0 and not is_last
        if is_careful or is_fallback or supervisor.is_due(step):
            metrics, is_thorough = self._reports.of(step) or None, is_careful or is_fallback
            review = functools.partial(self._reports.review, step, self._reports.take(), flaw)
            position = self._feed.position()
            record = _LoopMetadata(self._encoded, self._reports.window, self._feed.stride)
            extras = position, {_KEY: msgspec.to_builtins(record)}, metrics
            self._save(step, extras, Supervision(review, is_fallback, is_thorough), is_careful)
        if step == self._accused[0]:
            _audit.blame(supervisor.size, *self._accused)
            self._accused = -1, []
        self._careful.discard(step)
        self._step = step + 1
        barrier.progress(step)
        _runtime.invite_spare()

    def _save(
        self, step: int, extras: tuple[Any, Any, Any], supervision: Supervision, is_careful: bool
    ) -> None:
        self._supervisor.save(step, self.state, *extras, supervision)
        self._note_good(self._saved)
        self._saved = step
        self._is_thorough = supervision.is_thorough
        if is_careful:
            self._supervisor.settle()
            self._note_good(step)

    def _note_good(self, step: int) -> None:
        self._good = step
        self._compared = step if self._is_thorough else self._compared

    def _heal(self, error: BadNumbers | Drift, rewind: Callable[[], None] | None) -> None:
        supervisor, reports = self._supervisor, self._reports
        if reports.reviewed > self._saved:  # A synchronous save has failed, after a good one.
            self._note_good(self._saved)
        own = (supervisor.index, reports.finding) if reports.finding else None
        votes = [cast for _, cast in supervisor.vote("findings", own, tuple[int, BadValue])]
        if votes:
            step, cause = min(finding for _, finding in votes)
            trouble = Trouble(step, step, cause)
            self._accused = step, [process for process, found in votes if found.step == step]
        else:
            # Most saves compare only some replicas, so these may have differed for a while.
            good = self._compared if isinstance(error, Drift) else self._good
            cause = str(error).partition(": ")[2].partition(". ")[0]
            trouble = Trouble(good + 1, max(good + 1, reports.reviewed), cause)
        on_hand = supervisor.steps_on_hand() or [-1]
        decision = _ladder.decide(self._journal, trouble, on_hand, self._max_skips)
        if isinstance(error, Drift) and trouble.first > self._journal.furthest:
            _audit.blame(supervisor.size, trouble.last, list(error.processes))
        if decision.kind != "replay":
            self._accused = -1, []
        if on_hand == [-1]:
            assert rewind
            rewind()
            reports.rewind(-1, "")
            self._saved = -1
            return self._carry_out(decision, trouble.last)
        if decision.kind == "stop":
            self._go_back(on_hand[-1])
        self._carry_out(decision, trouble.last)
        self._go_back(decision.journal.base)
        # The first save abandons the later steps. The others find which step is bad, and give the
        # next try a checkpoint just before it.
        doubtful = range(trouble.first - 1, trouble.last + 1) if decision.kind != "go back" else ()
        self._careful = {self._step, *doubtful}

    def _go_back(self, step: int) -> None:
        restored = self._supervisor.restore(self.state, step)
        assert restored
        self._resume(restored)

    def _carry_out(self, decision: Decision, step: int) -> None:
        self._adopt(decision.journal)
        self._supervisor.write_journal(self._encoded)
        if decision.kind == "stop":
            self._give_up(decision.text, step)
        event = "rolled_back" if decision.kind == "replay" else "skipped"
        _runtime.announce(event, decision.text, step=step)

    def _give_up(self, text: str, step: int) -> NoReturn:
        self._marks.clear()
        progress_page.diverged = True
        _runtime.announce("diverged", text.partition("\n")[0], step=step)
        self._supervisor.flush()
        raise Diverged(text)
