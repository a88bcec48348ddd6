"""Takes a save's metrics out of the caller's hands, without waiting for the device."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from muster.checkpointing import _layout


def _is_on_device(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.ndim == 0


@jax.transfer_guard("allow")
def take_metrics(metrics: Any, needed: bool) -> Callable[[], str | None]:
    """Checks them now. If they are `needed`, the result gives them as JSON, in the background."""
    if metrics is None:
        return lambda: None
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"metrics must be a dict, such as {{'loss': 0.1}}, but is a {type(metrics).__name__}."
        )
    treedef: Any
    values, treedef = jax.tree.flatten(dict(metrics))
    blanks = [0.0 if _is_on_device(value) else value for value in values]
    _layout.encode_metrics(treedef.unflatten(blanks), _layout.LARGEST_METRICS)
    if not needed:
        return lambda: None

    def copy(value: Any) -> Any:
        if not _is_on_device(value):
            return value.item() if isinstance(value, np.ndarray) else value
        if not value.addressable_shards:
            raise ValueError("A metric lies on other processes' devices. Pass it on process 0.")
        return jax.device_put(value.addressable_data(0), may_alias=False)

    copied = treedef.unflatten(list(map(copy, values)))

    @jax.transfer_guard("allow")
    def as_json() -> str:
        return _layout.encode_metrics(copied, _layout.LARGEST_METADATA)

    return as_json
