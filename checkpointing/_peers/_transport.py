"""Host-to-host transfers over TCP. See "Trust model" in docs/architecture.md.

Both ends first prove by TLS that they belong to the job. Then a request is a JSON message, and its
reply is a JSON message followed by raw bytes. A connection that needs no encryption leaves TLS
after the handshake, and its bytes go from file to socket to destination with no copy in between.
"""

import contextlib
import ipaddress
import json
import os
import select
import selectors
import socket
import ssl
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
from muster.runtime._internal import Identity, describe_error, tls_context

LARGEST_MESSAGE = 1 << 20
MOST_STRANGERS = 256  # Connections before their handshake. Beyond this, the oldest is closed.
HANDSHAKE_SECONDS = 10.0

_CHUNK = 256 << 10  # Bytes of a file that are encrypted while they are still in the cache.
_ATTEMPTS = 3
_BROKEN = (OSError, EOFError, ValueError, RecursionError)  # What ends a served connection.

Address = tuple[str, int]
T = TypeVar("T")


class Pass(NamedTuple):
    """What admits a process to the servers of one manager."""

    identity: Identity
    manager: str  # Its id. An address may be used again by a later one.
    encrypt: bool = True

    def may_skip_encryption(self, connection: socket.socket) -> bool:
        """Bytes between two addresses that are equal, or loopback, never leave the machine."""
        own, other = connection.getsockname()[0], connection.getpeername()[0]
        return not self.encrypt or own == other or ipaddress.ip_address(other).is_loopback


class _Preamble(msgspec.Struct):
    """The message that opens a reply."""

    text: str  # The name of what follows, or the error.
    size: int = 0
    failed: bool = False
    damage: bool = False  # Whether the error proves the data absent or wrong.


class Reply(NamedTuple):
    """Some `data`, and then `spans` (descriptor, offset, size) of open files."""

    name: str
    data: bytes | bytearray = b""
    spans: Sequence[tuple[int, int, int]] = ()
    done: Callable[[], object] = lambda: None  # Called once it has been sent, or has failed.


def _receive_into(connection: socket.socket, buffers: list[memoryview]) -> None:
    if not isinstance(connection, ssl.SSLSocket):
        flags = socket.MSG_WAITALL
        return fill_buffers(lambda some: connection.recvmsg_into(some, 0, flags)[0], buffers)
    for buffer in buffers:  # TLS gives one record of 16 KiB at a time.
        while size := len(buffer):
            if not (count := connection.recv_into(buffer, size)):
                raise EOFError("the data ended early")
            buffer = buffer[count:]


def _send_span(connection: socket.socket, descriptor: int, offset: int, count: int) -> None:
    is_encrypted = isinstance(connection, ssl.SSLSocket)
    chunk = memoryview(bytearray(min(count, _CHUNK) * is_encrypted))
    while count:
        if is_encrypted:
            sent = os.preadv(descriptor, [chunk[:count]], offset)
            connection.sendall(chunk[:sent])
        else:
            sent = os.sendfile(connection.fileno(), descriptor, offset, count)
        if not sent:
            raise EOFError
        offset, count = offset + sent, count - sent


