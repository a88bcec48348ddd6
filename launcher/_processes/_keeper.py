"""This host's processes and their spare, behind calls that never block the launcher."""

import collections
import contextlib
import functools
import json
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from msgspec.structs import replace

from muster.launcher import _blame
from muster.launcher._processes._local_job import Assignment, FailedProcess, LocalJob, Timeouts
from muster.launcher._processes._output import Console
from muster.launcher._records import Cause, Gauges, Marks, Outcome
from muster.runtime._internal import (
    LOOPBACK,
    NO_STEP,
    RAM_RUNS,
    Notice,
    Point,
    ProgressPage,
    describe_error,
    join_address,
    reserve_port,
)

# All in seconds.
_POLL = 0.02
_TO_CLOSE = 30.0

KeeperState = Literal["running", "stopping", "ready"]


class Program(NamedTuple):
    """What this host's processes run, in every attempt."""

    arguments: Sequence[str]  # For `python`.
    console: Console
    timeouts: Timeouts
    furthest: Point | None  # How far a spare may run. None means that there is no spare.
    environment: Mapping[str, str] | None = None
    # For `python`: a program that gets what the processes have reported as their "run", and puts
    # the newest step of each into its store.
    salvage: Sequence[str] = ()


class Keeper(Protocol):
    """What a launcher needs of its processes. The attributes are those of the latest `start`."""

    state: KeeperState
    port: int  # Free for the next attempt's coordinator.
    under_way: bool  # They have saved.

    def outcome(self) -> Outcome: ...

    def marks(self) -> Marks: ...

    def start(self, place: Assignment, reached: int | None, last: bool) -> None:
        """The `last` attempt that the job may make needs no spare."""

    def upload(self, place: Assignment) -> None:
        """Starts processes that only put the newest step into the store."""

    def stop(self) -> None: ...

    def drop_spare(self) -> None: ...

    def stand_by(self, under_way: bool) -> None:
        """Keeps a spare ready on a host that runs nothing."""

    def send_signal(self, number: int, notice: Notice) -> None: ...

    def take_events(self) -> list[dict[str, Any]]:
        """Those that the processes have announced since the last call."""

    def ask_for_hang_report(self, seconds: float) -> None: ...


