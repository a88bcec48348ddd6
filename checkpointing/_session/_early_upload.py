"""After a SIGTERM, uploads the newest step even if the trainer never comes to the agreed one.

The scheduler kills the job some seconds later, and an evaluation, a compile or a hang may outlast
those. The job may also go on, so this changes no history, and has votes of its own.
"""

import contextlib
import math
import time
from collections.abc import Callable, Mapping

from muster import barrier
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._history import Entry
from muster.checkpointing._local import LocalTier
from muster.checkpointing._peers import Group
from muster.checkpointing._save import Uploader
from muster.checkpointing._session._preemption import PreemptionWatch
from muster.runtime import _internal as _runtime

_PATIENCE = 3.0  # Seconds that the trainer gets to reach the agreed step, and between two tries.


class EarlyTrigger:
    """Says when to upload. Any process can start that, and the others join at their next `poll`."""

    def __init__(self, group: Group, watch: PreemptionWatch) -> None:
        self.group, self._watch = group, watch
        self._due = math.inf

    def poll(self, is_needed: Callable[[], bool], upload: Callable[[], None]) -> None:
        """For one background thread. `upload` must begin with a vote of `group`."""
        group = self.group
        assert group.tree
        if self._due == math.inf and self._watch.has_news(ask_jax=group.leads):
            self._due = time.monotonic() + _PATIENCE
        is_due = time.monotonic() >= self._due and is_needed()
        if (is_due or group.tree.is_behind) and not group.abandoned:
            # A peer that has closed its manager or died leaves nothing for this one to do.
            with contextlib.suppress(CheckpointError, barrier.BarrierError):
                upload()
            self._due = max(self._due, time.monotonic() + _PATIENCE)


def agree_on_saves(group: Group, known: Mapping[str, Entry], owed: list[str]) -> list[Entry]:
    """Collective. Of the saves that every process knows, the newest, and then those owed."""
    votes = group.vote("early", (sorted(known), owed), tuple[list[str], list[str]])
    ballots = [cast for _, cast in votes]
    shared = [e for name, e in known.items() if all(name in ids for ids, _ in ballots)]
    # The newest comes first, since the job is about to be killed.
    shared.sort(key=lambda entry: (entry.save.step, entry.save.revision), reverse=True)
    return shared[:1] + [e for e in shared[1:] if e.save.id in ballots[0][1]]


class EarlyUpload:
    def __init__(
        self, local: LocalTier, group: Group, uploads: Uploader, watch: PreemptionWatch
    ) -> None:
        self._local, self._group, self._uploads, self._watch = local, group, uploads, watch
        self._trigger = EarlyTrigger(group, watch)
        self._over: set[str] = set()  # The saves that it has stored, or never can.

    def poll(self) -> None:
        """For one background thread."""
        self._trigger.poll(self._is_needed, self._upload)

    def _is_needed(self) -> bool:
        history, agreed = self._uploads.outcome(0)[0], self._watch.step
        if agreed is not None and history.base and history.base.save.step >= agreed:
            return False  # That save has started an upload of its own.
        return any(entry.save.id not in self._over for entry in history.closing().owed)

    @_runtime.kept_alive()
    def _upload(self) -> None:
        history = self._uploads.outcome(0)[0].closing()
        known = {e.save.id: e for e in (*history.kept, *history.owed, history.newest) if e}
        with self._local.pinning(known):
            wanted = agree_on_saves(self._group, known, [entry.save.id for entry in history.owed])
            self._uploads.taken_early.update(entry.save.id for entry in wanted)
            # The other replicas lie on the devices, which may be what hangs.
            upload = self._uploads.prepare(self._group, wanted, compare_replicas=False)
            upload.run()
            self._over |= upload.over
