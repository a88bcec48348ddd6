"""The hub and a monitor of a large job, on a clock that the test moves."""

import asyncio
import contextlib
import json
import os
import time
from unittest import mock

import pytest

from muster.runtime._internal import identity_from, tls_context
from muster.runtime._monitor import _wire
from muster.runtime._monitor._hub import Hub
from muster.runtime._monitor._main import Monitor
from muster.runtime._monitor._progress import ProgressPage, new_page
from muster.runtime._monitor._verdict import Place, Timer, Verdict

IDENTITY = identity_from(b"this job")


class Link:
    def __init__(self, reader, writer):
        self._messages, self.writer = _wire.receive(reader), writer

    def send(self, kind, **fields):
        _wire.send(self.writer, kind, **fields)

    async def next(self, kind):
        async with asyncio.timeout(30):
            while (message := await anext(self._messages))["kind"] != kind:
                pass
        return message

    async def ping(self):
        self.send("ping")
        return await self.next("pong")


@contextlib.asynccontextmanager
async def hub_of(size, connected):
    clock = mock.Mock(return_value=0.0)
    hub, links = Hub(size, IDENTITY, clock), []
    port = await hub.listen("127.0.0.1")
    tls = tls_context(IDENTITY, is_server=False)
    for process in range(connected):
        links.append(link := Link(*await asyncio.open_connection("127.0.0.1", port, ssl=tls)))
        link.send("hello", process=process, host="node")
        await link.ping()
    yield clock, links
    hub.close()
    for link in links:
        link.writer.close()
    await asyncio.sleep(0.05)


def test_the_hub_hears_nobody_without_the_jobs_certificate():
    other = identity_from(b"another job")._replace(authority=IDENTITY.authority)

    async def main():
        hub = Hub(2, IDENTITY, time.monotonic)
        port = await hub.listen("127.0.0.1")
        for tls in (None, tls_context(other, is_server=False)):
            reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=tls)
            writer.write(_wire.encode("hello", process=1, host="node") + _wire.encode("ping"))
            async with asyncio.timeout(30):
                assert [message async for message in _wire.receive(reader)] == []
            writer.close()
        hub.close()

    asyncio.run(main())


def test_the_hub_waits_for_as_long_as_answers_keep_coming():
    async def main():
        async with hub_of(4, 4) as (clock, links):
            links[0].send("stalled")
            answers = {"timer": Timer(61, 60, 60, 999), "place": Place("node", "", 7, ["f"])}
            for kind, value in answers.items():
                question = (await links[0].next(kind))["question"]
                for link in links[:3]:
                    clock.return_value += 1.5
                    link.send("answer", question=question, value=value)
                    await links[3].ping()
                    await asyncio.sleep(0.05)  # The hub looks every 5 ms.
                clock.return_value += 2.5
            return Verdict(*(await links[0].next("verdict"))["value"]).report

    report = asyncio.run(main())
    assert "processes 0-2 (node) are at f" in report and "process 3 (node) does not" in report


@pytest.mark.parametrize(("size", "limit"), [(2, 8), (10_000, 16)])
def test_a_monitor_counts_as_missing_6_s_after_its_ping_was_due(size, limit):
    async def main():
        async with hub_of(size, 2) as (clock, links):
            for clock.return_value in (limit - 1, limit + 1):
                assert (await links[0].ping())["silence"] == (clock() > limit)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("size", "stalled", "pings"), [(4, False, 14), (10_000, False, 2), (10_000, True, 12)]
)
def test_a_large_job_pings_seldom_but_a_stalled_monitor_never_ends_for_it(size, stalled, pings):
    page, sent = new_page(), []
    progress_page, monitor = ProgressPage.of(page), Monitor(os.getpid(), page, -1, -1)
    os.close(page)
    progress_page.progressed, progress_page.end_after = time.monotonic(), float(stalled)
    monitor._job, monitor._clock = {"process": 1, "size": size}, lambda: tick / 8
    monitor._to_hub = mock.Mock(is_closing=lambda: False, write=sent.append)
    monitor._spawn = lambda _: pytest.fail("it has given up on the hub")
    for tick in range(8 * 30):
        before = len(sent)
        monitor._tick(tick / 8)
        if _wire.encode("ping") in sent[before:]:  # A hub that finds the stall excused only pongs.
            monitor._obey({"kind": "pong", "silence": False})
    assert [json.loads(line)["kind"] for line in sent].count("ping") == pings
    assert not progress_page.incomplete
