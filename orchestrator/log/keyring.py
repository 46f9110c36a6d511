"""The keys that derive from ORCHESTRATOR_SECRET: for seals, encryption and digests."""

from __future__ import annotations

import hmac
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b, sha256
from pathlib import Path
from secrets import token_urlsafe

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from nacl.bindings import crypto_sign, crypto_sign_BYTES, crypto_sign_seed_keypair

from orchestrator.log.weak_secrets import weakness

ID_BYTES = 6
SEAL_CONTEXT = b"orchestrator seal 1"
_NONCE_BYTES = 12


def key_id(public_key: bytes) -> bytes:
    return sha256(public_key).digest()[:ID_BYTES]


class _Keys:
    def __init__(self, secret: str) -> None:
        def derive(use: bytes) -> bytes:
            return HKDF(SHA256(), 32, b"orchestrator", use).derive(secret.encode())

        self.public, self.private = crypto_sign_seed_keypair(derive(b"signing"))
        self.id = key_id(self.public)
        self.cipher = AESGCMSIV(derive(b"encryption"))
        self._keyed = hmac.new(derive(b"digest"), digestmod="sha256")
        self.lookup_key = derive(b"lookup")

    def digest(self, data: bytes) -> str:
        mac = self._keyed.copy()  # setting one up takes longer than hashing a request
        mac.update(data)
        return (self.id + mac.digest()[:20]).hex()


class Keyring:
    """Writes with the current secret, and still reads what the previous ones wrote."""

    def __init__(self, secret: str, previous: Sequence[str] = ()) -> None:
        self._all = [_Keys(each) for each in (secret, *previous)]
        self._current = self._all[0]
        self.weakness = weakness(secret)
        self.ids = [keys.id.hex() for keys in self._all]
        self.public_keys = [keys.public for keys in self._all]

    def seal(self, digest: bytes, context: bytes = SEAL_CONTEXT) -> bytes:
        """The key's id, then an Ed25519 signature."""
        keys = self._current
        # libsodium signs in half of OpenSSL's time, and every response waits for this.
        return keys.id + crypto_sign(context + digest, keys.private)[:crypto_sign_BYTES]

    def digest(self, data: bytes) -> str:
        return self._current.digest(data)

    def short_digest(self, data: bytes) -> bytes:
        """For lookups that may miss. After a rotation they do."""
        return blake2b(data, digest_size=18, key=self._current.lookup_key).digest()

    def digests(self, data: bytes) -> list[str]:
        """Under every secret, the current one first."""
        return [keys.digest(data) for keys in self._all]

    def encrypt(self, data: bytes, context: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return self._current.id + nonce + self._current.cipher.encrypt(nonce, data, context)

    def decrypt(self, data: bytes, context: bytes) -> bytes:
        """Raises InvalidTag for what we did not encrypt, or encrypted for another context."""
        start = ID_BYTES + _NONCE_BYTES
        for keys in self._all:
            if keys.id == data[:ID_BYTES] and len(data) > start:
                return keys.cipher.decrypt(data[ID_BYTES:start], data[start:], context)
        raise InvalidTag


def generated_secret(path: Path) -> str:
    """Read the secret file, creating it if need be. Two processes that race get the same one."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # mode 0600
            draft.write(token_urlsafe(32) + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, path)
    return path.read_text().strip()
