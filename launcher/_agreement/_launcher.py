"""One host's part in a job: it runs its processes or stands by, and follows a leader."""

import asyncio
import math
import signal
import time
from collections.abc import Callable

from muster.launcher import _policy
from muster.launcher._agreement._leader import Leader, isolation
from muster.launcher._agreement._log import RendezvousLog
from muster.launcher._agreement._poller import LogPoller, wait
from muster.launcher._agreement._term import LogTerm
from muster.launcher._keeper import Keeper
from muster.launcher._local_job import Assignment
from muster.launcher._records import (
    Beat,
    Cause,
    Details,
    EntryNews,
    Envelope,
    Host,
    HostReport,
    LauncherMessage,
    Lead,
    LogEntry,
    Seat,
    Settings,
)

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # No restart follows these.

# All in seconds.
_BEAT = 0.25
_GATHERING_TICK = 0.05
_TO_LEARN = 2.0  # For a standby that got a SIGTERM to hear that the whole job is ending.
_TO_LEAVE = 30.0  # For the job's status, once this host's processes have ended after a SIGTERM.


class Launcher:
    """It keeps the heartbeats going, and leaves all that needs the store to its `LogPoller`."""

    def __init__(
        self,
        settings: Settings,
        me: Host,
        entry: LogEntry,
        log: RendezvousLog,
        keeper: Keeper,
        send: Callable[[Host, Envelope], None],
        say: Callable[[str], None],
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._me, self._log, self._keeper = settings, me, log, keeper
        self._post, self._say, self._clock = send, say, clock
        self._term = LogTerm(settings, me, entry, None, None, clock())
        self._woken = asyncio.Event()
        self._poller = LogPoller(self, self._term, log, clock)
        self._status = entry.status if entry.kind == "end" else None
        self._signal, self._idle = 0, math.inf  # One that ends it, and since when it only waits.
        self._preempted = False
        self._said: dict[str, str] = {}

    async def run(self) -> int:
        """Returns the job's exit status."""
        try:
            while self._status is None:
                self._poller.check()
                self._woken.clear()
                self._tick(self._term, self._clock())
                leader = self._term.leader
                await wait(self._woken, _GATHERING_TICK if leader and leader.gathering else _BEAT)
            return self._status
        finally:
            self._poller.end()

    def wake(self) -> None:
        self._woken.set()

    def signal(self, number: int) -> None:
        if number == signal.SIGINT == self._signal:
            self._status = 128 + number
        elif number in ENDING:
            self._signal, self._term.own.leaving = number, True
        self._keeper.send_signal(number, number in ENDING)
        self.wake()

    def send(self, host: Host, message: LauncherMessage) -> None:
        entry = self._term.entry
        if host != self._me:
            self._post(host, Envelope(entry.job, entry.index, self._me, message))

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
            case Beat(preempted) if sender in term.ring.heard:
                self._preempted |= preempted
                term.ring.heard[sender] = now
            case HostReport() as report if term.leader:
                term.leader.hear(sender, report, now)
                self.send(sender, term.leader.message())
                self.wake()
            case Lead() as lead:
                self._obey(term, sender, lead, now)

    def send_news(self, host: Host) -> None:
        term, number = self._term, self._term.seats.get(host)
        assert term.details
        seat = None if number is None else _policy.seat_of(term.details.members, number)
        self.send(host, EntryNews(term.entry, seat))

    def _obey(self, term: LogTerm, sender: Host, lead: Lead, now: float) -> None:
        contact = term.contact
        if contact.follow(sender, lead.rank, bool(term.leader), now):
            term.leader = None
        self._preempted |= lead.preempted
        if not term.seat and not self._signal:
            self._keeper.stand_by(lead.under_way)
            if not lead.gathering:
                self.say_once("role", "standing by.")
        if lead.gathering and not term.own.over:
            self._end_attempt(term, None)
        if lead.asking or (contact.report and not contact.report.hears):
            contact.report = self.report()
            self.send(sender, contact.report)

    def adopt(self, entry: LogEntry, seat: Seat | None, details: Details | None) -> None:
        if entry.index <= self._term.entry.index:
            return
        self._preempted &= entry.job == self._term.entry.job
        self._term = term = LogTerm(self._settings, self._me, entry, seat, details, self._clock())
        term.alive, term.own.leaving = True, bool(self._signal)
        self._poller.end()
        self._poller = LogPoller(self, term, self._log, self._clock)
        if entry.text:
            self._say(entry.text)
        if entry.kind == "end":
            self._status = entry.status
        elif seat and self._signal:  # It came as this attempt was forming.
            now = time.time()
            text = f"the launcher got {signal.Signals(self._signal).name}"
            self._end_attempt(term, Cause("killed", text, now, now, 128 + self._signal))
        elif seat:
            each = self._settings.processes
            place = Assignment(
                seat.number * each, each, entry.size * each, entry.coordinator, entry.attempt
            )
            self._keeper.start(place, entry.reached, _policy.is_last(self._settings, entry))
            self._said.clear()
        else:
            self._keeper.stop()
        self.wake()

    def give_up(self, text: str) -> None:
        self._say(text)
        self._status = 1
        self._poller.end()
        self.wake()

    def _end_attempt(self, term: LogTerm, cause: Cause | None) -> None:
        term.own.over, term.own.cause = True, cause
        self._keeper.stop()
        self.wake()

    def report(self) -> HostReport:
        keeper, term = self._keeper, self._term
        hears = bool(term.leader) or self._clock() - term.contact.addressed < term.contact.patience
        if not term.seat:
            return HostReport("leaving" if self._signal else keeper.state, keeper.port, hears)
        preempted, cause = self._preempted or bool(self._signal), keeper.cause or term.own.cause
        return HostReport(
            keeper.state, keeper.port, hears, keeper.done, preempted, cause, keeper.marks()
        )

    def _tick(self, term: LogTerm, now: float) -> None:
        if term.seat:
            self._watch_attempt(term, term.seat, now)
        elif not self._signal:
            self._keeper.stand_by(False)
        term.own.done, contact = self._keeper.done, term.contact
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
        keeper, timeout = self._keeper, self._settings.timeout
        if now - term.ring.sent >= 0.9 * _BEAT:
            term.ring.sent = now
            for _, host in seat.neighbours:
                self.send(host, Beat(self._preempted or bool(self._signal)))
        if keeper.done:
            keeper.stop()
        if keeper.cause and not term.own.over:
            self._end_attempt(term, None)
        # Seat 0 leads once it has read the entry's details. Until then it shows no beacon.
        blind = (
            not (seat.number or term.leader) and now - term.beacons.looked > self._settings.fence
        )
        if blind and term.entry.outsiders >= self._settings.least and not term.own.over:
            self._end_attempt(term, isolation())
        for number, host in seat.neighbours:
            if now - term.ring.heard[host] >= timeout and not term.own.over:
                text, wall = f"host {host.name} was silent for {timeout:g} s", time.time()
                self._end_attempt(term, Cause("cut off", text, wall - timeout, wall, seat=number))

    def _lead(self, term: LogTerm, leader: Leader, now: float) -> None:
        term.contact.heard, leader.under_way = now, self._keeper.under_way
        leader.preempted |= self._preempted
        leader.hear(self._me, self.report(), now)
        if cause := leader.reason_to_stop(now):
            self._end_attempt(term, cause)
        elif leader.gathering and not term.own.over:
            self._end_attempt(term, None)
        leader.pending = leader.pending or leader.proposal(now)
        if now - leader.arrival > 1:  # Not once for each host of a job that is starting.
            self.say_once("waiting", leader.waiting)
        if leader.gathering and now - term.beacons.looked > self._settings.lease:
            term.leader = None  # Let one that can reach the store take over.

    def _consider_leaving(self, term: LogTerm, now: float) -> None:
        keeper = self._keeper
        if keeper.state == "running":
            return
        self._idle = min(self._idle, now)
        in_touch = bool(term.leader) or now - term.contact.addressed < 2 * term.contact.patience
        if in_touch and (keeper.done if term.seat else self._preempted):
            return  # The last upload takes as long as it takes.
        patience = _TO_LEAVE if term.seat and in_touch else _TO_LEARN
        if now - self._idle > patience:
            self._status = 0 if term.seat and keeper.done else 128 + self._signal
