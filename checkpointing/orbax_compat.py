"""Muster behind the interface of `orbax.checkpoint.experimental.emergency.checkpoint_manager`.

```python
from muster.checkpointing import orbax_compat as emergency
```

An option that Muster cannot honour raises `NotImplementedError`. See docs/from-orbax.md.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_manager
from orbax.checkpoint import checkpoint_managers as _policies
from orbax.checkpoint.experimental.emergency.checkpoint_manager import (
    CheckpointManagerOptions,
    LocalCheckpointOptions,
    MultiprocessingOptions,
    PersistentCheckpointOptions,
)

from muster import barrier
from muster.checkpointing import _base, _history, _layout
from muster.checkpointing._adapters import DEFAULT_ITEM, AdapterManager, OrbaxManager
from muster.checkpointing._formats import STEP_METADATA, Storage

__all__ = [
    "CheckpointManager",
    "CheckpointManagerOptions",
    "LocalCheckpointOptions",
    "MultiprocessingOptions",
    "PersistentCheckpointOptions",
    "checkpoint_manager",
]

_PENDING = "muster-pending"


class CheckpointManager:
    """Takes the arguments of Orbax's emergency `CheckpointManager`, and has its methods.

    `reject_nan` and `check_replicas` are those of Muster's own `CheckpointManagerOptions`.
    """

    def __init__(
        self,
        local_directory: str | os.PathLike[str],
        persistent_directory: str | os.PathLike[str],
        global_mesh: jax.sharding.Mesh,
        abstract_state: Any,
        *,
        options: CheckpointManagerOptions | None = None,
        metadata: dict[str, Any] | None = None,
        logger: Any = None,
        item_handlers: Any = None,
        handler_registry: Any = None,
        persistent_non_replicated_directory: str | os.PathLike[str] | None = None,
        reject_nan: bool | None = None,
        check_replicas: Literal["warn", "raise", "off"] = "raise",
    ) -> None:
        options = options or CheckpointManagerOptions()
        self._axis = options.replica_axis_index
        if not 0 <= self._axis < global_mesh.devices.ndim:
            raise ValueError(
                f"replica_axis_index is {self._axis}, but the mesh has the axes "
                f"{global_mesh.axis_names}."
            )
        self.global_mesh, self._abstract_state, self._logger = global_mesh, abstract_state, logger
        self._options = dataclasses.replace(
            _translate(options, replicas=global_mesh.devices.shape[self._axis]),
            reject_nan=reject_nan,
            check_replicas=check_replicas,
        )
        if metadata:  # Orbax's constructor records it in the directory, unless that has some.
            named = ocp.CheckpointManagerOptions(step_name_format=options.step_name_format)
            ocp.CheckpointManager(persistent_directory, options=named, metadata=metadata).close()
        self._manager = AdapterManager(local_directory, persistent_directory, options=self._options)
        self._manager.use_item(self._options.persistent.item_name)
        self.directory = epath.Path(persistent_directory)
        self._datasets: _Datasets | None = None
        if persistent_non_replicated_directory is not None:
            self._datasets = _Datasets(
                persistent_non_replicated_directory,
                options.step_name_format,
                item_handlers=item_handlers,
                handler_registry=handler_registry,
            )

    @property
    def in_primary_slice(self) -> bool:
        first = np.take(self.global_mesh.devices, [0], axis=self._axis)
        return any(device.process_index == jax.process_index() for device in first.flat)

    def save(
        self,
        step: int,
        args: Any,
        *,
        force: bool = False,
        custom_metadata: dict[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> bool:
        _check_items(args, needs_state=True)
        state, storage = _state_of(args.state)
        is_last = self._manager.reached_preemption(step)  # So that `should_save` knows of it.
        latest = self.latest_step()
        if latest is not None and step < latest and not force:
            return False
        dataset, pending = args.get("dataset"), None
        is_due = self.should_save(step) or (force and (latest is None or step >= latest))
        if is_due and dataset is not None:
            held = self._manager.held_steps()
            pending = self._dataset_manager().save(step, dataset, custom_metadata, held)
        self._manager.use_storage(storage)
        saved = self._manager.save(
            step,
            state,
            process_state=pending and {_PENDING: pending},
            custom_metadata=custom_metadata,
            metrics=metrics,
            force=force,
        )
        if pending:
            # A commit abandons an earlier save of the step, but only an upload replaces one.
            if force or is_last:
                self._manager.wait_until_finished()
            self._manager.wait_for_commit()
            self._dataset_manager().put_in_place(step, dataset, custom_metadata)
        if saved and self._logger:
            self._logger.log_entry(dataclasses.asdict(self._manager.save_stats()[-1]))
        return saved

    def _dataset_manager(self) -> "_Datasets":
        if self._datasets is None:
            raise ValueError("A dataset item needs persistent_non_replicated_directory.")
        return self._datasets

    def restore(self, step: int | None, args: Any = None) -> Any:
        """As in Orbax, the target is `abstract_state`. `args.state` may set `partial_restore`."""
        args = args or ocp.args.Composite()
        _check_items(args, needs_state=False)
        _refuse("The restore's args", transforms=getattr(args.get("state"), "transforms", None))
        partial = bool(getattr(args.get("state"), "partial_restore", False))
        restored = self._manager.restore(
            self._abstract_state, step=step, partial=partial, cast=True
        )
        if restored is None:
            raise FileNotFoundError("Neither the local nor the persistent directory has a step.")
        if args.get("dataset") is None:
            return ocp.args.Composite(state=restored.state)
        dataset = self._dataset_manager().restore(restored, args.dataset)
        return ocp.args.Composite(state=restored.state, dataset=dataset)

    def all_steps(self, read: bool | None = None) -> list[int]:
        return self._manager.all_steps()

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def best_step(self) -> int | None:
        """By the persistent policy's `BestN`. Without one it is the latest step, as in Orbax."""
        is_ranked = _history.ranking(self._options.persistent) is not None
        return self._manager.best_step() if is_ranked else self.latest_step()

    def delete(self, step: int) -> None:
        self._manager.delete(step)
        if self._datasets is not None:
            self._datasets.delete(step)

    def should_save(self, step: int) -> bool:
        return self._manager.should_save(step)

    def reached_preemption(self, step: int) -> bool:
        return self._manager.reached_preemption(step)

    def reload(self) -> None:
        """Only this manager writes to its directories, so its view is never stale."""
        self._manager.check_open()

    def wait_until_finished(self) -> None:
        self._manager.wait_until_finished()

    def check_for_errors(self) -> None:
        self._manager.check_for_errors()

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._manager.__exit__(kind, error, traceback)
        if self._datasets is not None and error is None:
            self._datasets.close()


