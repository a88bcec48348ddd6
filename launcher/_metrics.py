"""`--metrics`: the job's status, for Prometheus. Every launcher serves all of it."""

import collections
import contextlib
import time
import typing
from collections.abc import Callable, Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from muster.launcher._records import CauseKind
from muster.launcher._status import JobStatus

_STATES = "waiting", "running", "restarting", "silent", "finished", "preempted", "failed"


def metrics_of(job: JobStatus, ram: int, now: float) -> Iterator[Metric]:
    local, stored = job.local_step or (None, None), job.persistent_step or (None, None)

    def age(since: float | None) -> float | None:
        return since and max(0, now - since)

    gauges = {
        "step": (job.step, "The latest step."),
        "local_step": (local[0], "The newest step in the hosts' RAM."),
        "local_step_age_seconds": (age(local[1]), "Since that step was saved."),
        "persistent_step": (stored[0], "The newest step in the store."),
        "persistent_step_age_seconds": (age(stored[1]), "Since that step was saved."),
        "progress_age_seconds": (age(job.progressed or job.started), "Since the last new step."),
        "goodput_ratio": (job.useful_share, "The share of the time that went into new steps."),
        "hosts": (len(job.hosts), "Hosts that have a seat."),
        "standbys": (len(job.standbys), "Hosts that stand by."),
        "stragglers": (len(job.stragglers), "Processes that hold the others up."),
        "skipped_batches": (job.skipped_batches, "Batches that the run has skipped."),
        "local_tier_bytes": (ram, "The RAM that checkpoints take on this host."),
    }
    for name, (value, text) in gauges.items():
        if value is not None:
            yield GaugeMetricFamily(f"muster_{name}", text, value)
    yield CounterMetricFamily(
        "muster_save_blocked_seconds", "For which saves have held training up.", job.saving_seconds
    )
    state = GaugeMetricFamily("muster_state", "1 for the job's state.", labels=["state"])
    for name in _STATES:
        state.add_metric([name], name == job.state)
    restarts = CounterMetricFamily("muster_restarts", "Restarts of the job.", labels=["cause"])
    counts = collections.Counter(restart.kind for restart in job.restarts)
    for cause in typing.get_args(CauseKind):
        restarts.add_metric([cause], counts[cause])
    yield from (state, restarts)


class _JobCollector(Collector):
    def __init__(self, read: Callable[[], tuple[JobStatus, int]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        return metrics_of(*self._read(), time.time())


@contextlib.contextmanager
def serving(address: tuple[str, int], read: Callable[[], tuple[JobStatus, int]]) -> Iterator[None]:
    """`read` is called from another thread. It gives the status and this host's bytes of RAM."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(_JobCollector(read))
    try:
        server, _ = prometheus_client.start_http_server(address[1], address[0], registry)
    except OSError as error:
        raise ValueError(
            f"--metrics cannot listen on port {address[1]} of {address[0]}: {error}. Give a free "
            "port, and an address of this host."
        ) from error
    with server:
        try:
            yield
        finally:
            server.shutdown()
