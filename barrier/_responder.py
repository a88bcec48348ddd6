"""How processes ask each other where they are.

Each process keeps one thread blocked on its own bell, a key at the coordinator. When a
peer rings, the thread publishes a status. So nothing is sent while all goes well.
"""

import contextlib
import json
import math
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from absl import logging

from muster.barrier import _naming, _threads
from muster.barrier._meeting import Meeting
from muster.barrier._naming import Scope
from muster.runtime import _internal as _runtime
from muster.runtime._internal import describe_error, printable

_PLUMBING = ("/threading.py", "<frozen runpy>", "/_processes/_bootstrap.py")
_MANY = 32  # From here on, one large request is cheaper than one for each process.
_LANES = 16  # Requests to the coordinator at once.
_PATIENCE = 2.0  # Seconds after which a process counts as not answering.
_FIRST_PAUSE = 0.02  # Seconds between two looks for many answers. It doubles each time.
_LONGEST_REASON = 500
_STATUSES = "muster/status"


class Waiting(TypedDict):
    key: str
    family: str
    label: str
    place: str
    line: str
    members: list[tuple[int, int]]
    seconds: float
    blocked: bool  # A thread of the user's is blocked here, and its arrival is on the roll.
    main: bool


class Status(TypedDict):
    host: str
    waits: list[Waiting]
    frames: list[str]
    may_arrive: bool  # Another thread could reach a barrier while the main one is blocked.


class Departure(TypedDict):
    process: int
    host: str
    scope: list[str]
    raised: bool
    reason: str


def status(meetings: Iterable[Meeting], may_arrive: bool) -> Status:
    waits = [
        Waiting(
            key=meeting.key,
            family=meeting.channel.name.family(),
            label=meeting.channel.label,
            place=meeting.place,
            line=meeting.site.line,
            members=_runtime.spans(meeting.channel.members),
            seconds=meeting.elapsed,
            blocked=meeting.blocking
            and meeting.on_roll
            and not isinstance(meeting.thread, _threads.Background),
            main=meeting.blocking and meeting.thread is threading.main_thread(),
        )
        for meeting in meetings
    ]
    stack = []
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        if not frame.f_code.co_filename.endswith(_PLUMBING):
            stack.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    frames = [printable(line) for line in _runtime.describe_stack(stack)]
    return Status(host=socket.gethostname(), waits=waits, frames=frames, may_arrive=may_arrive)


class StatusResponder:
    def __init__(
        self, coordinator: _runtime.Coordinator, index: int, report: Callable[[], Status]
    ) -> None:
        self._coordinator, self._index, self._report = coordinator, index, report
        self._stopping = False
        coordinator.set(f"muster/hosts/{index}", socket.gethostname().encode())
        self._listener = _threads.Background(self._listen, "responder")
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread while it exits.
            self._listener.start()

    def _listen(self) -> None:
        bell = f"muster/bell/{self._index}"
        try:
            while not self._stopping:
                note = self._coordinator.get(bell, math.inf)
                self._coordinator.delete(bell)
                if note:
                    logging.error("%s", note.decode())
                # The time tells an answer from the one before, if nothing else has changed.
                answer = {"time": time.monotonic_ns(), "status": self._report()}
                self._coordinator.set(f"{_STATUSES}/{self._index}", _encode(answer))
        except _runtime.ServiceError:
            pass  # The distributed system was shut down.

    def stop(self) -> None:
        """Ends the thread. Left blocked, it would wake into a finalising interpreter."""
        self._stopping = True
        deadline = time.monotonic() + _PATIENCE
        while self._listener.is_alive() and time.monotonic() < deadline:
            self._ring(self._index)
            self._listener.join(0.1)

    def join(self) -> None:
        """After a shutdown of the distributed system, which wakes the thread a moment later."""
        if self._listener.is_alive():
            self._listener.join(_PATIENCE)

    def tell(self, processes: Iterable[int], note: str) -> None:
        """Rings each process's bell, and has it log the note, if there is one."""
        _threads.in_parallel(lambda process: self._ring(process, note), [*processes], _LANES)

    def _ring(self, process: int, note: str = "") -> None:
        self._coordinator.set(f"muster/bell/{process}", note.encode())

    def ask(self, processes: Iterable[int]) -> dict[int, Status]:
        """A fresh status from each of the processes that answers."""
        asked = sorted(set(processes))
        answers = self._ask_many(asked) if len(asked) > _MANY else self._ask_few(asked)
        return {process: json.loads(answer)["status"] for process, answer in answers.items()}

    def _ask_few(self, processes: list[int]) -> dict[int, bytes]:
        def ask(process: int) -> None:
            self._coordinator.delete(f"{_STATUSES}/{process}")
            self._ring(process)

        _threads.in_parallel(ask, [*processes], _LANES)
        deadline = time.monotonic() + _PATIENCE
        answers = {
            process: self._coordinator.get(f"{_STATUSES}/{process}", deadline - time.monotonic())
            for process in processes
        }
        return {process: answer for process, answer in answers.items() if answer}

    def _ask_many(self, processes: list[int]) -> dict[int, bytes]:
        """Reads all statuses at once, until each process's has changed."""
        stale = self._coordinator.read_all(_STATUSES)
        self.tell(processes, "")
        deadline, pause = time.monotonic() + _PATIENCE, _FIRST_PAUSE
        answers: dict[int, bytes] = {}
        while True:
            left = deadline - time.monotonic()
            fresh = dict(self._coordinator.read_all(_STATUSES).items() - stale.items())
            answers |= {p: fresh[str(p)] for p in processes if str(p) in fresh}
            if len(answers) == len(processes) or left <= 0:
                return answers
            time.sleep(min(pause, left))
            pause *= 2

    def hosts(self) -> dict[int, str]:
        return {
            int(i): host.decode() for i, host in self._coordinator.read_all("muster/hosts").items()
        }

    def depart(self, scope: Scope, error: BaseException | None) -> None:
        """Says, for good, that this process will reach no more barriers in `scope`."""
        departure = Departure(
            process=self._index,
            host=socket.gethostname(),
            scope=list(scope),
            raised=error is not None,
            reason=reason(error),
        )
        self._coordinator.claim(
            f"muster/left/{self._index}-{_naming.digest(scope)}", _encode(departure)
        )

    def departures(self, scope: Scope) -> dict[int, Departure]:
        """The processes that have left `scope`, or one around it. The innermost is the cause."""
        every: list[Departure] = [
            *map(json.loads, self._coordinator.read_all("muster/left").values())
        ]
        every.sort(key=lambda departure: len(departure["scope"]))
        return {d["process"]: d for d in every if list(scope[: len(d["scope"])]) == d["scope"]}


def reason(error: BaseException | None) -> str:
    if error is None:
        return "exited"
    return f"raised {printable(describe_error(error)[:_LONGEST_REASON])}"


def _encode(value: Any) -> bytes:
    return json.dumps(value).encode()
