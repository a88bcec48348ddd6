"""The launcher that hears the others, and proposes the entry that follows the present one.

Seat 0 leads. When it is silent others take over, and for a while there may be several. That is
safe, since only one of them can write the next entry.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from muster.launcher import _blame, _policy
from muster.launcher._records import (
    Beacon,
    Cause,
    Details,
    Host,
    HostReport,
    Lead,
    LogEntry,
    Marks,
    Settings,
)
from muster.runtime._internal import Notice, describe_hosts

# All in seconds.
LEAVER_TIMEOUT = 1.0  # Of silence, for a host that has said that it is about to go.
_TO_ANSWER = 0.4  # For a host that is probably gone, and for a standby.
_TO_STOP = 60.0  # For a host to kill its processes. One in a stuck driver may never die.
_ASK_AGAIN = 0.2
_TO_HAND_OVER = (
    300.0  # For the processes to stop after a notice, or for an upload before a restart.
)
_TO_MEND = 2.0  # For a running job to put its log back, if that is why the directory is empty.

_MOST_NAMED = 64  # Standbys in a beacon, and notices in a datagram.


def some_of(notices: Mapping[int, Notice]) -> dict[int, Notice]:
    return dict(itertools.islice(notices.items(), _MOST_NAMED))


def isolation() -> Cause:
    text = "the job could reach neither the rendezvous directory nor the hosts that may replace it"
    return Cause("cut off", text, time.time(), time.time())


class Leader:
    def __init__(
        self,
        settings: Settings,
        entry: LogEntry,
        details: Details,
        rank: int,
        notices: dict[int, Notice],
        send: Callable[[Host, Lead], None],
        now: float,
    ) -> None:
        """It adds to `notices`, which its launcher keeps for the whole term."""
        self._notices, self._noticed = notices, math.inf
        self._settings, self._entry, self.details = settings, entry, details
        self._rank, self._send = rank, send
        self._members = details.members if entry.kind == "attempt" else ()
        self._seats = {host: number for number, host in enumerate(self._members)}
        self._reports: dict[Host, HostReport] = {}
        self._heard: dict[Host, float] = {}
        self._causes: dict[Host, None] = {}  # Who has given one, in order.
        self._guests = dict.fromkeys(details.standbys)  # Those with no seat.
        self._suspects: set[Host] = set()
        self._done = 0
        self._marks = Marks()
        self._asked = self._judged = -math.inf
        self.arrival = self._shown = now  # The latest new guest, and the latest beacon.
        self._born = now
        self._enough = math.inf  # Since when enough hosts have been ready.
        self._since = math.inf if self._members else now  # When the gathering began.
        self._began = time.time()
        self._to_check: set[Host] = set()
        self._to_drain: set[str] = set()
        self._blamed: list[str] = []
        self._condemned: set[str] = set()  # Those that it drains for their wrong results.
        self.restarting = self.under_way = False
        self.waiting = ""
        self.pending: _policy.NextEntry | None = None  # What its launcher is about to append.

    @property
    def gathering(self) -> bool:
        return self._since < math.inf

    def known(self) -> Iterable[Host]:
        return [*self._members, *self._guests]

    def gather(self, now: float) -> None:
        if not self.gathering:
            self._since, self._began = now, time.time()

    def take_over(self, beacons: Iterable[Beacon], now: float) -> None:
        """From a silent leader, whose beacon says who was standing by."""
        self._suspects.add(self._entry.leader)
        self.gather(now)
        self.learn(beacons)

    def learn(self, beacons: Iterable[Beacon]) -> None:
        for beacon in beacons:
            self._marks = beacon.marks if beacon.marks.step is not None else self._marks
            for host in (beacon.host, *beacon.standbys):
                if host not in self._seats:
                    self._guests[host] = None

    def hear(self, host: Host, report: HostReport, now: float) -> None:
        before = self._reports.get(host)
        self._reports[host], self._heard[host] = report, now
        if host in self._seats:
            self._notices |= report.notices
            if report.notice:
                self._notices[self._seats[host]] = report.notice
            done, cause = report.outcome.done, report.outcome.cause
            self._done += done and not (before and before.outcome.done)
            if cause:
                self._causes[host] = None
                if cause.kind == "cut off" and cause.seat is not None:
                    self._suspects.add(self._members[cause.seat])
            if cause or (report.state != "running" and not done) or self._done == len(self._seats):
                self.gather(now)
        elif not before:
            self._guests[host], self.arrival = None, now

    def message(self, host: Host, asking: bool = False) -> Lead:
        news = bool(self.waiting), some_of(self._notices), self.under_way
        lead = Lead(self._rank, self.gathering, asking, *news)
        if host.name in self._to_drain:
            return replace(lead, order="leave")
        return replace(lead, order="check") if host in self._to_check else lead

    def take_requests(self, restart: bool, drains: set[str]) -> None:
        self.restarting |= restart
        self._to_drain = drains = drains | self._condemned
        for host in self.known() if drains else ():
            if host.name in drains:
                self._send(host, self.message(host))

    def blame(self, host: str, now: float) -> bool:
        """Returns whether that has the host drained, which takes a job that can do without it."""
        self._blamed.append(host)
        aside = _blame.strike(self.details, self._blamed, time.time()).aside
        others = {h.name for h in (*self._members, *self._standbys(now))}.difference(aside)
        if host in self._condemned or host not in aside or len(others) < self._settings.least:
            return False
        self._condemned.add(host)
        self.take_requests(False, self._to_drain)
        return True

    def _present(self, host: Host, now: float, since: float = -math.inf) -> bool:
        window = self._settings.crowd_timeout if self.gathering else self._settings.timeout
        recent = self._heard.get(host, -math.inf) >= max(since, now - window)
        return recent and self._reports[host].hears

    def _has_left(self, host: Host) -> bool:
        return host in self._reports and bool(self._reports[host].notice)

    def _standbys(self, now: float) -> list[Host]:
        here = (host for host in self._guests if self._present(host, now))
        return [h for h in here if self._reports[h].state == "ready" and not self._has_left(h)]

    def beacon(self, host: Host, marks: Marks, now: float) -> Beacon:
        is_early = now - self._born < self._settings.timeout
        expected = [h for h in self.details.standbys if is_early and h not in self._reports]
        standbys = tuple([*self._standbys(now), *expected][:_MOST_NAMED])
        marks = marks if host in self._seats else self._marks
        return Beacon(host, time.time(), self.gathering, marks, standbys, self.waiting)

    def shown(self, began: float) -> None:
        self._shown = began

    def reason_to_stop(self, now: float) -> Cause | None:
        """Why a running attempt should end although nothing in it has failed."""
        settings, wall = self._settings, time.time()
        if self.gathering:
            return None
        if self._notices or self.restarting:
            return self._overdue(now)
        if self._done or self._entry.upload:
            return None
        # Others may see the beacon stop, and start the job anew. Stop before they can.
        if now - self._shown > settings.fence:
            rivals = {
                h.name for h in self._guests if not (self._present(h, now) or self._has_left(h))
            }
            rivals |= set(self.details.absent) - {h.name for h in self._standbys(now)}
            if len(rivals) >= settings.least:
                return isolation()
        elif settings.grow and len(self._members) < settings.most:
            fit = [host for host in self._standbys(now) if host.name not in self.details.aside]
            fit = [host for host in fit if self._reports[host].check == "passed"]
            enough = len(fit) + len(self._members) >= settings.most
            # Hosts often return together, so give the rest a moment.
            if fit and (enough or now - self.arrival > settings.timeout):
                names = describe_hosts(host.name for host in fit)
                return Cause("grow", f"the job grows, to take in {names}", wall, wall)
        return None

    def _overdue(self, now: float) -> Cause | None:
        """A job that is ending takes as long as its last upload does."""
        self._noticed, sequel = min(self._noticed, now), self.details.sequel
        if now - self._noticed < _TO_HAND_OVER or Notice.END in self._notices.values():
            return None
        if sequel.status is not None if sequel else len(self._notices) == len(self._members):
            return None
        text = f"the processes did not stop within {_TO_HAND_OVER:g} s"
        return Cause("drained", text, time.time(), time.time())

    def _has_finished(self) -> bool:
        is_done = self._members and self._done == len(self._members) and not self._entry.upload
        return bool(is_done) and not any(self._reports[h].outcome.stopped for h in self._members)

    def proposal(self, now: float) -> _policy.NextEntry | None:
        """Asks those who have yet to answer. Once all have, or are given up, says what is next."""
        # Each look costs time in proportion to the job, so a large job looks less often.
        size = len(self._members) + len(self._guests)
        if not self.gathering or now - self._judged < 1e-4 * size:
            return None
        self._judged = now
        reports = self._reports
        if not self._has_finished():
            answered = {h: reports[h] for h in self.known() if self._present(h, now, self._since)}
            self._ask([host for host in self.known() if host not in answered], now)
            if any(self._is_awaited(host, answered.get(host), now) for host in self.known()):
                return None
            reports = {host: answered[host] for host in self._causes if host in answered} | answered
        known = [host for host in self.known() if not self._has_left(host)]
        wishes = self._notices, self.restarting
        gathered = _policy.Gathered(
            reports, known, self._loss(), self._marks, *wishes, now - self._since, time.time()
        )._replace(blamed=self._blamed)
        outcome = _policy.decide(self._settings, self._entry, self.details, gathered)
        if isinstance(outcome, _policy.Wait):
            self.waiting, self._enough = outcome.text, math.inf
            before, self._to_check = self._to_check, set(outcome.to_check)
            for host in self._to_check - before:
                self._send(host, self.message(host))
            return None
        self.waiting, self._enough = "", min(self._enough, now)
        return outcome if self._is_time_for(outcome, now) else None

    def _ask(self, hosts: list[Host], now: float) -> None:
        period = _ASK_AGAIN if now - self._since < self._settings.timeout else 1.0
        if now - self._asked >= period:
            self._asked = now
            for host in sorted(hosts, key=self._seats.__contains__):  # Standbys get the least time.
                self._send(host, self.message(host, asking=True))

    def _is_awaited(self, host: Host, report: HostReport | None, now: float) -> bool:
        waited = now - self._since
        if report:
            busy = report.state != "ready" and not report.outcome.evacuated
            return busy and host in self._seats and waited < _TO_STOP
        if host in self._seats and host not in self._suspects:
            return waited < (
                LEAVER_TIMEOUT if self._is_leaving(host) else self._settings.crowd_timeout
            )
        return waited < _TO_ANSWER

    def _is_leaving(self, host: Host) -> bool:
        return self._seats[host] in self._notices

    @property
    def has_heard_all(self) -> bool:
        return not self._loss()

    def _loss(self) -> Cause | None:
        """A host that fell silent only after it had answered did not cause the failure."""
        last = [self._heard.get(host, -math.inf) for host in self._members]
        if not (seats := [seat for seat, heard in enumerate(last) if heard < self._since]):
            return None
        names = describe_hosts(self._members[seat].name for seat in seats)
        text = f"host {names} was lost" if len(seats) == 1 else f"hosts {names} were lost"
        began = self._began if len(seats) < len(self._members) else self._marks.progressed
        return Cause("lost", text, began or self._began, self._began, seat=seats[0])

    def _is_time_for(self, outcome: _policy.NextEntry, now: float) -> bool:
        timeout, chosen = self._settings.timeout, outcome.details.members
        if outcome.entry.kind == "end" and outcome.entry.status == 0:
            return True
        if self._entry.kind == "open":
            if not (self._entry.index or self._settings.alone) and now - self._since < _TO_MEND:
                return False
            # The hosts of the directory's last job may still hold its newest step.
            earlier = {host.name for host in self.details.members} - {h.name for h in chosen}
            patience = 3 * timeout if len(chosen) < self._settings.most else timeout * bool(earlier)
            return now - self.arrival >= patience
        # In a partition, let the side with most of the members decide first.
        here = sum(self._present(h, now, self._since) or self._is_leaving(h) for h in self._members)
        weaker = 2 * here < len(self._members) and len(self._members) > 1
        return not weaker or now - self._enough >= 2 * self._settings.crowd_timeout
