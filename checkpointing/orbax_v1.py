"""Orbax's `v1.training.Checkpointer`, with the steps that its policy skips kept in host RAM.

```python
checkpointer = orbax_v1.Checkpointer(directory, local_directory="/dev/shm/run")
```

See docs/from-orbax.md.
"""

import copy
import dataclasses
import functools
import math
import os
import pathlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
from etils import epath
from orbax.checkpoint import v1 as ocp

from muster.checkpointing import _adapters
from muster.checkpointing._adapters import (
    ItemInfo,
    ItemWriter,
    LeafRequest,
    NeedsOrbax,
    Offer,
    OrbaxManager,
    RamStep,
    RamTier,
    SaveCall,
    TreeLeaf,
    TreeRequest,
    v0_items,
)
from muster.checkpointing._adapters import orbax_internals as _orbax
from muster.checkpointing._base import CheckpointManagerOptions, LocalCheckpointOptions

__all__ = ["Checkpointer"]


class Checkpointer(ocp.training.Checkpointer):  # type: ignore[misc]
    """Takes Orbax's arguments and has its methods. Orbax alone writes `directory`.

    Every process calls the constructor, the saves, the loads, `delete` and `close`. Closing, or a
    clean exit, makes the newest step persistent.

    Args:
        directory: The persistent directory, as for Orbax.
        local_directory: A directory that only this host sees, normally in RAM. With None, this is
            Orbax's own class, as an evaluator needs it.
        local_options: Which steps go to RAM, and how many are kept. By default, every step.
            Muster's `CheckpointManagerOptions` also set the checks on numbers and replicas.
        **arguments: Orbax's.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        local_directory: str | os.PathLike[str] | None,
        local_options: LocalCheckpointOptions | CheckpointManagerOptions | None = None,
        **arguments: Any,
    ) -> None:
        self._ram = RamTier(directory, local_directory, local_options)
        super().__init__(directory, **arguments)
        self._orbax = OrbaxManager.inside(self)
        self._ram.open(self._orbax, self._persist, _replay)
        if self._ram.is_open:  # Muster asks JAX about preemption, and only one of the two may.
            self._orbax.learn_of_preemption_from(self._ram.is_preemption_step)

    @property
    def checkpoints(self) -> list[Any]:
        """Orbax's steps, and then the newer ones in RAM."""
        return [*super().checkpoints, *(_describe(own, None) for own in self._ram.steps.values())]

    def _find(self, step: Any) -> RamStep | None:
        step = max(self._ram.steps, default=None) if step is None else step
        return self._ram.find(getattr(step, "step", step))

    def should_save(self, step: int) -> bool:
        """Whether a save would go to either tier."""
        ask_orbax = functools.partial(super().should_save, step)
        return bool(self._ram.should_save(getattr(step, "step", step), ask_orbax))

    def _should_save(self, step: int, **how: Any) -> bool:
        return self._ram.route(functools.partial(super()._should_save, step, **how))

    def save_checkpointables_async(
        self,
        step: int,
        checkpointables: dict[str, Any],
        *,
        force: bool = False,
        overwrite: bool = False,
        metrics: Any = None,
        custom_metadata: Any = None,
    ) -> Any:
        """As in Orbax, where all the ways to save end here. The step goes to RAM first."""

        def to_orbax(force: bool, overwrite: bool) -> Any:
            return own_save(
                step,
                copy.copy(checkpointables),  # Orbax adds the metrics to it.
                force=force,
                overwrite=overwrite,
                metrics=metrics,
                custom_metadata=custom_metadata,
            )

        context, own_save = _orbax.context_of(self), super().save_checkpointables_async
        offer = functools.partial(_offer, context, checkpointables, custom_metadata, metrics)
        call = SaveCall(step, offer, metrics, force, overwrite)
        response = self._ram.save(call, to_orbax)
        return response or (_Response(self._ram.wait) if call.is_in_ram else None)

    def _persist(self, ram_step: RamStep, trees: dict[str, Any]) -> None:
        with _replaying(_orbax.context_of(self), ram_step):
            super().save_checkpointables_async(
                ram_step.step,
                {name: trees.get(name, name) for name in ram_step.items},
                force=True,
                metrics=ram_step.metrics,
                custom_metadata=ram_step.custom_metadata,
            ).result()

    def load_checkpointables(
        self, step: Any = None, abstract_checkpointables: Any = None
    ) -> dict[str, Any]:
        """As in Orbax, where `load` ends here too. All the items come from the one step."""
        self._ram.before_load()
        if ram_step := self._find(step):
            with _orbax.context_of(self) as context:
                loaded = self._load_from_ram(context, ram_step, abstract_checkpointables)
        else:
            loaded = super().load_checkpointables(step, abstract_checkpointables)
        step = self.latest if step is None else step
        self._ram.note_load(getattr(step, "step", step))
        return loaded

    def _load_from_ram(self, context: Any, ram_step: RamStep, abstract: Any) -> dict[str, Any]:
        abstract = abstract.metadata if isinstance(abstract, ocp.CheckpointMetadata) else abstract
        if not isinstance(abstract, dict | None):
            raise ValueError(f"abstract_checkpointables must be a dict, but is {type(abstract)}.")
        abstract = abstract or dict.fromkeys(ram_step.items)
        self._ram.check_items(ram_step, abstract)
        requested, for_orbax = {}, {}
        files = {name: own for name, own in abstract.items() if not ram_step.items[name].is_tree}
        for name in (name for name in abstract if name not in files):
            try:
                requested[name] = _requested(context, ram_step, name, abstract[name])
            except NeedsOrbax:
                for_orbax[name] = abstract[name]
        ram_step, loaded = self._ram.restore(ram_step.step, requested)
        if for_orbax:
            with self._ram.through_the_store(ram_step, for_orbax) as (path, ram_step, trees):
                with _replaying(context, ram_step):
                    ocp.save_checkpointables(path, trees, overwrite=True)
                loaded |= ocp.load_checkpointables(path, for_orbax)
        if files:
            loaded |= ocp.load_checkpointables(ram_step.folder, files)
        return {name: loaded[name] for name in abstract}

    def metadata(self, step: Any = None) -> Any:
        if not (ram_step := self._find(step)):
            return super().metadata(step)
        names = sorted(name for name, item in ram_step.items.items() if item.is_tree)
        if not names:
            raise ocp.errors.InvalidLayoutError(f"Step {ram_step.step} has no pytree.")
        return _describe(
            ram_step, _tree_metadata(ram_step, "state" if "state" in names else names[0])
        )

    def checkpointables_metadata(self, step: Any = None) -> Any:
        """As in Orbax. For a step in RAM, `path` holds the items that are no trees."""
        if not (ram_step := self._find(step)):
            return super().checkpointables_metadata(step)
        trees = [name for name, item in ram_step.items.items() if item.is_tree]
        found = {name: _tree_metadata(ram_step, name) for name in trees}
        if len(found) < len(ram_step.items):
            with _orbax.context_of(self):
                found |= ocp.checkpointables_metadata(ram_step.lay_out()).metadata
        return _describe(ram_step, found)

    def delete_async(
        self, step: Any, *, checkpointable_name: str | None = None, missing_ok: bool = False
    ) -> Any:
        if step is not None and checkpointable_name is not None and (ram_step := self._find(step)):
            raise ValueError(
                f"Step {ram_step.step} is in RAM, where only a whole step can be deleted. Leave "
                "out checkpointable_name, or save the step with force=True first."
            )
        is_whole = step is not None and checkpointable_name is None
        with self._ram.deleting(getattr(step, "step", step), is_whole) as is_done:
            if is_done:
                return _Response(lambda _: None)
            return super().delete_async(
                step, checkpointable_name=checkpointable_name, missing_ok=missing_ok
            )

    def cancel(self, step: Any = None) -> None:
        writing = self._orbax.last_begun
        with self._ram.deleting(getattr(step, "step", step), step is not None):
            super().cancel(step)
        if writing is not None and writing not in self._orbax.steps:
            self._ram.forget_cancelled(writing)

    def reload(self) -> None:
        with self._ram.listing_again():
            super().reload()

    def wait(self) -> None:
        super().wait()
        self._ram.wait_after_orbax()

    def close(self) -> None:
        """Makes the newest step persistent, and closes both tiers."""
        try:
            self._ram.close()
        finally:
            super().close()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        try:
            self._ram.leave(error)
        finally:
            super().__exit__(kind, error, traceback)


