"""What the processes of a large job would plan and send, without the job."""

import collections

from muster.checkpointing import _base, _history, _layout
from muster.checkpointing._history import Holding, Inventory
from muster.checkpointing._layout import Cut, Location, Outline, Part, Spec
from muster.checkpointing._peers import _topology
from muster.checkpointing._session import _runs

DEVICES = 8  # On each host.


def locations(hosts):
    return [Location(p // 256, str(p), p) for p in range(hosts)]


def outline(hosts, leaves=1000):
    """Pure FSDP, with a tenth of the leaves replicated."""
    everyone, cells = tuple(range(hosts)), DEVICES * hosts
    sharded = [(cell // DEVICES,) for cell in range(cells)]
    cuts = [
        Cut(Spec("jax", "float32", (1024 * cells,)), None, (1024,), sharded, everyone),
        Cut(Spec("jax", "float32", (1024,)), None, (1024,), [everyone], everyone),
    ]
    return Outline([Part(("layer", i), int(i % 10 == 0), True) for i in range(leaves)], cuts, [])


def inventories(blueprint, hosts, parity=None, lost=()):
    """Of two saves, with private bundles."""
    timeline, shared = _history.Timeline.first(), len(blueprint.routes) - hosts
    saves = [
        _history.SaveInfo(f"{timeline.id}-{n}", timeline.id, n, hosts, shared, True) for n in (1, 2)
    ]
    held, groups = collections.defaultdict(list), {}
    for bundle, route in enumerate(blueprint.routes):
        for process in route.writers + route.receivers:
            held[process].append(bundle)
    if parity:
        sets = _layout.parity_groups(locations(hosts), parity)
        for own, group in zip(
            sets, _history.members_of(sets, blueprint.routes, saves[0]), strict=True
        ):
            for (process,) in own:
                held[process].append(saves[0].parity_bundle(process))
                groups[process] = group
    return [
        Inventory([timeline], [Holding(s, True, held[p], None, groups.get(p)) for s in saves], [])
        if p not in lost
        else Inventory([], [], [])
        for p in range(hosts)
    ]


def gist(hosts):
    report = _runs.RunsFound(None, {"0123456789abcdef": True}, {}, None)
    return _topology.pack(
        [
            _topology.Introduction(location, f"10.0.{p // 256}.{p % 256}", 25, report)
            for p, location in enumerate(locations(hosts))
        ]
    )


def size_of(record):
    return len(_base.dump_json(record))
