"""Makes the same random calls on Orbax's `CheckpointManager` and on the adapter.

`python -m tests.checkpointing.adapters.differential FIRST LAST` runs a range of seeds.
"""

import json
import os
import pathlib
import random
import re
import sys
import tempfile

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import numpy as np
import orbax.checkpoint as ocp

from muster.checkpointing import LocalCheckpointOptions, orbax_v0

policies = ocp.checkpoint_managers


def draw_options(generator):
    def maybe(**choices):
        return {n: generator.choice(v) for n, v in choices.items() if generator.random() < 0.4}

    options = maybe(
        save_interval_steps=[2, 3, 5],
        save_on_steps=[(1, 7), (4,)],
        step_prefix=["step"],
        step_format_fixed_length=[4],
        enable_async_checkpointing=[False],
        todelete_subdir=["trash"],
        cleanup_tmp_directories=[True],
    )
    options |= generator.choice(
        [
            {"save_interval_steps": 4},
            {"should_save_fn": lambda step, latest: latest is None or step - latest >= 3},
            {"save_decision_policy": policies.FixedIntervalPolicy(3)},
            {},
        ]
    )
    best = {
        "best_fn": lambda metrics: metrics["loss"],
        "best_mode": generator.choice(["min", "max"]),
    }
    return options | generator.choice(
        [
            maybe(max_to_keep=[1, 2], keep_period=[4]),
            best | {"max_to_keep": 2} | maybe(keep_checkpoints_without_metrics=[False]),
            {
                "preservation_policy": generator.choice(
                    [policies.LatestN(2), policies.EveryNSteps(2)]
                )
            },
        ]
    )


def save_args(layout, value):
    tree = {"w": np.full(2, value), "n": value}
    if layout == "lone":
        return ocp.args.StandardSave(tree)
    data = ocp.args.JsonSave({"value": value})
    return ocp.args.Composite(data=data, **{"state": ocp.args.PyTreeSave(tree)} if layout else {})


def value_in(restored, layout):
    """The one value that all the items must hold."""
    values = [] if layout == "lone" else [restored.data["value"]]
    if layout:
        tree = restored if layout == "lone" else restored.state
        values += [*tree["w"].tolist(), tree["n"]]
    (value,) = set(values)
    return value


def outcome(call, *arguments, **keywords):
    try:
        return call(*arguments, **keywords)
    except (ValueError, FileNotFoundError) as error:
        return type(error)


def contents(directory):
    """Every file, with its text unless that holds times or random names."""
    found = {}
    for path in directory.rglob("*"):
        name = str(path.relative_to(directory))
        if path.name == "_CHECKPOINT_METADATA":
            record = json.loads(path.read_text())
            found[name] = {key: value for key, value in record.items() if "timestamp" not in key}
        elif path.name in ("_METADATA", "metadata", "metrics") and path.is_file():
            found[name] = json.loads(path.read_text())
        elif path.parent.name != "d":
            found[name] = None
    return found


