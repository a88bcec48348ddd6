"""The manager's options. Every process passes the same."""

import dataclasses
import numbers
import re
from collections.abc import Callable
from typing import Any, Literal

from muster.runtime._internal import check_integer, check_seconds

ShouldSave = Callable[[int, int | None], bool]
_MAY_DIFFER = (
    "should_save_fn",
    "step_name_format",
    "remove_other_runs",
    "timeout",
    "interface",
    "staging_bytes",
)


def _clean(options: object, check: Callable[[str, Any], Any], *names: str) -> None:
    for name in names:
        object.__setattr__(options, name, check(name, getattr(options, name)))


def _count(name: str, value: Any) -> int:
    return check_integer(name, value, 1)


def _optional_count(name: str, value: Any) -> int | None:
    return None if value is None else _count(name, value)


def _check_function(function: Any) -> None:
    if function is not None and not callable(function):
        raise TypeError(f"should_save_fn must be a function of two steps, but is {function!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalCheckpointOptions:
    """Options of the local tier.

    Muster chooses whichever of `max_to_keep`, `copies` and `parity` you leave out, so that the
    steps fit the RAM: two steps on two hosts each, or else parity, or else fewer steps.

    Attributes:
        save_interval_steps: Saves the steps that are multiples of this.
        max_to_keep: How many steps to keep.
        copies: On how many hosts each shard is kept. Any `copies - 1` hosts can be lost.
        parity: Replaces the copies with XOR parity over groups of this many hosts. One host of
            each group can be lost, and a slot takes `parity / (parity - 1)` of a host's share.
        should_save_fn: Replaces the interval. It gets the step and this tier's latest step, and
            must answer the same on every process.
        max_overhead: Replaces the interval with one that keeps the cost of saving below this
            share of the training time, such as 0.03.
        remove_other_runs: Deletes other runs' files from the local directory.
        interface: The network for copies between hosts, as an interface's name, such as "ib0", or
            a subnet, such as "10.1.0.0/16". By default, the one that reaches the coordinator.
        staging_bytes: How much of each accelerator's data may be in host memory on its way to the
            slot. A save of more goes in waves. By default, a quarter of XLA's cap on pinned memory.
        encrypt: If False, what goes between hosts is not encrypted, which saves CPU on a network
            that you trust. Both ends still prove that they belong to the job.
    """

    save_interval_steps: int = 1
    max_to_keep: int | None = None
    copies: int | None = None
    should_save_fn: ShouldSave | None = None
    max_overhead: float | None = None
    remove_other_runs: bool = False
    interface: str | None = None
    staging_bytes: int | None = None
    parity: int | None = None
    encrypt: bool = True

    def __post_init__(self) -> None:
        _clean(self, _count, "save_interval_steps")
        _clean(self, _optional_count, "max_to_keep", "copies", "staging_bytes")
        _clean(self, lambda _, value: bool(value), "encrypt")
        if self.parity is not None:
            _clean(self, lambda name, value: check_integer(name, value, 2), "parity")
            if self.copies and self.copies > 2:
                raise ValueError(
                    f"parity replaces copies, and survives one lost host in a group, but copies is "
                    f"{self.copies}. Drop one of them."
                )
        if not isinstance(self.interface, str | None):
            raise TypeError(f"interface must be a name or a subnet, but is {self.interface!r}.")
        _check_function(self.should_save_fn)
        if self.max_overhead is None:
            return
        if not isinstance(self.max_overhead, float | numbers.Real) or not 0 < self.max_overhead < 1:
            raise ValueError(
                "max_overhead must be a share between 0 and 1, such as 0.03 for 3%, "
                f"but is {self.max_overhead!r}."
            )
        if self.should_save_fn or self.save_interval_steps != 1:
            raise ValueError(
                "max_overhead picks the interval. Drop save_interval_steps and should_save_fn."
            )
        _clean(self, lambda _, share: float(share), "max_overhead")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PersistentCheckpointOptions:
    """Options of the persistent tier.

    Attributes:
        save_interval_steps: Uploads the steps that are multiples of this.
        save_interval_seconds: Also uploads a step once this long has passed since the last.
        max_to_keep: How many steps to keep. None keeps all.
        keep_period: Also keeps the steps that are multiples of this.
        preservation_policy: One of Orbax's, such as `BestN`, in place of the two above. The newest
            step is always kept too.
        should_save_fn: Replaces the interval, as on the local tier.
        step_name_format: One of Orbax's, such as `ocp.step.standard_name_format(...)`.
        item_name: The name of the Orbax item that holds the state. Left at "state", it gives way
            to the items that the directory's steps already have.
        timeout: Seconds that one stage of an upload, or a read, may take.
        recreate: If the directory has lost the run that the local steps belong to, makes it anew
            and goes on from those steps. By default that raises, since it may only be unmounted.
        delete_orbax_steps: Lets retention delete the steps that Orbax itself wrote too.
    """

    save_interval_steps: int = 1000
    save_interval_seconds: float | None = None
    max_to_keep: int | None = None
    keep_period: int | None = None
    preservation_policy: Any = None
    should_save_fn: ShouldSave | None = None
    step_name_format: Any = None
    item_name: str = "state"
    timeout: float = 3600
    recreate: bool = False
    delete_orbax_steps: bool = False

    def __post_init__(self) -> None:
        _clean(self, _count, "save_interval_steps")
        _clean(self, _optional_count, "max_to_keep", "keep_period")
        _clean(self, check_seconds, "timeout")
        if self.save_interval_seconds is not None:
            _clean(self, check_seconds, "save_interval_seconds")
        _check_function(self.should_save_fn)
        if (policy := self.preservation_policy) is not None:
            if isinstance(policy, type) or not hasattr(policy, "should_preserve"):
                raise TypeError(
                    "preservation_policy must be one of Orbax's, such as "
                    f"ocp.checkpoint_managers.LatestN(3), but is {policy!r}."
                )
            if self.max_to_keep or self.keep_period:
                raise ValueError(
                    "preservation_policy picks the steps to keep. In place of max_to_keep and "
                    "keep_period, add LatestN and EveryNSteps to it with AnyPreservationPolicy."
                )
        name = self.item_name
        if (
            not isinstance(name, str)
            or not re.fullmatch(r"[^\W_][\w .-]*", name)
            or name == "muster"
        ):
            raise ValueError(
                f"item_name must be a plain directory name other than 'muster', but is {name!r}."
            )
        _clean(self, lambda _, text: str.__str__(text), "item_name")  # Records take no subclass.
        if self.step_name_format is not None and not (
            hasattr(self.step_name_format, "build_name")
            and re.fullmatch(r"([^/]*\D)?0*12", self.step_name_format.build_name(12))
        ):
            raise ValueError(
                "step_name_format must be an Orbax name format whose names end in the step, "
                f"but is {self.step_name_format!r}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointManagerOptions:
    """Options of the manager.

    Attributes:
        local: Those of the local tier.
        persistent: Those of the persistent tier.
        enable_async_checkpointing: If False, `save` returns only when every tier is written.
        timeout: Seconds for which processes wait for each other.
        reject_nan: By default, a save fails with `BadNumbers` if an array has a NaN and had none in
            the last step, and likewise for infinity. Scalars are exempt. True also refuses every
            NaN in the state, and False checks nothing.
        check_replicas: What to do if shards that the sharding calls equal are not: "raise" to fail
            the save, "warn", or "off".
    """

    local: LocalCheckpointOptions = LocalCheckpointOptions()
    persistent: PersistentCheckpointOptions = PersistentCheckpointOptions()
    enable_async_checkpointing: bool = True
    timeout: float = 300
    reject_nan: bool | None = None
    check_replicas: Literal["warn", "raise", "off"] = "raise"

    def __post_init__(self) -> None:
        if self.reject_nan is not None:
            _clean(self, lambda _, value: bool(value), "reject_nan")
        if self.check_replicas not in ("warn", "raise", "off"):
            raise ValueError(
                f"check_replicas must be 'warn', 'raise' or 'off', but is {self.check_replicas!r}."
            )
        _clean(self, check_seconds, "timeout")
        expect_options("local", self.local, LocalCheckpointOptions)
        expect_options("persistent", self.persistent, PersistentCheckpointOptions)


def expect_options(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        found = f"{type(value).__module__}.{type(value).__name__}"
        raise TypeError(f"{name} must be a muster.checkpointing.{kind.__name__}, but is a {found}.")


def comparable_options(options: CheckpointManagerOptions) -> dict[str, Any]:
    """The options that must be equal on every process, and that can be compared."""
    tiers = {"local": options.local, "persistent": options.persistent}
    return {
        f"{tier}.{name}": value
        for tier, values in tiers.items()
        for name, value in vars(values).items()
        if name not in _MAY_DIFFER
    } | {
        "persistent.preservation_policy": type(options.persistent.preservation_policy).__name__,
        "enable_async_checkpointing": bool(options.enable_async_checkpointing),
        "reject_nan": options.reject_nan,
        "check_replicas": str(options.check_replicas),
    }
