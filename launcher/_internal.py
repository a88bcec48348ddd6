"""All that Muster's other packages may use of `launcher`."""

from muster.launcher._agreement import HOOK_TIMEOUT
from muster.launcher._check import run_command
from muster.launcher._processes._keeper import Program
from muster.launcher._processes._local_job import FailedProcess, LocalJob, Timeouts
from muster.launcher._processes._output import Console
from muster.launcher._records import Settings
from muster.launcher._requests import ask_job
from muster.launcher._run import Hooks, launch_name, run_alone, run_on_cluster
from muster.launcher._status import JobStatus, Restart, read_status
from muster.launcher._tpus import slice_name
