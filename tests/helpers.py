"""What tests of several packages share."""

import contextlib
import logging
import os
import pathlib
import runpy
import shutil
import subprocess
import sys
import textwrap
import time
from unittest import mock

import psutil
import pytest

from muster.launcher._internal import LocalJob
from muster.runtime import _rendezvous

ROOT = pathlib.Path(__file__).parent.parent
MUSTER = [sys.executable, "-m", "muster.cli"]
STRONG_SECRET = "0123456789abcdefghijklmnopqrstuv"
ONE_DEVICE = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
WITH_TESTS = {"PYTHONPATH": str(ROOT)}  # For a script that imports from `tests`.
SOAK = bool(os.environ.get("MUSTER_TEST_SOAK"))  # `make soak` sets it. Sweeps then skip nothing.


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


@contextlib.contextmanager
def logs(level=logging.WARNING):
    """The messages that Muster logs meanwhile, from any thread."""
    messages = []
    handler = logging.Handler(level)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("absl")
    before = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


def free_port():
    with _rendezvous.reserve("127.0.0.1") as address:
        return int(address.split(":")[1])


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_script(directory, source):
    path = directory / "script.py"
    path.write_text(textwrap.dedent(source))
    return path


def command(*arguments, timeout=180, **environment):
    return subprocess.run(
        [*map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        env={**os.environ, **ONE_DEVICE, **environment},
    )


def muster_here(*arguments):
    """Runs the `muster` command in this process, and returns its exit status."""
    with (
        mock.patch.object(sys, "argv", ["muster", *map(str, arguments)]),
        pytest.raises(SystemExit) as ending,
    ):
        runpy.run_module("muster.cli", run_name="__main__")
    return ending.value.code


def run_to_the_end(script, processes, *arguments, timeout=90, **environment):
    """Lets every process end by itself, unlike a launcher. Returns each one's status and output."""
    lines = [[] for _ in range(processes)]
    with LocalJob(
        [str(script), *map(str, arguments)],
        processes,
        lambda process, line: lines[process].append(line),
        {**ONE_DEVICE, **environment},
    ) as job:
        statuses = [child.wait(timeout) for child in job._children]
    return statuses, ["\n".join(own) for own in lines]


@contextlib.contextmanager
def unsupervised(script, processes, *arguments, **environment):
    """Starts plain `python` processes, as another launcher would. Each has its `.log` file."""
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(_rendezvous.reserve("127.0.0.1"))
        shared = os.environ | ONE_DEVICE | {"JAX_COORDINATOR_ADDRESS": address} | environment
        children = []
        for rank in range(processes):
            log = script.with_name(f"log-{rank}")
            child = subprocess.Popen(
                [sys.executable, "-u", script, *arguments],
                env=shared | {"RANK": str(rank), "WORLD_SIZE": str(processes)},
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(stack.enter_context(child).kill)
            child.log = log
            children.append(child)
        yield children


def need(available, what):
    """Skips visibly where something is missing, but fails in CI, which installs everything."""
    if not available:
        (pytest.fail if os.environ.get("MUSTER_REQUIRE_ALL") else pytest.skip)(f"needs {what}")


def tool(name):
    found = shutil.which(name, path=f"{os.environ.get('MUSTER_TOOLS', '')}:{os.environ['PATH']}")
    need(found, f"{name}, as .ci/run installs it")
    return found


@contextlib.contextmanager
def running(*arguments, **how):
    with subprocess.Popen([*map(str, arguments)], **{"stdin": subprocess.DEVNULL} | how) as child:
        try:
            yield child
        finally:
            child.kill()
