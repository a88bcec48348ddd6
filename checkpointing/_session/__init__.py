"""An open manager, as its processes act together: opening, restoring, deleting and ending."""

from muster.checkpointing._session._deletion import delete, delete_after
from muster.checkpointing._session._early_upload import EarlyTrigger, agree_on_saves
from muster.checkpointing._session._ending import Cause, Ending, Situation, decide_ending
from muster.checkpointing._session._opening import open_session
from muster.checkpointing._session._ram_run import RamRun
from muster.checkpointing._session._restore import restore
from muster.checkpointing._session._session import Session
from muster.checkpointing._session._survey import survey
