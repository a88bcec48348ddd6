"""A process's own side of its monitor: starting it, telling it what happens, and obeying it."""

import contextlib
import faulthandler
import functools
import json
import os
import pathlib
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from muster.runtime import _identity, _jax, _lifecycle, _monitor, _rendezvous, _tls
from muster.runtime._lifecycle import is_interactive
from muster.runtime._link import launcher
from muster.runtime._sampler import Sampler
from muster.runtime._text import describe_error

_KEY = "muster/monitor"
_POLL = 0.1
_FOR_HUB = 5.0  # Seconds that `initialize` waits for process 0's monitor. Later, a thread does.
_LONGEST_ERROR = 500
# It forks, so that a script which waits for all its children, or kills them, does not meet it.
# It then imports the monitor's files without `runtime/__init__.py`, which would import JAX.
_PROGRAM = """
import os, sys, types
if os.fork():
    os._exit(0)
for name in ("muster", "muster.runtime"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [sys.argv[1]]
from muster.runtime._monitor._main import main
main()
"""
_BLOCKED = signal.valid_signals() - {signal.SIGTSTP}  # Launchers signal whole process groups.

_launcher = launcher()
_page = _launcher.page if _launcher else _monitor.new_page()
progress_page = _monitor.ProgressPage.of(_page)
_lock = threading.RLock()
_link: "_Link | None" = None
_parents_service: _jax.Coordinator | None = None
_holds: dict[str, set[object]] = {"pauses": set(), "last_uploads": set()}


