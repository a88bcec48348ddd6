"""A month's faults in an hour, on hosts that are network namespaces. It needs root.

python -m benchmarks.soak [--faults 468] [--runs 4] [--seed 0] [--keep DIR] [--figure FILE]

Every second run may shrink and grow. See docs/benchmarks.md.
"""

import argparse
import collections
import contextlib
import ctypes
import itertools
import json
import pathlib
import random
import re
import shlex
import shutil
import statistics
import sys
import time

import numpy as np

from benchmarks import common, soak_report, soak_trainer
from muster import testing
from muster.launcher._internal import read_status
from tests.helpers import MUSTER, command, until
from tests.launcher import rig as rigs

HOSTS, HANG_TIMEOUT, PATIENCE = 4, 5, 90
# How often each kind is drawn, and the alert that it must raise.
KINDS = {
    "kill": (11, "restarted"),
    "lost host": (8, "restarted"),
    "drain": (7, "drained"),
    "hang": (3, "restarted"),
    "partition": (3, "restarted"),
    "damaged slots": (4, "restarted"),
    "data outage": (2, "restarted"),
    "store outage": (5, None),
    "NaN": (27, "rolled_back"),
    "bad batch": (19, "skipped"),
    "poison batch": (2, "skipped"),
    "corrupt replica": (7, "rolled_back"),
    "slow host": (1, "straggler"),
    "shrink": (6, "restarted"),
    "grow": (0, "restarted"),
}
ORDERED = "hang", "NaN", "bad batch", "poison batch", "corrupt replica"
# What may strike during the recovery from each. Two lost hosts at once cost the steps since the
# last upload, as documented, and would only measure that interval.
SECONDS = {
    "kill": ["kill", "lost host", "drain", "store outage"],
    "lost host": ["kill", "drain", "store outage"],
    "drain": ["kill", "store outage"],
    "partition": ["kill"],
    "NaN": ["kill", "drain", "store outage"],
    "bad batch": ["kill", "lost host", "store outage"],
    "corrupt replica": ["kill"],
}
XLA = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}


