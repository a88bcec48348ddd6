"""What one launcher knows while one entry of the log is the latest. Times are on its own clock."""

import dataclasses
import math

from muster.launcher._agreement._leader import LEAVER_TIMEOUT, Leader
from muster.launcher._records import (
    Beacon,
    Cause,
    Details,
    Host,
    HostReport,
    LogEntry,
    Seat,
    Settings,
)
from muster.runtime._internal import Notice

_OUTSIDER = 1 << 30  # The rank of every launcher that has no seat.
_DEPUTIES = 64  # The low seats, which watch the leader as closely in a large job as in a small one.
_STAGGER = 0.2  # Seconds. Low seats take over first, and so keep the others from trying.


class Ring:
    """The heartbeats between this launcher and its neighbours in an attempt."""

    def __init__(self, settings: Settings, seat: Seat | None, now: float) -> None:
        # A neighbour may learn of this entry later, so it gets more time at first.
        self.heard = (
            {host: now + settings.crowd_timeout for _, host in seat.neighbours} if seat else {}
        )
        self.sent = -math.inf


class LeaderContact:
    """Which leader this launcher follows, and when each last heard from the other."""

    def __init__(self, leader: Host, timeout: float, now: float) -> None:
        self.host, self._rank = leader, 0
        self.timeout = timeout  # Seconds of silence after which that leader may be replaced.
        self.heard, self._led = now, -math.inf  # Any sign of that leader, and its last `Lead`.
        self.addressed = -math.inf  # When a leader, whichever, last got through to this launcher.
        self.report: HostReport | None = None  # The last one sent, and when.
        self.reported = -math.inf

    def follow(self, sender: Host, rank: int, leading: bool, now: float) -> bool:
        """Whether the sender is the best leader that this launcher can hear."""
        self.addressed = now
        better = (rank, sender.id) <= (self._rank, self.host.id)
        silent = not leading and now - self._led > self.timeout / 2
        if sender == self.host or better or silent:
            self.host, self._rank, self.heard, self._led = sender, rank, now, now
        return sender == self.host

    def replace(self, leader: Host, rank: int) -> None:
        self.host, self._rank = leader, rank

    def is_due(self, report: HostReport, now: float) -> bool:
        """Whether the leader should be sent this report now."""
        changed = not self.report or _gist(report) != _gist(self.report)
        return changed or now - self.reported >= self.timeout / 4


def _gist(report: HostReport) -> tuple[object, ...]:
    return report.state, report.notice, report.check, report.outcome.done


class BeaconWatch:
    """What this launcher has seen of the leaders' beacons in the store."""

    def __init__(self, settings: Settings, now: float) -> None:
        # However large the job, its launchers together look at most 500 times a second.
        self.period = max(1, settings.most / 500)
        self.looked = now  # When the store last answered.
        self.still = 0.0  # For how long it has seen no beacon of a running attempt change.
        self._times: dict[Host, float] | None = None

    def see(self, beacons: list[Beacon], now: float) -> bool:
        """Returns whether any has changed since the last look."""
        before, self._times = self._times, {beacon.host: beacon.time for beacon in beacons}
        changed = [b for b in beacons if before is not None and before.get(b.host) != b.time]
        running = before is None or any(not beacon.gathering for beacon in changed)
        # A store that is slow for this launcher may be as slow for the leader, so cap each gap.
        self.still = 0 if running else self.still + min(now - self.looked, 2 * self.period)
        self.looked = now
        return bool(changed)

    def forget(self) -> None:
        self._times, self.still = None, 0


@dataclasses.dataclass
class OwnPart:
    """How far this host's part in the attempt has come."""

    started: bool = False  # Its processes.
    restarting: bool = False  # It has told them to stop for a restart.
    over: bool = False  # The attempt has ended, and this host knows it.
    cause: Cause | None = None  # If the launcher itself has ended it.
    done: bool = False  # This host's processes have finished.
    leaving: bool = False  # The launcher has had a signal to end.


class LogTerm:
    """An entry, this launcher's place in it, and the rule for when this launcher may lead."""

    def __init__(
        self,
        settings: Settings,
        me: Host,
        entry: LogEntry,
        seat: Seat | None,
        details: Details | None,
        now: float,
    ) -> None:
        self.settings, self.me = settings, me
        self.entry, self.seat = entry, seat
        self.details: Details | None = None
        self.seats: dict[Host, int] = {}
        if details:
            self.know(details)
        # Standbys keep in close touch too, since the leader's fence counts those that it hears.
        close = seat.number < _DEPUTIES if seat else entry.kind == "attempt"
        timeout = settings.timeout if close else settings.crowd_timeout
        self.contact = LeaderContact(entry.leader, timeout, now)
        self.ring, self.beacons = Ring(settings, seat, now), BeaconWatch(settings, now)
        self.own = OwnPart()
        self.notices: dict[int, Notice] = {}  # Of the seats that are known to have had one.
        self.waiting = math.inf  # Since when a leader has said that no entry comes soon.
        self.leader: Leader | None = None  # If this launcher leads.
        self.alive = False  # Whether the job has shown any sign of life.
        self._jitter = settings.jitter()

    def know(self, details: Details) -> None:
        members = details.members if self.entry.kind == "attempt" else ()
        self.details, self.seats = details, {host: seat for seat, host in enumerate(members)}

    @property
    def rank(self) -> int:
        """Of two leaders, the one with the lower rank is followed."""
        if self.seat:
            return self.seat.number
        return 0 if self.entry.leader == self.me else _OUTSIDER

    def lead(self, leader: Leader) -> None:
        self.leader = leader
        self.contact.replace(self.me, self.rank)

    def lose_sight(self, now: float) -> None:
        """The store has failed. What it showed before then proves nothing."""
        self.beacons.forget()
        contact = self.contact
        contact.heard = max(contact.heard, now - contact.timeout)  # Keeps the seats staggered.

    @property
    def has_news(self) -> bool:
        """In a healthy attempt, the leader hears from nobody but its neighbours and standbys."""
        return not self.seat or self.own.over or self.own.done or self.own.leaving

    def is_unheard(self, now: float) -> bool:
        return self.has_news and now - self.contact.heard > self.contact.timeout / 2

    def may_lead(self, now: float) -> bool:
        if self.entry.leader == self.me:
            return True
        silence = now - self.contact.heard
        if self.seat:
            stagger = _STAGGER * math.log2(self.seat.number or 1)
            is_leaving = self.contact.host == self.entry.leader and 0 in self.notices
            timeout = LEAVER_TIMEOUT if is_leaving else self.contact.timeout
            return self.own.over and silence >= timeout + stagger
        # The attempt may be running happily beyond a partition. Only its beacon can tell.
        lease = self.settings.lease + self._jitter
        return not self.own.leaving and min(silence, self.beacons.still) >= lease
