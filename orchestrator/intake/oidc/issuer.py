"""Asking an OpenID Connect issuer for the keys that it signs with."""

from __future__ import annotations

import ssl
from hashlib import sha256
from typing import Any, TypeVar

import anyio
import httpx2
import jwt
from msgspec import DecodeError, Struct, json

from orchestrator.concurrency.threads import in_thread
from orchestrator.core.problems import Problem
from orchestrator.safety.addresses import is_on_loopback
from orchestrator.settings import OidcSettings

T = TypeVar("T")

TIMEOUT_SECONDS = 5.0
_MOST_BYTES = 1024 * 1024
_LEAST_RSA_BITS = 2048
# By a key's type and curve. None is symmetric: the issuer's keys are public.
_ALGORITHMS: dict[tuple[str, str], tuple[str, ...]] = {
    ("RSA", ""): ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    ("EC", "P-256"): ("ES256",),
    ("EC", "P-384"): ("ES384",),
    ("EC", "P-521"): ("ES512",),
    ("OKP", "Ed25519"): ("EdDSA",),
    ("OKP", "Ed448"): ("EdDSA",),
}
ALGORITHMS = tuple(dict.fromkeys(name for names in _ALGORITHMS.values() for name in names))
_PUBLIC_PARTS = ("kty", "crv", "n", "e", "x", "y")
_KEPT_PARTS = ("kid", "alg", *_PUBLIC_PARTS)


class IssuerFault(Exception):
    """Its message is for the operator."""


class SigningKey(Struct, frozen=True):
    id: str | None
    by_algorithm: dict[str, jwt.PyJWK]


class Published(Struct, frozen=True):
    issuer: str  # as it spells itself, and so as its tokens do
    keys: dict[str, SigningKey]  # by fingerprint, since an id may be used again for a new key
    entries: list[Any] = []  # their public parts, as JWKs

    @classmethod
    def of(cls, issuer: str, entries: list[Any]) -> Published:
        keys = {}
        usable = []
        for entry in entries:
            key = _signing_key(entry)
            if key:
                keys[_fingerprint(entry)] = key
                usable.append({name: entry[name] for name in _KEPT_PARTS if name in entry})
        return cls(issuer, keys, usable)

    def encode(self) -> bytes:
        return json.encode([self.issuer, self.entries])

    @classmethod
    def decode(cls, data: bytes) -> Published:
        return cls.of(*json.decode(data, type=tuple[str, list[Any]]))


class _Discovery(Struct):
    issuer: str
    jwks_uri: str


class _KeySet(Struct):
    keys: list[Any]


class Issuer:
    def __init__(self, settings: OidcSettings) -> None:
        self.url = settings.issuer.rstrip("/")
        self._settings = settings
        self._tls: ssl.SSLContext | None = None

    async def open(self) -> None:
        self._tls = await in_thread(self._read_authorities)

    def _read_authorities(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        file = self._settings.ca_file
        if file:
            try:
                context.load_verify_locations(file)
            except OSError as error:
                raise Problem(f"Cannot read oidc.ca_file, {file}: {error.strerror}.") from None
        return context

    async def published(self) -> Published:
        configured = self.url
        found = await self._get(f"{configured}/.well-known/openid-configuration", _Discovery)
        if found.issuer.rstrip("/") != configured:
            why = f"It calls itself {found.issuer!r:.300}, and oidc.issuer must be the same."
            raise IssuerFault(why)
        if configured.startswith("https:") and not found.jwks_uri.startswith("https:"):
            raise IssuerFault(f"Its keys are at {found.jwks_uri!r:.300}, which is not https.")
        listed = await self._get(found.jwks_uri, _KeySet)
        published = Published.of(found.issuer, listed.keys)
        if not published.keys:
            why = f"{found.jwks_uri} has no key for {', '.join(ALGORITHMS)}."
            raise IssuerFault(f"{why} An RSA key needs {_LEAST_RSA_BITS} bits.")
        return published

    async def _get(self, url: str, kind: type[T]) -> T:
        try:
            with anyio.fail_after(TIMEOUT_SECONDS):
                return json.decode(await self._download(url), type=kind)
        except TimeoutError:
            raise IssuerFault(f"{url} did not answer in {TIMEOUT_SECONDS:g} seconds.") from None
        except (DecodeError, RecursionError) as error:
            raise IssuerFault(f"{url} is not what an OIDC issuer publishes: {error}.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise IssuerFault(f"Cannot read {url}: {str(error) or type(error).__name__}") from None

    async def _download(self, url: str) -> bytearray:
        body = bytearray()
        client = httpx2.AsyncClient(verify=self._tls or True, trust_env=not is_on_loopback(url))
        async with client, client.stream("GET", url) as reply:
            if reply.status_code != 200:
                raise IssuerFault(f"{url} answered with status {reply.status_code}.")
            async for piece in reply.aiter_bytes():
                body += piece
                if len(body) > _MOST_BYTES:
                    raise IssuerFault(f"{url} is larger than {_MOST_BYTES} bytes.")
        return body


def _signing_key(entry: Any) -> SigningKey | None:
    """None for one that we cannot or must not use, which costs none of the others."""
    try:
        algorithms = _ALGORITHMS[entry["kty"], entry.get("crv") or ""]
        if entry.get("alg"):
            algorithms = tuple(name for name in algorithms if name == entry["alg"])
        signs = entry.get("use", "sig") == "sig" and "verify" in entry.get("key_ops", ["verify"])
        parts = {name: entry[name] for name in _PUBLIC_PARTS if name in entry}
        by_algorithm = {name: jwt.PyJWK(parts, name) for name in algorithms}
        public = by_algorithm[algorithms[0]].key
    except (jwt.PyJWTError, LookupError, TypeError, ValueError):
        return None
    if not signs or (entry["kty"] == "RSA" and public.key_size < _LEAST_RSA_BITS):
        return None
    return SigningKey(entry.get("kid"), by_algorithm)


def _fingerprint(entry: dict[str, Any]) -> str:
    parts = [entry.get(name) for name in _KEPT_PARTS]
    return sha256(json.encode(parts)).hexdigest()[:32]
