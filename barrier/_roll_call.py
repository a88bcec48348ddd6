"""The slow path of a wait: a roll call in the coordinator's keys.

Each member signs the roll and waits for the verdict, a key that can be set only once. So all get
the same outcome, whoever decides and however late they come. The last to arrive decides that the
wait has passed. The first keeps watch: it logs who is missing and fails a hopeless wait early.
The last to leave deletes the roll.
"""

import functools
from collections.abc import Collection, Iterable, Mapping

from absl import logging
from msgspec import msgpack

from muster.barrier import _divergence, _report, _threads
from muster.barrier._errors import BarrierError, BarrierTimeout, Whereabouts
from muster.barrier._meeting import Meeting
from muster.barrier._report import Failure, Report
from muster.barrier._responder import Status, StatusResponder, Waiting
from muster.runtime import _internal as _runtime
from muster.runtime._internal import describe_processes

FIRST_LOG = 10.0  # Seconds until a wait first logs who is missing. The interval then doubles.
_FIRST_PROBE, _LONGEST_PROBE_GAP = 0.75, 4.0
_JUDGE_PATIENCE = 10.0  # Seconds for another member's verdict or report, in case it has died.
_HEAD_START = 0.1  # Seconds for the first member to judge a timeout, before all the others try to.
_PASSED = b"passed"


def fail(
    coordinator: _runtime.Coordinator,
    key: str,
    cause: str,
    missing: Collection[int],
    whereabouts: Mapping[int, Whereabouts] | None,
    timed_out: bool = False,
) -> bool:
    """Fails a wait, unless it is decided. If `whereabouts` is None, the caller owes a report."""
    report = None if whereabouts is None else _report.write(coordinator, whereabouts)
    failure = Failure(cause, timed_out, _report.pack_processes(missing), report)
    decided = coordinator.claim(f"{_roll(key)}/verdict", msgpack.encode(failure))
    if not decided and report and report.key:
        coordinator.delete(report.key)
    return decided


def _roll(key: str) -> str:
    return f"muster/roll/{key}"


