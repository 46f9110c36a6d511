"""Checking seals with public keys alone."""

from __future__ import annotations

from collections.abc import Iterable

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from orchestrator.core.problems import Problem
from orchestrator.log.keyring import ID_BYTES, SEAL_CONTEXT, key_id

_PREFIX = "ed25519:"


def spell(public_key: bytes) -> str:
    return _PREFIX + public_key.hex()


def read_public_key(text: str) -> bytes:
    try:
        key = bytes.fromhex(text.strip().removeprefix(_PREFIX))
        Ed25519PublicKey.from_public_bytes(key)
    except ValueError:
        why = (
            f"A public key is {_PREFIX} and 64 hex digits, as `orchestrator public-key` prints it."
        )
        raise Problem(why, param="public_key") from None
    return key


class TrustedKeys:
    """They come from the secret or from the auditor, never from the data that they check."""

    def __init__(self, public_keys: Iterable[bytes]) -> None:
        self._keys = {key_id(key): Ed25519PublicKey.from_public_bytes(key) for key in public_keys}
        self.ids = [each.hex() for each in self._keys]

    def fault(self, seal: bytes, digest: bytes, context: bytes = SEAL_CONTEXT) -> str | None:
        """Why the seal does not vouch for the digest, or None if it does."""
        key = self._keys.get(seal[:ID_BYTES])
        if key is None:
            return (
                f"The seal names key {seal[:ID_BYTES].hex()}, which is not trusted. If that is "
                "an earlier key of yours, give its secret or its public key too."
            )
        try:
            key.verify(seal[ID_BYTES:], context + digest)
        except InvalidSignature:
            return "The seal does not match: what it covers was rewritten without the key."
        return None
