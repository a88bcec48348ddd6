"""The interval that keeps saves within `max_overhead`."""

import dataclasses
from unittest import mock

import pytest

from muster import checkpointing
from muster.checkpointing._history import Catalog, History, StepView
from muster.checkpointing._save import _pacing


@pytest.mark.parametrize("busy", [0, 1])
def test_saves_use_most_of_the_budget_and_no_more_as_the_costs_change(busy):
    now, step, pacer = 0.0, 0, _pacing.Pacer(0.03)
    local = checkpointing.LocalCheckpointOptions(max_overhead=0.03)
    options = checkpointing.CheckpointManagerOptions(local=local)
    view = StepView(options, False, History.resumed(Catalog(None, [], [], []), None, options, "t"))
    with (
        mock.patch.object(_pacing.time, "perf_counter", lambda: now),
        mock.patch.object(_pacing, "_idle_seconds", lambda: now * (1 - busy)),
    ):
        for blocked, step_cost in [(0.1, 0.2), (0.007, 0.2), (0.017, 0.293), (0.01, 0.01)]:
            saved, pacer.background = [], blocked / 2
            while len(saved) < 60:
                step, now = step + 1, now + step_cost
                if view.local_due(step):
                    now += blocked
                    pacer.observe(step, blocked, True)
                    view = dataclasses.replace(view, interval=pacer.proposal() or 1)
                    view = view.accepting(step, False, False)
                    saved.append(step)
            cost = blocked + busy * pacer.background
            assert 0.7 * 0.03 <= 49 * cost / ((saved[-1] - saved[10]) * step_cost) <= 0.03
