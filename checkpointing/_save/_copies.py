"""Fetches what has changed of the bundles that this process keeps for its partners."""

import numpy as np

from muster.checkpointing import _reading
from muster.checkpointing._layout import ABSENT, Piece, PieceOffsets
from muster.checkpointing._local import Manifest, SlotWriter
from muster.checkpointing._reading import Reader
from muster.checkpointing._save._staging import StagedSave
from muster.checkpointing._save._tiers import Tiers


def fetch(tiers: Tiers, staged: StagedSave, manifest: Manifest) -> tuple[SlotWriter, int]:
    """Adds the copies to the manifest. Returns their writer, and the bytes received."""
    template, plan, save = staged.template, staged.template.plan, manifest.save
    reader = Reader(
        save, lambda b: tiers.peers.sources(plan.routes[b or 0].writers, b or 0), plan.layout
    )
    incoming = {bundle: reader.pieces(bundle) for bundle in plan.incoming if bundle in save.bundles}
    if template.received is None or template.received.bundles != incoming:
        template.received = PieceOffsets(plan.layout, incoming)
    writer = staged.writer(tiers.local, "copies", homes := template.received)
    writer.forget_damaged()
    old, piece_map = writer.old, writer.piece_map
    piece_map.checksums = [
        _reading.checksum_of(piece, description)
        for description, pieces in zip(
            map(reader.describe, incoming), incoming.values(), strict=True
        )
        for piece in pieces
    ]
    pairs = zip(piece_map.checksums, old.checksums, strict=True)
    differs = np.array([new != known for new, known in pairs], bool)
    writer.claim(changed := np.flatnonzero(differs | (old.slots == ABSENT)).tolist())
    wanted: dict[int, list[Piece]] = {}
    for number, bundle in zip(changed, homes.bundle_of[changed].tolist(), strict=True):
        wanted.setdefault(bundle, []).append(homes.pieces[number])

    def read(bundle: int, batch: list[Piece], streams: int) -> None:
        first = homes.numbers[bundle].start
        reader.read(bundle, batch, writer.buffers([first + p.number for p in batch]), streams)

    _reading.in_streams(reader, wanted, read)
    manifest.bundles = manifest.bundles | writer.finish({b: reader.describe(b) for b in incoming})
    return writer, int(homes.padded[changed].sum())
