"""How the processes open a manager: they compare options, take leases, and find each other."""

import functools
import os
import pathlib
from collections.abc import Callable
from typing import Any

import msgspec

from muster.checkpointing import _base, _history, _local, _peers
from muster.checkpointing._base import CheckpointError, CheckpointManagerOptions, Worker
from muster.checkpointing._local import Lease, LocalTier, Preallocator
from muster.checkpointing._peers import Group, Peers, Votes
from muster.checkpointing._save import Disk, Saver, Threads, Tiers
from muster.checkpointing._session import _runs, _session, _survey
from muster.checkpointing._session._session import Session
from muster.checkpointing._store import PersistentTier
from muster.runtime import _internal as _runtime


class _Proposal(msgspec.Struct):
    settings: dict[str, Any]
    job: str | None  # Its id, from process 0.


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
    group = _peers.opening_group(options, persistent is not None)
    cleanups: list[Callable[[], None]] = []
    try:
        directory = _local.local_path(local)
        tier = None if persistent is None else PersistentTier(persistent, options.persistent)
        _runtime.cover_worker(os.getpid())
        _session.wait_for_ending(directory)
        _runtime.fail_at_exit(directory.resolve(), False)  # This manager takes its steps over.
        return _open(group, directory, tier, options, verify, run, cleanups)
    except BaseException as error:
        if not isinstance(error, CheckpointError):  # The others have got a CheckpointError too.
            group.abandon(error)
        _session.clean_up(cleanups)
        raise


def _open(
    group: Group,
    directory: pathlib.Path,
    persistent: PersistentTier | None,
    options: CheckpointManagerOptions,
    verify: bool,
    run: str | None,
    cleanups: list[Callable[[], None]],
) -> Session:
    if group.coordinator:
        _runtime.enrol(group.coordinator)
    job = _agree_on_options(group, options, persistent)
    with group.together("lease", f"Cannot use the local directory {directory}"):
        lease = Lease(directory, job, group.index)
        cleanups.append(lease.release)
        lease.refuse_others()
    sharers = lease.sharers()
    speaks_for_host = group.index == sharers[0]
    report = functools.partial(_runs.report, directory, persistent, group.index, speaks_for_host)
    topology, reports = _peers.discover(
        group, directory, sharers[0], options.local, report, _runs.RunsFound
    )
    run, start = (run, "found") if run else _runs.choose(group, persistent, reports, job)
    lease.name_run(run)
    local = LocalTier(_local.run_path(directory, run), sharers.index(group.index), len(sharers))
    cleanups.append(local.close)
    with group.together("threads", "Cannot start"):
        cleanups.append((saving := Worker("save")).stop)
        cleanups.append((uploading := Worker("upload")).stop)
        cleanups.append((preallocator := Preallocator(local)).close)
        if speaks_for_host:
            _runs.deal_with_others(directory, run, options.local.remove_other_runs)
    disk = Disk(lease, run, topology, options.local, bool(persistent))
    peers = Peers(group, job, topology, options.local.encrypt, local)
    cleanups.append(peers.close)
    tiers, votes = Tiers(local, peers, persistent), Votes(group, peers, job)
    catalog = _survey.survey(tiers, votes.saves, verify)
    saver = Saver(
        tiers, votes, options, disk, Threads(saving, uploading, preallocator), catalog, start
    )
    return Session(tiers, votes, saver, directory, cleanups)


def _agree_on_options(
    group: Group, options: CheckpointManagerOptions, persistent: PersistentTier | None
) -> str:
    """Returns the job's id."""
    own = _base.comparable_options(options)
    own["persistent_directory"] = str(persistent and persistent.store.root)
    job = _history.new_id() if group.index == 0 else None
    (_, first), *others = group.vote("open", _Proposal(own, job), _Proposal)
    for process, other in others:
        for name, expected in first.settings.items():
            if (found := other.settings.get(name)) != expected:
                raise ValueError(
                    f"{name} is {expected!r} on process 0, but {found!r} on process {process}. "
                    "Give every process the same."
                )
    assert first.job
    return first.job
