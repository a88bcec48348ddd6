"""A barrier namespace for each test case, real multi-process tests, and faults to inject."""

from muster.testing._faults import Delay, Kill, damage_file, wipe_host
from muster.testing._isolation import isolated_barriers
from muster.testing._multiprocess import multiprocess
from muster.testing._processes import Killed, ProcessFailure, reuse_processes, run

__all__ = [
    "Delay",
    "Kill",
    "Killed",
    "ProcessFailure",
    "damage_file",
    "isolated_barriers",
    "multiprocess",
    "reuse_processes",
    "run",
    "wipe_host",
]
