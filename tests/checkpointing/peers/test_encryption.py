"""What someone outside a job can see of it, on hosts whose cable is tapped."""

import concurrent.futures
import contextlib
import json
import subprocess
import sys

import pytest

from tests import hosts
from tests.helpers import MUSTER, ROOT, STRONG_SECRET, command, unsupervised, until, write_script

TAP = """
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
tap.bind(("cable", 0))
with open(sys.argv[1], "wb", 0) as file:
    while True:
        file.write(tap.recv(1 << 17))
"""
# JAX compresses what goes to the coordinator, so the script looks at those requests itself.
SCRIPT = """
    import json, os, pathlib, shutil, jax, numpy as np, psutil
    from muster import barrier, checkpointing as c, runtime
    from tests.checkpointing import seams

    jax.config.update("jax_cpu_collectives_implementation", None)
    runtime.initialize()
    root, me = pathlib.Path(__file__).parent, jax.process_index()

    def train_and_recover(marker, **local):
        options = c.CheckpointManagerOptions(local=c.LocalCheckpointOptions(**local))
        places = root / marker / str(me), root / marker / "store"
        state = {"w": np.frombuffer(f"{marker}-state-{me} ".encode() * 50_000, np.uint8)}
        extras = {"process_state": f"{marker}-position-{me}", "metrics": {marker: 1}}
        with c.CheckpointManager(*places, options=options) as manager:
            manager.save(1, state, custom_metadata=marker + "-note", **extras)
        if me:
            shutil.rmtree(places[0])
        barrier.wait()
        with c.CheckpointManager(*places, options=options) as manager:
            restored = manager.restore(state)
        assert (restored.state["w"] == state["w"]).all() and not restored.sources["persistent"]
        assert restored.process_state == extras["process_state"]

    with seams.coordinator_requests() as requests:
        train_and_recover("COPIES")
        train_and_recover("PARITY", parity=2)
        train_and_recover("TRUSTED", encrypt=False)
    listeners = [
        found.laddr.ip.removeprefix("::ffff:")
        for found in psutil.net_connections("tcp")
        if found.status == "LISTEN"
    ]
    seen = {"requests": str(requests), "stored": seams.all_at_the_coordinator()}
    (root / f"seen-{me}").write_text(json.dumps(seen | {"listeners": listeners}))
    barrier.wait()
    """


@pytest.mark.parametrize("launcher", ["muster", "another"])
def test_nothing_of_the_state_crosses_the_wire_in_the_clear(tmp_path, launcher):
    script, capture = write_script(tmp_path, SCRIPT), tmp_path / "capture"

    def start(rank, host):
        place, shared = hosts.on(network.remote, host), {"PYTHONPATH": str(ROOT), "timeout": 120}
        if launcher == "muster":
            flags = "--hosts", "2", "--rendezvous", tmp_path / "job"
            return command(*place, *MUSTER, "run", *flags, script, **shared)
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "north", "MASTER_PORT": "4000"}
        return command(*place, sys.executable, script, RANK=rank, **job, **shared)

    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(hosts.Network(tmp_path)))
        for name in hosts.NAMES:
            network.add(name)
        tap = [*hosts.on(network.remote, "south"), sys.executable, "-c", TAP, capture]
        stack.callback(stack.enter_context(subprocess.Popen(tap)).kill)
        until(capture.exists)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            results = list(pool.map(start, "01", hosts.NAMES))
    assert [result.returncode for result in results] == [0, 0], results
    assert not any("cannot reach process 0" in r.stdout + r.stderr for r in results), results
    wire = capture.read_bytes()
    seen = [json.loads((tmp_path / f"seen-{process}").read_text()) for process in range(2)]
    at_coordinator = "".join(own["requests"] + own["stored"] for own in seen)
    assert "muster/peers" in at_coordinator
    for part in ("-state-0", "-state-1", "-position-1", "-note", '\\":1'):
        assert f"TRUSTED{part}".encode() in wire, "the tap must see what is not encrypted"
        for marker in ("COPIES", "PARITY"):
            assert f"{marker}{part}".encode() not in wire
            assert f"{marker}{part}" not in at_coordinator
    assert "PRIVATE KEY" not in at_coordinator and b"PRIVATE KEY" not in wire
    assert b'"kind"' not in wire and b'"sender"' not in wire  # The monitors, and the launchers.
    if launcher == "muster":
        assert "BEGIN" not in at_coordinator  # Nobody signs a key that is published there.
        # The coordinator and the hub are what process 0 still listens on.
        assert len(seen[0]["listeners"]) == 2 and set(seen[0]["listeners"]) < set(hosts.ADDRESSES)


MISMATCH = """
    import os, sys
    if os.environ["RANK"] == "1":
        os.environ["MUSTER_SECRET"] = sys.argv[1]
    from muster import checkpointing, runtime
    import jax
    # With JAX's own mutual TLS, the two would not even meet.
    has_tls = hasattr(jax.config, "jax_mtls_ca_file")
    runtime.initialize(**({"mtls_cert_file": None} if has_tls else {}))
    options = checkpointing.CheckpointManagerOptions(timeout=10)
    checkpointing.CheckpointManager(f"{__file__}.{jax.process_index()}", options=options)
    """


@pytest.mark.parametrize(
    ("other", "text"),
    [("", "is set on process 0, but not on process 1"), (STRONG_SECRET[::-1], "not of this job")],
)
def test_a_process_with_another_secret_or_none_is_told_so(tmp_path, other, text):
    script = write_script(tmp_path, MISMATCH)
    with unsupervised(script, 2, other, MUSTER_SECRET=STRONG_SECRET, MUSTER_FAIL_FAST="0") as job:
        until(lambda: text in job[1].log.read_text())


@pytest.mark.compat
def test_the_coordinator_has_mutual_tls_under_muster_run_wherever_jax_has(tmp_path):
    source = """
        import os, socket, ssl, jax
        from muster import runtime

        runtime.initialize()
        host, port = os.environ["MUSTER_COORDINATOR_ADDRESS"].rsplit(":", 1)
        stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
        stranger.set_alpn_protocols(["h2"])
        try:
            with stranger.wrap_socket(socket.create_connection((host, port), 20)) as link:
                outcome = "admitted" if link.recv(1) else "refused"
        except (ssl.SSLError, ConnectionError) as error:
            outcome = "refused" if "link" in vars() else "no TLS"
        print(outcome, hasattr(jax.config, "jax_mtls_cert_file"))
        """
    result = command(*MUSTER, "run", "-n", "2", write_script(tmp_path, source))
    assert result.returncode == 0, result
    assert result.stdout.count("refused True") == 2 or result.stdout.count("no TLS False") == 2
