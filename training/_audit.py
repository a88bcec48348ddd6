"""Runs a step until two results agree, to catch a device that computes a wrong value silently."""

from typing import Any

from muster.checkpointing._internal import Supervisor
from muster.runtime import _internal as _runtime
from muster.training import _states

_MOST_RUNS, _MOST_NAMED = 5, 4

# The leaves in which the latest run differs from each earlier one, on one process.
_Differences = tuple[int, list[list[str]]]


class Auditor:
    def __init__(self, supervisor: Supervisor, every: int | None) -> None:
        self._supervisor, self._every = supervisor, every
        self._runs: list[dict[str, str]] = []
        self._is_deterministic = False  # Whether two runs of any step have agreed.

    def is_due(self, step: int) -> bool:
        return bool(self._every and (step + 1) % self._every == 0)

    def accepts(self, step: int, state: Any) -> bool:
        """Collective, after each run of an audited step. If False, the step must run again."""
        earlier, latest = self._runs, _states.checksums(state)
        self._runs = [*earlier, latest]
        if not earlier:
            return False
        own = [[n for n in latest if latest[n] != run.get(n)][:_MOST_NAMED] for run in earlier]
        ballot = (self._supervisor.index, own) if any(own) else None
        cast = [ballot for _, ballot in self._supervisor.vote("audit", ballot, _Differences)]
        # For each earlier run, the processes that differ, and in what.
        odd = [{p: runs[n] for p, runs in cast if runs[n]} for n in range(len(earlier))]
        if not all(odd):
            self._is_deterministic = True
            for differences in filter(None, odd):
                self._report(step, differences)
        elif len(self._runs) == 3 and not self._is_deterministic:
            self._every = None
            message = (
                f"Three runs of step {step} gave three results, so steps are not deterministic "
                f"here, and audits stop. They differ {_describe(odd[-1])}."
            )
            _runtime.announce("audits_stopped", message, step=step)
        elif len(self._runs) < _MOST_RUNS:
            return False
        else:
            blame(self._supervisor.size, step, list(odd[-1]))
            raise RuntimeError(
                f"No two of {_MOST_RUNS} runs of step {step} agree, although earlier steps were "
                f"deterministic. They differ {_describe(odd[-1])}. Look for a faulty device."
            )
        self._runs = []
        return True

    def _report(self, step: int, differences: dict[int, list[str]]) -> None:
        message = (
            f"An audit has caught a wrong result at step {step}, which was not kept. It differed "
            f"from two other runs {_describe(differences)}."
        )
        _runtime.announce("corrupted", message, step=step)
        blame(self._supervisor.size, step, list(differences))


def _describe(differences: dict[int, list[str]]) -> str:
    leaves = list(dict.fromkeys(name for names in differences.values() for name in names))
    return f"on {_runtime.describe_processes(differences)}, in {', '.join(leaves[:_MOST_NAMED])}"


def blame(size: int, step: int, processes: list[int]) -> None:
    """A collective spreads a wrong value, so this blames nobody if most processes have it."""
    for process in processes[:_MOST_NAMED] if 2 * len(processes) <= size else ():
        message = f"Process {process} has computed a wrong result at step {step}."
        _runtime.announce("blamed", message, step=step, process=process)
