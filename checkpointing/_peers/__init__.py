"""The other processes of a job: where they are, how to read their slots, and how to vote.

It moves bytes and ballots, and does not know what a save is for.
"""

from muster.checkpointing._peers._group import (
    Group,
    SharedError,
    attempt,
    cause,
    failure,
    gravest,
)
from muster.checkpointing._peers._peers import Peers
from muster.checkpointing._peers._schedule import ScheduledSave, StepSchedule
from muster.checkpointing._peers._topology import Topology, discover, warn_if_exposed
from muster.checkpointing._peers._transport import Reply
from muster.checkpointing._peers._votes import Votes, opening_group