class Soak:
    def __init__(self, rig, seed, resizes):
        self.rig, self.root, self.dice, self.resizes = rig, rig.root, random.Random(seed), resizes
        self.names = (f"host{number}" for number in itertools.count())
        self.faults, self.usage, self.size = [], [], HOSTS
        for folder in ("faults", "filer"):
            (self.root / folder).mkdir()
        (self.root / "down").touch()
        (self.root / "alerts").touch()
        (self.root / "steps").write_text(str(10**9))
        shutil.copy(random.__file__, self.root / "text")
        flags = ["--hosts=3:4", "--grow"] if resizes else ["--hosts=4"]
        flags += ["--restarts=100000", f"--hang-timeout={HANG_TIMEOUT}"]
        flags += ["--on-event", f"cat >> {shlex.quote(str(self.root / 'alerts'))}"]
        self.launch = rigs.muster(self.root, *flags, script=[soak_trainer.__file__, self.root])
        self.job = self.launch[self.launch.index("--rendezvous") + 1]
        self.supply(HOSTS)
        self.await_steps(0)
        self.supply(HOSTS + 1)
        self.witness = self.seats()[HOSTS - 1]["host"]  # It is spared, so that a leak would show.

    def alive(self):
        return [host for host, launcher in self.rig.launchers.items() if launcher.poll() is None]

    def supply(self, count):
        """The scheduler's part: it replaces the hosts that have gone."""
        for _ in range(count - len(self.alive())):
            self.rig.start(next(self.names), self.launch, **XLA)

    def seats(self):
        return {event["process"]: event for event in self.rig.of("started")}

    def alerts(self, kind=None, since=0):
        lines = (self.root / "alerts").read_text().split("\n")[:-1]
        return [
            a for a in map(json.loads, lines) if kind in (None, a["event"]) and a["time"] > since
        ]

    def highest(self):
        return max((event["step"] for event in self.rig.of("step")), default=-1)

    def await_steps(self, since, count=3):
        """Until one attempt of the right size has made new steps. Returns the last."""
        goal = self.highest() + count

        def step():
            self.check_running()
            steps = self.rig.of("step", since)[-count:]
            is_steady = len(steps) == count and len({event["pid"] for event in steps}) == 1
            is_there = is_steady and steps[-1]["step"] >= goal and steps[-1]["size"] == self.size
            return is_there and steps[-1]

        return until(step, PATIENCE)

    def check_running(self):
        assert not (ends := [a for a in self.alerts() if a["event"] in ("gave_up", "preempted")]), (
            ends
        )
        self.supply(HOSTS + 1 if self.size == HOSTS and self.faults else 0)
        time.sleep(0.05)

    def victim(self):
        seats = [seat for number, seat in self.seats().items() if number < self.size]
        return self.dice.choice([seat for seat in seats if seat["host"] != self.witness])

    def kill(self, seat):
        for process in self.rig.family(seat["host"]):
            if process.pid == seat["pid"]:
                process.kill()

    def swap_store(self):
        """In one step, a file takes the place of the store's parent, or gives it back."""
        paths = bytes(self.root / "filer"), bytes(self.root / "down")
        assert not ctypes.CDLL(None).renameat2(-100, paths[0], -100, paths[1], 2)

    def throw(self, kind, seat, mending):
        """`mending` gets whatever ends the fault. Returns how many seconds it lasts."""
        root, rig, host = self.root, self.rig, seat["host"]
        if kind in ORDERED:
            (root / "order").write_text(kind)
            order = (root / "order").rename(root / f"order-{seat['process']}")
            until(lambda: not order.exists(), PATIENCE)
        elif kind in ("kill", "damaged slots"):
            self.kill(seat)
            if kind == "damaged slots":
                testing.damage_file(root / host / "ram")
        elif kind == "lost host":
            rig.vanish(host)
        elif kind == "drain":
            rig.launchers[host].terminate()
        elif kind == "shrink":
            self.size, seated = HOSTS - 1, {seat["host"] for seat in self.seats().values()}
            for name in [*(set(self.alive()) - seated), host]:
                rig.vanish(name)
        elif kind == "grow":
            self.size = HOSTS
        elif kind == "partition":
            rig.network.plug(host, "other")
            mending.callback(rig.network.plug, host, "main")
            return 5
        elif kind == "data outage":
            mending.callback((root / "text").rename(root / "gone").rename, root / "text")
            return 3
        elif kind == "store outage":
            self.swap_store()
            mending.callback(self.swap_store)
            return 2
        elif kind == "slow host":
            (slow := root / f"slow-{seat['process']}").touch()
            mending.callback(slow.unlink)
            since = time.time()
            until(lambda: self.alerts("straggler", since), PATIENCE)
        return 0

    def suffer(self, kind, overlaps):
        """Throws a fault, and perhaps a second, and waits until the job is past them."""
        start, before = time.time(), self.rig.of("step")[-1]
        kinds = [kind, *([self.dice.choice(SECONDS[kind])] if overlaps and kind in SECONDS else [])]
        print(len(self.faults) + 1, *kinds, end=" ", file=sys.stderr, flush=True)
        with contextlib.ExitStack() as mending:
            end = start + self.throw(kind, self.victim(), mending)
            if kinds[1:]:
                if kind not in ORDERED:
                    until(lambda: len(self.rig.of("started", start)) >= self.size, PATIENCE)
                time.sleep(self.dice.uniform(0, 0.3 if kind in ORDERED else 1))
                end = max(end, time.time() + self.throw(kinds[1], self.victim(), mending))
            time.sleep(max(0, end - time.time()))
        # A death wipes a transient fault out, perhaps before anyone has seen it.
        is_wiped = kind in ("NaN", "corrupt replica") and bool(kinds[1:])
        for alert in filter(None, (KINDS[name][1] for name in kinds[is_wiped:])):
            until(lambda alert=alert: self.check_running() or self.alerts(alert, start), PATIENCE)
        after = self.await_steps(time.time())
        span = {"seconds": after["time"] - before["time"], "steps": after["step"] - before["step"]}
        self.faults.append({"kinds": kinds, "time": start, "step": before["step"], **span})
        print(f"{span['seconds']:.1f} s", after["step"], file=sys.stderr)

    def suffer_at_an_upload(self):
        """An outage of the store matters most when a step is due."""
        start = time.time()
        self.swap_store()
        until(lambda: self.check_running() or self.alerts("upload_failed", start), PATIENCE)
        self.swap_store()
        until(lambda: self.check_running() or self.alerts("upload_resumed", start), PATIENCE)

    def run(self, count):
        kinds = [kind for kind in KINDS if self.resizes or kind not in ("shrink", "grow")]
        deck, uploads = [], 0
        while sum(len(fault["kinds"]) for fault in self.faults) < count:
            if not deck:
                deck = [kind for kind in kinds for _ in range(KINDS[kind][0])]
                self.dice.shuffle(deck)
            self.suffer("grow" if self.size < HOSTS else deck.pop(), self.dice.random() < 0.2)
            self.tidy()
            if (self.highest() + 60) // 1000 > uploads and self.size == HOSTS:
                uploads += 1
                if self.highest() < 1000 * uploads - 5:
                    self.suffer_at_an_upload()
        if self.size < HOSTS:
            self.suffer("grow", False)
        if count and not uploads and self.resizes:  # Such a job has no clean run to wait for.
            until(lambda: self.check_running() or self.highest() > 980, 5 * PATIENCE)
            self.suffer_at_an_upload()

    def tidy(self):
        """Takes the hosts away that the job has set aside, and measures the witness."""
        for host in set(read_status(str(self.job)).set_aside) & set(self.alive()):
            if host not in {self.witness, *(seat["host"] for seat in self.seats().values())}:
                self.rig.vanish(host)
        launcher, *children = self.rig.family(self.witness)
        sizes = []
        # A host's share depends on its seat, so the disk is that of all the hosts.
        for path in (path for host in self.alive() for path in (self.root / host).rglob("*")):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(512 * path.lstat().st_blocks)
        self.usage.append(
            {
                "launcher's MiB": launcher.memory_info().rss / common.MIB,
                "descriptors": launcher.num_fds(),
                "threads": launcher.num_threads(),
                "processes": len(children),
                "disk MiB": sum(sizes) / common.MIB,
            }
        )

    def finish(self):
        """The new code that `muster restart` brings in has an end."""
        (self.root / "steps").write_text("0")
        restart = command(*MUSTER, "restart", self.job)
        assert restart.returncode == 0, restart.stderr
        assert set(self.rig.statuses(self.alive(), PATIENCE)) == {0}
        return int((self.root / "steps-made").read_text())


