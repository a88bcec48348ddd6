"""Host-to-host transfers over TCP. See "Trust model" in docs/architecture.md.

Both ends first prove that they hold the job's secret. Then a request is a JSON message, and its
reply is a JSON message followed by raw bytes, which go from file to socket to destination with no
copy in between.
"""

import contextlib
import hmac
import json
import os
import secrets
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from muster.barrier import _internal as _barrier
from muster.checkpointing import _base
from muster.checkpointing._base import Damage, Silent, Unreachable
from muster.checkpointing._local import fill_buffers
from muster.runtime._internal import describe_error

LARGEST_MESSAGE = 1 << 20
MOST_STRANGERS = 256  # Connections before their handshake. Beyond this, the oldest is closed.
HANDSHAKE_SECONDS = 10.0

_NONCE = _PROOF = 32
_ATTEMPTS = 3
_BROKEN = (OSError, EOFError, ValueError, RecursionError)  # What ends a served connection.

Address = tuple[str, int]
T = TypeVar("T")


class _Preamble(msgspec.Struct):
    """The message that opens a reply."""

    text: str  # The name of what follows, or the error.
    size: int = 0
    failed: bool = False
    damage: bool = False  # Whether the error proves the data absent or wrong.


class Reply(NamedTuple):
    """Some `data`, and then `spans` (descriptor, offset, size) of open files."""

    name: str
    data: bytes = b""
    spans: Sequence[tuple[int, int, int]] = ()
    done: Callable[[], object] = lambda: None  # Called once it has been sent, or has failed.


def _receive_into(connection: socket.socket, buffers: list[memoryview]) -> None:
    fill_buffers(lambda some: connection.recvmsg_into(some, 0, socket.MSG_WAITALL)[0], buffers)


