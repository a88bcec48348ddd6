"""How much of a disk the local tier needs. Pure functions."""

from collections.abc import Collection, Sequence

from muster.checkpointing._base import LocalCheckpointOptions
from muster.checkpointing._layout._placement import Route
from muster.checkpointing._layout._table import Layout, pad
from muster.runtime._internal import describe_size


def slot_bytes(layout: Layout, routes: Sequence[Route], on: Collection[int], private: int) -> int:
    """One save's bytes on some processes, if each private bundle takes `private` bytes."""
    keepers = [sum(p in on for p in (*route.writers, *route.receivers)) for route in routes]
    per_map = [sum(keepers[bundle] for bundle in bundles) for bundles in layout.maps]
    shared = sum(
        per_map[leaf.map] * pad(leaf.spec.nbytes(leaf.shard))
        for leaf in layout.leaves
        if leaf.spec and leaf.map is not None
    )
    return shared + private * sum(keepers[layout.shared :])


def slot_count(keep: int, is_uploading: bool) -> int:
    """One slot is for the next save, and one is for an upload that outlasts its step's place."""
    return keep + 1 + is_uploading


def shortage(
    slot: int, room: int, copies: int, options: LocalCheckpointOptions, has_persistent: bool
) -> str | None:
    """None if the slots fit in `room` bytes. `copies` is the number that a slot's size is for."""
    slots = slot_count(options.max_to_keep, has_persistent)
    if slots * slot <= room:
        return None
    remedies, best = [], 0
    for fewer in range(copies, 0, -1):
        keep = min(options.max_to_keep, room * copies // (slot * fewer) - 1 - has_persistent)
        if keep > best:
            best = keep
            changes = [f"copies={fewer}"] * (fewer < copies)
            remedies.append(
                ", ".join(changes + [f"max_to_keep={keep}"] * (keep < options.max_to_keep))
            )
    advice = " or ".join(f"LocalCheckpointOptions({remedy})" for remedy in remedies)
    return (
        f"needs {describe_size(slots * slot)} for {slots} slots if every leaf changes, but its "
        f"disk has room for {describe_size(room)}. Make the disk larger"
        + (f", or pass {advice}" if advice else ", or use more hosts: no option would fit")
    )
