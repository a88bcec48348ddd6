"""What `muster run` does with the hosts' RAM when a job is over.

As a program, it puts the newest committed step of each run into its store. It runs on every host
that has a part of one, and needs neither the trainer nor an accelerator.
"""

import contextlib
import functools
import json
import os
import pathlib
import tempfile
from typing import Any

import jax
import msgspec

from muster import barrier, runtime
from muster.checkpointing import _base, _formats, _local, _offline, _reading, _session, _store
from muster.checkpointing._base import CheckpointError, CheckpointManagerOptions
from muster.checkpointing._history import Catalog
from muster.checkpointing._save import Tiers
from muster.checkpointing._session import RamRun
from muster.runtime._internal import RAM_RUNS

SALVAGE = "-m", "muster.checkpointing._salvage"  # For `python`.


def release(reported: dict[str, Any], is_needless: bool) -> None:
    """Removes a run's slots if it has finished, or if other hosts have finished it."""
    directory, run = _local.split_run_path(pathlib.Path(reported["local"]))
    with contextlib.suppress(OSError):
        is_over = is_needless or _local.is_finished(directory, run)
        if is_over and run not in _local.live_runs(directory):
            _local.remove_run(directory, run)


def _store_newest(run: RamRun, directory: pathlib.Path) -> int | None:
    """Collective. Returns the store's newest step.

    It deletes none, since the script's retention is unknown.
    """
    local = _base.LocalCheckpointOptions(copies=1, interface=run.interface)
    persistent = _base.PersistentCheckpointOptions(
        step_name_format=run if run.first_name else None, item_name=run.item, timeout=run.timeout
    )
    options = CheckpointManagerOptions(local=local, persistent=persistent)
    folder = pathlib.Path(run.local)
    store, name = (None, _local.split_run_path(folder)[1]) if run.is_orbaxs else (run.store, None)
    session = _session.open_session(directory, store, options, verify=True, run=name)
    step, group = session.saver.view.latest(), session.votes.saves
    if session.saver.view.history.stranded:
        raise CheckpointError(f"The hosts that are left have no whole step for {run.store}.")
    if run.is_orbaxs:
        export = functools.partial(
            _export, session.tiers, _session.survey(session.tiers, group), run
        )
        step = group.lead("export", f"Cannot write to {run.store}", export, int | None)
    session.close()
    _local.mark_finished(session.tiers.local.path, False)  # The next launch restores from RAM.
    return step


def _export(tiers: Tiers, catalog: Catalog, run: RamRun) -> int | None:
    """Writes an adapter's newest step as Orbax would have, and those that it left unfinished."""
    directory = _store.StepDirectory(run.store, _base.PersistentCheckpointOptions())
    steps = directory.steps(any_prefix=True)
    latest = max((step.number for step in steps if step.save or step.damage), default=-1)
    owed: list[int] | None = None
    wanted: list[_reading.Reader] = []
    for entry in reversed(catalog.live):
        if entry.save.step <= latest or not entry.recoverable:
            continue
        reader = tiers.reader(entry)
        header = _formats.adapter_shares(_reading.summarise_private(reader).process_states)[
            0
        ].header
        assert header
        owed = header.owed if owed is None else owed
        if entry.save.step in owed or not (wanted or header.is_passing):
            wanted.append(reader)
    for reader in reversed(wanted):  # Once Orbax has a step, no earlier one counts.
        latest = reader.save.step
        for unfinished in (step for step in steps if step.number == latest):
            directory.store.delete(unfinished.name)
        assert catalog.timeline
        usual = _offline.Convention(run.build_name(latest))
        _offline.to_orbax(reader, catalog.timeline, usual, run.store, lambda _: None)
    return None if latest < 0 else latest


def main() -> None:
    jax.config.update("jax_cpu_collectives_implementation", None)  # It needs none.
    runtime.initialize()
    reported = json.loads(os.environ[RAM_RUNS])[int(os.environ["MUSTER_LOCAL_PROCESS_ID"])]
    own = {run.store: run for run in msgspec.convert(reported, list[RamRun])}
    everyone = barrier.all_gather(msgspec.to_builtins(own)).values()
    runs = {store: run for runs in everyone for store, run in runs.items() if not run["is_stored"]}
    steps = []
    for store in sorted(runs):
        with tempfile.TemporaryDirectory() as empty:  # For a process that never opened this run.
            folder = pathlib.Path(own[store].local if store in own else f"{empty}/none")
            run = own.get(store) or msgspec.convert(runs[store], RamRun)
            steps.append(_store_newest(run, folder.parent))
    for run in own.values():
        run.report(is_stored=True)
    if found := [step for step in steps if step is not None]:
        barrier.progress(max(found))


if __name__ == "__main__":
    main()
