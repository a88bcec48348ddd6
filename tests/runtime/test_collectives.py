"""What `initialize` does for hosts as they come: their names, their GPUs, and their ends."""

import pytest

from tests import hosts
from tests.helpers import MUSTER, SOAK, run_to_the_end, running, write_script


@pytest.mark.compat
def test_hosts_whose_names_lead_to_loopback_can_train(remote, tmp_path):
    (remote.parent / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 north south\n")
    source = """
        from jax.experimental import multihost_utils
        from muster import runtime

        runtime.initialize()
        assert multihost_utils.process_allgather(1).sum() == 2
        """
    launch = *MUSTER, "run", "--hosts=2", "--rendezvous", tmp_path / "job"
    north, south = (
        [*hosts.on(remote, name), *launch, "--address", address, write_script(tmp_path, source)]
        for name, address in zip(hosts.NAMES, hosts.ADDRESSES, strict=True)
    )
    with running(*north) as first, running(*south) as second:
        assert [first.wait(90), second.wait(90)] == [0, 0]


def test_two_processes_are_refused_one_gpu_but_may_each_pick_their_own(tmp_path):
    source = """
        import os, sys
        from muster import barrier, runtime
        from muster.runtime import _jax

        _jax.may_use_gpu = lambda: True
        rank = int(os.environ["MUSTER_PROCESS_ID"])
        os.environ["CUDA_VISIBLE_DEVICES"] = str(min(rank, 1))
        try:
            runtime.initialize()
        except RuntimeError as error:
            print(error)
        """
    _, outputs = run_to_the_end(write_script(tmp_path, source), 3)
    refused = ["runs 3 processes, but has 1 GPU" in output for output in outputs]
    assert not refused[0] and sum(refused) == 1


@pytest.mark.parametrize(("last", "status"), [("time.sleep(5)", 0), ("wait()", 124)])
def test_a_process_may_work_on_after_the_others_but_not_wait_for_them(tmp_path, last, status):
    source = f"""
        import time, jax
        from jax.experimental import multihost_utils
        from muster import runtime
        from muster.runtime._start import _initialize

        def wait():
            multihost_utils.process_allgather(1)

        _initialize._LEFT_BEHIND = 2
        runtime.initialize()
        wait()
        if jax.process_index() == 0:
            {last}
        """
    statuses, outputs = run_to_the_end(write_script(tmp_path, source), 2)
    assert statuses[0] == status and ("no collective can end" in outputs[0]) == bool(status)


@pytest.mark.compat
def test_a_process_may_work_on_for_longer_than_jaxs_client_would_wait(tmp_path):
    """`make soak` waits for the real 300 s. Otherwise the client's default is cut to 1 s."""
    source = f"""
        import functools, time, jax
        from jax._src.lib import _jax
        from muster import barrier, runtime

        if not (is_real := {SOAK}):
            make = functools.partial(_jax.get_distributed_runtime_client, shutdown_timeout=1)
            _jax.get_distributed_runtime_client = make
        runtime.initialize()
        barrier.wait()
        if jax.process_index() == 0:
            time.sleep(315 if is_real else 8)  # The client adds 5 s.
        """
    assert run_to_the_end(write_script(tmp_path, source), 2, timeout=400)[0] == [0, 0]
