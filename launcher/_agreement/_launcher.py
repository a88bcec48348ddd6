"""One host's part in a job: it runs its processes or stands by, and follows a leader."""

import asyncio
import math
import signal
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from muster.launcher import _policy, _seating
from muster.launcher._agreement._herald import Herald
from muster.launcher._agreement._leader import LEAVER_TIMEOUT, Leader, isolation, some_of
from muster.launcher._agreement._log import RendezvousLog
from muster.launcher._agreement._poller import LogPoller, wait
from muster.launcher._agreement._term import LogTerm
from muster.launcher._check import Check
from muster.launcher._events import StallWatch
from muster.launcher._processes._keeper import Keeper
from muster.launcher._processes._local_job import Assignment
from muster.launcher._records import (
    Beat,
    Cause,
    Details,
    EntryNews,
    Envelope,
    Event,
    Host,
    HostReport,
    LauncherMessage,
    Lead,
    LogEntry,
    Marks,
    Outcome,
    Seat,
    Settings,
)
from muster.runtime._internal import Notice

# The signals that end a launcher, and what each means for the job.
ENDING: dict[int, Notice] = {
    signal.SIGTERM: Notice.LEAVE,
    signal.SIGINT: Notice.END,
    signal.SIGHUP: Notice.END,
}

# All in seconds.
_BEAT = 0.25
_GATHERING_TICK = 0.05
_TO_TELL = 2.0  # For a launcher that is leaving, and that no attempt needs, to let the others know.
_TO_REPORT = 10.0  # For the monitors to make a hang report.
_TO_LEAVE = 30.0  # For the next entry, once this host's processes have ended after a SIGTERM.


