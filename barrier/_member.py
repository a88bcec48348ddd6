"""One process's side of every barrier: counts, order, and the choice of path.

The service's own barrier is the fast path. It costs one request, and no memory when its id is
reused, but it cannot be interrupted or asked who is missing, and an id is spoilt once members
have gone on without a straggler. So it only ever gets a short timeout. It gives all callers the
same answer, and when that is "no", all go on to a roll call, which does the real waiting.

A name gets an id at the service only after a roll call has passed. That is how members agree on a
fresh id after a failure, and why a name that is used once leaves nothing behind.
"""

import collections
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from muster.barrier import _divergence, _responder, _roll_call, _threads
from muster.barrier._errors import BarrierError
from muster.barrier._meeting import Channel, Meeting
from muster.barrier._naming import CallSite, Name, Scope
from muster.runtime import _internal as _runtime

RECENT_WAITS = 256


class Member:
    def __init__(self, coordinator: _runtime.Coordinator | None, index: int) -> None:
        self.coordinator, self.index = coordinator, index
        self.size = coordinator.size if coordinator else 1
        self.channels: dict[Name, Channel] = {}
        self.recent: collections.deque[tuple[str, int, float]] = collections.deque(
            maxlen=RECENT_WAITS
        )
        self._lock = threading.Lock()
        self._open: dict[Meeting, None] = {}
        self._abandoned: dict[Scope, str] = {}
        self.responder: _responder.StatusResponder | None = None
        if coordinator:
            _runtime.publish_id(coordinator, index)
            self.responder = _responder.StatusResponder(coordinator, index, self._status)

    def _channel(self, name: Name, site: CallSite) -> Channel:
        channel = self.channels.get(name)
        if channel is None:
            channel = self.channels[name] = Channel(name, site, self.size)
        return channel

    def take_name(self, name: Name, site: CallSite) -> str:
        with self._lock:
            channel = self._channel(name, site)
            channel.count += 1
            return f"muster-{channel.key}-{channel.count}"

    def enter(
        self,
        name: Name,
        site: CallSite,
        timeout: float,
        body: Callable[[Meeting], Any],
        finish: Callable[[Meeting], None],
        blocking: bool,
    ) -> Meeting:
        """Takes the next count, and runs `body` once the name's earlier waits have ended."""
        thread = threading.current_thread()
        main = thread is threading.main_thread()
        if not main:
            _threads.note_use(thread)
        with self._lock:
            channel = self.channels.get(name) or self._channel(name, site)
            if channel.queue and (other := channel.queue[-1]).thread is not thread:
                raise BarrierError(
                    f"Threads {other.thread.name!r} and {thread.name!r} both wait at "
                    f"{other.place}, so they could take its counts in any order. "
                    "Give each thread its own barrier.scope(...).",
                    name=channel.label,
                )
            channel.count += 1
            count, now = channel.count, time.monotonic()
            meeting = Meeting(channel, count, site, timeout, thread, blocking, body, finish, now)
            channel.queue.append(meeting)
            self._open[meeting] = None
            first = len(channel.queue) == 1
            # Ctrl-C reaches only the main thread, and must not break off the protocol there.
            inline = blocking and (self.size == 1 or not main)
            if first and not inline:
                _threads.submit(functools.partial(self._run, meeting))
        if first and inline:
            self._run(meeting)
        return meeting

    def call(
        self, name: Name, site: CallSite, timeout: float, body: Callable[[Meeting], Any]
    ) -> Any:
        """`enter`, then block until the outcome."""
        done = threading.Lock()  # Wakes faster than an Event or a Future.
        done.acquire()
        meeting = self.enter(name, site, timeout, body, lambda _: done.release(), blocking=True)
        try:
            # A signal that lands just before the lock blocks is only seen at the next wake-up.
            while not done.acquire(True, 0.5):
                pass
        finally:
            meeting.blocking = False
        if meeting.error:
            raise meeting.error
        return meeting.result

    def _run(self, meeting: Meeting) -> None:
        channel = meeting.channel
        try:
            meeting.result = meeting.body(meeting)
        except _runtime.ServiceError as error:
            message = f"{meeting.place} lost the coordination service: {error}"
            meeting.error = BarrierError(message, name=channel.label, count=meeting.count)
        except BaseException as error:
            meeting.error = error
        seconds = meeting.elapsed
        with self._lock:
            channel.waits += 1
            channel.total += seconds
            channel.longest, channel.last = max(channel.longest, seconds), seconds
            # A manager's votes come in the background, where nobody is held up by them.
            is_musters = any(str(part).startswith("muster.") for part in channel.name.scope)
            if meeting.error is None and not is_musters:
                self.recent.append((channel.key, meeting.count, seconds))
            del self._open[meeting]
            channel.queue.popleft()
            if channel.queue:
                _threads.submit(functools.partial(self._run, channel.queue[0]))
        meeting.finish(meeting)

    def meet(self, meeting: Meeting) -> None:
        """The barrier itself."""
        channel, coordinator = meeting.channel, self.coordinator
        if self._abandoned and (reason := self._why_abandoned(meeting)):
            message = f"{meeting.place} was given up, because this process {reason}"
            raise BarrierError(message, name=channel.label, count=meeting.count)
        if coordinator is None or self.responder is None or len(channel.members) == 1:
            return
        native = channel.native if channel.native_count == meeting.count else None
        channel.native = None
        patience = min(meeting.timeout, channel.patience)
        if native and coordinator.barrier(native, patience, channel.service_ids):
            channel.native_proven = True
        else:
            roll_call = _roll_call.RollCall(coordinator, self.responder, self.index, meeting)
            roll_call.sign()
            meeting.on_roll = True
            self._fail_if_abandoned(meeting)
            roll_call.await_verdict()
            # With recoverability on, the service takes a late process's first use of an id for a
            # restart, and counts it twice.
            if not native or (
                not channel.native_proven and _runtime.option("jax_enable_recoverability")
            ):
                native, channel.native_proven = f"muster/{meeting.key}", False
            if channel.name.members and channel.service_ids is None:
                ids = _runtime.look_up_ids(coordinator, channel.members, meeting.timeout)
                channel.service_ids = list(ids.values())
        channel.native, channel.native_count = native, meeting.count + 1

    def open_meetings(self) -> list[Meeting]:
        with self._lock:
            return list(self._open)

    def _status(self) -> _responder.Status:
        may_arrive = not _divergence.enabled or _threads.others_may_arrive()
        return _responder.status(self.open_meetings(), may_arrive)

    def abandon(self, scope: Scope, error: BaseException | None) -> None:
        """Fails every wait in `scope` that involves this process, here and on the others."""
        self._abandoned.setdefault(scope, _responder.reason(error))
        if self.responder:
            self.responder.depart(scope, error)
        for meeting in self.open_meetings():
            self._fail_if_abandoned(meeting)

    def _why_abandoned(self, meeting: Meeting) -> str | None:
        scope = meeting.channel.name.scope
        reasons = (self._abandoned.get(scope[:depth]) for depth in range(len(scope) + 1))
        return next(filter(None, reasons), None)

    def _fail_if_abandoned(self, meeting: Meeting) -> None:
        if self.coordinator and meeting.on_roll and (reason := self._why_abandoned(meeting)):
            cause = f"was given up, because process {self.index} {reason}"
            _roll_call.fail(self.coordinator, meeting.key, cause, (), {})
