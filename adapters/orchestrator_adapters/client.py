"""HTTP to one engine: its address, credentials and errors."""

from __future__ import annotations

import base64
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import anyio
import msgspec
from yarl import URL

from orchestrator.engine import EngineError
from orchestrator.memory.budget import is_large
from orchestrator.memory.large_json import json_pieces
from orchestrator.memory.large_work import aside
from orchestrator_adapters import failures
from orchestrator_adapters.connection import ConnectionPool, HttpConnection, OutgoingBody, Silence
from orchestrator_adapters.sse import UNREADABLE

T = TypeVar("T")

_LOOKUP_SECONDS = 10  # for a GET, which never waits for the model
_LARGEST_REPLY = 64 << 20
_LARGEST_ERROR = 64 << 10
_BUSY = (429, 529)  # not 503, which is also how an engine that is down answers a health check


class Client:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        address = _address(url)
        self.timeout = timeout
        headers = {"Host": address.host_port_subcomponent, "User-Agent": "responses-orchestrator"}
        headers |= {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        login = ""
        if address.user or address.password:
            pair = f"{address.user or ''}:{address.password or ''}"
            login = base64.b64encode(pair.encode()).decode()
            headers["Authorization"] = f"Basic {login}"
        api_key = (api_key or "").strip()
        if api_key:
            if not api_key.isprintable():
                raise EngineError("The engine API key has a control character in it. Check it.")
            headers["Authorization"] = f"Bearer {api_key}"
        secrets = (api_key, login, address.password, *address.query.values())
        self.secrets = tuple(secret for secret in secrets if secret)
        self._query = address.query
        root = address.raw_path.rstrip("/").removesuffix("/v1")
        self.url = f"{address.origin()}{root}"
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
        self._heads: dict[str, bytes] = {}
        self._pool = ConnectionPool(
            address.raw_host or "", address.port or 0, tls=address.scheme == "https"
        )

    async def open(self, path: str, body: object = None) -> HttpConnection:
        """POST `body`, or GET without one. Returns once the head of a 200 is here."""
        connection = await self._send(path, body)
        if connection.status == 200:
            return connection
        status = connection.status
        wait = connection.retry_after
        data = await self._read(connection, _LARGEST_ERROR, self._patience(body))
        raise self._refusal(status, wait, data)

    async def fetch(self, path: str, shape: type[T], body: object = None) -> T:
        connection = await self.open(path, body)
        may_be_cut = not connection.has_length
        data = await self._read(connection, _LARGEST_REPLY, self._patience(body))
        try:
            return msgspec.json.decode(data, type=shape)
        except UNREADABLE as error:
            if may_be_cut and "truncated" in str(error):
                raise self._lost(OSError(0, "it closed the connection"), 0) from None
            raise failures.broken(
                f"{self.url}{path} did not answer as an engine does ({error}). Check the URL."
            ) from None

    async def is_up(self, path: str) -> bool:
        """Whether a health route passes. An engine that is too busy for it is up."""
        return await self._status(path, None) in (200, *_BUSY)

    async def offers(self, path: str, body: object = None) -> bool:
        """Whether a route gives a 200. Raises EngineError if the engine is too busy to tell."""
        status = await self._status(path, body)
        if status in _BUSY:
            raise self._refusal(status, "", b"")
        return status == 200

    async def close(self) -> None:
        self._pool.close()
        await anyio.lowlevel.cancel_shielded_checkpoint()  # the loop closes the sockets meanwhile

    async def _send(self, path: str, body: object) -> HttpConnection:
        seconds = self._patience(body)
        head = self._heads.get(path) or self._head(path)
        data: OutgoingBody
        if body is None:
            data = b""
            head = b"GET %b\r\n" % head
        elif is_large():  # it is written twice, and never held whole
            length = await aside(lambda: sum(map(len, json_pieces(body))))
            data = partial(json_pieces, body)
            head = b"POST %bContent-Length: %d\r\n\r\n" % (head, length)
        else:
            data = msgspec.json.encode(body)
            head = b"POST %bContent-Length: %d\r\n\r\n" % (head, len(data))
        try:
            return await self._pool.send(head, data, seconds)
        except OSError as error:
            raise self._lost(error, seconds) from None

    async def _status(self, path: str, body: object) -> int | None:
        """None if no whole reply comes soon."""
        with suppress(EngineError), anyio.move_on_after(_LOOKUP_SECONDS):
            connection = await self._send(path, body)
            status = connection.status
            await self._read(connection, _LARGEST_REPLY, _LOOKUP_SECONDS)
            return status
        return None

    def _patience(self, body: object) -> float:
        return min(self.timeout, _LOOKUP_SECONDS) if body is None else self.timeout

    def _head(self, path: str) -> bytes:
        target = URL(self.url + path, encoded=True).with_query(self._query).raw_path_qs
        self._heads[path] = b"%b HTTP/1.1\r\n%b" % (target.encode(), self._headers)
        return self._heads[path]

    async def _read(self, connection: HttpConnection, limit: int, seconds: float) -> bytes:
        """The body, cut short after `limit` bytes."""
        data = bytearray()
        try:
            # Most replies come whole with their head, and a scope is a fifth of their cost.
            with nullcontext() if connection.complete else anyio.fail_after(seconds):
                while len(data) < limit:
                    part = await connection.read()
                    if not part:
                        break
                    data += part
        except OSError as error:
            raise self._lost(Silence() if type(error) is TimeoutError else error, seconds) from None
        finally:
            connection.release()
        return bytes(data)

    def _refusal(self, status: int, wait: str, data: bytes) -> EngineError:
        body: Any
        try:
            body = msgspec.json.decode(data)
        except UNREADABLE:
            body = data.decode(errors="replace").strip()
        retry_after = float(wait) if wait.isdecimal() and len(wait) < 6 else None
        return failures.refusal(status, body, self.secrets, retry_after)

    def _lost(self, error: OSError, seconds: float) -> EngineError:
        if isinstance(error, Silence):
            return failures.silent(seconds)
        reason = error.strerror or type(error).__name__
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
