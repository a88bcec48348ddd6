"""Ends the open managers at an exit or a crash. A forked child leaves its parent's alone."""

from muster.checkpointing._protocol._session import sessions
from muster.runtime import _internal as _runtime


@_runtime.on("crash", "managers")
def _start_abandoning(error: BaseException) -> None:
    for session in list(sessions):
        session.start_abandoning(error)


@_runtime.on("crash printed", "managers")
def _finish_abandoning(error: BaseException) -> None:
    for session in list(sessions):
        session.finish_abandoning(error, exiting=True)


@_runtime.on("exit", "managers")
def _on_exit() -> None:
    if crash := _runtime.uncaught_error():
        _start_abandoning(crash)
        return _finish_abandoning(crash)
    ending = list(sessions)
    for session in ending:
        session.leave()
    if ending:
        catcher = _runtime.SigtermCatcher()  # A preemption must not cut the last upload short.
        for session in ending:
            session.wait_if_ending_in(None)
        catcher.close()


@_runtime.on("forked", "managers")
def _in_child() -> None:
    if sessions:
        _runtime.skip_teardown()