class _Datasets:
    """The `dataset` item of each step. Orbax writes it, and every process makes the same calls.

    Every step that can be restored needs its dataset, so that is written before the state. But
    while an earlier save of the same step may still be restored, its dataset must stay. The new one
    then waits in a folder of its own, whose name is committed with the new state.
    """

    def __init__(self, directory: Any, step_name_format: Any, **handlers: Any) -> None:
        options = ocp.CheckpointManagerOptions(
            step_name_format=step_name_format,
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
            save_root_metadata=False,
            multiprocessing_options=ocp.options.MultiprocessingOptions(
                barrier_sync_key_prefix="non_replicated"
            ),
        )
        self._steps = ocp.CheckpointManager(directory, options=options, **handlers)
        self._directory, self._orbax = self._steps.directory, OrbaxManager(self._steps)
        found = self._directory.glob(f"{_PENDING}-*") if jax.process_index() == 0 else []
        self._pending = {path.name for path in found}  # Only process 0 removes them.

    def save(self, step: int, args: Any, custom_metadata: Any, held: set[int]) -> str | None:
        """`held` has the steps that a restart could find. Returns the folder, if it has to wait."""
        for old in set(self._steps.all_steps()) - held:
            if old < step:  # Later ones count until this save has abandoned them.
                self.delete(old)
        if step not in held and step not in self._steps.all_steps():
            self._steps.save(step, args=args, force=True, custom_metadata=custom_metadata)
            return None
        name = f"{_PENDING}-{step}-{barrier.broadcast(_history.new_id(), _PENDING)}"
        self._pending.add(name)
        self._orbax.checkpointer.save(self._directory / name, args=_by_item(args))
        return name

    def put_in_place(self, step: int, args: Any, custom_metadata: Any) -> None:
        """Once no tier has an earlier save of the step."""
        if step in self._steps.all_steps():
            self._steps.delete(step)
        self._steps.save(step, args=args, force=True, custom_metadata=custom_metadata)
        self._remove_pending(step)

    def restore(self, restored: _base.Restored, args: Any) -> Any:
        own = restored.process_states.get(0)
        name = own.get(_PENDING) if isinstance(own, dict) else None
        if not (name and (self._directory / name / STEP_METADATA).exists()):
            return self._steps.restore(restored.step, args=args)
        found = self._orbax.checkpointer.restore(self._directory / name, args=_by_item(args))
        return found if isinstance(args, ocp.args.Composite) else found[DEFAULT_ITEM]

    def delete(self, step: int) -> None:
        if step in self._steps.all_steps():
            self._steps.delete(step)
        self._remove_pending(step)

    def _remove_pending(self, step: int) -> None:
        for name in [name for name in self._pending if name.startswith(f"{_PENDING}-{step}-")]:
            self._pending.remove(name)
            if jax.process_index() == 0:
                # This file goes first, so that a folder which is half gone does not count.
                (self._directory / name / STEP_METADATA).unlink(missing_ok=True)
                (self._directory / name).rmtree(missing_ok=True)

    def close(self) -> None:
        self._steps.close()


def _by_item(args: Any) -> Any:
    is_lone = not isinstance(args, ocp.args.Composite)
    return ocp.args.Composite(**{DEFAULT_ITEM: args}) if is_lone else args


