"""The keys that follow from a job's secret."""

import contextlib
import hmac
import json
import os
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from muster.launcher._records import Settings


class Cipher:
    """AES-SIV needs no nonce, and a long job on many hosts would use up the random ones."""

    def __init__(self, key: bytes, purpose: bytes) -> None:
        self._cipher = AESSIV(hmac.digest(key, purpose, "sha512"))

    def encrypt(self, data: bytes, name: str = "") -> bytes:
        return self._cipher.encrypt(data, [name.encode()] if name else None)

    def decrypt(self, data: bytes, name: str = "") -> bytes | None:
        """None for anything that was not made with the key, and under that name."""
        with contextlib.suppress(InvalidTag, ValueError):
            return self._cipher.decrypt(data, [name.encode()] if name else None)
        return None


class Keys:
    def __init__(self, secret: bytes, settings: Settings) -> None:
        self.secret, self._arguments = secret, Cipher(secret, b"arguments")
        # Launchers that differ in any of this do not hear each other.
        shared = os.fsencode("\0".join([settings.shape, *settings.arguments]))
        self.job = hmac.digest(secret, shared, "sha256")

    def hide(self, arguments: Sequence[str]) -> bytes:
        """They may hold a password, and anyone may be able to read the log."""
        return self._arguments.encrypt(json.dumps(arguments).encode())

    def reveal(self, hidden: bytes) -> list[str] | None:
        data = self._arguments.decrypt(hidden)
        return json.loads(data) if data else None

    def for_processes(self, job: str) -> str:
        """Their certificates follow from this. It holds for that job alone."""
        return hmac.new(self.job, f"processes of {job}".encode(), "sha256").hexdigest()
