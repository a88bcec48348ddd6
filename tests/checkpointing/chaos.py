"""Kills, pauses, replaces or just ends a real job, hurts its hosts, permutes them, and restarts it.

python -m tests.checkpointing.chaos --rounds 500
"""

import argparse
import collections
import contextlib
import json
import os
import pathlib
import random
import shutil
import signal
import tempfile
import time

from tests.checkpointing import scenario as s
from tests.checkpointing.chaos_job import MILESTONES, PROCESSES, SALT_STRIDE
from tests.helpers import ONE_DEVICE, ROOT, LocalJob, until

WEIGHTS = {"kills": 5, "pauses": 2, "exits": 2, "takeovers": 2}


class Job(LocalJob):
    def __init__(self, **settings):
        self.events, self.lines, self.salt = collections.defaultdict(list), [], settings["salt"]
        arguments = ["-m", "tests.checkpointing.chaos_job", json.dumps(settings)]
        super().__init__(arguments, 1, self.on_line, {**ONE_DEVICE, "PYTHONPATH": str(ROOT)})

    def on_line(self, _, line):
        self.lines += filter(None, [line])
        if line.startswith("@ "):
            kind, *numbers = line.split()[1:]
            self.events[kind].append(tuple(map(int, numbers)))

    @property
    def log(self):
        return "\n".join(self.lines)

    @property
    def pids(self):
        return [pid for (pid,) in self.events["started"] if pid not in dict(self.events["ended"])]

    def await_event(self, kind, count=1):
        with contextlib.suppress(AssertionError):
            until(lambda: len(self.events[kind]) >= count or "Traceback" in self.log)
        assert len(self.events[kind]) >= count and "Traceback" not in self.log, self.log

    def await_any_instant(self, rng):
        """Mostly among the saves, but also while the manager opens and restores."""
        stage = rng.choices(["ready", "restored", "committed"], [2, 2, 6])[0]
        self.await_event(stage)
        time.sleep(rng.uniform(0, {"ready": 0.15, "restored": 0.08, "committed": 0.6}[stage]))

    def signal(self, number, pids):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def stop(self, pids):
        def stopped(pid):
            with contextlib.suppress(OSError):
                threads = pathlib.Path(f"/proc/{pid}/task").glob("*/stat")
                return all(t.read_text().rpartition(") ")[2][0] in "TZ" for t in threads)
            return pid not in self.pids

        self.signal(signal.SIGSTOP, pids)
        until(lambda: all(map(stopped, pids)))

    def kill(self, rng):
        """One process dies, and a launcher ends the others a moment later."""
        assert "Traceback" not in self.log and not self.events["ended"], self.log
        self.signal(signal.SIGKILL, [rng.choice(self.pids)])
        time.sleep(0.03)
        self.signal(signal.SIGKILL, self.pids)
        until(lambda: not self.pids)

    def await_exit(self):
        """Returns whether it has failed. All its processes must say the same."""
        self.await_event("ended", PROCESSES)
        statuses = {status for _, status in self.events["ended"]}
        assert statuses in ({0}, {1}), self.log
        return statuses == {1}


