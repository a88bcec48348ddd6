import contextvars
import threading

import jax

from muster import barrier, runtime

runtime.initialize()
me = jax.process_index()

barrier.wait()  # named after this line
if me in (0, 1):
    barrier.wait("eval", processes=[0, 1], timeout=60)

future = barrier.wait_async("upload")  # a concurrent.futures.Future, also awaitable
losses = barrier.all_gather(0.25 * me)  # {process: value}
seed = barrier.broadcast(1234 + me, source=0)
future.result()

with barrier.scope("phase-2"):
    # A thread of your own joins the scope through a copy of the context.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(barrier.wait, "io"))
    thread.start()
    thread.join()

print(losses, seed)