@dataclasses.dataclass
class _Response:
    """Orbax's `AsyncResponse`, for a step in RAM."""

    _wait: Callable[[float], None]

    def result(self, timeout: float | None = None) -> bool:
        self._wait(math.inf if timeout is None else timeout)
        return True

    def on_complete(self, callback: Callable[[bool], None]) -> None:
        threading.Thread(target=lambda: callback(self.result())).start()


@dataclasses.dataclass
class _Folder:
    """Orbax's `PathAwaitingCreation`, for a folder that exists."""

    path: Any

    def __truediv__(self, other: Any) -> "_Folder":
        return _Folder(self.path / other)

    async def await_creation(self) -> Any:
        return self.path


def _offer(context: Any, items: Mapping[str, Any], custom_metadata: Any, metrics: Any) -> Offer:
    offer = Offer(custom_metadata, metrics)
    for name, value in items.items():
        handler = _orbax.resolve_handler_for_save(
            context.checkpointables.registry, value, name=name
        )
        is_tree = type(handler) is ocp.handlers.PyTreeHandler
        offer.items[name] = ItemInfo(_orbax.typestr(type(handler)), is_tree)
        if is_tree:
            offer.trees[name] = value
        else:
            offer.writers[name] = ItemWriter(value, functools.partial(_write, handler, value))
    return offer


