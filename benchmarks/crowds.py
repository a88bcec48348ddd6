"""One real leader, or one real hub, against a crowd of scripted hosts on loopback.

The real part has a process to itself. The crowd shares another, with a socket for each host, and
sends what real launchers and monitors send, at the same times.
"""

import asyncio
import collections
import contextlib
import functools
import heapq
import json
import math
import multiprocessing
import random
import resource
import select
import socket
import time

import psutil

from benchmarks import common
from muster.launcher._agreement import Keys
from muster.launcher._agreement._launcher import Launcher
from muster.launcher._agreement._log import RendezvousLog
from muster.launcher._agreement._network import DatagramCipher, Network
from muster.launcher._agreement._term import LogTerm
from muster.launcher._check import Check
from muster.launcher._records import (
    FORMAT,
    Cause,
    Details,
    EntryNews,
    Envelope,
    Host,
    HostReport,
    LogEntry,
    Outcome,
    Seat,
    Settings,
)
from muster.runtime._internal import identity_from, tls_context
from muster.runtime._monitor import _wire
from muster.runtime._monitor._clock import Clock
from muster.runtime._monitor._hub import Hub
from muster.runtime._monitor._verdict import Place, Timer
from tests.launcher import simulation

KEY, LOOPBACK, PATIENCE = b"key", "127.0.0.1", 30


@contextlib.contextmanager
def serving(serve, *args):
    """Runs `serve` in a new process. Gives that process, and a pipe to it."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(serve(theirs, *args))
    )
    child.start()
    try:
        yield psutil.Process(child.pid), ours
    finally:
        child.kill()
        child.join()


def cpu(process):
    return sum(process.cpu_times()[:2])


class Crowd(contextlib.ExitStack):
    """Sockets and timers, at a fraction of asyncio's cost. A subclass has `receive`."""

    def __init__(self):
        super().__init__()
        self.sockets, self._numbers, self._timers = [], {}, []
        self._poll = self.enter_context(select.epoll())

    def add(self, link):
        self._numbers[link.fileno()] = len(self.sockets)
        self.sockets.append(self.enter_context(link))
        self._poll.register(link, select.EPOLLIN)

    def later(self, seconds, act, n):
        heapq.heappush(self._timers, (time.monotonic() + seconds, n, act))

    def run(self, done, seconds=PATIENCE):
        """Whether `done()` came true in time."""
        deadline = time.monotonic() + seconds
        while not done() and (now := time.monotonic()) < deadline:
            for descriptor, _ in self._poll.poll(0.002):
                n = self._numbers[descriptor]
                self.receive(n, self.sockets[n].recv(1 << 16))
            while self._timers and self._timers[0][0] <= now:
                _, n, act = heapq.heappop(self._timers)
                act(n)
        return done()


class Trainer(simulation.Node):
    """The leader's own processes."""

    async def _run(self):
        pass


async def lead(pipe, settings):
    network, world = Network(LOOPBACK, KEY), simulation.World(settings)
    me, trainer, members = network.me, Trainer(world, "leader"), pipe.recv()
    log = RendezvousLog(simulation.Files(world, trainer), Keys(KEY, settings))
    head = FORMAT, "job"
    opening = LogEntry(*head, 0, "open", time.time(), settings.shape, me)
    entry = LogEntry(*head, 1, "attempt", time.time(), settings.shape, me, size=settings.most)
    parts = log, trainer, Check(None, print, print), network.send, lambda text: None, Clock()
    trainer.launcher = launcher = Launcher(settings, me, opening, *parts)
    launcher.adopt(entry, Seat(0, ()), Details((me, *members)))
    asyncio.get_running_loop().call_later(1, pipe.send, entry)
    await asyncio.gather(launcher.run(), network.serve(launcher.receive))


class Launchers(Crowd):
    """The members other than seat 0. Each takes 0.1 to 0.5 s to stop its processes."""

    def __init__(self, settings, failing, pipe):
        super().__init__()
        hosts = []
        for n in range(1, settings.most):
            self.add(link := socket.socket(type=socket.SOCK_DGRAM))
            link.bind((LOOPBACK, 0))
            hosts.append(Host(f"{n:016x}", f"node{n}", *link.getsockname()))
        pipe.send(hosts)
        entry, cause = pipe.recv(), Cause("exited", "a process exited", time.time(), time.time())
        self._leader = entry.leader.address, entry.leader.port
        self._patience, self._sealed, self._cipher = [], {}, DatagramCipher(KEY)
        for n, host in enumerate(hosts):
            term = LogTerm(settings, host, entry, Seat(n + 1, ()), None, 0)
            self._patience.append(term.contact.timeout)
            for state in ("stopping", "ready"):
                report = HostReport(
                    state, 1, True, outcome=Outcome(cause=cause if n < failing else None)
                )
                self._sealed[n, state] = self._cipher.encrypt(
                    Envelope(entry.job, entry.index, host, report)
                )
        self._states, self._heard, self.seated = {}, {}, {}
        self.reports = self.silence = 0

    def stop(self, n):
        self._states[n], self._heard[n] = "stopping", time.monotonic()
        self.later(random.uniform(0.1, 0.5), self._say_ready, n)

    def report(self, n):
        self.sockets[n].sendto(self._sealed[n, self._states[n]], self._leader)
        self.reports += 1

    def _say_ready(self, n):
        if n not in self.seated:
            self._states[n] = "ready"
            self.report(n)
            self.later(self._patience[n] / 4 + random.uniform(0, 0.25), self._say_ready, n)

    def receive(self, n, data):
        if n in self.seated:
            return
        if n not in self._states:
            self.stop(n)
        before, self._heard[n] = self._heard[n], time.monotonic()
        self.silence = max(self.silence, (self._heard[n] - before) / self._patience[n])
        if isinstance(message := self._cipher.decrypt(data).message, EntryNews):
            self.seated[n] = bool(message.seat)
        elif message.asking:
            self.report(n)


