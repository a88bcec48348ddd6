"""This host's processes and their spare, behind calls that never block the launcher."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Literal, Protocol

from muster.launcher._local_job import Assignment, FailedProcess, LocalJob
from muster.launcher._records import Cause, Marks
from muster.runtime._internal import NO_STEP, Point, Pulse, describe_error, reserve_port

_POLL = 0.02
_TO_CLOSE = 30.0

KeeperState = Literal["running", "stopping", "ready"]
StartJob = Callable[[Point], LocalJob]


class Keeper(Protocol):
    """What a launcher needs of them. The other attributes are those of the latest `start`."""

    state: KeeperState
    port: int  # Free for the next attempt's coordinator.
    done: bool
    cause: Cause | None
    under_way: bool  # They have saved.

    def marks(self) -> Marks: ...

    def start(self, place: Assignment, reached: int | None) -> None: ...

    def stop(self) -> None: ...

    def stand_by(self, under_way: bool) -> None:
        """Keeps a spare ready on a host that runs nothing."""

    def send_signal(self, number: int, ending: bool) -> None: ...


class ProcessKeeper:
    """One thread starts and closes jobs, in order. Another watches the one that is running."""

    def __init__(
        self,
        start: StartJob,
        furthest: Point | None,
        restarts: bool,
        changed: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self._start, self._restarts, self._changed, self._say = start, restarts, changed, say
        # The rest of a script's set-up needs the other hosts, which are not known in advance.
        self._furthest = furthest and min(furthest, Point.INITIALIZE)
        self._work = queue.SimpleQueue[Callable[[], object]]()
        # A daemon, so that a process which is stuck in a driver cannot keep the launcher alive.
        threading.Thread(target=self._do_work, daemon=True).start()
        self._job: LocalJob | None = None
        self._spare: LocalJob | None = None
        self._standing_by: Point | None = None
        self._watcher: threading.Thread | None = None
        self._ports = [contextlib.ExitStack()]  # The running attempt's, and the next one's.
        self._stage: dict[str, float] = {}
        self._pulses: list[Pulse] = []
        self._ending = False
        self.state: KeeperState = "ready"
        self.port = self._reserve_port()
        self.done = self.under_way = False
        self.cause: Cause | None = None

    def _later(self, work: Callable[..., object], *arguments: object) -> None:
        self._work.put(functools.partial(work, *arguments))

    def _do_work(self) -> None:
        while True:
            try:
                self._work.get()()
            except Exception as error:
                self._say(f"cannot manage this host's processes: {describe_error(error)}.")

    def _reserve_port(self) -> int:
        self._ports.append(holder := contextlib.ExitStack())
        address = holder.enter_context(reserve_port(""))
        while len(self._ports) > 2:
            self._ports.pop(0).close()
        return int(address.rpartition(":")[2])

    def start(self, place: Assignment, reached: int | None) -> None:
        self.state, self.done, self.under_way, self.cause = "running", False, False, None
        self._pulses, self._stage, self._standing_by = [], {}, None
        self.port = self._reserve_port()
        self._later(self._begin, place, reached)

    def _begin(self, place: Assignment, reached: int | None) -> None:
        try:
            if self._spare and not self._spare.release(place):
                self._drop_spare()
                self._say("the spare job has ended. This host starts afresh.")
            self._job, self._spare = self._spare, None
            if not self._job:
                self._job = self._start(Point.IMPORTS)
                self._job.release(place)
            self._pulses = self._job.pulses
            arguments = (self._job, place, -1 if reached is None else reached)
            watcher = threading.Thread(target=self._watch, args=arguments, daemon=True)
            watcher.start()
            self._watcher = watcher
        except Exception as error:
            now, text = time.time(), f"the processes could not start: {error}"
            self.cause = Cause("failed", text, now, now, seat=place.first // place.each)
            self._changed()

    def _watch(self, job: LocalJob, place: Assignment, reached: int) -> None:
        while not job.loses_a_process(0.25 if "caught_up" in self._stage else _POLL):
            marks = self.marks()
            if marks.progressed and marks.step is not None:
                self._stage.setdefault("stepped", marks.progressed)
                if marks.step > reached:
                    self._stage.setdefault("caught_up", marks.progressed)
            if not self.under_way:
                with contextlib.suppress(TimeoutError):
                    safe = job.wait_until_under_way(0)
                    self.under_way = bool(safe)
                    # Only now, so that it does not slow the recovery.
                    if safe and self._furthest and self._restarts:
                        self._later(self._keep_spare, self._furthest)
        if failure := job.wait():
            self.cause = _cause(failure, place)
        else:
            self.done = self.state == "running"
        self._changed()

    def marks(self) -> Marks:
        pulses, offset = self._pulses, time.time() - time.monotonic()

        def when(field: str) -> float | None:
            times = [getattr(pulse, field) for pulse in pulses]
            return max(times) + offset if times and all(times) else None

        def least(field: str) -> int | None:
            step = min((getattr(pulse, field) for pulse in pulses), default=NO_STEP)
            return None if step == NO_STEP else step

        return Marks(
            restoring=when("restoring"),
            restored=when("restored"),
            restored_step=least("restored_step"),
            stepped=self._stage.get("stepped"),
            caught_up=self._stage.get("caught_up"),
            progressed=when("progressed"),
            step=least("step"),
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
        if point and point > (self._standing_by or 0):
            if self._standing_by:
                self._later(self._drop_spare)
            self._standing_by = point
            self._later(self._keep_spare, point)

    def _keep_spare(self, point: Point) -> None:
        if not self._spare and not self._ending:
            self._spare = self._start(point)

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare.close()
            self._spare = None

    def send_signal(self, number: int, ending: bool) -> None:
        self._ending |= ending
        self._later(lambda: self._job.send_signal(number) if self._job else None)

    def close(self) -> None:
        self._ending = True
        self.stop()
        self._later(self._drop_spare)
        self._later((closed := threading.Event()).set)
        closed.wait(_TO_CLOSE)
        for holder in self._ports:
            holder.close()


def _cause(failure: FailedProcess, place: Assignment) -> Cause:
    seat = None if failure.culprit is None else failure.culprit // place.each
    facts = str(failure), failure.began, failure.noticed, failure.exit_code, seat
    if failure.hang:
        return Cause("hang", *facts)
    if failure.killed or failure.exited:
        return Cause("killed" if failure.killed else "exited", *facts)
    return Cause("raised" if failure.finding else "failed", *facts)
