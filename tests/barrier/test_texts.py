"""The names of waits, and the reports on large jobs."""

import random

import pytest

from muster.barrier import _naming, _report
from muster.runtime._monitor import _verdict
from muster.runtime._monitor._verdict import Place, Timer

pytestmark = pytest.mark.compat


def test_different_texts_never_collide():
    rng = random.Random(0)
    parts = ["a", "/", "//", "", " ", "é", "e\u0301", "\0", "#1", '"', "\ud800"]

    def text():
        return "".join(rng.choices(parts, k=rng.randrange(3)))

    names = {
        _naming.Name(
            tuple(text() for _ in range(rng.randrange(3))), text(), rng.random() < 0.5, None
        )
        for _ in range(5000)
    }
    assert len({name.key() for name in names}) == len(names)


def test_call_site_ignores_the_path_and_tells_calls_on_one_line_apart():
    def sites(path, padding):
        source = "\n" * padding + "def f(site): return site(), site()"
        namespace = {"__name__": "trainer"}
        exec(compile(source, path, "exec"), namespace)
        return [site.identity for site in namespace["f"](lambda: _naming.call_site(1, depth=1))]

    here, there = sites("/opt/a/trainer.py", 0), sites("/home/b/trainer.py", 5)
    assert here == there
    assert here[0] != here[1]


def test_the_message_stays_short_for_a_thousand_processes():
    def status(frame, host):
        return {"host": host, "waits": [], "frames": [frame], "may_arrive": False}

    statuses = {p: status("data.py:31 in next_batch", f"node-{p}") for p in range(900)}
    statuses |= {p: status(f"other.py:{p} in f", "\x1b[31m") for p in range(900, 999)}
    places = _report.locate("", range(1000), statuses, {}, {999: "node-999"})
    message = _report.describe(places)
    assert len(message) < 1500 and "\x1b" not in message
    assert "process 999 (node-999) does not answer" in message
    assert (
        "processes 0-899 (node-0, node-1, node-2, 897 more hosts) are not at a barrier" in message
    )


def test_a_report_is_short_and_starts_with_the_odd_process_however_large_the_job():
    rng = random.Random(0)
    for _ in range(50):
        size = rng.randrange(3, 2000)
        places = {p: Place(f"node{p // 8}", "", 9, ["a.py:1 in step"]) for p in range(size)}
        odd = rng.randrange(size)
        places[odd] = places[odd]._replace(frames=["data.py:2 in load\x1b[2J"], step=8)
        verdict = _verdict.verdict(Timer(5, 5, 5, 99), places)
        lines = verdict.report.splitlines()
        assert verdict.culprit == odd and lines[1].startswith(f"  process {odd} (node{odd // 8})")
        assert len(lines) == 3 and len(verdict.report) < 300 and "\x1b" not in verdict.report
