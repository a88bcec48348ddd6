"""Reads, lists, verifies and exports checkpoints without a job, or beside one.

`load`, `follow` and the `muster` command are built on it.
"""

from muster.checkpointing._offline._archive import Convention, Gone, Run, open_runs
from muster.checkpointing._offline._export import to_orbax
from muster.checkpointing._offline._following import follow
from muster.checkpointing._offline._loading import load
from muster.checkpointing._offline._requesting import request_save
from muster.checkpointing._offline._tensor_export import Selection, is_float, to_safetensors
