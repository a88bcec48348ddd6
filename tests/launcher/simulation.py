"""Real launchers in virtual time, on a made-up network, store and trainer."""

import asyncio
import collections
import contextlib
import itertools
import json
import os
import random
import selectors
import signal
import time
from unittest import mock

from msgspec.structs import replace

from muster.launcher._agreement import Herald, Keys, Superseded, job_secret
from muster.launcher._agreement._files import MemoryFiles, RendezvousError
from muster.launcher._agreement._launcher import Launcher
from muster.launcher._agreement._log import RendezvousLog, join
from muster.launcher._check import Check
from muster.launcher._records import Cause, Envelope, Host, Marks, Outcome, Settings, seal, unseal
from muster.launcher._requests import ask
from muster.launcher._status import status_of
from muster.runtime._internal import Notice
from muster.runtime._monitor import Clock

STEP_SECONDS, UPLOAD_SECONDS = 0.1, 2.0
SEEDS = int(os.environ.get("MUSTER_TEST_SEEDS", "2"))  # Raise it for a long search.


class _Selector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout):
        assert timeout is not None, "every task is waiting for another"
        self.now += timeout
        return []


def simulate(scenario, seed=0, **settings):
    """Runs `await scenario(world)`, and returns its result."""
    selector = _Selector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    errors = []
    loop.set_exception_handler(lambda _, context: errors.append(context))
    random.seed(seed)

    async def main():
        world = World(Settings(**{"restarts": 100} | settings))
        trainer = asyncio.create_task(world.train())
        try:
            return await asyncio.wait_for(scenario(world), 3600)
        finally:
            assert not trainer.done(), trainer.result()
            assert not errors, errors

    wall = mock.patch("time.time", lambda: 1e9 + selector.now)
    with wall, asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(main())


def scenario(hosts, seeds=None, how=None, **settings):
    """Makes a test of a coroutine that gets a world in which these hosts are training."""

    def decorate(body):
        async def whole(world):
            world.add(*hosts, **how or {})
            await world.recovery()
            await asyncio.sleep(3 + random.random())
            await body(world)
            for times in world.writes.values():  # The rate that GCS allows for one object.
                assert all(b - a >= 1 for a, b in itertools.pairwise(times))

        def test():
            for seed in range(seeds or SEEDS):
                simulate(whole, seed, **settings)

        return test

    return decorate


def said(node, text):
    return any(text in line for line in node.said)


