"""What one launcher knows while one entry of the log is the latest. Times are on its own clock."""

import math

from muster.launcher._agreement._leader import Leader
from muster.launcher._policy import NextEntry
from muster.launcher._records import (
    Beacon,
    Cause,
    Details,
    Host,
    HostReport,
    Lead,
    LogEntry,
    Seat,
    Settings,
)

_OUTSIDER = 1 << 30  # The rank of every launcher that has no seat.
_DEPUTIES = 64  # The low seats, which watch the leader as closely in a large job as in a small one.
_STAGGER = 0.2  # Seconds. Low seats take over first, and so keep the others from trying.


class LogTerm:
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
        self.rank = seat.number if seat else 0 if entry.leader == me else _OUTSIDER
        # Standbys keep in close touch too, since the leader's fence counts those that it hears.
        close = seat.number < _DEPUTIES if seat else entry.kind == "attempt"
        self.patience = settings.timeout if close else settings.patience  # With the leader.
        # A neighbour may learn of this entry later, so it gets more time at first.
        self.beats = {host: now + settings.patience for _, host in seat.neighbours} if seat else {}
        self.over = False  # Whether the attempt is.
        self.cause: Cause | None = None  # If the launcher itself has ended it.
        self.leader: Leader | None = None  # If this launcher leads.
        self.proposal: NextEntry | None = None  # The entry that it is about to append.
        self.alive = False  # Whether the job has shown any sign of life.
        self.done = False  # Whether this host's processes have finished.
        self.leaving = False  # Whether the launcher has had a signal to end.

        self.boss, self._boss_rank = entry.leader, 0  # The leader that it follows.
        self.heard, self._led = now, -math.inf  # Any sign of that leader, and its last `Lead`.
        self.report: HostReport | None = None  # The last one sent, and when.
        self.reported = self.beaten = -math.inf
        self.addressed = -math.inf  # When a leader, whichever, last got through to it.

        self.looked = now  # When the store last answered.
        self._beacons: dict[Host, float] | None = None
        self._still = 0.0  # For how long it has seen no beacon of a running attempt change.
        self._jitter = settings.jitter()

    def know(self, details: Details) -> None:
        members = details.members if self.entry.kind == "attempt" else ()
        self.details, self.seats = details, {host: seat for seat, host in enumerate(members)}

    def follow(self, sender: Host, lead: Lead, now: float) -> bool:
        """Whether the sender is the best leader that this launcher can hear."""
        better = (lead.rank, sender.id) <= (self._boss_rank, self.boss.id)
        silent = not self.leader and now - self._led > self.patience / 2
        if sender == self.boss or better or silent:
            self.boss, self._boss_rank, self.heard, self._led = sender, lead.rank, now, now
        return sender == self.boss

    def lead(self, leader: Leader) -> None:
        self.leader, self.boss, self._boss_rank = leader, self.me, self.rank

    def see(self, beacons: list[Beacon], now: float) -> bool:
        """Returns whether any has changed since the last look."""
        before, self._beacons = self._beacons, {beacon.host: beacon.time for beacon in beacons}
        changed = [b for b in beacons if before is not None and before.get(b.host) != b.time]
        running = before is None or any(not beacon.gathering for beacon in changed)
        # A store that is slow for this launcher may be as slow for the leader, so cap each gap.
        self._still = 0 if running else self._still + min(now - self.looked, 2 * self.look_period)
        return bool(changed)

    def lose_sight(self, now: float) -> None:
        """The store has failed. What it showed before then proves nothing."""
        self._beacons, self._still = None, 0
        self.heard = max(self.heard, now - self.patience)  # Keeps the seats staggered.

    @property
    def look_period(self) -> float:
        """However large the job, its launchers together look at most 500 times a second."""
        return max(1, self.settings.most / 500)

    @property
    def has_news(self) -> bool:
        """In a healthy attempt, the leader hears from nobody but its neighbours and standbys."""
        return not self.seat or self.over or self.done or self.leaving

    def is_unheard(self, now: float) -> bool:
        return self.has_news and now - self.heard > self.patience / 2

    def may_lead(self, now: float) -> bool:
        if self.entry.leader == self.me:
            return True
        settings, silence = self.settings, now - self.heard
        if self.seat:
            stagger = _STAGGER * math.log2(self.seat.number or 1)
            return self.over and silence >= self.patience + stagger
        # The attempt may be running happily beyond a partition. Only its beacon can tell.
        return not self.leaving and min(silence, self._still) >= settings.lease + self._jitter
