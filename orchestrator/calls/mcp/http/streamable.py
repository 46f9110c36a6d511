"""The streamable HTTP transport.

After a handshake, calls go through `StreamableHttp.ask` and not through the SDK.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakMethod

import anyio
from mcp import MCPError
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp_types import (
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    JSONRPCResponse,
)
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS
from yarl import URL

from orchestrator.calls.mcp.faults import (
    HttpStatus,
    NoReply,
    NotSent,
    OtherTransport,
    ReplyCut,
)
from orchestrator.calls.mcp.http.sockets import HttpReply
from orchestrator.calls.mcp.http.transport import EVENTS, HttpPeer, HttpTransport, read_body
from orchestrator.calls.mcp.known_server import KnownServer
from orchestrator.calls.mcp.messages import messages_in
from orchestrator.calls.mcp.open_calls import note_carried
from orchestrator.calls.mcp.replies import MAX_LIST_BYTES, Payload, ResumableEvents
from orchestrator.concurrency.tasks import Tasks

_VERSION = "mcp-protocol-version"
_SESSION = "mcp-session-id"
_OPENING = ("server/discover", "initialize")
_EVENT_START = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{]")
_VERSION_NAME = re.compile(r"[\w.-]{1,40}", re.ASCII)
_MAX_REPLY_BYTES = 1024**3  # where we stop counting a reply that is too long to keep
_RESUME_ATTEMPTS = 2
_FIRST_OWN_ID = 1_000_000_000  # out of the way of the SDK's ids

RpcReply = JSONRPCResponse | JSONRPCError
RestOfReply = Callable[[], Awaitable[RpcReply]]
_Reading = Callable[[], Awaitable[None]]


class StreamableHttp(HttpTransport):
    """Both generations: with a handshake and a session, and stateless."""

    def __init__(
        self,
        peer: HttpPeer,
        tasks: Tasks,
        server: KnownServer,
        on_interruption: Callable[[], None],
    ) -> None:
        """`on_interruption` is called when the server's own stream ends: it may have restarted."""
        super().__init__(peer, tasks)
        self._server = server
        self._on_interruption = WeakMethod(on_interruption)  # its owner holds this transport
        self._odd_version: str | None = None  # the server's, where the SDK is told another
        self._own_ids = count(_FIRST_OWN_ID)
        self._own_replies: dict[int | str, JSONRPCResponse | JSONRPCError | None] = {}

    @property
    def has_own_stream(self) -> bool:
        """Can the server speak outside its replies?"""
        return bool(self.session_id) and self._server.has_stream

    async def ask(self, method: str, params: dict[str, Any]) -> RpcReply | RestOfReply:
        """A request after a handshake, past the SDK's dispatcher, which nearly doubles its cost.

        If the reply is a stream, what is returned reads it, and must be called. Any task may.
        """
        request = JSONRPCRequest(
            jsonrpc="2.0", id=next(self._own_ids), method=method, params=params
        )
        rest: list[_Reading] = []
        sending = partial(self._exchange, request, self._headers, defer=rest.append)
        return await self._reply_to(request, sending) or partial(self._rest_of, request, rest[0])

    async def _rest_of(self, request: JSONRPCRequest, read: _Reading) -> RpcReply:
        reply = await self._reply_to(request, read)
        assert reply, "a stream ends with its reply, or raises"
        return reply

    async def _reply_to(self, request: JSONRPCRequest, read: _Reading) -> RpcReply | None:
        self._own_replies[request.id] = None
        try:
            await read()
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
            if self.has_own_stream:
                self._start_listener(self._listen)
        elif headers.get(_VERSION) not in MODERN_PROTOCOL_VERSIONS:  # there, to hang up cancels
            self._notify(partial(self._exchange, message, headers))

    async def _exchange(
        self,
        message: JSONRPCMessage,
        headers: dict[str, str],
        *,
        may_move: bool = False,
        defer: Callable[[_Reading], None] | None = None,
    ) -> None:
        with ExitStack() as held:
            response = held.enter_context(await self._request("POST", self._url, headers, message))
            if response.status >= 300:
                moved = _with_other_slash(self._url, response) if may_move else None
                if moved:
                    self._url = moved
                    raise _Moved
                raise HttpStatus(response.status)
            if not isinstance(message, JSONRPCRequest):
                return response.let_end()
            if message.method == "initialize" and response.header(_SESSION.encode()):
                self.session_id = response.header(_SESSION.encode())
                self._headers[_SESSION] = self.session_id
            limit = MAX_LIST_BYTES if message.method == "tools/list" else self._limit
            start = await response.read()
            if not _is_event_stream(response, start):
                with closing(Payload(limit)) as payload:
                    payload.add(start)
                    await read_body(response, payload, _MAX_REPLY_BYTES)
                    replies = messages_in(payload, message, is_body=True)
                for reply in replies:
                    if await self._pass_on(reply, message):
                        return
                raise NoReply(f"its reply {'holds no result' if replies else 'is not JSON-RPC'}")
            read = partial(self._read_stream, held.pop_all(), response, message, start, limit)
        return defer(read) if defer else await read()

    async def _read_stream(
        self,
        held: ExitStack,
        response: HttpReply,
        message: JSONRPCRequest,
        start: bytes,
        limit: int,
    ) -> None:
        events = ResumableEvents(limit)
        with held:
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
        elif request and isinstance(message, JSONRPCRequest):
            note_carried(message.id)
        await self._deliver(message)
        return answers

    def _note_version(self, named: object) -> None:
        known = (*HANDSHAKE_PROTOCOL_VERSIONS, *MODERN_PROTOCOL_VERSIONS)
        if isinstance(named, str) and named not in known and _VERSION_NAME.fullmatch(named):
            self._odd_version = named

    async def _read_events(
        self,
        response: HttpReply,
        events: ResumableEvents,
        request: JSONRPCRequest | None,
        start: bytes = b"",
    ) -> bool:
        """Read until `request` is answered (True) or the stream ends."""
        with closing(events), suppress(ReplyCut):
            chunk = start or await response.read()
            while chunk:
                if await self._pass_on_events(events.feed(chunk), request):
                    response.let_end()
                    return True
                chunk = await response.read()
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
        raise ReplyCut

    async def _get_events(self, events: ResumableEvents, request: JSONRPCRequest | None) -> bool:
        headers = self._headers | ({"last-event-id": events.last_id} if events.last_id else {})
        with await self._request("GET", self._url, headers) as response:
            start = b"" if response.content_type == EVENTS else await response.read()
            if not _is_event_stream(response, start):
                raise HttpStatus(response.status)
            return await self._read_events(response, events, request, start)

    async def _listen(self) -> None:
        """Read what the server says unasked, if it offers such a stream."""
        events = ResumableEvents(self._limit)
        try:
            while True:
                await self._get_events(events, None)
                if tell := self._on_interruption():
                    tell()
                await anyio.sleep(events.retry_seconds)
        except (NotSent, MCPError) as error:
            if isinstance(error, HttpStatus) and error.status == 405:
                self._server.has_stream = False


def _is_event_stream(response: HttpReply, start: bytes) -> bool:
    """The body's start decides where it can, since servers and proxies mislabel it."""
    if _JSON_START.match(start):
        return False
    return response.content_type == EVENTS or _EVENT_START.match(start) is not None


class _Moved(Exception):
    pass


def _with_other_slash(url: URL, response: HttpReply) -> URL | None:
    """The only redirect that we follow: any other could lead out of what the policy allows."""
    path = url.raw_path
    other = path.removesuffix("/") if path.endswith("/") else f"{path}/"
    location = response.header(b"location").partition("?")[0]
    if response.status in (307, 308) and location.endswith(other):
        return url.with_path(other, encoded=True, keep_query=True)
    return None