def restart(size, failing):
    """The processes of `failing` hosts fail at once."""
    settings = Settings(least=size // 2, most=size, restarts=1)
    with serving(lead, settings) as (process, pipe), Launchers(settings, failing, pipe) as crowd:
        before, start = cpu(process), time.monotonic()
        for n in range(failing):
            crowd.stop(n)
            crowd.report(n)
        ended = crowd.run(lambda: len(crowd.seated) == size - 1)
        return [
            f"{time.monotonic() - start:.1f}" if ended else f"over {PATIENCE}",
            f"{cpu(process) - before:.1f}",
            f"{crowd.reports / size:.1f}",
            f"{crowd.silence:.0%}",
            f"{size - 1 - sum(crowd.seated.values()):,}",
        ]


def leader(args):
    rows = [
        [f"{size:,}", name, *restart(size, failing)]
        for size in args.hosts
        for name, failing in (("one", 1), ("all", size - 1))
    ]
    headers = ["hosts", "that fail", "seconds", "leader's CPU, s", "reports a host"]
    headers += ["longest silence, of that which starts a takeover", "hosts left out"]
    common.print_table("From a failure until every launcher has its next seat", headers, rows)


IDENTITY = identity_from(b"key")


async def serve_hub(pipe, size):
    clock = Clock()
    pipe.send(await Hub(size, IDENTITY, clock).listen(LOOPBACK))
    while True:
        clock()  # As its monitor does.
        await asyncio.sleep(0.1)


class Monitors(Crowd):
    """They ping the hub, and answer its questions."""

    PING, STALLED = _wire.encode("ping"), _wire.encode("stalled")

    def __init__(self, size):
        super().__init__()
        self.size, self.period = size, _wire.ping_seconds(size)
        self.told = collections.defaultdict(dict)  # By kind, each monitor's latest message.
        self.asking, self.silence = {}, 0  # Since when each has been unanswered, and the longest.
        self._unread = collections.defaultdict(bytes)

    def connect(self, port):
        for n in range(self.size):
            plain = socket.create_connection((LOOPBACK, port))
            self.add(link := tls_context(IDENTITY, is_server=False).wrap_socket(plain))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.send(_wire.encode("hello", process=n, host=f"node{n}") + self.PING)

    def ping(self, n):
        if self.sockets[n].fileno() >= 0:
            self.sockets[n].send(self.PING)
            self.later(self.period, self.ping, n)

    def stall(self, n):
        self.asking[n] = time.monotonic()
        self.sockets[n].send(self.STALLED)
        self.later(_wire.PING_SECONDS, self._nudge, n)

    def _nudge(self, n):
        if time.monotonic() - self.asking.get(n, math.inf) >= _wire.PING_SECONDS:
            self.sockets[n].send(self.PING)

    def receive(self, n, data):
        *lines, self._unread[n] = (self._unread[n] + data).split(b"\n")
        for line in lines:
            kind, answer = respond(line)
            self.told[kind][n] = line
            if answer:
                self.sockets[n].send(answer)
        if since := self.asking.pop(n, None):
            self.silence = max(self.silence, time.monotonic() - since)
            if n not in self.told["verdict"]:
                self.stall(n)

    def until_told(self, kind, count):
        assert self.run(lambda: len(self.told[kind]) == count), f"not all were told {kind!r}"


@functools.cache
def respond(line):
    message, frames = json.loads(line), [f"train.py:{n} in function" for n in range(5)]
    answers = {"timer": Timer(61, 60, 60, 999), "place": Place("node", "", 7, frames)}
    value = answers.get(kind := message["kind"])
    return kind, value and _wire.encode("answer", question=message["question"], value=value)


def monitor(size):
    with serving(serve_hub, size) as (process, pipe), Monitors(size) as crowd:
        port, memory, start = pipe.recv(), process.memory_info().rss, time.monotonic()
        crowd.connect(port)
        crowd.until_told("pong", size)
        joined, before = time.monotonic() - start, cpu(process)
        for n in range(size):
            crowd.later(crowd.period * n / size, crowd.ping, n)
        crowd.run(lambda: False, seconds=4)
        load, memory = (cpu(process) - before) / 4, process.memory_info().rss - memory
        start = time.monotonic()
        crowd.sockets[-1].close()
        crowd.until_told("loss", size - 1)
        loss, start = time.monotonic() - start, time.monotonic()
        for n in range(size - 1):
            crowd.stall(n)
        crowd.until_told("verdict", size - 1)
        hang, report = time.monotonic() - start, json.loads(crowd.told["verdict"][0])["value"][2]
    assert f"processes 0-{size - 2} (node) are at" in report, report
    seconds = (f"{value:.1f}" for value in (joined, loss, hang, crowd.silence))
    return [f"{size:,}", f"{load:.0%}", f"{memory / common.MIB:.0f}", *seconds]


def hub(args):
    headers = ["monitors", "of a core, while training", "MiB", "all connect, s"]
    headers += ["all hear of a death, s", "all have a hang's report, s", "longest silence in it, s"]
    common.print_table("The hub", headers, [monitor(size) for size in args.hosts])
