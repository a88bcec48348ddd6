"""Crashes, signals and exits. Each case needs a job of its own."""

import signal
import sys
import textwrap

import pytest

from tests.helpers import WITH_TESTS, command, run_to_the_end, write_script

PRELUDE = """
import os, signal, sys, threading, time
import jax
from muster import barrier, runtime
me = int(os.environ["MUSTER_PROCESS_ID"])
"""


def job(tmp_path, body, processes=2, **environment):
    script = write_script(tmp_path, PRELUDE + textwrap.dedent(body))
    return run_to_the_end(script, processes, **environment)


@pytest.mark.compat
def test_an_uncaught_exception_or_an_exit_ends_the_others_waits(tmp_path):
    statuses, outputs = job(
        tmp_path,
        """
        jax.distributed.initialize(
            os.environ["MUSTER_COORDINATOR_ADDRESS"], 3, me, cluster_detection_method="deactivate",
            coordinator_bind_address=os.environ["MUSTER_COORDINATOR_ADDRESS"],
        )
        if me == 1:
            raise ValueError("the loss is NaN")
        for other in (1, 2) if me == 0 else ():
            try:
                barrier.wait(processes=[0, other])
            except barrier.BarrierError as error:
                print(type(error).__name__, error.whereabouts[other].state, error)
        """,
        processes=3,
    )
    assert statuses == [0, 1, 0]
    assert (
        "BarrierError raised" in outputs[0] and "raised ValueError: the loss is NaN" in outputs[0]
    )
    assert "BarrierError exited" in outputs[0]


def test_ctrl_c_interrupts_and_exit_never_hangs_but_arrivals_stand(tmp_path):
    statuses, outputs = job(
        tmp_path,
        """
        runtime.initialize()
        for _ in range(3):
            barrier.wait("line")
        if me == 1:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                barrier.wait("line")
            except KeyboardInterrupt:
                print("interrupted")
            barrier.wait_async("dropped")
            barrier.wait_async("never met")
            open(sys.argv[0] + ".done", "w").close()
        else:
            while not os.path.exists(sys.argv[0] + ".done"):
                time.sleep(0.05)
            time.sleep(2)
            barrier.wait("line")
            barrier.wait("dropped")
            barrier.wait_async("never met either")
            print("passed")
        """,
    )
    assert statuses == [0, 0], outputs
    assert "passed" in outputs[0] and "interrupted" in outputs[1]


@pytest.mark.compat
def test_no_thread_is_left_to_abort_the_exit_after_jax_has_been_shut_down(tmp_path):
    source = """
        import atexit, threading
        atexit.register(lambda: print(sorted(thread.name for thread in threading.enumerate())))
        import jax
        from muster import barrier, runtime
        runtime.initialize()
        barrier.wait()
        jax.distributed.shutdown()
        """
    statuses, outputs = run_to_the_end(write_script(tmp_path, source), 3)
    assert statuses == [0, 0, 0] and "muster-responder" not in "".join(outputs), outputs


def test_survivors_log_the_barrier_and_the_dead_process_before_jax_aborts_them(tmp_path):
    statuses, outputs = job(
        tmp_path,
        """
        runtime.initialize(heartbeat_timeout_seconds=12)
        barrier.wait()
        if me == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        barrier.wait("after the step")
        """,
        processes=3,
    )
    assert statuses[2] == -signal.SIGKILL and 0 not in statuses
    for output in outputs[:2]:
        assert "'after the step' #1" in output
        assert "may have lost a process" in output and "process 2 (" in output


@pytest.mark.compat
def test_with_recoverability_survivors_go_on_as_a_subset(tmp_path):
    statuses, outputs = job(
        tmp_path,
        """
        runtime.initialize(heartbeat_timeout_seconds=5)
        for i in range(5):
            time.sleep(2 * (me == 1 and i == 1))  # Late for the first use of the service's id.
            barrier.wait("step")
        if me == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            barrier.wait("step", timeout=2)
        except barrier.BarrierTimeout as error:
            alive = set(range(3)) - set(error.missing)
            print(error.whereabouts[2].state)
        for _ in range(7):
            time.sleep(0.5)
            got = barrier.all_gather(me, processes=alive)
        print(got)
        barrier.wait(processes=alive)
        time.sleep(me == 0)
        """,
        processes=3,
        JAX_ENABLE_RECOVERABILITY="1",
    )
    assert statuses == [0, 0, -signal.SIGKILL], outputs
    assert all("silent" in output and "{0: 0, 1: 1}" in output for output in outputs[:2])


@pytest.mark.compat
def test_subsets_pick_the_right_processes_when_index_and_service_id_differ(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os
        import jax
        from jax._src.distributed import global_state
        from muster import runtime

        runtime.initialize()
        service_id = global_state.process_id
        global_state.process_id = (service_id + 1) % 3  # The CPU back end numbers itself by this.
        index = jax.process_index()
        global_state.process_id = service_id
        assert index != service_id

        from muster import barrier, checkpointing
        from tests.checkpointing import seams

        if index != 1:
            for _ in range(5):
                assert barrier.all_gather(service_id, processes=[0, 2]) == {0: 2, 2: 1}
            assert seams.native_barrier_groups() == [[2, 1]]
        assert runtime.initialize_runtime_to_distributed_ids() == {0: 2, 1: 0, 2: 1}
        with checkpointing.CheckpointManager(f"{__file__}.{service_id}") as manager:
            manager.save(1, {"index": index})
            assert manager.restore({"index": 0}).state == {"index": index}
        """,
    )
    statuses, outputs = run_to_the_end(script, 3, **WITH_TESTS)
    assert statuses == [0, 0, 0], outputs


def test_an_async_wait_runs_in_a_forked_child_whose_parent_has_used_one(tmp_path):
    source = """
        import os, time
        from muster import barrier

        barrier.wait_async().result(30)
        time.sleep(0.2)  # Its thread is now idle.
        if not (child := os.fork()):
            barrier.wait_async().result(10)
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """
    assert command(sys.executable, write_script(tmp_path, source)).stdout == "7\n"
