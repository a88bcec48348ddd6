"""Routine events, with real launchers and trainers, on hosts that are network namespaces."""

import itertools
import json
import shutil
import time

from tests.helpers import until
from tests.launcher.rig import Rig, muster


def status(cli, root):
    return json.loads(cli("status", root / "my job é", "--json").stdout)


def stored(root):
    return sorted(int(path.name) for path in (root / "store").glob("[0-9]*"))


def hosts(seats):
    return [seat["host"] for seat in seats]


def after(rig, event, repeats=0):
    """Returns the first step of each process of the next attempt."""
    start = time.time()
    until(lambda: len(rig.of("step", start)) > 6)
    event()
    seats = rig.next_step(start)
    pids = {seat["pid"] for seat in seats}
    reached = max(step["step"] for step in rig.of("step") if step["pid"] not in pids)
    assert reached + 1 - repeats <= seats[0]["step"] <= reached + 1 + repeats
    return seats


def stand_by(rig, launch, *names, **variables):
    for name in names:
        rig.start(name, launch, **variables)
    until(lambda: all(rig.said(f"{name}: muster: standing by") for name in names))


def test_hosts_leave_one_after_another_and_no_step_is_repeated(tmp_path, cli):
    launch, job = muster(tmp_path, "--hosts", "1:3"), tmp_path / "my job é"
    with Rig(tmp_path) as rig:

        def leave(*names):
            for name in names:
                rig.launchers[name].terminate()
            assert rig.statuses(names) == [143] * len(names)
            for name in names:
                rig.vanish(name)

        def leave_and_die(name):
            rig.launchers[name].terminate()
            time.sleep(0.3)
            rig.vanish(name)

        for host in "abc":
            rig.start(host, launch)
        until(lambda: len(rig.of("restored")) == 3)
        stand_by(rig, launch, "d", "e")
        assert hosts(after(rig, lambda: leave("a"))) == ["d", "b", "c"]
        # These two have the only copies of some shards.
        assert hosts(after(rig, lambda: leave("b", "c"))) == ["d", "e"]

        stand_by(rig, launch, "f")
        waiting = {process.pid for host in "def" for process in rig.family(host)}
        seats = after(rig, lambda: cli("restart", job).check_returncode())
        assert hosts(seats) == ["d", "e", "f"] and not waiting & {seat["pid"] for seat in seats}

        assert hosts(after(rig, lambda: leave_and_die("d"), repeats=1)) == ["f", "e"]
        drained = []
        assert hosts(after(rig, lambda: drained.append(cli("drain", job, "f")))) == ["e"]
        assert "is training on 1 host(s)" in drained[0].stdout and rig.statuses("f") == [143]
        assert "has no host 'f'" in cli("drain", job, "f").stderr
        assert not stored(tmp_path) and not rig.of("published")

        stand_by(rig, launch, "g")  # The last host has nobody to leave its shards with.
        assert hosts(after(rig, lambda: leave("e"))) == ["g"] and stored(tmp_path)

        kinds = [restart["kind"] for restart in status(cli, tmp_path)["restarts"]]
        assert kinds == ["drained", "drained", "requested", "drained", "drained", "drained"]
        assert not rig.of("wrong") and not rig.said("Restart 1")


def test_a_job_outlives_outages_and_then_stores_its_step_resumes_and_frees_its_ram(tmp_path, cli):
    check = f"! cat '{tmp_path}'/$(hostname).unfit 2>/dev/null"
    flags = ["--hosts", "2", "--restarts", "100", "--check", check]
    launch, job = muster(tmp_path, *flags, "--patience", "25"), tmp_path / "my job é"
    variables = {"MUSTER_JOB_ID": "7", "LOCAL": json.dumps({"save_interval_steps": 2})}
    with Rig(tmp_path) as rig:
        for host in "ab":
            rig.start(host, launch, **variables)
        rig.next_step(0)

        shutil.rmtree(job, ignore_errors=True)
        stand_by(rig, launch, "c", **variables)
        rig.start("d", [*launch, "--lr=3"], **variables)
        assert rig.statuses("d") == [2]
        assert rig.said("argument 2 is absent, and this host's is '--lr=3'")

        (tmp_path / "b.unfit").write_text("GPU 3 is lost\n")
        assert hosts(after(rig, (tmp_path / "b.raise").touch, repeats=3)) == ["a", "c"]
        assert rig.said("b: muster: check: GPU 3 is lost")

        (tmp_path / "outage").touch()
        assert rig.statuses("abc", 180) == [1, 1, 1] and rig.said("the next attempt waits 1 s")
        last = max(step["step"] for step in rig.of("step"))
        (step,) = stored(tmp_path)
        assert last - 2 <= step <= last and rig.said(f"Step {step} is in the store")
        end = status(cli, tmp_path)
        times = [restart["time"] for restart in end["restarts"]]
        assert end["state"] == "failed" and end["seconds"] - times[1] > 25
        assert all(b > a for a, b in itertools.pairwise(times))

        (tmp_path / "outage").unlink()
        shutil.rmtree(tmp_path / "a" / "ram")
        shutil.rmtree(tmp_path / "c" / "ram")
        variables["MUSTER_JOB_ID"], start = "8", time.time()
        for host in "ac":
            rig.start(host, launch, **variables)
        assert rig.next_step(start)[0]["step"] == step + 1
        for host in "ac":
            rig.launchers[host].terminate()
        assert rig.statuses("ac") == [143, 143] and status(cli, tmp_path)["state"] == "preempted"

        last = max(step["step"] for step in rig.of("step", start))
        for host in "ac":
            rig.start(host, launch, STEPS=str(last + 3), **variables)
        assert rig.statuses("ac") == [0, 0] and stored(tmp_path)[-1] >= last + 2
        assert not [path for host in "ac" for path in (tmp_path / host).rglob("slot-*")]
        assert not rig.of("wrong")
