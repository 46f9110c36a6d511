"""What MCP's two HTTP transports have in common.

A message is posted from the task that sends it. So a call needs no task of its own, cancelling
it closes its request, and a fault reaches the caller with what we know: the HTTP status, or that
nothing was sent. No message is ever posted twice, except after a redirect while connecting.

Two things do run in tasks, of the connection's group: the listener, which reads the server's own
stream, and notices, which are messages that nobody waits for. Both are shielded, so that a
connection closes in order however it ends: the notices go out, the session is ended, and the
listener stops.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, NamedTuple, Self

import anyio
from mcp import MCPError
from mcp.shared.message import SessionMessage
from mcp_types import (
    ErrorData,
    JSONRPCMessage,
)
from yarl import URL

from orchestrator.calls.mcp.faults import (
    HttpStatus,
    NoReply,
    NotSent,
)
from orchestrator.calls.mcp.http.cookies import Cookies, callers_cookies
from orchestrator.calls.mcp.http.sockets import HttpReply, McpHost
from orchestrator.calls.mcp.messages import error_of
from orchestrator.calls.mcp.replies import Payload
from orchestrator.concurrency.tasks import Tasks
from orchestrator.concurrency.waiting import deadline_in, scope_type

EVENTS = "text/event-stream"

_FAREWELL_SECONDS = 2
_MAX_ERROR_BYTES = 64 * 1024
_MAX_NOTICES = 256
_MAX_CHALLENGE = 4096
_DEFAULT_HEADERS = {"user-agent": "responses-orchestrator"}
_FIXED_HEADERS = {
    "accept": f"application/json, {EVENTS}",
    "accept-encoding": "gzip",
    "content-type": "application/json",
}


class HttpPeer(NamedTuple):
    """Where a transport's requests go, and as whom."""

    host: McpHost
    url: URL
    headers: dict[str, str]
    cookies: Cookies
    limit: int  # of a reply, in bytes


class HttpTransport:
    """The SDK's `Transport`, and its own write stream."""

    def __init__(self, peer: HttpPeer, tasks: Tasks) -> None:
        self.session_id: str | None = None
        self.refusal: tuple[int, str] | None = None  # the last, with its challenge
        self._host = peer.host
        self._cookies = peer.cookies
        self._url = peer.url
        self._headers = _DEFAULT_HEADERS | peer.headers | _FIXED_HEADERS
        self._limit = peer.limit
        self._inbox, self._received = anyio.create_memory_object_stream[SessionMessage](16)
        self._tasks: Tasks | None = tasks  # until the streams close
        self._listening = scope_type()(shield=True)
        self._reader_ended = asyncio.Event()
        self._notices: set[anyio.Event] = set()  # each is set when its notice has been posted

    def change_headers(self, old: dict[str, str], new: dict[str, str]) -> None:
        dropped = old.items() - new.items()
        kept = self._headers.items() - dropped
        self._headers = dict(kept) | dict(new.items() - old.items())

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        try:
            await self._open()
            yield self._received, self
        finally:
            self._tasks = None
            self._inbox.close()
            self._received.close()
            try:
                with deadline_in(_FAREWELL_SECONDS, shield=True):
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
            with (
                suppress(NotSent, MCPError),
                await self._request("DELETE", self._url, self._headers) as response,
            ):
                response.let_end()

    async def stop_reading(self) -> None:
        """Let the SDK's reader end by itself. If it is cancelled, it leaves a cycle behind."""
        self._inbox.close()
        await self._reader_ended.wait()

    async def aclose(self) -> None:
        self._reader_ended.set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def _request(
        self, method: str, url: URL, headers: dict[str, str], message: JSONRPCMessage | None = None
    ) -> HttpReply:
        """Use the reply in a `with` block."""
        body = b""
        if message:
            body = message.model_dump_json(by_alias=True, exclude_unset=True).encode()
        cookies = callers_cookies.get()
        if cookies is None:
            cookies = self._cookies
        response = await self._host.request(method, url, cookies.added_to(headers, url), body)
        cookies.take(response.all_headers(b"set-cookie"), url)
        if response.status >= 400:
            with response:
                challenge = ", ".join(response.all_headers(b"www-authenticate"))[:_MAX_CHALLENGE]
                body_error = await _error_in(response)
            if response.status == 401 or (response.status == 403 and challenge):
                self.refusal = (response.status, challenge)
            raise HttpStatus(response.status, body_error, challenge)
        return response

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


async def read_body(response: HttpReply, payload: Payload, stop_after: int) -> None:
    while payload.size <= stop_after and (chunk := await response.read()):
        payload.add(chunk)


async def _error_in(response: HttpReply) -> ErrorData | None:
    with closing(Payload(_MAX_ERROR_BYTES)) as payload:
        await read_body(response, payload, _MAX_ERROR_BYTES)
        try:
            error = payload.json()["error"]
            return error_of(error) if error else None
        except (ValueError, RecursionError, LookupError, TypeError):
            return None
