"""The interval that keeps saves within `max_overhead`."""

from unittest import mock

from muster.checkpointing._save import _pacing


def test_pacer_keeps_to_the_budget_and_follows_the_costs():
    now, step = 0.0, 0
    pacer = _pacing.Pacer(0.03)
    with mock.patch.object(_pacing.time, "perf_counter", lambda: now):
        for save_cost, step_cost in [(0.1, 0.2), (0.001, 0.2), (0.1, 0.01), (1.0, 5.0)]:
            for _ in range(12):
                interval = pacer.proposal() or 1
                step, now = step + interval, now + interval * step_cost + save_cost
                pacer.observe(step, save_cost, save_cost)
            overhead = save_cost / (interval * step_cost)
            assert overhead <= 0.03 and (interval == 1 or overhead > 0.015)
