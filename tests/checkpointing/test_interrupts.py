import pytest

from muster import testing
from tests.checkpointing import interrupts


@pytest.mark.parametrize(("processes", "sample"), [(1, 30), (2, 12)])
def test_an_exception_at_any_line_loses_no_step_and_hangs_nothing(tmp_path, processes, sample):
    arguments = tmp_path, 0, sample, 3
    with testing.reuse_processes():  # New ones, since each trial collects a process's garbage.
        tally, *_ = testing.run(
            interrupts.quiet_sweep, *arguments, processes=processes, timeout=300
        )
    assert tally["lines"] > 1000 and tally["raised"] > 0.9 * sample