def hurt(rng, directory, stale):
    files = sorted(path for path in directory.rglob("*") if path.is_file() and path.stat().st_size)
    if rng.random() < 0.4 or not files:
        shutil.rmtree(directory, ignore_errors=True)
        if stale.exists() and rng.random() < 0.5:
            stale.rename(directory)
            return "hosts swapped for a replaced job's"
        return "wipes"
    for path in rng.sample(files, rng.randint(1, len(files))):
        data = bytearray(path.read_bytes())
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        how = rng.randrange(4)
        path.unlink() if how == 0 else path.write_bytes(
            data[: len(data) // 2] if how == 1 else data
        )
    return "damaged hosts"


class Chaos:
    """A save is known by (salt, step), where each job has a higher salt than the last."""

    def __init__(self, root, seed, copies, store, parity):
        self.root, self.rng, self.tally = root, random.Random(seed), collections.Counter()
        self.settings = {"copies": copies, "store": store, "keep": 1 + seed % 2, "parity": parity}
        self.salt = 0
        self.floor, self.weakened = (0, 0), set()  # The newest commit, and the hosts hurt since.
        self.milestones = set()  # Those that have been seen in the store.

    def start(self, first_host=0, steps=None):
        self.salt += 1
        return Job(
            root=os.fspath(self.root),
            salt=self.salt,
            steps=steps,
            replicas=self.rng.choice([1, 2, 4]),
            hosts=self.rng.sample(range(first_host, first_host + PROCESSES), PROCESSES),
            **self.settings,
        )

    def stored(self, published=False):
        found = s.stored_values(self.root / "store")
        return {divmod(v, SALT_STRIDE) for p, v in found.items() if p.isdigit() or not published}

    def account(self, job):
        restored, commits = {event[:2] for event in job.events["restored"]}, job.events["committed"]
        assert len(restored) <= 1, job.log
        for salt, step in restored:
            assert salt >= self.floor[0] and step >= self.floor[1], f"{self.floor} lost\n{job.log}"
        self.floor = max([self.floor, *restored, *commits])
        self.weakened = set() if commits else self.weakened
        self.tally.update(restores=len(restored), commits=len(set(commits)))
        self.tally["restores with peers"] += any(event[2] for event in job.events["restored"])

    def account_for_exit(self, job, steps):
        assert not job.await_exit(), job.log
        self.account(job)
        first = job.events["restored"][0][1] + 1
        self.floor, self.weakened = (job.salt, first + steps - 1), set()
        if self.settings["store"]:
            owed = {(job.salt, n) for n in range(first, first + steps) if n % MILESTONES == 0}
            assert {self.floor, *owed} <= self.stored(published=True), job.log

    def kills(self):
        with self.start() as job:
            job.await_any_instant(self.rng)
            job.kill(self.rng)
        self.account(job)

    def pauses(self):
        """Some processes stop for a while. The job must then go on."""
        with self.start() as job:
            job.await_any_instant(self.rng)
            job.stop(self.rng.sample(job.pids, self.rng.randint(1, PROCESSES)))
            time.sleep(self.rng.choice([0.05, 0.3, 1.2]))
            job.signal(signal.SIGCONT, job.pids)
            job.await_event("committed", len(job.events["committed"]) + 3 * PROCESSES)
            job.kill(self.rng)
        self.account(job)

    def exits(self):
        """The script ends without `close`. After that, the store alone must be enough."""
        with self.start(steps=(steps := self.rng.randint(1, 25))) as job:
            self.account_for_exit(job, steps)
        if self.settings["store"] and self.rng.random() < 0.5:
            self.tally["wipes of every host"] += 1
            for host in range(PROCESSES):
                shutil.rmtree(s.host(self.root, host))

    def takeovers(self):
        """A stopped job is replaced on other hosts. It wakes while its successor saves."""
        rng = self.rng
        with self.start(steps=(steps := rng.randint(3, 25))) as old:
            old.await_event("committed", rng.randint(1, PROCESSES * (steps - 1)))
            time.sleep(rng.uniform(0, 0.05))
            old.stop(old.pids)
            self.account(old)
            before, self.floor = self.stored(), max(self.stored(published=True), default=(0, 0))
            with self.start(PROCESSES, steps := rng.randint(3, 25)) as new:
                new.await_event("committed", rng.randint(1, PROCESSES * (steps - 1)))
                old.signal(signal.SIGCONT, old.pids)
                # It fails if it was replaced before it had stored its last step.
                assert old.await_exit() == ("cannot raise this" in old.log), old.log
                self.account_for_exit(new, steps)
        added = self.stored() - before
        assert all(salt != old.salt for salt, _ in added), f"{added}\n{old.log}"
        self.tally["uploads refused to a replaced job"] += "Another job has started" in old.log
        for host in range(PROCESSES):
            shutil.rmtree(stale := self.root / f"stale-{host}", ignore_errors=True)
            s.host(self.root, host).rename(stale)
            s.host(self.root, PROCESSES + host).rename(s.host(self.root, host))

    def play(self, kind):
        rng, copies = self.rng, self.settings["copies"]
        getattr(self, kind)()
        self.tally.update([kind, "rounds"])
        assert self.milestones <= self.stored(), "a milestone was deleted"
        self.milestones |= {save for save in self.stored(True) if save[1] % MILESTONES == 0}
        for host in rng.sample(range(PROCESSES), rng.randint(0, copies - 1)):
            if self.floor > (0, 0) and len(self.weakened | {host}) < copies:
                self.weakened.add(host)
                self.tally[hurt(rng, s.host(self.root, host), self.root / f"stale-{host}")] += 1


def run(root, rounds, seed, copies, store=True, parity=None):
    """Raises if a committed step is lost or a wrong byte restored. Returns what happened."""
    chaos = Chaos(root, seed, copies, store, parity)
    kinds = [kind for kind in WEIGHTS if store or kind != "takeovers"]
    further = chaos.rng.choices(kinds, [WEIGHTS[kind] for kind in kinds], k=rounds)
    for number, kind in enumerate([*kinds, *further][:rounds]):
        try:
            chaos.play(kind)
        except BaseException as error:
            error.add_note(f"seed {seed}, round {number}: {kind}")
            raise
    return chaos.tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    total = collections.Counter()
    kinds = [(2, True, None), (2, False, None), (3, True, None), (2, True, 4)]
    for part, (copies, store, parity) in enumerate(kinds):
        with tempfile.TemporaryDirectory() as directory:
            seed = 4 * args.seed + part
            total += run(pathlib.Path(directory), -(-args.rounds // 4), seed, copies, store, parity)
            print(f"With {seed=} {copies=} {store=} {parity=}: {dict(total)}", flush=True)