def _write(handler: Any, value: Any, folder: pathlib.Path) -> None:
    async def write() -> None:
        await (await handler.save(_Folder(epath.Path(folder)), value))

    _orbax.run_sync(write())


def _replay(ram_step: RamStep, trees: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    metrics = _orbax.typestr(_orbax.MetricsHandler) if ram_step.metrics else None
    return v0_items.replay_in_background(ram_step, trees, lambda _: None, metrics)


def _replaying(context: Any, ram_step: RamStep) -> Any:
    """A context in which Orbax writes the step's files again, under their handlers' names."""
    registry = ocp.handlers.local_registry(include_global_registry=False)
    for name, item in ram_step.items.items():
        handler = ocp.handlers.PyTreeHandler if item.is_tree else _replayer(item, ram_step, name)
        registry.add(handler, checkpointable_name=name)
    for handler, name in context.checkpointables.registry.get_all_entries():
        if name and name not in ram_step.items:  # Such as the one for the metrics.
            registry.add(handler, checkpointable_name=name)
    context = ocp.Context(context)
    context.checkpointables.registry = registry
    return context


def _replayer(item: ItemInfo, ram_step: RamStep, name: str) -> type:
    files = ram_step.files_of(name)

    class Replayer:
        async def save(self, directory: Any, _: Any) -> Any:
            async def write() -> None:
                folder = await directory.await_creation()
                if jax.process_index() == 0:
                    _adapters.write_files(folder, files)

            return write()

    Replayer.__module__, _, Replayer.__qualname__ = item.handler.rpartition(".")
    return Replayer


def _requested(context: Any, ram_step: RamStep, name: str, tree: Any) -> TreeRequest:
    leaves = _adapters.named_leaves(name, tree)
    requests = None if tree is None else {path: _request(leaf) for path, leaf in leaves.items()}
    return TreeRequest(ram_step.outline, name, tree, requests, context.pytree.loading.partial_load)


def _request(target: Any) -> LeafRequest:
    if any(target is kind for kind in (bool, int, float, str)):
        return LeafRequest(target)
    if isinstance(target, _orbax.ArrayMetadata):
        return LeafRequest("jax", target.dtype, target.shape, target.sharding)
    if isinstance(target, _orbax.NumpyMetadata):
        return LeafRequest("numpy", target.dtype, target.shape)
    sharding = getattr(target, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh) and sharding:
        if (mesh := jax.sharding.get_mesh()).empty:
            raise NeedsOrbax
        return LeafRequest(
            "jax", target.dtype, target.shape, jax.NamedSharding(mesh, sharding.spec)
        )
    return _adapters.request_like(target)


def _tree_metadata(ram_step: RamStep, name: str) -> Any:
    def describe(leaf: TreeLeaf) -> Any:
        if leaf.kind == "jax":
            sharding = ram_step.outline.sharding_of(leaf)
            return _orbax.ArrayMetadata(leaf.shape, leaf.numpy_dtype, sharding, None)
        if leaf.is_value:
            return "string" if leaf.kind == "str" else leaf.target()
        return _orbax.NumpyMetadata(leaf.shape, leaf.numpy_dtype, None)

    return ram_step.outline.plain(name, describe)


def _describe(ram_step: RamStep, metadata: Any) -> Any:
    return ocp.training.CheckpointMetadata(
        ram_step.step,
        epath.Path(ram_step.folder),
        metadata=metadata,
        init_timestamp_nsecs=ram_step.header.time,
        commit_timestamp_nsecs=ram_step.header.time,
        custom_metadata=ram_step.custom_metadata or {},
        metrics=ram_step.metrics,
    )