class RollCall:
    def __init__(
        self,
        coordinator: _runtime.Coordinator,
        responder: StatusResponder,
        index: int,
        meeting: Meeting,
    ) -> None:
        self._coordinator, self._responder = coordinator, responder
        self._index, self._meeting = index, meeting
        self._members = meeting.channel.members
        self._roll = _roll(meeting.key)
        self._position = 0
        self._logged: set[str] = set()

    def sign(self) -> None:
        self._coordinator.set(f"{self._roll}/here/{self._index}", b"")
        self._position = self._coordinator.increment(f"{self._roll}/arrived")
        if self._position == len(self._members):
            self._coordinator.claim(f"{self._roll}/verdict", _PASSED)

    def await_verdict(self) -> None:
        # Members that have just left the service's barrier together need a moment to sign the roll.
        meeting = self._meeting
        deadline = max(meeting.timeout, meeting.elapsed + meeting.channel.patience)
        if self._position == 1:
            verdict = self._watch(deadline)
        else:
            verdict = self._verdict(deadline + _HEAD_START - meeting.elapsed)
        if verdict is None and not self._coordinator.claim(f"{self._roll}/judge", b""):
            verdict = self._verdict(_JUDGE_PATIENCE)
        while verdict is None:
            self._judge()
            verdict = self._verdict(_JUDGE_PATIENCE)
        error = None if verdict == _PASSED else self._error(msgpack.decode(verdict, type=Failure))
        meeting.on_roll = False
        if self._coordinator.increment(f"{self._roll}/left") == len(self._members):
            self._coordinator.delete(self._roll)
        if error:
            raise error

    def _verdict(self, timeout: float) -> bytes | None:
        return self._coordinator.get(f"{self._roll}/verdict", timeout)

    def _absent(self, key: str, members: Iterable[int]) -> list[int]:
        """Who has not signed a roll. Nobody, if it has been decided or deleted."""
        roll = self._coordinator.read_all(_roll(key))
        if not roll or "verdict" in roll:
            return []
        return [member for member in members if f"here/{member}" not in roll]

    def _missing(self) -> list[int]:
        return self._absent(self._meeting.key, self._members)

    def _absentees(self, wait: Waiting) -> list[int]:
        return self._absent(wait["key"], (i for a, b in wait["members"] for i in range(a, b + 1)))

    def _locate(
        self, missing: list[int], statuses: Mapping[int, Status] | None = None
    ) -> dict[int, Whereabouts]:
        name = self._meeting.channel.name
        gone = self._responder.departures(name.scope)
        if statuses is None:
            statuses = self._responder.ask(set(missing) - gone.keys())
        hosts = self._responder.hosts() if set(missing) - statuses.keys() - gone.keys() else {}
        return _report.locate(name.family(), missing, statuses, gone, hosts)

    def _judge(self) -> None:
        missing = self._missing()
        cause = f"timed out after {self._meeting.timeout:g} s"
        if not missing:
            self._coordinator.claim(f"{self._roll}/verdict", _PASSED)
        elif fail(self._coordinator, self._meeting.key, cause, missing, None, timed_out=True):
            report = _report.write(self._coordinator, self._locate(missing))
            self._coordinator.set(f"{self._roll}/report", msgpack.encode(report))

    def _watch(self, deadline: float) -> bytes | None:
        meeting = self._meeting
        tick = 0.02
        next_probe = meeting.elapsed + _FIRST_PROBE + meeting.channel.patience
        next_log = FIRST_LOG
        if isinstance(meeting.thread, _threads.Background):  # An upload is expected to take long.
            next_log = min(max(FIRST_LOG, meeting.timeout / 30), 300)
        while not (verdict := self._verdict(min(tick, deadline - meeting.elapsed))):
            if meeting.elapsed >= deadline:
                return None
            tick = min(2 * tick, 0.5)
            if self._fail_if_deserted() or meeting.elapsed < min(next_probe, next_log):
                continue
            if deadline - meeting.elapsed < meeting.channel.patience:
                continue  # The timeout is near, and asking the missing would delay it.
            whereabouts = self._probe()
            gap = min(meeting.elapsed, _LONGEST_PROBE_GAP) + len(whereabouts) / 100
            next_probe = meeting.elapsed + gap
            if meeting.elapsed >= next_log:
                next_log = 2 * max(next_log, meeting.elapsed)
                if whereabouts:
                    logging.warning("%s", self._summary("is still waiting", whereabouts))
        return verdict

    def _fail_if_deserted(self) -> bool:
        gone = self._responder.departures(self._meeting.channel.name.scope)
        missing = self._missing() if gone else []
        if not (deserters := [process for process in missing if process in gone]):
            return False
        cause = f"cannot pass, because {describe_processes(deserters)} will never arrive"
        fail(self._coordinator, self._meeting.key, cause, missing, self._locate(missing))
        return True

    def _probe(self) -> dict[int, Whereabouts]:
        missing = self._missing()
        statuses = self._responder.ask(missing)
        key = self._meeting.key
        cycle = _divergence.find(key, missing, statuses, self._responder.ask, self._absentees)
        # Read the roll again: a process may have arrived while it was being asked.
        whereabouts = self._locate(self._missing(), statuses)
        if cycle and cycle.certain:
            self._fail_cycle(cycle, statuses)
        elif cycle and self._first_time("cycle") and key == min(cycle.missing):
            state = "is in a cycle of waits that only another thread can break"
            logging.warning("%s", self._summary(state, whereabouts))
        silent = [p for p, place in whereabouts.items() if place.state == "silent" and place.host]
        if silent and self._first_time("silence"):
            # Log at once, since JAX may abort every surviving process before the wait raises.
            present = [member for member in self._members if member not in whereabouts]
            self._responder.tell(present, self._summary("may have lost a process", whereabouts))
        return whereabouts

    def _fail_cycle(self, cycle: _divergence.Cycle, statuses: Mapping[int, Status]) -> None:
        waits = {wait["key"]: wait for status in statuses.values() for wait in status["waits"]}
        hosts = self._responder.hosts()
        cause = "can never pass, because processes at different barriers wait for each other"
        for key, missing in cycle.missing.items():
            places = _report.locate(waits[key]["family"], missing, statuses, {}, hosts)
            fail(self._coordinator, key, cause, missing, places)

    def _first_time(self, topic: str) -> bool:
        first = topic not in self._logged
        self._logged.add(topic)
        return first

    def _summary(self, state: str, whereabouts: Mapping[int, Whereabouts]) -> str:
        headline = self._headline(f"{state} after {self._meeting.elapsed:.0f} s", len(whereabouts))
        return f"Barrier {headline}{_report.describe(whereabouts)}"

    def _headline(self, cause: str, missing: int) -> str:
        size = len(self._members)
        arrivals = f": {size - missing} of {size} processes arrived" if missing else ""
        return f"{self._meeting.place} {cause}{arrivals}."

    def _error(self, failure: Failure) -> BarrierError:
        report = failure.report
        if report is None:
            data = self._coordinator.get(f"{self._roll}/report", _JUDGE_PATIENCE)
            report = msgpack.decode(data, type=Report) if data else Report()
        missing = _report.unpack_processes(failure.missing)
        message = self._headline(failure.cause, len(missing))
        if late := self._index in missing:
            message = f"Process {self._index} arrived late, after the others gave up. {message}"
        if missing and not report.lines:
            message += f" Missing: {describe_processes(missing)}."
        error = (BarrierTimeout if failure.timed_out else BarrierError)(
            message + report.lines,
            name=self._meeting.channel.label,
            count=self._meeting.count,
            missing=missing,
            late=late,
        )
        error._locate = functools.partial(_report.read, self._coordinator, report)
        return error
