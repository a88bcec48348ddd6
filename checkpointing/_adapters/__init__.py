"""What the Orbax adapters need: chiefly a local-only manager in front of Orbax's own.

Each step goes to RAM first. Those that Orbax's policy picks then go on to Orbax, once they have
passed the checks. `_tier.py` is the way in. `_front.py` alone touches the core's insides, and
`_orbax.py` alone touches Orbax's.
"""

from muster.checkpointing._adapters import _orbax as orbax_internals
from muster.checkpointing._adapters import _v0_items as v0_items
from muster.checkpointing._adapters._front import AdapterManager
from muster.checkpointing._adapters._orbax import DEFAULT_ITEM, OrbaxManager
from muster.checkpointing._adapters._outline import TreeLeaf, named_leaves
from muster.checkpointing._adapters._ram_step import (
    ItemInfo,
    ItemWriter,
    Offer,
    RamStep,
    write_files,
)
from muster.checkpointing._adapters._requests import (
    LeafRequest,
    NeedsOrbax,
    TreeRequest,
    request_like,
)
from muster.checkpointing._adapters._routing import SaveCall
from muster.checkpointing._adapters._tier import RamTier
