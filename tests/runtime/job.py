"""What the real launchers start."""

import sys

from muster import barrier, runtime

result = runtime.initialize()
names = sorted(barrier.all_gather(sys.argv[1]).values())
sys.stdout.write(f"started={result.started} {result.launcher} {names}\n")
