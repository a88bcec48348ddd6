"""Orbax's `CheckpointManager`, with the steps that its policy skips kept in host RAM.

```python
manager = orbax_v0.CheckpointManager(directory, options=options, local_directory="/dev/shm/run")
```

See docs/from-orbax.md.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from muster.checkpointing._adapters import NeedsOrbax, Offer, RamStep, RamTier, SaveCall, v0_items
from muster.checkpointing._adapters import orbax_internals as _orbax
from muster.checkpointing._base import CheckpointManagerOptions, LocalCheckpointOptions

__all__ = ["CheckpointManager"]

_DEFAULT, _METRICS = "default", "metrics"  # Orbax's names for a lone item, and for the metrics.


class CheckpointManager(ocp.CheckpointManager):  # type: ignore[misc]
    """Takes Orbax's arguments and has its methods. Orbax alone writes `directory`.

    Every process calls the constructor, `save`, `restore`, `delete`, `reached_preemption` and
    `close`. Closing, or a clean exit, makes the newest step persistent.

    Args:
        directory: The persistent directory, as for Orbax.
        *args: Orbax's.
        local_directory: A directory that only this host sees, normally in RAM. With None, or with
            Orbax's `read_only`, this is Orbax's own class.
        local_options: Which steps go to RAM, and how many are kept. By default, every step.
            Muster's `CheckpointManagerOptions` also set the checks on numbers and replicas.
        **kwargs: Orbax's.
    """

    _checkpointer: Any

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *args: Any,
        local_directory: str | os.PathLike[str] | None,
        local_options: LocalCheckpointOptions | CheckpointManagerOptions | None = None,
        **kwargs: Any,
    ) -> None:
        options = args[1] if len(args) > 1 else kwargs.get("options")
        local_directory = None if options and options.read_only else local_directory
        self._thread = threading.local()
        self._ram = RamTier(directory, local_directory, local_options)
        super().__init__(directory, *args, **kwargs)
        self._ram.open(self, self._persist, self._replay)

    @contextlib.contextmanager
    def _as_orbax(self) -> Iterator[None]:
        """Orbax's methods call the getters, and must get the answers of its own class."""
        before, self._thread.is_orbax = self._is_orbax, True
        try:
            yield
        finally:
            self._thread.is_orbax = before

    @property
    def _is_orbax(self) -> bool:
        return getattr(self._thread, "is_orbax", False)

    @property
    def _ram_steps(self) -> dict[int, RamStep]:
        return {} if self._is_orbax else self._ram.steps

    def _find(self, step: Any) -> RamStep | None:
        return None if self._is_orbax else self._ram.ram_step(step)

    def _finalize(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_orbax():  # This is Orbax's background thread.
            return super()._finalize(*args, **kwargs)

    def all_steps(self, read: bool = False) -> list[int]:
        """Orbax's steps, and then the newer ones in RAM."""
        with self._ram.listing_again() if read else contextlib.nullcontext():
            steps = super().all_steps(read)
        return [*steps, *self._ram_steps]

    def latest_step(self) -> int | None:
        return max(self._ram_steps, default=super().latest_step())

    def reload(self) -> None:
        with self._ram.listing_again():
            super().reload()

    def reached_preemption(self, step: int) -> bool:
        """Turns true on all processes at one step, which `save` then makes persistent."""
        if not self._ram.is_open:
            return bool(super().reached_preemption(step))
        if self._is_orbax:
            return self._ram.is_preemption_step(step)
        return self._ram.reached_preemption(step)

    def should_save(self, step: int) -> bool:
        """Whether a save would go to either tier."""
        with self._as_orbax():
            return bool(self._ram.should_save(step, functools.partial(super().should_save, step)))

    def _should_save(self, step: int, **how: Any) -> bool:
        return self._ram.route(functools.partial(super()._should_save, step, **how))

    def save(
        self,
        step: int,
        items: Any = None,
        save_kwargs: Any = None,
        metrics: Any = None,
        force: bool | None = False,
        args: Any = None,
        custom_metadata: dict[str, Any] | None = None,
    ) -> bool:
        """As in Orbax, but the step goes to RAM first. Returns whether either saved it."""

        ranked = metrics if self._options.best_fn or self._options.preservation_policy else None

        def offer() -> Offer:
            offer = Offer(custom_metadata, ranked)
            for name, own in self._args_by_item(items, save_kwargs, args, saving=True).items():
                v0_items.add(offer, name, self._handler_for(name, own), own)
            return offer

        def to_orbax(force: bool, _: bool) -> Any:
            return own_save(step, items, save_kwargs, metrics, force, args, custom_metadata)

        call, own_save = SaveCall(step, offer, ranked, bool(force)), super().save
        with self._as_orbax():
            return bool(self._ram.save(call, to_orbax)) or call.is_in_ram

    def _metrics_of(self, ram_step: RamStep) -> Any:
        """Orbax shows a step's metrics only if it writes them."""
        is_written = self._options.best_fn is not None and not self._options.prevent_write_metrics
        return ram_step.metrics if is_written else None

    def _handler_for(self, name: str, args: Any) -> Any:
        return self._checkpointer.handler._get_or_set_handler(name, args)

    def _known_handler(self, name: str) -> Any:
        with contextlib.suppress(ValueError):
            return self._handler_for(name, None)
        return None

    def _args_by_item(self, items: Any, kwargs: Any, args: Any, saving: bool) -> dict[str, Any]:
        """Both of Orbax's ways to pass items, as `CheckpointArgs` by name."""
        is_lone = self._default_item.get()
        if args is not None:
            return {_DEFAULT: args} if is_lone else dict(args.items())
        if is_lone:
            items, kwargs = (None if own is None else {_DEFAULT: own} for own in (items, kwargs))
        items, kwargs, found = items or {}, kwargs or {}, {}
        for name in items if saving else {*items, *kwargs}:
            for_save, for_restore = _orbax.args_classes_for(self._checkpointer.handler, name)
            kind = for_save if saving else for_restore
            found[name] = kind(items.get(name), **(kwargs.get(name) or {}))
        return found

    def _replaying(
        self, ram_step: RamStep, names: Any, trees: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        """A checkpointer and its args, which write the items as their own handlers would have."""
        registry, args = ocp.handlers.DefaultCheckpointHandlerRegistry(), {}
        for name in names:
            handler, args[name] = v0_items.replay(ram_step, name, trees, self._known_handler(name))
            registry.add(name, type(args[name]), handler)
        return self._configure_checkpointer_from_handler_registry(registry, self._options), args

    def _replay(self, ram_step: RamStep, trees: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        metrics = None if self._metrics_of(ram_step) is None else self._metrics_handler.typestr()
        return v0_items.replay_in_background(ram_step, trees, self._known_handler, metrics)

    def _persist(self, ram_step: RamStep, trees: dict[str, Any]) -> None:
        own = self._checkpointer
        self._checkpointer, args = self._replaying(ram_step, ram_step.items, trees)
        try:
            self._default_item.set_if_none(_DEFAULT in ram_step.items)
            with self._as_orbax():
                super().save(
                    ram_step.step,
                    args=args[_DEFAULT] if self._default_item.get() else ocp.args.Composite(**args),
                    metrics=ram_step.metrics,
                    force=True,
                    custom_metadata=ram_step.custom_metadata,
                )
                super().wait_until_finished()
        finally:
            self._checkpointer = own

    def restore(
        self,
        step: int | None,
        items: Any = None,
        restore_kwargs: Any = None,
        directory: Any = None,
        args: Any = None,
    ) -> Any:
        """As in Orbax, from whichever tier has the step. All the items come from that one step."""
        is_ours = directory is None or epath.Path(directory) == self.directory
        self._ram.before_load()
        if is_ours and step is None and self._ram_steps:
            step = self.latest_step()
        if is_ours and (ram_step := self._find(step)):
            self._default_item.set_if_none(_DEFAULT in ram_step.items)
            self._validate_args(items, args)
            asked = self._args_by_item(items, restore_kwargs, args, saving=False)
            restored = self._maybe_get_default_item(self._restore_from_ram(ram_step, asked))
        else:
            with self._as_orbax():
                restored = super().restore(step, items, restore_kwargs, directory, args)
        if is_ours:
            self._ram.note_load(super().latest_step() if step is None else step)
        return restored

    def _restore_from_ram(self, ram_step: RamStep, asked: dict[str, Any]) -> Any:
        restored = {}
        if self._metrics_of(ram_step) is not None and (not asked or _METRICS in asked):
            restored[_METRICS] = ram_step.metrics
        asked = {
            n: a for n, a in (asked or dict.fromkeys(ram_step.items)).items() if n not in restored
        }
        self._ram.check_items(ram_step, asked)
        requested, readers, for_orbax = {}, {}, {}
        for name, args in sorted(asked.items()):
            handler = self._known_handler(name) if args is None else self._handler_for(name, args)
            try:
                if ram_step.items[name].is_tree:
                    requested[name] = v0_items.requested(ram_step, name, handler, args)
                else:
                    readers[name] = v0_items.reader(handler, args)
            except NeedsOrbax:
                for_orbax[name] = args
        ram_step, trees = self._ram.restore(ram_step.step, requested)
        restored |= trees
        if for_orbax:
            restored |= self._restore_through_the_store(ram_step, for_orbax)
        restored |= {name: read(ram_step.folder / name) for name, read in readers.items()}
        return ocp.handlers.CompositeResults(**restored)

    def _restore_through_the_store(
        self, ram_step: RamStep, asked: dict[str, Any]
    ) -> dict[str, Any]:
        with self._ram.through_the_store(ram_step, asked) as (scratch, ram_step, trees):
            path = scratch / str(ram_step.step)
            writer, args = self._replaying(ram_step, asked, trees)
            writer.save(path, args=ocp.args.Composite(**args), force=True)
            getattr(writer, "wait_until_finished", lambda: None)()
            # With no args at all, Orbax picks each item's handler by what the step records.
            given = ocp.args.Composite(**asked if any(asked.values()) else {})
            return dict(self._checkpointer.restore(path, args=given).items())

    def metrics(self, step: int) -> Any:
        return (
            self._metrics_of(ram_step) if (ram_step := self._find(step)) else super().metrics(step)
        )

    def metadata(self, step: int | None = None) -> Any:
        if not (ram_step := self._find(step)):
            return super().metadata(step)
        self._default_item.set_if_none(_DEFAULT in ram_step.items)
        describe = functools.partial(v0_items.metadata, ram_step)
        found = {name: describe(name, self._known_handler(name)) for name in ram_step.items}
        return ocp.metadata.StepMetadata(
            item_handlers={name: item.handler for name, item in ram_step.items.items()},
            item_metadata=self._maybe_get_default_item(ocp.handlers.CompositeResults(**found)),
            metrics=self._metrics_of(ram_step) or {},
            init_timestamp_nsecs=ram_step.header.time,
            commit_timestamp_nsecs=ram_step.header.time,
            custom_metadata=ram_step.custom_metadata or {},
        )

    def delete(self, step: int) -> None:
        with self._as_orbax(), self._ram.deleting(step) as is_done:
            if not is_done:
                super().delete(step)

    def wait_until_finished(self) -> None:
        super().wait_until_finished()
        self._ram.tidy()
        self._ram.wait()

    def check_for_errors(self) -> None:
        super().check_for_errors()
        if not self._is_orbax:
            self._ram.check_for_errors()

    def close(self) -> None:
        """Makes the newest step persistent, and closes both tiers."""
        try:
            self._ram.close(sys.exception())
        finally:
            super().close()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        try:
            self._ram.leave(error)
        finally:
            super().__exit__(kind, error, traceback)
