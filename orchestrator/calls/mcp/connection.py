"""One connection of the SDK's client to one server.

The SDK must be entered and left in the same task, so the pool gives each connection a task, which
runs `run`. Calls run in their callers' tasks. Work that callers share, a listing or a probe, runs
in the connection's task group, so that one caller's cancellation does not fail the others.

A call is never sent twice, so a dead session must be found before the call. A reply shows for a
moment that the session lives. After that, or after any sign of trouble, `prepare` probes first.
"""

from __future__ import annotations

import asyncio
import math
import time
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import count
from secrets import token_hex
from typing import Any

import anyio
from mcp import Client, MCPError
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types import (
    EmptyResult,
    PingRequest,
)
from msgspec.structs import replace

from orchestrator.calls.mcp import listing, results
from orchestrator.calls.mcp.dialer import Dialer, is_stateless
from orchestrator.calls.mcp.explanations import (
    is_servers_answer,
    may_pass,
    outcome_of,
    reason_for,
    rejection_in,
)
from orchestrator.calls.mcp.faults import (
    HttpStatus,
    NoReply,
    NotSent,
)
from orchestrator.calls.mcp.http.cookies import Cookies, callers_cookies
from orchestrator.calls.mcp.http.sockets import McpSockets
from orchestrator.calls.mcp.http.streamable import StreamableHttp
from orchestrator.calls.mcp.known_server import KnownServer
from orchestrator.calls.mcp.open_calls import OpenCalls
from orchestrator.calls.mcp.progress import WatchedCall
from orchestrator.calls.mcp.request_meta import context_of
from orchestrator.calls.mcp.requests import CallRequests
from orchestrator.calls.mcp.rounds import (
    LONGEST_POLL_SECONDS,
    CallPlace,
    NextRequest,
    poll_fault,
    unfinished,
)
from orchestrator.calls.mcp.sdk_logs import redact_sdk_logs
from orchestrator.calls.mcp.shared_work import SharedWork
from orchestrator.calls.provider import CallContext, Rejected, Returned
from orchestrator.concurrency.tasks import Tasks
from orchestrator.concurrency.waiting import deadline_in, scope_type
from orchestrator.core.problems import Problem
from orchestrator.core.tools import ListedTool
from orchestrator.settings import Settings

CONNECT_SECONDS = 30.0  # to connect, and again to list, unless the server has its own timeout
PROBE_SECONDS = 5.0

_TIMEOUTS_WITH_PROGRESS = 10
_TELLING_SECONDS = 2.0
_TRUST_SECONDS = 2  # how long a reply shows that the server still knows our session