class _Link:
    def __init__(self) -> None:
        self.fails_fast = False
        self.bind = ""  # Where a hub would listen. Empty means everywhere.
        self._joined: _jax.Coordinator | None = None
        self._seen: tuple[int, float] = (0, 0.0)  # The last error that a manager saw, and when.
        self._crashed = self._finished = False
        self._outermost = [None, *_main_frames()][-1]
        self._socket, theirs = socket.socketpair()
        stacks = _tls.memory_file()
        faulthandler.register(_monitor.STACK_SIGNAL, stacks, all_threads=False)
        passed = [theirs.fileno(), _page, stacks, *([_launcher.reports] if _launcher else [])]
        numbers = [theirs.fileno(), os.getpid(), _page, stacks, passed[3] if _launcher else -1]
        command = [sys.executable, "-I", "-S", "-c", _PROGRAM, pathlib.Path(__file__).parent]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        try:
            subprocess.run(
                [*map(str, [*command, *numbers])],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=passed,
            )
            threading.Thread(target=self._listen, name="muster-monitor", daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def _send(self, kind: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            line = json.dumps({"kind": kind, **fields}).encode() + b"\n"
            self._socket.sendall(line, socket.MSG_NOSIGNAL)

    def _listen(self) -> None:
        news = select.poll()
        news.register(self._socket, select.POLLIN)
        sampler, unread = Sampler(progress_page), b""
        while True:
            progress_page.awake = time.monotonic()
            if news.poll(sampler.pause() * 1000):
                if not (data := self._socket.recv(4096)):
                    return
                *lines, unread = (unread + data).split(b"\n")
                for message in map(json.loads, lines):
                    if message.pop("kind") == "event":
                        record_event(message)
            elif self._joined and (batch := sampler.sample(self._joined.size)):
                self._send("samples", value=batch)
            if progress_page.exit_status:
                _lifecycle.exit_now(progress_page.exit_status)
            # A job that lacks a process cannot agree on a step to stop at.
            _lifecycle.let_sigterm_end(bool(progress_page.incomplete))
            if _lock.acquire(blocking=False):
                try:
                    self.follow_job(0)
                    self._look_for_crash()
                finally:
                    _lock.release()

    def follow_job(self, patience: float) -> None:
        """Joins the other monitors once there is a job, and leaves them when it is shut down."""
        service = _jax.coordinator() if _jax.is_connected() else None
        if self._finished or (service and service is _parents_service):
            return
        if service is self._joined:
            with contextlib.suppress(_jax.ServiceError, ValueError):
                if service:
                    _identity.enrol(service).certify_others()  # Some may have come late.
            return
        if self._joined:
            self._joined = None
            self._send("leave")
        if service and service.size > 1:
            # A manager raises what is wrong with the identity, since it cannot do without one.
            with contextlib.suppress(_jax.ServiceError, ValueError):
                self._join(service, patience)

    def _join(self, service: _jax.Coordinator, patience: float) -> None:
        address, enrolment = (
            service.address.rpartition(":")[0].strip("[]"),
            _identity.enrol(service),
        )
        if not (identity := enrolment.identity(patience)):
            return
        if service.service_id == 0:
            direct = ""  # A Kubernetes Service or a NAT forwards only the coordinator's own port.
            with contextlib.suppress(OSError):
                direct = "" if _rendezvous.is_own(address) else _rendezvous.route_to(address)
            address, progress_page.port = self.bind or "127.0.0.1", 0
            self._send("host", size=service.size, identity=identity, bind=self.bind)
            deadline = time.monotonic() + 60
            while not progress_page.port and time.monotonic() < deadline:
                time.sleep(0.002)
            hub = {"port": progress_page.port, "host": socket.gethostname()}
            service.set(_KEY, json.dumps(hub | {"direct": direct}).encode())
            deadline = time.monotonic() + min(patience, _POLL)  # After that, the thread signs.
            while not enrolment.certify_others() and time.monotonic() < deadline:
                time.sleep(0.002)
        elif found := service.get(_KEY, patience):
            hub = json.loads(found)
            address = hub.pop("direct") or address
        else:
            return
        survives = bool(_jax.option("jax_enable_recoverability")) or not self.fails_fast
        place = {"process": service.service_id, "size": service.size, "address": address}
        self._send("join", survives=survives, identity=identity, **place, **hub)
        self._joined = service

    def note_error(self, error: BaseException, uncaught: bool) -> None:
        if self._joined and self.fails_fast:
            if self._seen[0] != id(error):
                self._seen = id(error), time.monotonic()
            text = f"raised {describe_error(error)[:_LONGEST_ERROR]}"
            self._send("error", text=text, uncaught=uncaught, age=time.monotonic() - self._seen[1])

    def _look_for_crash(self, error: BaseException | None = None) -> None:
        """Not through `sys.excepthook`, which many libraries replace."""
        error = _launcher.crash if _launcher else error
        frames = getattr(sys, "last_traceback", None)
        if frames and frames.tb_frame is self._outermost:
            error = getattr(sys, "last_value", None)
        if error and not self._crashed and not is_interactive() and not _is_debugging():
            self._crashed = True
            if self._joined and self.fails_fast:
                _lifecycle.let_sighup_end()
            self.note_error(error, uncaught=True)

    def finish(self, error: BaseException | None) -> None:
        with _lock:
            self._look_for_crash(None if isinstance(error, SystemExit) else error)
            self._finished = True
            if not self._crashed:
                self._send("finish")


def record_event(fields: Mapping[str, Any]) -> None:
    """Gives an event to the listeners of `jax.monitoring`, whose errors must not end the job."""
    details = {name: value for name, value in fields.items() if name != "event"}
    with contextlib.suppress(Exception):
        jax.monitoring.record_event(f"/muster/events/{fields['event']}", **details)


def _main_frames() -> Iterator[types.FrameType]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        yield frame
        frame = frame.f_back


def _is_debugging() -> bool:
    """Whether an exception hook has opened a debugger."""
    return any(frame.f_globals.get("__name__") == "pdb" for frame in _main_frames())


def start_monitor() -> None:
    """Starts this process's monitor, unless it has one."""
    global _link
    with _lock:
        if not _link:
            _link = _Link()
            _lifecycle.cover_worker(os.getpid())


def start_monitor_for_launcher() -> None:
    if _launcher and _launcher.is_watched:
        start_monitor()


@contextlib.contextmanager
def failing_fast(bind: str) -> Iterator[bool]:
    """Around the start of JAX's distributed system. Afterwards, one failure ends every process."""
    if os.environ.get("MUSTER_FAIL_FAST", "").strip() != "0":
        start_monitor()
        assert _link
        _link.fails_fast = True
    if link := _link:
        link.bind = bind
    yield bool(link and link.fails_fast)
    if link:
        with _lock:
            link.follow_job(_FOR_HUB)


def note_error(error: BaseException) -> None:
    """Says that an error is on its way up, before it makes the other processes fail too."""
    if _link:
        _link.note_error(error, uncaught=False)


def _hold(kind: str, holder: object, held: bool) -> None:
    (_holds[kind].add if held else _holds[kind].discard)(holder)
    # No lock, since a finaliser may call this at any point. The last thread to write is right.
    while getattr(progress_page, kind) != len(_holds[kind]):
        setattr(progress_page, kind, len(_holds[kind]))


@contextlib.contextmanager
def _holding(kind: str) -> Iterator[None]:
    holder = object()
    try:
        _hold(kind, holder, True)
        yield
    finally:
        _hold(kind, holder, False)


# Around a call of Muster's that has a timeout of its own, and so is no hang.
watchdog_paused = functools.partial(_holding, "pauses")
# Around a last upload. Neither the monitor nor a launcher ends the process if another one fails.
kept_alive = functools.partial(_holding, "last_uploads")
keep_alive = functools.partial(_hold, "last_uploads")  # The same, for a holder that has no block.


@contextlib.contextmanager
def restoring() -> Iterator[Callable[[int], None]]:
    """Times the restore that starts an attempt, for `muster status`. Pass the step to the value."""
    first = not progress_page.progressed

    def note_step(step: int) -> None:
        if first:
            progress_page.step = progress_page.restored_step = step

    if first:
        progress_page.restoring = progress_page.restoring or time.monotonic()
        progress_page.compiling_first = progress_page.compiling
    with watchdog_paused():
        yield note_step
    if first:
        progress_page.restored = time.monotonic()


def _note_compile(event: str, duration_secs: float, **_: str | int) -> None:
    if event == "/jax/core/compile/backend_compile_duration":
        progress_page.compiling += duration_secs


if _launcher:  # For `muster status`.
    jax.monitoring.register_event_duration_secs_listener(_note_compile)


@_lifecycle.on("exit", "monitor")
def _on_exit() -> None:
    if _link:
        _link.finish(sys.exception())


@_lifecycle.on("forked", "monitor")
def _in_child() -> None:
    """A forked child is a process of its own, with no part in its parent's job."""
    global _launcher, _link, _lock, _page, _parents_service
    _launcher, _link, _lock, _page = None, None, threading.RLock(), _monitor.new_page()
    _parents_service = _jax.coordinator()
    progress_page.move_to(_page)
    for holders in _holds.values():
        holders.clear()
