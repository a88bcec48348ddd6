"""`muster-run.json`: the run in a persistent directory, its newest timeline, and its owner."""

import re
from typing import NamedTuple

from muster.checkpointing import _base
from muster.checkpointing._base import CheckpointError, Damage
from muster.checkpointing._model import Timeline
from muster.checkpointing._persistent._store import ABSENT, Store

RUN_RECORD = "muster-run.json"


class RunRecord(NamedTuple):
    run: str
    timeline: Timeline
    owner: str | None = None
    version: bytes = ABSENT  # Of the file as it was read, for a conditional write.

    def encode(self) -> bytes:
        fields = {"run": self.run, "timeline": self.timeline._asdict(), "owner": self.owner}
        return _base.encode_record(fields)


def read(store: Store) -> RunRecord | None:
    where, (data, version) = store.url(RUN_RECORD), store.read_with_version(RUN_RECORD)
    if data is None:
        return None
    try:
        with _base.parsing(where):
            record = _base.decode_record(data, where)
            if not re.fullmatch(r"[0-9a-f]{16}", record["run"]):
                raise ValueError("the run's id")
            timeline = Timeline.parse(record["timeline"])
            return RunRecord(record["run"], timeline, record.get("owner"), version)
    except Damage as error:
        raise CheckpointError(
            f"{error}, so it is unknown which steps a rollback has abandoned. Delete the file "
            "to go on from the newest timeline that the steps themselves record."
        ) from error