def _receive(connection: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    _receive_into(connection, [memoryview(data)])
    return bytes(data)


def _send_message(connection: socket.socket, message: Any, data: bytes | bytearray = b"") -> None:
    encoded = _base.dump_json(message)
    connection.sendall(struct.pack(">I", len(encoded)) + encoded + data)


def _receive_message(connection: socket.socket) -> Any:
    (size,) = struct.unpack(">I", _receive(connection, 4))
    if size > LARGEST_MESSAGE:
        raise ValueError(f"a message claims {size} bytes")
    return json.loads(_receive(connection, size))


def _after_handshake(connection: ssl.SSLSocket, is_plain: bool, stall: float) -> socket.socket:
    """A plain one leaves its timeout to the kernel, so that one call can move a whole batch."""
    if not is_plain:
        return connection
    plain = socket.socket(fileno=connection.detach())
    plain.settimeout(None)
    limit = struct.pack("ll", *divmod(max(1, int(stall * 1e6)), 10**6))
    for direction in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
        plain.setsockopt(socket.SOL_SOCKET, direction, limit)
    return plain


def _await_request(connection: socket.socket) -> None:
    """With no timeout, since a client keeps its connection for the next save."""
    if not (isinstance(connection, ssl.SSLSocket) and connection.pending()):
        news = select.poll()
        news.register(connection, select.POLLIN)
        news.poll()


class Server:
    def __init__(self, host: str, own: Pass, stall: float, answer: Callable[[Any], Reply]) -> None:
        self._pass, self._stall, self._answer = own, stall, answer
        self._tls = tls_context(own.identity, is_server=True)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=4096)
        self._listener.setblocking(False)
        self.address: Address = self._listener.getsockname()[:2]
        self._wake, self._woken = socket.socketpair()
        self._strangers: dict[ssl.SSLSocket, float] = {}  # With the deadline of each.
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
                for connection, deadline in list(self._strangers.items()):
                    if len(self._strangers) > MOST_STRANGERS or time.monotonic() > deadline:
                        self._forget(connection).close()
            for key in list(selector.get_map().values()):
                watched: Any = key.fileobj
                _interrupt(watched)
                watched.close()

    def _greet(self) -> None:
        try:
            accepted, _ = self._listener.accept()
            accepted.setblocking(False)
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = self._tls.wrap_socket(accepted, True, do_handshake_on_connect=False)
        except OSError:
            time.sleep(0.01)  # Out of descriptors, perhaps.
            return
        self._strangers[connection] = time.monotonic() + HANDSHAKE_SECONDS
        self._selector.register(connection, selectors.EVENT_READ)

    def _forget(self, connection: ssl.SSLSocket) -> ssl.SSLSocket:
        self._selector.unregister(connection)
        del self._strangers[connection]
        return connection

    def _hear(self, connection: ssl.SSLSocket) -> None:
        """Goes on with a handshake, which ends with one record in which the client says hello."""
        try:
            connection.do_handshake()
            manager, is_plain = json.loads(connection.recv(256))
            if manager != self._pass.manager:
                return self._forget(connection).close()
            is_plain = bool(is_plain) and self._pass.may_skip_encryption(connection)
            connection.settimeout(self._stall)
            _send_message(connection, is_plain)
        except ssl.SSLWantReadError:
            return
        except _BROKEN:
            return self._forget(connection).close()
        admitted = _after_handshake(self._forget(connection), is_plain, self._stall)
        self._admitted.add(admitted)
        try:
            _barrier.start_thread(lambda: self._serve(admitted), "transfer")
        except RuntimeError:  # Python 3.12 starts no thread while it exits, so this one serves.
            self._selector.register(admitted, selectors.EVENT_READ)

    def _serve(self, connection: socket.socket) -> None:
        try:
            with contextlib.suppress(*_BROKEN):
                while True:
                    _await_request(connection)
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
            for span in spans:
                _send_span(connection, *span)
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
        # Not a TLS socket's own method, after which another thread would send in the clear.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class Client:
    """Requests to one peer. Safe in several threads, each of which gets its own connection."""

    def __init__(self, who: str, address: Address, own: Pass, stall: float) -> None:
        self._who = f"{who} at {address[0]}:{address[1]}"
        self._address, self._pass, self._stall = address, own, stall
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
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        with self._using(connection):
            yield connection
        self._idle.append(connection)

    @contextlib.contextmanager
    def _using(self, connection: socket.socket) -> Iterator[None]:
        self._busy.add(connection)
        try:
            yield
        except BaseException:
            connection.close()
            raise
        finally:
            self._busy.discard(connection)

    def _connect(self) -> socket.socket:
        opened = socket.create_connection(self._address, self._stall)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tls = tls_context(self._pass.identity, is_server=False)
        with self._using(connection := tls.wrap_socket(opened, do_handshake_on_connect=False)):
            try:
                connection.do_handshake()
            except ssl.SSLCertVerificationError as error:
                raise ValueError(
                    "its certificate is not of this job. If you set MUSTER_SECRET, give every "
                    "process the same"
                ) from error
            is_plain = self._pass.may_skip_encryption(connection)
            connection.sendall(_base.dump_json([self._pass.manager, is_plain]))
            is_plain &= _receive_message(connection) is True
        return _after_handshake(connection, is_plain, self._stall)

    def close(self) -> None:
        """Drops the connections. A later request opens a new one."""
        for connection in list(self._busy):
            _interrupt(connection)
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            while True:
                connection = self._idle.pop()
                _interrupt(connection)
                connection.close()
