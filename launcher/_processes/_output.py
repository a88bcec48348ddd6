"""The launcher's standard output and error. Trouble with them stops no process and no restart."""

import collections
import contextlib
import errno
import os
import select
import threading
import time
from collections.abc import Callable

from muster.runtime._internal import describe_size, printable

MOST_BYTES = 256 << 20  # That may wait for a reader, or for room on a disk.

_RETRY, _AT_EXIT = 0.25, 10.0  # Seconds. The latter is for a full disk.
_FOR_GOOD = errno.EPIPE, errno.EBADF, errno.ECONNRESET


class _Stream:
    """A thread writes it, so that a reader who stalls holds nobody up."""

    def __init__(self, descriptor: int, on_loss: Callable[[str], None]) -> None:
        self._descriptor, self._on_loss = descriptor, on_loss
        self._name = "standard output" if descriptor == 1 else "standard error"
        self._waiting, self._size = collections.deque[bytes](), 0
        self._changed = threading.Condition()
        self._dropped, self._is_gone, self._closed = 0, False, float("inf")
        self._is_terminal = os.isatty(descriptor)
        self.author: int | None = None  # The process whose line is unfinished.
        self.is_bar = False  # That line began with a carriage return.
        self._thread = threading.Thread(target=self._run, name="muster-output", daemon=True)
        self._thread.start()

    def write(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            if self._dropped or self._size + len(data) > MOST_BYTES:
                self._dropped += len(data)
            elif not self._is_gone:
                self._waiting.append(data)
                self._size += len(data)
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._size or self._dropped or self._is_closed)
                data, self._waiting = b"".join(self._waiting), collections.deque()
                dropped, self._dropped = self._dropped, 0
            if data and (why := self._send(data)):
                self._is_gone = True
                return self._on_loss(f"the rest of the {self._name} is lost: {why}.")
            with self._changed:
                self._size -= len(data)
            if dropped:
                self._send(b"\n")
                self._on_loss(f"{describe_size(dropped)} of {self._name} could not be written.")
            elif not data:
                return None

    @property
    def _is_closed(self) -> bool:
        return self._closed < float("inf")

    def _send(self, data: bytes) -> str | None:
        """Returns why it never can."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError as error:
                is_late = time.monotonic() > self._closed + _AT_EXIT
                if self._is_terminal or error.errno in _FOR_GOOD or is_late:
                    return error.strerror
                time.sleep(_RETRY)
        return None

    def close(self) -> None:
        with self._changed:
            self._closed = time.monotonic()
            self._changed.notify()
        self._thread.join()


class Console:
    """Any thread may write. `close` waits for a slow reader."""

    def __init__(self) -> None:
        self.on_loss: Callable[[str], None] = self.say
        self.is_interactive = os.isatty(0) or os.isatty(1)
        self._lock = threading.Lock()
        self._out = self._errors = _Stream(1, lambda text: self.on_loss(text))
        with contextlib.suppress(OSError):
            if not os.path.sameopenfile(1, 2):
                self._errors = _Stream(2, lambda text: self.on_loss(text))

    def say(self, news: str) -> None:
        self.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} muster: {printable(news)}\n")

    def write(self, lines: str) -> None:
        with self._lock:
            stream = self._errors
            stream.write("\n" * (stream.author is not None) + lines)
            stream.author = None

    def echo(self, process: int, piece: str) -> None:
        """A piece has a carriage return only at its start, and a line break only at its end."""
        with self._lock:
            stream, is_bar = self._out, piece[:1] == "\r" and piece != "\r\n"
            continues = stream.author == process
            # The processes' progress bars take turns on one line.
            breaks = not (stream.author is None or continues or (is_bar and stream.is_bar))
            label = "" if continues and not is_bar else f"[{process}] "
            stream.write("\n" * breaks + "\r" * is_bar + label + piece[is_bar:])
            stream.is_bar = is_bar or (continues and stream.is_bar)
            stream.author = None if piece.endswith("\n") else process

    def close(self) -> None:
        self.on_loss = self.say
        if self._out.author is not None:
            self._out.write("\n")
        self._out.close()
        self._errors.close()
