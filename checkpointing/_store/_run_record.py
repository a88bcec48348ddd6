"""`muster-run.json`: the run in a persistent directory, its newest timeline, and its owner."""

from typing import Annotated

import msgspec

from muster.checkpointing import _base
from muster.checkpointing._base import ABSENT, CheckpointError, Damage, Store
from muster.checkpointing._history import Timeline

RUN_RECORD = "muster-run.json"


class RunRecord(msgspec.Struct, frozen=True):
    run: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    timeline: Timeline
    owner: str | None = None
    version: bytes = ABSENT  # Not stored: the file's as it was read, for a conditional write.

    def encode(self) -> bytes:
        return _base.encode_record(
            {"run": self.run, "timeline": self.timeline, "owner": self.owner}
        )


def read(store: Store) -> RunRecord | None:
    data, version = store.read_with_version(RUN_RECORD)
    if data is None:
        return None
    try:
        record = _base.decode_record(data, store.url(RUN_RECORD), RunRecord)
        return msgspec.structs.replace(record, version=version)
    except Damage as error:
        raise CheckpointError(
            f"{error}, so it is unknown which steps a rollback has abandoned. Delete the file "
            "to go on from the newest timeline that the steps themselves record."
        ) from error
