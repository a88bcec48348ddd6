"""Connects a launcher to the real store, network, processes and signals.

A job on one machine has the same launcher as a host of a cluster. Its log is in memory, and since
it has nobody to talk to, it opens no socket for that.
"""

import asyncio
import contextlib
import hashlib
import hmac
import os
import signal
import tempfile
from collections.abc import Callable, Mapping, Sequence

from muster.launcher._agreement import (
    ENDING,
    Launcher,
    MemoryFiles,
    Network,
    NoNetwork,
    RendezvousFiles,
    RendezvousLog,
    StoredFiles,
    job_secret,
    join,
    own_address,
)
from muster.launcher._keeper import Printer, ProcessKeeper, Program
from muster.launcher._records import Settings
from muster.runtime._internal import SECRET, Clock, cache_variables


def launch_name(environ: Mapping[str, str], arguments: Sequence[str]) -> str:
    """What tells this launch from the next one in the same directory, if anything does."""
    slurm = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    in_step = environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"  # A shell may launch many jobs.
    step = ".".join(environ.get(name, "0") for name in slurm) if in_step else ""
    name = environ.get("MUSTER_JOB_ID", "").strip() or step
    # One step may run a script several times, with other arguments.
    return name and hashlib.sha256(ascii([name, *arguments]).encode()).hexdigest()[:32]


def run_alone(settings: Settings, program: Program, say: Callable[[str], None]) -> int:
    """Runs the whole job on this machine, and returns its exit status."""
    with tempfile.TemporaryDirectory(prefix="muster-cache-") as cache:
        if settings.restarts:
            program = program._replace(environment=cache_variables(cache, settings.processes))
        return asyncio.run(_run(settings, program, MemoryFiles(), None, say))


def run_on_cluster(
    settings: Settings,
    program: Program,
    directory: str,
    address: str | None,
    say: Callable[[str], None],
) -> int:
    """Takes part in the job until it ends, and returns its exit status."""
    return asyncio.run(_run(settings, program, StoredFiles(directory), own_address(address), say))


async def _run(
    settings: Settings,
    program: Program,
    files: RendezvousFiles,
    address: str | None,
    say: Callable[[str], None],
) -> int:
    """`address` is where other launchers reach this one, or None if there are none."""
    loop, task, launcher = asyncio.get_running_loop(), asyncio.current_task(), None

    def on_signal(number: int) -> None:
        if launcher:
            launcher.signal(number)
        elif number in ENDING and task:
            task.cancel(number)

    def changed() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(lambda: launcher and launcher.wake())

    for number in _forwarded_signals():
        loop.add_signal_handler(number, on_signal, number)
    with contextlib.ExitStack() as stack:
        printer = stack.enter_context(contextlib.closing(Printer(say)))
        try:
            secret = await job_secret(files, settings.jitter())
            key = hmac.digest(secret, os.fsencode(settings.shape), "sha256")
            network = Network(address, key) if address else NoNetwork()
            stack.callback(network.close)
            log, me = RendezvousLog(files, key), network.me
            entry = await join(log, settings, me, printer.say)
        except asyncio.CancelledError as signalled:
            return 128 + int(signalled.args[0])
        # The processes' certificates follow from this. It holds for this job alone.
        theirs = {SECRET: hmac.new(key, f"processes of {entry.job}".encode(), "sha256").hexdigest()}
        program = program._replace(environment={**(program.environment or {}), **theirs})
        keeper = ProcessKeeper(program, settings.processes, address is None, changed, printer)
        stack.callback(keeper.close)
        launcher = Launcher(settings, me, entry, log, keeper, network.send, printer.say, Clock())
        stack.callback(asyncio.create_task(network.serve(launcher.receive)).cancel)
        return await launcher.run()


def _forwarded_signals() -> list[signal.Signals]:
    """Under nohup, SIGHUP stays ignored."""
    numbers = (*ENDING, signal.SIGUSR1, signal.SIGUSR2)
    return [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
