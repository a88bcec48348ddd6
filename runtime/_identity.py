"""Gives each process a certificate from its job's authority. See "Trust model" in the architecture.

With `MUSTER_SECRET`, every process derives the authority's key, and signs its own certificate.
Without it, process 0 makes the authority up, and signs the public keys that the others publish.
"""

import datetime
import functools
import hmac
import os
import threading
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from muster.runtime import _jax, _tls
from muster.runtime._tls import Identity

SECRET = "MUSTER_SECRET"

_SHORTEST, _FEWEST_SYMBOLS = 24, 8
_DIRECTORY = "muster/identity"
_FROM_SECRET = b"from the secret"  # What process 0 publishes in place of such an authority.
_PEM = serialization.Encoding.PEM
_CURVE = ec.SECP256R1()  # JAX's gRPC takes this one too.
_URI = "muster://job/"
_AUTHORITY = x509.Name.from_rfc4514_string("CN=muster job")
_PROCESS = x509.Name.from_rfc4514_string("CN=muster process")
# A key lasts as long as its job, so no clock has to be right.
_VALID = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)


def secret() -> bytes | None:
    """`MUSTER_SECRET`, if it is set. Whoever sees a certificate can try guesses at full speed."""
    found = os.environb.get(SECRET.encode(), b"").strip()
    if found and (len(found) < _SHORTEST or len(set(found)) < _FEWEST_SYMBOLS):
        raise ValueError(
            f"MUSTER_SECRET is too easy to guess: it needs {_SHORTEST} random characters or more, "
            f"and has {len(found)}, of {len(set(found))} kinds. Use `openssl rand -hex 32`."
        )
    return found or None


class _Authority:
    def __init__(self, seed: bytes) -> None:
        # 248 bits are always below the order of the curve.
        number = int.from_bytes(hmac.digest(seed, b"muster authority", "sha256")[:31])
        self._key = ec.derive_private_key(number + 1, _CURVE)
        own = x509.BasicConstraints(ca=True, path_length=0)
        self.certificate = self._sign(_AUTHORITY, self._key.public_key(), own)

    def _sign(self, name: x509.Name, key: Any, extension: x509.ExtensionType) -> str:
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(_AUTHORITY, name, key, serial, *_VALID)
        signed = builder.add_extension(extension, critical=True).sign(self._key, hashes.SHA256())
        return signed.public_bytes(_PEM).decode()

    def certify(self, key: Any) -> str:
        names = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(f"{_URI}process")])
        return self._sign(_PROCESS, key, names)

    def new_identity(self) -> Identity:
        key = ec.generate_private_key(_CURVE)
        return Identity(_private_text(key), self.certify(key.public_key()), self.certificate)


def _private_text(key: ec.EllipticCurvePrivateKey) -> str:
    form, plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(_PEM, form, plain).decode()


@functools.lru_cache(maxsize=4)
def identity_from(seed: bytes) -> Identity:
    return _Authority(seed).new_identity()


def coordinator_credentials() -> dict[str, str]:
    """The arguments that turn on JAX's mutual TLS, if there is a secret and JAX has that off."""
    if not (seed := secret()) or not _jax.lacks_mutual_tls():
        return {}
    # The files stay open, since JAX reads them again from time to time.
    key, certificate, authority = (_tls.path_of(_tls.memory_file(t)) for t in identity_from(seed))
    files = {"mtls_key_file": key, "mtls_cert_file": certificate, "mtls_ca_file": authority}
    return files | {"mtls_peer_uri_prefix": _URI}


class Enrolment:
    """This process's way to its identity in one job. Safe in several threads."""

    def __init__(self, coordinator: _jax.Coordinator) -> None:
        """It waits for nobody."""
        self._coordinator, self._lock = coordinator, threading.Lock()
        self._identity: Identity | None = None
        self._unsigned: set[str] = set()  # On process 0, the others that have no certificate yet.
        own, seed = coordinator.service_id, secret()
        if seed:
            self._identity = identity_from(seed)
            if own == 0:
                coordinator.set(f"{_DIRECTORY}/authority", _FROM_SECRET)
        elif own == 0:
            self._authority = _Authority(os.urandom(32))
            self._identity = self._authority.new_identity()
            self._unsigned = set(map(str, range(1, coordinator.size)))
            coordinator.set(f"{_DIRECTORY}/authority", self._authority.certificate.encode())
        else:
            self._key = ec.generate_private_key(_CURVE)
            form = serialization.PublicFormat.SubjectPublicKeyInfo
            public = self._key.public_key().public_bytes(_PEM, form)
            coordinator.claim(f"{_DIRECTORY}/keys/{own}", public)

    def certify_others(self) -> bool:
        """Process 0 signs one key for each process that has asked. Returns whether all have."""
        with self._lock:
            asking = self._coordinator.read_all(f"{_DIRECTORY}/keys") if self._unsigned else {}
            for process in self._unsigned & asking.keys():
                signed = self._authority.certify(serialization.load_pem_public_key(asking[process]))
                self._coordinator.set(f"{_DIRECTORY}/certificates/{process}", signed.encode())
                self._coordinator.delete(f"{_DIRECTORY}/keys/{process}")
                self._unsigned.remove(process)
            return not self._unsigned

    def identity(self, timeout: float) -> Identity | None:
        """None if process 0 has not called `certify_others` in time."""
        if self._identity:
            return self._identity
        get, own = self._coordinator.get, self._coordinator.service_id
        if (authority := get(f"{_DIRECTORY}/authority", timeout)) == _FROM_SECRET:
            raise ValueError(
                f"MUSTER_SECRET is set on process 0, but not on process {own}. Set it on all."
            )
        if not authority or not (signed := get(f"{_DIRECTORY}/certificates/{own}", timeout)):
            return None
        if x509.load_pem_x509_certificate(signed).public_key() != self._key.public_key():
            raise ValueError(
                f"Someone else has claimed to be process {own} at JAX's coordinator. Set "
                "MUSTER_SECRET on every process, which keeps strangers out."
            )
        self._identity = Identity(_private_text(self._key), signed.decode(), authority.decode())
        return self._identity


_enrolments: dict[_jax.Coordinator, Enrolment] = {}
_enrolling = threading.Lock()


def enrol(coordinator: _jax.Coordinator) -> Enrolment:
    """The monitor's thread and a manager may both ask, and must get the same."""
    with _enrolling:
        if coordinator not in _enrolments:
            _enrolments.clear()
            _enrolments[coordinator] = Enrolment(coordinator)
        return _enrolments[coordinator]
