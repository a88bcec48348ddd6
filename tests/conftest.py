import os
import pathlib
import signal
import subprocess
import tempfile
from unittest import mock

# Before JAX is imported. Tests in this process get four devices to shard over.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
# OpenBLAS's threads spin whenever a process imports NumPy, and no test needs them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# No cloud client may look for a metadata server. These get a mock where a test needs one.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], "127.0.0.1:9"),
)

import pytest

from muster import testing
from tests import hosts
from tests.helpers import ONE_DEVICE, ROOT, muster_here

# A shell starts a background command with SIGINT ignored, and nohup does the same to SIGHUP. Every
# process that a test starts would inherit that, so give the signals their usual effect.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
for number in SIGNALS:
    if signal.getsignal(number) == signal.SIG_IGN:
        usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, usual)


# These files start first, so that no worker is still in one when the others have finished.
LONGEST = [
    "tests/launcher/test_drains.py",
    "tests/cli/test_demo.py",
    "tests/test_soak.py",
    "tests/launcher/test_ram.py",
    "tests/training/test_processes.py",
    "tests/launcher/test_watching.py",
    "tests/runtime/test_stragglers.py",
    "tests/launcher/test_one_machine.py",
    "tests/test_examples.py",
    "tests/checkpointing/save/test_faults.py",
    "tests/test_fine_tune.py",
    "tests/checkpointing/save/test_sharing.py",
    "tests/checkpointing/session/test_endings.py",
    "tests/launcher/test_hosts.py",
    "tests/checkpointing/store/test_object_stores.py",
    "tests/barrier/test_watchdog.py",
    "tests/checkpointing/test_interrupts.py",
    "tests/checkpointing/session/test_triggers.py",
    "tests/runtime/test_launchers.py",
    "tests/checkpointing/session/test_recovery.py",
    "tests/runtime/test_slurm.py",
    "tests/checkpointing/store/test_takeover.py",
    "tests/checkpointing/save/test_bad_numbers.py",
    "tests/runtime/test_fail_fast.py",
    "tests/docs/test_walkthroughs.py",
    "tests/testing/test_isolation.py",
    "tests/testing/test_processes.py",
]


def pytest_collection_modifyitems(items):
    ranks = {ROOT / file: rank for rank, file in enumerate(LONGEST)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


@pytest.fixture(autouse=True, scope="session")
def shared_launches():
    with testing.reuse_processes():
        yield


@pytest.fixture
def cli(capfd):
    """Runs the `muster` command in this process, which saves the second that importing JAX takes.

    The processes of a job are real. A test that signals or kills the launcher needs `MUSTER`.
    """

    def run(*arguments, **environment):
        argv, handlers = ["muster", *map(str, arguments)], {n: signal.getsignal(n) for n in SIGNALS}
        earlier = capfd.readouterr()
        try:
            with mock.patch.dict(os.environ, ONE_DEVICE | environment):
                status = muster_here(*arguments)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            own = capfd.readouterr()
            print(*earlier, *own, sep="", end="")  # For the report, if the test fails.
        return subprocess.CompletedProcess(argv, status, *own)

    return run


@pytest.fixture(params=["s3", "gs"])
def bucket(request, tmp_path, monkeypatch):
    from tests import buckets  # Only the environments that run these tests have the emulators.

    yield from buckets.serve(request.param, tmp_path, monkeypatch)


@pytest.fixture
def remote():
    """Runs a command on one of two hosts, like ssh."""
    # Not under pytest's own directory: launchers put sockets here, whose paths must be short.
    with tempfile.TemporaryDirectory() as root, hosts.two_hosts(pathlib.Path(root)) as program:
        yield program
