"""How the costs grow with bytes, leaves, saves and hosts. See docs/benchmarks.md.

python -m benchmarks.growth [size] [flat] [hosts]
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
from muster.checkpointing._base import _records
from muster.checkpointing._model import _catalog, _layout, _placement
from muster.checkpointing._model._catalog import Holding, Inventory
from muster.checkpointing._model._leaves import Spec
from muster.checkpointing._model._timeline import SaveInfo, Timeline
from muster.runtime import _jax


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
    state, system = common.make(target), open_system("Muster", root, target, max_to_keep=1)

    jax.block_until_ready(state)

    def saves():
        return [timed(lambda i=i: (system.save(i, state), system.wait()))[0] for i in range(1, 8)]

    seconds, save_peak = with_peak(saves)
    (restore, (_, restored)), restore_peak = with_peak(lambda: timed(system.restore))
    assert common.is_step(restored, 0)
    barrier.wait()
    files = len(list((root / "host-0").rglob("slot-*")))
    result = {"commit": statistics.median(seconds[2:]), "restore": restore, "files": files}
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
        system.save(step, state, process_state=step)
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
    """1,000 leaves under pure FSDP, eight devices to a host, a tenth of them replicated."""
    rows = []
    for count in (128, 1024, 10_000):
        locations = [_placement.Location(p // 256, str(p), p) for p in range(count)]
        grids = [[(cell // 8,) for cell in range(8 * count)], [tuple(range(count))]]
        leaves = [(0, 4096)] * 900 + [(1, 4096)] * 100
        start = time.perf_counter()
        placement = _placement.place_bundles(locations, 2, grids, leaves)
        table = [
            _layout.Leaf(
                ("layer", i, "kernel"),
                Spec("jax", "float32", (1024 * len(grids[grid]),)),
                (1024,),
                number,
            )
            for i, ((grid, _), number) in enumerate(zip(leaves, placement.leaf_maps, strict=True))
        ]
        layout = _layout.Layout(_layout.Table(table, placement.maps, [], []))
        held = collections.defaultdict(list)
        for bundle, route in enumerate(placement.routes[: layout.shared]):
            for process in route.writers + route.receivers:
                held[process].append(bundle)
        checksums = 16 * sum(len(layout.shared_pieces(bundle)) for bundle in held[0])
        planning = time.perf_counter() - start

        timeline = Timeline.first()
        saves = [
            SaveInfo(f"{timeline.id}-{step}", timeline.id, step, count, layout.shared)
            for step in (1, 2)
        ]
        inventories = [
            Inventory([timeline], [Holding(s, True, held[p]) for s in saves], [])
            for p in range(count)
        ]
        start = time.perf_counter()
        assert _catalog.join_catalog(inventories, None).latest == 2
        sizes = [
            len(_records.dump_json(layout.table)) + checksums,
            len(_records.dump_json(inventories)),
        ]
        rows.append(
            [
                f"{count:,}",
                ms(planning),
                ms(time.perf_counter() - start),
                *(f"{n / 1024:,.0f}" for n in sizes),
            ]
        )
    headers = [
        "hosts",
        "plan a save, ms",
        "plan a restore, ms",
        "manifest, KiB",
        "survey each process reads, KiB",
    ]
    common.print_table("Simulated hosts", headers, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    common.run_parts(parser, size=size, flat=flat, hosts=hosts)
