"""What `initialize` decides. JAX's own call is replaced, so nothing is contacted."""

import functools
import logging
import os
import socket
import subprocess
from unittest import mock

import jax
import numpy as np
import pytest

from muster import runtime
from muster.runtime import _jax, _rendezvous
from muster.runtime._start import _compilation, _launchers
from tests.helpers import free_port, logs

PATIENT = {"shutdown_timeout_seconds": 30 * 86400}
TORCH = {
    "RANK": "1",
    "WORLD_SIZE": " 4 ",
    "LOCAL_RANK": "1",
    "MASTER_ADDR": "head",
    "MASTER_PORT": "29500",
}
ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = ALLOCATION | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_STEP_NODELIST": "rack[1-2]n[03,07-09],spare",
    "SLURM_PROCID": "3",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "1",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "2",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
    "PMIX_NAMESPACE": "prterun-a-1@1",
}


@pytest.fixture
def start(monkeypatch):
    """Initialises under the given variables alone, and returns the result and JAX's arguments."""
    monkeypatch.setattr(_jax, "backend_started", lambda: False)
    monkeypatch.setattr(_compilation, "decide_before_compiling", lambda: None)

    def start(variables, *args, **kwargs):
        with (
            mock.patch.dict(os.environ, variables, clear=True),
            mock.patch.object(jax.distributed, "initialize") as call,
        ):
            return runtime.initialize(*args, **kwargs), call.call_args

    return start


def test_each_reason_not_to_start_is_logged_and_returned(start):
    with logs(logging.INFO) as messages:
        outcomes = [
            start(TORCH, skip=True),
            start(TORCH, skip="inference benchmark"),
            start({}),
            start(TORCH | {"WORLD_SIZE": "1", "RANK": "0"}),
        ]
        with mock.patch.object(jax.distributed, "is_initialized", return_value=True):
            outcomes.append(start(TORCH))
        with mock.patch.object(_jax, "option", return_value="proxy,cpu"):
            outcomes.append(start(TORCH))
    reasons = [result.reason for result, _ in outcomes]
    assert all(not result.started and call is None for result, call in outcomes)
    assert (
        len(set(reasons)) == 6 and reasons[1] == "inference benchmark" and "Pathways" in reasons[5]
    )
    assert all(reason in message for reason, message in zip(reasons, messages, strict=True))


@pytest.mark.parametrize(
    "variables",
    [
        ALLOCATION,
        STEP | {"SLURM_STEP_ID": "4294967290"},
        STEP | {"SLURM_STEP_ID": "-6"},
        {"KUBERNETES_SERVICE_HOST": "127.0.0.1"},
    ],
)
def test_plain_python_in_an_allocation_or_a_pod_waits_for_nobody(start, variables):
    result, call = start(variables)
    assert not result.started and call is None


