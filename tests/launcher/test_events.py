"""Events, stalls and blame, with real launchers in virtual time."""

import asyncio
import random

import pytest

from muster.launcher import _blame
from tests.launcher.simulation import said, scenario


def kinds(world):
    return [event["event"] for event in world.delivered]


@scenario("abcd", least=3, most=3)
async def test_each_event_is_delivered_once_and_status_shows_the_same(world):
    world.loss = 0.05
    world["b"].fail()
    await world.recovery()
    world["a"].announce("skipped", step=7)
    await asyncio.sleep(1)
    world["a"].vanish()
    await world.recovery()
    world.add("e")
    await asyncio.sleep(5)
    world["c"].signal()
    await world.recovery()
    world.last_step = world.step + 5
    await world.ending()
    assert kinds(world) == ["started", "restarted", "skipped", "restarted", "drained", "finished"]
    assert [event.get("host") for event in world.delivered[1:5]] == ["b", None, "a", "c"]
    assert (await world.status()).events == world.delivered


@scenario("abc", least=3, most=3, restarts=0)
async def test_the_end_is_delivered_though_the_leader_is_lost_and_then_its_successor(world):
    world.hook_seconds = 3
    world["a"].vanish()
    await world.until(lambda: said(world["b"], "is in the store"))
    await asyncio.sleep(2.5 * random.random())
    world["b"].vanish()
    assert await world.ending(120) == {"c": 1} and kinds(world).count("gave_up") == 1


@scenario("ab", least=2, most=2)
async def test_a_job_that_lacks_a_host_says_so_once(world):
    world["a"].vanish()
    await asyncio.sleep(60)
    assert kinds(world) == ["started", "waiting"] and "Missing: a" in world.delivered[1]["message"]


@scenario("ab", least=2, most=2)
async def test_a_slow_command_holds_no_restart_up(world):
    world.hook_seconds = 29
    for _ in range(3):
        world["b"].fail()
        assert await world.recovery() < 2
        await asyncio.sleep(1)


@scenario("ab", least=2, most=2, stall=20)
async def test_a_stall_is_reported_once_and_the_job_is_left_running(world):
    world.is_stuck = True
    await asyncio.sleep(19)
    assert kinds(world) == ["started"]
    await asyncio.sleep(31)
    world.is_stuck = False
    await asyncio.sleep(1)
    assert kinds(world) == ["started", "stalled"] and not (await world.status()).restarts
    world.is_stuck = True  # The limit is now ten times that gap.
    await asyncio.sleep(450)
    assert kinds(world).count("stalled") == 1
    await asyncio.sleep(100)
    assert kinds(world).count("stalled") == 2


@scenario("ab", least=2, most=2, stall=20)
async def test_the_same_steps_again_and_again_are_a_stall(world):
    first = world.step - 10
    for _ in range(60):
        world.step = first
        await asyncio.sleep(0.7)
    assert kinds(world) == ["started", "stalled"]


@scenario("abc", least=2, most=2)
async def test_a_host_with_three_wrong_results_makes_way_for_a_standby(world):
    for _ in range(3):
        assert world.seats() == ["a", "b"]
        world["a"].announce("blamed", process=1)
        await asyncio.sleep(0.3)
    await world.until(lambda: world.training and world.seats() == ["a", "c"])
    assert (await world.status()).set_aside == ["b"]


@scenario("ab", least=2, most=2)
async def test_such_a_host_stays_if_the_job_needs_it(world):
    for _ in range(5):
        world["a"].announce("blamed", process=1)
    await asyncio.sleep(10)
    assert world.seats() == ["a", "b"] and kinds(world) == ["started", *["blamed"] * 5]


@scenario("abc", least=2, most=2)
async def test_a_poison_batch_sets_no_host_aside(world):
    for _ in range(3):
        world.is_stuck = True
        for on_trial in False, True:
            world["b"].fail(on_trial=on_trial)
            await asyncio.sleep(3)
        world.is_stuck = False
        await asyncio.sleep(3)
    assert world.seats() == ["a", "b"] and not (await world.status()).set_aside


@scenario("ab", least=2, most=2)
async def test_a_job_that_has_diverged_is_not_restarted(world):
    world["b"].fail("raised", 1, diverged=True)
    assert await world.ending() == {"a": 1, "b": 1} and "restarted" not in kinds(world)
    assert "no restart can help" in world.delivered[-1]["message"]


@pytest.mark.parametrize(
    ("text", "culprit"),
    [
        ("process 2 (c) raised ValueError: process 1: my own words", 2),
        ("process 2 (c) raised CheckpointError: Cannot start: process 0: /store: no answer", None),
        ("process 2 (c) raised CheckpointError: Cannot save step 4: process 3: No space left", 3),
        (
            "process 2 exited with status 1, after CheckpointError: process 1: a\n process 3: b",
            None,
        ),
        ("process 2 (c) raised CheckpointError: Cannot list the checkpoints: no answer", None),
    ],
)
def test_an_error_that_all_raise_is_not_the_fault_of_the_first_to_report_it(text, culprit):
    assert _blame.culprit(text, 2) == culprit


@scenario("abc", least=2, most=2)
async def test_an_outage_that_every_host_raises_sets_aside_none(world):
    world.is_stuck = True
    for _ in range(2):
        for name in "ba":
            world[name].fail("raised", 1, error=7)
        await asyncio.sleep(5)
    assert world.seats() == ["a", "b"] and not (await world.status()).set_aside
