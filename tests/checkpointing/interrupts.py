"""Raises an exception at each line that `restore`, `save`, `close` and their threads run, in turn.

python -m tests.checkpointing.interrupts [--processes 2] [--sample 100]

Left out are the instants at which Python raises nothing (`try:` itself, and between a `with` block
and its `__exit__`), and the loops that hand tasks to threads.
"""

import argparse
import collections
import contextlib
import dis
import gc
import logging
import pathlib
import random
import shutil
import sys
import tempfile
import threading
import zlib
from unittest import mock

import jax

from muster import barrier, checkpointing, testing
from tests.checkpointing import scenario as s
from tests.checkpointing import seams

ERRORS = (KeyboardInterrupt, MemoryError, OSError)
SETTINGS = {"keep": 1, "every": 2, "max_to_keep": 1, "keep_period": 4, "timeout": 20}
PACKAGES = tuple(str(pathlib.Path(p.__file__).parent) for p in (checkpointing, barrier))
THREADS = ("MainThread", "muster-save", "muster-upload", "muster-read", "muster-transfer")
LOOPS = ("Worker._serve", "Task.run")
NO_SIGNAL_BEFORE = ("NOP", "PUSH_EXC_INFO", "RERAISE")
SALT = 100  # Of the saves after the rollback.


def can_raise(frame):
    code, at = frame.f_code.co_code, frame.f_lasti
    names = [dis.opname[operation] for operation in code[at : at + 6 : 2]]
    leaves_with = names == ["LOAD_CONST"] * 3 and code[at + 1] == code[at + 3] == code[at + 5]
    return names[0] not in (*NO_SIGNAL_BEFORE, "SWAP", "POP_TOP") and not leaves_with


class Tracer:
    """Counts the lines that run while it is armed, or raises at one of them."""

    def __init__(self, target=None, skip=0, error=None):
        self.target, self.skip, self.error = target, skip, error
        self.armed = self.fired = False
        self.lines = collections.Counter()

    def on_call(self, frame, event, _):
        code = frame.f_code
        if self.target and (self.fired or code.co_filename != self.target[0]):
            return None
        ours = code.co_filename.startswith(PACKAGES) and code.co_qualname not in LOOPS
        return self.on_line if ours and threading.current_thread().name in THREADS else None

    def on_line(self, frame, event, _):
        line = [frame.f_code.co_filename, frame.f_lineno]
        if event == "line" and self.armed and self.target in (None, line) and can_raise(frame):
            self.lines[tuple(line)] += 1
            if self.target and not self.fired and self.lines.total() > self.skip:
                self.fired = True
                raise self.error("injected")
        return self.on_line

    @contextlib.contextmanager
    def installed(self):
        threading.settrace(self.on_call)
        sys.settrace(self.on_call)
        try:
            yield
        finally:
            self.armed = False
            sys.settrace(None)
            threading.settrace(None)


def prepare(root):
    """The store has steps 1 and 4, and a crash has cut the upload of step 2 short."""
    with s.crashing(root, keep=3, asynchronous=False) as manager:
        for step in (1, 2, 4):
            manager.save(step, s.state(step), process_state=s.position(step), force=True)
    s.once(shutil.rmtree, root / "store" / "2")


class Trainer:
    """Rolls back to step 2 and trains on. After an exception it does what `reaction` says."""

    def __init__(self, manager, reaction):
        self.manager, self.reaction = manager, reaction
        self.accepted = self.acknowledged = None
        self.closed, self.told, self.errors = False, False, []

    def save(self, step, force=False):
        state, position = s.state(step + SALT), s.position(step + SALT)
        if self.manager.save(step, state, process_state=position, force=force):
            if self.accepted != step:
                self.acknowledged = self.accepted or self.acknowledged
            self.accepted = step

    def close(self):
        """Only the first `close` reports a failure, so a later one promises nothing."""
        try:
            self.manager.close()
        except barrier.BarrierError:
            self.told = True
            raise
        self.closed = not self.told

    def run(self):
        calls = [lambda: s.check(self.manager, 2, step=2)]
        calls += [lambda step=step: self.save(step) for step in (3, 4, 5)]
        calls += [lambda: self.save(5, force=True), lambda: self.save(6), lambda: self.save(7)]
        calls = collections.deque([*calls, self.close])
        while calls and len(self.errors) < 4:
            try:
                calls[0]()
                calls.popleft()
            except AssertionError:
                raise
            except BaseException as error:
                self.errors.append(error)
                if isinstance(error, checkpointing.CheckpointError):
                    self.accepted, self.told = None, True
                if self.reaction == "leave":
                    return self.manager.__exit__(type(error), error, None)
                if self.reaction == "close":
                    calls = collections.deque([self.close])
        assert not calls, self.errors


