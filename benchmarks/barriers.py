"""What a barrier costs, beside the service's own. See docs/benchmarks.md.

python -m benchmarks.barriers [speed] [memory] [scale]
"""

import argparse
import collections
import concurrent.futures
import ctypes
import logging
import os
import resource
import statistics
import threading
import time

import jax
import psutil
from jax._src.lib import _jax as jaxlib
from jax.experimental import multihost_utils

from benchmarks import common
from benchmarks.common import times
from muster import barrier, checkpointing
from muster.barrier._member import Member
from muster.barrier._naming import CallSite, Name
from muster.runtime import _jax, _rendezvous

MEMORY_CAP = 6 << 30


def measure_speed():
    client = _jax.coordinator()._client
    calls = {
        "bare wait_at_barrier": lambda: client.wait_at_barrier("bare", 60_000),
        "barrier.wait": lambda: barrier.wait(),
        "barrier.wait, a new name each time": lambda: barrier.wait(barrier.unique_name()),
        "barrier.all_gather": lambda: barrier.all_gather(0.25),
        "sync_global_devices": lambda: multihost_utils.sync_global_devices("devices"),
    }
    samples = collections.defaultdict(list)
    for _ in range(15):  # They take turns, so that the machine's drift cancels.
        for name, call in calls.items():
            call()
            start = time.perf_counter()
            for _ in range(count := 20 if "sync" in name else 100):
                call()
            samples[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(values) for name, values in samples.items()}


def speed(_):
    result = common.worst(common.launch(measure_speed, processes=4))
    bare, devices = result["bare wait_at_barrier"], result["sync_global_devices"]
    rows = [
        [name, f"{1e3 * s:.2f}", times(s / bare), times(devices / s)] for name, s in result.items()
    ]
    common.print_table(
        "Four processes", ["", "ms", "of the bare wait", "faster than the collective"], rows
    )


def heap():
    """The bytes that malloc has handed out, which the resident size shows only roughly."""

    class Info(ctypes.Structure):
        _fields_ = tuple((f"field{i}", ctypes.c_size_t) for i in range(10))

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    info = mallinfo()
    return info.field4 + info.field7  # hblkhd and uordblks


def measure_memory(root, count):
    client, numbers = _jax.coordinator()._client, iter(range(10**9))
    manager = checkpointing.CheckpointManager(root / str(jax.process_index()))
    calls = {
        "barrier.wait": (count, lambda: barrier.wait()),
        "barrier.all_gather": (count // 4, lambda: barrier.all_gather(0.25)),
        "barrier.broadcast": (count // 4, lambda: barrier.broadcast(0.25)),
        "manager.save": (count // 20, lambda: manager.save(next(numbers), 0.25)),
        "barrier.wait, a new name each time": (
            count // 20,
            lambda: barrier.wait(str(next(numbers))),
        ),
        "bare, a new id each time": (
            count // 20,
            lambda: client.wait_at_barrier(str(next(numbers)), 60_000),
        ),
    }
    rows = []
    for name, (repeats, call) in calls.items():
        for batch in (1000, repeats):
            before = heap(), psutil.Process().memory_info().rss
            for _ in range(batch):
                call()
        manager.wait_until_finished()
        after = heap(), psutil.Process().memory_info().rss
        rows.append(
            [
                name,
                f"{repeats:,}",
                *(f"{(a - b) / repeats:.1f}" for a, b in zip(after, before, strict=True)),
            ]
        )
    return rows


def memory(args):
    with common.ram_directory() as root:
        rows = common.launch(measure_memory, root, args.waits, timeout=3600)[0]
    headers = ["", "calls", "heap, bytes a call", "resident, bytes a call"]
    common.print_table(
        "Growth of process 0, which hosts the coordinator, in a job of two", headers, rows
    )


class Counting:
    """Counts a client's requests."""

    def __init__(self, client):
        self.client, self.requests = client, 0

    def __getattr__(self, name):
        self.requests += 1
        return getattr(self.client, name)


def simulate(size):
    """Members on threads, each with a client of its own, on the real service."""
    logging.disable()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    threading.Thread(target=enforce_cap, daemon=True).start()
    name, site = Name((), "step", True, None), CallSite("", "benchmark")
    with _rendezvous.reserve("127.0.0.1") as address:
        service = jaxlib.get_distributed_runtime_service(address, size)
    clients = [jaxlib.get_distributed_runtime_client(address, i) for i in range(size)]
    pool = concurrent.futures.ThreadPoolExecutor(size)
    # The pool starts a thread only when it thinks that none is idle, and every member needs one.
    list(pool.map(threading.Barrier(size).wait, [60] * size))
    list(pool.map(lambda client: client.connect(), clients))
    counters = [Counting(client) for client in clients]
    members = [Member(_jax.Coordinator(counters[i], i, size, address), i) for i in range(size)]

    def each(call, repeats):
        start = time.perf_counter()
        list(pool.map(lambda i: [call(i) for _ in range(repeats)], range(size)))
        return (time.perf_counter() - start) / repeats

    def wait(i, timeout=300):
        members[i].call(name, site, timeout, members[i].meet)

    def requests():
        return statistics.median(counter.requests for counter in counters)

    counts = [requests()]
    each(wait, 1)
    counts.append(requests())
    pairs = [
        (each(lambda i: counters[i].wait_at_barrier("bare", 300_000), 4), each(wait, 4))
        for _ in range(5)
    ]
    counts.append(requests())
    bare, ours = map(statistics.median, zip(*pairs, strict=True))

    def diagnose(present):
        """Seconds from the timeout until the last member has raised."""
        timeout = 2 + size / 100

        def time_out(i):
            try:
                members[i].call(name._replace(text=f"{present}"), site, timeout, members[i].meet)
            except barrier.BarrierTimeout as error:
                assert [place.state for place in error.whereabouts.values()] == ["running"] * (
                    size - present
                )
                return time.perf_counter()

        start = time.perf_counter()
        return max(pool.map(time_out, range(present))) - start - timeout

    diagnoses = [diagnose(size - 2), diagnose(size // 2), diagnose(1)]
    keep_alive.append((service, clients))
    first, later = counts[1] - counts[0], (counts[2] - counts[1] - 20) / 20
    resident = f"{psutil.Process().memory_info().rss / common.MIB:.0f}"
    return [
        size,
        common.ms(bare),
        common.ms(ours),
        times(ours / bare),
        f"{first:g}",
        f"{later:g}",
        " / ".join(f"{seconds:.1f}" for seconds in diagnoses),
        resident,
    ]


keep_alive = []  # Until the process is killed, since a thousand clients take long to shut down.


def enforce_cap():
    while psutil.Process().memory_info().rss < MEMORY_CAP:
        time.sleep(0.5)
    os._exit(1)


def scale(_):
    rows = [common.launch(simulate, size, processes=1, timeout=150)[0] for size in (64, 256, 1024)]
    headers = [
        "members",
        "bare, ms",
        "wait, ms",
        "ratio",
        "requests, first wait",
        "requests, later",
        "diagnosis with 2 / half / all but 1 missing, s",
        "MiB",
    ]
    common.print_table("Simulated members on the real service", headers, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waits", type=int, default=100_000)
    common.run_parts(parser, speed=speed, memory=memory, scale=scale)