def compare(seed, root, calls=16):
    """With local saves on, the adapter also has the last two steps that Orbax lacks."""
    generator, is_on = random.Random(seed), seed % 2 == 1
    options, layout = draw_options(generator), generator.choice(["lone", "two", None])
    local = LocalCheckpointOptions(copies=1, should_save_fn=lambda step, latest: is_on)

    def open_both():
        ram = {"local_directory": root / "local", "local_options": local}
        return [
            kind(
                root / name,
                options=ocp.CheckpointManagerOptions(**options),
                metadata={"a": 1},
                **own,
            ).__enter__()
            for kind, name, own in [
                (ocp.CheckpointManager, "orbax", {}),
                (orbax_v0.CheckpointManager, "adapter", ram),
            ]
        ]

    def both(name, *arguments, **keywords):
        return [outcome(getattr(m, name), *arguments, **keywords) for m in (theirs, ours)]

    def latest():
        return -1 if theirs.latest_step() is None else theirs.latest_step()

    theirs, ours = open_both()
    step, values, in_ram = -1, {}, {}  # `in_ram` has what each step was saved with.
    for value in range(calls):
        call = generator.choice([*["save"] * 6, "restore", "delete", "crash", "reload"])
        known = [*theirs.all_steps(), *in_ram]
        some = generator.choice(known) if known and generator.random() < 0.9 else 99
        if call == "save":
            step = max(0, step + generator.choice([1, 1, 1, 2, 0]))
            if "todelete_subdir" in options:  # Orbax's own class cannot drop a step twice.
                both("wait_until_finished")
                trashed = (root / "orbax").glob("trash/*")
                step += step in [int(path.name.removeprefix("step_")) for path in trashed]
            keywords = {
                "args": save_args(layout, value),
                "force": generator.random() < 0.15 and step not in theirs.all_steps(),
                "metrics": generator.choice([None, *[{"loss": generator.random()}] * 3]),
                "custom_metadata": {"value": value},
            }
            keywords["force"] &= step > latest()
            in_ram = {
                own: k for own, k in in_ram.items() if own < step or own == step == max(in_ram)
            }
            for_ram = is_on and step > latest() and step not in in_ram
            due = both("should_save", step)
            assert due[1] == (due[0] or for_ram)
            saved = both("save", step, **keywords)
            assert saved[1] == (saved[0] or for_ram)
            if saved[0] is True:
                values[step] = value
            # Also if Orbax has taken the step, and its retention has dropped it at once.
            if for_ram and saved[0] in (True, False) and step > latest():
                in_ram = dict([*in_ram.items(), (step, keywords)][-2:])
            in_ram = {own: k for own, k in in_ram.items() if own > latest()}
        elif call == "restore":
            both("wait_until_finished")
            if some == 99:
                # As a manager's first call, this would make it expect several items for good.
                if theirs.all_steps():
                    both("restore", None)
                    assert both("restore", some) == [FileNotFoundError] * 2
                continue
            restored = both("restore", some)
            expected = in_ram[some]["custom_metadata"]["value"] if some in in_ram else values[some]
            assert value_in(restored[1], layout) == expected
            assert ours.metadata(some).custom_metadata == {"value": expected}
            if some not in in_ram:
                assert restored[0].keys() == restored[1].keys()
                assert theirs.metrics(some) == ours.metrics(some)
            ours.restore(None)  # The trainer goes on from the newest, so this is no rollback.
        elif call == "delete":
            both("wait_until_finished")
            was_latest = some == latest()
            deleted = both("delete", some)
            assert deleted[1] is None if in_ram.pop(some, None) else deleted[0] == deleted[1]
            for own in list(in_ram) if was_latest else []:  # A rollback deletes all that follow.
                ours.delete(in_ram.pop(own) and own)
        elif call == "reload":
            both("wait_until_finished")
            both("reload")
        else:
            both("wait_until_finished")
            for manager in (theirs, ours):
                manager.__exit__(RuntimeError, RuntimeError(), None)
            theirs, ours = open_both()
        assert ours.all_steps() == [*theirs.all_steps(), *in_ram], (
            ours.all_steps(),
            in_ram,
            options,
        )
        assert ours.latest_step() == max(ours.all_steps(), default=None)
        best = theirs.best_step() if "best_fn" in options else ours.latest_step()
        assert ours.best_step() == best
    both("wait_until_finished")
    found = contents(root / "adapter")
    found.pop("muster-anchor", None)  # It must be gone after a close that leaves RAM empty.
    assert found == contents(root / "orbax")
    if in_ram:  # Closing makes the newest step persistent, as a forced save that is kept would.
        kept = [theirs._preservation_policy, policies.CustomSteps([max(in_ram)])]
        theirs._preservation_policy = policies.AnyPreservationPolicy(kept)
        theirs.save(max(in_ram), **in_ram[max(in_ram)] | {"force": True})
    both("close")
    # A step that comes back from RAM leaves its twin in the trash under another name.
    found = {re.sub(r"\.[0-9a-f]{16}", "", k): v for k, v in contents(root / "adapter").items()}
    assert found == contents(root / "orbax")


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        with tempfile.TemporaryDirectory() as root:
            print("seed", seed, flush=True)
            compare(seed, pathlib.Path(root))
