"""The monitor: a small process beside each of a job's processes, which ends it when it must.

It is a process of its own so that it still works when the training process is stopped or holds the
GIL. The monitors talk over their own connections, since JAX's coordination service stops with
process 0. This folder uses only the standard library, so a monitor starts without importing JAX.
"""

from muster.runtime._monitor._clock import Clock
from muster.runtime._monitor._inspection import STACK_SIGNAL, describe_stack, is_library, is_musters
from muster.runtime._monitor._progress import NO_STEP, PAGE, ProgressPage, new_page
from muster.runtime._monitor._stragglers import Batch
from muster.runtime._monitor._verdict import HANG_STATUS
from muster.runtime._monitor._wire import ping_seconds