def check(soak, steps):
    root, status = soak.root, read_status(str(soak.job))
    assert status.state == "finished" and status.step == steps - 1, status.message
    alerts = collections.Counter((a["event"], a["time"]) for a in soak.alerts())
    assert set(alerts) == {(event["event"], event["time"]) for event in status.events}

    found = dict(np.load(root / "soaked.npz"))
    # A second death can come just while the batch of the first is on trial, which convicts it.
    twice = {f["step"] + n for f in soak.faults if f["kinds"][1:] for n in range(-1, 4)}
    for alert in soak.alerts("skipped"):
        batch = re.search(r"failed twice .* batch (\d+),", alert["message"])
        if batch and alert["step"] in twice and not any(root.glob(f"faults/{batch[1]}-*")):
            (root / "faults" / f"{batch[1]}-struck").touch()
    bad = sorted({int(path.name.split("-")[0]) for path in (root / "faults").iterdir()})
    assert found["skipped"].tolist() == bad, set(found["skipped"].tolist()) ^ set(bad)
    once = [
        batch < steps + len(bad) and batch not in bad for batch in range(soak_trainer.MOST_BATCHES)
    ]
    assert (found["seen"] == np.tile(once, soak_trainer.ROWS)).all()
    if not soak.resizes:
        clean = [*MUSTER, "run", f"-n{HOSTS}", soak_trainer.__file__, root, "clean"]
        assert command(*clean, timeout=1800, **XLA).returncode == 0
        assert all(
            x.tobytes() == found[n].tobytes() for n, x in np.load(root / "clean.npz").items()
        )

    # The fallback steps have filled their slots by step 200.
    settled = [use for use, f in zip(soak.usage, soak.faults, strict=False) if f["step"] > 200]
    third, usage = len(settled) // 3, {}
    for name in settled[0] if third else ():
        early, late = ([use[name] for use in part] for part in (settled[:third], settled[-third:]))
        usage[name] = statistics.median(early), statistics.median(late)
        assert statistics.median(late) <= 1.1 * max(early), (name, early, late)
    struck = len(list(root.glob("faults/*-struck")))
    repeated = alerts.total() - len(alerts)
    return {"alerts": len(alerts), "repeated alerts": repeated, "usage": usage, "struck": struck}


def run(count, seed, resizes, script=None):
    """`script` gives the faults, each with whether a second overlaps it, in place of the dice."""
    with common.ram_directory() as root, rigs.Rig(root) as rig:
        soak = Soak(rig, seed, resizes)
        for kind, overlaps in script or ():
            soak.suffer(kind, overlaps)
            soak.tidy()
        soak.run(count)
        steps = soak.finish()
        points = [(event["time"], event["step"], event["loss"]) for event in rig.of("step")]
        facts = {"faults": soak.faults, "steps": points, "resizes": resizes}
        return facts | check(soak, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=468)
    parser.add_argument("--runs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=pathlib.Path, help="runs that have passed go on from here")
    parser.add_argument("--figure")
    args, runs = parser.parse_args(), []
    common.print_machine()
    for seed in range(args.seed, args.seed + args.runs):
        kept = args.keep and args.keep / f"{seed}.json"
        if kept and kept.exists():
            runs.append(json.loads(kept.read_text()))
            continue
        runs.append(run(-(-args.faults // args.runs), seed, resizes=seed % 2 == 1))
        if kept:
            kept.write_text(json.dumps(runs[-1]))
    soak_report.print_tables(runs, list(KINDS), HANG_TIMEOUT)
    if args.figure:
        soak_report.draw(runs, list(KINDS), args.figure)


if __name__ == "__main__":
    main()
