"""TLS between the processes of a job. It uses only the standard library, as the monitor must."""

import ctypes
import functools
import os
import ssl
from typing import NamedTuple

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


class Identity(NamedTuple):
    """What proves that a process belongs to a job, as PEM text."""

    key: str
    certificate: str
    authority: str  # The certificate that has signed those of all the job's processes.


@functools.lru_cache(maxsize=4)
def tls_context(identity: Identity, is_server: bool) -> ssl.SSLContext:
    """It accepts only a peer that the job's authority has signed, whatever its address."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    if is_server:
        context.num_tickets = 0  # No session is resumed, and nothing follows the handshake unasked.
    context.load_verify_locations(cadata=identity.authority)
    descriptor = memory_file(identity.key + identity.certificate)
    try:
        context.load_cert_chain(path_of(descriptor))
    finally:
        os.close(descriptor)
    return context


def memory_file(text: str = "") -> int:
    """A file that is on no disk. Through libc, since conda-forge's Python has no `memfd_create`."""
    if (descriptor := _libc.memfd_create(b"muster", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.write(descriptor, text.encode())
    return int(descriptor)


def path_of(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"