def _receive(connection: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    _receive_into(connection, [memoryview(data)])
    return bytes(data)


def _send_message(connection: socket.socket, message: Any, data: bytes = b"") -> None:
    encoded = _base.dump_json(message)
    connection.sendall(struct.pack(">I", len(encoded)) + encoded + data)


def _receive_message(connection: socket.socket) -> Any:
    (size,) = struct.unpack(">I", _receive(connection, 4))
    if size > LARGEST_MESSAGE:
        raise ValueError(f"a message claims {size} bytes")
    return json.loads(_receive(connection, size))


def _configure(connection: socket.socket, option: int, stall: float) -> None:
    """Leaves the timeout to the kernel, so that one call can move a whole batch."""
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    limit = struct.pack("ll", *divmod(max(1, int(stall * 1e6)), 10**6))
    for direction in {option, socket.SO_SNDTIMEO}:
        connection.setsockopt(socket.SOL_SOCKET, direction, limit)


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


class _Stranger(NamedTuple):
    nonce: bytes
    received: bytearray
    deadline: float


class Server:
    def __init__(
        self, host: str, secret: bytes, stall: float, answer: Callable[[Any], Reply]
    ) -> None:
        self._secret, self._stall, self._answer = secret, stall, answer
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=4096)
        self._listener.setblocking(False)
        self.address: Address = self._listener.getsockname()[:2]
        self._wake, self._woken = socket.socketpair()
        self._strangers: dict[socket.socket, _Stranger] = {}
        self._admitted: set[socket.socket] = set()
        self._selector = selectors.DefaultSelector()
        self._thread = _barrier.start_thread(self._admit, "server")

    def _admit(self) -> None:
        """Does all handshakes on one thread, so that a stranger costs only a descriptor."""
        with self._selector as selector, self._listener, self._woken:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while True:
                ready: list[Any] = [
                    k.fileobj for k, _ in selector.select(1 if self._strangers else None)
                ]
                if self._woken in ready:
                    break
                for connection in ready:
                    if connection in self._strangers:
                        self._hear(connection)
                    elif connection is not self._listener:
                        self._serve_once(connection)
                if self._listener in ready:
                    self._greet()
                for connection, stranger in list(self._strangers.items()):
                    if (
                        len(self._strangers) > MOST_STRANGERS
                        or time.monotonic() > stranger.deadline
                    ):
                        self._forget(connection).close()
            for key in list(selector.get_map().values()):
                watched: Any = key.fileobj
                _interrupt(watched)
                watched.close()

    def _greet(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            time.sleep(0.01)  # Out of descriptors, perhaps.
            return
        connection.setblocking(False)
        nonce = secrets.token_bytes(_NONCE)
        self._strangers[connection] = _Stranger(
            nonce, bytearray(), time.monotonic() + HANDSHAKE_SECONDS
        )
        self._selector.register(connection, selectors.EVENT_READ)
        with contextlib.suppress(OSError):
            connection.send(nonce)

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._strangers[connection]
        return connection

    def _hear(self, connection: socket.socket) -> None:
        nonce, received, _ = self._strangers[connection]
        data = b""
        with contextlib.suppress(OSError):
            data = connection.recv(_NONCE + _PROOF - len(received))
        received += data
        if data and len(received) < _NONCE + _PROOF:
            return
        self._forget(connection)
        nonces = nonce + bytes(received[:_NONCE])
        if hmac.compare_digest(received[_NONCE:], _proof(self._secret, b"client", nonces)):
            self._welcome(connection, nonces)
        else:
            connection.close()

    def _welcome(self, connection: socket.socket, nonces: bytes) -> None:
        self._admitted.add(connection)
        try:
            _configure(connection, socket.SO_SNDTIMEO, self._stall)
            connection.sendall(_proof(self._secret, b"server", nonces))
            _barrier.start_thread(lambda: self._serve(connection), "transfer")
        except OSError:
            self._dismiss(connection)
        except RuntimeError:  # Python 3.12 starts no thread while it exits, so this one serves.
            _configure(connection, socket.SO_RCVTIMEO, self._stall)
            self._selector.register(connection, selectors.EVENT_READ)

    def _serve(self, connection: socket.socket) -> None:
        try:
            with contextlib.suppress(*_BROKEN):
                while True:
                    self._reply(connection, _receive_message(connection))
        finally:
            self._dismiss(connection)

    def _serve_once(self, connection: socket.socket) -> None:
        try:
            self._reply(connection, _receive_message(connection))
        except _BROKEN:
            self._selector.unregister(connection)
            self._dismiss(connection)

    def _dismiss(self, connection: socket.socket) -> None:
        self._admitted.discard(connection)
        _interrupt(connection)
        connection.close()

    def _reply(self, connection: socket.socket, request: Any) -> None:
        try:
            name, data, spans, done = self._answer(request)
        except Exception as error:
            failure = _Preamble(str(error)[:2000], failed=True, damage=isinstance(error, Damage))
            return _send_message(connection, failure)
        try:
            size = len(data) + sum(count for _, _, count in spans)
            _send_message(connection, _Preamble(name, size), data)
            for descriptor, offset, count in spans:
                while count:
                    if not (sent := os.sendfile(connection.fileno(), descriptor, offset, count)):
                        raise EOFError
                    offset, count = offset + sent, count - sent
        finally:
            done()

    def close(self) -> None:
        _interrupt(self._wake)
        self._wake.close()
        if self._thread is not threading.current_thread():
            self._thread.join()
        for connection in list(self._admitted):
            _interrupt(connection)


def _interrupt(connection: socket.socket) -> None:
    """Ends a connection. Closing it is not enough while a forked child has it open too."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Client:
    """Requests to one peer. Safe in several threads, each of which gets its own connection."""

    def __init__(self, who: str, address: Address, secret: bytes, stall: float) -> None:
        self._who = f"{who} at {address[0]}:{address[1]}"
        self._address, self._secret, self._stall = address, secret, stall
        self._idle: list[socket.socket] = []
        self._busy: set[socket.socket] = set()

    def fetch(self, request: Any, kind: type[T]) -> T:
        """Asks for a record."""
        record = bytearray()

        def buffers(size: int) -> list[memoryview]:
            nonlocal record
            if not 0 <= size <= _base.LARGEST_RECORD:
                raise ValueError(f"a record claims {size} bytes")
            record = bytearray(size)
            return [memoryview(record)]

        name = self._request(request, buffers)
        return _base.decode_record(bytes(record), name, kind)

    def stream(self, request: Any, buffers: list[memoryview]) -> str:
        """Asks for as many bytes as `buffers` hold, and returns the name of their file."""

        def checked(size: int) -> list[memoryview]:
            if size != sum(map(len, buffers)):
                raise ValueError(f"a reply claims {size} bytes")
            return buffers

        return self._request(request, checked)

    def _request(self, request: Any, buffers: Callable[[int], list[memoryview]]) -> str:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                with self._connection() as connection:
                    _send_message(connection, request)
                    reply = msgspec.convert(_receive_message(connection), _Preamble)
                    if not reply.failed:
                        _receive_into(connection, buffers(reply.size))
                break
            except (BlockingIOError, TimeoutError):
                raise Silent(f"{self._who} sent nothing for {self._stall:g} s") from None
            except (OSError, EOFError, ValueError) as error:
                # Try again: a kept connection may be stale, or a busy server may have closed ours.
                if attempt == _ATTEMPTS:
                    raise Unreachable(f"{self._who} failed: {describe_error(error)}") from error
        if reply.failed:
            raise (Damage if reply.damage else Unreachable)(f"{reply.text}, on {self._who}")
        return f"{reply.text}, on {self._who},"

    @contextlib.contextmanager
    def _connection(self) -> Iterator[socket.socket]:
        try:
            connection, fresh = self._idle.pop(), False
        except IndexError:
            connection, fresh = socket.create_connection(self._address, self._stall), True
        self._busy.add(connection)
        try:
            if fresh:
                self._shake_hands(connection)
            yield connection
        except BaseException:
            connection.close()
            raise
        finally:
            self._busy.discard(connection)
        self._idle.append(connection)

    def _shake_hands(self, connection: socket.socket) -> None:
        _configure(connection, socket.SO_RCVTIMEO, self._stall)
        own = secrets.token_bytes(_NONCE)
        nonces = _receive(connection, _NONCE) + own
        connection.sendall(own + _proof(self._secret, b"client", nonces))
        expected = _proof(self._secret, b"server", nonces)
        if not hmac.compare_digest(_receive(connection, _PROOF), expected):
            raise ValueError("it does not hold the job's secret")

    def close(self) -> None:
        """Drops the connections. A later request opens a new one."""
        for connection in list(self._busy):
            _interrupt(connection)
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            while True:
                connection = self._idle.pop()
                _interrupt(connection)
                connection.close()
