"""The steps in RAM, as Muster's local-only manager holds them, whether they count or not."""

import contextlib
import json
import pathlib
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from absl import logging
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster.checkpointing import _base, _layout
from muster.checkpointing._adapters import _ram_step
from muster.checkpointing._adapters._base_step import BaseStep
from muster.checkpointing._adapters._front import FrontManager
from muster.checkpointing._adapters._orbax import NO_STEP
from muster.checkpointing._adapters._outline import Outliner, TreeLeaf, without_foreign_leaves
from muster.checkpointing._adapters._ram_step import (
    ItemInfo,
    Offer,
    RamHeader,
    RamStep,
    Share,
    Unfit,
)
from muster.checkpointing._adapters._requests import TreeRequest
from muster.checkpointing._base import CheckpointError, CheckpointManagerOptions, Restored
from muster.checkpointing._history import Entry
from muster.checkpointing._pytree import Contents
from muster.runtime._internal import describe_error, printable

ITEMS = "muster-items"


def warn(message: str, *values: Any) -> None:
    """For what every process would say alike."""
    if jax.process_index() == 0:
        logging.warning(message, *(printable(v) if isinstance(v, str) else v for v in values))


class RamSteps:
    """Every process makes the same calls, except for reading `steps`."""

    def __init__(
        self,
        local: pathlib.Path,
        run: str,
        options: CheckpointManagerOptions,
        stored: Callable[[], Contents],
    ) -> None:
        self.manager = FrontManager(local, run, options, stored)
        self._folder = local / ITEMS / str(jax.process_index())
        self._outliner = Outliner()
        self._unfit: set[str] = set()
        self._warned: set[str | None] = set()
        self._may_differ = jax.process_count() > 1 and jax.process_index() == 0
        self.steps: dict[int, RamStep] = {}  # In order.
        self._before: dict[int, RamStep] = {}  # What `steps` goes back to if the last save fails.
        _ram_step.remove(self._folder)

    def find(self) -> None:
        """Reads what earlier jobs have left, without the arrays."""
        found = {step: self._restore(step, {})[0] for step in self.manager.all_steps()}
        if found and (owed := set(found[max(found)].header.owed) - found.keys()):
            for step in sorted(owed):
                with contextlib.suppress(CheckpointError):  # Its hosts or its slot may be gone.
                    found[step] = self._restore(step, {})[0]
            self._restore(max(found), {})
        self.steps = dict(sorted(found.items()))

    def _restore(self, step: int, targets: Mapping[str, Any]) -> tuple[RamStep, dict[str, Any]]:
        restored = self._fetch(step, targets)
        ram_step = RamStep.of(restored, self._folder / str(step), self.steps.get(step))
        if step in self.steps:
            self.steps = {**self.steps, step: ram_step}
        ram_step.lay_out()
        return ram_step, restored.state

    def _fetch(self, step: int, targets: Mapping[str, Any]) -> Restored:
        """In a job of another size, all get the host values of process 0, as from Orbax."""
        ram_step = self.steps.get(step)
        if not ram_step or ram_step.processes == jax.process_count():
            return self.manager.fetch(step, targets)
        hosts = {leaf.name for leaf in ram_step.outline.leaves if leaf.kind != "jax"}
        restored = self.manager.fetch(step, {n: t for n, t in targets.items() if n not in hosts})
        rest = {name: target for name, target in targets.items() if name in hosts}
        first = self.manager.peek(self.manager.committed()[step], rest)
        restored.state.update(first.state)
        return restored

    @property
    def candidates(self) -> list[RamStep]:
        """The steps that are committed, whatever becomes of the save in flight, and that save."""
        return list((self._before | self.steps).values())

    def _keep(self, steps: Collection[int]) -> None:
        dropped = [ram_step for step, ram_step in self.steps.items() if step not in steps]
        self.steps = {step: ram_step for step, ram_step in self.steps.items() if step in steps}
        for ram_step in dropped:
            _ram_step.remove(ram_step.folder)

    def _drop(self, is_gone: Callable[[int], bool]) -> None:
        self._keep([step for step in self.steps if not is_gone(step)])
        self._before = self.steps
        self.manager.pin([step for step in self.manager.pinned if not is_gone(step)])

    def delete(self, step: int) -> None:
        """A step that was pinned is not in `steps`, and a save may have freed its slot since."""
        try:
            self.manager.delete(step)
        except CheckpointError:
            if step in self.steps:
                raise
        self._drop(lambda own: own == step)

    def delete_after(self, step: int) -> None:
        self.manager.delete_after(step)
        self._drop(lambda own: own > step)

    def forget_failed(self) -> None:
        """Once a save is known to have failed, goes back to the steps before it. It is local."""
        committed = self.manager.committed()
        before = {step: ram_step for step, ram_step in self._before.items() if step in committed}
        self._keep(committed)
        self.steps = self._before = dict(sorted((self.steps | before).items()))

    def settle(self) -> CheckpointError | None:
        """Waits for the save in flight. Its error is then the caller's to raise."""
        if error := self.manager.settle():
            self.forget_failed()
        return error

    def save(
        self,
        step: int,
        offered: Callable[[], Offer],
        base_step: BaseStep,
        is_owed: bool = False,
        is_passing: bool = False,
    ) -> bool:
        """Saves all the step's items, or says why it cannot and saves none.

        A step that `is_owed` to Orbax stays until it is unpinned. Both it and one that
        `is_passing` are on their way there, so they are checked in full and committed on return.
        """
        is_due, folder = is_owed or is_passing, self._folder / str(step)
        try:
            offer = offered()
            treedef, outline, encoded = self._outliner.draw(offer.trees)
            custom = json.loads(json.dumps(offer.custom_metadata))
            _base.dump_json(offer.items)  # Only process 0 stores them, but all must refuse alike.
        except Exception as error:  # Orbax would have skipped this step without a look.
            return self._refuse(step, None, describe_error(error))
        if (files := self._capture(step, offer, folder)) is None:
            _ram_step.remove(folder)
            return False
        owed = [*self.manager.pinned, *[step] * is_owed]
        header = RamHeader(
            offer.items, encoded, base_step, time.time_ns(), jax.device_count(), owed, is_passing
        )
        ram_step = RamStep(
            *(step, header, outline, custom, offer.metrics, jax.process_count(), files, folder),
            *(treedef, offer.settings),
        )
        try:
            share = _base.encode_record(Share(files, None if jax.process_index() else header))
            metrics = None if offer.metrics is None else {"metrics": offer.metrics}
            extras = {"process_state": share, "custom_metadata": custom, "metrics": metrics}
            self.manager.put(step, offer.trees, is_due, **extras)
            self._before, self.steps = self.steps, {**self.steps, step: ram_step}
            if is_due:
                if failure := self.manager.settle():
                    raise failure
                self.manager.pin(owed)
                self.warn_of_own_values(step)
            return True
        except CheckpointError:
            self.forget_failed()
            raise
        except (TypeError, ValueError) as error:
            return self._refuse(step, None, str(error))
        finally:
            self._keep(self.manager.all_steps())
            if step not in self.steps:
                _ram_step.remove(folder)

    def warn_of_own_values(self, step: int) -> None:
        """For a step that goes to Orbax. Scripts that have such leaves must keep working."""
        with contextlib.suppress(CheckpointError):
            if self._may_differ and (paths := self.manager.differing(step)):
                self._may_differ = False
                warn(
                    "Each process has its own value of %s, but Orbax stores only that of process "
                    "0. To keep them all, use a sharded jax.Array. This is not logged again.",
                    _layout.some_names(paths),
                )

    def check(
        self, step: int, offered: Callable[[], Offer], base_step: BaseStep, may_stay: bool
    ) -> None:
        """Puts the arrays of a step through the checks, although RAM cannot keep that step.

        The checks are part of a save, so this saves what it can. Unless that save `may_stay` as
        the one that the next is compared with, it is deleted, and RAM keeps its newest step.
        """

        def arrays_only() -> Offer:
            offer = offered()
            items = {name: ItemInfo(offer.items[name].handler, True) for name in offer.trees}
            return Offer(None, None, items, without_foreign_leaves(offer.trees))

        if may_stay:
            self.save(step, arrays_only, base_step, is_passing=True)
            return
        if failure := self.settle():  # Only a committed step can be pinned.
            raise failure
        before, pinned = self.steps, self.manager.pinned
        number = max(step, max(before, default=NO_STEP) + 1)  # The manager's steps only go up.
        self.manager.pin([*pinned, *list(before)[-1:]])
        try:
            if self.save(number, arrays_only, base_step, is_passing=True):
                self.delete(number)
                left = self.manager.all_steps()
                self.steps = self._before = {own: before[own] for own in before if own in left}
        except CheckpointError as error:
            error.args = (str(error).replace(f"step {number}", f"step {step}", 1),)
            raise
        finally:
            self.manager.pin(pinned)

    def add_metrics(self, step: int, metrics: Any) -> None:
        """Gives the newest step the metrics that it lacks."""
        self.manager.save(step, None, metrics=None if metrics is None else {"metrics": metrics})
        if error := self.settle():
            raise error
        if text := self.manager.committed()[step].save.metrics:
            self.steps[step].metrics = json.loads(text)["metrics"]

    def _capture(self, step: int, offer: Offer, folder: pathlib.Path) -> dict[str, bytes] | None:
        """None, on every process, if a handler has failed on any."""
        files: dict[str, bytes] = {}
        if not offer.writers:
            return files
        if self._unfit & offer.writers.keys():
            return None
        problems = []
        for name, writer in sorted(offer.writers.items()):
            room = _ram_step.LARGEST_FILES - sum(map(len, files.values()))
            try:
                if name == min(offer.writers):
                    _ram_step.renew(folder)
                files |= _ram_step.capture(name, writer, folder, room)
            except Exception as error:  # The next handler may wait for this process, so go on.
                is_unfit = isinstance(error, Unfit)
                problems.append((name, str(error) if is_unfit else describe_error(error), is_unfit))
        ballots = self.manager.group.vote("items", problems or None, list[tuple[str, str, bool]])
        for name, reason, is_unfit in (problem for _, own in ballots for problem in own):
            self._refuse(step, name, reason)
            self._unfit |= {name} if is_unfit else set()
        return None if ballots else files

    def _refuse(self, step: int, item: str | None, reason: str) -> bool:
        if item not in self._warned:
            warn(
                "Muster cannot keep %s in RAM: %s. Such steps are saved only when Orbax's policy "
                "asks for it, so a restart loses more work. To have them in RAM, save arrays in a "
                "pytree item, and keep the other items small. This is not logged again.",
                f"step {step}" + ("" if item is None else f" with the item {printable(item)!r}"),
                reason.rstrip("."),
            )
        self._warned.add(item)
        return False

    def restore(
        self, step: int, requested: Mapping[str, TreeRequest]
    ) -> tuple[RamStep, dict[str, Any]]:
        """Returns the step, now with every process's files, and the trees that were requested."""
        targets = {name: leaf for tree in requested.values() for name, leaf in tree.targets.items()}
        ram_step, values = self._restore(step, targets)
        leaves = [leaf for tree in requested.values() for leaf in tree.leaves]
        self._outliner.note(leaves, [values[leaf.name] for leaf in leaves])
        return ram_step, {item: tree.build(values) for item, tree in requested.items()}

    def trees_for_orbax(
        self, ram_step: RamStep, items: Collection[str], entry: Entry | None = None
    ) -> tuple[RamStep, dict[str, Any]]:
        """The trees among `items`, with the types of leaf that were saved.

        Given the step's `entry`, it is local, changes nothing and is safe in any thread.
        """
        leaves = [leaf for leaf in ram_step.outline.leaves if leaf.path[0] in items]
        targets = {leaf.name: leaf.target(self._place_for(ram_step, leaf)) for leaf in leaves}
        if entry:
            restored = self.manager.peek(entry, targets)
            ram_step, values = RamStep.of(restored, ram_step.folder, ram_step), restored.state
        else:
            ram_step, values = self._restore(ram_step.step, targets)
        names = [name for name in items if ram_step.items[name].is_tree]
        outline, treedef = ram_step.outline, ram_step.treedef
        if treedef is None:
            return ram_step, {n: outline.plain(n, lambda leaf: values[leaf.name]) for n in names}
        trees = treedef.unflatten(values.get(leaf.name) for leaf in outline.leaves)
        return ram_step, {name: trees[name] for name in names}

    def _place_for(self, ram_step: RamStep, leaf: TreeLeaf) -> Any:
        """A sharding for an array that only passes through on its way to the store."""
        sharding = self._outliner.shardings.get((leaf.name, leaf.shape))
        saved_on = ram_step.processes, ram_step.header.devices
        same_job = saved_on == (jax.process_count(), jax.device_count())
        if leaf.kind != "jax" or (sharding is None and same_job):
            return None
        sharding = sharding or _spread(leaf.target().shape)
        # The trainer's own state may still fill the devices.
        kinds = [memory.kind for memory in jax.local_devices()[0].addressable_memories()]
        on_host = "pinned_host" in kinds and not leaf.key_impl
        return sharding.with_memory_kind("pinned_host") if on_host else sharding

    def release(self) -> None:
        self.steps = self._before = {}
        _ram_step.remove(self._folder)


def _spread(shape: tuple[int, ...]) -> NamedSharding:
    """Over all devices, along the first axis that allows it."""
    axes = [axis for axis, size in enumerate(shape) if size % jax.device_count() == 0]
    spec = [*[None] * axes[0], "devices"] if axes else []
    return NamedSharding(Mesh(np.array(jax.devices()), "devices"), PartitionSpec(*spec))
