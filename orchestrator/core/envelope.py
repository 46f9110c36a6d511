"""`encrypted_content`: text that a client carries for us.

Each response has its own key, kept with its content, so the fold can encrypt and a replay gives
the same bytes without the server's secret. A token carries that key wrapped by the server's.
"""

from __future__ import annotations

from base64 import urlsafe_b64decode, urlsafe_b64encode

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from orchestrator.core.events import Envelope

# A nonce that begins so marks a call. A mark in the text would be one that a model could write.
_CALL = b"\xff\xff\xff"
_CALL_IN_BASE64 = urlsafe_b64encode(_CALL).decode()


def encrypt(envelope: Envelope, index: int, text: str, *, is_call: bool = False) -> str:
    # An output index closes once, and the key serves one response.
    nonce = _CALL + index.to_bytes(9) if is_call else index.to_bytes(12)
    sealed = AESGCM(envelope.key).encrypt(nonce, text.encode(), None)
    return f"{envelope.wrapped}.{urlsafe_b64encode(nonce + sealed).decode()}"


def holds_call(token: str | None) -> bool:
    return token is not None and token.startswith(_CALL_IN_BASE64, token.rfind(".") + 1)


def wrapped_key(token: str) -> str:
    return token.rpartition(".")[0]


def decrypt(key: bytes, token: str) -> str:
    data = urlsafe_b64decode(token.rpartition(".")[2])
    return AESGCM(key).decrypt(data[:12], data[12:], None).decode()
