"""The monitor of one process."""

import asyncio
import contextlib
import json
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Coroutine
from typing import Any

from muster.runtime._monitor import _inspection, _verdict, _wire
from muster.runtime._monitor._clock import Clock, Stopwatch
from muster.runtime._monitor._hub import Hub
from muster.runtime._monitor._progress import NO_STEP, ProgressPage
from muster.runtime._monitor._stragglers import Batch
from muster.runtime._monitor._verdict import HANG_STATUS, Place, Verdict
from muster.runtime._text import printable
from muster.runtime._tls import Identity, tls_context

# All in seconds.
_TICK = 0.1
_TO_HOLD = 0.2  # For a manager to say that it has a last upload to make.
_AFTER_RAISING = 3.0  # For exit handlers, counted from when the error was first seen.
# For a peer to raise an error of its own, and to end as after any other. A process that raises
# may take 4 s to say so, and all are to be gone within 10 s.
_AFTER_LOSS = {"raised": 5.0, "dead": 9.0}
_TO_OBEY = 0.5  # Before SIGKILL, for a process that cannot run the thread that would exit.
_FOR_HUB = 5.0


class Monitor:
    def __init__(self, pid: int, page: int, stacks: int, launcher: int) -> None:
        self._pid, self._progress, self._stacks, self._launcher = (
            pid,
            ProgressPage.of(page),
            stacks,
            launcher,
        )
        self._clock, self._stopwatch = Clock(), Stopwatch(self._progress)
        self._tasks: set[asyncio.Task[None]] = set()
        self._job: _wire.Message = {"process": 0, "size": 1}
        self._hub: Hub | None = None
        self._link: asyncio.Task[None] | None = None
        self._to_hub: asyncio.StreamWriter | None = None
        self._to_process: asyncio.StreamWriter | None = None
        self._unsent: list[tuple[str, _wire.Message]] = []
        self._heard = self._pinged = 0.0
        self._silence = self._finished = self._gone = False
        self._asking_since = math.inf  # When this monitor first reported a stall, unanswered.
        self._crash: tuple[float, str] | None = None  # When to tell the hub, and what.
        self._loss: _wire.Message | None = None
        self._loss_said = math.inf  # When the loss is to be printed.
        self._ending: tuple[float, int] | None = None  # When the process must exit, and how.
        self._kill_at = math.inf
        self._computed = math.nan, math.nan  # When the devices' time was read, and what it was.
        self._first_out: tuple[int, float] | None = None  # Who has finished first, and when.

    async def run(self, link: int) -> None:
        reader, self._to_process = await asyncio.open_connection(sock=socket.socket(fileno=link))
        listening = self._spawn(self._listen_to_process(reader))
        # A forked child may keep the link open, so look at the process too.
        while not listening.done() and _inspection.is_alive(self._pid):
            self._tick(self._clock())
            await asyncio.wait([listening], timeout=_TICK)
        self._gone = True
        await asyncio.wait([listening], timeout=0.01)
        if self._link and not self._finished:
            await self._report_death()
        if self._hub:
            self._hub.close()

    async def _report_death(self) -> None:
        deadline = self._clock() + 1
        while self._link and not (self._to_hub or self._link.done()) and self._clock() < deadline:
            await asyncio.sleep(0.01)
        # JAX aborts a process the moment that process 0 dies, maybe before the news is here.
        await asyncio.sleep(0 if self._hub or self._loss else 0.02)
        self._say_loss()
        if self._to_hub:
            self._to_hub.close()
        await asyncio.sleep(_TICK if self._hub else 0)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _tell_hub(self, kind: str, **fields: Any) -> None:
        if self._to_hub:
            _wire.send(self._to_hub, kind, **fields)
        elif self._link:
            self._unsent.append((kind, fields))

    async def _listen_to_process(self, reader: asyncio.StreamReader) -> None:
        async for message in _wire.receive(reader):
            match message.pop("kind"):
                case "host":
                    self._hub = Hub(message["size"], Identity(*message["identity"]), self._clock)
                    self._progress.port = await self._hub.listen(message["bind"])
                case "join":
                    self._job, self._finished = message, False
                    self._link = self._spawn(self._listen_to_hub())
                case "leave":
                    self._leave()
                case "finish":
                    self._finished = True
                    self._tell_hub("finishes")
                case "samples":
                    self._tell_hub("samples", value=self._with_device(Batch(*message["value"])))
                case "error":
                    self._tell_hub("error", **message)
                    if message["uncaught"]:
                        now = self._clock()
                        self._crash = now + _TO_HOLD, message["text"]
                        self._end(max(_AFTER_RAISING - message["age"], 2 * _TO_HOLD), 1)

    def _with_device(self, batch: Batch) -> Batch:
        if batch.device is None:
            return batch
        (since, before), now = self._computed, time.monotonic()
        self._computed = now, _inspection.device_seconds(self._pid)
        share = (self._computed[1] - before) / (now - since)
        return batch._replace(device=share if share > 0 else 0)

    def _announce(self, event: str, message: str, process: int | None) -> None:
        step = None if self._progress.step == NO_STEP else self._progress.step
        facts = {"event": event, "message": _cut(message), "step": step, "process": process}
        facts = {name: value for name, value in facts.items() if value is not None}
        _wire.send(self._to_process, "event", **facts)
        self._report("event", facts)

    def _leave(self) -> None:
        """The process has shut JAX's distributed system down, and goes on alone."""
        self._tell_hub("finishes")
        if self._link:
            self._link.cancel()
        if self._hub:
            self._hub.close()
        self._job = {"process": self._job["process"], "size": 1}
        self._hub = self._link = self._to_hub = self._loss = self._ending = self._first_out = None
        self._silence, self._loss_said = False, math.inf

    async def _listen_to_hub(self) -> None:
        job = self._job
        try:
            tls = tls_context(Identity(*job["identity"]), is_server=False)
            where = job["address"], job["port"]
            reader, self._to_hub = await asyncio.open_connection(*where, ssl=tls)
        except OSError as error:
            place = printable(f"port {job['port']} of {job['address']}")
            return _say(f"cannot reach process 0 on {place}, so its failures go unseen: {error}")
        self._heard = self._clock()
        self._tell_hub("hello", process=job["process"], host=_host())
        while self._unsent:
            kind, fields = self._unsent.pop(0)
            self._tell_hub(kind, **fields)
        try:
            async for message in _wire.receive(reader):
                if message["kind"] == "over":
                    return
                self._obey(message)
            cause = self._loss or {"process": 0, "host": job["host"], "text": "has died"}
            self._lose(cause | {"dead": True})
        finally:
            self._to_hub = None

    def _obey(self, message: _wire.Message) -> None:
        self._heard, self._asking_since = self._clock(), math.inf
        match message["kind"]:
            case "pong":
                self._silence = message["silence"]
            case "loss":
                self._lose(message)
            case "finished":
                self._first_out = message["process"], self._clock()
            case "timer":
                timer = self._stopwatch.read(self._clock())
                self._tell_hub("answer", question=message["question"], value=timer)
            case "place":
                self._spawn(self._answer_place(message["question"]))
            case "event":
                self._announce(message["event"], message["message"], message["process"])
                if not self._progress.is_heard:
                    _say(message["message"])
            case "verdict":
                self._carry_out(Verdict(*message["value"]), reporter=bool(self._hub))

    async def _place(self) -> Place:
        step = None if self._progress.step == NO_STEP else self._progress.step
        condition, frames = await _inspection.inspect(self._pid, self._stacks, self._progress)
        return Place(_host(), condition, step, frames)

    async def _answer_place(self, question: int) -> None:
        self._tell_hub("answer", question=question, value=await self._place())

    def _tick(self, now: float) -> None:
        # Any answer from the hub keeps a stalled monitor from ending its process alone.
        unanswered = now - max(self._pinged, self._asking_since) > _wire.PING_SECONDS
        due = now - self._pinged > _wire.ping_seconds(self._job["size"])
        if (due or unanswered) and self._to_hub:
            self._pinged = now
            self._tell_hub("ping")
        stalled = self._stopwatch.has_run_out(now) and not (self._finished or self._ending)
        if not stalled:
            self._asking_since = math.inf
        elif self._to_hub and now - self._asking_since < _FOR_HUB:
            if self._asking_since == math.inf:
                self._asking_since = now
                self._tell_hub("stalled")
        elif not any(task.get_name() == "alone" for task in self._tasks):
            self._spawn(self._report_alone()).set_name("alone")
        if self._first_out and self._link and not (self._finished or self._ending):
            self._end_if_left_behind(*self._first_out, now)
        self._count_down(now)

    def _end_if_left_behind(self, finished: int, since: float, now: float) -> None:
        if (
            0
            < (limit := self._progress.left_behind_after)
            < min(now - since, self._progress.waiting)
        ):
            process = self._job["process"]
            text = f"process {process} has waited for JAX for {limit:g} s, and process {finished} "
            _say(text := text + "has finished, so no collective can end")
            self._tell_launcher("hang", None, text, limit)
            self._end(0, HANG_STATUS)

    async def _report_alone(self) -> None:
        if timer := _verdict.overdue([self._stopwatch.read(self._clock())]):
            places = {self._job["process"]: await self._place()}
            if self._link:
                places.setdefault(0, Place(self._job["host"], _verdict.SILENT))
            self._carry_out(_verdict.verdict(timer, places), reporter=True)

    def _carry_out(self, verdict: Verdict, reporter: bool) -> None:
        self._stopwatch.reported, self._progress.stalled = True, 0
        if reporter or verdict.ends:
            _say(verdict.report if reporter else f"ending after {verdict.summary}")
        if reporter and not verdict.ends:
            self._announce("stalled", f"{verdict.summary}.", verdict.culprit)
        if verdict.ends:
            self._tell_launcher("hang", verdict.culprit, verdict.summary, verdict.seconds)
            # Process 0 goes last, since JAX would abort the others before they have said why.
            self._end(_TO_HOLD if self._hub else 0, HANG_STATUS)
            self._count_down(self._clock())

    def _lose(self, loss: _wire.Message) -> None:
        first, self._loss = not self._loss, loss
        if first and not self._ending and not self._job["survives"]:
            self._end(_AFTER_LOSS["dead" if loss["dead"] else "raised"], 1)
            # Not at once: this process may turn out to have left the job already.
            self._loss_said = self._clock() + 3 * _TICK
        elif first and loss["process"] != self._job["process"] and self._crash:
            self._loss_said = self._clock()
        if first and not loss["dead"]:
            self._tell_launcher("raised", loss["process"], _describe(loss), 0)
        self._count_down(self._clock())

    def _say_loss(self) -> None:
        if self._loss and self._loss_said < math.inf:
            self._loss_said = math.inf
            _say(f"the job ends, because {_describe(self._loss)}")

    def _tell_launcher(self, kind: str, process: int | None, text: str, age: float) -> None:
        self._report("cause", [kind, process, _cut(text), age])

    def _report(self, kind: str, value: object) -> None:
        if self._launcher >= 0:
            with contextlib.suppress(OSError):
                os.write(self._launcher, f"0 {kind} {json.dumps(value)}\n".encode())

    def _end(self, seconds: float, status: int) -> None:
        ending = self._clock() + seconds, status
        self._ending = min(self._ending or ending, ending)

    def _count_down(self, now: float) -> None:
        if self._gone:
            return
        if self._progress.last_uploads and not (self._loss and self._loss["dead"]):
            if self._ending:  # A last upload is under way, and the job is still whole.
                self._ending = max(self._ending[0], now + _AFTER_RAISING), self._ending[1]
            return
        if self._crash and now >= self._crash[0]:
            self._tell_hub("fails", text=self._crash[1])
            self._crash = math.inf, self._crash[1]
        silence = _wire.silence_seconds(self._job["size"])
        unheard = bool(self._to_hub) and now - self._heard > silence
        incomplete = bool(self._loss) or self._silence or unheard
        # Launchers signal the whole process group, so the monitor has any SIGTERM pending too.
        if incomplete and not self._crash and signal.SIGTERM in signal.sigpending():
            self._end(0, 128 + signal.SIGTERM)
        due = self._ending is not None and now >= self._ending[0]
        if due or now >= self._loss_said:
            self._say_loss()
        status = self._ending[1] if self._ending and due else 0
        if (incomplete, status) != (self._progress.incomplete, self._progress.exit_status):
            self._progress.incomplete, self._progress.exit_status = incomplete, status
            _wire.send(self._to_process, "look")
        if status:
            self._kill_at = min(self._kill_at, now + _TO_OBEY)
        if now >= self._kill_at:
            gently = self._crash and now < self._kill_at + _TO_OBEY  # It then exits with status 1.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGHUP if gently else signal.SIGKILL)


def _cut(text: str) -> str:
    """All write to one pipe of the launcher's, which keeps only short writes whole."""
    return text.encode()[:600].decode(errors="ignore")


def _host() -> str:
    return socket.gethostname()


def _describe(loss: _wire.Message) -> str:
    return printable(f"process {loss['process']} ({loss['host']}) {loss['text']}")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"muster: {text}\n".encode())


def main() -> None:
    link, *rest = map(int, sys.argv[2:])
    asyncio.new_event_loop().run_until_complete(Monitor(*rest).run(link))
    os._exit(0)
