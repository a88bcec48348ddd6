"""The launchers' protocol, in virtual time. `test_hosts.py` has real processes."""

import asyncio
import contextlib
import dataclasses
import itertools
import random

import pytest

from muster.launcher import _seating
from muster.launcher._agreement import _term
from muster.launcher._records import Host, Settings
from tests.launcher import simulation
from tests.launcher.simulation import SEEDS, said, scenario, simulate


@scenario("abcd", least=3, most=3)
async def test_a_dead_process_restarts_the_same_seats_and_the_end_reaches_standbys(world):
    seats = world.seats()
    world[seats[1]].fail()
    assert await world.recovery() < 1 and world.seats() == seats
    assert all(said(node, f"{seats[1]} killed") for node in world.hosts.values())
    world.last_step = world.step + 5
    assert await world.ending(5) == dict.fromkeys("abcd", 0)


@pytest.mark.parametrize("lost", [[0], [1], [4], [0, 1], [0, 1, 2], [0, 4], [0, 1, 2, 3, 4]])
def test_standbys_take_the_seats_of_lost_hosts(lost):
    @scenario("abcdefghij", least=5, most=5)
    async def run(world):
        seats = world.seats()
        for seat in lost:
            world[seats[seat]].vanish()
        assert await world.recovery() < (4.5 if len(lost) == 1 else 21 if len(lost) == 5 else 14)
        assert [seat for seat in range(5) if world.seats()[seat] != seats[seat]] == lost
        (restart,) = (await world.status()).restarts
        assert (restart.kind, restart.host) == ("lost", seats[lost[0]])

    run()


@scenario("abcd", least=2, most=4)
async def test_a_job_shrinks_waits_below_its_minimum_and_takes_hosts_back_at_a_restart(world):
    world["a"].vanish()
    assert await world.recovery() < 4.5 and world.seats() == ["d", "b", "c"]
    world.add("a")
    await asyncio.sleep(30)
    assert len(world.seats()) == 3 and (await world.status()).standbys == ["a"]
    world["b"].fail()
    await world.recovery()
    assert world.seats() == ["d", "b", "c", "a"]
    for name in "dba":
        world[name].vanish()
    await asyncio.sleep(60)
    status = await world.status()
    assert (
        status.state == "waiting" and "needs 2, and has 1 (c). Missing: d, b, a" in status.message
    )
    assert said(world["c"], "waiting for 1 more host") and not world.training
    world.add("e")
    assert await world.recovery() < 10 and sorted(world.seats()) == ["c", "e"]


@scenario("ab", least=2, most=3, grow=True, restarts=0)
async def test_growing_uses_up_no_restart(world):
    world.add("c")
    assert await world.recovery() < 2 and world.seats() == ["a", "b", "c"]


@pytest.mark.parametrize("minority", ["a", "c", "ab", "de", "bd"])
def test_the_larger_side_of_a_partition_goes_on_and_the_other_then_stands_by(minority):
    @scenario("abcde", least=1, most=5)
    async def run(world):
        for name in minority:
            world[name].side = 1
        await world.recovery()
        await asyncio.sleep(60)
        assert set(world.seats()) == set("abcde") - set(minority)
        for name in minority:
            world[name].side = 0
        await asyncio.sleep(30)
        status = await world.status()
        assert sorted(status.standbys) == list(minority) and len(status.restarts) == 1

    run()


@scenario("abcd", least=2, most=2)
async def test_members_cut_off_from_store_and_standbys_stop_before_those_take_over(world):
    members = world.seats()
    for name in members:
        world[name].side, world[name].has_store = 1, False
    await world.recovery()
    assert not set(world.seats()) & set(members)


@scenario("abc", least=2, most=2)
async def test_an_outage_of_the_store_restarts_nothing_and_only_delays_a_restart(world):
    async def outage(seconds):
        for has_store in (False, True):
            for node in world.hosts.values():
                node.has_store = has_store
            await asyncio.sleep(seconds)

    await outage(100)
    assert not (await world.status()).restarts and world.training
    waiting = asyncio.create_task(outage(100))
    await asyncio.sleep(1)
    world[world.seats()[1]].fail()
    assert await world.recovery(110) > 98
    waiting.cancel()


@scenario("abc", least=3, most=3)
async def test_a_leader_that_cannot_reach_the_store_lets_another_decide(world):
    world["a"].has_store = False
    world["c"].fail()
    assert await world.recovery() < 15


@scenario("abc", least=2, most=2)
async def test_a_host_that_keeps_failing_is_set_aside_unless_it_is_needed(world):
    good, bad = world.seats()
    for _ in range(3):
        assert bad in world.seats()
        world[bad].fail()
        await world.recovery()
    assert bad not in world.seats() and (await world.status()).set_aside == [bad]
    world[good].vanish()
    await world.recovery()
    assert bad in world.seats()


@scenario("abc", least=2, most=2, restarts=1)
async def test_without_restarts_all_end_with_the_first_status(world):
    world[world.seats()[0]].fail("exited", 7)
    await world.recovery()
    world[world.seats()[1]].vanish()
    assert list((await world.ending()).values()) == [7, 7]


@scenario("ab", least=2, most=3, grow=True)
async def test_a_host_behind_a_firewall_gets_no_seat_and_says_why(world):
    world.add("c")[0].deaf = True
    await asyncio.sleep(30)
    world["b"].fail()
    await world.recovery()
    await asyncio.sleep(30)
    assert world.seats() == ["a", "b"] and len((await world.status()).restarts) == 1
    assert said(world["c"], "its leader does not answer: a, at UDP port")


