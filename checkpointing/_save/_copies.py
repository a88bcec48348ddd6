"""Fetches what has changed of the bundles that this process keeps for its partners."""

import numpy as np

from muster.checkpointing import _reading
from muster.checkpointing._local import Filling, Manifest
from muster.checkpointing._model import ABSENT, Homes, Piece
from muster.checkpointing._reading import Reader
from muster.checkpointing._save._staging import StagedSave
from muster.checkpointing._save._tiers import Tiers


def fetch(tiers: Tiers, staged: StagedSave, manifest: Manifest) -> tuple[Filling, int]:
    """Adds the copies to the manifest. Returns their writer, and the bytes received."""
    template, plan, save = staged.template, staged.template.plan, manifest.save
    reader = Reader(
        save, lambda b: tiers.peers.sources(plan.routes[b or 0].writers, b or 0), plan.layout
    )
    incoming = {bundle: reader.pieces(bundle) for bundle in plan.incoming if bundle in save.bundles}
    if template.received is None or template.received.bundles != incoming:
        template.received = Homes(plan.layout, incoming)
    filling = staged.writer(tiers.local, "copies", homes := template.received)
    filling.forget_damaged()
    old, stock = filling.old, filling.stock
    stock.checksums = [
        _reading.checksum_of(piece, description)
        for description, pieces in zip(
            map(reader.describe, incoming), incoming.values(), strict=True
        )
        for piece in pieces
    ]
    pairs = zip(stock.checksums, old.checksums, strict=True)
    differs = np.array([new != known for new, known in pairs], bool)
    filling.claim(changed := np.flatnonzero(differs | (old.slots == ABSENT)).tolist())
    wanted: dict[int, list[Piece]] = {}
    for number, bundle in zip(changed, homes.bundle_of[changed].tolist(), strict=True):
        wanted.setdefault(bundle, []).append(homes.pieces[number])

    def read(bundle: int, batch: list[Piece], streams: int) -> None:
        first = homes.numbers[bundle].start
        reader.read(bundle, batch, filling.buffers([first + p.number for p in batch]), streams)

    _reading.in_streams(reader, wanted, read)
    manifest.bundles = manifest.bundles | filling.finish({b: reader.describe(b) for b in incoming})
    return filling, int(homes.padded[changed].sum())
