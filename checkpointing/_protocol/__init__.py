"""What the processes of a live job agree on: how it opens, saves, uploads, restores and ends.

It is the only floor that votes.
"""

from muster.checkpointing._protocol import _exits
from muster.checkpointing._protocol._deletion import delete, delete_after
from muster.checkpointing._protocol._opening import open_session
from muster.checkpointing._protocol._restore import restore
from muster.checkpointing._protocol._staging import Passed
