"""A save, from the snapshot to its commit and its upload. See "A save" in docs/architecture.md."""

from muster.checkpointing._save._disk import Disk
from muster.checkpointing._save._redundancy import take_over
from muster.checkpointing._save._saver import NOTHING_LEFT, LastStep, Saver, Threads
from muster.checkpointing._save._staging import Passed, Supervision
from muster.checkpointing._save._tiers import Tiers
from muster.checkpointing._save._uploader import Uploader