def _refuse(owner: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(
                f"{owner} has {name}={value!r}, which Muster cannot honour. Leave it out."
            )


def _refuse_others(options: Any, *honoured: str) -> None:
    """Refuses every other field that is not at its default, even one that Orbax adds later."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if field.name not in honoured and value is not field.default and value != field.default:
            _refuse(type(options).__name__, **{field.name: value})


def _rules(tier: Any) -> list[Any]:
    """The tier's save policies, of which any one may ask for a step."""

    def flat(policy: Any) -> list[Any]:
        if type(policy) is _policies.AnySavePolicy:
            return [rule for member in policy.policies for rule in flat(member)]
        return [policy]

    return flat(tier.save_decision_policy) if tier.save_decision_policy else []


def _asks_for(rule: Any, has_clock: bool) -> Callable[[int, int | None], bool]:
    """Only Orbax's own policies are known to answer alike on every process, without a wait."""
    if type(rule) is _policies.FixedIntervalPolicy:
        return lambda step, latest: bool(step % rule.interval == 0)
    if type(rule) is _policies.SpecificStepsPolicy:
        return lambda step, latest: step in rule.steps
    if type(rule) is _policies.InitialSavePolicy:
        return lambda step, latest: latest is None
    if type(rule) is _policies.PreemptionCheckpointingPolicy:
        return lambda step, latest: False  # Muster saves at a preemption in any case.
    if type(rule) is not _policies.ContinuousCheckpointingPolicy:
        _refuse("A tier", save_decision_policy=rule)
    _refuse_others(rule, *["minimum_interval_secs"] * has_clock)
    # An upload that falls due while another is running moves to the first save after that one.
    return lambda step, latest: latest is None or not rule.minimum_interval_secs


def _policy(tier: Any, has_clock: bool) -> Callable[[int, int | None], bool]:
    if rules := [_asks_for(rule, has_clock) for rule in _rules(tier)]:
        return lambda step, latest: any(asks(step, latest) for asks in rules)
    interval = tier.save_interval_steps  # Orbax also saves the first step that a tier sees.
    return tier.should_save_fn or (lambda step, latest: latest is None or step % interval == 0)


def _local_count(local: Any) -> int:
    if (policy := local.preservation_policy) is None:
        return int(local.max_to_keep)
    if type(policy) is not _policies.LatestN or not policy.n:
        _refuse("LocalCheckpointOptions", preservation_policy=policy)
    return int(policy.n)


def _translate(options: CheckpointManagerOptions, replicas: int) -> _base.CheckpointManagerOptions:
    local, persistent = options.local, options.persistent
    waits = options.async_options or ocp.AsyncOptions()
    common: tuple[str, ...] = ("save_interval_steps", "max_to_keep", "should_save_fn")
    common += ("save_decision_policy", "preservation_policy")
    seconds = [getattr(rule, "minimum_interval_secs", None) for rule in _rules(persistent)]
    _refuse_others(local, *common, "debug_use_full_global_mesh")
    _refuse_others(persistent, *common, "keep_period")
    _refuse_others(waits, "timeout_secs", "create_directories_asynchronously")
    return _base.CheckpointManagerOptions(
        local=_base.LocalCheckpointOptions(
            save_interval_steps=local.save_interval_steps,
            max_to_keep=_local_count(local),
            should_save_fn=_policy(local, has_clock=False),
        ),
        persistent=_base.PersistentCheckpointOptions(
            save_interval_steps=persistent.save_interval_steps,
            max_to_keep=persistent.max_to_keep,
            keep_period=persistent.keep_period,
            save_interval_seconds=min(filter(None, seconds), default=None),
            preservation_policy=persistent.preservation_policy,
            delete_orbax_steps=True,  # These are the options that Orbax kept them by.
            should_save_fn=_policy(persistent, has_clock=True),
            step_name_format=options.step_name_format,
            item_name="default" if replicas > 1 else "state",
            timeout=waits.timeout_secs,
        ),
        enable_async_checkpointing=options.enable_async_checkpointing,
        timeout=(
            options.multiprocessing_options or MultiprocessingOptions()
        ).coordination_timeout_secs,
    )


def _check_items(args: Any, needs_state: bool) -> None:
    if not isinstance(args, ocp.args.Composite) or (needs_state and args.get("state") is None):
        raise ValueError(
            f"args must be ocp.args.Composite(state=...), but is {type(args).__name__}."
        )
    if others := sorted(set(args.keys()) - {"state", "dataset"}):
        _refuse("args", items=others)


def _state_of(args: Any) -> tuple[Any, Storage]:
    if not isinstance(args, ocp.args.PyTreeSave | ocp.args.StandardSave):
        _refuse("args", state=type(args).__name__)
    _refuse_others(args, "item", "save_args", "ocdbt_target_data_file_size")
    chunk_bytes = {}
    for keys, settings in jax.tree_util.tree_flatten_with_path(args.save_args)[0]:
        _refuse("SaveArgs", dtype=settings.dtype, shard_axes=settings.shard_axes or None)
        if settings.chunk_byte_size:
            chunk_bytes[_layout.dotted(_layout.path_of(keys))] = settings.chunk_byte_size
    return args.item, Storage(chunk_bytes, getattr(args, "ocdbt_target_data_file_size", None))
