"""How the costs grow with bytes, leaves, saves and hosts. See docs/benchmarks.md.

python -m benchmarks.growth [size] [flat] [hosts] [votes]
"""

import argparse
import collections
import functools
import statistics
import threading
import time

import jax
import psutil

from benchmarks import common
from benchmarks.common import MIB, ms, timed
from benchmarks.systems import open_system
from muster import barrier
from muster.checkpointing import _history, _layout
from muster.checkpointing._peers import _tree
from muster.checkpointing._peers._transport import Client, Pass, Server
from muster.checkpointing._session import _survey
from muster.runtime import _jax
from muster.runtime._internal import identity_from
from tests.barrier import simulation
from tests.checkpointing import large_job


def private_memory():
    """Resident bytes, less those of files, which is what the slots are."""
    info = psutil.Process().memory_info()
    return info.rss - info.shared


def with_peak(action):
    """The result, and the most private memory that it took."""
    samples, done = [private_memory()], threading.Event()

    def watch():
        while not done.wait(0.005):
            samples.append(private_memory())

    threading.Thread(target=watch).start()
    result = action()
    done.set()
    return result, max(*samples, private_memory()) - samples[0]


def measure_size(root, shapes):
    target = common.abstract(shapes, 2)
    # The first step compiles, which takes more memory than any save.
    state = jax.block_until_ready(common.train_step(common.make(target, -1)))
    system = open_system("Muster", root, target, max_to_keep=1)

    def save(step):
        nonlocal state
        state = jax.block_until_ready(common.train_step(state))
        return timed(lambda: (system.save(step, state), system.wait()))[0]

    seconds, save_peak = with_peak(lambda: list(map(save, range(1, 8))))
    (restore, (_, restored)), restore_peak = with_peak(lambda: timed(system.restore))
    assert common.is_step(restored, 7)
    barrier.wait()
    files = len(list((root / "host-0").rglob("slot-*")))
    result = {"commit": statistics.median(seconds[3:]), "restore": restore, "files": files}
    return result | {"save peak": save_peak / MIB, "restore peak": restore_peak / MIB}


def size(_):
    rows = []
    for leaves, mebibytes in [
        (32, 205),
        (32, 1024),
        (32, 2048),
        (1000, 16),
        (3000, 48),
        (10000, 160),
    ]:
        with common.ram_directory() as root:
            r = common.worst(common.launch(measure_size, root, common.even(leaves, mebibytes)))
        timings = [ms(r["commit"]), f"{1e3 * r['commit'] / mebibytes:.2f}", ms(r["restore"])]
        rows.append(
            [
                leaves,
                mebibytes,
                *timings,
                f"{r['save peak']:.0f}",
                f"{r['restore peak']:.0f}",
                r["files"],
            ]
        )
    headers = ["leaves", "MiB", "save to commit, ms", "ms a MiB", "restore, ms"]
    common.print_table(
        "Size", [*headers, "MiB beyond the slots to save", "MiB to restore", "files"], rows
    )


def measure_flat(root, shapes, saves):
    traffic = collections.Counter()

    def counted(call, *args):
        result = call(*args)
        traffic.update(requests=1, bytes=len(repr((args, result))))
        return result

    store = _jax.coordinator()
    for name in ("set", "read_all", "barrier", "delete"):
        setattr(store, name, functools.partial(counted, getattr(store, name)))
    target = common.abstract(shapes, 1)
    state, system = common.make(target), open_system("Muster", root, target)
    process, rows = psutil.Process(), []
    for step in range(1, saves + 1):
        traffic.clear()
        system.save(step, state := common.train_step(state), process_state=step)
        system.wait()
        if step in (10, 100, saves):
            disk = sum(
                path.stat().st_size
                for path in (root / f"host-{jax.process_index()}").rglob("slot-*")
            )
            usage = [
                f"{private_memory() / MIB:.1f}",
                process.num_fds(),
                threading.active_count(),
                f"{disk / MIB:.1f}",
            ]
            rows.append(
                [
                    jax.process_count(),
                    len(shapes),
                    step,
                    *usage,
                    traffic["requests"],
                    traffic["bytes"],
                ]
            )
    barrier.wait()
    return rows


