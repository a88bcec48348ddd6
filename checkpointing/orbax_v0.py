"""Orbax's `CheckpointManager`, with the steps that its policy skips kept in host RAM.

```python
manager = orbax_v0.CheckpointManager(directory, options=options, local_directory="/dev/shm/run")
```

See docs/from-orbax.md.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from muster.checkpointing._adapters import (
    DEFAULT_ITEM,
    NeedsOrbax,
    Offer,
    OrbaxManager,
    RamStep,
    RamTier,
    SaveCall,
    v0_items,
)
from muster.checkpointing._base import CheckpointManagerOptions, LocalCheckpointOptions

__all__ = ["CheckpointManager"]

_METRICS = "metrics"  # Orbax's name for the item that has them.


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
        self._thread, self._orbax = threading.local(), OrbaxManager(self)
        self._ram = RamTier(directory, local_directory, local_options)
        super().__init__(directory, *args, **kwargs)
        self._ram.open(self._orbax, self._persist, self._replay)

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
        return None if self._is_orbax else self._ram.find(step)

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

        options = self._orbax.options
        ranked = metrics if options.best_fn or options.preservation_policy else None

        def offer() -> Offer:
            offer = Offer(custom_metadata, ranked)
            for name, own in self._args_by_item(items, save_kwargs, args, saving=True).items():
                v0_items.add(offer, name, self._orbax.handler_for(name, own), own)
            return offer

        def to_orbax(force: bool, _: bool) -> Any:
            return own_save(step, items, save_kwargs, metrics, force, args, custom_metadata)

        call, own_save = SaveCall(step, offer, ranked, bool(force)), super().save
        with self._as_orbax():
            return bool(self._ram.save(call, to_orbax)) or call.is_in_ram

    def _metrics_of(self, ram_step: RamStep) -> Any:
        """Orbax shows a step's metrics only if it writes them."""
        options = self._orbax.options
        is_written = options.best_fn is not None and not options.prevent_write_metrics
        return ram_step.metrics if is_written else None

    def _args_by_item(self, items: Any, kwargs: Any, args: Any, saving: bool) -> dict[str, Any]:
        """Both of Orbax's ways to pass items, as `CheckpointArgs` by name."""
        is_lone = self._orbax.has_lone_item
        if args is not None:
            return {DEFAULT_ITEM: args} if is_lone else dict(args.items())
        if is_lone:
            items, kwargs = (
                None if own is None else {DEFAULT_ITEM: own} for own in (items, kwargs)
            )
        items, kwargs, found = items or {}, kwargs or {}, {}
        for name in items if saving else {*items, *kwargs}:
            for_save, for_restore = self._orbax.args_classes_for(name)
            kind = for_save if saving else for_restore
            found[name] = kind(items.get(name), **(kwargs.get(name) or {}))
        return found

    def _replaying(self, ram_step: RamStep, names: Any, trees: dict[str, Any]) -> tuple[Any, Any]:
        """A checkpointer and its args, which write the items as their own handlers would have."""
        orbax = self._orbax
        items = {n: v0_items.replay(ram_step, n, trees, orbax.known_handler(n)) for n in names}
        args = ocp.args.Composite(**{name: args for name, (_, args) in items.items()})
        return orbax.checkpointer_for(items), args

    def _replay(self, ram_step: RamStep, trees: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        metrics = None if self._metrics_of(ram_step) is None else self._orbax.metrics_handler
        return v0_items.replay_in_background(ram_step, trees, self._orbax.known_handler, metrics)

    def _persist(self, ram_step: RamStep, trees: dict[str, Any]) -> None:
        checkpointer, args = self._replaying(ram_step, ram_step.items, trees)
        self._orbax.expect_items(ram_step.items)
        with self._orbax.writing_with(checkpointer), self._as_orbax():
            super().save(
                ram_step.step,
                args=args[DEFAULT_ITEM] if self._orbax.has_lone_item else args,
                metrics=ram_step.metrics,
                force=True,
                custom_metadata=ram_step.custom_metadata,
            )
            super().wait_until_finished()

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
            self._orbax.expect_items(ram_step.items)
            self._orbax.check_args(items, args)
            asked = self._args_by_item(items, restore_kwargs, args, saving=False)
            restored = self._orbax.as_result(self._restore_from_ram(ram_step, asked))
        else:
            with self._as_orbax():
                restored = super().restore(step, items, restore_kwargs, directory, args)
        if is_ours:
            self._ram.note_load(super().latest_step() if step is None else step)
        return restored

    def _restore_from_ram(self, ram_step: RamStep, asked: dict[str, Any]) -> dict[str, Any]:
        orbax, restored = self._orbax, {}
        if self._metrics_of(ram_step) is not None and (not asked or _METRICS in asked):
            restored[_METRICS] = ram_step.metrics
        asked = asked or dict.fromkeys(ram_step.items)
        asked = {name: args for name, args in asked.items() if name not in restored}
        self._ram.check_items(ram_step, asked)
        requested, readers, for_orbax = {}, {}, {}
        for name, args in sorted(asked.items()):
            handler = orbax.known_handler(name) if args is None else orbax.handler_for(name, args)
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
        return restored

    def _restore_through_the_store(
        self, ram_step: RamStep, asked: dict[str, Any]
    ) -> dict[str, Any]:
        with self._ram.through_the_store(ram_step, asked) as (path, ram_step, trees):
            writer, args = self._replaying(ram_step, asked, trees)
            writer.save(path, args=args, force=True)
            getattr(writer, "wait_until_finished", lambda: None)()
            # With no args at all, Orbax picks each item's handler by what the step records.
            given = ocp.args.Composite(**asked if any(asked.values()) else {})
            return dict(self._orbax.checkpointer.restore(path, args=given).items())

    def metrics(self, step: int) -> Any:
        ram_step = self._find(step)
        return self._metrics_of(ram_step) if ram_step else super().metrics(step)

    def metadata(self, step: int | None = None) -> Any:
        if not (ram_step := self._find(step)):
            return super().metadata(step)
        self._orbax.expect_items(ram_step.items)
        describe = functools.partial(v0_items.metadata, ram_step)
        found = {name: describe(name, self._orbax.known_handler(name)) for name in ram_step.items}
        return ocp.metadata.StepMetadata(
            item_handlers={name: item.handler for name, item in ram_step.items.items()},
            item_metadata=self._orbax.as_result(found),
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
        self._ram.wait_after_orbax()

    def check_for_errors(self) -> None:
        super().check_for_errors()
        if not self._is_orbax:
            self._ram.check_for_errors()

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
