"""The hosts compare what they hold."""

from absl import logging

from muster.checkpointing import _history, _local
from muster.checkpointing._history import Catalog, Digest, Inventory, Listing
from muster.checkpointing._peers import Group
from muster.checkpointing._save import Tiers
from muster.runtime._internal import printable

_Holdings = tuple[Inventory, Listing | None]


def survey(tiers: Tiers, group: Group, verify: bool = False, as_owner: bool = False) -> Catalog:
    """Collective. With `verify`, a bundle counts only if all its checksums are right."""
    problem = "Cannot list the checkpoints"

    def report() -> _Holdings:
        inventory = tiers.local.scan()
        problems = tiers.local.problems + (
            _local.drop_damaged(tiers.local, inventory) if verify else []
        )
        listing = tiers.persistent.listing(as_owner) if tiers.persistent and group.leads else None
        for found in problems + (listing.damage if listing else []):
            logging.warning("%s.", printable(found))
        return inventory, listing

    digest, is_unconfirmed = group.reduce(
        "survey", problem, report, _Holdings, join, tuple[Digest, bool], group.store_timeout
    )
    catalog = _history.catalog_from(digest)
    # Before anything is pruned, every host must have recorded the commits that one has.
    if is_unconfirmed:
        with group.together("confirm", problem):
            tiers.local.confirm({entry.save.id for entry in catalog.known if entry.committed})
    return catalog


def join(reports: list[_Holdings]) -> tuple[Digest, bool]:
    """Also returns whether a host has yet to record a commit."""
    catalog = _history.join_catalog([inventory for inventory, _ in reports], reports[0][1])
    committed = {entry.save.id for entry in catalog.known if entry.committed}
    holdings = (holding for inventory, _ in reports for holding in inventory.holdings)
    return _history.digest_of(catalog), any(
        h.save.id in committed and not h.committed for h in holdings
    )
