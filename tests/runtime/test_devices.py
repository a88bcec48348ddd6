import threading
from unittest import mock

import jax
import pytest

from muster import runtime, testing
from tests.checkpointing import seams

pytestmark = pytest.mark.compat


def test_it_returns_once_every_device_has_computed_and_retries_those_that_fail():
    calls = []

    def flaky(device):
        calls.append(device.id)
        if calls.count(2) < 3 and device.id == 2:
            raise RuntimeError("not yet")

    with seams.before_probing(flaky):
        assert runtime.wait_for_slices(1, poll_interval=0.01, timeout=60) == {0}
    assert sorted(calls) == [0, 1, 2, 2, 2, 3]
    assert runtime.wait_for_devices_ready() is None


def test_the_timeout_covers_a_back_end_that_does_not_start():
    over = threading.Event()
    with (
        mock.patch.object(jax, "devices", lambda: over.wait(60)),
        pytest.raises(TimeoutError, match="did not start"),
    ):
        runtime.wait_for_devices_ready(timeout=0.1)
    over.set()


def test_bad_arguments():
    for arguments in ({"slice_count": 0}, {"slice_count": 2}, {"slice_count": 1, "timeout": 0}):
        with pytest.raises(ValueError, match=r"slice_count|timeout"):
            runtime.wait_for_slices(**arguments)


@testing.multiprocess(processes=2, devices_per_process=2)
def test_all_processes_get_the_same_answer_even_if_a_probe_hangs():
    runtime.wait_for_devices_ready(timeout=60)
    stuck, over = jax.devices()[3], threading.Event()
    with (
        seams.before_probing(lambda device: device == stuck and over.wait(60)),
        seams.a_slice_for_each_process(),
    ):
        assert runtime.wait_for_slices(1, timeout=60) == {0}
        with pytest.raises(TimeoutError, match=rf"Not ready: {stuck} \(process 1\)\.$"):
            runtime.wait_for_devices_ready(timeout=2)
    over.set()
