"""One connection of the SDK's client to one server.

The SDK must be entered and left in the same task, so the pool gives each connection a task, which
runs `run`. Calls run in their callers' tasks. Work that callers share, a listing or a probe, runs
in the connection's task group, so that one caller's cancellation does not fail the others.

A call is never sent twice, so a dead session must be found before the call. A reply shows for a
moment that the session lives. After that, or after any sign of trouble, `prepare` probes first.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from copy import copy
from functools import partial
from importlib.metadata import version
from typing import Any, Generic, Literal, TypeVar

import aiohttp
import anyio
from mcp import Client, MCPError
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types import (
    CONNECTION_CLOSED,
    PARSE_ERROR,
    REQUEST_TIMEOUT,
    EmptyResult,
    Implementation,
    JSONRPCError,
    PingRequest,
    ToolListChangedNotification,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from orchestrator.calls.mcp import listing, results
from orchestrator.calls.mcp.cookies import Cookies, callers_cookies
from orchestrator.calls.mcp.known_server import KnownServer
from orchestrator.calls.mcp.outcomes import not_run
from orchestrator.calls.mcp.redaction import Redactor
from orchestrator.calls.mcp.replies import MAX_LIST_BYTES
from orchestrator.calls.mcp.reply_repair import RepairedReplies, as_sent
from orchestrator.calls.mcp.request_meta import MetaFilter, context_of, forwarded
from orchestrator.calls.mcp.stdio import Child
from orchestrator.calls.mcp.transports import (
    ForbiddenEndpoint,
    HttpStatus,
    LegacySse,
    NoReply,
    NotSent,
    OtherTransport,
    StreamableHttp,
)
from orchestrator.calls.provider import CallContext, Returned
from orchestrator.concurrency.tasks import Tasks
from orchestrator.concurrency.waiting import scope_type
from orchestrator.core.events import CallResult, Outcome
from orchestrator.core.items import CallError, HttpError, ProtocolError
from orchestrator.core.problems import Problem
from orchestrator.core.tools import ListedTool
from orchestrator.settings import Settings

CONNECT_SECONDS = 30.0  # to connect, and again to list, unless the server has its own timeout
PROBE_SECONDS = 5.0
SDK_LOGGERS = ("client", "mcp.shared.jsonrpc_dispatcher")

_TRUST_SECONDS = 2  # how long a reply shows that the server still knows our session
_MAX_MESSAGE = 2000
_CLIENT = Implementation(name="orchestrator", version=version("responses-orchestrator"))
_WRONG_TRANSPORT = (400, 404, 405)
_T = TypeVar("_T")
_Transport = Literal["http", "sse"]

_redactor: ContextVar[Redactor] = ContextVar("redactor")


def _redact_record(record: logging.LogRecord) -> bool:
    """The SDK logs what it cannot parse. Other users of it in this process are left alone."""
    redactor = _redactor.get(None)
    if redactor:
        record.msg = redactor.text(record.getMessage())
        record.args = ()
        record.exc_info = None
    return True


for _name in SDK_LOGGERS:
    logging.getLogger(_name).addFilter(_redact_record)


class _SharedWork(Generic[_T]):
    """Work that callers wait for and cannot cancel. With no `tasks`, it has ended at once."""

    def __init__(self, tasks: Tasks | None, name: str, work: Callable[[], Awaitable[_T]]) -> None:
        self._value: _T | None = None
        self._ended = asyncio.Event()
        if tasks:
            tasks.start_shared(name, partial(self._run, work))
        else:
            self._ended.set()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    async def result(self) -> _T | None:
        """None if its connection closed."""
        await self._ended.wait()
        return self._value

    async def _run(self, work: Callable[[], Awaitable[_T]]) -> None:
        try:
            self._value = await work()
        finally:
            self._ended.set()


class McpConnection:
    def __init__(
        self, server: KnownServer, settings: Settings, sockets: aiohttp.ClientSession
    ) -> None:
        target = server.target
        self.usable = True
        self.has_called = False
        self.has_own_tools = False  # its list has changed, perhaps for this session alone
        self._server = server
        self._target = target
        self._settings = settings
        self._config = server.config
        self._sockets = sockets
        self._redactor = copy(server.redactor)  # `renew` adds to it
        self._cookies = Cookies()
        self._call_seconds = self._config.timeout_seconds or settings.tool_timeout_seconds
        self._setup_seconds = max(
            min(CONNECT_SECONDS, self._call_seconds), self._config.timeout_seconds or 0
        )
        if target.url is None:  # starting a program may take longer than its calls
            self._setup_seconds = max(self._setup_seconds, CONNECT_SECONDS)
        self._http: StreamableHttp | None = None
        self._client: Client | None = None
        self._failure = _unavailable("the connection was closed")
        self._settled = asyncio.Event()  # anyio's would cost every call a turn of the loop
        self._calls = 0
        self._trusted_until = math.inf
        self._probe: _SharedWork[None] | None = None
        self._listing: _SharedWork[list[ListedTool] | Problem] | None = None
        self._listed_until = math.inf
        self._has_listed = False
        self._tasks: Tasks | None = None  # until it closes
        self._scope = anyio.CancelScope()
        self.closed = anyio.Event()

    @property
    def is_open(self) -> bool:
        return self.usable and self._client is not None

    @property
    def keeps_state(self) -> bool:
        """Once it is open: could one call on it leave something for the next?"""
        return self._http is None or bool(self._http.session_id or self._cookies)

    @property
    def listed_until(self) -> float:
        return self._listed_until if self._listing else 0.0

    @property
    def is_closing(self) -> bool:
        return self._scope.cancel_called

    def close(self) -> None:
        self.usable = False
        self._scope.cancel()

    def retire(self) -> None:
        """Take no more calls, and close when those under way have ended."""
        self.usable = False
        if not self._calls:
            self.close()

    def renew(self, server: KnownServer) -> None:
        """Keep the session, and go on with this server's credentials."""
        if self._http:
            old = self._target.request_headers()
            self._http.change_headers(old, server.target.request_headers())
        self._server = server
        self._target = server.target
        self._redactor.add(server.redactor)
        self._listing = None  # they may be offered other tools

    def mark_idle(self) -> None:
        """No response holds it now. The next one checks that the session is still there."""
        if self._http and self._http.session_id:
            self._trusted_until = 0

    def forget_tools(self) -> None:
        self._listing = None
        self._server.forget_tools()

    def _note_changed_tools(self) -> None:
        self.has_own_tools = self.has_called and self.keeps_state
        self.forget_tools()

    async def tools(self) -> list[ListedTool]:
        """Raises a Problem whose message is the bare reason."""
        await self._opened()
        if self._listing is None or (
            self._listing.has_ended and time.monotonic() >= self._listed_until
        ):
            self._listing = _SharedWork(self._tasks, "mcp listing", self._list)
        tools = await self._listing.result()
        if not isinstance(tools, list):
            raise _copy(tools or self._failure)
        return tools

    async def prepare(self) -> None:
        """Do all that may be repeated before a call, which may not. Raises like `tools`."""
        client = await self._opened()
        if not self._has_listed and self._http and _is_stateless(client):
            await self.tools()  # the SDK learns from it which arguments go in headers too
        if time.monotonic() >= self._trusted_until:
            if self._probe is None or self._probe.has_ended:
                self._probe = _SharedWork(
                    self._tasks, "mcp probe", partial(self._probe_session, client)
                )
            await self._probe.result()
        if not self.usable:
            raise _copy(self._failure)

    async def call(
        self, name: str, arguments: dict[str, Any], context: CallContext, cookies: Cookies | None
    ) -> Returned:
        """`cookies` are the caller's, where it shares this connection with others."""
        assert self._client, "prepare comes first"
        meta = context_of(context) if self._config.forward_context else None
        self.has_called = True
        self._calls += 1
        before = callers_cookies.set(cookies)
        try:
            with _deadline_in(self._call_seconds) as deadline:
                result = await self._send_call(self._client, name, arguments, meta)
            if deadline.cancelled_caught:
                raise TimeoutError
            self._trust_session()
            limit = self._settings.max_result_bytes
            return await results.returned(result, limit, self._redactor, context.keep_meanwhile)
        except Exception as error:
            return self._fault_of_call(error)
        finally:
            callers_cookies.reset(before)
            self._calls -= 1
            if not self.usable:
                self.retire()

    async def _send_call(
        self, client: Client, name: str, arguments: dict[str, Any], meta: dict[str, str] | None
    ) -> dict[str, Any]:
        if self._http is None or _is_stateless(client):
            # The session's method: the client's may send a call again.
            result = await client.session.call_tool(
                name, arguments, meta=forwarded(meta) if meta else None
            )
            return as_sent(result)
        params = {"name": name, "arguments": arguments} | ({"_meta": meta} if meta else {})
        reply = await self._http.ask("tools/call", params)
        if isinstance(reply, JSONRPCError):
            raise MCPError(reply.error.code, reply.error.message)
        return reply.result

    def _fault_of_call(self, error: Exception) -> Returned:
        reason = self._reason(error, self._call_seconds)
        if isinstance(error, NotSent):
            self.usable = False
            return not_run(reason)
        if isinstance(error, HttpStatus):
            self._trusted_until = 0
            if error.status in (502, 504):  # a proxy speaking, which cannot know
                return _failed("unknown", HttpError(error.status, _may_have_run(reason)))
            if error.body and error.status == 400:
                return _failed("error", ProtocolError(error.code, self._quote(error.body.message)))
            return _failed("error", HttpError(error.status, f"The call failed: {reason}."))
        if isinstance(error, MCPError) and not isinstance(error, NoReply | ConnectionClosedError):
            if error.code == PARSE_ERROR:  # also the SDK's word for a reply that it cannot read
                return _failed("unknown", ProtocolError(error.code, _may_have_run(reason)))
            return _failed("error", ProtocolError(error.code, self._quote(error.message)))
        self._trusted_until = 0
        code = REQUEST_TIMEOUT if isinstance(error, TimeoutError) else CONNECTION_CLOSED
        if isinstance(error, ValueError):
            code = PARSE_ERROR
        return _failed("unknown", ProtocolError(code, _may_have_run(reason)))

    def _reason(self, error: BaseException, waited: float) -> str:
        """Of a library's text nothing is used, and the server's is redacted."""
        match error:
            case BaseExceptionGroup():
                return self._reason(error.exceptions[0], waited)
            case TimeoutError():
                return f"it did not answer within {waited:g} s"
            case NotSent() | NoReply():
                return str(error)
            case ConnectionClosedError():
                return "the connection was lost"
            case HttpStatus():
                said = f" ({self._quote(error.body.message)})" if error.body else ""
                return f"it answered HTTP {error.status}{said}"
            case MCPError():
                return f"it answered with error {error.code} ({self._quote(error.message)})"
        return f"its reply does not follow the protocol ({type(error).__name__})"

    def _quote(self, message: str) -> str:
        return self._redactor.text(message)[:_MAX_MESSAGE]

    def _trust_session(self) -> None:
        has_session = self._http and self._http.session_id
        self._trusted_until = time.monotonic() + _TRUST_SECONDS if has_session else math.inf

    def _suspect_restart(self) -> None:
        self._trusted_until = 0
        if self.usable:  # otherwise we ended it ourselves
            self.forget_tools()

    async def _probe_session(self, client: Client) -> None:
        try:
            with _deadline_in(PROBE_SECONDS) as deadline:
                if _is_stateless(client):  # which has no ping
                    await client.session.list_tools()
                else:
                    await client.session.send_request(PingRequest(), EmptyResult)
        except (NotSent, NoReply, HttpStatus, ConnectionClosedError):
            return self.retire()
        except (MCPError, ValueError):
            pass  # any answer will do
        if deadline.cancelled_caught and not self._calls:  # with calls, it may only be busy
            return self.retire()
        self._trust_session()

    async def _list(self) -> list[ListedTool] | Problem:
        lifetime = 0.0
        try:
            with anyio.fail_after(self._setup_seconds):
                tools = await listing.all_tools(await self._opened(), self._settings, self._server)
            self._trust_session()
            self._has_listed = True
            lifetime = self._settings.tool_list_seconds
            return tools
        except Problem as problem:
            return problem
        except Exception as error:
            self.retire()
            self._failure = _unavailable(self._reason(error, self._setup_seconds))
            return self._failure
        finally:
            self._listed_until = time.monotonic() + lifetime

    async def _opened(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise _copy(self._failure)
        return self._client

    async def run(self) -> None:
        """Connect, and stay connected until `close`, a fault or a cancellation."""
        _redactor.set(self._redactor)
        try:
            async with anyio.create_task_group() as group:
                self._tasks = Tasks(group)
                await self._stay_connected()
                group.cancel_scope.cancel()
        finally:
            self.closed.set()

    async def _stay_connected(self) -> None:
        self._scope.deadline = anyio.current_time() + self._setup_seconds
        server = self._server
        discovers = server.transport == "http" and not server.needs_handshake
        try:
            with self._scope:
                try:
                    await self._serve(server.transport, discovers=discovers)
                except Exception as error:
                    await self._serve_another_way(error, discovered=discovers)
            if self.usable:
                raise TimeoutError
        except Exception as error:
            # A program may hang on a first message that it does not know.
            hung = isinstance(error, TimeoutError) and server.is_process
            server.needs_handshake = hung and discovers
            self._failure = _unavailable(self._reason(error, self._setup_seconds))
        finally:
            self.close()
            self._client = None
            self._tasks = None
            self._settled.set()

    async def _serve_another_way(self, error: Exception, *, discovered: bool) -> None:
        """After a failure to connect, when no call can have been sent. Else it raises `error`."""
        cause = _first_cause(error)
        if self._client or isinstance(cause, NotSent):
            raise error
        if self._server.is_process:
            if not discovered:
                raise error
            # Some programs exit unless their first message is `initialize`.
            return await self._serve("http", discovers=False)
        is_refused = isinstance(cause, HttpStatus) and cause.status in _WRONG_TRANSPORT
        if not (is_refused or isinstance(cause, OtherTransport)):
            raise error
        other: _Transport = "sse" if self._http else "http"
        try:
            # The stream of a server that is not of that kind may stay silent for ever.
            with anyio.fail_after(PROBE_SECONDS) as trial:
                await self._serve(other, discovers=other == "http", trial=trial)
        except Exception as second:
            cause = _first_cause(second)
            needs_login = isinstance(cause, HttpStatus) and cause.status in (401, 403)
            if self._client or needs_login or isinstance(cause, ForbiddenEndpoint):
                raise
            raise error from None

    async def _serve(
        self, transport: _Transport, *, discovers: bool, trial: anyio.CancelScope | None = None
    ) -> None:
        server = self._server
        self._http = None
        async with Client(
            self._transport(transport),
            mode="auto" if discovers else "legacy",
            client_info=_CLIENT,
            message_handler=self._on_message,
            validate_tool_results=False,
            cache=None,
        ) as client:
            self._scope.deadline = math.inf
            if trial:
                trial.deadline = math.inf
            await self._follow_changes(client)
            self._trust_session()
            server.transport = transport
            server.needs_handshake = not _is_stateless(client)
            server.keeps_state = self.keeps_state
            self._client = client
            self._settled.set()
            await anyio.sleep_forever()

    @asynccontextmanager
    async def _transport(self, transport: _Transport) -> AsyncIterator[tuple[Any, Any]]:
        async with AsyncExitStack() as stack:
            url = self._target.url
            # JSON may spell a byte in six, and a result often holds its text twice.
            limit = max(8 * self._settings.max_result_bytes, 1024 * 1024)
            if url is None:
                label = self._target.configured or ""
                most = max(limit, MAX_LIST_BYTES)
                streams = Child(label, self._config, self._redactor, most).streams()
            else:
                headers = self._target.request_headers()
                endpoint = (self._sockets, self._cookies, url.with_user(None), headers, limit)
                if transport == "sse":
                    streams = LegacySse(*endpoint, self._target.may_post_to).streams()
                else:
                    self._http = StreamableHttp(*endpoint, self._server, self._suspect_restart)
                    streams = self._http.streams()
            read, write = await stack.enter_async_context(streams)
            replies = RepairedReplies(read, self._redactor, self._on_end)
            yield replies, MetaFilter(write, replies.expect)

    def _on_end(self) -> None:
        if self._client:  # before that, the handshake fails and says why
            self.retire()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, ToolListChangedNotification):
            self._note_changed_tools()

    async def _follow_changes(self, client: Client) -> None:
        """A stateless server only reports changes to those who subscribe."""
        tools = client.server_capabilities.tools
        if not (_is_stateless(client) and tools and tools.list_changed):
            return
        answered = anyio.Event()

        async def follow() -> None:
            # If it ends, the list is still renewed when it expires.
            with suppress(Exception):
                async with client.listen(tools_list_changed=True) as changes:
                    answered.set()
                    async for _ in changes:
                        self._note_changed_tools()
            answered.set()
            if self.usable:
                self.forget_tools()

        assert self._tasks
        self._tasks.start_shared("mcp tool changes", follow)
        with anyio.move_on_after(1):
            await answered.wait()


def _deadline_in(seconds: float) -> anyio.CancelScope:
    """For the path of a call, where `anyio.fail_after` would take a twentieth of the CPU."""
    return scope_type()(deadline=asyncio.get_running_loop().time() + seconds)


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _is_stateless(client: Client) -> bool:
    return client.protocol_version in MODERN_PROTOCOL_VERSIONS


def _unavailable(reason: str) -> Problem:
    return Problem(reason, status=424, code="http_error")


def _copy(problem: Problem) -> Problem:
    """An exception that is raised again keeps every traceback, and so every caller, alive."""
    return Problem(problem.message, status=problem.status, code=problem.code)


def _failed(outcome: Outcome, error: CallError) -> Returned:
    return Returned(outcome, CallResult(error=error))


def _may_have_run(reason: str) -> str:
    return f"No result from the MCP server: {reason}. The tool may have run."