def test_launchers_supply_the_arguments_and_explicit_ones_win(start):
    result, call = start(TORCH)
    assert (result.started, result.launcher, call.args) == (True, "torchrun", ("head:29500", 4, 1))
    assert (
        call.kwargs == {"local_device_ids": [1], "cluster_detection_method": "deactivate"} | PATIENT
    )
    _, call = start(TORCH | {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_ADDR": "::1"})
    assert call.args[0] == "[::1]:29501"
    _, call = start(TORCH, "other:1", process_id=np.int64(3), local_device_ids=[7])
    assert (call.args, call.kwargs["local_device_ids"]) == (("other:1", 4, 3), [7])
    assert start({"RANK": "junk"}, "other:1", 2, 1)[1].args == ("other:1", 2, 1)


def test_slurm_steps_meet_at_the_first_node_on_ports_of_their_own(start):
    addresses = {start(STEP | {"SLURM_STEP_ID": str(step)})[1].args[0] for step in range(5)}
    assert len(addresses) == 5 and {address.split(":")[0] for address in addresses} == {"rack1n03"}


def test_an_interactive_step_and_a_launcher_inside_a_step_are_not_slurms_job(start):
    with mock.patch.object(os, "isatty", return_value=True):
        assert not start(STEP | {"SLURM_PTY_PORT": "1"})[0].started
    assert start(STEP | TORCH)[1].args == ("head:29500", 4, 1)


def test_the_address_that_a_killed_job_left_is_ignored(tmp_path):
    with subprocess.Popen(["true"]) as dead:
        (tmp_path / "stale").symlink_to(f"127.0.0.1:1 {dead.pid}")
    (tmp_path / "live").symlink_to(f"127.0.0.1:2 {os.getpid()}")
    assert [_rendezvous._read_link(tmp_path / name) for name in ("stale", "live")] == [
        "",
        "127.0.0.1:2",
    ]


def test_mpirun_inside_a_slurm_step_is_mpirun(start):
    uri = {"OMPI_MCA_orte_hnp_uri": "20.0;tcp://127.0.0.5:4673"}
    result, call = start(STEP | OPEN_MPI | uri)
    assert (result.launcher, call.args[1:]) == ("openmpi", (4, 2))
    assert call.args[0].startswith("127.0.0.5:")


def test_open_mpi_4_never_guesses_where_rank_0_is(start, monkeypatch):
    uri = {"OMPI_MCA_orte_hnp_uri": "20.0;tcp://127.0.0.5,127.0.0.6:4673;tcp6://[::1]:4674"}
    with socket.create_server(("127.0.0.6", 0)) as coordinator:
        port = coordinator.getsockname()[1]
        variables = OPEN_MPI | uri | {"JAX_COORDINATOR_PORT": str(port)}
        assert start(variables)[1].args[0] == f"127.0.0.6:{port}"
    monkeypatch.setattr(_rendezvous, "_PATIENCE", 0.1)
    with pytest.raises(TimeoutError, match=r"127.0.0.5 or 127.0.0.6 or ::1 .*JAX_COORDINATOR_ADD"):
        start(variables)
    with pytest.raises(RuntimeError, match="rank 0 runs elsewhere"):
        start(variables | {"OMPI_COMM_WORLD_RANK": "0"})


def test_a_probe_that_has_connected_to_itself_finds_nobody_and_frees_the_port(monkeypatch):
    port = free_port()
    # Linux does this by chance, when it picks the very port as the probe's own.
    unlucky = functools.partial(socket.create_connection, source_address=("127.0.0.1", port))
    monkeypatch.setattr(socket, "create_connection", unlucky)
    assert _rendezvous.first_listener(["127.0.0.1"], port, 0.05) is None
    _rendezvous.fixed("127.0.0.1", port, 0)


def test_only_a_job_on_one_machine_is_kept_to_loopback(start):
    first = TORCH | {"RANK": "0", "JAX_COORDINATOR_ADDRESS": "localhost:1"}
    for local_size, bound in (("4", "localhost:1"), ("2", None)):
        _, call = start(first | {"LOCAL_WORLD_SIZE": local_size})
        assert call.kwargs.get("coordinator_bind_address") == bound


def test_open_mpi_5_across_nodes_fails_at_once_with_the_remedy(start):
    with pytest.raises(RuntimeError, match=r"JAX_COORDINATOR_ADDRESS.*mpi4py"):
        start(OPEN_MPI)
    assert start(OPEN_MPI | {"JAX_COORDINATOR_ADDRESS": "head:1"})[1].args == ("head:1", 4, 2)


def test_process_0_refuses_an_address_that_it_cannot_serve(start):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        address = {
            "RANK": "0",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(taken.getsockname()[1]),
        }
        with pytest.raises(RuntimeError, match="cannot listen on"):
            start(TORCH | address)


def test_tpu_and_kubernetes_are_left_to_jax(start):
    result, call = start({"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "0"})
    assert (result.launcher, call) == ("kubernetes", mock.call(None, None, None, **PATIENT))
    with mock.patch.object(_jax, "on_cloud_tpu", return_value=True):
        result, call = start({})
    assert (result.launcher, call) == ("tpu", mock.call(None, None, None, **PATIENT))


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"RANK": "0"}, "WORLD_SIZE"),
        (TORCH | {"RANK": "4"}, "RANK"),
        (TORCH | {"MASTER_ADDR": ""}, "MASTER_ADDR"),
        (TORCH | {"MASTER_PORT": "http"}, "MASTER_PORT"),
        ({"OMPI_COMM_WORLD_RANK": "1"}, "OMPI_COMM_WORLD_SIZE"),
        (OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": "junk"}, "OMPI_MCA_orte_hnp_uri"),
        ({"MPI_LOCALRANKID": "0", "PMI_SIZE": "2.0"}, "PMI_SIZE"),
        (STEP | {"SLURM_STEP_TASKS_PER_NODE": "2x3"}, "SLURM_STEP_TASKS_PER_NODE"),
        ({"MUSTER_PROCESS_ID": "0"}, "MUSTER_NUM_PROCESSES"),
    ],
)
def test_half_set_or_malformed_variables_are_named(start, variables, name):
    with pytest.raises(ValueError, match=f"^{name} "):
        start(variables)


def test_incomplete_arguments_are_named(start):
    for args, message in [
        (("h:1", 2), "supply process_id"),
        (("h", 2, 0), "HOST:PORT"),
        (("h:65536", 2, 0), "HOST:PORT"),
        (("h:1", 2, 2), "below"),
    ]:
        with pytest.raises(ValueError, match=message):
            start({}, *args)


@pytest.mark.compat
def test_calling_too_late_says_what_to_move():
    jax.devices()
    with pytest.raises(RuntimeError, match="Move the call above"):
        runtime.initialize("127.0.0.1:1", 2, 1)


@pytest.mark.parametrize(
    ("local_size", "local_rank", "visible", "bound", "expected"),
    [
        (8, 3, 8, False, [3]),  # One process for each GPU.
        (1, 0, 8, False, None),  # One for each node.
        (2, 1, 8, False, [4, 5, 6, 7]),
        (8, 3, 1, False, None),  # The launcher has given each its own.
        (2, 1, 2, True, None),
        (None, 3, 8, False, [3]),
        (4, 2, None, False, [2]),
        (None, None, 8, False, None),
    ],
)
def test_local_gpus(local_size, local_rank, visible, bound, expected):
    launch = _launchers.Launch("any", 16, 0, local_size, local_rank, None, bound, 16)
    assert _launchers.local_gpus(launch, visible) == expected


@pytest.mark.parametrize(("tasks", "groups"), [(2, 2), (4, 2), (8, 2), (8, 4), (4, 4)])
def test_tasks_that_slurm_binds_to_their_closest_gpus_share_none(tasks, groups):
    for group_of in (lambda rank: rank % groups, lambda rank: rank * groups // tasks):
        taken, visible = [], 8 // groups
        for rank in range(tasks):
            launch = _launchers.Launch("slurm", 16, 0, tasks, rank, None, False, 8, True)
            own = _launchers.local_gpus(launch, visible) or range(visible)
            taken += [(group_of(rank), gpu) for gpu in own]
        assert len(taken) == len(set(taken)) == 8
