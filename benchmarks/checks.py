"""What `reject_nan` and `check_replicas` add to the cost of a save. See docs/benchmarks.md.

python -m benchmarks.checks
"""

import contextlib

import jax
import numpy as np

from benchmarks import common
from benchmarks.checkpoints import STATES, Trainer
from muster import checkpointing

SETTINGS = {
    "neither": {"check_replicas": "off", "reject_nan": False},
    "`reject_nan`": {"check_replicas": "off"},
    "`check_replicas`": {"reject_nan": False},
    "both, the default": {},
}
ROUNDS, STEPS = 9, 8


def measure(root, shapes):
    """The settings take turns. Each process writes one of its two replicas."""
    trainer, costs = Trainer(common.abstract(shapes, 4)), {name: [] for name in SETTINGS}
    with contextlib.ExitStack() as stack:
        managers = {}
        for number, (name, settings) in enumerate(SETTINGS.items()):
            options = checkpointing.CheckpointManagerOptions(**settings)
            directory = root / f"{number}-{jax.process_index()}"
            managers[name] = stack.enter_context(
                checkpointing.CheckpointManager(directory, options=options)
            )
            trainer.loop(4, managers[name].save)
        for _ in range(ROUNDS):
            bare = trainer.loop(STEPS)
            for name, manager in managers.items():
                costs[name].append(trainer.loop(STEPS, manager.save) - bare)
                manager.wait_until_finished()
    return {name: np.median(own, axis=0).tolist() for name, own in costs.items()}


if __name__ == "__main__":
    common.print_machine()
    rows = []
    for title, shapes in list(STATES.items())[:2]:
        with common.ram_directory() as root:
            results = common.launch(measure, root, shapes, devices_per_process=2)
        worst = {name: np.max([own[name] for own in results], axis=0) for name in SETTINGS}
        for name, costs in worst.items():
            pairs = zip(costs, costs / worst["neither"], strict=True)
            rows.append([title, name, *(f"{common.ms(s)} ({common.times(r)})" for s, r in pairs)])
    common.print_table("ms a save", ["state", "check", "training time lost", "CPU"], rows)
