"""Four ways to hang a job, and what Muster says about each: muster run -n 4 hangs.py"""

import contextlib
import time

import jax

from muster import barrier, runtime


def next_batch():
    time.sleep(5)


def save_samples():
    barrier.wait("samples", processes=[2, 3])


@contextlib.contextmanager
def showing_errors(*processes):
    try:
        yield
    except barrier.BarrierError as error:
        if me in processes:
            print(f"{type(error).__name__}: {error}")
    barrier.wait("next example")


runtime.initialize()
me = jax.process_index()
barrier.wait()

with showing_errors(0, 3):  # Process 3 is slow, and process 2 waits for it elsewhere.
    if me == 3:
        next_batch()
    if me in (2, 3):
        save_samples()
    barrier.wait("eval", timeout=2)

with showing_errors(0):  # Only some processes take an `if`.
    if me == 1:
        barrier.wait()
    barrier.wait()

if me == 2:
    raise ValueError("the loss is NaN")
barrier.wait("checkpoint")
