"""What the tests of real launchers share."""

import concurrent.futures
import pathlib
import sys

from tests.helpers import command

JOB = [sys.executable, pathlib.Path(__file__).with_name("job.py")]
OPEN_MPI = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]


def ranks_that_met(result, launcher, name):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.count(f"started=True {launcher} ['{name}', '{name}']")


def two_jobs_at_once(launch, launcher, **environment):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = pool.map(lambda name: command(*launch, name, **environment), "ab")
    for name, result in zip("ab", results, strict=True):
        assert ranks_that_met(result, launcher, name) == 2
