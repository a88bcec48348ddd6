"""Finds replicas that have drifted apart, by comparing checksums with a writer of each bundle."""

import collections
import contextlib
import functools
from collections.abc import Iterator

from absl import logging

from muster.checkpointing import _layout, _reading
from muster.checkpointing._base import CheckpointError, Drift, Unreachable
from muster.checkpointing._history import SaveInfo
from muster.checkpointing._layout import Box, Description
from muster.checkpointing._peers import Group, Peers
from muster.checkpointing._pytree import Sampling
from muster.checkpointing._save._staging import Template
from muster.runtime._internal import printable

_ADVICE = "Look for a seed or data that depends on the process, or for a faulty device"
_MOST_NAMED = 4

_Shard = tuple[int, int, Box]  # A bundle, a leaf, and a box of it.
_Witness = tuple[str, str]  # Who has a replica, and its checksum.


class ReplicaCheck:
    """Of one save. Each process must have offered its bundles."""

    def __init__(
        self, peers: Peers, mode: str, save: SaveInfo, template: Template, sampling: Sampling
    ) -> None:
        """`mode` is the option `check_replicas`."""
        self._peers, self._index, self._mode = peers, peers.topology.index, mode
        self.save, self._template, self._sampling = save, template, sampling
        self.suspect: tuple[_Shard, str] | None = None  # With the name of its leaf.
        self._describe = functools.cache(
            lambda process, bundle: peers.sources([process])[0].describe(save.id, bundle)
        )

    def compare(self) -> None:
        """Raises or warns, as the options say."""
        if self._mode == "off":
            return
        template, strict = self._template, self._mode == "raise"
        try:
            drifts = dict(self._drifts())
        except Unreachable as error:
            if strict:
                raise
            message = "Cannot compare replicas: %s"
            logging.log_every_n_seconds(logging.WARNING, message, 600, error)
            return
        if strict and (shard := next(iter(drifts), None)):
            self.suspect = shard, _layout.label(template.plan.layout.leaves[shard[1]].path)
        paths = {template.plan.layout.leaves[leaf].path: p for (_, leaf, _), p in drifts.items()}
        if not (paths := {p: o for p, o in paths.items() if strict or p not in template.drifted}):
            return
        template.drifted.update(paths)
        own, theirs = self._name(self._index), self._name(next(iter(paths.values())))
        where = f"two devices of {own}" if own == theirs else f"{theirs} and {own}"
        text = (
            f"the replicas of {_layout.some_names(paths)} differ between {where}, although the "
            f"sharding says that they are equal. {_ADVICE}"
        )
        if strict:
            raise Drift(text)
        logging.warning("At step %d, %s. A restore may give either.", self.save.step, text)

    def compare_the_rest(self) -> None:
        """Before an upload that was not foreseen at the save, such as the last of a job."""
        taken = len(self._sampling.checksums)
        self._sampling.take_late(self._template.samples)
        if self.suspect or len(self._sampling.checksums) > taken:
            self.compare()

    def _name(self, process: int) -> str:
        return f"process {process} ({printable(self._peers.address(process).hostname)})"

    def _checksums(self, process: int, bundle: int) -> dict[_Shard, str]:
        plan = self._template.plan
        pieces = plan.pieces.get(bundle) or plan.layout.shared_pieces(bundle)
        description: Description = self._describe(process, bundle)
        return {(bundle, p.leaf, p.box): _reading.checksum_of(p, description) for p in pieces}

    def _drifts(self) -> Iterator[tuple[_Shard, int]]:
        """Each shard that differs, and the process that it differs from."""
        plan, index, taken = self._template.plan, self._index, self._sampling.checksums
        checksums = functools.cache(self._checksums)
        for bundle in plan.pieces:
            first = plan.routes[bundle].writers[0]
            own, theirs = (self._describe(p, bundle)["checksums"] for p in (index, first))
            if own != theirs:
                differing = checksums(index, bundle).items() - checksums(first, bundle).items()
                yield from ((shard, first) for shard, _ in sorted(differing))
        for replica, checksum in taken.items():
            if sample := self._template.sample_of.get(replica):
                bundle, shard = sample.bundle, (sample.bundle, sample.leaf, replica[1])
                writer = index if bundle in plan.pieces else plan.routes[bundle].writers[0]
                if checksum != checksums(writer, bundle)[shard]:
                    yield shard, writer

    def witnesses(self, shard: _Shard) -> list[_Witness]:
        plan, (bundle, leaf, box), index = self._template.plan, shard, self._index
        own = [s for s in self._template.samples if (s.bundle, s.leaf, s.replica[1]) == shard]
        self._sampling.take_late(own)
        found = {s.replica[2]: self._sampling.checksums.get(s.replica) for s in own}
        if bundle in plan.pieces:
            written = plan.structure.shards[plan.positions[leaf]][box][0]
            found[written] = self._checksums(index, bundle)[shard]
        return [
            (f"local device {number} of " * (len(found) > 1) + self._name(index), checksum)
            for number, checksum in sorted(found.items())
            if checksum
        ]


@contextlib.contextmanager
def explaining(check: ReplicaCheck | None, group: Group, problem: str) -> Iterator[None]:
    """Collective, around a vote on a comparison. It names the odd one out, if there is one."""
    try:
        yield
    except CheckpointError as error:
        own = check.suspect if check else None
        if not (suspects := group.vote("suspects", own, tuple[_Shard, str])):
            raise
        shard, leaf = suspects[0][1]
        testify = functools.partial(check.witnesses, shard) if check else list
        odd = group.reduce("witnesses", problem, testify, list[_Witness], _odd_ones, str)
        text = (
            f"{problem}: the replicas of {leaf} differ, although the sharding says that they are "
            f"equal. Most agree, and the odd one out is {odd}. {_ADVICE}"
        )
        raise Drift(text if odd else str(error)) from None


def _odd_ones(reports: list[list[_Witness]]) -> str:
    """Those that differ from a majority. Empty if there is none."""
    witnesses = [witness for report in reports for witness in report]
    ((usual, count),) = collections.Counter(checksum for _, checksum in witnesses).most_common(1)
    odd = [who for who, checksum in witnesses if checksum != usual]
    more = [f"{len(odd) - _MOST_NAMED} more"] if len(odd) > _MOST_NAMED else []
    return " and ".join(odd[:_MOST_NAMED] + more) if count > len(odd) else ""
