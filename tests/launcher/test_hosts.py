"""`muster run --hosts`, with real launchers and trainers, on hosts that are network namespaces."""

import json
import os
import signal
import time

import pytest

from tests.helpers import gone, until
from tests.launcher.rig import Rig, muster


def test_one_job_survives_every_kind_of_fault_and_then_a_preemption(tmp_path, cli):
    def status(*options):
        return json.loads(cli("status", f"{tmp_path}/my job é/", "--json", *options).stdout)

    launch = muster(tmp_path, "--hosts", "2:3", "--restarts", "9", "--hang-timeout", "5", "--grow")
    with Rig(tmp_path) as rig:

        def after(fault):
            """Returns the first step of each process of the next attempt."""
            start = time.time()
            until(lambda: len(rig.of("step", start)) > 12)
            before = {p.pid for host in rig.launchers for p in rig.family(host)}
            fault()
            seats = rig.next_step(start)
            reached = max(e["step"] for e in rig.of("step") if e["time"] < seats[0]["time"] - 0.5)
            assert reached - 1 <= seats[0]["step"] <= reached + 2
            return seats, {seat["pid"] for seat in seats} <= before

        def hosts(seats):
            return [seat["host"] for seat in seats]

        for host in "abcd":
            rig.start(host, launch)
        seats = rig.next_step(0)
        first, (standby,) = hosts(seats), set("abcd") - set(hosts(seats))
        until(lambda: rig.said(f"{standby}: muster: standing by"))

        seats, from_spares = after(lambda: os.kill(seats[1]["pid"], signal.SIGKILL))
        assert hosts(seats) == first and from_spares

        seats, from_spares = after(lambda: rig.vanish(first[0]))
        assert hosts(seats) == [standby, *first[1:]] and from_spares

        seats, _ = after((tmp_path / f"{first[2]}.hang").touch)
        assert rig.said(f"process 2 ({first[2]}) is at trainer.py:") and rig.said("in next_batch")

        seats, _ = after(lambda: rig.network.plug(standby, "other"))  # A partition.
        assert hosts(seats) == [first[2], first[1]]
        until(lambda: len(rig.said(f"{standby}: muster: host {standby} was lost")) == 1)
        seats, _ = after(lambda: rig.network.plug(standby, "main"))
        assert hosts(seats) == [first[2], first[1], standby]

        seats, _ = after((tmp_path / f"{standby}.raise").touch)
        rig.start("e", launch)
        live = until(lambda: (found := status())["standbys"] and found)
        assert (live["state"], live["hosts"], live["standbys"]) == ("running", hosts(seats), ["e"])
        assert live["step"] >= seats[0]["step"]

        family = [process for host in rig.launchers for process in rig.family(host)]
        for host in ["e", *hosts(seats)]:
            rig.launchers[host].terminate()
        assert rig.statuses([*hosts(seats), "e"]) == [143] * 4
        until(lambda: all(gone(process.pid) for process in family))
        last = max(event["step"] for event in rig.of("step"))
        assert (tmp_path / "store" / str(last)).is_dir() and not rig.of("wrong")
        assert {event["attempt"] for event in rig.of("restored")} == set("0123456")

        end = status("--figure", tmp_path / "run.png")
        assert (end["state"], end["exit_status"], end["step"]) == ("preempted", 143, last)
        assert [(restart["kind"], restart["host"]) for restart in end["restarts"]] == [
            ("killed", first[1]),
            ("lost", first[0]),
            ("hang", first[2]),
            ("lost", standby),
            ("grow", None),
            ("raised", standby),
        ]
        assert "ValueError: bad batch" in end["restarts"][-1]["cause"]
        lost = [restart["seconds_lost"] for restart in end["restarts"]]
        assert lost[1]["noticing"] >= 2.9 and lost[2]["noticing"] >= 4.9
        assert all(part["starting"] > 0 and part["restoring"] > 0 for part in lost)
        wasted = end["first_start_seconds"] + sum(sum(part.values()) for part in lost)
        wasted += end["seconds"] - end["steps"][-1][0]  # The last upload.
        assert end["useful_share"] == pytest.approx(1 - wasted / end["seconds"], abs=0.001)
        assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
        table = cli("status", tmp_path / "my job é").stdout
        assert f"State: preempted, at step {last}" in table and f"host {first[0]} was lost" in table
