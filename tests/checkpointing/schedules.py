"""Random schedules of saves, rollbacks, crashes, wipes, pauses and takeovers, against a model.

python -m tests.checkpointing.schedules --schedules 10000

The managers, their threads and their files are real, and the store is slow. A crash or a pause
takes effect at the job's next change to a file.
"""

import argparse
import collections
import contextlib
import itertools
import logging
import pathlib
import random
import shutil
import tempfile
import threading
import time

import numpy as np

from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing import seams

PERIOD = 4


class Model:
    """The saves form a tree: each is known by a number, and follows the one trained on from."""

    def __init__(self):
        self.step, self.parent = {None: 0}, {}
        self.floor = None  # A restore must give this save or one that follows it.
        self.stored = set()  # Every save that was ever seen in the store.
        self.abandoned = set()

    def add(self, parent):
        save = len(self.step)
        self.step[save], self.parent[save] = self.step[parent] + 1, parent
        return save

    def line(self, save):
        return [save, *self.line(self.parent[save])] if save else [None]

    def observe(self, stored):
        """Retention takes no milestone, nothing abandoned, and nothing without a successor."""
        for save in self.stored - stored:
            assert self.step[save] % PERIOD and save not in self.abandoned, f"{save} was deleted"
            assert any(save in self.line(other) for other in stored), f"{save} has no successor"
        self.stored |= stored


class Killed(BaseException):
    pass


class Job:
    """A manager whose changes to files can be held up, or stopped for good."""

    live = {}  # noqa: RUF012  # By store object, and by local directory.
    changing = threading.RLock()

    def __init__(self, root, host, rng, settings):
        Job.live.pop(s.host(root, host), None)
        self.manager = s.manager(root, hosts=[host], **settings)
        self.delay, self.killed, self.running = rng.choice([0, 0, 0.001]), False, threading.Event()
        self.running.set()
        self.head = self.unconfirmed = None
        self.saved = False
        Job.live[seams.store_of(self.manager)] = Job.live[s.host(root, host)] = self

    @classmethod
    @contextlib.contextmanager
    def change(cls, job):
        with cls.changing:
            if job and job.killed:
                raise Killed
            yield

    @classmethod
    def change_the_store(cls, store, *_):
        if job := cls.live.get(store):
            time.sleep(job.delay)
            assert job.running.wait(60)
        return cls.change(job)

    def kill(self):
        self.killed = True
        self.running.set()
        self.manager.__exit__(Killed, Killed(), None)


