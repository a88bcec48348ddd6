"""Makes the newest committed step persistent when the processes do not all reach `close`.

One process starts this, and the others join it from their background threads, whatever their main
threads are doing. It relies on no barrier and on nothing that the processes remember: they
compare what their slots hold, as after a restart. See "The end of a job" in docs/architecture.md.
"""

import contextlib

from muster.checkpointing import _history
from muster.checkpointing._base import CheckpointError, Drift, Task
from muster.checkpointing._peers import Votes
from muster.checkpointing._save import Saver, Tiers
from muster.checkpointing._session import _survey
from muster.runtime import _internal as _runtime


class LastUpload:
    def __init__(self, tiers: Tiers, votes: Votes, saver: Saver) -> None:
        self._tiers, self._votes, self._uploads = tiers, votes, saver.uploads
        self._key = f"muster/last-upload/{votes.job}"
        self._task = Task(saver.thread, _runtime.kept_alive()(self._upload))
        # A process joins as soon as a peer asks for its first vote.
        assert votes.last_upload.tree
        votes.last_upload.tree.on_request = self._task.start

    def announce(self, error: BaseException | None) -> None:
        """Ends the saves on every process, and tells them to stay for the last upload."""
        with contextlib.suppress(_runtime.ServiceError):
            if self._tiers.persistent and (coordinator := self._votes.saves.coordinator):
                coordinator.set(self._key, b"")
        self._votes.saves.abandon(error)

    @property
    def announced(self) -> bool:
        with contextlib.suppress(_runtime.ServiceError):
            if coordinator := self._votes.saves.coordinator:
                return coordinator.get(self._key, 0) is not None
        return self._task.started

    @_runtime.kept_alive()
    def run(self) -> BaseException | None:
        """For the `saving` thread. Returns why a step is not persistent, if one is not."""
        missing = self._uploads.outcome()[0].closing().owed
        # A process that has given up the uploads may not know of the last commit.
        if self._tiers.persistent and (
            missing or self._votes.uploads.abandoned or self._task.started
        ):
            self._task.run()
        return self._task.error

    def _upload(self) -> None:
        group, tier = self._votes.last_upload, self._tiers.persistent
        assert tier
        try:
            damaged = self._uploads.outcome()[0].damaged
            catalog = _survey.survey(self._tiers, group, as_owner=True)
            usable = [e for e in catalog.live if e.recoverable and e.save.id not in damaged]
            # The newest comes first, since the job may be about to be killed.
            wanted = [entry for entry in usable[-1:] if not entry.stored]
            missed = _history.cut_short(usable, tier.options)
            wanted += [entry for entry in missed if entry not in wanted]
            ids = group.lead(
                "choice", "Cannot upload", lambda: [e.save.id for e in wanted], list[str]
            )
            entries = {entry.save.id: entry for entry in catalog.live}
            upload = self._uploads.prepare(group, [entries[name] for name in ids])
            upload.run()
            if isinstance(upload.error, Drift):
                self._withdraw([e for e in usable if e.save.id in upload.hopeless], usable)
            if upload.error:
                raise upload.error
        except BaseException as error:
            if not isinstance(error, CheckpointError):
                group.abandon(error)
            raise

    def _withdraw(self, bad: list[_history.Entry], usable: list[_history.Entry]) -> None:
        """Only the upload has compared all the replicas. No restart may go on from that save."""
        group = self._votes.last_upload
        with group.together("withdraw", "Cannot upload"):
            for slot in (slot for e in bad for slot in self._tiers.local.holding(e.save.id)):
                slot.free()
        good = [entry for entry in usable if entry not in bad][-1:]
        self._uploads.prepare(group, [entry for entry in good if not entry.stored]).run()
