"""Real launchers, on one host and across two.

MUSTER_OPEN_MPI_5 names Open MPI 5's mpirun, and MUSTER_TORCHRUN torchrun. MUSTER_MPI4PY names a
directory with mpi4py, which the other cases must not see.
"""

import concurrent.futures
import os
import pathlib
import shutil

import pytest

from tests import hosts
from tests.helpers import command, free_port, need
from tests.runtime.launching import JOB, OPEN_MPI, ranks_that_met, two_jobs_at_once

OPEN_MPI_5 = os.environ.get("MUSTER_OPEN_MPI_5", "MUSTER_OPEN_MPI_5")
TORCHRUN = os.environ.get("MUSTER_TORCHRUN", "MUSTER_TORCHRUN")
ALLOCATION = {
    "SLURM_NTASKS": "64",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_NODELIST": "x",
}


@pytest.mark.parametrize(
    ("program", "options", "launcher"),
    [
        ("mpirun.openmpi", OPEN_MPI, "openmpi"),
        (OPEN_MPI_5, OPEN_MPI, "openmpi"),
        ("mpiexec.mpich", ["-n", "2"], "mpich"),
    ],
    ids=["Open MPI 4", "Open MPI 5", "MPICH"],
)
def test_two_mpi_jobs_on_one_machine(program, options, launcher):
    need(shutil.which(program), program)
    two_jobs_at_once([program, *options, *JOB], launcher, **ALLOCATION)


def test_torchrun_style_variables():
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port())}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = pool.map(
            lambda rank: command(*JOB, "a", RANK=rank, LOCAL_RANK=rank, **shared), "01"
        )
    assert [result.stdout for result in results] == ["started=True torchrun ['a', 'a']\n"] * 2


def open_mpi_across(remote, program, *options):
    need(shutil.which(program), program)
    mpirun = [program, *OPEN_MPI, "--host", "north,south", *options]
    if program == OPEN_MPI_5:  # Unlike version 4, it must be told which addresses lead anywhere.
        mpirun += ["--prtemca", "plm_ssh_agent", remote]
        mpirun += ["--prtemca", "prte_if_include", hosts.NETWORK]
    else:
        mpirun += ["--mca", "plm_rsh_agent", remote]
    return command(*hosts.on(remote, "north"), *mpirun, *JOB, "a")


def test_open_mpi_4_across_hosts_whose_first_address_leads_nowhere(remote):
    result = open_mpi_across(remote, "mpirun.openmpi")
    assert ranks_that_met(result, "openmpi", "a") == 2


def test_open_mpi_5_across_hosts_fails_at_once_and_both_remedies_work(remote):
    result = open_mpi_across(remote, OPEN_MPI_5)
    assert result.returncode and "JAX_COORDINATOR_ADDRESS" in result.stderr
    need("MUSTER_MPI4PY" in os.environ, "MUSTER_MPI4PY")
    library = pathlib.Path(OPEN_MPI_5).parent.parent / "lib" / "libmpi.so"
    for remedy in (
        ["-x", "JAX_COORDINATOR_ADDRESS=north:4000"],
        ["-x", f"PYTHONPATH={os.environ['MUSTER_MPI4PY']}", "-x", f"MPI4PY_LIBMPI={library}"],
    ):
        result = open_mpi_across(remote, OPEN_MPI_5, *remedy)
        assert ranks_that_met(result, "openmpi", "a") == 2


def test_mpich_across_hosts_with_rank_0_away_from_the_launcher_or_nameless(remote):
    need(shutil.which("mpiexec.mpich"), "mpiexec.mpich")
    mpiexec = ["mpiexec.mpich", "-launcher", "rsh", "-launcher-exec", remote]
    mpiexec = [*hosts.on(remote, "north"), *mpiexec, "-hosts", "south,north"]
    assert ranks_that_met(command(*mpiexec, *JOB, "a"), "mpich", "a") == 2
    renamed = ["unshare", "--uts", "sh", "-c", 'hostname nameless && exec "$@"', "sh"]
    result = command(*mpiexec, *renamed, *JOB, "a", timeout=60)
    assert result.returncode and "'nameless' cannot resolve" in result.stderr


def test_torchrun_itself(remote):
    need(shutil.which(TORCHRUN), TORCHRUN)
    torchrun = [*hosts.on(remote, "north"), TORCHRUN, "--no-python"]
    two_jobs_at_once([*torchrun, "--standalone", "--nproc-per-node=2", *JOB], "torchrun")


@pytest.mark.parametrize(
    "options",
    [["--master-addr=north", "--node-rank={}"], ["--rdzv-backend=c10d", "--rdzv-endpoint=north"]],
    ids=["static", "c10d"],
)
def test_torchrun_across_hosts(remote, options):
    need(shutil.which(TORCHRUN), TORCHRUN)

    def agent(rank, host):
        torchrun = [TORCHRUN, "--no-python", "--nnodes=2"]
        torchrun += [option.format(rank) for option in options]
        return command(*hosts.on(remote, host), *torchrun, *JOB, "a")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = pool.map(agent, range(2), hosts.NAMES)
    assert [ranks_that_met(result, "torchrun", "a") for result in results] == [1, 1]