class World:
    def __init__(self, settings):
        self.settings, self.loop = settings, asyncio.get_running_loop()
        self.hosts, self.stored = {}, MemoryFiles()
        self.writes = collections.defaultdict(list)
        self.loss, self.latency = 0.0, 0.02  # Of packets, and of the store.
        self.step, self.last_step, self.bad_step = 0, None, None
        self.slow_to_end = False  # The trainers go on after a SIGTERM.
        self.can_evacuate = self.can_upload = True
        self.stored_step, self.uploads = 0, 0  # The latter counts those that the launchers made.
        self.delivered, self.hook_seconds = [], 0.1  # The events that `--on-event` has got.
        self.is_stuck = False  # The trainers take no step.
        self.is_full = False  # The rendezvous directory takes no write.
        self.training = self._stepped = None  # The attempt that is taking steps.

    def add(self, *names, **how):
        return [Node(self, name, **how) for name in names]

    def __getitem__(self, name):
        return [node for node in self.hosts.values() if node.me.name == name][-1]

    async def train(self):
        """An attempt takes steps while all its hosts run it and reach each other."""
        while True:
            await asyncio.sleep(STEP_SECONDS)
            parts = collections.defaultdict(list)
            for node in self.hosts.values():
                if node.up and node.is_working:
                    parts[node.place.coordinator, node.side].append(node)
            whole = [nodes for nodes in parts.values() if len(nodes) == nodes[0].place.size]
            assert len(whole) <= 1, "two attempts are saving at once"
            self.training = whole[0] if whole and not whole[0][0].uploading else None
            if whole and not self.training:
                self._upload(whole[0])
            if self.training and not self.is_stuck:
                assert sorted(n.place.first for n in self.training) == list(range(len(whole[0])))
                self._take_step(self.training)

    def _take_step(self, nodes):
        if self.step + 1 == self.bad_step:
            return nodes[-1].fail("raised")
        self.step, self._stepped = self.step + 1, nodes[0].place.coordinator
        notices = [node.notice for node in nodes]
        ends = Notice.END in notices or set(notices) == {Notice.LEAVE}
        if is_stored := ends or (self.step == self.last_step and not any(notices)):
            self.stored_step = self.step
        for node in nodes:
            node.stepped(self.step)
            node.holds = not is_stored
            if is_stored or any(notices):
                evacuated = node.notice == Notice.LEAVE and self.can_evacuate and not ends
                node.finish(stopped=any(notices), parked=not is_stored, evacuated=evacuated)

    def _upload(self, nodes):
        if self.loop.time() - min(node.began for node in nodes) < UPLOAD_SECONDS:
            return
        if not self.can_upload:
            return nodes[0].fail("raised", 1)
        self.stored_step, self.uploads = self.step, self.uploads + 1
        for node in nodes:
            node.stepped(self.step)
            node.holds = False
            node.finish()

    async def until(self, condition, within=60):
        start = self.loop.time()
        while not condition():
            assert self.loop.time() - start < within, [(n.me.name, n.said) for n in self.some()]
            await asyncio.sleep(0.05)
        return self.loop.time() - start

    def some(self):
        return list(self.hosts.values())[:8]

    async def recovery(self, within=60):
        """The seconds until a later attempt has taken a step."""
        before = self._stepped
        return await self.until(lambda: self.training and self._stepped != before, within)

    async def ending(self, within=60):
        """The exit status of each host that is up."""
        nodes = [node for node in self.hosts.values() if node.up]
        await self.until(lambda: all(node.task.done() for node in nodes), within)
        return {node.me.name: node.task.result() for node in nodes}

    def seats(self):
        return [node.me.name for node in sorted(self.training, key=lambda node: node.place.first)]

    def _outside(self):
        return Files(self, mock.Mock(has_store=True, cost=Cost()))

    async def status(self):
        return await status_of(self._outside())

    async def ask(self, host=None):
        """`muster drain`, or without a host `muster restart`."""
        return await asyncio.wait_for(ask(self._outside(), host, lambda _: None), 60)


Cost = collections.Counter


class Files:
    """The world's store, as one host reaches it."""

    root = "memory"

    def __init__(self, world, node):
        self.world, self.node = world, node

    async def _request(self):
        self.node.cost["requests"] += 1
        await asyncio.sleep(self.world.latency * random.uniform(0.5, 1.5))
        if not (self.node.has_store and self.node.up):
            raise RendezvousError("the store is out of reach")

    async def read(self, path, length=None):
        await self._request()
        data = await self.world.stored.read(path, length)
        self.node.cost["bytes read"] += len(data or b"")
        return data

    async def write(self, path, data, *, once=False):
        await self._request()
        if self.world.is_full:
            raise RendezvousError("no space is left")
        if not await self.world.stored.write(path, data, once=once):
            return False
        self.world.writes[path].append(self.world.loop.time())
        await self._request()  # The answer may be lost, too.
        self.node.cost["requests"] -= 1
        return True

    async def names(self, directory):
        await self._request()
        return await self.world.stored.names(directory)

    async def delete(self, path):
        await self._request()
        await self.world.stored.delete(path)