def state(save):
    return {"array": np.full(3, save), "shared": np.full(3, save // 3), "step": save}


class Schedule:
    def __init__(self, root, seed):
        self.root, self.rng, self.model = root, random.Random(seed), Model()
        self.settings = {"keep": self.rng.randint(1, 2), "every": 2, "keep_period": PERIOD}
        self.settings["max_to_keep"] = self.rng.randint(1, 2)
        self.hosts, self.host = itertools.count(1), 0
        self.paused, self.done, self.job = [], [], None

    def stored(self):
        with Job.changing:
            found = s.stored_values(self.root / "store")
        # A step that has entered the owner's directory is on its way in or out.
        return {v for path, v in found.items() if "muster-owner" not in path or "aside." in path}

    def start(self):
        model, job = self.model, Job(self.root, self.host, self.rng, self.settings)
        self.job = job
        try:
            restored = job.manager.restore(state(0))
        except CheckpointError as error:
            assert model.floor is None and "abandoned every step" in str(error)
            raise StopIteration from None
        job.head = restored and self.identify(restored)
        assert model.floor in model.line(job.head), f"{model.floor} was lost for {job.head}"

    def identify(self, restored):
        save = restored.state["step"]
        s.assert_same(restored.state, state(save))
        assert self.model.step[save] == restored.step
        return save

    def save(self):
        job, model = self.job, self.model
        for _ in range(self.rng.choice([1, 1, 2, 5])):
            if not job.saved:  # From here on, a rollback may have been recorded.
                model.floor, job.saved = job.head, True
            save = model.add(job.head)
            assert job.manager.save(model.step[save], state(save), force=self.rng.random() < 0.1)
            self.confirm()
            job.head = job.unconfirmed = save

    def confirm(self):
        job, model = self.job, self.model
        if job.unconfirmed:
            model.floor, job.unconfirmed, stored = job.unconfirmed, None, self.stored()
            model.observe(stored)
            model.abandoned |= {save for save in stored if save not in model.line(job.head)}

    def wait(self):
        self.job.manager.wait_until_finished()
        self.confirm()

    def roll_back(self):
        self.wait()
        job = self.job
        if job.head:
            job.manager.restore(state(0))
            restored = job.manager.restore(state(0), step=self.rng.choice(job.manager.all_steps()))
            save = self.identify(restored)
            assert save in self.model.line(job.head) or not job.saved
            job.head, job.saved = save, False

    def crash(self):
        time.sleep(self.rng.choice([0, 0.002, 0.01]))
        self.job.kill()
        self.start()

    def lose_the_host(self):
        """What is left is the newest stored save on the way to the floor."""
        stored = self.stored()
        self.model.observe(stored)
        line = self.model.line(self.model.floor)
        self.model.floor = next((save for save in line if save in stored), None)

    def wipe(self):
        self.job.kill()
        self.lose_the_host()
        shutil.rmtree(s.host(self.root, self.host))
        self.start()

    def take_over(self):
        time.sleep(self.rng.choice([0, 0.002, 0.01]))
        self.job.running.clear()
        seams.wait_for_the_local_save(self.job.manager, 0.01)
        self.paused.append(self.job)
        self.lose_the_host()
        self.host = next(self.hosts)
        self.start()
        self.save()
        self.wait()

    def resume(self):
        if self.paused:
            self.wait()
            job, before = self.paused.pop(self.rng.randrange(len(self.paused))), self.stored()
            job.running.set()
            with contextlib.suppress(CheckpointError):
                if job.saved and self.rng.random() < 0.3:  # Else it is as good as a new job.
                    job.manager.restore(state(0))
                job.manager.save(1000, state(10**6), force=True)
            with contextlib.suppress(CheckpointError):
                job.manager.close()
            assert self.stored() == before, "a replaced job has changed the store"

    def finish(self):
        job, model = self.job, self.model
        job.manager.close()
        self.confirm()
        model.observe(stored := self.stored())
        if job.saved:
            milestones = {
                save for save in model.line(job.head)[:-1] if not model.step[save] % PERIOD
            }
            assert {job.head, *milestones} <= stored, f"{job.head} and {milestones} in {stored}"
        self.start()

    def run(self, length):
        weights = {"save": 10, "wait": 1, "roll_back": 2, "crash": 3, "wipe": 1}
        weights |= {"take_over": 2, "resume": 2, "finish": 1}
        actions = self.rng.choices(list(weights), list(weights.values()), k=length)
        try:
            with contextlib.suppress(StopIteration):
                for action in ["start", *actions, "resume", "finish"]:
                    self.done.append(action)
                    getattr(self, action)()
        finally:
            for job in [*self.paused, self.job]:
                job.kill()
            Job.live.clear()


def run(root, seeds, length=8):
    """Raises if the model is contradicted. Returns how often each action was taken."""
    tally = collections.Counter()
    with contextlib.ExitStack() as stack:
        kinds = ("write", "rename", "delete")
        stack.enter_context(seams.around_store_changes(Job.change_the_store, kinds))
        stack.enter_context(seams.around_slot_changes(lambda host: Job.change(Job.live.get(host))))
        logging.disable()
        stack.callback(logging.disable, logging.NOTSET)
        for seed in seeds:
            schedule = Schedule(root / str(seed), seed)
            try:
                schedule.run(length)
            except BaseException as error:
                error.add_note(f"seed {seed}: {schedule.done}")
                raise
            tally.update(schedule.done, schedules=1, saves=len(schedule.model.parent))
            shutil.rmtree(schedule.root)
    return dict(tally)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=10000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first schedule")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        print(run(pathlib.Path(directory), range(args.seed, args.seed + args.schedules)))