class Launcher:
    """It keeps the heartbeats going, and leaves all that needs the store to its `LogPoller`."""

    def __init__(
        self,
        settings: Settings,
        me: Host,
        entry: LogEntry,
        log: RendezvousLog,
        keeper: Keeper,
        check: Check,
        herald: Herald,
        send: Callable[[Host, Envelope], None],
        say: Callable[[str], None],
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._me, self._log, self._keeper = settings, me, log, keeper
        self._check, self._post, self._say, self._clock = check, send, say, clock
        self._term = LogTerm(settings, me, entry, None, None, clock())
        self._woken = asyncio.Event()
        self._poller = LogPoller(self, self._term, log, clock)
        self._status = entry.status if entry.kind == "end" else None
        self._signal, self._idle = 0, math.inf  # One that ends it, and since when it only waits.
        self._notice = Notice.NONE
        self._has_seat = False
        self._said: dict[str, str] = {}
        self._herald, self._stalls = herald, StallWatch(settings.stall, clock())
        self._stall: tuple[float, float] | None = None  # When it asked for a report, and for what.
        self.end: LogEntry | None = None  # If it has seen the job end.

    async def run(self) -> int:
        """Returns the launcher's exit status. Raises `Superseded` if it must join anew."""
        try:
            while self._status is None:
                self._poller.check()
                self._woken.clear()
                self._tick(self._term, self._clock())
                leader = self._term.leader
                await wait(self._woken, _GATHERING_TICK if leader and leader.gathering else _BEAT)
            has_left = self._signal and (self._status or not self._has_seat)
            return 128 + self._signal if has_left else self._status
        finally:
            self._poller.end()
            self._pass_events_on(self._term)

    def wake(self) -> None:
        self._woken.set()

    def signal(self, number: int) -> None:
        if number == signal.SIGINT == self._signal:
            self._status = 128 + number
        elif number in ENDING:
            self._signal, self._notice = number, max(self._notice, ENDING[number])
            self._term.own.leaving, self._term.ring.sent = True, -math.inf
        self._keeper.send_signal(number, self._notice if number in ENDING else Notice.NONE)
        self.wake()

    @property
    def has_seat(self) -> bool:
        """In the last attempt."""
        return self._has_seat

    def send(self, host: Host, message: LauncherMessage) -> None:
        entry = self._term.entry
        if host != self._me:
            self._post(host, Envelope(entry.job, entry.index, self._me, message))
        elif isinstance(message, Lead):
            self._carry_out(message)

    def say_once(self, topic: str, text: str) -> None:
        if text and self._said.get(topic) != text:
            self._say(text)
        self._said[topic] = text

    def receive(self, envelope: Envelope) -> None:
        term, now, sender = self._term, self._clock(), envelope.sender
        if envelope.job != term.entry.job:
            return
        term.alive = True
        match envelope.message:
            case EntryNews(entry, seat):
                self.adopt(entry, seat, None)
            case _ if envelope.index != term.entry.index:
                if envelope.index < term.entry.index and term.details:
                    self.send_news(sender)
            case Beat(notice) if term.seat and sender in term.ring.heard:
                term.notices |= {
                    n: notice for n, h in term.seat.neighbours if notice and h == sender
                }
                term.ring.heard[sender] = now
            case HostReport() as report if term.leader:
                term.leader.hear(sender, report, now)
                self.send(sender, term.leader.message(sender))
                self.wake()
            case Lead() as lead:
                self._obey(term, sender, lead, now)

    def send_news(self, host: Host) -> None:
        term, number = self._term, self._term.seats.get(host)
        assert term.details
        seat = None if number is None else _seating.seat_of(term.details.members, number)
        self.send(host, EntryNews(term.entry, seat))

    def _obey(self, term: LogTerm, sender: Host, lead: Lead, now: float) -> None:
        contact = term.contact
        if contact.follow(sender, lead.rank, bool(term.leader), now):
            term.leader = None
        term.notices |= lead.notices
        term.waiting = min(term.waiting, now) if lead.waiting else math.inf
        if not term.seat and not self._signal:
            self._keeper.stand_by(lead.under_way)
            if not lead.gathering:
                self.say_once("role", "standing by.")
        if lead.gathering and not term.own.over:
            self._end_attempt(term, None)
        self._carry_out(lead)
        if lead.asking or (contact.report and not contact.report.hears):
            contact.report = self.report()
            self.send(sender, contact.report)

    def _carry_out(self, lead: Lead) -> None:
        if lead.order == "check":
            self._check.start()
        elif lead.order == "leave" and not self._signal:
            self._say("this host is being drained.")
            self.signal(signal.SIGTERM)

    def adopt(self, entry: LogEntry, seat: Seat | None, details: Details | None) -> None:
        if entry.index <= self._term.entry.index:
            return
        self._pass_events_on(self._term)
        if entry.generation != self._term.entry.generation:
            self._keeper.drop_spare()
        self._has_seat = self._has_seat if entry.kind == "end" else bool(seat)
        self._term = term = LogTerm(self._settings, self._me, entry, seat, details, self._clock())
        term.alive, term.own.leaving = True, bool(self._signal)
        self._poller.end()
        self._poller = LogPoller(self, term, self._log, self._clock)
        if entry.text:
            self._say(entry.text)
        if entry.kind == "end":
            self._status, self.end = entry.status, entry
            if details:
                self._herald.lead(entry, details)
        elif seat and self._signal and not entry.upload:  # It came as this attempt was forming.
            now = time.time()
            text = f"the launcher got {signal.Signals(self._signal).name}"
            self._end_attempt(term, Cause("killed", text, now, now, 128 + self._signal))
        elif seat:
            each = self._settings.processes
            place = Assignment(
                seat.number * each, each, entry.size * each, entry.coordinator, entry.attempt
            )
            if entry.upload:
                self._keeper.upload(place)
            else:
                self._keeper.start(place, entry.reached, _policy.is_last(self._settings, entry))
            term.own.started = True
            self._said.clear()
        else:
            self._keeper.stop()
        self.wake()

    def lead(self, leader: Leader) -> None:
        self._term.lead(leader)
        self._herald.lead(self._term.entry, leader.details)
        self.wake()

    def _announce(self, kind: str, message: str, is_of_term: bool = False, **facts: Any) -> None:
        entry = self._term.entry
        event = Event(kind, time.time(), message, job=entry.job, **facts)
        self._herald.publish(entry.index, event, is_of_term)
        if not is_of_term:
            self._say(message)

    def _pass_events_on(self, term: LogTerm) -> None:
        for facts in self._keeper.take_events():
            kind, message, host = facts.pop("event"), facts.pop("message"), None
            if term.details and "process" in facts:
                seat = facts["process"] // self._settings.processes
                host = term.details.members[seat].name or None
            self._announce(kind, message, host=host, **facts)
            self._stall = None if kind == "stalled" else self._stall
            if kind == "blamed" and host and term.leader and term.leader.blame(host, self._clock()):
                self._say(f"host {host} has computed wrong results again and again, so it leaves.")

    def _watch_progress(self, term: LogTerm, now: float) -> None:
        """The monitors can say where the processes are. Without them, this says it all."""
        if not (term.seat or term.leader) or term.entry.upload:
            return self._stalls.reset(now)
        marks = self._keeper.marks() if term.own.started else Marks()
        if (seconds := self._stalls.see(marks, term.entry.reached, now)) and term.leader:
            self._stall = now, seconds
            self._keeper.ask_for_hang_report(seconds)
        if self._stall and now - self._stall[0] > _TO_REPORT:
            text, self._stall = f"no progress for {self._stall[1]:g} s.", None
            self._announce("stalled", text, step=marks.step)

    def give_up(self, text: str) -> None:
        self._say(text)
        self._status = 1
        self._poller.end()
        self.wake()

    def _end_attempt(self, term: LogTerm, cause: Cause | None) -> None:
        term.own.over, term.own.cause = True, cause
        if term.entry.kind == "attempt":
            self._check.expire()
        self._keeper.stop()
        self.wake()

    def report(self) -> HostReport:
        keeper, term = self._keeper, self._term
        hears = bool(term.leader) or self._clock() - term.contact.addressed < term.contact.timeout
        check = self._check.state, self._check.summary
        report = HostReport(keeper.state, keeper.port, hears, self._notice, {}, *check)
        outcome = self._outcome(term)
        if not term.seat:
            return replace(report, outcome=outcome)
        outcome = replace(outcome, cause=outcome.cause or term.own.cause)
        return replace(report, notices=some_of(term.notices), outcome=outcome, marks=keeper.marks())

    def _outcome(self, term: LogTerm) -> Outcome:
        outcome = self._keeper.outcome()
        return outcome if term.own.started else Outcome(holds=outcome.holds)

    def _tick(self, term: LogTerm, now: float) -> None:
        if term.seat:
            self._watch_attempt(term, term.seat, now)
        elif not self._signal:
            self._keeper.stand_by(False)
        self._pass_events_on(term)
        self._watch_progress(term, now)
        term.own.done, contact = self._outcome(term).done, term.contact
        if term.leader:
            self._lead(term, term.leader, now)
        elif term.has_news:
            if contact.is_due(report := self.report(), now):
                contact.report, contact.reported = report, now
                self.send(contact.host, report)
        else:
            contact.heard = min(now, term.ring.heard.get(contact.host, now))
        if self._signal:
            self._consider_leaving(term, now)
        if term.leader.pending if term.leader else term.may_lead(now):
            self._poller.hurry()

    def _watch_attempt(self, term: LogTerm, seat: Seat, now: float) -> None:
        keeper = self._keeper
        if now - term.ring.sent >= 0.9 * _BEAT:
            term.ring.sent = now
            for _, host in seat.neighbours:
                self.send(host, Beat(self._notice))
        # Parked processes stay until all are, since JAX aborts the rest when process 0 goes.
        if (outcome := self._outcome(term)).done and not outcome.parked:
            keeper.stop()
        if outcome.cause and not term.own.over:
            self._end_attempt(term, None)
        # Seat 0 leads once it has read the entry's details. Until then it shows no beacon.
        blind = (
            not (seat.number or term.leader) and now - term.beacons.looked > self._settings.fence
        )
        if blind and term.entry.outsiders >= self._settings.least and not term.own.over:
            self._end_attempt(term, isolation())
        for number, host in seat.neighbours:
            timeout = LEAVER_TIMEOUT if number in term.notices else self._settings.timeout
            if now - term.ring.heard[host] >= timeout and not term.own.over:
                text, wall = f"host {host.name} was silent for {timeout:g} s", time.time()
                self._end_attempt(term, Cause("cut off", text, wall - timeout, wall, seat=number))

    def _lead(self, term: LogTerm, leader: Leader, now: float) -> None:
        term.contact.heard, leader.under_way = now, self._keeper.under_way
        leader.hear(self._me, self.report(), now)
        if leader.restarting and not (term.own.restarting or term.entry.upload or self._signal):
            term.own.restarting = True  # One host's SIGTERM makes all the processes stop.
            self._keeper.send_signal(signal.SIGTERM, Notice.RESTART)
        if cause := leader.reason_to_stop(now):
            self._end_attempt(term, cause)
        elif leader.gathering and not term.own.over:
            self._end_attempt(term, None)
        leader.pending = leader.pending or leader.proposal(now)
        term.waiting = min(term.waiting, now) if leader.waiting else math.inf
        if now - leader.arrival > 1:  # Not once for each host of a job that is starting.
            self.say_once("waiting", leader.waiting)
        is_short = leader.waiting.startswith("waiting") and term.entry.kind == "attempt"
        if is_short and now - term.waiting > _TO_REPORT / 2:
            self._announce("waiting", leader.waiting, is_of_term=True)
        if leader.gathering and now - term.beacons.looked > self._settings.lease:
            term.leader = None  # Let one that can reach the store take over.

    def _consider_leaving(self, term: LogTerm, now: float) -> None:
        if self._keeper.state == "running":
            self._idle = math.inf
            return
        self._idle = min(self._idle, now)
        in_touch = bool(term.leader) or now - term.contact.addressed < 2 * term.contact.timeout
        if not (term.seat and in_touch):
            deadline = self._idle + _TO_TELL
        else:  # The other hosts' last upload takes as long as it takes.
            longest = math.inf if term.own.done else self._idle + _TO_LEAVE
            deadline = min(longest, max(term.waiting, self._idle) + _TO_TELL)
        if now > deadline:
            self._status = 128 + self._signal