def trial(root, tracer, reaction):
    s.once(shutil.copytree, root / "prepared", root / "trial")
    root = root / "trial"
    gc.collect()  # Or an earlier trial's manager might be finalised here, and take the exception.
    with tracer.installed():
        manager = s.manager(root, **SETTINGS)
        trainer, tracer.armed = Trainer(manager, reaction), True
        trainer.run()
    assert not any("timed out" in str(error) for error in trainer.errors), trainer.errors
    promised = trainer.accepted if trainer.closed else None
    acknowledged, promised = (
        max(filter(None, steps), default=None)
        for steps in zip(
            *barrier.all_gather([trainer.acknowledged, promised]).values(), strict=True
        )
    )
    # The old manager is still referenced, so it must have let go of its directory by itself.
    for hosts, least in ((None, promised or acknowledged), (["x", "y"], promised)):
        if least or not hosts:
            with s.crashing(root, hosts=hosts, **SETTINGS) as opened:
                restored = opened.restore(s.state(0))
            salt = restored.state["step"] - restored.step
            s.assert_same(restored.state, s.state(restored.step + salt))
            assert not least or (salt == SALT and restored.step >= least), (restored, least)
            assert (salt, restored.step) in [(0, 2), (0, 4), *[(SALT, n) for n in range(3, 8)]]
    # The milestone that the rollback abandons is never deleted.
    assert s.once(lambda: 4 in s.stored_values(root / "store").values()) == "True"
    s.once(shutil.rmtree, root)


def sweep(root, seed, sample, errors_per_line, part=0, parts=1):
    """Returns how many lines there are, and how many exceptions were raised at them."""
    me, size, rng = jax.process_index(), jax.process_count(), random.Random(seed)
    prepare(root / "prepared")
    counts = []
    for _ in range(2):  # The first time also fills caches.
        trial(root, counter := Tracer(), "close")
        counts = sorted(counter.lines.items())
    gc.freeze()  # That keeps each later collection short.
    lines = collections.defaultdict(list)
    for process, own in barrier.all_gather([[*line, n] for line, n in counts]).items():
        for file, number, count in own:
            if zlib.crc32(f"{file}:{number}".encode()) % parts == part:
                lines[file, number].append((process, count))
    cases = [
        (line, error, *rng.choice(runners), rng.random(), rng.random())
        for line, runners in sorted(lines.items())
        for error in rng.sample(ERRORS, errors_per_line)
    ]
    cases = rng.sample(cases, min(sample or len(cases), len(cases)))
    # Processes that went on after an interrupt on one of them would no longer call alike.
    reactions = ["leave", "close"] + ["go on"] * (size == 1)
    raised = 0
    for line, error, victim, count, when, how in cases:
        reaction = reactions[int(how * len(reactions))]
        for skip in dict.fromkeys([int(when * count), 0]):  # A line may run less often this time.
            tracer = Tracer(list(line) if me == victim else ["", 0], skip, error)
            try:
                trial(root, tracer, reaction)
            except BaseException as failure:
                failure.add_note(f"{error.__name__} at {line} #{skip} on {victim}, {reaction}")
                raise
            if any(barrier.all_gather(tracer.fired).values()):
                raised += 1
                break
    return {"lines": len(lines), "cases": len(cases), "raised": raised}


def quiet_sweep(*arguments):
    logging.disable()
    try:
        with (
            seams.no_pauses_between_uploads(),
            mock.patch.object(threading, "excepthook", lambda _: None),
        ):
            return sweep(*arguments)
    finally:
        logging.disable(logging.NOTSET)
        gc.unfreeze()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1, choices=[1, 2])
    parser.add_argument("--sample", type=int, default=0, help="by default, every case")
    parser.add_argument("--errors", type=int, default=3, help="kinds of exception at each line")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    # Each manager that is abandoned leaves a key at the coordinator, so one job would slow down.
    total, parts = collections.Counter(), 1 if args.sample else 10
    for part in range(parts):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
            settings = pathlib.Path(directory), args.seed, args.sample, args.errors, part, parts
            total.update(
                testing.run(quiet_sweep, *settings, processes=args.processes, timeout=3600)[0]
            )
        print(f"After part {part + 1} of {parts}: {dict(total)}", flush=True)
