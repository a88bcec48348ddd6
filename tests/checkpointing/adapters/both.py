"""One way to drive either adapter, or Orbax's own class, with a tree and a data iterator."""

import contextlib
import errno
import operator
import pathlib
from unittest import mock

import grain
import jax
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

from muster.checkpointing import (
    CheckpointManagerOptions,
    LocalCheckpointOptions,
    orbax_v0,
    orbax_v1,
)
from tests.checkpointing import scenario as s


def iterator(position=0):
    """Each process has a position of its own."""
    batches = iter(grain.MapDataset.range(10**6).to_iter_dataset(grain.ReadOptions(0, 0)))
    batches.set_state({"next_index": 10 * position + jax.process_index()})
    return batches


class Trainer:
    """Orbax's policy saves every `every` steps. With `plain`, there is no Muster."""

    before_commit = None  # What Orbax's background thread calls before it commits a step.
    best_fn = None  # Without one, v0 writes no metrics.

    def __init__(
        self, root, every=4, keep=None, plain=False, host=None, store="store", more=None, **local
    ):
        """`more` has the fields of Muster's `CheckpointManagerOptions`."""
        self.store = root / store
        self.ram = {"local_directory": s.host(root, host)}
        local = LocalCheckpointOptions(copies=jax.process_count(), **local)
        self.ram["local_options"] = CheckpointManagerOptions(local=local, **more) if more else local
        policies = {"save_decision_policy": ocp.checkpoint_managers.FixedIntervalPolicy(every)}
        policies["preservation_policy"] = keep or ocp.checkpoint_managers.LatestN(None)
        self.manager = self._open(policies, plain)

    def __enter__(self):
        self.manager.__enter__()
        return self

    def __exit__(self, *error):
        return self.manager.__exit__(*error)

    def train(self, steps, salt=0):
        for step in steps:
            assert self.save(step, salt)

    def check(self, step, salt=0, ask=None):
        state, batches, note = self.load(ask)
        s.assert_same(state, s.state(step + salt))
        assert batches.get_state() == iterator(step + salt).get_state()
        assert note == [step + salt, None]


class V0(Trainer):
    def _open(self, policies, plain):
        options = ocp.CheckpointManagerOptions(
            **policies,
            best_fn=self.best_fn,
            async_options=ocp.AsyncOptions(post_finalization_callback=self.before_commit),
            # Some tests have both kinds save at once, and Orbax's barriers must not mix.
            multiprocessing_options=ocp.options.MultiprocessingOptions(
                barrier_sync_key_prefix="v0"
            ),
        )
        if plain:
            return ocp.CheckpointManager(self.store, options=options)
        return orbax_v0.CheckpointManager(self.store, options=options, **self.ram)

    def steps(self):
        return list(self.manager.all_steps())

    def wait(self):
        self.manager.wait_until_finished()

    def save(self, step, salt=0, state=None, **how):
        args = ocp.args.Composite(
            state=ocp.args.StandardSave(state or s.state(step + salt)),
            data=grain.checkpoint.CheckpointSave(iterator(step + salt)),
            note=ocp.args.JsonSave([step + salt, None]),
        )
        return self.manager.save(step, args=args, **how)

    def notes(self, step):
        return self.manager.metadata(step).custom_metadata, self.manager.metrics(step)

    def load(self, step):
        args = ocp.args.Composite(
            state=ocp.args.StandardRestore(s.state(-1)),
            data=grain.checkpoint.CheckpointRestore(iterator()),
            note=ocp.args.JsonRestore(),
        )
        restored = self.manager.restore(step, args=args)
        return restored.state, restored.data, restored.note


class RankedV0(V0):
    best_fn = operator.itemgetter("loss")


class V1(Trainer):
    def _open(self, policies, plain):
        context = v1.Context()
        context.asynchronous.post_finalization_callback = self.before_commit
        context.checkpointables.registry = v1.handlers.local_registry().add(
            v1.handlers.JsonHandler, checkpointable_name="note"
        )
        if plain:
            return v1.training.Checkpointer(self.store, context=context, **policies)
        return orbax_v1.Checkpointer(self.store, context=context, **policies, **self.ram)

    def steps(self):
        return [checkpoint.step for checkpoint in self.manager.checkpoints]

    def wait(self):
        self.manager.wait()

    def save(self, step, salt=0, state=None, **how):
        items = {"state": state or s.state(step + salt), "data": iterator(step + salt)}
        items["note"] = [step + salt, None]
        return self.manager.save_checkpointables_async(step, items, **how) is not None

    def notes(self, step):
        found = self.manager.checkpointables_metadata(step)
        return found.custom_metadata, found.metrics

    def load(self, step):
        abstract = {"state": s.state(-1), "data": iterator(), "note": None}
        return map(self.manager.load_checkpointables(step, abstract).get, abstract)


KINDS = {"v0": V0, "v1": V1}
either = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
either_ranked = pytest.mark.parametrize("kind", [RankedV0, V1], ids=KINDS)


def broken_slot_files():
    """No save of this process can put its manifest in place."""
    rename = pathlib.Path.rename

    def changed(path, target):
        if str(target).endswith(".pending"):
            raise OSError(errno.EIO, "broken")
        return rename(path, target)

    return mock.patch.object(pathlib.Path, "rename", changed)


@contextlib.contextmanager
def crashing(trainer):
    """Leaves as in a crash, once the saves are done: nothing more becomes persistent."""
    with contextlib.suppress(s.Crash), trainer:
        yield trainer
        trainer.wait()
        raise s.Crash
