"""Deletes steps from every tier, at the user's request."""

from muster.checkpointing._base import CheckpointError
from muster.checkpointing._history import Catalog, SaveInfo
from muster.checkpointing._peers import Votes
from muster.checkpointing._save import Saver, Tiers
from muster.checkpointing._session import _survey


def delete(tiers: Tiers, votes: Votes, saver: Saver, step: int) -> None:
    """Collective. It first records a timeline without the step, so no stale host brings it back."""

    def work(asked: list[int]) -> None:
        if len(asked) > 1:
            raise CheckpointError(f"Processes ask to delete different steps: {asked}.")
        saver.uploads.finish()
        catalog = _survey.survey(tiers, votes.saves, as_owner=True)
        _check_exists(catalog, step)
        try:
            doomed = [entry.save for entry in catalog.live if entry.save.step == step]
            _remove(tiers, votes, catalog, doomed, f"Cannot delete step {step}")
        except CheckpointError:
            saver.ledger.refresh(_survey.survey(tiers, votes.saves, as_owner=True))
            raise
        saver.ledger.refresh(_survey.survey(tiers, votes.saves, as_owner=True))

    saver.call("delete", work, step, votes.saves.store_timeout)


def delete_after(tiers: Tiers, votes: Votes, saver: Saver, step: int) -> None:
    """Collective. Deletes every later save, whole or not. The saver goes on from `step`."""

    def work(_: object) -> Catalog:
        catalog = _survey.survey(tiers, votes.saves, as_owner=True)
        doomed = [entry.save for entry in catalog.known if entry.save.step > step]
        if not (doomed and catalog.timeline):
            return catalog
        _remove(tiers, votes, catalog, doomed, f"Cannot delete the steps after {step}")
        return _survey.survey(tiers, votes.saves, as_owner=True)

    saver.resume(saver.call("delete after", work, step), step)


def _check_exists(catalog: Catalog, step: int) -> None:
    if step not in (steps := sorted({entry.save.step for entry in catalog.live})):
        raise CheckpointError(f"Cannot delete step {step}. The steps on hand are {steps}.")


def _remove(
    tiers: Tiers, votes: Votes, catalog: Catalog, doomed: list[SaveInfo], problem: str
) -> None:
    assert catalog.timeline
    group = votes.saves
    timeline = catalog.timeline.without(votes.next_id(), doomed)
    with group.together("forget", problem, group.store_timeout):
        tiers.record(timeline, is_new=True)
        if tiers.persistent and group.leads:
            tiers.persistent.delete(timeline, doomed)
    with group.together("delete", problem):
        for slot in (slot for save in doomed for slot in tiers.local.holding(save.id)):
            slot.free()
