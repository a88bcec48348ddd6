"""Which saves there are, which of them count, and which the store must get or may drop.

It holds pure functions and the ledger that applies them, and touches no file and no other process.
"""

from muster.checkpointing._history._catalog import (
    Catalog,
    Entry,
    Holding,
    Inventory,
    Listing,
    UploadMark,
    join_catalog,
    members_of,
)
from muster.checkpointing._history._digest import Digest, catalog_from, digest_of
from muster.checkpointing._history._history import History
from muster.checkpointing._history._ledger import Ledger
from muster.checkpointing._history._retention import (
    best,
    cut_short,
    is_milestone,
    ranking,
    retained,
)
from muster.checkpointing._history._step_view import StepView
from muster.checkpointing._history._timeline import (
    FALLBACK_STEPS,
    FOREIGN,
    LARGEST_STEP,
    Fallback,
    SaveInfo,
    Timeline,
    new_id,
)
