"""What a process reads and asks for does not grow with the job."""

import collections
import concurrent.futures
import contextlib
import functools
import random
import time
from unittest import mock

import msgspec
import pytest

from muster.checkpointing import _history, _layout
from muster.checkpointing._base import Unreachable
from muster.checkpointing._peers import _tree
from muster.checkpointing._peers._transport import Client, Pass, Server
from muster.runtime._internal import identity_from
from tests.checkpointing import large_job

PASS = Pass(identity_from(b"secret"), "manager")


@contextlib.contextmanager
def trees(size):
    """Each member has a real server."""
    members, servers, stopped = [], [], set()

    def check(index):
        if index in stopped:
            raise RuntimeError(f"{index} has stopped")

    with contextlib.ExitStack() as stack:

        @functools.cache
        def client(_, other):
            client = Client(f"process {other}", servers[other].address, PASS, 10)
            return stack.enter_context(contextlib.closing(client))

        for i in range(size):
            own = functools.partial(client, i), functools.partial(check, i)
            members.append(_tree.Tree("vote", (i, size), *own))
            servers.append(Server("127.0.0.1", PASS, 10, members[i].answer))
            stack.callback(servers[i].close)
        yield members, stopped, stack.enter_context(concurrent.futures.ThreadPoolExecutor(size))


def test_every_member_of_a_deep_tree_gets_each_distinct_value_once():
    rng, large = random.Random(0), "x" * (2 << 20)
    with mock.patch.object(_tree, "FAN_OUT", 3), trees(20) as (members, _, pool):
        for choices in (["a", "b", None], [None], [{"c": 1}], [large] + [None] * 8):
            values = [rng.choice(choices) for _ in members]

            def vote(index, values=values):
                time.sleep(rng.choice([0, 0, 0, 0.3]))
                own = [] if values[index] is None else [(index, values[index])]
                return [tuple(pair) for pair in members[index].round(own, _tree.distinct, True, 30)]

            firsts = [(i, v) for i, v in enumerate(values) if v and values.index(v) == i]
            assert list(pool.map(vote, range(20), timeout=60)) == [firsts] * 20


@pytest.mark.parametrize("leaver", [0, 2, 19])
def test_a_member_that_stops_fails_the_round_for_all_long_before_the_timeout(leaver):
    with mock.patch.object(_tree, "FAN_OUT", 3), trees(20) as (members, stopped, pool):
        stopped.add(leaver)

        def vote(index):
            with pytest.raises(Unreachable, match="has stopped"):
                members[index].round([], list, True, 1000)
            stopped.add(index)

        list(pool.map(vote, set(range(20)) - {leaver}, timeout=60))


def survey(hosts, parity, lost):
    blueprint = _layout.draw(
        large_job.outline(hosts, 20), large_job.locations(hosts), 2 - bool(parity)
    )
    catalog = _history.join_catalog(large_job.inventories(blueprint, hosts, parity, lost), None)
    return blueprint, catalog


@pytest.mark.parametrize("parity", [None, 8])
def test_what_a_process_is_sent_hardly_grows_with_the_hosts(parity):
    sizes = collections.defaultdict(list)
    for hosts in (256, 2048):
        blueprint, catalog = survey(hosts, parity, {5})
        assert catalog.latest == 2
        sizes["table"].append(large_job.size_of(blueprint.table))
        sizes["survey"].append(large_job.size_of(_history.digest_of(catalog)))
        sizes["gist"].append(large_job.size_of(large_job.gist(hosts)))
    assert all(large < 1.25 * small < 8000 for small, large in sizes.values()), sizes


@pytest.mark.parametrize("seed", range(10))
def test_a_catalog_survives_its_digest(seed):
    rng = random.Random(seed)
    hosts = rng.randint(2, 40)
    _, catalog = survey(hosts, rng.choice([None, 2, 5]), rng.sample(range(hosts), rng.randrange(3)))
    sent = msgspec.convert(msgspec.to_builtins(_history.digest_of(catalog)), _history.Digest)
    found = _history.catalog_from(sent)
    assert (found.timeline, found.latest) == (catalog.timeline, catalog.latest)
    assert list(map(vars, found.live)) == list(map(vars, catalog.live))
