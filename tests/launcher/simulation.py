"""Real launchers in virtual time, on a made-up network, store and trainer."""

import asyncio
import collections
import contextlib
import random
import selectors
import time
from unittest import mock

from muster.launcher._agreement._files import MemoryFiles, RendezvousError
from muster.launcher._agreement._launcher import Launcher
from muster.launcher._agreement._log import RendezvousLog, join
from muster.launcher._records import Cause, Envelope, Host, Marks, Settings, seal, unseal
from muster.launcher._status import status_of
from muster.runtime._monitor import Clock

STEP_SECONDS = 0.1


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


class World:
    def __init__(self, settings):
        self.settings, self.loop = settings, asyncio.get_running_loop()
        self.hosts, self.stored = {}, MemoryFiles()
        self.writes = collections.defaultdict(list)
        self.loss, self.latency = 0.0, 0.02  # Of packets, and of the store.
        self.step, self.last_step, self.bad_step = 0, None, None
        self.slow_to_end = False  # The trainers go on after a SIGTERM.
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
                if node.up and node.state == "running" and not node.cause and not node.done:
                    parts[node.place.coordinator, node.side].append(node)
            whole = [nodes for nodes in parts.values() if len(nodes) == nodes[0].place.size]
            assert len(whole) <= 1, "two attempts are saving at once"
            self.training = whole[0] if whole else None
            if self.training:
                assert sorted(n.place.first for n in self.training) == list(range(len(whole[0])))
                self._take_step(self.training)

    def _take_step(self, nodes):
        if self.step + 1 == self.bad_step:
            return nodes[-1].fail("raised")
        self.step, self._stepped = self.step + 1, nodes[0].place.coordinator
        preempted = any(node.signalled for node in nodes)
        for node in nodes:
            node.stepped(self.step, last=preempted or self.step == self.last_step)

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

    async def status(self):
        return await status_of(Files(self, mock.Mock(has_store=True, cost=Cost())))


Cost = collections.Counter


class Files:
    """The world's store, as one host reaches it."""

    root = "memory"

    def __init__(self, world, node):
        self.world, self.node = world, node

    async def _request(self):
        self.node.cost["requests"] += 1
        await asyncio.sleep(self.world.latency * random.uniform(0.5, 1.5))
        if not self.node.has_store:
            raise RendezvousError("the store is out of reach")

    async def read(self, path, length=None):
        await self._request()
        data = await self.world.stored.read(path, length)
        self.node.cost["bytes read"] += len(data or b"")
        return data

    async def write(self, path, data, *, once=False):
        await self._request()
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

    def __init__(self, world, name, key=b"key", settings=None):
        self.world, self.key, self.settings = world, key, settings or world.settings
        self.me = Host(f"{random.getrandbits(64):016x}", name, f"{name}.{len(world.hosts)}", 1)
        self.up, self.side, self.has_store, self.deaf = True, 0, True, False
        self.said, self.cost, self.launcher = [], Cost(), None
        self.state, self.port, self.place, self.cause = "ready", 1000, None, None
        self.done = self.under_way = self.signalled = False
        self._marks = Marks()
        world.hosts[self.me] = self
        self.task = asyncio.create_task(self._run())

    async def _run(self):
        log = RendezvousLog(Files(self.world, self), self.key)
        entry = await join(log, self.settings, self.me, self.said.append)
        clock = Clock(self.world.loop.time)
        parts = log, self, self._send, self.said.append, clock
        self.launcher = Launcher(self.settings, self.me, entry, *parts)
        try:
            return await self.launcher.run()
        finally:
            self.state = "ready"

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

    def fail(self, kind="killed", status=137):
        now = time.time()
        self.cause = Cause(kind, f"{self.me.name} {kind}", now, now, status, self.place.first)
        self.launcher.wake()

    def stepped(self, step, last):
        now, first = time.time(), self._marks.stepped
        self._marks = Marks(stepped=first or now, caught_up=first or now, progressed=now, step=step)
        self.under_way, self.done = True, last

    def marks(self):
        return self._marks

    def start(self, place, reached, last):
        assert self.state == "ready", "two attempts would share a host"
        self.state, self.place, self.cause, self.done = "running", place, None, False
        self.port += 1
        self._marks = Marks(step=self.world.step or None)

    def stop(self):
        def stopped():
            self.state = "ready"
            with contextlib.suppress(AttributeError):
                self.launcher.wake()

        if self.state == "running":
            self.state = "stopping"
            self.world.loop.call_later(random.uniform(0.01, 0.1), stopped)

    def stand_by(self, under_way):
        pass

    def send_signal(self, number, ending):
        self.signalled |= ending and not self.world.slow_to_end
