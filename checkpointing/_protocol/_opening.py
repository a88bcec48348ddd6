"""How the processes open a manager: they compare options, take leases, and find each other."""

import itertools
import os
import pathlib
import secrets
import sys
from collections.abc import Callable
from typing import Any

import msgspec
from absl import logging

from muster.checkpointing import _base, _local, _model
from muster.checkpointing._base import (
    CheckpointError,
    CheckpointManagerOptions,
    LocalCheckpointOptions,
    Worker,
)
from muster.checkpointing._local import Lease, LocalTier, OwnSlots, Reserves
from muster.checkpointing._model import Hosts, Location
from muster.checkpointing._persistent import PersistentTier
from muster.checkpointing._protocol import _introductions, _job, _runs, _session, _survey
from muster.checkpointing._protocol._group import Group
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._peers import Peers
from muster.checkpointing._protocol._relay import RelayGroup
from muster.checkpointing._protocol._saver import Saver
from muster.checkpointing._protocol._session import Session
from muster.checkpointing._protocol._votes import Votes
from muster.runtime import _internal as _runtime


class _Proposal(msgspec.Struct):
    settings: dict[str, Any]
    keys: tuple[str, str] | None  # From process 0: the job's id, and its secret.


def open_session(
    local: str | os.PathLike[str],
    persistent: str | os.PathLike[str] | None,
    options: CheckpointManagerOptions,
    verify: bool,
    run: str | None = None,
) -> Session:
    """Collective. With `verify`, a local step counts only if all its checksums are right.

    `run` is the run's id, for a caller that knows it without a persistent directory.
    """
    votes = Votes(options, persistent is not None)
    cleanups: list[Callable[[], None]] = []
    try:
        directory = _local.local_path(local)
        tier = None if persistent is None else PersistentTier(persistent, options.persistent)
        _runtime.cover_worker(os.getpid())
        _session.wait_for_ending(directory)
        _runtime.fail_at_exit(directory.resolve(), False)  # This manager takes its steps over.
        job, start = _open_job(options, votes, directory, tier, cleanups, run)
        return Session(job, Saver(job, _survey.survey(job, votes.saves, verify), start))
    except BaseException as error:
        if not isinstance(error, CheckpointError):  # The others have got a CheckpointError too.
            votes.abandon(error)
        _job.clean_up(cleanups)
        raise


def _open_job(
    options: CheckpointManagerOptions,
    votes: Votes,
    directory: pathlib.Path,
    persistent: PersistentTier | None,
    cleanups: list[Callable[[], None]],
    run: str | None,
) -> tuple[Job, str]:
    """Also returns whether the run is "new", "found" or "recreated"."""
    group = votes.saves
    name, secret = _agree_on_options(group, options, persistent)
    with group.together("lease", f"Cannot use the local directory {directory}"):
        lease = Lease(directory, name, group.index)
        cleanups.append(lease.release)
        lease.refuse_others()
    sharers = lease.sharers()
    locations, disk_sharers, address, reports = _introductions.introduce(
        group, directory, persistent, sharers[0], options.local.interface
    )
    parity = options.local.parity
    groups = [g for g in _model.parity_groups(locations, parity) if len(g) > 1] if parity else []
    if group.index == 0:
        _warn_if_exposed(locations, options.local, groups)
    run, start = (run, "found") if run else _runs.choose(group, persistent, reports, name)
    lease.name_run(run)
    local = LocalTier(_local.run_path(directory, run), sharers.index(group.index), len(sharers))
    cleanups.append(local.close)
    with group.together("threads", "Cannot start"):
        cleanups.append((saving := Worker("save")).stop)
        cleanups.append((uploading := Worker("upload")).stop)
        cleanups.append((reserves := Reserves(local)).close)
        if group.index == sharers[0]:
            _runs.deal_with_others(directory, run, options.local.remove_other_runs)
    peers = Peers(group, name, locations, address, secret, OwnSlots(local))
    cleanups.append(peers.close)
    group.tree = peers.tree("vote", group.check)
    job = Job(
        id=name,
        index=group.index,
        size=group.size,
        run=run,
        program=_program(directory),
        disk_sharers=disk_sharers,
        options=options,
        votes=votes,
        peers=peers,
        relay=RelayGroup(peers, "rescue", group.timeout, group.store_timeout),
        early_votes=RelayGroup(peers, "early", group.timeout, group.store_timeout),
        lease=lease,
        local=local,
        reserves=reserves,
        parity_groups=groups,
        parity_hosts=next((g for g in groups if any(group.index in host for host in g)), []),
        persistent=persistent,
        saving=saving,
        uploading=uploading,
        ids=map(f"{name}-{{}}".format, itertools.count()),
        cleanups=cleanups,
    )
    return job, start


def _program(directory: pathlib.Path) -> tuple[str, ...]:
    script, *arguments = sys.argv or [""]
    texts = [os.path.basename(script)], [script, *arguments, str(directory)]
    return tuple(_base.checksum(_base.dump_json(text)) for text in texts)


def _agree_on_options(
    group: Group, options: CheckpointManagerOptions, persistent: PersistentTier | None
) -> tuple[str, bytes]:
    """Returns the job's id and secret."""
    own = _base.comparable_options(options)
    own["persistent_directory"] = str(persistent and persistent.store.root)
    keys = (_model.new_id(), secrets.token_hex(32)) if group.index == 0 else None
    (_, first), *others = group.vote("open", _Proposal(own, keys), _Proposal)
    for process, other in others:
        for name, expected in first.settings.items():
            if (found := other.settings.get(name)) != expected:
                raise ValueError(
                    f"{name} is {expected!r} on process 0, but {found!r} on process {process}. "
                    "Give every process the same."
                )
    assert first.keys
    return first.keys[0], bytes.fromhex(first.keys[1])


def _warn_if_exposed(
    locations: list[Location], options: LocalCheckpointOptions, groups: list[Hosts]
) -> None:
    hosts = len({location.host for location in locations})
    machines = len({location.machine for location in locations})
    counting = "Processes that share a local directory count as one host."
    if not options.parity:
        if hosts < options.copies:
            logging.warning(
                "copies=%d, but the job has %d host(s), so local checkpoints survive the loss of "
                "only %d. %s",
                *(options.copies, hosts, hosts - 1, counting),
            )
    elif hosts < options.parity:
        effect = f"they form one group of {hosts}" if groups else "no parity is kept"
        message = "parity=%d, but the job has %d host(s), so %s. %s"
        logging.warning(message, options.parity, hosts, effect, counting)
    if machines > 1 and any(len({locations[h[0]].machine for h in g}) < len(g) for g in groups):
        logging.warning(
            "parity=%d puts two hosts of one machine into a group, so local checkpoints would not "
            "survive the loss of that machine. Use a smaller group, or one directory a machine.",
            options.parity,
        )
