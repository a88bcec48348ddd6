"""Kills a real job at random instants, hurts its hosts, permutes them, and restarts it.

python -m tests.checkpointing.chaos --rounds 200
"""

import argparse
import collections
import itertools
import json
import os
import pathlib
import random
import shutil
import signal
import tempfile
import time

import jax

from muster import runtime
from muster.runtime import _spawn
from tests.checkpointing import scenario as s
from tests.helpers import ONE_DEVICE, ROOT, until

PROCESSES = 4


def salted(step, salt, replicas):
    """Two rounds that save the same step save different bytes."""
    return s.state(step + 10_000 * salt, replicas) | {"salt": salt}


def report(*words):
    """In one write, so that a kill leaves no half line, and no other thread's log gets into it."""
    os.write(1, f"@ {' '.join(map(str, words))}\n".encode())


def train(root, salt, replicas, **settings):
    runtime.initialize()
    jax.devices()
    report("ready")
    manager = s.manager(pathlib.Path(root), every=7, max_to_keep=2, **settings)
    restored = manager.restore(salted(0, 0, replicas))
    last = 0
    if restored:
        last, saved_salt = restored.step, restored.state["salt"]
        s.assert_same(restored.state, salted(last, saved_salt, replicas))
        assert restored.process_state == s.position(last + saved_salt)
        report(
            "restored", saved_salt, last, restored.sources["peer"], restored.sources["persistent"]
        )
    else:
        report("restored", 0, 0, 0, 0)
    for step in itertools.count(last + 1):
        manager.save(step, salted(step, salt, replicas), process_state=s.position(step + salt))
        if step > last + 1:
            report("committed", salt, step - 1)


def launch_and_kill(rng, **settings):
    events, log = collections.defaultdict(list), []

    def on_line(process, line):
        log.append(f"[{process}] {line}")
        if line.startswith("@ "):
            kind, *numbers = line.split()[1:]
            events[kind].append(tuple(map(int, numbers)))

    arguments = ["-m", "tests.checkpointing.chaos", "--train", json.dumps(settings)]
    environment = {**ONE_DEVICE, "PYTHONPATH": str(ROOT)}
    victim = rng.randrange(PROCESSES)
    with _spawn.LocalJob(arguments, PROCESSES, on_line, environment) as job:
        # Mostly among the saves, but also while the manager opens and restores.
        stage = rng.choices(["ready", "restored", "committed"], [2, 2, 6])[0]
        until(lambda: events[stage] or any("Traceback" in line for line in log))
        time.sleep(rng.uniform(0, {"ready": 0.15, "restored": 0.08, "committed": 0.6}[stage]))
        assert not any("Traceback" in line for line in log), "\n".join(log)
        job.send_signal(signal.SIGKILL, victim)
        assert job.wait(60) == _spawn.Failure(victim, -signal.SIGKILL), "\n".join(log)
    return events, "\n".join(log)


def hurt(rng, directory):
    files = sorted(path for path in directory.rglob("*") if path.is_file() and path.stat().st_size)
    if rng.random() < 0.4 or not files:
        shutil.rmtree(directory, ignore_errors=True)
        return "wipes"
    for path in rng.sample(files, rng.randint(1, len(files))):
        data = bytearray(path.read_bytes())
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        how = rng.randrange(4)
        path.unlink() if how == 0 else path.write_bytes(
            data[: len(data) // 2] if how == 1 else data
        )
    return "damaged hosts"


def run(root, rounds, seed, copies, store=True):
    """Raises if a committed step is lost or a wrong byte restored. Returns what happened."""
    rng, tally = random.Random(seed), collections.Counter()
    floor, weakened = (0, 0), set()  # The newest known commit, and the hosts hurt since it.
    for salt in range(1, rounds + 1):
        hosts, replicas = rng.sample(range(PROCESSES), PROCESSES), rng.choice([1, 2, 4])
        events, log = launch_and_kill(
            rng,
            root=os.fspath(root),
            salt=salt,
            replicas=replicas,
            hosts=hosts,
            copies=copies,
            store=store,
            keep=1 + seed % 2,
        )
        restored = {event[:2] for event in events["restored"]}
        assert len(restored) <= 1, log
        for found in restored:
            assert found[0] >= floor[0] and found[1] >= floor[1], f"{floor} was lost:\n{log}"
        floor = max([floor, *restored, *events["committed"]])
        weakened = set() if events["committed"] else weakened
        for host in rng.sample(range(PROCESSES), rng.randint(0, copies - 1)):
            if floor > (0, 0) and len(weakened | {host}) < copies:
                weakened.add(host)
                tally[hurt(rng, s.host(root, host))] += 1
        tally.update(rounds=1, restores=len(restored), commits=len(set(events["committed"])))
        tally["restores with peers"] += any(event[2] for event in events["restored"])
    return dict(tally)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(**json.loads(args.train))
    for part, (copies, store) in enumerate([(2, True), (2, False), (3, True), (2, True)]):
        with tempfile.TemporaryDirectory() as directory:
            seed = 4 * args.seed + part
            result = run(pathlib.Path(directory), -(-args.rounds // 4), seed, copies, store)
            print(f"seed={seed} copies={copies} persistent={store}: {result}")
