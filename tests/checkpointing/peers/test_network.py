"""Hosts with several networks, and a coordinator behind a forwarded port."""

import concurrent.futures
import contextlib
import subprocess
import sys

import pytest

from muster import checkpointing
from tests import hosts
from tests.helpers import command, write_script

SCRIPT = """
    import os, sys, time
    import numpy as np, psutil
    from muster import checkpointing, runtime

    runtime.initialize()
    rank, (root, interface) = os.environ["RANK"], sys.argv[1:]
    local = checkpointing.LocalCheckpointOptions(interface=interface or None)
    options = checkpointing.CheckpointManagerOptions(local=local)
    with checkpointing.CheckpointManager(f"{root}/{rank}", options=options) as manager:
        manager.save(0, np.ones(1 << 20))
    counters = psutil.net_io_counters(pernic=True)
    print(*[name for name, counts in counters.items() if counts.bytes_recv >= 8 << 20])
    if rank == "0":
        raise ValueError("the end")
    time.sleep(100)
    """
FORWARDER = """
import asyncio
async def pipe(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
    writer.close()
async def forward(reader, writer):
    far_reader, far_writer = await asyncio.open_connection("north", 4000)
    await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
async def serve():
    await (await asyncio.start_server(forward, "service", 4000)).serve_forever()
asyncio.run(serve())
"""


@pytest.fixture
def network(tmp_path):
    with contextlib.closing(hosts.Network(tmp_path)) as network:
        for name in (*hosts.NAMES, "service"):
            network.add(name)
        network.join(*hosts.NAMES)
        yield network


def run(network, coordinator, interfaces):
    script = write_script(network.root, SCRIPT)
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": coordinator, "MASTER_PORT": "4000"}

    def process(rank, host, interface):
        python = [*hosts.on(network.remote, host), sys.executable, "-u"]
        return command(*python, script, network.root, interface, RANK=rank, timeout=90, **shared)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(process, "01", hosts.NAMES, interfaces))


def test_copies_take_the_chosen_network(network):
    results = run(network, "north", ["fast", " 10.78.0.0/16"])
    assert [result.stdout for result in results] == ["fast\n"] * 2, results


def test_process_0_may_be_behind_a_service_that_forwards_one_port(network):
    arguments = [*hosts.on(network.remote, "service"), sys.executable, "-c", FORWARDER]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as forwarder:
        try:
            results = run(network, "service", ["", ""])
        finally:
            forwarder.kill()
    assert [result.stdout for result in results] == ["cable\n"] * 2, results
    assert "process 0 (north) raised ValueError: the end" in results[1].stderr


def test_an_interface_that_the_host_lacks_is_refused_with_those_that_it_has(tmp_path):
    def open_on(interface):
        local = checkpointing.LocalCheckpointOptions(interface=interface)
        options = checkpointing.CheckpointManagerOptions(local=local)
        checkpointing.CheckpointManager(tmp_path, options=options).close()

    open_on("lo")
    open_on("127.0.0.0/8")
    for interface in ("ib99", "203.0.113.0/24"):
        text = r"has no address there. It has .*lo \(127.0.0.1\)"
        with pytest.raises(checkpointing.CheckpointError, match=text):
            open_on(interface)
