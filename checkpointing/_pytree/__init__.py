"""Turns the user's tree into buffers at a save, and buffers into a tree at a restore.

It is the only floor that moves data to or from devices.
"""

from muster.checkpointing._pytree._metrics import take_metrics
from muster.checkpointing._pytree._pinned import is_staged
from muster.checkpointing._pytree._plan import Plan
from muster.checkpointing._pytree._rotation import Rotation, Sample, Sampling, samples_of, twin_of
from muster.checkpointing._pytree._snapshot import Room, Snapshot, await_step
from muster.checkpointing._pytree._structure import Structure, foreseen_structure, signature
from muster.checkpointing._pytree._targets import Assembly, Contents, Target, spans_of
