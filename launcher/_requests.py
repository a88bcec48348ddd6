"""`muster drain` and `muster restart`. Whoever can write to the rendezvous directory may ask.

A request holds for one term, so none can outlive its sender and surprise a later job.
"""

import asyncio
import time
from collections.abc import Callable

from muster.launcher._agreement import RendezvousFiles, RendezvousLog, StoredFiles
from muster.launcher._status import read_entries, summarise
from muster.runtime._internal import describe_hosts

_PERIOD = 0.25  # Seconds.


def ask_job(directory: str, host: str | None, say: Callable[[str], None]) -> str:
    """Drains a host, or with None restarts the job. Returns the outcome, once the job trains."""
    return asyncio.run(ask(StoredFiles(directory), host, say))


async def ask(files: RendezvousFiles, host: str | None, say: Callable[[str], None]) -> str:
    log, asked, said = RendezvousLog(files, None), -1, ""
    ((first, _),) = await read_entries(log, 1)
    while True:
        ((entry, details),) = entries = await read_entries(log, 1)
        beacons = await log.beacons(entry.index)
        status = summarise(entries, beacons, time.time())
        if entry.kind == "end" and asked >= 0 and status.state != "failed":
            return f"The job has ended{': ' * bool(entry.text)}{entry.text or '.'}"
        if entry.kind == "end" or entry.job != first.job or status.state == "silent":
            state = f"{status.state}{': ' * bool(status.message)}{status.message}"
            raise ValueError(f"No job is running in {files.root}. Its state is {state}")
        standbys = beacons[-1].standbys if beacons else details.standbys
        names = [*status.hosts, *(standby.name for standby in standbys)]
        if asked < 0 and host is not None and host not in names:
            raise ValueError(f"The job has no host {host!r}. It has {describe_hosts(names)}.")
        is_done = entry.generation > first.generation if host is None else host not in names
        has_stepped = beacons and (beacons[-1].marks.progressed or not details.stepped)
        if is_done and has_stepped and status.state == "running":
            step = "" if status.step is None else f", at step {status.step}"
            return f"The job is training on {len(status.hosts)} host(s){step}."
        if not is_done and asked != entry.index:
            await log.request(asked := entry.index, host)
        if status.message != said and (said := status.message):
            say(said)
        await asyncio.sleep(_PERIOD)
