"""Reads what each launcher says about a job from its environment variables."""

import dataclasses
import functools
import glob
import importlib.util
import math
import os
import re
import zlib
from collections.abc import Callable, Mapping

from muster.runtime import _rendezvous
from muster.runtime._rendezvous import EXPLICIT_REMEDY, Meeting

Environment = Mapping[str, str]

GPU_VARIABLES = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # The batch script, and salloc's own shell.


@dataclasses.dataclass(frozen=True)
class Launch:
    """This process's place in a job."""

    launcher: str
    size: int
    rank: int
    local_size: int | None
    local_rank: int | None
    meet: Callable[[], Meeting]
    owns_visible_gpus: bool = False
    gpus_on_node: int | None = None  # Of all the job's processes there, if the launcher says.
    binds_closest: bool = False

    @property
    def spread(self) -> bool:
        """Whether the job is known to have several nodes."""
        return self.local_size not in (None, self.size)


def detect(environ: Environment) -> Launch | None:
    """The innermost launcher wins: `muster run` or torchrun may sit under mpirun, under Slurm."""
    readers = (_muster, _torchrun, _open_mpi, _mpich, _slurm, _torch_style)
    return next(filter(None, (read(environ) for read in readers)), None)


def visible_gpus(launch: Launch) -> int | None:
    """How many GPUs this process can see, or None if that is unknown."""
    for name in GPU_VARIABLES:
        if name in os.environ:
            return len([gpu for gpu in os.environ[name].split(",") if gpu.strip()])
    return launch.gpus_on_node or len(glob.glob("/dev/nvidia[0-9]*")) or None


