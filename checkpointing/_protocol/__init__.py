"""What the processes of a live job agree on: how it opens, saves, uploads, restores and ends.

It is the only floor that votes.
"""

from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._restore import Refusal, Restored, collector_paused, restore
from muster.checkpointing._protocol._saver import Saver
from muster.checkpointing._protocol._session import Session, wait_for_ending
from muster.checkpointing._protocol._survey import survey
