"""Connects a launcher to the real store, network, processes and signals.

A job on one machine has the same launcher as a host of a cluster. Its log is in memory, and since
it has nobody to talk to, it opens no socket for that.
"""

import asyncio
import contextlib
import hashlib
import os
import pathlib
import signal
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from muster.launcher._agreement import (
    ENDING,
    Herald,
    Hook,
    Keys,
    Launcher,
    MemoryFiles,
    Network,
    NoNetwork,
    Outage,
    RendezvousFiles,
    RendezvousLog,
    StoredFiles,
    Superseded,
    job_secret,
    join,
    own_address,
)
from muster.launcher._cache import CompilationCache
from muster.launcher._check import Check, Probe
from muster.launcher._processes import _family
from muster.launcher._processes._keeper import ProcessKeeper, Program
from muster.launcher._records import Settings
from muster.launcher._status import JobStatus, StatusReader, status_of
from muster.runtime._internal import SECRET, Clock, cache_variables

_TO_JOIN = 300.0  # Seconds for which the store may fail a launcher that is joining.

T = TypeVar("T")


def launch_name(environ: Mapping[str, str], arguments: Sequence[str]) -> str:
    """What tells this launch from the next one in the same directory, if anything does."""
    slurm = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    in_step = environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"  # A shell may launch many jobs.
    step = ".".join(environ.get(name, "0") for name in slurm) if in_step else ""
    name = environ.get("MUSTER_JOB_ID", "").strip() or step
    # One step may run a script several times, with other arguments.
    return name and hashlib.sha256(ascii([name, *arguments]).encode()).hexdigest()[:32]


class Hooks(NamedTuple):
    """What a launcher calls, besides its program."""

    # Gives back the RAM of a "run" that a process has reported, once the job has finished. With
    # True, the job has gone on without this host, and so has no need of anything in it.
    release: Callable[[dict[str, Any], bool], None]
    check: Probe | None = None
    on_event: Hook | None = None
    metrics: tuple[str, int] | None = None  # Where to serve them.


def run_alone(settings: Settings, program: Program, hooks: Hooks) -> tuple[int, JobStatus]:
    """Runs the whole job on this machine. Returns its exit status, and how it went."""
    status = asyncio.run(_run(settings, program, files := MemoryFiles(), None, hooks))
    return status, asyncio.run(status_of(files))


def run_on_cluster(
    settings: Settings, program: Program, directory: str, address: str | None, hooks: Hooks
) -> int:
    """Takes part in the job until it ends or this host leaves, and returns the exit status."""
    files, address = StoredFiles(directory), own_address(address)
    while True:
        with contextlib.suppress(Superseded):
            return asyncio.run(_run(settings, program, files, address, hooks))


async def _run(
    settings: Settings, program: Program, files: RendezvousFiles, address: str | None, hooks: Hooks
) -> int:
    """`address` is where other launchers reach this one, or None if there are none."""
    loop, task, launcher = asyncio.get_running_loop(), asyncio.current_task(), None
    say = program.console.say
    if os.getpid() == 1:
        _family.reap_orphans()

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
    async with contextlib.AsyncExitStack() as stack:
        try:
            secret = await _patiently(lambda: job_secret(files, settings.jitter()), say)
            keys = Keys(secret, settings)
            network = Network(address, keys.job) if address else NoNetwork()
            log, me = RendezvousLog(files, keys), network.me
            stack.callback(network.close)
            entry = await _patiently(lambda: join(log, settings, me, say), say)
        except asyncio.CancelledError as signalled:
            return 128 + int(signalled.args[0])
        variables, prepare = _open_cache(stack, settings, files, keys, say)
        variables |= {**(program.environment or {}), SECRET: keys.for_processes(entry.job)}
        program = program._replace(environment=variables)
        keeper = ProcessKeeper(program, settings.processes, settings.alone, changed, prepare)
        stack.push_async_callback(asyncio.to_thread, keeper.close)
        check = stack.enter_context(contextlib.closing(Check(hooks.check, say, changed)))
        if hooks.metrics:
            stack.enter_context(_serve_metrics(hooks.metrics, files, keeper))
        herald = Herald(log, settings, hooks.on_event, say)
        parts = log, keeper, check, herald, network.send, say, Clock()
        launcher = Launcher(settings, me, entry, *parts)
        stack.callback(asyncio.create_task(network.serve(launcher.receive)).cancel)
        status = await launcher.run()
        keeper.stop()
        await herald.finish(launcher.end)
        if status == 0:
            for run in keeper.runs.values():
                hooks.release(run, not launcher.has_seat)
        return status


async def _patiently(request: Callable[[], Awaitable[T]], say: Callable[[str], None]) -> T:
    deadline, pause = time.monotonic() + _TO_JOIN, 0.5
    while True:
        try:
            return await request()
        except Outage as error:
            if time.monotonic() > deadline:
                raise
            say(f"cannot use the rendezvous directory, for now: {error}")
            await asyncio.sleep(pause := min(2 * pause, 30))


def _serve_metrics(
    address: tuple[str, int], files: RendezvousFiles, keeper: ProcessKeeper
) -> contextlib.AbstractContextManager[None]:
    from muster.launcher import _metrics

    reader, loop = StatusReader(files), asyncio.get_running_loop()

    def read() -> tuple[JobStatus, int]:
        job = asyncio.run_coroutine_threadsafe(reader.read(), loop).result(60)
        return job, keeper.marks().gauges.ram

    return _metrics.serving(address, read)


def _open_cache(
    stack: contextlib.AsyncExitStack,
    settings: Settings,
    files: RendezvousFiles,
    keys: Keys,
    say: Callable[[str], None],
) -> tuple[dict[str, str], Callable[[], object]]:
    """Returns the processes' variables, and what the keeper's thread calls before an attempt."""
    if settings.alone and not settings.restarts:
        return {}, lambda: None
    folder = tempfile.TemporaryDirectory(prefix="muster-cache-", ignore_cleanup_errors=True)
    path, loop = pathlib.Path(stack.enter_context(folder)), asyncio.get_running_loop()
    cache = CompilationCache(path, None if settings.alone else files, keys.secret, say)
    stack.push_async_callback(cache.finish)
    stack.callback(asyncio.create_task(cache.serve(settings.most)).cancel)
    variables = cache_variables(path, settings.processes * settings.most)
    return variables, lambda: asyncio.run_coroutine_threadsafe(cache.prepare(), loop).result()


def _forwarded_signals() -> list[int]:
    """Under nohup, SIGHUP stays ignored."""
    numbers = (*ENDING, signal.SIGUSR1, signal.SIGUSR2)
    return [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
