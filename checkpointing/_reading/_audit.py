"""Checks every checksum of one copy of a save, without restoring it."""

import dataclasses
from collections.abc import Callable, Iterable

from muster.checkpointing import _base, _layout
from muster.checkpointing._base import Damage
from muster.checkpointing._layout import Layout
from muster.checkpointing._reading import _reader
from muster.checkpointing._reading._reader import Source


@dataclasses.dataclass(frozen=True)
class Finding:
    bundle: int
    problem: str  # It names the file.
    leaf: str | None = None


def audit(
    source: Source, save: str, bundles: Iterable[int], progress: Callable[[int], object]
) -> list[Finding]:
    """`progress` gets the bytes of each batch."""
    findings = []
    layout = None
    for bundle in bundles:
        try:
            with _base.parsing("a list of leaves"):
                layout = layout or Layout(source.header(save).table)
                description = source.describe(save, bundle)
                pieces = layout.pieces(bundle, description)
        except Damage as error:
            findings.append(Finding(bundle, str(error)))
            continue
        batches = list(_reader.batches(pieces))
        while batches:
            batch = batches.pop()
            buffers = [_layout.allocate(piece.nbytes).data for piece in batch]
            try:
                problem = f"{source.read(save, bundle, batch, buffers)} has wrong bytes"
                pairs = zip(batch, buffers, strict=True)
                bad = [
                    piece for piece, data in pairs if not _reader.intact(piece, data, description)
                ]
            except Damage as error:
                if len(batch) > 1:  # Find out which leaves it is.
                    batches += [[piece] for piece in batch]
                    continue
                problem, bad = str(error), batch
            findings += [Finding(bundle, problem, _layout.dotted(layout.path_of(p))) for p in bad]
            progress(sum(piece.nbytes for piece in batch))
    return findings
