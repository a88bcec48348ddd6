"""The errors of checkpointing."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or restored. Collective calls raise it on every process."""


class Permanent(CheckpointError):
    """Trying again with the same save cannot help."""


class Damage(Permanent):
    """Data is proven absent or wrong. Only this lets a restore fall back to an older step."""


class BadNumbers(CheckpointError):
    """A save was refused, because an array has got a NaN or an infinity. Earlier steps are safe."""


class Drift(Permanent):
    """Replicas that should be equal are not."""

    processes: tuple[int, ...] = ()  # Those that differ from a majority.


class Unreachable(CheckpointError):
    """A peer or store did not answer, so its data may well be fine."""


class Silent(Unreachable):
    """A peer has not answered in time. It may only be paused."""


class Conflict(CheckpointError):
    """Another job changed a file in the store just before this one tried to."""
