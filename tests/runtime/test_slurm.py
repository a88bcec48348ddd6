"""A real Slurm, with daemons of its own, on two hosts."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

from muster.runtime._start import _launchers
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
        "SlurmdParameters=config_overrides\nNodeName=north,south CPUs=8 Gres=gpu:8\n"
        "GresTypes=gpu\n"
        "PartitionName=all Nodes=ALL Default=YES State=UP\n"
    )
    for number in range(8):  # Slurm only checks that the files exist.
        os.mknod(root / f"gpu{number}", 0o20600, os.makedev(195, number))
    (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-7]\n")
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


def test_each_task_takes_its_own_gpus(slurm, tmp_path):
    """The tasks only write down their variables, since importing JAX in each takes far longer."""
    script = write_script(
        tmp_path,
        """
        import json, os
        with open(f"{__file__}.{os.environ['SLURM_PROCID']}", "w") as file:
            json.dump(dict(os.environ), file)
        """,
    )

    def gpus(path):
        variables = path.read_text()
        path.unlink()
        with mock.patch.dict(os.environ, json.loads(variables), clear=True):
            launch = _launchers.detect(os.environ)
            seen = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
            own = _launchers.local_gpus(launch, _launchers.visible_gpus(launch))
        return "".join(seen if own is None else [seen[i] for i in own])

    for options, expected in {
        "--gpus-per-task=1 --gpu-bind=none": ["0", "1"],
        "--gpus-per-task=4": ["0123", "4567"],
        "--gres=gpu:8 --gpu-bind=mask_gpu:0x0f,0xf0": ["0123", "4567"],
        "--gres=gpu:8": ["0123", "4567"],
    }.items():
        options = ["-N1", "-n2", *options.split()]
        # Slurm sets other variables if the options are the allocation's, as with sbatch.
        for launch in (["srun", *options], ["salloc", *options, "srun"]):
            result = command(*slurm, *launch, sys.executable, script)
            assert sorted(map(gpus, tmp_path.glob("script.py.*"))) == expected, (launch, result)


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
    sbatch = ["sbatch", "--parsable", "--nodes=2", "--output", log, recipe, sys.executable, script]
    number = command(*slurm, *sbatch).stdout.strip()

    def ending():  # `sbatch --wait` would look only after 2, 10 and 42 s.
        time.sleep(0.3)
        job = command(*slurm, "scontrol", "show", "job", number).stdout
        return re.search(r"JobState=(COMPLETED|FAILED).*ExitCode=(\S+)", job, re.DOTALL)

    assert until(ending, 90).groups() == ("COMPLETED", "0:0"), log.read_text()
    assert all(f"{node} restored {{'node': '{node}'}}" in log.read_text() for node in hosts.NAMES)


def test_the_recipe_for_muster_run_goes_on_when_a_node_goes_down(slurm, remote, tmp_path, cli):
    script = write_script(
        tmp_path,
        """
        import os, pathlib, socket, time
        import jax
        from muster import barrier, checkpointing, runtime

        runtime.initialize()
        node, root = socket.gethostname(), pathlib.Path(__file__).parent
        with checkpointing.CheckpointManager(root / node) as manager:
            if restored := manager.restore({"x": jax.numpy.zeros(2)}):
                (root / "resumed").write_text(f"{node} {jax.process_count()} {restored.step}")
            else:
                mesh = jax.sharding.Mesh(jax.devices(), "x")
                whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
                manager.save(7, {"x": jax.jit(lambda: jax.numpy.ones(2), out_shardings=whole)()})
                manager.wait_until_finished()
                (root / f"launcher-{node}").symlink_to(str(os.getppid()))
            while not (root / "finish").exists():
                time.sleep(0.05)
        """,
    )
    log, recipe, job = tmp_path / "log", ROOT / "examples" / "slurm_hosts.sh", tmp_path / "job"
    sbatch = ["sbatch", "--nodes=2", "--output", log, recipe, "--hosts=1:2", "--rendezvous", job]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    cable = [*hosts.on(remote, "south"), "ip", "link", "set", "cable"]
    assert command(*slurm, *sbatch, script, PATH=path).returncode == 0
    try:
        until((tmp_path / "launcher-south").is_symlink)
        command(*cable, "down")
        os.kill(int(os.readlink(tmp_path / "launcher-south")), signal.SIGKILL)
        until((tmp_path / "resumed").exists)
        down = ["scontrol", "update", "nodename=south", "state=down", "reason=lost"]
        assert command(*slurm, *down).returncode == 0
        until(lambda: "Node failure on south" in log.read_text())
    finally:
        (tmp_path / "finish").touch()
        command(*cable, "up")
        print(log.read_text())
    until(lambda: cli("status", job).stdout.startswith("State: finished"))
    assert (tmp_path / "resumed").read_text() == "north 1 7"
    until(lambda: not command(*slurm, "squeue", "-h", "-t", "running").stdout)


@pytest.mark.parametrize("recipe", ["slurm.sh", "slurm_hosts.sh"])
def test_a_recipe_gets_the_whole_node_and_passes_a_sigterm_on(slurm, tmp_path, recipe):
    script = write_script(
        tmp_path,
        """
        import os, signal, sys, time

        def save(*_):
            time.sleep(1)
            print("saved", flush=True)
            sys.exit()

        signal.signal(signal.SIGTERM, save)
        print("has", os.environ["SLURM_CPUS_ON_NODE"], os.environ["SLURM_GPUS_ON_NODE"], flush=True)
        time.sleep(600)
        """,
    )
    log, recipe = tmp_path / "log", ROOT / "examples" / recipe
    shown = re.search(r"# sbatch --nodes=\d+ (.*) slurm", recipe.read_text())[1]
    arguments = [sys.executable, script] if recipe.name == "slurm.sh" else [script]
    sbatch = ["sbatch", "--parsable", "--nodes=1", shown, "--output", log, recipe, *arguments]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    number = command(*slurm, *sbatch, PATH=path).stdout.strip()
    until(lambda: log.exists() and "has 8 8" in log.read_text())
    command(*slurm, "scancel", "--batch", "--signal=TERM", number)
    until(lambda: "ExitCode=143" in command(*slurm, "scontrol", "show", "job", number).stdout)
    assert log.read_text().count("has") == log.read_text().count("saved") == 1
