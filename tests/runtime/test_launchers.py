"""Real launchers. MUSTER_OPEN_MPI_5 names Open MPI 5's mpirun, and MUSTER_TORCHRUN torchrun."""

import concurrent.futures
import contextlib
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import tempfile

import pytest

from muster.runtime import _rendezvous
from tests.helpers import command, need, until

JOB = [sys.executable, pathlib.Path(__file__).with_name("job.py")]
OPEN_MPI = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
ALLOCATION = {
    "SLURM_NTASKS": "64",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_NODELIST": "x",
}


def two_jobs_at_once(launch, launcher, **environment):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = pool.map(lambda name: command(*launch, name, **environment), "ab")
    for name, result in zip("ab", results, strict=True):
        assert result.returncode == 0, result.stderr
        assert result.stdout.count(f"started=True {launcher} ['{name}', '{name}']") == 2


@pytest.mark.parametrize(
    ("program", "options", "launcher"),
    [
        ("mpirun.openmpi", OPEN_MPI, "openmpi"),
        (os.environ.get("MUSTER_OPEN_MPI_5", "MUSTER_OPEN_MPI_5"), OPEN_MPI, "openmpi"),
        ("mpiexec.mpich", ["-n", "2"], "mpich"),
    ],
    ids=["Open MPI 4", "Open MPI 5", "MPICH"],
)
def test_two_mpi_jobs_on_one_machine(program, options, launcher):
    need(shutil.which(program), program)
    two_jobs_at_once([program, *options, *JOB], launcher, **ALLOCATION)


def free_port():
    with _rendezvous.reserve("127.0.0.1") as address:
        return address.split(":")[1]


def test_torchrun_style_variables():
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = pool.map(
            lambda rank: command(*JOB, "a", RANK=rank, LOCAL_RANK=rank, **shared), "01"
        )
    assert [result.stdout for result in results] == ["started=True torchrun ['a', 'a']\n"] * 2


@pytest.mark.skipif("MUSTER_TORCHRUN" not in os.environ, reason="needs MUSTER_TORCHRUN")
def test_torchrun_itself():
    options = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--no-python",
    ]
    result = command(os.environ["MUSTER_TORCHRUN"], *options, *JOB, "a")
    assert result.stdout.count("started=True torchrun ['a', 'a']") == 2, result.stderr


@pytest.fixture
def slurm():
    """A cluster of this one node, with daemons of its own."""
    need(
        os.geteuid() == 0 and all(map(shutil.which, ["slurmctld", "slurmd", "munged"])),
        "root and Slurm",
    )
    with contextlib.ExitStack() as stack:
        root = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        root.chmod(0o755)
        (root / "key").write_bytes(os.urandom(128))
        (root / "key").chmod(0o600)
        node = socket.gethostname().split(".")[0]
        (root / "slurm.conf").write_text(
            f"ClusterName=test\nSlurmctldHost={node}(127.0.0.1)\nSlurmUser=root\n"
            f"SlurmctldPort={free_port()}\nSlurmdPort={free_port()}\n"
            f"AuthInfo=socket={root}/munge\nStateSaveLocation={root}\nSlurmdSpoolDir={root}\n"
            f"SlurmctldPidFile={root}/ctld.pid\nSlurmdPidFile={root}/d.pid\n"
            "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\n"
            "SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\n"
            "SlurmdParameters=config_overrides\n"
            f"NodeName={node} NodeAddr=127.0.0.1 CPUs=8\n"
            "PartitionName=all Nodes=ALL Default=YES State=UP\n"
        )
        (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        environment = {"SLURM_CONF": str(root / "slurm.conf")}
        munge = ["munged", "-F", "-f", f"--socket={root}/munge", f"--key-file={root}/key"]
        munge += [f"--pid-file={root}/munge.pid", f"--seed-file={root}/seed"]
        for daemon in (munge, ["slurmctld", "-D"], ["slurmd", "-D"]):
            process = stack.enter_context(subprocess.Popen(daemon, env=os.environ | environment))
            stack.callback(process.kill)
            until((root / "munge").exists)
        until(lambda: command("sinfo", "-h", "-o", "%t", **environment).stdout.strip() == "idle")
        yield environment


def test_slurm(slurm):
    two_jobs_at_once(["srun", "-n", "2", *JOB], "slurm", **slurm)
    assert "started=False" in command("salloc", "-n", "4", *JOB, "a", **slurm).stdout
    if shutil.which("mpirun.openmpi"):
        nested = command("salloc", "-n", "4", "mpirun.openmpi", *OPEN_MPI, *JOB, "a", **slurm)
        assert nested.stdout.count("started=True openmpi ['a', 'a']") == 2, nested.stderr
