"""Drains, preemptions, outages and checks, in virtual time. `test_drains.py` has real processes."""

import asyncio
import dataclasses
import itertools
import signal

import pytest

from muster.launcher._agreement import MemoryFiles
from tests.launcher.simulation import said, scenario, simulate


async def kinds(world):
    return [restart.kind for restart in (await world.status()).restarts]


@pytest.mark.parametrize("leavers", [[0], [1], [2], [0, 1], [1, 2]])
def test_hosts_that_get_a_sigterm_hand_over_to_standbys_with_no_restart_and_no_upload(leavers):
    @scenario("abcde", least=3, most=3, restarts=0)
    async def run(world):
        seats = world.seats()
        for seat in leavers:
            world[seats[seat]].signal()
        assert await world.recovery() < 1.2
        assert [seat for seat in range(3) if world.seats()[seat] != seats[seat]] == leavers
        for seat in leavers:
            assert await asyncio.wait_for(world[seats[seat]].task, 3) == 143
        assert await kinds(world) == ["drained"] and not world.stored_step

    run()


@pytest.mark.parametrize("seat", [0, 1])
@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize("delay", [0, 0.01, 0.1, 0.2, 0.3, 0.5, 2])
def test_a_warning_is_never_worse_than_none(seat, slow, delay):
    @scenario("abcd", least=3, most=3, restarts=int(not delay))  # Nobody hears of that one.
    async def run(world):
        node, world.slow_to_end = world[world.seats()[seat]], slow
        node.signal()
        recovery = asyncio.create_task(world.recovery())
        if delay:
            await asyncio.sleep(delay)
        node.vanish()
        assert await recovery < delay + (2.5 if delay else 4.5)
        await asyncio.sleep(20)
        assert world.training and await kinds(world) == ["drained" if delay else "lost"]

    run()


@scenario("abc", least=2, most=3, restarts=0)
async def test_without_a_standby_the_job_shrinks_and_then_waits_while_the_host_leaves(world):
    world["a"].signal()
    assert await world.recovery() < 1.2 and sorted(world.seats()) == ["b", "c"]
    world["b"].signal()
    assert await asyncio.wait_for(world["b"].task, 5) == 143
    await asyncio.sleep(100)
    assert (await world.status()).state == "waiting" and not world.uploads
    world.add("d")
    await world.recovery()
    assert sorted(world.seats()) == ["c", "d"]


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_step_that_only_a_leaving_host_has_goes_through_the_store(hosts):
    @scenario("abc", least=hosts, most=hosts, restarts=0)
    async def run(world):
        world.can_evacuate, step = False, world.step
        (node := world[world.seats()[0]]).signal()
        await world.recovery()
        assert world.stored_step == step + 1 and await node.task == 143

    run()


@scenario("abc", least=2, most=2, restarts=0)
async def test_a_trainer_that_never_stops_is_ended_and_its_step_is_stored(world):
    world.slow_to_end = True
    world[world.seats()[1]].signal()
    assert await world.recovery(320) > 300 and world.uploads == 1


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("gap", [0, 0.15, 0.4, 1])
def test_a_job_ends_with_its_step_in_the_store_when_every_host_is_signalled(gap, fails):
    @scenario("abc", least=2, most=2, launch="job 7")
    async def run(world):
        members = world.seats()
        for name in sorted(set("abc") - set(members)) + members:
            world[name].signal()
            await asyncio.sleep(gap)
        if fails and not world[members[0]].uploading:
            world[members[0]].fail()
        assert await world.ending(10) == dict.fromkeys("abc", 143)
        assert world.stored_step == world.step
        status = await world.status()
        assert (status.state, status.exit_status) == ("preempted", 143)
        world.add("a", "b")  # Under the same name.
        await world.recovery()

    run()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_other_signals_to_one_host_end_the_job(number):
    @scenario("abc", least=2, most=2)
    async def run(world):
        (node := world[world.seats()[1]]).signal(number)
        statuses = await world.ending(5)
        assert statuses == dict.fromkeys("abc", 143) | {node.me.name: 128 + number}
        assert world.stored_step == world.step

    run()


@scenario("ab", least=2, most=2)
async def test_a_host_that_has_finished_after_a_sigterm_waits_for_the_others(world):
    world.slow_to_end = True
    for name in "ab":
        world[name].signal()
    world["b"].finish()
    await asyncio.sleep(1000)
    assert world["a"].state == "running"
    world["a"].finish()
    assert await world.ending() == {"a": 143, "b": 143}


@scenario("abc", least=2, most=2)
async def test_a_standby_that_is_told_to_end_leaves_alone(world):
    (standby,) = (world[name] for name in set("abc") - set(world.seats()))
    standby.signal()
    assert await standby.task == 143
    await asyncio.sleep(30)
    assert world.training and not await kinds(world)


