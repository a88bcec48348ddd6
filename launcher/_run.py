"""Connects a launcher to the real store, network, processes and signals."""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import hmac
import os
from collections.abc import Callable, Mapping, Sequence

from muster.launcher._agreement import (
    Launcher,
    Network,
    RendezvousLog,
    StoredFiles,
    job_secret,
    join,
    own_address,
)
from muster.launcher._keeper import ProcessKeeper, StartJob
from muster.launcher._records import Settings
from muster.launcher._restarts import ENDING, forwarded_signals
from muster.runtime._internal import Clock, Point


def launch_name(environ: Mapping[str, str], arguments: Sequence[str]) -> str:
    """What tells this launch from the next one in the same directory, if anything does."""
    slurm = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    in_step = environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"  # A shell may launch many jobs.
    step = ".".join(environ.get(name, "0") for name in slurm) if in_step else ""
    name = environ.get("MUSTER_JOB_ID", "").strip() or step
    # One step may run a script several times, with other arguments.
    return name and hashlib.sha256(ascii([name, *arguments]).encode()).hexdigest()[:32]


def run_host(
    settings: Settings,
    directory: str,
    address: str | None,
    start: StartJob,
    furthest: Point | None,
    say: Callable[[str], None],
) -> int:
    """Takes part in the job until it ends, and returns its exit status."""
    files, address = StoredFiles(directory), own_address(address)

    async def main() -> int:
        loop, task, launcher = asyncio.get_running_loop(), asyncio.current_task(), None

        def on_signal(number: int) -> None:
            if launcher:
                launcher.signal(number)
            elif number in ENDING and task:
                task.cancel(number)

        def changed() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(lambda: launcher and launcher.wake())

        for number in forwarded_signals():
            loop.add_signal_handler(number, on_signal, number)
        with contextlib.ExitStack() as stack:
            # A full pipe must not stop the heartbeats.
            printer = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))

            def tell(text: str) -> None:
                printer.submit(say, text)

            again = bool(settings.restarts or settings.grow)
            processes = ProcessKeeper(start, furthest, again, changed, tell)
            stack.callback(processes.close)
            try:
                secret = await job_secret(files, settings.jitter())
                key = hmac.digest(secret, os.fsencode(settings.shape), "sha256")
                network = stack.enter_context(contextlib.closing(Network(address, key)))
                log, me = RendezvousLog(files, key), network.me
                entry = await join(log, settings, me, tell)
            except asyncio.CancelledError as signalled:
                return 128 + int(signalled.args[0])
            launcher = Launcher(settings, me, entry, log, processes, network.send, tell, Clock())
            stack.callback(asyncio.create_task(network.serve(launcher.receive)).cancel)
            return await launcher.run()

    return asyncio.run(main())
