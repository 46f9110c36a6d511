"""HTTP to one engine: its address, credentials, connections and timeouts."""

from __future__ import annotations

import asyncio
import base64
from typing import Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from orchestrator.engine import EngineError
from orchestrator_adapters import failures
from orchestrator_adapters.sse import UNREADABLE

T = TypeVar("T")

_CONNECT_SECONDS = 5
_LOOKUP_SECONDS = 10  # for a GET, which never waits for the model
_IDLE_SECONDS = 4  # uvicorn and llama.cpp close an idle connection after 5
_READ_BUFFER = 1 << 20
_LARGEST_REPLY = 64 << 20
_LARGEST_ERROR = 64 << 10

BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class Client:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        address = _address(url)
        self.timeout = timeout
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        login = ""
        if address.user or address.password:
            pair = f"{address.user or ''}:{address.password or ''}"
            login = base64.b64encode(pair.encode()).decode()
            headers["Authorization"] = f"Basic {login}"
        if api_key := (api_key or "").strip():
            if not api_key.isprintable():
                raise EngineError("The engine API key has a control character in it. Check it.")
            headers["Authorization"] = f"Bearer {api_key}"
        secrets = (api_key, login, address.password, *address.query.values())
        self.secrets = tuple(secret for secret in secrets if secret)
        self._query = address.query
        root = address.raw_path.rstrip("/").removesuffix("/v1")
        self.url = f"{address.origin()}{root}"
        self._routes: dict[str, URL] = {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            # aiohttp's read timeout sets a timer for every packet. Streams watch for silence.
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
            read_bufsize=_READ_BUFFER,
        )

    async def open(self, path: str, body: object = None) -> aiohttp.ClientResponse:
        """POST `body`, or GET without one. Returns once the head of a 200 is here."""
        seconds = self._patience(body)
        try:
            async with asyncio.timeout(seconds) as deadline:
                response = await self._send(path, body)
                if response.status == 200:
                    return response
                raise self._refusal(response, await _read(response, _LARGEST_ERROR))
        except BROKEN as error:
            raise failures.silent(seconds) if deadline.expired() else self._lost(error) from None

    async def fetch(self, path: str, shape: type[T], body: object = None) -> T:
        response = await self.open(path, body)
        seconds = self._patience(body)
        try:
            async with asyncio.timeout(seconds) as deadline:
                data = await _read(response, _LARGEST_REPLY)
        except BROKEN as error:
            raise failures.silent(seconds) if deadline.expired() else self._lost(error) from None
        try:
            return msgspec.json.decode(data, type=shape)
        except UNREADABLE as error:
            raise failures.broken(
                f"{self.url}{path} did not answer as an engine does ({error}). Check the URL."
            ) from None

    async def answers(self, path: str, body: object = None) -> bool:
        """Whether a route gives a 200, and soon."""
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                await _read(await self.open(path, body), _LARGEST_REPLY)
        except (EngineError, *BROKEN):
            return False
        return True

    async def close(self) -> None:
        await self._session.close()

    def _patience(self, body: object) -> float:
        return min(self.timeout, _LOOKUP_SECONDS) if body is None else self.timeout

    async def _send(self, path: str, body: object) -> aiohttp.ClientResponse:
        url = self._routes.get(path)
        if url is None:
            url = self._routes[path] = URL(self.url + path, encoded=True).with_query(self._query)
        if body is None:
            return await self._session.get(url, allow_redirects=False)
        data = msgspec.json.encode(body)
        try:
            return await self._session.post(url, data=data, allow_redirects=False)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            # The engine closed a pooled connection as we wrote to it. aiohttp resends only a GET.
            return await self._session.post(url, data=data, allow_redirects=False)

    def _refusal(self, response: aiohttp.ClientResponse, data: bytes) -> EngineError:
        body: Any
        try:
            body = msgspec.json.decode(data)
        except UNREADABLE:
            body = data.decode(errors="replace").strip()
        wait = response.headers.get("Retry-After", "")
        retry_after = float(wait) if wait.isdecimal() and len(wait) < 6 else None
        return failures.refusal(response.status, body, self.secrets, retry_after)

    def _lost(self, error: Exception) -> EngineError:
        # Not str(error): aiohttp's messages quote the URL with its query.
        reason = getattr(error, "strerror", None) or type(error).__name__
        return failures.unavailable(
            f"Cannot reach the engine at {self.url} ({reason}). Check that it is running."
        )


def _address(url: str) -> URL:
    try:
        address = URL(url if "://" in url else f"http://{url}")
        if address.scheme in ("http", "https") and address.host:
            return address
    except ValueError:
        pass
    # The URL is not quoted: it may hold a password.
    raise EngineError("The engine must be an http(s) URL such as http://localhost:8000, or local.")


async def _read(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """The body, cut short after `limit` bytes."""
    data = bytearray()
    try:
        while len(data) < limit and (part := await response.content.readany()):
            data += part
    finally:
        response.close()  # a connection that was read to its end is back in the pool by now
    return bytes(data)
