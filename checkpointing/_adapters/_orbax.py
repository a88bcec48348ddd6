"""The one file that touches private Orbax: its private modules, attributes and methods.

Only the private methods that `orbax_v0` and `orbax_v1` override are elsewhere, in those classes.
"""

import contextlib
import dataclasses
import datetime
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies
from orbax.checkpoint._src.asyncio_utils import run_sync
from orbax.checkpoint._src.futures.future import signals_namespace
from orbax.checkpoint._src.metadata.array_metadata_store import Store as ArrayMetadataStore
from orbax.checkpoint._src.metadata.sharding import from_jax_sharding, from_serialized_string
from orbax.checkpoint._src.metadata.tree import build_default_tree_metadata
from orbax.checkpoint._src.path.atomicity import on_commit_callback
from orbax.checkpoint._src.tree.utils import is_empty_node
from orbax.checkpoint.checkpoint_manager import CheckpointInfo, _get_args_for_key
from orbax.checkpoint.experimental.v1._src.context.context import get_context
from orbax.checkpoint.experimental.v1._src.handlers.json_handler import MetricsHandler
from orbax.checkpoint.experimental.v1._src.handlers.registration import resolve_handler_for_save
from orbax.checkpoint.experimental.v1._src.handlers.types import typestr
from orbax.checkpoint.experimental.v1._src.serialization.array_leaf_handler import ArrayMetadata
from orbax.checkpoint.experimental.v1._src.serialization.numpy_leaf_handler import NumpyMetadata

from muster.checkpointing import _history

# What the adapters use as it is.
__all__ = [
    "ArrayMetadata",
    "ArrayMetadataStore",
    "MetricsHandler",
    "NumpyMetadata",
    "build_default_tree_metadata",
    "from_jax_sharding",
    "from_serialized_string",
    "is_empty_node",
    "resolve_handler_for_save",
    "run_sync",
    "signals_namespace",
    "typestr",
]

NO_STEP = -1
DEFAULT_ITEM = "default"  # Orbax's name for a lone item.


