"""Encrypted datagrams between launchers. Any may be lost, so each that matters is sent again."""

import asyncio
import contextlib
import ipaddress
import secrets
import socket
from collections.abc import Callable

import msgspec

from muster.launcher._agreement._keys import Cipher
from muster.launcher._records import Envelope, Host
from muster.runtime._internal import LOOPBACK

_BUFFER = 1 << 22
_BATCH = 64  # Datagrams in one turn of the event loop, which costs more than a datagram does.
_ELSEWHERE = "192.0.2.1"  # Reserved for examples. It only selects a route: nothing is sent.


def own_address(given: str | None) -> str:
    """`--address`, else what the host's name resolves to, else the address of its default route."""
    if given is not None:
        try:
            return _resolve(given.strip().strip("[]"))
        except (OSError, UnicodeError) as error:
            raise ValueError(
                f"--address must be this host's name or IP address, with no port, but {given!r} "
                f"does not resolve: {error}."
            ) from error
    with contextlib.suppress(OSError):
        if not ipaddress.ip_address(address := _resolve(socket.gethostname())).is_loopback:
            return address
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((_ELSEWHERE, 9))
        return str(probe.getsockname()[0])
    return LOOPBACK


def _resolve(name: str) -> str:
    """Prefers IPv4, so that all hosts choose the same kind."""
    found = socket.getaddrinfo(name, None, type=socket.SOCK_DGRAM)
    return str(min(found, key=lambda answer: answer[0] != socket.AF_INET)[4][0])


class DatagramCipher:
    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(key, b"datagrams")

    def encrypt(self, envelope: Envelope) -> bytes:
        return self._cipher.encrypt(msgspec.json.encode(envelope))

    def decrypt(self, datagram: bytes) -> Envelope | None:
        """None for anything that was not made with the key."""
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(self._cipher.decrypt(datagram) or b"", type=Envelope)
        return None


class Network:
    def __init__(self, address: str, key: bytes) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket, self._cipher = socket.socket(family, socket.SOCK_DGRAM), DatagramCipher(key)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER)
        # Behind NAT the announced address is not the host's own, so listen on all.
        self._socket.bind((address if ipaddress.ip_address(address).is_loopback else "", 0))
        self._outgoing = asyncio.Queue[tuple[Host, Envelope]]()
        port = self._socket.getsockname()[1]
        self.me = Host(secrets.token_hex(8), socket.gethostname(), address, port)

    def send(self, host: Host, envelope: Envelope) -> None:
        self._outgoing.put_nowait((host, envelope))

    async def serve(self, receive: Callable[[Envelope], None]) -> None:
        def read() -> None:
            with contextlib.suppress(BlockingIOError):
                for _ in range(_BATCH):
                    if envelope := self._cipher.decrypt(self._socket.recv(1 << 16)):
                        receive(envelope)

        asyncio.get_running_loop().add_reader(self._socket, read)
        while True:
            self._transmit(*await self._outgoing.get())
            for _ in range(min(_BATCH - 1, self._outgoing.qsize())):
                self._transmit(*self._outgoing.get_nowait())
            await asyncio.sleep(0)  # Reads an answer for each question, or the buffer would fill.

    def _transmit(self, host: Host, envelope: Envelope) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendto(self._cipher.encrypt(envelope), (host.address, host.port))

    def close(self) -> None:
        """Sends what is left, which is the news of the job's end."""
        asyncio.get_running_loop().remove_reader(self._socket)
        while not self._outgoing.empty():
            self._transmit(*self._outgoing.get_nowait())
        self._socket.close()


class NoNetwork:
    """What a launcher has when the whole job is on its machine."""

    def __init__(self) -> None:
        self.me = Host(secrets.token_hex(8), "", LOOPBACK, 0)

    def send(self, host: Host, envelope: Envelope) -> None:
        """There is no other host."""

    async def serve(self, receive: Callable[[Envelope], None]) -> None:
        """Nothing ever arrives."""

    def close(self) -> None:
        """Nothing was opened."""
