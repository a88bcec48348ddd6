"""Checks every checksum of one copy of a save, without restoring it."""

import dataclasses
from collections.abc import Callable, Iterable

from muster.checkpointing import _layout, _leaves, _reader, _records
from muster.checkpointing._catalog import Inventory
from muster.checkpointing._errors import Damage
from muster.checkpointing._layout import Layout
from muster.checkpointing._local import LocalTier
from muster.checkpointing._sources import OwnSlots, Source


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
            with _records.parsing("a list of leaves"):
                layout = layout or Layout.parse(source.header(save)["table"])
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
            findings += [
                Finding(bundle, problem, _leaves.dotted(layout.leaves[p.leaf].path)) for p in bad
            ]
            progress(sum(piece.nbytes for piece in batch))
    return findings


def drop_damaged(slots: LocalTier, inventory: Inventory) -> list[str]:
    """Takes the bundles with a wrong checksum out of `inventory`, and returns the problems."""
    problems = set()
    for holding in inventory["holdings"]:
        findings = audit(OwnSlots(slots), holding["save"]["id"], holding["bundles"], lambda _: None)
        holding["bundles"] = sorted(set(holding["bundles"]) - {f.bundle for f in findings})
        problems |= {finding.problem for finding in findings}
    return sorted(problems)