class OrbaxManager:
    """Orbax's own view of a `CheckpointManager`, which knows nothing of the steps in RAM."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    @classmethod
    def inside(cls, checkpointer: Any) -> "OrbaxManager":
        """The manager that writes for a v1 `Checkpointer`."""
        return cls(checkpointer._manager)

    @property
    def directory(self) -> Any:
        return self._manager.directory

    @property
    def options(self) -> Any:
        return self._manager._options

    @property
    def is_async(self) -> bool:
        return isinstance(self._manager._checkpointer, ocp.AsyncCheckpointer)

    @property
    def is_continuous(self) -> bool:
        """Whether its save policy waits for the other processes."""
        return bool(self._manager._is_continuous_checkpointing_enabled())

    def learn_of_preemption_from(self, is_preemption_step: Any) -> None:
        self._manager.reached_preemption = is_preemption_step

    # Its steps.

    @property
    def steps(self) -> list[int]:
        """In order, with one that is still being written."""
        return sorted(int(info.step) for info in self._manager._checkpoints)

    @property
    def latest(self) -> int:
        # Not its own `latest_step`, which after a forced save of an earlier step is that one.
        return int(max((info.step for info in self._manager._checkpoints), default=NO_STEP))

    def path_of(self, step: int) -> Any:
        return self._manager._get_write_step_directory(step, self.directory)

    def note_written(self, step: int, metrics: Any) -> None:
        """Lists a step that was written without the manager."""
        self._manager._checkpoints.append(_info(step, metrics))

    def note_gone(self, steps: Collection[int]) -> None:
        self._manager._checkpoints.delete_if(lambda info: info.step in steps)

    def delete(self, step: int) -> None:
        """Collective."""
        self.wait()
        ocp.CheckpointManager.delete(self._manager, step)

    # The step that it is writing.

    @property
    def is_saving(self) -> bool:
        return bool(self._manager.is_saving_in_progress())

    @property
    def has_unfinished_step(self) -> bool:
        """Whether the last write is still running, or has failed."""
        writing = self._manager._finalize_thread.get()
        return bool(writing and (writing.is_alive() or writing.exception))

    @property
    def last_begun(self) -> int | None:
        """The step of the last write in the background, unless that was cancelled."""
        step: int | None = self._manager._in_progress_step()
        return step

    def wait(self) -> None:
        self._manager._wait_until_finished()  # The adapter's public one also waits for RAM.

    # Its retention.

    def would_keep(self, step: int, metrics: Any) -> bool:
        kept = self._manager._preservation_policy.should_preserve(
            [*self._manager._checkpoints, _info(step, metrics)],
            context=policies.PreservationContext(),
        )
        return bool(kept[-1])

    @contextlib.contextmanager
    def keeping(self, step: int) -> Iterator[None]:
        """Around a save of a step that a restart needs. Retention spares it until the next save."""
        manager = self._manager
        if jax.process_index() == 0 and (trash := self.options.todelete_subdir):
            old = manager._get_write_step_directory(step, self.directory / trash)
            if old.exists():  # Orbax raises if it moves a step to the trash that is there already.
                old.rename(old.with_name(f"{old.name}.{_history.new_id()}"))
        own, spared = manager._preservation_policy, policies.CustomSteps([step])
        manager._preservation_policy = policies.AnyPreservationPolicy([own, spared])
        try:
            yield
        finally:
            manager._preservation_policy = own

    # Its items and their handlers.

    @property
    def has_lone_item(self) -> bool:
        return bool(self._manager._default_item.get())

    def expect_items(self, names: Collection[str]) -> None:
        """The first step that a manager meets decides whether all have a lone item."""
        self._manager._default_item.set_if_none(DEFAULT_ITEM in names)

    def check_args(self, items: Any, args: Any) -> None:
        self._manager._validate_args(items, args)

    def as_result(self, by_item: Mapping[str, Any]) -> Any:
        """What the manager returns for these items: the lone one, or all."""
        return self._manager._maybe_get_default_item(ocp.handlers.CompositeResults(**by_item))

    def handler_for(self, name: str, args: Any) -> Any:
        return self._manager._checkpointer.handler._get_or_set_handler(name, args)

    def known_handler(self, name: str) -> Any:
        """None if the manager has yet to meet the item."""
        with contextlib.suppress(ValueError):
            return self.handler_for(name, None)
        return None

    def args_classes_for(self, name: str) -> tuple[Any, Any]:
        """For a save and for a restore."""
        for_save, for_restore = _get_args_for_key(self._manager._checkpointer.handler, name)
        return for_save, for_restore

    @property
    def metrics_handler(self) -> str:
        return str(self._manager._metrics_handler.typestr())

    # Its checkpointer, which reads and writes the folder of one step.

    @property
    def checkpointer(self) -> Any:
        return self._manager._checkpointer

    def checkpointer_for(self, items: Mapping[str, tuple[Any, Any]], **options: Any) -> Any:
        """A new one, for a handler and args by item. `options` take the place of the manager's."""
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for name, (handler, args) in items.items():
            registry.add(name, type(args), handler)
        changed = dataclasses.replace(self.options, **options) if options else self.options
        return self._manager._configure_checkpointer_from_handler_registry(registry, changed)

    @contextlib.contextmanager
    def writing_with(self, checkpointer: Any) -> Iterator[None]:
        own, self._manager._checkpointer = self.checkpointer, checkpointer
        try:
            yield
        finally:
            self._manager._checkpointer = own


def _info(step: int, metrics: Any) -> Any:
    return CheckpointInfo(step, datetime.datetime.now(datetime.UTC), metrics)


def commit(checkpointer: Any, temporary: Any, custom_metadata: Any, started: float) -> None:
    """For process 0. Ends a save as Orbax's `Checkpointer` does, once every process has written."""
    checkpointer._save_step_metadata(temporary.get(), custom_metadata)
    checkpointer.handler.finalize(temporary.get())
    run_sync(on_commit_callback(temporary, checkpoint_start_time=started))


def context_of(checkpointer: Any) -> Any:
    """The context that applies to a call on a v1 `Checkpointer`."""
    return get_context(checkpointer._context)