def local_gpus(launch: Launch, visible: int | None) -> list[int] | None:
    """Which of the `visible` GPUs this process takes. None means all of them."""
    if launch.local_rank is None or launch.local_size == 1 or launch.owns_visible_gpus:
        return None
    if visible is None:
        return [launch.local_rank]
    sharers, rank = launch.local_size or visible, launch.local_rank
    # With `--gpu-bind=closest`, each group of processes sees its own GPUs. Slurm fills the groups
    # either one after another or in turn, and in both cases this gives a group distinct ranks.
    groups = (launch.gpus_on_node or 0) // max(visible, 1) if launch.binds_closest else 1
    if groups > 1:
        sharers = -(-sharers // groups)
        rank = (rank + rank // math.lcm(sharers, groups)) % sharers
    if sharers == 1 or visible <= 1 or visible < sharers:
        return None  # The launcher gave each process its own GPUs, or there are too few to divide.
    each = visible // sharers
    return list(range(rank * each, (rank + 1) * each))


def _text(environ: Environment, name: str) -> str:
    if value := environ.get(name, "").strip():
        return value
    raise ValueError(
        f"{name} is not set, but the launcher's other variables are. Set it, or unset the others."
    )


def _number(environ: Environment, name: str, low: int = 0, high: int = 2**32) -> int:
    value = _text(environ, name)
    if not value.isdecimal() or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, but is {value!r}.")
    return int(value)


def _place(environ: Environment, size: str, rank: str) -> tuple[int, int]:
    count = _number(environ, size, low=1)
    return count, _number(environ, rank, high=count - 1)


def _muster(environ: Environment) -> Launch | None:
    names = ("MUSTER_NUM_PROCESSES", "MUSTER_PROCESS_ID", "MUSTER_COORDINATOR_ADDRESS")
    if not any(name in environ for name in names):
        return None
    size, rank = _place(environ, *names[:2])
    address = _text(environ, names[2])
    local = ("MUSTER_LOCAL_NUM_PROCESSES", "MUSTER_LOCAL_PROCESS_ID")
    local_size, local_rank = _place(environ, *local) if local[0] in environ else (size, rank)
    return Launch("muster", size, rank, local_size, local_rank, lambda: _rendezvous.given(address))


def _torchrun(environ: Environment) -> Launch | None:
    return _torch_style(environ) if "TORCHELASTIC_RUN_ID" in environ else None


def _torch_style(environ: Environment) -> Launch | None:
    if "RANK" not in environ and "WORLD_SIZE" not in environ:
        return None
    size, rank = _place(environ, "WORLD_SIZE", "RANK")
    local_size = _number(environ, "LOCAL_WORLD_SIZE", 1) if "LOCAL_WORLD_SIZE" in environ else None
    local_rank = _number(environ, "LOCAL_RANK") if "LOCAL_RANK" in environ else None

    def meet() -> Meeting:
        host, port = _text(environ, "MASTER_ADDR"), _number(environ, "MASTER_PORT", 1, 65535)
        if environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return _rendezvous.fixed(host, port, rank)
        # torchrun's own store listens on MASTER_PORT.
        if local_size == size:
            attempt = environ.get("TORCHELASTIC_RESTART_COUNT")
            return _rendezvous.on_this_machine(f"torchrun {port} {attempt}", rank)
        return _rendezvous.fixed(host, port + 1, rank)

    return Launch("torchrun", size, rank, local_size, local_rank, meet)


def _open_mpi(environ: Environment) -> Launch | None:
    if "OMPI_COMM_WORLD_SIZE" not in environ and "OMPI_COMM_WORLD_RANK" not in environ:
        return None
    size, rank = _place(environ, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")
    local_size, local_rank = _place(
        environ, "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"
    )

    def meet() -> Meeting:
        job = f"openmpi {_text(environ, 'PMIX_NAMESPACE')}"
        if local_size == size:
            return _rendezvous.on_this_machine(f"{job} {environ.get('PMIX_SERVER_URI2')}", rank)
        if "MASTER_ADDR" in environ:
            return _rendezvous.fixed(_text(environ, "MASTER_ADDR"), _port(environ, job), rank)
        if "OMPI_MCA_orte_hnp_uri" in environ:  # Only version 4 has it.
            return _beside_mpirun(environ, _port(environ, job), rank)
        if importlib.util.find_spec("mpi4py"):
            return _rendezvous.through_mpi4py(rank)
        raise RuntimeError(
            "Open MPI 5 does not tell ranks on other nodes where rank 0 runs. "
            f"{EXPLICIT_REMEDY}, or install mpi4py."
        )

    return Launch("openmpi", size, rank, local_size, local_rank, meet)


def _beside_mpirun(environ: Environment, port: int, rank: int) -> Meeting:
    """Puts the coordinator on mpirun's host, whose URI lists all its addresses, in no set order."""
    uri = _text(environ, "OMPI_MCA_orte_hnp_uri")
    if environ.get("OMPI_MCA_orte_local_daemon_uri") == uri:
        return _rendezvous.fixed(_rendezvous.LOOPBACK, port, rank)
    if rank == 0:
        raise RuntimeError(
            "Open MPI 4 tells the ranks only where mpirun runs, and rank 0 runs elsewhere. "
            f"Start mpirun on rank 0's host. Or: {EXPLICIT_REMEDY}."
        )
    lists = re.findall(r"tcp6?://([^;]+):\d+", uri)
    if not (hosts := [host.strip("[]") for found in lists for host in found.split(",")]):
        raise ValueError(f"OMPI_MCA_orte_hnp_uri must hold tcp://HOST:PORT, but is {uri!r}.")
    return _rendezvous.at_one_of(hosts, port)


def _mpich(environ: Environment) -> Launch | None:
    # Slurm sets PMI_RANK too, but only MPICH's own launcher sets these.
    if "MPI_LOCALRANKID" not in environ and "MPI_LOCALNRANKS" not in environ:
        return None
    size, rank = _place(environ, "PMI_SIZE", "PMI_RANK")
    local_size, local_rank = _place(environ, "MPI_LOCALNRANKS", "MPI_LOCALRANKID")

    def meet() -> Meeting:
        return _rendezvous.through_pmi(_number(environ, "PMI_FD"), rank, local_size == size)

    return Launch("mpich", size, rank, local_size, local_rank, meet)


def _slurm(environ: Environment) -> Launch | None:
    # An allocation sets SLURM_NTASKS and SLURM_PROCID too, but only srun starts a step.
    if "SLURM_STEP_ID" not in environ or _text(environ, "SLURM_STEP_ID").startswith("-"):
        return None
    step = _number(environ, "SLURM_STEP_ID")
    if step >= _FIRST_SPECIAL_SLURM_STEP:
        return None
    size, rank = _place(environ, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID")
    if "SLURM_PTY_PORT" in environ and os.isatty(0):
        return None  # The shell of `srun --pty bash`, whose other tasks run no Python.
    if "RANK" in environ and environ.get("WORLD_SIZE", str(size)).strip() != str(size):
        return None  # The task is a launcher of the user's own.
    tasks = _tasks_per_node(environ)
    local_size = tasks[_number(environ, "SLURM_NODEID", high=len(tasks) - 1)]
    job = f"slurm {_text(environ, 'SLURM_JOB_ID')}.{step} {environ.get('SLURM_SRUN_COMM_PORT')}"
    meet: Callable[[], Meeting] = functools.partial(_rendezvous.on_this_machine, job, rank)
    if len(tasks) > 1:
        host = _first_host(_text(environ, "SLURM_STEP_NODELIST"))
        # Jobs that share a node have ids that lie close together, so these never share a port.
        number = 31 * _number(environ, "SLURM_JOB_ID") + step
        meet = functools.partial(_rendezvous.fixed, host, _port(environ, number), rank)
    gpus = _number(environ, "SLURM_GPUS_ON_NODE") if "SLURM_GPUS_ON_NODE" in environ else None
    local_rank, binding = _number(environ, "SLURM_LOCALID"), _gpu_binding(environ)
    owns = bool(re.search(r"per_task|map_gpu|mask_gpu|single", binding))
    return Launch(
        "slurm", size, rank, local_size, local_rank, meet, owns, gpus, "closest" in binding
    )


def _gpu_binding(environ: Environment) -> str:
    """The text of `--gpu-bind`, whose default `--gpus-per-task` changes."""
    for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND"):
        if found := re.search(r"gpu:[^+;]*", environ.get(name, "")):
            return found[0]
    per_task = "SLURM_GPUS_PER_TASK" in environ or "gpu" in environ.get("SLURM_TRES_PER_TASK", "")
    return environ.get("SLURM_GPU_BIND", "per_task" if per_task else "none")


def _tasks_per_node(environ: Environment) -> list[int]:
    """Expands '2(x3),1' to [2, 2, 2, 1]."""
    value = _text(environ, "SLURM_STEP_TASKS_PER_NODE")
    counts: list[int] = []
    for term in value.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:\(x(\d{1,6})\))?", term)):
            raise ValueError(
                f"SLURM_STEP_TASKS_PER_NODE must look like '2(x3),1', but is {value!r}."
            )
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _first_host(nodes: str) -> str:
    """The first name in a host list such as 'rack[1-2]n[03,07-09],spare'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _port(environ: Environment, job: str | int) -> int:
    """A port that every node can work out alone, above the range that Linux hands out."""
    for name in ("JAX_COORDINATOR_PORT", "MASTER_PORT"):
        if name in environ:
            return _number(environ, name, 1, 65535)
    return 61000 + (job if isinstance(job, int) else zlib.crc32(job.encode())) % 4536