@scenario("abcde", least=2, most=2, restarts=0)
async def test_drains_and_restarts_on_request(world):
    for seat in (0, 1):
        name = world.seats()[seat]
        assert "is training on 2 host(s)" in await world.ask(name)
        assert world.training and name not in world.seats() and await world[name].task == 143
    (standby,) = (n for n in "abcde" if n not in world.seats() and not world[n].task.done())
    seats = world.seats()
    await world.ask()
    assert world.seats() == seats and {world[n].spares_dropped for n in [*seats, standby]} == {1}
    await world.ask(standby)
    assert await world[standby].task == 143
    with pytest.raises(ValueError, match="has no host 'z'"):
        await world.ask("z")
    assert await kinds(world) == ["drained", "drained", "requested"] and not world.stored_step
    world.last_step = world.step + 1
    await world.ending()
    with pytest.raises(ValueError, match="No job is running"):
        await world.ask()


@scenario("abc", least=3, most=3)
async def test_a_job_backs_off_through_an_outage_of_its_data(world):
    world.bad_step = world.step + 1
    await asyncio.sleep(1000)
    times = [restart.time for restart in (await world.status()).restarts]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert gaps[0] < 1 and 60 < gaps[-1] < 62 and len(times) < 25
    world.bad_step = None
    assert await world.recovery(70) < 62


@scenario("abc", least=2, most=2, patience=100)
async def test_a_job_gives_up_after_its_patience_and_stores_its_newest_step(world):
    world.bad_step, start = world.step + 3, world.loop.time()
    assert set((await world.ending(120)).values()) == {137}
    assert world.loop.time() - start > 100 and world.stored_step == world.step
    status = await world.status()
    assert status.state == "failed" and f"in a row after step {world.step}" in status.message
    assert all(said(node, f"Step {world.step} is in the store") for node in world.hosts.values())


def test_a_job_that_has_never_made_a_step_fails_fast():
    async def run(world):
        world.bad_step = 1
        world.add(*"ab")
        assert await world.ending(10) == {"a": 137, "b": 137}
        assert "3 times in a row before its first step" in (await world.status()).message

    simulate(run, least=2, most=2)


@scenario("abc", least=2, most=2)
async def test_a_failure_that_follows_the_step_to_another_host_clears_the_first(world):
    first, world.bad_step = world.seats()[1], world.step + 1
    await world.until(lambda: said(world[first], f"again and again: {first}"))
    await asyncio.sleep(200)
    assert not (await world.status()).set_aside


@pytest.mark.parametrize("lost", [0, 1])
def test_the_last_upload_outlives_one_of_its_hosts(lost):
    @scenario("abc", least=3, most=3, restarts=0)
    async def run(world):
        seats = world.seats()
        world[seats[2]].fail("exited", 7)
        await world.until(lambda: world[seats[lost]].uploading)
        world[seats[lost]].vanish()
        assert set((await world.ending()).values()) == {7} and world.stored_step == world.step

    run()


@scenario("ab", least=2, most=2, restarts=0)
async def test_a_last_upload_that_fails_says_so(world):
    world.can_upload = False
    world["a"].fail("exited", 7)
    assert await world.ending() == {"a": 7, "b": 7}
    assert "could not be stored" in (await world.status()).message


@scenario("abcd", how={"check": ""}, least=2, most=2)
async def test_a_host_that_fails_its_check_stands_aside_until_it_passes(world):
    good, bad = world.seats()
    unfit, fit = sorted(set("abcd") - {good, bad})
    world[bad].check = world[unfit].check = "GPU 3 is lost"
    world[bad].fail()
    await world.recovery()
    assert world.seats() == [good, fit] and world[good].checks == 1
    assert said(world[bad], "check: GPU 3 is lost") and said(world[good], "GPU 3 is lost")
    world[fit].vanish()
    await asyncio.sleep(100)
    assert "Standing aside after a failed check" in (await world.status()).message
    world[bad].check = ""
    await world.recovery()
    assert world.seats() == [good, bad]


@scenario("ab", least=2, most=2, arguments=("--lr", "0.1"))
async def test_a_launcher_with_other_arguments_is_refused_by_name(world):
    settings = dataclasses.replace(world.settings, arguments=("--lr", "0.2"))
    with pytest.raises(ValueError, match=r"argument 2 is '0.1', and this host's is '0.2'"):
        await world.add("c", settings=settings)[0].task
    assert world.training and not await kinds(world)


@pytest.mark.parametrize("key", [b"key", None])
@pytest.mark.parametrize("delay", [0, 0.5, 5])
def test_a_job_whose_directory_vanishes_stays_one_job(key, delay):
    @scenario("ab", how={"key": key}, least=1, most=2)
    async def run(world):
        world.stored = MemoryFiles()
        world.writes.clear()
        await asyncio.sleep(delay)
        world.add("c", "d", key=key)
        await asyncio.sleep(60)
        world.writes.clear()
        assert world.seats() == ["a", "b"]
        assert sorted((await world.status()).standbys) == ["c", "d"]
        world["a"].vanish()
        await world.recovery()
        assert world.seats() == ["c", "b"]

    run()


@scenario("abc", least=2, most=2)
async def test_a_job_whose_directory_is_full_trains_on_and_ends(world):
    world.is_full = True
    await asyncio.sleep(100)
    assert world.training
    world.last_step = world.step + 1
    assert await world.ending(15) == dict.fromkeys("abc", 0)
