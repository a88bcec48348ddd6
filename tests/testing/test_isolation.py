import sys
import unittest

import jax
import pytest
from absl.testing import absltest, parameterized

from muster import barrier, testing
from tests.checkpointing import seams
from tests.helpers import command, run_to_the_end, write_script

SUITE = """
import os, sys
import jax
from absl.testing import absltest
from muster import barrier, runtime, testing

runtime.initialize()
decorate = testing.isolated_barriers if os.environ["ISOLATE"] else lambda test: test


def exchange(label, fail_halfway=False):
    barrier.wait("start", timeout=60)
    if fail_halfway and jax.process_index() == 1:
        raise RuntimeError("failed halfway")
    assert set(barrier.all_gather(label, "finish", timeout=60).values()) == {label}


if os.environ["RUNNER"] == "absltest":
    @decorate
    class Cases(absltest.TestCase):
        def test_1(self):
            exchange("first", fail_halfway=True)

        def test_2(self):
            exchange("second")
            print("SECOND PASSED")
else:
    @decorate
    def test_1():
        exchange("first", fail_halfway=True)

    @decorate
    def test_2():
        exchange("second")
        print("SECOND PASSED")
"""
MAIN = """
import os, sys, pytest
from absl.testing import absltest
sys.argv[1:] = []
if os.environ["RUNNER"] == "absltest":
    from test_suite import *
    absltest.main()
suite = os.path.dirname(__file__) + "/test_suite.py"
sys.exit(pytest.main(["-s", "-p", "no:cacheprovider", suite]))
"""


@pytest.mark.parametrize("runner", ["pytest", "absltest"])
@pytest.mark.parametrize("isolate", ["", "yes"])
def test_a_case_that_fails_halfway_breaks_the_next_unless_isolated(tmp_path, runner, isolate):
    (tmp_path / "test_suite.py").write_text(SUITE)
    statuses, outputs = run_to_the_end(
        write_script(tmp_path, MAIN), 2, RUNNER=runner, ISOLATE=isolate
    )
    assert statuses == [1, 1]
    assert ["\nSECOND PASSED" in o or "FSECOND PASSED" in o for o in outputs] == [
        bool(isolate)
    ] * 2, outputs
    if isolate:
        assert "raised RuntimeError: failed halfway" in outputs[0]


def test_each_case_parameter_set_and_rerun_has_a_scope_that_covers_set_up_and_tear_down():
    seen = []

    @testing.isolated_barriers
    class Cases(parameterized.TestCase):
        def setUp(self):
            seen.append([seams.barrier_scope()])
            self.addCleanup(self.tearDown)

        @parameterized.parameters(object(), object())
        def test_it(self, _):
            self.tearDown()

        def tearDown(self):
            seen[-1].append(seams.barrier_scope())

    for _ in range(2):
        assert (
            unittest.defaultTestLoader.loadTestsFromTestCase(Cases)
            .run(unittest.TestResult())
            .wasSuccessful()
        )
    assert [(len(scopes), len(set(scopes))) for scopes in seen] == [(4, 1)] * 4
    assert len({scopes[0] for scopes in seen}) == 4
    assert "0x" not in str(seen) and seams.barrier_scope() == ()


@testing.isolated_barriers
class TestPytestClass:
    def setup_method(self):
        self.first = barrier.unique_name("x")

    @pytest.mark.parametrize("value", [1, 2])
    def test_set_up_shares_the_cases_scope(self, value, tmp_path):
        assert self.first.endswith("-1") and barrier.unique_name("x") == self.first[:-1] + "2"

    def teardown_method(self, method):
        assert barrier.unique_name("x").endswith("-3")


class TestSubclass(TestPytestClass):
    def test_its_own_cases_are_isolated_too(self):
        assert barrier.unique_name("x") == self.first[:-1] + "2"


@testing.isolated_barriers
class SubTests(unittest.TestCase):
    def test_each_has_a_scope(self):
        for number in range(2):
            with self.subTest(number):
                self.assertEqual(barrier.unique_name("x")[-2:], "-1")


@testing.isolated_barriers
class AsyncCase(unittest.IsolatedAsyncioTestCase):
    async def test_coroutines_are_isolated(self):
        await barrier.wait_async()
        self.assertIn("test_coroutines_are_isolated", seams.barrier_scope()[0])


@testing.multiprocess(processes=2)
class OnProcessesUnderAbsl(parameterized.TestCase, absltest.TestCase):
    def setUp(self):
        self.everyone = barrier.all_gather(jax.process_index(), processes=[0, 1])

    @parameterized.parameters(1, 2)
    def test_set_up_runs_on_every_process(self, value):
        self.assertEqual(self.everyone, {0: 0, 1: 1})
        self.assertEqual(barrier.all_gather(value), {0: value, 1: value})


class TestOnProcessesUnderPytest:
    def setup_method(self):
        self.count = jax.process_count()

    @testing.multiprocess(processes=2, devices_per_process=2)
    @pytest.mark.parametrize("dtype", [jax.numpy.bfloat16, jax.numpy.dtype("int8")])
    def test_methods_get_their_parameters(self, dtype):
        assert (self.count, jax.device_count()) == (2, 4)
        assert jax.numpy.ones(1, dtype).itemsize <= 2


def test_multiprocess_reports_failures_and_skips_under_absltest(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax
        from absl.testing import absltest
        from muster import barrier, testing

        class Cases(absltest.TestCase):
            @testing.multiprocess(processes=2)
            def test_fails(self):
                self.assertEqual(jax.process_index(), 0, "only on one")
                barrier.wait()

            @testing.multiprocess(processes=2)
            def test_passes(self):
                own = self.create_tempdir(str(jax.process_index()))
                self.assertLen(barrier.all_gather(own.full_path), 2)

            @testing.multiprocess(processes=2)
            def test_skips(self):
                self.skipTest("not today")

        if __name__ == "__main__":
            with testing.reuse_processes():
                absltest.main()
        """,
    )
    result = command(sys.executable, script, TEST_TMPDIR=str(tmp_path / "tmp"))
    assert "FAILED (failures=1, skipped=1)" in result.stderr, result.stderr
    assert "Process 1 failed" in result.stderr and "only on one" in result.stderr
