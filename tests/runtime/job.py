"""What the real launchers start."""

import sys
import tempfile

import jax

from muster import barrier, checkpointing, runtime

result = runtime.initialize()
names = sorted(barrier.all_gather(sys.argv[1]).values())
# Each process sends its value to a partner, over the interface that reaches the coordinator.
with tempfile.TemporaryDirectory() as local, checkpointing.CheckpointManager(local) as manager:
    manager.save(0, {"process": jax.process_index()})
sys.stdout.write(f"started={result.started} {result.launcher} {names}\n")