class McpConnection:
    def __init__(
        self, server: KnownServer, settings: Settings, sockets: McpSockets, process: str | None
    ) -> None:
        self.id = token_hex(8)
        self._process = process
        self.usable = True
        self.has_called = False
        self.has_own_tools = False  # its list has changed, perhaps for this session alone
        self._settings = settings
        self._config = server.config
        self._redactor = copy(server.redactor)  # `renew` adds to it
        self._dialer = Dialer(server, settings, sockets, self._redactor)
        self._call_seconds = self._config.timeout_seconds or settings.tool_timeout_seconds
        self._most_seconds = (
            self._config.max_call_seconds or _TIMEOUTS_WITH_PROGRESS * self._call_seconds
        )
        self._setup_seconds = max(
            min(CONNECT_SECONDS, self._call_seconds), self._config.timeout_seconds or 0
        )
        if server.is_process:  # starting a program may take longer than its calls
            self._setup_seconds = max(self._setup_seconds, CONNECT_SECONDS)
        self._client: Client | None = None
        self._requests: CallRequests | None = None
        self._open_calls = OpenCalls(settings.mcp_approval_seconds)
        self._failure = _unavailable("the connection was closed")
        self._settled = asyncio.Event()  # anyio's would cost every call a turn of the loop
        self._calls = 0
        self._tokens = count(1)
        self._watched: dict[str, WatchedCall] = {}  # by progress token
        self._trusted_until = math.inf
        self._polled_until = 0.0  # a task may be under way, which would end with the connection
        self._probe: SharedWork[None] | None = None
        self._listing: SharedWork[list[ListedTool] | Problem] | None = None
        self._listed_until = math.inf
        self._has_listed = False
        self._tasks: Tasks | None = None  # until it closes
        self._scope = scope_type()()
        self._closing = asyncio.Event()
        self.closed = asyncio.Event()

    @property
    def server(self) -> KnownServer:
        return self._dialer.server

    @property
    def _http(self) -> StreamableHttp | None:
        return self._dialer.http

    @property
    def is_open(self) -> bool:
        return self.usable and self._client is not None

    @property
    def can_send(self) -> bool:
        """Also while it retires."""
        return self._requests is not None

    @property
    def holds_calls(self) -> bool:
        return self._open_calls.holds_calls

    @property
    def keeps_state(self) -> bool:
        """Once it is open: could one call on it leave something for the next?"""
        return self._http is None or bool(self._http.session_id or self._dialer.cookies)

    @property
    def listed_until(self) -> float:
        return self._listed_until if self._listing else 0.0

    @property
    def is_closing(self) -> bool:
        return self._closing.is_set()

    def close(self) -> None:
        self.usable = False
        self._closing.set()
        if not (self._client and self._http):  # an open session ends more cheaply by returning
            self._scope.cancel()

    def retire(self) -> None:
        """Take no more calls, and close when those under way have ended."""
        self.usable = False
        if not self._calls:
            self.close()

    def renew(self, server: KnownServer) -> None:
        """Keep the session, and go on with this server's credentials."""
        self._dialer.renew(server)
        self._redactor.add(server.redactor)
        self._listing = None  # they may be offered other tools

    def catch_up(self) -> None:
        """With its server's OAuth token. The old transport has fixed its headers, so it ends."""
        if self._dialer.headers is not self.server.headers:
            self._dialer.renew(self.server)
            self._redactor.add(self.server.redactor)
            self._listing = None
            if self._http is None:
                self.retire()

    def mark_idle(self) -> None:
        """No response holds it now. The next one checks that the session is still there."""
        if self._http and self._http.session_id:
            self._trusted_until = 0

    def forget_tools(self) -> None:
        self._listing = None
        self.server.forget_tools()

    async def tools(self) -> list[ListedTool]:
        """Raises a Problem whose message is the bare reason."""
        await self._opened()
        if self._listing is None or (
            self._listing.has_ended and time.monotonic() >= self._listed_until
        ):
            self._listing = SharedWork(self._tasks, "mcp listing", self._list)
        tools = await self._listing.result()
        if not isinstance(tools, list):
            raise _copy(tools or self._failure)
        return tools

    async def prepare(self) -> None:
        """Do all that may be repeated before a call, which may not. Raises like `tools`."""
        client = await self._opened()
        if not self._has_listed and self._http and is_stateless(client):
            await self.tools()  # the SDK learns from it which arguments go in headers too
        if time.monotonic() >= self._trusted_until:
            if self._probe is None or self._probe.has_ended:
                self._probe = SharedWork(
                    self._tasks, "mcp probe", partial(self._probe_session, client)
                )
            await self._probe.result()
        if self.server.asks_without_call and self._open_calls.only_abandoned_remain:
            self._replace_unless_polled()
        if not self.usable:
            raise _copy(self._failure)

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        context: CallContext,
        cookies: Cookies | None,
        request: NextRequest | None,
        owner: object,
    ) -> Returned:
        """`cookies` are the caller's, where it shares this connection with others.

        The calls of one `owner` may be shown each other's questions.
        """
        requests = self._requests
        assert requests, "prepare comes first"
        task_seconds = self.server.task_seconds if name in self.server.task_tools else None
        meta = context_of(context) if self._config.forward_context else {}
        token = self._open_calls.token_of(request.state if request else None) or str(
            next(self._tokens)
        )
        meta["progressToken"] = token
        deadline = deadline_in(self._call_seconds)
        watched = WatchedCall(context, deadline, self._call_seconds, self._most_seconds)
        self._watched[token] = watched
        self.has_called = True
        self._calls += 1
        before = callers_cookies.set(cookies)
        try:
            with deadline:
                if request and request.task:
                    self._polled_until = time.monotonic() + 2 * LONGEST_POLL_SECONDS
                    result = await requests.about_task(request, owner)
                else:
                    result = await requests.call(
                        name, arguments, meta, request, owner, task_seconds
                    )
            if deadline.cancelled_caught:
                raise TimeoutError
            self._trust_session()
            if result.get("resultType") in ("input_required", "task"):
                shown = {key: result.get(key) for key in ("inputRequests", "statusMessage")}
                return unfinished(result | self._redactor.json(shown), self._place())
            limit = self._settings.max_result_bytes
            return await results.returned(result, limit, self._redactor, context.keep_meanwhile)
        except Exception as error:
            if isinstance(error, NotSent):
                self.usable = False
            elif not is_servers_answer(error):
                self._trusted_until = 0
            if request and request.task:
                reason = reason_for(error, self._call_seconds, self._redactor)
                returned: Returned = poll_fault(reason, may_pass=may_pass(error))
            else:
                returned = outcome_of(error, watched.waited, self._redactor)
            return replace(returned, rejection=rejection_in(error, self._redactor))
        finally:
            del self._watched[token]
            callers_cookies.reset(before)
            self._calls -= 1
            if not self.usable:
                self.retire()

    async def withdraw(self, held: str | None, task: str | None) -> bool:
        """Cancel a paused call's task, and decline its open questions. False if that failed."""
        requests = self._requests
        assert requests
        is_told = task is None
        if task:
            with anyio.move_on_after(_TELLING_SECONDS), suppress(Exception):
                await requests.about_task(NextRequest("tasks/cancel", task=task), None)
                is_told = True
        if held:
            with anyio.move_on_after(_TELLING_SECONDS):
                await self._open_calls.decline(held)
        return is_told

    def _place(self) -> CallPlace:
        target = self.server.target
        is_bare = not (target.headers or target.holder or self.server.has_secrets)
        url = str(target.url) if target.url and is_bare else None
        return CallPlace(
            self.id, self._process, target.configured, target.holder, url, target.url_digest
        )

    def _replace_unless_polled(self) -> None:
        """A call that was given up may ask at any time. Only a new connection is free of it."""
        if not self._calls and time.monotonic() > self._polled_until:
            self.retire()

    def _trust_session(self) -> None:
        has_session = self._http and self._http.session_id
        self._trusted_until = time.monotonic() + _TRUST_SECONDS if has_session else math.inf

    async def _probe_session(self, client: Client) -> None:
        try:
            with deadline_in(PROBE_SECONDS) as deadline:
                if is_stateless(client):  # which has no ping
                    await client.session.list_tools()
                else:
                    await client.session.send_request(PingRequest(), EmptyResult)
        except (NotSent, NoReply, HttpStatus, ConnectionClosedError) as error:
            if self._config.oauth and rejection_in(error, self._redactor):
                return None  # the session may well live, and the call will get a new token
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
                tools = await listing.all_tools(await self._opened(), self._settings, self.server)
            self._trust_session()
            self._has_listed = True
            lifetime = self._settings.tool_list_seconds
            return tools
        except Problem as problem:
            return problem
        except Exception as error:
            self.retire()
            self._note_failure(error)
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
        redact_sdk_logs(self._redactor)
        try:
            async with anyio.create_task_group() as group:
                self._tasks = Tasks(group)
                await self._stay_connected(self._tasks)
                group.cancel_scope.cancel()
        finally:
            self.closed.set()

    async def _stay_connected(self, tasks: Tasks) -> None:
        self._scope.deadline = asyncio.get_running_loop().time() + self._setup_seconds
        server = self.server
        discovers = server.discovers
        try:
            with self._scope:
                await self._dialer.serve(self, tasks)
            if self.usable:
                raise TimeoutError
        except Exception as error:
            # A program may hang on a first message that it does not know.
            hung = isinstance(error, TimeoutError) and server.is_process
            server.needs_handshake = hung and discovers
            self._note_failure(error)
        finally:
            self.usable = False
            self._closing.set()
            self._client = None
            self._requests = None
            self._open_calls.close()
            self._tasks = None
            self._settled.set()

    def _note_failure(self, error: Exception) -> None:
        reason = reason_for(error, self._setup_seconds, self._redactor)
        rejection = rejection_in(error, self._redactor)
        self._failure = Rejected(reason, rejection) if rejection else _unavailable(reason)

    # What the dialer calls.

    async def use(self, client: Client) -> None:
        self._scope.deadline = math.inf
        await self._follow_changes(client)
        self._trust_session()
        self.server.keeps_state = self.keeps_state
        self._client = client
        assert self._tasks
        self._requests = CallRequests(client, self._http, self._open_calls, self._tasks)
        self._settled.set()
        await self._closing.wait()

    async def on_question(self, request_id: int | str, params: dict[str, Any]) -> dict[str, Any]:
        if not self._open_calls.knows_call_of(request_id, params):
            self.server.asks_without_call = True
        return await self._open_calls.answer(request_id, params)

    def on_changed_tools(self) -> None:
        self.has_own_tools = self.has_called and self.keeps_state
        self.forget_tools()

    def on_progress(self, params: dict[str, Any]) -> None:
        watched = self._watched.get(str(params.get("progressToken")))
        if watched:
            watched.hear(params, self._redactor)

    def on_interruption(self) -> None:
        self._trusted_until = 0
        if self.usable:  # otherwise we ended it ourselves
            self.forget_tools()

    def on_end(self) -> None:
        if self._client:  # before that, the handshake fails and says why
            self.retire()

    async def _follow_changes(self, client: Client) -> None:
        """A stateless server only reports changes to those who subscribe."""
        tools = client.server_capabilities.tools
        if not (is_stateless(client) and tools and tools.list_changed):
            return
        answered = anyio.Event()

        async def follow() -> None:
            # If it ends, the list is still renewed when it expires.
            with suppress(Exception):
                async with client.listen(tools_list_changed=True) as changes:
                    answered.set()
                    async for _ in changes:
                        self.on_changed_tools()
            answered.set()
            if self.usable:
                self.forget_tools()

        assert self._tasks
        self._tasks.start_shared("mcp tool changes", follow)
        with anyio.move_on_after(1):
            await answered.wait()


def _unavailable(reason: str) -> Problem:
    return Problem(reason, status=424, code="http_error")


def _copy(problem: Problem) -> Problem:
    """An exception that is raised again keeps every traceback, and so every caller, alive."""
    if isinstance(problem, Rejected):
        return Rejected(problem.message, problem.rejection)
    return Problem(problem.message, status=problem.status, code=problem.code)
