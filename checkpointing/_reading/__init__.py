"""Reads the shards of a save from any source, and verifies each against its checksum.

The tiers above supply the sources.
"""

from muster.checkpointing._reading._audit import Finding, audit
from muster.checkpointing._reading._gathering import (
    PrivateSummary,
    SaveContents,
    in_streams,
    saved_leaves,
    summarise_private,
)
from muster.checkpointing._reading._reader import (
    LARGE,
    Reader,
    Source,
    adjacent,
    batches,
    checksum_of,
)
from muster.checkpointing._reading._rebuilding import combine, with_parity