def flat(_):
    rows = []
    for processes, leaves, saves in [(2, 32, 1000), (2, 1000, 10), (6, 32, 10)]:
        with common.ram_directory() as root:
            rows += common.launch(
                measure_flat, root, common.even(leaves, 16), saves, processes=processes
            )[-1]
    headers = ["processes", "leaves", "saves", "MiB", "open files", "threads", "disk, MiB"]
    common.print_table(
        "Pure FSDP, the last process", [*headers, "coordinator requests a save", "and bytes"], rows
    )


def hosts(_):
    rows = []
    for count, parity in [(128, None), (1024, None), (10_000, None), (10_000, 8)]:
        outline, locations = large_job.outline(count), large_job.locations(count)
        start = time.process_time()
        blueprint = _layout.draw(outline, locations, 1 if parity else 2)
        _layout.Layout(blueprint.table).shared_pieces(0)
        seconds = [time.process_time() - start]
        inventories = large_job.inventories(blueprint, count, parity, lost={5})
        start = time.process_time()
        digest, _ = _survey.join([(inventory, None) for inventory in inventories])
        assert _history.catalog_from(digest).latest == 2
        seconds.append(time.process_time() - start)
        records = large_job.gist(count), digest, blueprint.table
        sizes = [f"{large_job.size_of(record) / 1024:.1f}" for record in records]
        rows.append([f"{count:,}" + (f", {parity=}" if parity else ""), *map(ms, seconds), *sizes])
    headers = ["hosts", "plan a save, ms", "join a survey, ms"]
    sizes = ["introductions, KiB", "survey, KiB", "list of leaves, KiB"]
    common.print_table("Simulated hosts, and what each reads", headers + sizes, rows)


PASS = Pass(identity_from(b"key"), "manager")


def measure_votes(size):
    """Each member has its own client of the real service, its own server and its own tree."""
    job, trees, servers, clients = simulation.Job(size), {}, {}, {}
    # A waiting member asks again four times a second. A thousand of them would swamp two cores.
    _tree._POLL = 20

    def client(own, other):
        if (own, other) not in clients:
            clients[own, other] = Client(f"process {other}", tuple(addresses[other]), PASS, 60)
        return clients[own, other]

    for i in job.members:
        trees[i] = _tree.Tree("vote", (i, size), functools.partial(client, i), lambda: None)
        servers[i] = Server("127.0.0.1", PASS, 60, trees[i].answer)
    shares = barrier.all_gather([[i, *server.address] for i, server in servers.items()])
    addresses = {i: address for share in shares.values() for i, *address in share}

    def save(i):
        for name, is_at_barrier in {"agree": True, "placed": True, "recorded": False}.items():
            if is_at_barrier:
                job.wait(i, name)
            own = [(i, {"step": 1})] * (name == "agree")
            assert len(trees[i].round(own, _tree.distinct, True, 300)) == len(own)

    for _ in range(2):
        job.each(save)
    counters = job.count()
    seconds = statistics.median(timed(lambda: job.each(save))[0] for _ in range(5))
    requests = max(counter.requests.total() for counter in counters.values()) / 5
    peers = max(collections.Counter(own for own, _ in clients).values())
    barrier.wait()
    return {"seconds": seconds, "requests": requests, "peers": peers}


def votes(_):
    rows = []
    for size in (16, 256, 1024):
        result = common.worst(common.launch(measure_votes, size, processes=8))
        rows.append([size, ms(result["seconds"]), result["requests"], result["peers"]])
    headers = ["members", "a save's three votes, ms", "coordinator requests", "peers called"]
    common.print_table("Simulated members, the busiest one", headers, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    common.run_parts(parser, size=size, flat=flat, hosts=hosts, votes=votes)
