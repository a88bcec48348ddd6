"""All that a launcher does in the rendezvous directory during one term."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import Protocol

from muster.launcher import _policy, _seating
from muster.launcher._agreement._files import RendezvousError
from muster.launcher._agreement._leader import Leader
from muster.launcher._agreement._log import BEACON_SECONDS, Live, RendezvousLog, open_job
from muster.launcher._agreement._term import LogTerm
from muster.launcher._records import (
    Beacon,
    Details,
    Host,
    HostReport,
    LauncherMessage,
    LogEntry,
    Seat,
)

# Both in seconds.
_IDLE = 0.25  # Between checks whether anything is due.
_TO_RECORD_END = 5.0  # After that, a job that is over ends without the log.


class Superseded(Exception):
    """This launcher opened a job in a directory that had only lost the files of a running one."""


class PollerOwner(Protocol):
    """The launcher on whose behalf the log is read and written."""

    def report(self) -> HostReport: ...
    def send(self, host: Host, message: LauncherMessage) -> None: ...
    def send_news(self, host: Host) -> None: ...
    def say_once(self, topic: str, text: str) -> None: ...
    def adopt(self, entry: LogEntry, seat: Seat | None, details: Details | None) -> None: ...
    def give_up(self, text: str) -> None: ...
    def lead(self, leader: Leader) -> None: ...


class LogPoller:
    """It has a task of its own, so that a slow store never delays a heartbeat."""

    def __init__(
        self, owner: PollerOwner, term: LogTerm, log: RendezvousLog, clock: Callable[[], float]
    ) -> None:
        self._owner, self._term, self._log, self._clock = owner, term, log, clock
        self._needed, self._ended = asyncio.Event(), False
        self._refused = math.inf  # Since when the store has failed to take the next entry.
        self._task = asyncio.create_task(self._run(term))

    def hurry(self) -> None:
        self._needed.set()

    def check(self) -> None:
        """Raises what has ended the task, if anything has."""
        if self._task.done() and not self._ended:
            self._task.result()

    def end(self) -> None:
        self._ended = True
        self._task.cancel()

    async def _run(self, term: LogTerm) -> None:
        """The leader shows its beacon. The others come only when they cannot hear a leader."""
        due, shown = 0.0, False
        while not self._ended:
            self._needed.clear()
            now = self._clock()
            try:
                if term.leader and term.leader.pending:
                    await self._propose(term.leader, term.leader.pending)
                elif term.leader and now >= due:
                    due, shown = now + BEACON_SECONDS, True
                    await self._show_beacon(term.leader, now)
                elif not term.leader and shown:
                    shown = False
                    await self._log.withdraw(term.entry.index, term.me.id)
                elif not term.leader and (
                    (term.is_unheard(now) and now >= due) or term.may_lead(now)
                ):
                    due = now + term.beacons.period
                    await self._look()
                    due = 0 if term.leader else due
                else:
                    await wait(self._needed, _IDLE)
            except RendezvousError as error:
                text = f"cannot use the rendezvous directory, for now: {error}"
                self._owner.say_once("store", text)
                term.lose_sight(self._clock())
                await asyncio.sleep(term.beacons.period)

    async def _propose(self, leader: Leader, proposal: _policy.NextEntry) -> None:
        leader.pending, term = None, self._term
        try:
            if term.entry.index == 0 and await self._has_rival(await self._log.live()):
                return
            # A write that seems to fail may have succeeded, so the log has the last word.
            is_decided = await self._log.append(*proposal)
        except RendezvousError:
            self._refused = min(self._refused, self._clock())
            is_over = proposal.entry.kind == "end" and term.seat and leader.has_heard_all
            if not (is_decided := bool(is_over) and self._clock() - self._refused > _TO_RECORD_END):
                await self._log.free_reserve()
                raise
        if is_decided:
            self._adopt(*proposal)
            for host in leader.known():
                self._owner.send_news(host)
        elif not await self._catch_up():
            raise RendezvousError(f"{self._log.root} refused an entry, but does not show another")

    def _adopt(self, entry: LogEntry, details: Details) -> None:
        me, members = self._term.me, details.members if entry.kind == "attempt" else ()
        seat = _seating.seat_of(members, members.index(me)) if me in members else None
        self._owner.adopt(entry, seat, details)

    async def _catch_up(self) -> bool:
        """Whether the log has moved on."""
        index = self._term.entry.index
        if not (found := await self._log.latest(index)):
            return False
        if not (found.entry and found.trusted):
            self._give_way()
        elif found.index == index + 1 and found.entry.kind == "attempt":
            self._adopt(found.entry, await self._log.details(found.index))
        else:  # Only a launcher that has reported in one term can have a seat in the next.
            self._owner.adopt(found.entry, None, None)
        return True

    def _give_way(self) -> None:
        if self._term.entry.kind == "open":
            raise Superseded
        self._owner.give_up(f"another job has taken {self._log.root} over, so this one ends.")

    async def _has_rival(self, live: Live) -> bool:
        """After the directory has been emptied, a job that was there before is further on."""
        own = self._term.entry
        found = await self._log.head(live.newest) if live.newest > own.index else None
        if not (found and found.entry and found.entry.job != own.job and found.entry.kind != "end"):
            return False
        self._give_way()
        return True

    async def _mend(self, details: Details) -> None:
        """Puts this term's entry back if it has gone, or a late host would start a second job."""
        own = self._term.entry
        if not (found := await self._log.head(own.index)):
            await self._log.put_back(own, details)
        elif found.entry and found.entry.job != own.job:
            self._give_way()

    async def _show_beacon(self, leader: Leader, now: float) -> None:
        if await self._catch_up() or await self._has_rival(live := await self._log.live()):
            return
        term, marks = self._term, self._owner.report().marks
        leader.take_requests(*live.requests(term.entry.index))
        await self._mend(leader.details)
        await self._log.show(term.entry.index, leader.beacon(term.me, marks, now))
        leader.shown(now)
        term.beacons.looked = self._clock()
        self._owner.say_once("store", "")
        if leader.gathering:
            leader.learn(await self._log.beacons(term.entry.index))

    async def _look(self) -> None:
        if await self._catch_up():
            return
        term, entry = self._term, self._term.entry
        beacons = await self._log.beacons(entry.index)
        term.alive |= term.beacons.see(beacons, self._clock())
        now, followed = term.beacons.looked, term.contact.host
        for host in {beacon.host for beacon in beacons} - {followed}:
            self._owner.send(host, self._owner.report())
        if not term.may_lead(now):
            if term.alive and not term.seat and now - term.contact.heard > term.settings.lease:
                where = f"{followed.name}, at UDP port {followed.port} of {followed.address}"
                text = f"the job is running, but its leader does not answer: {where}."
                self._owner.say_once("role", text)
        elif term.alive or entry.leader == term.me:
            await self._take_the_lead(beacons)
        else:  # An earlier job was killed, and has left this behind.
            await open_job(self._log, term.settings, term.me, entry.index)
            await self._catch_up()

    async def _take_the_lead(self, beacons: list[Beacon]) -> None:
        term, entry = self._term, self._term.entry
        details = term.details or await self._log.details(entry.index)
        term.know(details)
        now = self._clock()
        if term.may_lead(now):
            leader = Leader(
                term.settings, entry, details, term.rank, term.notices, self._owner.send, now
            )
            if entry.leader != term.me:
                leader.take_over(beacons, now)
            self._owner.lead(leader)
            with contextlib.suppress(RendezvousError):
                await self._log.clear_live(before=entry.index)
                await self._log.keep_reserve()


async def wait(event: asyncio.Event, seconds: float) -> None:
    """Until the event is set, which it is after `seconds` at the latest."""
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
