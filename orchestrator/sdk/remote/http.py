"""Reaching the server. Its errors become the `Problem`s that a runtime in this process raises."""

from __future__ import annotations

import logging
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from ipaddress import ip_address
from typing import TypeVar
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import anyio
import httpx2
from msgspec import DecodeError, Struct, json
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException
from yarl import URL

from orchestrator.api.sdk import messages as ms
from orchestrator.core.problems import Problem
from orchestrator.safety.addresses import tls_context, why_unreachable
from orchestrator.sdk.remote.settings import RemoteSettings

T = TypeVar("T")
BROKEN = (httpx2.HTTPError, WebSocketException, OSError)
_CONNECT_SECONDS = 10
_READ_SECONDS = 90
_TIMEOUT = httpx2.Timeout(_READ_SECONDS, connect=_CONNECT_SECONDS)
_NO_READ_TIMEOUT = httpx2.Timeout(None, connect=_CONNECT_SECONDS)
_SHARED = ("authorization", "cookie")
_HEARTBEAT_SECONDS = 6.0
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5


_socket_log = logging.getLogger(f"{__name__}.socket")
_socket_log.setLevel(logging.INFO)  # below that it shows the API key and every message


class _ConnectOnce(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # the key is for this server alone


class Unreachable(Problem):
    def __init__(self, server: str, why: str) -> None:
        message = f"Cannot reach the server at {server}: {why}."
        super().__init__(message, status=503, code="server_unreachable")


class _Error(Struct):
    message: str
    code: str
    param: str | None = None


class _ErrorReply(Struct):
    error: _Error


class Patience:
    """Pauses between tries, for as long as they are worth making."""

    def __init__(self, seconds: float) -> None:
        self._until = anyio.current_time() + seconds
        self._pause = _FIRST_PAUSE_SECONDS

    async def lasts(self) -> bool:
        if anyio.current_time() >= self._until:
            return False
        await anyio.sleep(self._pause)
        self._pause = min(self._pause * 1.5, _LONGEST_PAUSE_SECONDS)
        return True


class Http:
    def __init__(self, settings: RemoteSettings) -> None:
        self.server = settings.server
        self.patience_seconds = settings.lease_seconds  # until the server has told its own
        self._has_answered = False
        key = settings.api_key.get_secret_value() if settings.api_key else None
        self._proxy = _proxy_for(URL(self.server))
        self._tls = tls_context() if URL(self.server).scheme == "https" else None
        self._client = httpx2.AsyncClient(
            headers={"authorization": f"Bearer {key}"} if key else None,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            proxy=self._proxy,
            verify=self._tls or False,  # plain http needs no authorities
            trust_env=False,
        )

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._client.aclose()

    async def get(self, path: str, kind: type[T], body: object = None, *, post: bool = False) -> T:
        """For what is safe to repeat. A server that has answered before is given time to return."""
        patience = None
        while True:
            try:
                data = await self._exchange("POST" if post else "GET", path, body)
                return self.decoded(data, kind)
            except Problem as problem:
                patience = patience or Patience(self.patience_seconds * self._has_answered)
                if problem.status not in (502, 503, 504) or not await patience.lasts():
                    raise

    async def post_once(self, path: str, kind: type[T], body: object) -> T:
        """For what runs a model, and takes as long as that does."""
        return self.decoded(await self._exchange("POST", path, body, _NO_READ_TIMEOUT), kind)

    async def upload(
        self, path: str, kind: type[T], fields: dict[str, str], file: tuple[str, bytes]
    ) -> T:
        url = self.server + path
        sending = self._client.post(
            url, data=fields, files={"file": file}, timeout=_NO_READ_TIMEOUT
        )
        return self.decoded(await self._content_of(sending), kind)

    async def lines(self, path: str) -> AsyncGenerator[bytes]:
        """A download, as it arrives. Each line keeps its newline."""
        url = self.server + path
        begun = bytearray()
        try:
            async with self._client.stream("GET", url, timeout=_NO_READ_TIMEOUT) as reply:
                if reply.status_code != 200:
                    await reply.aread()
                    raise self._problem(reply)
                async for piece in reply.aiter_bytes():
                    *ends, rest = piece.split(b"\n")
                    for end in ends:
                        yield bytes(begun) + end + b"\n"
                        begun.clear()
                    begun += rest
        except BROKEN as error:
            raise self._unreachable(error) from error
        if begun:
            raise Unreachable(self.server, "its reply ended in the middle of a line")

    async def open_socket(
        self, traceparent: str | None, **query: str | int
    ) -> tuple[ClientConnection, ms.Hello]:
        socket = None
        try:
            with anyio.fail_after(2 * _CONNECT_SECONDS):
                socket = await self._connect(traceparent, query)
                first = await socket.recv()
            return socket, self._greeting(first)
        except BaseException as error:
            if socket:
                await close_socket(socket, ms.GOODBYE if not query else 1000)
            if isinstance(error, InvalidStatus):
                raise await self._why_refused(error.response.status_code) from None
            if isinstance(error, BROKEN):
                raise self._unreachable(error) from error
            raise

    async def _connect(
        self, traceparent: str | None, query: dict[str, str | int]
    ) -> ClientConnection:
        """It shares the client's cookies, by which a load balancer may find the same replica."""
        request = self._client.build_request("GET", f"{self.server}{ms.PATH}/link", params=query)
        headers = {name: request.headers[name] for name in _SHARED if name in request.headers}
        socket = await _ConnectOnce(
            "ws" + str(request.url).removeprefix("http"),
            additional_headers=headers | ({"traceparent": traceparent} if traceparent else {}),
            proxy=self._proxy,
            compression=None,
            open_timeout=None,
            ping_interval=_HEARTBEAT_SECONDS,
            ping_timeout=_HEARTBEAT_SECONDS / 2,
            close_timeout=1,
            max_size=None,
            logger=_socket_log,
            ssl=self._tls,
        )
        cookies = socket.response.headers.get_all("set-cookie") if socket.response else []
        if cookies:
            given = [("set-cookie", cookie) for cookie in cookies]
            self._client.cookies.extract_cookies(
                httpx2.Response(101, headers=given, request=request)
            )
        return socket

    def decoded(self, data: bytes, kind: type[T]) -> T:
        try:
            return json.decode(data, type=kind)
        except DecodeError:
            raise self._mismatch() from None

    def _greeting(self, frame: str | bytes) -> ms.Hello:
        if not isinstance(frame, bytes):
            raise Unreachable(self.server, "it closed the connection")
        with suppress(DecodeError):
            raise json.decode(frame, type=ms.Fault).problem()
        hello = self.decoded(frame, ms.Hello)
        if hello.version != ms.VERSION:
            raise self._mismatch()
        self._has_answered = True
        self.patience_seconds = hello.patience_seconds
        return hello

    async def _exchange(
        self, method: str, path: str, body: object, timeout: httpx2.Timeout = _TIMEOUT
    ) -> bytes:
        sending = self._client.request(
            method,
            self.server + path,
            content=None if body is None else json.encode(body),
            headers={"content-type": "application/json"},
            timeout=timeout,
        )
        return await self._content_of(sending)

    async def _content_of(self, sending: Awaitable[httpx2.Response]) -> bytes:
        try:
            reply = await sending
        except BROKEN as error:
            raise self._unreachable(error) from error
        if reply.status_code != 200:
            raise self._problem(reply)
        self._has_answered = True
        return reply.content

    def _problem(self, reply: httpx2.Response) -> Problem:
        try:
            error = json.decode(reply.content, type=_ErrorReply).error
        except DecodeError:
            if reply.status_code in (502, 503, 504):
                return Unreachable(self.server, f"a proxy answered {reply.status_code}")
            return self._mismatch(f" (it answered {reply.status_code})")
        if error.code == "unknown_url":
            return self._mismatch()
        wait = reply.headers.get("retry-after", "")
        return Problem(
            error.message,
            status=reply.status_code,
            code=error.code,
            param=error.param,
            retry_after=float(wait) if wait.isdecimal() else None,
        )

    async def _why_refused(self, status: int) -> Problem:
        """A plain request tells a refusal by the server from one by a proxy."""
        try:
            await self._exchange("POST", f"{ms.PATH}/holder", ms.DurableKey("", ""))
        except Problem as problem:
            return problem
        why = (
            f"its WebSocket was refused with {status}. A proxy in between must pass WebSockets on. "
            "For nginx, set `proxy_http_version 1.1` and pass the Upgrade and Connection headers"
        )
        return Unreachable(self.server, why)

    def _unreachable(self, error: BaseException) -> Problem:
        return Unreachable(self.server, why_unreachable(error))

    def _mismatch(self, detail: str = "") -> Problem:
        why = (
            f"{self.server} is no orchestrator server of this SDK's version{detail}. Check the "
            "URL, or upgrade the older one. For an engine, pass engine= in place of server=."
        )
        return Problem(why, code="incompatible_server")


async def close_socket(socket: ClientConnection, code: int) -> None:
    with anyio.move_on_after(1, shield=True), suppress(*BROKEN):
        await socket.close(code=code)
    socket.transport.abort()


def _proxy_for(url: URL) -> str | None:
    host = url.host or ""
    with suppress(ValueError):
        if ip_address(host).is_loopback:
            return None
    if host == "localhost" or proxy_bypass_environment(f"{host}:{url.port}"):
        return None
    proxy = getproxies_environment().get(url.scheme)
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"
