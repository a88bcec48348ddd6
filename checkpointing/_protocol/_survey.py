"""The hosts compare what they hold."""

from absl import logging

from muster.checkpointing import _local, _model
from muster.checkpointing._model import Catalog, Inventory, Listing
from muster.checkpointing._protocol._group import Group
from muster.checkpointing._protocol._job import Job
from muster.runtime._internal import printable


def survey(job: Job, group: Group, verify: bool = False, as_owner: bool = False) -> Catalog:
    """Collective. With `verify`, a bundle counts only if all its checksums are right."""
    problem = "Cannot list the checkpoints"

    def report() -> tuple[Inventory, Listing | None]:
        inventory = job.local.scan()
        problems = job.local.problems + (
            _local.drop_damaged(job.local, inventory) if verify else []
        )
        listing = job.persistent.listing(as_owner) if job.persistent and job.index == 0 else None
        for found in problems + (listing.damage if listing else []):
            logging.warning("%s.", printable(found))
        return inventory, listing

    reports = group.gather(
        "survey", problem, report, tuple[Inventory, Listing | None], group.store_timeout
    )
    catalog = _model.join_catalog([inventory for inventory, _ in reports], reports[0][1])
    # Before anything is pruned, every host must have recorded the commits that one has.
    committed = {entry.save.id for entry in catalog.known if entry.committed}
    holdings = (holding for inventory, _ in reports for holding in inventory.holdings)
    if any(h.save.id in committed and not h.committed for h in holdings):
        with group.together("confirm", problem):
            job.local.confirm(committed)
    return catalog
