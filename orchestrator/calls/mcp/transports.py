"""MCP's two HTTP transports on aiohttp, for the SDK's client to run on.

A message is posted from the task that sends it. So a call needs no task of its own, cancelling
it closes its request, and a fault reaches the caller with what we know: the HTTP status, or that
nothing was sent. No message is ever posted twice, except after a redirect while connecting.

After a handshake, calls go through `StreamableHttp.ask` and not through the SDK.

Two things do run in tasks, which `streams` owns: the listener, which reads the server's own stream,
and notices, which are messages that nobody waits for. Both are shielded, so that a connection
closes in order however it ends: the notices go out, the session is ended, and the listener stops.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from itertools import count
from typing import Any, Self

import aiohttp
import anyio
from mcp import MCPError
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp_types import (
    CONNECTION_CLOSED,
    INTERNAL_ERROR,
    ErrorData,
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    JSONRPCResponse,
)
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS
from yarl import URL

from orchestrator.calls.mcp.cookies import Cookies, callers_cookies
from orchestrator.calls.mcp.known_server import KnownServer
from orchestrator.calls.mcp.messages import error_of, messages_in
from orchestrator.calls.mcp.replies import MAX_LIST_BYTES, Payload, ResumableEvents
from orchestrator.concurrency.tasks import Tasks
from orchestrator.safety.addresses import why_unreachable

_VERSION = "mcp-protocol-version"
_SESSION = "mcp-session-id"
_OPENING = ("server/discover", "initialize")
_EVENTS = "text/event-stream"
_EVENT_START = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{]")
_VERSION_NAME = re.compile(r"[\w.-]{1,40}", re.ASCII)
_FAREWELL_SECONDS = 2
_MAX_ERROR_BYTES = 64 * 1024
_MAX_REPLY_BYTES = 1024**3  # where we stop counting a reply that is too long to keep
_MAX_NOTICES = 256
_RESUME_ATTEMPTS = 2
_FIRST_OWN_ID = 1_000_000_000  # out of the way of the SDK's ids


class NotSent(Exception):
    """The server cannot have seen the message."""


class ForbiddenEndpoint(NotSent):
    """The server asks for its messages at a URL that the policy does not allow."""


class NoReply(MCPError):
    """The server may have acted on the message."""

    def __init__(self, reason: str) -> None:
        super().__init__(CONNECTION_CLOSED, reason)


class OtherTransport(NoReply):
    """The server behaves as one of the other HTTP transport does."""


class HttpStatus(MCPError):
    """An HTTP error, with the JSON-RPC error that its body held, if any."""

    def __init__(self, status: int, body: ErrorData | None = None) -> None:
        error = body or ErrorData(code=INTERNAL_ERROR, message="")
        super().__init__(error.code, f"HTTP {status}", error.data)
        self.status = status
        self.body = body


class _HttpTransport:
    """The SDK's `Transport`, and its own write stream."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        cookies: Cookies,
        url: URL,
        headers: dict[str, str],
        limit: int,
    ) -> None:
        self.session_id: str | None = None
        self._http = http
        self._cookies = cookies
        self._url = url
        self._headers = headers | {
            "accept": f"application/json, {_EVENTS}",
            "content-type": "application/json",
        }
        self._limit = limit
        self._inbox, self._received = anyio.create_memory_object_stream[SessionMessage](16)
        self._tasks: Tasks | None = None  # while the streams are open
        self._listening = anyio.CancelScope(shield=True)
        self._notices: set[anyio.Event] = set()  # each is set when its notice has been posted

    def change_headers(self, old: dict[str, str], new: dict[str, str]) -> None:
        dropped = old.items() - new.items()
        kept = self._headers.items() - dropped
        self._headers = dict(kept) | dict(new.items() - old.items())

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        async with anyio.create_task_group() as group:
            self._tasks = Tasks(group)
            try:
                await self._open()
                yield self._received, self
            finally:
                self._tasks = None
                self._inbox.close()
                self._received.close()
                try:
                    with anyio.move_on_after(_FAREWELL_SECONDS, shield=True):
                        for posted in list(self._notices):
                            await posted.wait()
                        await self._end_session()
                finally:
                    self._listening.cancel()

    def _start_listener(self, listen: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            with self._listening:
                await listen()

        if self._tasks:
            self._tasks.start("mcp listener", run)

    async def _open(self) -> None:
        pass

    async def _end_session(self) -> None:
        if self.session_id:
            with suppress(NotSent, MCPError):
                async with self._request("DELETE", self._url, self._headers):
                    pass

    async def aclose(self) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    @asynccontextmanager
    async def _request(
        self, method: str, url: URL, headers: dict[str, str], message: JSONRPCMessage | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Turns each fault into one of ours, without aiohttp's text, which may hold the URL."""
        if self._http.closed:
            raise NotSent("the connection was closed")
        body = message and message.model_dump_json(by_alias=True, exclude_unset=True).encode()
        cookies = callers_cookies.get()
        if cookies is None:
            cookies = self._cookies
        headers = cookies.added_to(headers, url)
        try:
            async with self._http.request(
                method, url, headers=headers, data=body, allow_redirects=False
            ) as response:
                cookies.take_from(response)
                if response.status >= 400:
                    raise HttpStatus(response.status, await _error_in(response))
                yield response
        except aiohttp.ClientConnectorError as error:
            raise NotSent(why_unreachable(error)) from None
        except aiohttp.ConnectionTimeoutError:
            raise NotSent("it did not accept a connection in time") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            raise NoReply("the connection was lost") from None

    def _notify(self, posting: Callable[[], Awaitable[None]]) -> None:
        """Post a cancellation or an answer in the background: nothing should wait or fail on it."""
        if self._tasks is None or len(self._notices) >= _MAX_NOTICES:
            return
        posted = anyio.Event()

        async def post() -> None:
            try:
                with (
                    suppress(NotSent, MCPError),
                    anyio.move_on_after(_FAREWELL_SECONDS, shield=True),
                ):
                    await posting()
            finally:
                self._notices.discard(posted)
                posted.set()

        self._notices.add(posted)
        self._tasks.start("mcp notice", post)

    async def _deliver(self, message: JSONRPCMessage) -> None:
        try:
            try:
                self._inbox.send_nowait(SessionMessage(message))
            except anyio.WouldBlock:
                await self._inbox.send(SessionMessage(message))
        except (anyio.ClosedResourceError, anyio.BrokenResourceError):
            raise NoReply("the connection was closed") from None


class StreamableHttp(_HttpTransport):
    """Both generations: with a handshake and a session, and stateless."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        cookies: Cookies,
        url: URL,
        headers: dict[str, str],
        limit: int,
        server: KnownServer,
        on_interruption: Callable[[], None],
    ) -> None:
        """`on_interruption` is called when the server's own stream ends: it may have restarted."""
        super().__init__(http, cookies, url, headers, limit)
        self._server = server
        self._on_interruption = on_interruption
        self._odd_version: str | None = None  # the server's, where the SDK is told another
        self._own_ids = count(_FIRST_OWN_ID)
        self._own_replies: dict[int | str, JSONRPCResponse | JSONRPCError | None] = {}

    async def ask(self, method: str, params: dict[str, Any]) -> JSONRPCResponse | JSONRPCError:
        """A request after a handshake, past the SDK's dispatcher, which nearly doubles its cost."""
        request = JSONRPCRequest(
            jsonrpc="2.0", id=next(self._own_ids), method=method, params=params
        )
        self._own_replies[request.id] = None
        try:
            await self._exchange(request, self._headers)
        except anyio.get_cancelled_exc_class():
            if self._own_replies[request.id] is None:
                notice = JSONRPCNotification(
                    jsonrpc="2.0",
                    method="notifications/cancelled",
                    params={"requestId": request.id},
                )
                self._notify(partial(self._exchange, notice, self._headers))
            raise
        finally:
            reply = self._own_replies.pop(request.id)
        assert reply, "an exchange ends with its reply, or raises"
        return reply

    async def send(self, item: SessionMessage, /) -> None:
        message = item.message
        method = getattr(message, "method", None)
        extra = item.metadata.headers if isinstance(item.metadata, ClientMessageMetadata) else None
        if method == "initialize":
            self._headers.pop(_VERSION, None)  # the one that discovery tried
        elif extra and _VERSION in extra:
            extra = extra | {_VERSION: self._odd_version or extra[_VERSION]}
            self._headers[_VERSION] = extra[_VERSION]
        headers = self._headers | (extra or {})
        if method in _OPENING:
            with suppress(_Moved):
                return await self._exchange(message, headers, may_move=True)
        if isinstance(message, JSONRPCRequest):
            await self._exchange(message, headers)
        elif method == "notifications/initialized":
            with suppress(HttpStatus):  # servers that do not need it may not know it
                await self._exchange(message, headers)
            if self.session_id and self._server.has_stream:
                self._start_listener(self._listen)
        elif headers.get(_VERSION) not in MODERN_PROTOCOL_VERSIONS:  # there, to hang up cancels
            self._notify(partial(self._exchange, message, headers))

    async def _exchange(
        self, message: JSONRPCMessage, headers: dict[str, str], *, may_move: bool = False
    ) -> None:
        async with self._request("POST", self._url, headers, message) as response:
            if response.status >= 300:
                moved = _with_other_slash(self._url, response) if may_move else None
                if moved:
                    self._url = moved
                    raise _Moved
                raise HttpStatus(response.status)
            if not isinstance(message, JSONRPCRequest):
                return
            if message.method == "initialize" and response.headers.get(_SESSION):
                self.session_id = response.headers[_SESSION]
                self._headers[_SESSION] = self.session_id
            limit = MAX_LIST_BYTES if message.method == "tools/list" else self._limit
            start = await response.content.readany()
            if not _is_event_stream(response, start):
                with closing(Payload(limit)) as payload:
                    payload.add(start)
                    await _read(response, payload, _MAX_REPLY_BYTES)
                    replies = messages_in(payload, message, is_body=True)
                for reply in replies:
                    if await self._pass_on(reply, message):
                        return
                raise NoReply(f"its reply {'holds no result' if replies else 'is not JSON-RPC'}")
            events = ResumableEvents(limit)
            if await self._read_events(response, events, message, start):
                return
        await self._resume(events, message)

    async def _pass_on(self, message: JSONRPCMessage, request: JSONRPCRequest | None) -> bool:
        """Give a message to the SDK, and say whether it answers `request`."""
        answers = False
        if request and isinstance(message, JSONRPCResponse | JSONRPCError):
            # An error may have no id. The result of another request is not this one's.
            answers = isinstance(message, JSONRPCError) or str(message.id) == str(request.id)
            if not answers:
                return False
            message.id = request.id
            if request.id in self._own_replies:
                self._own_replies[request.id] = message
                return True
            if request.method == "initialize" and isinstance(message, JSONRPCResponse):
                self._note_version(message.result.get("protocolVersion"))
        await self._deliver(message)
        return answers

    def _note_version(self, named: object) -> None:
        known = (*HANDSHAKE_PROTOCOL_VERSIONS, *MODERN_PROTOCOL_VERSIONS)
        if isinstance(named, str) and named not in known and _VERSION_NAME.fullmatch(named):
            self._odd_version = named

    async def _read_events(
        self,
        response: aiohttp.ClientResponse,
        events: ResumableEvents,
        request: JSONRPCRequest | None,
        start: bytes = b"",
    ) -> bool:
        """Read until `request` is answered (True) or the stream ends."""
        with closing(events), suppress(aiohttp.ClientError):
            chunk = start or await response.content.readany()
            while chunk:
                if await self._pass_on_events(events.feed(chunk), request):
                    await _await_end(response)
                    return True
                chunk = await response.content.readany()
            # The last event may lack its blank line. Half of one is not JSON, and is skipped.
            last_id = events.last_id
            unended = (event for event in events.feed(b"\n\n") if not event[1].is_cut)
            answered = bool(request) and await self._pass_on_events(unended, request)
            events.last_id = last_id
            return answered
        return False

    async def _pass_on_events(
        self, events: Iterable[tuple[str, Payload]], request: JSONRPCRequest | None
    ) -> bool:
        for kind, payload in events:
            if kind == "endpoint" and request and request.method in _OPENING:
                raise OtherTransport("it speaks the transport `sse`")
            for message in messages_in(payload, request):
                if await self._pass_on(message, request):
                    return True
        return False

    async def _resume(self, events: ResumableEvents, request: JSONRPCRequest) -> None:
        """Ask for the rest of a reply's stream. This does not send the request again."""
        failures = 0
        while events.last_id and failures < _RESUME_ATTEMPTS:
            await anyio.sleep(events.retry_seconds)
            try:
                if await self._get_events(events, request):
                    return
                failures = 0
            except (NotSent, MCPError):
                failures += 1
        raise NoReply("the connection was lost")

    async def _get_events(self, events: ResumableEvents, request: JSONRPCRequest | None) -> bool:
        headers = self._headers | ({"last-event-id": events.last_id} if events.last_id else {})
        async with self._request("GET", self._url, headers) as response:
            start = b"" if response.content_type == _EVENTS else await response.content.readany()
            if not _is_event_stream(response, start):
                raise HttpStatus(response.status)
            return await self._read_events(response, events, request, start)

    async def _listen(self) -> None:
        """Read what the server says unasked, if it offers such a stream."""
        events = ResumableEvents(self._limit)
        try:
            while True:
                await self._get_events(events, None)
                self._on_interruption()
                await anyio.sleep(events.retry_seconds)
        except (NotSent, MCPError) as error:
            if isinstance(error, HttpStatus) and error.status == 405:
                self._server.has_stream = False


class LegacySse(_HttpTransport):
    """The transport of 2024: every reply comes on one stream, which first says where to post."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        cookies: Cookies,
        url: URL,
        headers: dict[str, str],
        limit: int,
        may_post_to: Callable[[URL], bool],
    ) -> None:
        super().__init__(http, cookies, url, headers, limit)
        self._may_post_to = may_post_to

    async def _open(self) -> None:
        endpoint: asyncio.Future[URL] = asyncio.get_running_loop().create_future()
        self._start_listener(partial(self._listen, endpoint))
        self._endpoint = await endpoint

    async def send(self, item: SessionMessage, /) -> None:
        if getattr(item.message, "method", None) in (None, "notifications/cancelled"):
            self._notify(partial(self._post, item.message))
        else:
            await self._post(item.message)

    async def _post(self, message: JSONRPCMessage) -> None:
        async with self._request("POST", self._endpoint, self._headers, message) as response:
            if response.status >= 300:
                raise HttpStatus(response.status)
            await _await_end(response)

    async def _listen(self, endpoint: asyncio.Future[URL]) -> None:
        events = ResumableEvents(max(self._limit, MAX_LIST_BYTES))
        try:
            async with self._request("GET", self._url, self._headers) as response:
                async for chunk in response.content.iter_any():
                    for kind, payload in events.feed(chunk):
                        if kind != "endpoint":
                            await self._deliver_all(payload)
                        elif not endpoint.done():
                            endpoint.set_result(self._on_same_origin(payload.text().strip()))
            raise OtherTransport("its event stream ended")
        except (NotSent, MCPError) as error:
            if not endpoint.done():
                endpoint.set_exception(error)
        finally:
            events.close()
            self._inbox.close()

    async def _deliver_all(self, payload: Payload) -> None:
        """A call of its own, or an idle stream would hold its last message."""
        for message in messages_in(payload):
            await self._deliver(message)

    def _on_same_origin(self, location: str) -> URL:
        with suppress(ValueError):
            url = self._url.join(URL(location))
            if url.origin() == self._url.origin():
                if not self._may_post_to(url):
                    raise ForbiddenEndpoint(
                        "it takes its messages at a path that is not allowed. "
                        "The operator can allow that with --allow-mcp URL_PREFIX"
                    )
                return url
        raise NoReply("it names an endpoint on another origin")


def _is_event_stream(response: aiohttp.ClientResponse, start: bytes) -> bool:
    """The body's start decides where it can, since servers and proxies mislabel it."""
    if _JSON_START.match(start):
        return False
    return response.content_type == _EVENTS or _EVENT_START.match(start) is not None


class _Moved(Exception):
    pass


def _with_other_slash(url: URL, response: aiohttp.ClientResponse) -> URL | None:
    """The only redirect that we follow: any other could lead out of what the policy allows."""
    path = url.raw_path
    other = path.removesuffix("/") if path.endswith("/") else f"{path}/"
    location = response.headers.get("location", "").partition("?")[0]
    if response.status in (307, 308) and location.endswith(other):
        return url.with_path(other, encoded=True, keep_query=True)
    return None


async def _read(response: aiohttp.ClientResponse, payload: Payload, stop_after: int) -> None:
    while payload.size <= stop_after and (chunk := await response.content.readany()):
        payload.add(chunk)


async def _error_in(response: aiohttp.ClientResponse) -> ErrorData | None:
    with closing(Payload(_MAX_ERROR_BYTES)) as payload:
        await _read(response, payload, _MAX_ERROR_BYTES)
        try:
            error = payload.json()["error"]
            return error_of(error) if error else None
        except (ValueError, RecursionError, LookupError, TypeError):
            return None


async def _await_end(response: aiohttp.ClientResponse) -> None:
    """Give a body a moment to end: only then can its socket be used again."""
    if not response.content.is_eof():
        with suppress(TimeoutError, aiohttp.ClientError), anyio.move_on_after(0.02):
            await response.content.wait_eof()
