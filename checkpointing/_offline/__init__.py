"""Reads, lists, verifies and exports checkpoints without a job, or beside one.

`load`, `follow` and the `muster` command are built on it.
"""

from muster.checkpointing._offline._archive import Convention, Gone, Run, open_runs
from muster.checkpointing._offline._export import to_orbax, to_safetensors
from muster.checkpointing._offline._following import follow
from muster.checkpointing._offline._loading import load
from muster.checkpointing._offline._requesting import request_save
