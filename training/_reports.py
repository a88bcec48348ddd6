"""The values that the body reports. They are read in the background, with the next save."""

import collections
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from muster.checkpointing import BadNumbers
from muster.checkpointing._internal import FALLBACK_STEPS

_WINDOW, _FEWEST = 128, 32  # Losses that a new one is compared with.
_FLATTEST = 1e-3  # The least deviation, as a share of the mean, or rounding could pass for a spike.

_copy = jax.jit(jnp.copy)  # Several times faster to call than an array's own `copy`.


class BadValue(NamedTuple):
    step: int
    cause: str


def spike(loss: float, earlier: list[float], sigmas: float) -> str | None:
    if len(window := earlier[-_WINDOW:]) < _FEWEST:
        return None
    mean = float(np.mean(window))
    deviation = max(float(np.std(window)), _FLATTEST * abs(mean))
    if loss - mean <= sigmas * deviation:
        return None
    return f"loss is {loss:.4g}, where the last {len(window)} were {mean:.4g} ± {deviation:.2g}"


class Reports:
    def __init__(self, sigmas: float | None) -> None:
        self._sigmas = sigmas
        self._unread: dict[int, dict[str, Any]] = {}
        # Good steps and their losses, back to before any step that the loop may return to.
        self._losses = collections.deque[tuple[int, float]](maxlen=_WINDOW + 4 * FALLBACK_STEPS)
        self.window = ""  # The last of them, for a checkpoint.
        self.finding: BadValue | None = None
        self.reviewed = -1  # The step of the last save that has got this far.

    @jax.transfer_guard("allow")
    def add(self, step: int, values: Mapping[str, Any]) -> None:
        self._unread.setdefault(step, {}).update({n: _taken(n, v) for n, v in values.items()})

    def of(self, step: int) -> dict[str, Any]:
        return self._unread.get(step, {})

    def forget(self, step: int) -> None:
        self._unread.pop(step, None)

    def take(self) -> dict[int, dict[str, Any]]:
        unread, self._unread = self._unread, {}
        return unread

    @jax.transfer_guard("allow")
    def review(self, saved: int, reports: dict[int, dict[str, Any]], flaw: str | None) -> None:
        """Raises at the first bad value. `flaw` is what else is wrong with step `saved`."""
        self.reviewed = saved
        for step, values in reports.items():
            for name, value in values.items():
                if not math.isfinite(number := float(value)):
                    self._veto(step, f"{name} is {number}")
            if self._sigmas and "loss" in values:
                loss, earlier = float(values["loss"]), [loss for _, loss in self._losses]
                self._veto(step, spike(loss, earlier, self._sigmas))
                self._losses.append((step, loss))
                self.window = np.array([*earlier, loss][-_WINDOW:], "<f8").tobytes().hex()
        self._veto(saved, flaw)

    def _veto(self, step: int, cause: str | None) -> None:
        if cause:
            self.finding = BadValue(step, cause)
            raise BadNumbers(f"at step {step}, {cause}")

    def rewind(self, step: int, window: str) -> None:
        """Goes on after `step`, whose checkpoint has `window`."""
        self._unread, self.finding, self.reviewed, self.window = {}, None, step, window
        while self._losses and self._losses[-1][0] > step:
            self._losses.pop()
        if not self._losses:
            losses = np.frombuffer(bytes.fromhex(window), "<f8").tolist()
            self._losses.extend((step, loss) for loss in losses)


def _taken(name: str, value: Any) -> Any:
    """A copy, since the next step may donate the value. It waits for no device."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if is_array and value.shape == () and jax.dtypes.issubdtype(value.dtype, np.complexfloating):
        is_array = False
    if is_array and value.shape == () and isinstance(value, jax.Array):
        # It may belong to another process's stage of a pipeline.
        return _copy(value.addressable_data(0)) if value.addressable_shards else 0.0
    if isinstance(value, numbers.Real) or (is_array and value.shape == ()):
        return float(value)
    found = f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else type(value).__name__
    raise TypeError(f"report takes real scalars, but {name} is a {found}. Reduce it to one.")
