"""Diagnoses of many simulated members."""

import copy
import pickle
import random
import secrets
import threading
from unittest import mock

import pytest

from muster import barrier, testing
from muster.barrier import _naming, _report, _responder, _threads
from tests.barrier.simulation import Job
from tests.helpers import logs

SIZE = 80


def test_a_diagnosis_of_many():
    testing.run(diagnose_many, processes=1, timeout=120)


def diagnose_many():
    job = Job(SIZE)
    check_that_each_missing_process_costs_one_request(job)
    check_that_a_long_report_is_read_only_on_demand(job)
    check_that_an_earlier_answer_is_not_taken_for_a_new_one(job)


def check_that_each_missing_process_costs_one_request(job):
    counters = job.count()
    error = job.fail(0, "alone", 0.1)
    assert error.missing == tuple(range(1, SIZE)) == tuple(error.whereabouts)
    assert {place.state for place in error.whereabouts.values()} == {"running"}
    assert counters[0].requests.total() < SIZE + 30


def check_that_a_long_report_is_read_only_on_demand(job):
    counters, missing = job.count(), range(4, SIZE)
    with mock.patch("socket.gethostname", lambda: secrets.token_hex(100)):
        errors = job.each(lambda i: job.fail(i, "long", 0.1), range(4))
    assert sorted(counters[i].read for i in errors)[-2] < 2000  # All but the one that asked.
    assert len({str(error) for error in errors.values()}) == 1
    assert "processes 4-79 (" in str(errors[0]) and "73 more hosts) are not at a" in str(errors[0])
    late = job.each(lambda i: job.fail(i, "long", 60), missing)
    assert all(error.late and error.missing == tuple(missing) for error in late.values())
    # The last to leave has deleted the roll by now.
    assert sum("verdict" in key for key in job.members[0].coordinator.read_all("muster/roll")) == 1
    places = errors[0].whereabouts
    assert list(places) == list(missing) and len({p.host for p in places.values()}) == len(missing)
    assert late[4].whereabouts == pickle.loads(pickle.dumps(errors[1])).whereabouts == places


def check_that_an_earlier_answer_is_not_taken_for_a_new_one(job):
    job.members[7].responder.stop()
    with mock.patch.object(_responder, "_PATIENCE", 1.5):
        error = job.fail(0, "one is deaf", 0.1)
    silent = {p: place.host for p, place in error.whereabouts.items() if place.state != "running"}
    assert list(silent) == [7] and f"process 7 ({silent[7]}) does not answer" in str(error)


def test_processes_survive_packing_and_a_regular_set_stays_small():
    rng = random.Random(0)
    for _ in range(100):
        size = rng.choice([1, 7, 8, 9, 10_000])
        processes = rng.sample(range(size), rng.randrange(size + 1))
        packed = _report.pack_processes(processes)
        assert _report.unpack_processes(packed) == tuple(sorted(processes)) and len(packed) < 1300
    for regular in (range(1, 10_000), range(0, 10_000, 2), [3, 9999]):
        assert len(_report.pack_processes(regular)) < 50


def test_whereabouts_that_went_with_the_service_are_empty_and_say_so():
    coordinator = mock.Mock(**{"get.side_effect": _report._runtime.ServiceError("UNAVAILABLE")})
    with logs() as messages:
        assert _report.read(coordinator, _report.Report(key="gone")) == {}
    assert "UNAVAILABLE" in messages[0]


def test_an_error_that_a_user_makes_keeps_its_whereabouts():
    places = {1: barrier.Whereabouts("silent", "node", "does not answer")}
    error = copy.deepcopy(barrier.BarrierTimeout("late", missing=(1,), whereabouts=places))
    assert (str(error), error.missing, error.whereabouts) == ("late", (1,), places)
    assert barrier.BarrierError("plain").whereabouts == {}


def test_requests_overlap_and_an_error_in_any_is_raised():
    together, seen = threading.Barrier(8), []

    def request(process):
        if process < 8:
            together.wait(30)
        seen.append(process)

    _threads.in_parallel(request, range(100), 8)
    assert sorted(seen) == list(range(100))
    with pytest.raises(ZeroDivisionError):
        _threads.in_parallel(lambda process: 1 / (process - 50), range(100), 8)


def test_code_that_takes_the_place_of_freed_code_has_a_call_site_of_its_own():
    def line(number):
        namespace = {"site": lambda: _naming.call_site(1, depth=1)}
        exec(compile("here = site()", f"{number}.py", "exec"), namespace)
        return namespace["here"].line

    with mock.patch.object(_naming, "_MOST_SITES", 10):
        assert [line(n) for n in range(50)] == [f"{n}.py:1 in <module>" for n in range(50)]
        assert len(_naming._sites) <= 10
