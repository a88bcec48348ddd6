"""What the real launchers start."""

import sys

from muster import barrier, runtime

result = runtime.initialize()
print(
    f"started={result.started} {result.launcher} {sorted(barrier.all_gather(sys.argv[1]).values())}\n",
    end="",
)
