"""A real Slurm, with daemons of its own, on two hosts."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from tests import hosts
from tests.helpers import ROOT, command, need, until, write_script
from tests.runtime.launching import JOB, OPEN_MPI, ranks_that_met, two_jobs_at_once


@pytest.fixture
def slurm(remote):
    """The start of a command line that runs on the cluster's first node."""
    need(all(map(shutil.which, ["slurmctld", "slurmd", "munged"])), "Slurm")
    root = remote.parent
    root.chmod(0o755)
    (root / "key").write_bytes(os.urandom(128))
    (root / "key").chmod(0o600)
    (root / "slurm.conf").write_text(
        "ClusterName=test\nSlurmctldHost=north\nSlurmUser=root\n"
        f"AuthInfo=socket={root}/munge\nStateSaveLocation={root}\nSlurmdSpoolDir={root}/%n\n"
        f"SlurmctldPidFile={root}/ctld.pid\nSlurmdPidFile={root}/%n.pid\n"
        "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\n"
        "SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\n"
        "SlurmdParameters=config_overrides\nNodeName=north,south CPUs=8\n"
        "PartitionName=all Nodes=ALL Default=YES State=UP\n"
    )
    (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    munge = ["munged", "-F", "-f", f"--socket={root}/munge", f"--key-file={root}/key"]
    munge += [f"--pid-file={root}/munge.pid", f"--seed-file={root}/seed"]

    def on(host):
        return [*hosts.on(remote, host), "env", f"SLURM_CONF={root}/slurm.conf"]

    daemons = [[*on("north"), "slurmctld", "-D"], *([*on(h), "slurmd", "-D"] for h in hosts.NAMES)]
    with contextlib.ExitStack() as stack:
        for daemon in (munge, *daemons):
            stack.callback(stack.enter_context(subprocess.Popen(daemon)).kill)
            until((root / "munge").exists)
        until(lambda: command(*on("north"), "sinfo", "-h", "-o", "%t").stdout.strip() == "idle")
        yield on("north")


def test_slurm(slurm):
    for nodes in ("1", "2"):
        two_jobs_at_once([*slurm, "srun", "-N", nodes, "-n", "2", *JOB], "slurm")
    assert "started=False" in command(*slurm, "salloc", "-n", "4", *JOB, "a").stdout
    need(shutil.which("mpirun.openmpi"), "mpirun.openmpi")
    nested = command(*slurm, "salloc", "-n", "4", "mpirun.openmpi", *OPEN_MPI, *JOB, "a")
    assert ranks_that_met(nested, "openmpi", "a") == 2


def test_the_recipe_restarts_a_step_on_the_nodes_that_hold_its_checkpoint(slurm, tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, signal, socket, time
        from muster import barrier, checkpointing, runtime

        runtime.initialize()
        node = socket.gethostname()
        with checkpointing.CheckpointManager(f"{__file__}.{node}") as manager:
            if restored := manager.restore({"node": ""}):
                os.write(1, f"{node} restored {restored.state}\\n".encode())
            else:
                manager.save(0, {"node": node})
                manager.wait_until_finished()
                barrier.wait()
                if node == "south":
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(600)
        """,
    )
    log, recipe = tmp_path / "log", ROOT / "examples" / "slurm.sh"
    sbatch = ["sbatch", "--wait", "--nodes=2", "--output", log, recipe, sys.executable, script]
    assert command(*slurm, *sbatch, timeout=90).returncode == 0, log.read_text()
    assert all(f"{node} restored {{'node': '{node}'}}" in log.read_text() for node in hosts.NAMES)
