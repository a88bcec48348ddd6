"""The job that `chaos` runs. To start sooner, one process imports JAX and forks the others."""

import itertools
import json
import os
import pathlib
import sys

PROCESSES = 4
SALT_STRIDE = 10**5  # Two rounds that save the same step save different bytes.
MILESTONES = 21


def report(*words):
    """In one write, so that a kill leaves no half line, and no other thread's log gets into it."""
    os.write(1, f"\n@ {' '.join(map(str, words))}\n".encode())


def train(root, salt, replicas, steps=None, **settings):
    from muster import checkpointing, runtime  # They start threads, so not before the fork.
    from tests.checkpointing import scenario as s
    from tests.checkpointing import seams

    def salted(step, salt):
        """Saves share one part for good, and another for three steps at a time."""
        shared = {"frozen": frozen, "rare": s.state(step // 3, replicas)["rows"]}
        return s.state(step + SALT_STRIDE * salt, replicas) | shared | {"salt": salt}

    seams.narrow_vote_tree(1 + salt % 3).start()  # Four processes then make several levels.
    runtime.initialize()
    frozen = s.state(0, replicas)["columns"]
    report("ready")
    settings |= {"every": 7, "max_to_keep": 2, "keep_period": MILESTONES}
    manager = s.manager(pathlib.Path(root), **settings)
    last = 0
    if restored := manager.restore(salted(0, 0)):
        last, saved_salt, sources = restored.step, restored.state["salt"], restored.sources
        s.assert_same(restored.state, salted(last, saved_salt))
        assert restored.process_state == s.position(last + saved_salt)
        report("restored", saved_salt, last, sources["peer"], sources["persistent"])
    else:
        report("restored", 0, 0, 0, 0)
    for step in itertools.islice(itertools.count(last + 1), steps):
        try:
            manager.save(step, salted(step, salt), process_state=s.position(step + salt))
        except checkpointing.CheckpointError as error:
            # A job that has been replaced can never upload a milestone, and must be told so.
            if "Another job has started saving" not in str(error):
                raise
            return
        if step > last + 1:
            report("committed", salt, step - 1)


def main():
    for process in range(PROCESSES):
        if not (pid := os.fork()):
            os.environ.update(MUSTER_NUM_PROCESSES=str(PROCESSES), MUSTER_PROCESS_ID=str(process))
            return train(**json.loads(sys.argv[1]))
        report("started", pid)
    for _ in range(PROCESSES):
        pid, status = os.wait()
        report("ended", pid, os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main()
