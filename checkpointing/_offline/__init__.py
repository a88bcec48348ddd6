"""Lists, verifies and exports checkpoints without a job.

The `muster` command is built on it.
"""

from muster.checkpointing._offline._archive import Gone, Run, open_runs
from muster.checkpointing._offline._export import to_orbax, to_safetensors
