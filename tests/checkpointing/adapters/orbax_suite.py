"""Runs the tests that Orbax ships for its v1 `Checkpointer`, from the installed package.

`python -m tests.checkpointing.adapters.orbax_suite` runs them all, on Orbax's own class and on the
adapter with local saves off and on. It fails unless the differences are exactly `DIFFERENCES`.
"""

import contextlib
import os
import re
import sys
import tempfile
import unittest
from unittest import mock

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

from absl import flags
from absl.testing import absltest
from orbax.checkpoint.experimental.v1._src.training import checkpointer_test_base as base

from muster.checkpointing import LocalCheckpointOptions, orbax_v1

LOCAL_SAVES = {
    "off": LocalCheckpointOptions(copies=1, should_save_fn=lambda step, latest: False),
    "on": LocalCheckpointOptions(copies=1),
}
# The cases that fail with local saves on. docs/from-orbax.md says why each is right.
DIFFERENCES = {
    "test_constrained_continuous_checkpointing_ignores_minimum_interval",
    "test_constrained_continuous_checkpointing_ignores_ongoing_save",
    "test_custom_save_decision_policy",
    "test_force_save_ignores_save_decision_policy",
    "test_preservation3",
    "test_preservation4",
    "test_preservation_metrics1",
    "test_preservation_metrics3",
    "test_save_async_on_complete",
    "test_save_async_result",
    "test_skips_when_ongoing_save",
    "test_steps2",
    "test_steps3",
}


def adapter(mode, root, opened):
    class Checkpointer(orbax_v1.Checkpointer):
        def __init__(self, directory, **arguments):
            local = {"local_directory": root, "local_options": LOCAL_SAVES[mode]}
            super().__init__(directory, **local, **arguments)
            opened.append(self)

    return Checkpointer


def run(mode, pattern=""):
    """The outcome of each case: "passed", "skipped", or its traceback."""
    flags.FLAGS.mark_as_parsed()
    suites = base.CheckpointerTestBase.Test, base.CheckpointerTestBase.DeprecationsTest
    cases = [
        case for suite in suites for case in absltest.TestLoader().loadTestsFromTestCase(suite)
    ]
    outcomes = {}
    for case in (case for case in cases if re.match(pattern, case._testMethodName)):
        result, opened = unittest.TestResult(), []
        with tempfile.TemporaryDirectory() as root:
            flags.FLAGS.test_tmpdir = f"{root}/store"
            kind = base.Checkpointer if mode == "orbax" else adapter(mode, f"{root}/local", opened)
            with mock.patch.object(base, "Checkpointer", kind):
                case.run(result)
            for checkpointer in opened:  # Some cases leave theirs open.
                with contextlib.suppress(Exception), checkpointer:
                    raise RuntimeError("The case is over.")
        problems = "".join(text for _, text in result.errors + result.failures)
        outcomes[case._testMethodName] = problems or ("skipped" if result.skipped else "passed")
    return outcomes


def failed(outcomes):
    return {name for name, outcome in outcomes.items() if outcome not in ("passed", "skipped")}


def main(pattern=""):
    results = {}
    for mode in ("orbax", *LOCAL_SAVES):
        outcomes = results[mode] = run(mode, pattern)
        counts = [list(outcomes.values()).count(kind) for kind in ("passed", "skipped")]
        print(f"{mode}: {counts[0]} passed, {counts[1]} skipped, {len(failed(outcomes))} failed")
        for name in sorted(failed(outcomes)):
            print(f"  {name}:", *outcomes[name].strip().splitlines()[-4:], sep="\n    ", flush=True)
    own, expected = failed(results["orbax"]), DIFFERENCES & results["on"].keys()
    return failed(results["off"]) - own or (failed(results["on"]) - own) ^ expected or 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
