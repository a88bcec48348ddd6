"""Under `muster run`, a job that stops for a host that leaves, or for a restart, goes on at once.

So it waits for no store. The hosts that stay take whatever only the others hold, and then every
process waits for its launcher to end it.
"""

import dataclasses
import time
from collections.abc import Collection
from typing import NoReturn

from absl import logging

from muster.checkpointing._base import CheckpointError
from muster.checkpointing._history import Entry
from muster.checkpointing._local import mark_finished
from muster.checkpointing._peers import Group
from muster.checkpointing._save import Saver, Tiers, take_over
from muster.runtime import _internal as _runtime
from muster.runtime._internal import Notice


class HandOver:
    """One for each process, however many managers it has."""

    def __init__(self) -> None:
        self._has_voted = False
        self.leavers: frozenset[int] | None = None  # None unless the job hands over.
        self._is_evacuated = True

    def vote(self, saver: Saver, group: Group, is_ending: bool) -> None:
        """Collective, at the agreed step. Each process says why its own launcher has signalled."""
        if self._has_voted or not _runtime.launcher():
            return

        def vote(notices: list[int | None]) -> None:
            leaving = group.vote("leavers", group.index if own == Notice.LEAVE else None, int)
            if any(notices) and Notice.END not in notices and len(leaving) < group.size:
                self.leavers = frozenset(process for process, _ in leaving)

        own, self._has_voted = Notice.END if is_ending else _runtime.progress_page.notice, True
        with _runtime.watchdog_paused():
            saver.call("the stop", vote, int(own))

    def evacuate(self, tiers: Tiers, saver: Saver, group: Group) -> None:
        """Collective. If it fails, the launchers put the step into the store."""
        history, leavers = saver.ledger.history, self.leavers or ()
        needed = (history.newest, *history.owed, *history.uploading, *history.fallbacks)
        try:
            with group.together("evacuation", "Cannot hand over", group.store_timeout):
                for entry in {e.save.id: e for e in needed if e and e.whole_locally}.values():
                    shares = shares_of(entry, leavers)
                    if shares is None and not history.is_persistent(entry):
                        raise CheckpointError(f"only hosts that leave have step {entry.save.step}")
                    if bundles := (shares or {}).get(group.index):
                        take_over(tiers, entry, bundles)
            # A host that has left does not learn when the run finishes.
            mark_finished(tiers.local.path, group.index in leavers)
        except CheckpointError as error:
            self._is_evacuated = False
            if group.leads:
                logging.warning("%s. It goes through the store.", error)

    def park(self) -> NoReturn:
        """The rest of the script must not run: it may publish what is only half trained."""
        _runtime.flush_output()
        with _runtime.watchdog_paused():
            has_left = _runtime.process_index() in (self.leavers or ())
            _runtime.tell_launcher("parked", has_left and self._is_evacuated)
            while True:
                time.sleep(1)


def shares_of(entry: Entry, leavers: Collection[int]) -> dict[int, list[int]] | None:
    """The bundles that each process must take, for a save to stay whole. None if none can."""
    left = {b: [p for p in held if p not in leavers] for b, held in entry.holders.items()}
    lost = dataclasses.replace(entry, holders={b: held for b, held in left.items() if held}).lost
    takers = sorted(entry.holders_of(None).difference(leavers))
    return {p: lost[n :: len(takers)] for n, p in enumerate(takers)} or None


hand_over = HandOver()
