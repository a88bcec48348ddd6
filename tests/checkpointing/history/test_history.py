"""Seeded properties of the history's transitions."""

import random

import pytest

from muster.checkpointing._history import Catalog, Entry, History, SaveInfo
from tests.checkpointing import scenario as s


@pytest.mark.parametrize("seed", range(50))
def test_slots_stay_bounded_and_a_working_store_gets_every_milestone_and_the_last_step(seed):
    rng, stored, milestones = random.Random(seed), [], set()
    keep = rng.randint(1, 3)
    history = History.resumed(Catalog(None, [], [], []), None, s.options(keep=keep), "timeline")

    def finish_upload(history):
        stored.extend(entry.save.step for entry in history.uploading)
        return history.uploaded([entry.save.id for entry in history.uploading], stored, True)

    for step in range(40):
        history = finish_upload(history) if rng.random() < 0.2 else history
        history, mark = history.agreed({rng.choice([None, None, "due", "keep"])})
        entry = Entry(SaveInfo(str(step), "timeline", step))
        history = history.committed(entry, keep, mark)
        milestones |= {step} if mark == "keep" else set()
        history = finish_upload(history) if mark == "keep" or history.overflow else history
        history = history if history.uploading else history.with_next_upload()
        assert not history.overflow and entry.save.id in history.held
        assert len(history.held) <= keep + 1
    finish_upload(finish_upload(history).closing().with_next_upload())
    assert milestones | {39} <= set(stored) and stored == sorted(set(stored))