class Node:
    """A host, with its launcher. It also stands in for the launcher's processes."""

    def __init__(self, world, name, key=b"key", settings=None, check=None):
        """Without a `key`, it takes the directory's. `check` says what is wrong, or is empty."""
        self.world, self.secret, self.settings = world, key, settings or world.settings
        self.me = Host(f"{random.getrandbits(64):016x}", name, f"{name}.{len(world.hosts)}", 1)
        self.up, self.side, self.has_store, self.deaf = True, 0, True, False
        self.said, self.cost, self.launcher = [], Cost(), None
        self.state, self.port, self.place, self.notice = "ready", 1000, None, Notice.NONE
        self.under_way = self.uploading = self.holds = False
        self.check, self.checks, self.spares_dropped = check, 0, 0
        self._marks, self._outcome, self._events = Marks(), Outcome(), []
        world.hosts[self.me] = self
        self.task = asyncio.create_task(self._run())

    async def _run(self):
        while True:
            with contextlib.suppress(Superseded):
                return await self._take_part()

    async def _take_part(self):
        files, say = Files(self.world, self), self.said.append
        keys = Keys(self.secret or await job_secret(files, 0), self.settings)
        self.key, log = keys.job, RendezvousLog(files, keys)
        entry = await join(log, self.settings, self.me, say)
        check = Check(None if self.check is None else self._probe, say, self._wake)
        herald = Herald(log, self.settings, self._on_event, say)
        parts = log, self, check, herald, self._send, say, Clock(self.world.loop.time)
        self.launcher = Launcher(self.settings, self.me, entry, *parts)
        try:
            status = await self.launcher.run()
            self.state = "ready"
            await herald.finish(self.launcher.end)
            return status
        finally:
            self.state, self.launcher = "ready", None
            check.close()

    async def _on_event(self, data):
        await asyncio.sleep(self.world.hook_seconds)
        if self.up:
            self.world.delivered.append(json.loads(data))
        return "", []

    def announce(self, event, **facts):
        self._events.append({"event": event, "message": event, **facts})

    def take_events(self):
        events, self._events = self._events, []
        return events

    def ask_for_hang_report(self, seconds):
        pass

    async def _probe(self):
        assert self.state == "ready", "a check would disturb the processes"
        self.checks += 1
        await asyncio.sleep(1)
        return self.check and "exited with status 1", [self.check]

    def _wake(self):
        if self.launcher:
            self.launcher.wake()

    def _send(self, host, envelope):
        data, other = seal(self.key, envelope), self.world.hosts[host]
        self.cost.update({"packets": 1, "bytes sent": len(data)})
        if self.up and other.side == self.side and random.random() >= self.world.loss:
            self.world.loop.call_later(random.uniform(0.0002, 0.003), other._receive, data)

    def _receive(self, data):
        if self.up and not self.deaf and self.launcher and not self.task.done():
            self.cost["packets received"] += 1
            if envelope := unseal(self.key, data, Envelope):
                self.launcher.receive(envelope)

    def vanish(self):
        self.up = False
        self.task.cancel()

    def signal(self, number=signal.SIGTERM):
        self.launcher.signal(number)

    @property
    def is_working(self):
        return self.state == "running" and not (self._outcome.cause or self._outcome.done)

    def fail(self, kind="killed", status=137, **how):
        now = time.time()
        cause = Cause(kind, f"{self.me.name} {kind}", now, now, status, self.place.first)
        self._outcome = replace(self._outcome, cause=cause, **how)
        self._wake()

    def finish(self, **how):
        self._outcome = replace(self._outcome, done=True, **how)
        self._wake()

    def stepped(self, step):
        now, first = time.time(), self._marks.stepped
        self._marks = Marks(stepped=first or now, caught_up=first or now, progressed=now, step=step)
        self.under_way = True

    def marks(self):
        return self._marks

    def outcome(self):
        return replace(self._outcome, holds=self.holds)

    def start(self, place, reached, last):
        assert self.state == "ready", "two attempts would share a host"
        self.state, self.place, self.began = "running", place, self.world.loop.time()
        self.port, self.uploading, self.notice = self.port + 1, False, Notice.NONE
        self._marks, self._outcome = Marks(step=self.world.step or None), Outcome()

    def upload(self, place):
        self.start(place, None, True)
        self.uploading = True

    def stop(self):
        def stopped():
            self.state = "ready"
            self._wake()

        if self.state == "running":
            self.state = "stopping"
            self.world.loop.call_later(random.uniform(0.01, 0.1), stopped)

    def drop_spare(self):
        self.spares_dropped += 1

    def stand_by(self, under_way):
        pass

    def send_signal(self, number, notice):
        if notice and self.is_working and not self.uploading:
            self._outcome = replace(self._outcome, stopped=True)
            self.notice = self.notice if self.world.slow_to_end else max(self.notice, notice)