class ProcessKeeper:
    """One thread starts and closes jobs, in order. Another watches the one that is running."""

    def __init__(
        self,
        program: Program,
        processes: int,
        alone: bool,
        changed: Callable[[], None],
        prepare: Callable[[], object],
    ) -> None:
        """A host that is `alone` has the whole job, so it knows its place in every attempt.

        `prepare` is called before each attempt, and may block.
        """
        self._prepare = prepare
        # What each process has said of its runs, by its index on this host and their directory.
        self.runs: dict[tuple[int, str], dict[str, Any]] = {}
        self._program, self._processes, self._alone = program, processes, alone
        self._changed, self._say = changed, program.console.say
        # On a cluster the rest of a script's set-up needs hosts that are not known in advance.
        limit = Point.MANAGER if alone else Point.INITIALIZE
        self._furthest = program.furthest and min(program.furthest, limit)
        self._work = queue.SimpleQueue[Callable[[], object] | None]()
        # A daemon, so that a process which is stuck in a driver cannot keep the launcher alive.
        self._worker = threading.Thread(target=self._do_work, daemon=True)
        self._worker.start()
        self._job: LocalJob | None = None
        self._spare: LocalJob | None = None
        self._standing_by: Point | None = None
        self._watcher: threading.Thread | None = None
        self._ports = [contextlib.ExitStack()]  # The running attempt's, and the next one's.
        self._stage: dict[str, float] = {}
        self._pages: list[ProgressPage] = []
        self._ending, self._lock = False, threading.Lock()
        self.state: KeeperState = "ready"
        self.port = self._reserve_port()
        self.under_way = self._uploading = False
        self._outcome = Outcome()
        self._events = collections.deque[dict[str, Any]]()
        program.console.on_loss = self._note_loss

    def outcome(self) -> Outcome:
        holds = not all(run["is_stored"] for run in list(self.runs.values()))
        stopped = self._outcome.stopped or any(page.stopped for page in self._pages)
        return replace(
            self._outcome,
            holds=holds,
            stopped=stopped,
            on_trial=any(page.on_trial for page in self._pages),
            diverged=any(page.diverged for page in self._pages),
        )

    def take_events(self) -> list[dict[str, Any]]:
        return [self._events.popleft() for _ in range(len(self._events))]

    def _note_loss(self, text: str) -> None:
        self._hear(0, "event", {"event": "output_lost", "message": text})

    def ask_for_hang_report(self, seconds: float) -> None:
        for page in self._pages[:1]:
            page.stalled = seconds

    def _set(self, **fields: Any) -> None:
        with self._lock:
            self._outcome = replace(self._outcome, **fields)
        self._changed()

    def _hear(self, index: int, kind: str, value: Any) -> None:
        if kind == "run":
            self.runs[index, value["local"]] = value
        elif kind == "event":
            self._events.append(value)
            self._changed()
        elif kind == "parked" and self.state == "running" and self._job and self._job.parked:
            self._set(done=True, parked=True, stopped=True, evacuated=all(self._job.parked))

    def _later(self, work: Callable[..., object], *arguments: object) -> None:
        self._work.put(functools.partial(work, *arguments))

    def _do_work(self) -> None:
        while work := self._work.get():
            try:
                work()
            except Exception as error:
                self._say(f"cannot manage this host's processes: {describe_error(error)}.")

    def _reserve_port(self) -> int:
        self._ports.append(holder := contextlib.ExitStack())
        address = holder.enter_context(reserve_port(LOOPBACK if self._alone else ""))
        while len(self._ports) > 2:
            self._ports.pop(0).close()
        return int(address.rpartition(":")[2])

    def _new_job(self, held_at: Point | None, place: Assignment | None) -> LocalJob:
        arguments, output, timeouts, _, environment, salvage = self._program
        if self._uploading and not held_at:
            runs = [
                [r for (i, _), r in self.runs.items() if i == n] for n in range(self._processes)
            ]
            own = {RAM_RUNS: json.dumps(runs), "JAX_PLATFORMS": "cpu"}
            arguments, timeouts, environment = salvage, Timeouts(), {**(environment or {}), **own}
        return LocalJob(
            arguments,
            self._processes,
            output,
            environment,
            held_at=held_at,
            timeouts=timeouts,
            whole=False,
            place=place,
            listener=self._hear,
        )

    def start(self, place: Assignment, reached: int | None, last: bool) -> None:
        self._reset(uploading=False)
        self._later(self._begin, place, reached, last)

    def upload(self, place: Assignment) -> None:
        self._reset(uploading=True)
        self._later(self._begin, place, None, True)

    def _reset(self, uploading: bool) -> None:
        self.state, self.under_way, self._uploading = "running", False, uploading
        self._pages, self._stage, self._standing_by, self._outcome = [], {}, None, Outcome()
        self.port = self._reserve_port()

    def _begin(self, place: Assignment, reached: int | None, last: bool) -> None:
        try:
            self._job = self._take_spare(place) or self._new_job(None, place)
            self._pages = self._job.progress_pages
            arguments = (self._job, place, -1 if reached is None else reached, last)
            watcher = threading.Thread(target=self._watch, args=arguments, daemon=True)
            watcher.start()
            self._watcher = watcher
        except Exception as error:
            now, text = time.time(), f"the processes could not start: {error}"
            self._set(cause=Cause("failed", text, now, now, seat=place.first // place.each))

    def _take_spare(self, place: Assignment) -> LocalJob | None:
        if self._uploading:
            return None
        self._prepare()
        if self._spare and not self._spare.release(place):
            self._drop_spare()
            self._say("the spare job has ended. This host starts afresh.")
        spare, self._spare = self._spare, None
        return spare

    def _watch(self, job: LocalJob, place: Assignment, reached: int, last: bool) -> None:
        while not job.loses_a_process(0.25 if "caught_up" in self._stage else _POLL):
            marks = self.marks()
            if marks.progressed and marks.step is not None:
                self._stage.setdefault("stepped", marks.progressed)
                if marks.step > reached and "caught_up" not in self._stage:
                    self._stage["compiling"] = marks.compiling_first + marks.compiling_later
                    self._stage["caught_up"] = marks.progressed
            if not self.under_way:
                with contextlib.suppress(TimeoutError):
                    safe = job.wait_until_under_way(0)
                    self.under_way = bool(safe)
                    # Only now, so that it does not slow the recovery.
                    if safe and self._furthest and not last:
                        point = min(self._furthest, safe)
                        self._later(self._keep_spare, point, self._place_after(place))
            if (spare := self._spare) and spare.loses_a_process():
                self._later(self._report_end_of, spare, place)
        if failure := job.wait():
            self._set(cause=_cause(failure, place), error=_blame.digest(failure.error))
        elif self.state == "running":
            self._set(done=True)

    def marks(self) -> Marks:
        progress_pages, offset = self._pages, time.time() - time.monotonic()

        def when(field: str) -> float | None:
            times = [getattr(progress_page, field) for progress_page in progress_pages]
            return max(times) + offset if times and all(times) else None

        def least(field: str) -> int | None:
            step = min(
                (getattr(progress_page, field) for progress_page in progress_pages), default=NO_STEP
            )
            return None if step == NO_STEP else step

        compiling = max((page.compiling for page in progress_pages), default=0)
        compiling = self._stage.get("compiling", compiling)
        first = max((page.compiling_first for page in progress_pages), default=0)
        first = min(first, compiling) if when("restoring") else compiling
        return Marks(
            compiling_first=first,
            compiling_later=compiling - first,
            restoring=when("restoring"),
            restored=when("restored"),
            restored_step=least("restored_step"),
            stepped=self._stage.get("stepped"),
            caught_up=self._stage.get("caught_up"),
            progressed=when("progressed"),
            step=least("step"),
            gauges=_gauges(progress_pages),
        )

    def stop(self) -> None:
        if self.state == "running":
            self.state = "stopping"
            self._later(self._end_job)

    def _end_job(self) -> None:
        try:
            if self._job:
                self._job.close()
            if self._watcher:
                self._watcher.join()
        finally:
            self._job = self._watcher = None
            self.state = "ready"
            self._changed()

    def stand_by(self, under_way: bool) -> None:
        point = self._furthest and (self._furthest if under_way else Point.IMPORTS)
        if point and point > (self._standing_by or 0) and not self._alone:
            if self._standing_by:
                self._later(self._drop_spare)
            self._standing_by = point
            self._later(self._keep_spare, point, None)

    def _place_after(self, place: Assignment) -> Assignment | None:
        """This host's place in the next attempt, if it can be known."""
        if not self._alone:
            return None
        coordinator = join_address(LOOPBACK, self.port)
        return place._replace(coordinator=coordinator, attempt=place.attempt + 1)

    def _keep_spare(self, point: Point, place: Assignment | None) -> None:
        if not self._spare and not self._ending:
            try:
                self._spare = self._new_job(point, place)
            except OSError as error:
                self._say(f"cannot start a spare job: {error}.")

    def _report_end_of(self, spare: LocalJob, place: Assignment) -> None:
        """Shows the output of a spare that has lost a process, and clears it away."""
        if spare is self._spare:
            spare.release(place)  # It goes no further. The place only numbers its lines.
            self._drop_spare()
            self._say("the spare job has ended. A restart will start afresh.")

    def drop_spare(self) -> None:
        self._standing_by = None
        self._later(self._drop_spare)

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare.close()
            self._spare = None

    def send_signal(self, number: int, notice: Notice) -> None:
        """An upload gets none. It is what the signal would ask for."""
        self._ending |= notice > Notice.RESTART
        if self.state == "running" and not self._uploading:
            if notice and not self._outcome.done:
                self._set(stopped=True)
            self._later(self._signal_job, number, notice)

    def _signal_job(self, number: int, notice: Notice) -> None:
        if self._job:
            self._job.give_notice(notice)
            self._job.send_signal(number)

    def close(self) -> None:
        self._ending, self._program.console.on_loss = True, self._say
        self.stop()
        self._later(self._drop_spare)
        self._work.put(None)
        self._worker.join(_TO_CLOSE)
        for holder in self._ports:
            holder.close()


def _gauges(pages: Sequence[ProgressPage]) -> Gauges:
    if not pages:
        return Gauges()
    page = pages[0]
    return Gauges(
        local=(page.local_step, page.local_time) if page.local_time else None,
        stored=(page.stored_step, page.stored_time) if page.stored_time else None,
        skipped=page.skipped,
        saving=round(page.saving, 3),
        healing=round(page.healing, 3),
        ram=sum(page.ram for page in pages),
    )


def _cause(failure: FailedProcess, place: Assignment) -> Cause:
    culprit = _blame.culprit(str(failure), failure.culprit)
    seat = None if culprit is None else culprit // place.each
    facts = str(failure), failure.began, failure.noticed, failure.exit_code, seat
    if failure.hang:
        return Cause("hang", *facts)
    if failure.killed or failure.exited:
        return Cause("killed" if failure.killed else "exited", *facts)
    return Cause("raised" if failure.finding else "failed", *facts)
