"""`--check`: the user's own test of this host."""

import asyncio
import concurrent.futures
import contextlib
import os
import signal
import tempfile
import threading
from collections.abc import Awaitable, Callable

from muster.launcher._processes import _family
from muster.launcher._records import CheckState

_AGAIN = 30.0  # Seconds between the checks of a host that stands aside.
_MOST_BYTES = 1 << 16  # Of the output, from its end.
_LONGEST_SUMMARY = 300

# Gives what went wrong, or "" if nothing did, and the lines that were printed.
Probe = Callable[[], Awaitable[tuple[str, list[str]]]]


class Check:
    """It runs when the launcher starts, when a leader asks, and for as long as it fails."""

    def __init__(
        self, probe: Probe | None, say: Callable[[str], None], changed: Callable[[], None]
    ) -> None:
        self._probe, self._say, self._changed = probe, say, changed
        self._task: asyncio.Task[None] | None = None
        self.state: CheckState = "due" if probe else "passed"
        self.summary = ""  # Of the last failure.
        self.start()

    def start(self) -> None:
        if self._probe and self.state == "due":
            self.state, self._task = "running", asyncio.create_task(self._run(self._probe))

    def expire(self) -> None:
        """An attempt has ended, and the last pass may be weeks old."""
        if self._probe and self.state == "passed":
            self.state = "due"

    async def _run(self, probe: Probe) -> None:
        while True:
            problem, lines = await probe()
            if not problem:
                break
            if self.state != "failed":
                self._say(f"this host stands aside, because its check {problem}.")
                for line in lines:
                    self._say(f"check: {line}")
            self.state, self.summary = (
                "failed",
                ": ".join([problem, *lines[-1:]])[:_LONGEST_SUMMARY],
            )
            self._changed()
            await asyncio.sleep(_AGAIN)
        if self.state == "failed":
            self._say("this host has passed its check.")
        self.state, self.summary = "passed", ""
        self._changed()

    def close(self) -> None:
        if self._task:
            self._task.cancel()


async def run_command(command: str, timeout: float, given: bytes = b"") -> tuple[str, list[str]]:
    """A `Probe`, for a shell command. Nothing that it starts outlives it."""
    try:
        with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as output:
            os.pwrite(source.fileno(), given, 0)
            child = _family.start(
                command, shell=True, stdin=source, stdout=output, stderr=output, process_group=0
            )
            _family.put_mark(child.pid, mark := _family.new_mark())
            ended = concurrent.futures.Future[int]()
            ended.set_running_or_notify_cancel()
            waiter = lambda: ended.set_result(_family.wait(child))  # noqa: E731
            threading.Thread(target=waiter, daemon=True).start()
            try:
                status = await asyncio.wait_for(asyncio.wrap_future(ended), timeout)
                problem = f"exited with status {status}" if status else ""
            except TimeoutError:
                problem = f"took more than {timeout:g} s"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                _family.kill_marked(mark)
            output.seek(max(0, output.seek(0, os.SEEK_END) - _MOST_BYTES))
            return problem, output.read().decode(errors="backslashreplace").splitlines()
    except OSError as error:
        return f"could not start: {error}", []
