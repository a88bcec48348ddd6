"""A slice of the soak, with all its checks. `make soak` runs the whole."""

from benchmarks import soak

SCRIPT = [("NaN", False), ("bad batch", False), ("corrupt replica", False), ("lost host", False)]


def test_a_job_that_nobody_helps_ends_with_the_weights_of_a_clean_run():
    run = soak.run(0, seed=0, resizes=False, script=SCRIPT)
    assert [fault["kinds"] for fault in run["faults"]] == [[kind] for kind, _ in SCRIPT]
