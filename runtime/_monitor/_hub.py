"""The part of process 0's monitor that all monitors connect to."""

import asyncio
import contextlib
import resource
import socket
from typing import Any

from muster.runtime._monitor import _verdict, _wire
from muster.runtime._monitor._clock import Clock
from muster.runtime._monitor._stragglers import Batch, Stragglers
from muster.runtime._monitor._verdict import Place, Timer
from muster.runtime._text import printable
from muster.runtime._tls import Identity, tls_context

_PATIENCE = 2.0  # Seconds without an answer, after which the rest count as silent.
_AFTERMATH = 10.0  # Seconds in which an error that a manager has seen explains a later failure.


class Hub:
    def __init__(self, size: int, identity: Identity, clock: Clock) -> None:
        self._size, self._identity, self._clock = size, identity, clock
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._hosts: dict[int, str] = {}
        self._heard: dict[int, float] = {}
        self._left: dict[int, str] = {}  # How each process that is no longer training ended.
        self._error: tuple[float, int, str] | None = None  # Until when, the process, and what.
        self._loss: dict[str, Any] | None = None
        self._silence = (0.0, False)  # When it was last worked out, and whether there is any.
        self._answers: dict[int, Any] = {}
        self._question = 0
        self._survey: asyncio.Task[None] | None = None
        self._surveyed = -_PATIENCE
        self._stragglers = Stragglers(size)

    async def listen(self, host: str) -> int:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, dualstack_ipv6=both)
        tls = tls_context(self._identity, is_server=True)
        self._server = await asyncio.start_server(self._serve, sock=listener, backlog=4096, ssl=tls)
        return int(listener.getsockname()[1])

    def close(self) -> None:
        self._server.close()
        self._broadcast("over")

    def _broadcast(self, kind: str, **fields: Any) -> None:
        for writer in self._writers.values():
            _wire.send(writer, kind, **fields)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            messages = _wire.receive(reader)
            if not (hello := await anext(messages, None)):
                return
            process = hello["process"]
            self._writers[process], self._hosts[process] = writer, hello["host"]
            self._heard[process] = self._clock()
            if self._loss:
                _wire.send(writer, "loss", **self._loss)
            async for message in messages:
                self._heard[process] = self._clock()
                self._handle(process, message)
            del self._writers[process], self._heard[process]
            if self._left.get(process) != "has finished":
                self._lose(process, "has died", dead=True)

    def _handle(self, process: int, message: _wire.Message) -> None:
        now = self._clock()
        match message["kind"]:
            case "ping":
                if now - self._silence[0] > 1:
                    longest = now - min(self._heard.values())
                    self._silence = now, longest > _wire.silence_seconds(self._size)
                _wire.send(self._writers[process], "pong", silence=self._silence[1])
            case "error" if not self._error or self._error[0] < now or self._error[1] == process:
                until = float("inf") if message["uncaught"] else now + _AFTERMATH
                self._error = until, process, message["text"]
            case "fails":
                self._lose(process, message["text"], dead=False)
            case "samples":
                for straggler in self._stragglers.add(process, Batch(*message["value"])):
                    self._tell_of(*straggler)
            case "finishes":
                if not self._left:
                    self._broadcast("finished", process=process)
                self._left.setdefault(process, "has finished")
            case "answer" if message["question"] == self._question:
                self._answers[process] = message["value"]
            case "stalled" if not self._survey and now - self._surveyed > 0.5:
                self._survey = asyncio.create_task(self._look_into_stall())

    def _tell_of(self, process: int, text: str | None) -> None:
        who = printable(f"process {process} ({self._hosts[process]})")
        news = f"{who} holds the others up: {printable(text)}." if text else f"{who} has caught up."
        event = {"event": "straggler" if text else "caught_up", "message": news}
        _wire.send(self._writers.get(0), "event", **event, process=process)

    def _lose(self, process: int, text: str, dead: bool) -> None:
        self._left.setdefault(process, "has failed" if not dead else text)
        if not self._loss:
            if self._error and self._error[0] > self._clock():
                _, process, text = self._error
            self._loss = {"process": process, "host": self._hosts[process], "text": text}
        elif self._loss["dead"] or not dead:
            return
        self._loss["dead"] = dead
        self._broadcast("loss", **self._loss)

    async def _ask(self, kind: str, processes: list[int]) -> dict[int, Any]:
        self._question += 1
        self._answers = {}
        for process in processes:
            _wire.send(self._writers.get(process), kind, question=self._question)
        count, deadline = 0, self._clock() + _PATIENCE
        while count < len(processes) and self._clock() < deadline:
            await asyncio.sleep(0.005)
            if len(self._answers) > count:  # In a large job, the others may be waiting their turn.
                count, deadline = len(self._answers), self._clock() + _PATIENCE
        return self._answers

    async def _look_into_stall(self) -> None:
        try:
            self._broadcast("looking")
            timers = await self._ask("timer", list(self._writers))
            if timer := _verdict.overdue([Timer(*value) for value in timers.values()]):
                found = await self._ask("place", list(timers))
                places = {p: self._place(p, found.get(p)) for p in range(self._size)}
                self._broadcast("verdict", value=_verdict.verdict(timer, places))
        finally:
            self._survey, self._surveyed = None, self._clock()

    def _place(self, process: int, answer: Any) -> Place:
        if answer:
            return Place(*answer)
        if process not in self._hosts:
            return Place("unknown host", "has yet to start a watchdog")
        return Place(self._hosts[process], self._left.get(process, _verdict.SILENT))
