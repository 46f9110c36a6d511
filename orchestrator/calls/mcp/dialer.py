"""Opening the SDK's client, by whichever transport and handshake the server takes."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any, Literal, Protocol

import anyio
from mcp import Client
from mcp.client.extension import advertise
from mcp.client.session import ClientRequestContext
from mcp_types import (
    ElicitRequestParams,
    ElicitResult,
    Implementation,
    ToolListChangedNotification,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from orchestrator.calls.mcp.explanations import rejection_in
from orchestrator.calls.mcp.faults import (
    ForbiddenEndpoint,
    HttpStatus,
    NotSent,
    OtherTransport,
)
from orchestrator.calls.mcp.http.cookies import Cookies
from orchestrator.calls.mcp.http.legacy_sse import LegacySse
from orchestrator.calls.mcp.http.sockets import McpSockets
from orchestrator.calls.mcp.http.streamable import StreamableHttp
from orchestrator.calls.mcp.http.transport import HttpPeer
from orchestrator.calls.mcp.known_server import KnownServer
from orchestrator.calls.mcp.redaction import Redactor
from orchestrator.calls.mcp.replies import MAX_LIST_BYTES
from orchestrator.calls.mcp.reply_repair import RepairedReplies
from orchestrator.calls.mcp.request_meta import MetaFilter
from orchestrator.calls.mcp.stdio import Child
from orchestrator.concurrency.tasks import Tasks
from orchestrator.settings import Settings

_TRIAL_SECONDS = 5.0
_CLIENT = Implementation(name="orchestrator", version=version("responses-orchestrator"))
_TASKS = advertise("io.modelcontextprotocol/tasks")
_WRONG_TRANSPORT = (400, 404, 405)
_Transport = Literal["http", "sse"]


class ClientUser(Protocol):
    async def use(self, client: Client) -> None:
        """The client is open until this returns."""

    async def on_question(self, request_id: int | str, params: dict[str, Any]) -> dict[str, Any]:
        """The server asks the user of a call that is open. Returns the answer."""

    def on_changed_tools(self) -> None: ...

    def on_progress(self, params: dict[str, Any]) -> None: ...

    def on_interruption(self) -> None:
        """The server's own stream has ended: it may have restarted."""

    def on_end(self) -> None:
        """No more messages can come."""


class Dialer:
    def __init__(
        self, server: KnownServer, settings: Settings, sockets: McpSockets, redactor: Redactor
    ) -> None:
        self.server = server
        self.headers = server.headers
        self.cookies = Cookies()
        self.http: StreamableHttp | None = None
        self._sockets = sockets
        self._redactor = redactor
        # JSON may spell a byte in six, and a result often holds its text twice.
        self._limit = max(8 * settings.max_result_bytes, 1024 * 1024)
        self._has_opened = False

    def renew(self, server: KnownServer) -> None:
        if self.http:
            self.http.change_headers(self.headers, server.headers)
        self.headers = server.headers
        self.server = server

    async def serve(self, user: ClientUser, tasks: Tasks) -> None:
        server = self.server
        discovers = server.discovers
        try:
            await self._serve(user, tasks, server.transport, discovers=discovers)
        except Exception as error:
            await self._serve_another_way(user, tasks, error, discovered=discovers)

    async def _serve_another_way(
        self, user: ClientUser, tasks: Tasks, error: Exception, *, discovered: bool
    ) -> None:
        """After a failure to connect, when no call can have been sent. Else it raises `error`."""
        cause = _first_cause(error)
        is_pinned = self.server.config.protocol in MODERN_PROTOCOL_VERSIONS
        if self._has_opened or is_pinned or isinstance(cause, NotSent):
            raise error
        if self.http and self.http.refusal and not rejection_in(cause, self._redactor):
            # The SDK then tries the older handshake, whose failure would hide the cause.
            status, challenge = self.http.refusal
            raise HttpStatus(status, None, challenge) from None
        if self.server.is_process:
            if not discovered:
                raise error
            # Some programs exit unless their first message is `initialize`.
            return await self._serve(user, tasks, "http", discovers=False)
        is_refused = isinstance(cause, HttpStatus) and cause.status in _WRONG_TRANSPORT
        if not (is_refused or isinstance(cause, OtherTransport)):
            raise error
        other: _Transport = "sse" if self.http else "http"
        try:
            # The stream of a server that is not of that kind may stay silent for ever.
            with anyio.fail_after(_TRIAL_SECONDS) as trial:
                await self._serve(user, tasks, other, discovers=other == "http", trial=trial)
        except Exception as second:
            cause = _first_cause(second)
            needs_login = isinstance(cause, HttpStatus) and cause.status in (401, 403)
            if self._has_opened or needs_login or isinstance(cause, ForbiddenEndpoint):
                raise
            raise error from None

    async def _serve(
        self,
        user: ClientUser,
        tasks: Tasks,
        transport: _Transport,
        *,
        discovers: bool,
        trial: anyio.CancelScope | None = None,
    ) -> None:
        async def on_message(message: object) -> None:
            if isinstance(message, ToolListChangedNotification):
                user.on_changed_tools()

        async def on_question(
            context: ClientRequestContext, params: ElicitRequestParams
        ) -> ElicitResult:
            asked = params.model_dump(by_alias=True, mode="json", exclude_none=True)
            return ElicitResult.model_validate(await user.on_question(context.request_id, asked))

        server = self.server
        pinned = server.config.protocol
        async with Client(
            self._streams(user, tasks, transport),
            mode="auto" if discovers and pinned != "2025-11-25" else "legacy",
            client_info=_CLIENT,
            message_handler=on_message,
            elicitation_callback=on_question,
            extensions=[_TASKS] if discovers else [],
            validate_tool_results=False,
            cache=None,
        ) as client:
            session = client.session
            if pinned in MODERN_PROTOCOL_VERSIONS and not is_stateless(client):
                raise NotSent(
                    f"it speaks MCP {client.protocol_version}, and its `protocol` is set to "
                    f"{pinned}. Change or remove that setting"
                )
            if trial:
                trial.deadline = math.inf
            self._has_opened = True
            server.transport = transport
            server.needs_handshake = not is_stateless(client)
            await user.use(client)
            if self.http:
                await self.http.stop_reading()
        _untie(session)

    @asynccontextmanager
    async def _streams(
        self, user: ClientUser, tasks: Tasks, transport: _Transport
    ) -> AsyncIterator[tuple[Any, Any]]:
        server = self.server
        target = server.target
        self.http = None
        if target.url is None:
            most = max(self._limit, MAX_LIST_BYTES)
            streams = Child(target.configured or "", server.config, self._redactor, most).streams()
        else:
            host = self._sockets.host(target.url, target.reach)
            url = target.url.with_user(None)
            peer = HttpPeer(host, url, self.headers, self.cookies, self._limit)
            if transport == "sse":
                streams = LegacySse(peer, tasks, target.may_post_to).streams()
            else:
                self.http = StreamableHttp(peer, tasks, server, user.on_interruption)
                streams = self.http.streams()
        async with streams as (read, write):
            replies = RepairedReplies(read, self._redactor, user.on_end, user.on_progress)
            yield replies, MetaFilter(write, replies.expect)


def is_stateless(client: Client) -> bool:
    return client.protocol_version in MODERN_PROTOCOL_VERSIONS


def _untie(session: Any) -> None:
    """A closed session and its dispatcher hold each other.

    Thousands of such cycles would pile up, and the collector would stall the loop to free them.
    """
    dispatcher = session._dispatcher
    dispatcher.on_stream_exception = None
    dispatcher._on_notify_intercept = None


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