@pytest.mark.parametrize("key", [b"key", b"another key"])
@pytest.mark.parametrize("finished", [False, True])
def test_a_directory_left_by_an_earlier_job_does_no_harm(key, finished):
    @scenario("bc", least=2, most=2, restarts=0)
    async def run(world):
        if finished:
            world.last_step = world.step + 1
            await world.ending()
        for name in "bc":
            world[name].vanish()
        world.add("a", "b", "c", key=key)
        assert await world.recovery() < (4 if finished else 13)
        assert world.seats() == ["b", "c"]  # Whose RAM has the newest step.
        assert not (await world.status()).restarts

    run()


@scenario("ab", least=2, most=2, launch="job 7")
async def test_a_launcher_that_comes_after_the_end_of_its_own_launch_ends_too(world):
    world.last_step = world.step + 1
    await world.ending()
    world.add("c")
    assert (await world.ending(2))["c"] == 0


@scenario("ab", least=2, most=2)
async def test_a_stranger_is_refused_and_disturbs_nothing(world):
    (other,) = world.add("c", key=b"another key")
    with pytest.raises(ValueError, match="another secret"):
        await other.task
    (other,) = world.add("d", key=b"3", settings=dataclasses.replace(world.settings, most=3))
    with pytest.raises(ValueError, match=r"runs with --hosts 2 -n 1.*this host with --hosts 2:3"):
        await other.task
    assert world.training and not (await world.status()).restarts


def heal(world):
    for node in world.hosts.values():
        node.side, node.has_store, node.check = 0, True, ""


async def add_known(world, name):
    """A job that has lost the store cannot guard against hosts that it has never heard of."""
    world.add(name, check="")
    if not all(node.has_store and not node.side for node in world.hosts.values()):
        heal(world)
        await asyncio.sleep(15)


FAULTS = "fail", "vanish", "partition", "store", "notice", "restart", "unfit"


async def chaos(world):
    names = (f"host-{number}" for number in itertools.count())
    world.add(*itertools.islice(names, 7), check="")
    await world.recovery()
    world.loss, world.latency = random.choice([0, 0.05, 0.2]), random.choice([0.01, 0.3])
    for _ in range(15):
        nodes = [node for node in world.hosts.values() if node.up and node.launcher]
        node = random.choice(nodes)
        match random.choice([*FAULTS, "heal", "heal"]):
            case "fail" if node.is_working and node.marks().stepped:
                node.fail()
            case "notice":
                await add_known(world, next(names))
                node.signal()
                world.can_evacuate = random.random() < 0.7
                await asyncio.sleep(random.choice([0, 0.05, 0.3, 3, 30]))
                node.vanish()
            case "restart":
                with contextlib.suppress(TimeoutError, ValueError):
                    await world.ask()
            case "unfit":
                node.check = "a GPU has fallen off the bus"
            case "vanish":
                node.vanish()
                await add_known(world, random.choice([node.me.name, next(names)]))
            case "partition":
                for other in nodes:
                    other.side = random.randrange(2)
            case "store":
                node.has_store = False
            case "heal":
                heal(world)
        await asyncio.sleep(random.choice([0.2, 1, 4, 20]))
    heal(world)
    step = world.step
    await world.until(lambda: world.step > step + 200, 90)
    world.last_step = world.step + 1
    assert set((await world.ending()).values()) == {0}


@pytest.mark.parametrize("least", [1, 3, 5])
def test_under_random_faults_one_attempt_saves_at_a_time_and_the_job_finishes(least):
    for seed in range(2 * SEEDS):
        simulate(chaos, seed, least=least, most=5, grow=bool(seed % 2), restarts=1000)


@pytest.fixture
def as_in_a_large_job(monkeypatch):
    """Seats from 2 on report as seldom as those from 64 on do among 10,000 hosts."""
    monkeypatch.setattr(Settings, "crowd_timeout", Settings(least=1, most=10_000).crowd_timeout)
    monkeypatch.setattr(_term, "_DEPUTIES", 2)


def test_a_large_job_is_fenced_and_recovers_as_a_small_one(as_in_a_large_job, monkeypatch):
    monkeypatch.setattr(simulation, "SEEDS", 1)
    test_members_cut_off_from_store_and_standbys_stop_before_those_take_over()
    test_standbys_take_the_seats_of_lost_hosts([0])
    test_the_larger_side_of_a_partition_goes_on_and_the_other_then_stands_by("ab")
    simulate(chaos, least=3, most=5, restarts=1000)


@scenario([f"host-{n}" for n in range(70)], seeds=1, least=70, most=10_000)
async def test_high_seats_of_a_large_job_report_seldom_and_are_not_given_up(world):
    seats = world.seats()
    slow, low, high = world[seats[30]], world[seats[2]], world[seats[68]]
    slow.stop = lambda: None
    high.fail()
    await asyncio.sleep(1)
    for node in (low, high):
        node.cost.clear()
    await asyncio.sleep(10)
    assert low.cost["packets received"] - high.cost["packets received"] >= 6
    assert high.cost["requests"] == 0  # It has not gone to the store to look for another leader.
    slow.state = "ready"
    assert await world.recovery() < 1 and world.seats() == seats


def test_seating_keeps_every_survivor_whose_seat_still_exists():
    rng = random.Random(0)
    for _ in range(500):
        hosts = [Host(str(number), f"node{rng.randrange(12)}", "", 0) for number in range(12)]
        before, present = rng.sample(hosts, rng.randrange(9)), rng.sample(hosts, rng.randrange(13))
        seats = _seating.seating(before, present, 8)
        assert len(set(seats)) == len(seats) == min(len(present), 8) and set(seats) <= set(present)
        assert set(before) & set(present) <= set(seats)
        assert all(new == old for new, old in zip(seats, before, strict=False) if old in present)
