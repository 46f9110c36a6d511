"""The pool of MCP connections: one for each server, tenant and set of credentials.

A response holds a server through an `_McpProvider`, and shares the target's slot with every other
holder. A slot that nobody holds is idle: it is dropped after a while, or sooner to make room.

Each connection runs in a task of the pool's, so it does not depend on the request that opened it.
Leaving the pool's block, in whatever way, closes the connections and then their sockets.
"""

from __future__ import annotations

import asyncio
import importlib
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import aiohttp
import anyio
from msgspec.structs import replace

from orchestrator.calls.mcp.outcomes import not_run
from orchestrator.calls.mcp.targets import Policy, Target
from orchestrator.calls.provider import CallContext, Provider, Returned
from orchestrator.concurrency.tasks import open_tasks
from orchestrator.core.events import DEFAULT_DISPLAY
from orchestrator.core.problems import Problem
from orchestrator.core.tools import ListedTool, McpTool
from orchestrator.safety.addresses import Reach, connector
from orchestrator.settings import Settings

if TYPE_CHECKING:
    from orchestrator.calls.mcp.connection import McpConnection

MAX_CONNECTIONS = 1024
MAX_CONNECTIONS_PER_TENANT = 512
IDLE_SECONDS = 300.0

_CLOSE_SOCKETS_SECONDS = 5.0
_T = TypeVar("_T")


@dataclass(slots=True)
class _Slot:
    """A target's place in the pool. Its connection is replaced after a fault."""

    connection: McpConnection | None = None
    holders: int = 0


class McpPool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._policy = Policy(settings)
        self._slots: dict[Target, _Slot] = {}
        self._per_tenant: Counter[str | None] = Counter()
        self._idle: dict[Target, asyncio.TimerHandle] = {}  # the longest idle comes first
        self._connections: set[McpConnection] = set()  # with those that are closing
        self._sockets: dict[Reach, aiohttp.TCPConnector] = {}
        self._connection_type: type[McpConnection] | None = None
        self._importing = anyio.Lock()
        self._exits = AsyncExitStack()
        self._closed = False

    async def __aenter__(self) -> Self:
        self._exits.push_async_callback(self._close_sockets)
        self._tasks = await self._exits.enter_async_context(open_tasks())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        for target in list(self._idle):
            self._drop(target)
        for connection in self._connections:
            connection.close()
        await self._exits.aclose()

    async def _close_sockets(self) -> None:
        with anyio.move_on_after(_CLOSE_SOCKETS_SECONDS, shield=True):
            for sockets in self._sockets.values():
                await sockets.close()

    def server(self, spec: McpTool, tenant: str, *, keyless: bool, param: str) -> Provider:
        """A response's hold on a server, with no I/O yet. Raises a 400 if it is not allowed."""
        target = self._policy.target(spec, tenant, keyless=keyless, param=param)
        return _McpProvider(self, target, spec)

    async def forget(self) -> None:
        """Close idle connections, and drop every cached tool list."""
        for target in list(self._idle):
            self._drop(target)
        for connection in self._connections:
            connection.forget_tools()
        closing = [connection for connection in self._connections if connection.is_closing]
        for connection in closing:
            await connection.closed.wait()

    def _acquire(self, target: Target) -> _Slot:
        slot = self._slots.get(target)
        if slot is None:
            self._make_room(target.tenant)
            slot = _Slot()
            self._slots[target] = slot
            self._per_tenant[target.tenant] += 1
        elif target in self._idle:
            self._idle.pop(target).cancel()
        slot.holders += 1
        return slot

    def _release(self, target: Target, slot: _Slot) -> None:
        slot.holders -= 1
        if slot.holders:
            return
        if slot.connection and slot.connection.usable:
            slot.connection.mark_idle()
            loop = asyncio.get_running_loop()
            self._idle[target] = loop.call_later(IDLE_SECONDS, self._drop, target)
        else:
            self._drop(target)

    def _make_room(self, tenant: str | None) -> None:
        tenant_is_full = self._per_tenant[tenant] >= MAX_CONNECTIONS_PER_TENANT
        if not tenant_is_full and len(self._slots) < MAX_CONNECTIONS:
            return
        for target in self._idle:
            if not tenant_is_full or target.tenant == tenant:
                return self._drop(target)
        limit = MAX_CONNECTIONS_PER_TENANT if tenant_is_full else MAX_CONNECTIONS
        reason = f"all {limit} MCP connections are in use; try again shortly"
        raise Problem(reason, status=429, code="rate_limit_exceeded", retry_after=1)

    def _drop(self, target: Target) -> None:
        if target in self._idle:
            self._idle.pop(target).cancel()
        self._per_tenant[target.tenant] -= 1
        connection = self._slots.pop(target).connection
        if connection:
            connection.retire()

    async def _connection(self, target: Target, slot: _Slot) -> McpConnection:
        if self._connection_type is None:
            # The SDK takes most of a second to import, and tens of megabytes.
            async with self._importing:
                name = "orchestrator.calls.mcp.connection"
                module = await anyio.to_thread.run_sync(
                    importlib.import_module, name, abandon_on_cancel=True
                )
                self._connection_type = module.McpConnection
        if self._closed or not slot.holders:
            raise Problem("the connection was closed", status=503, code="server_error")
        if slot.connection is None or not slot.connection.usable:
            if target.reach not in self._sockets:
                self._sockets[target.reach] = connector(target.reach)
            assert self._connection_type
            opened = self._connection_type(target, self._settings, self._sockets[target.reach])
            self._connections.add(opened)
            self._tasks.start_shared("mcp connection", partial(self._run, opened))
            slot.connection = opened
        return slot.connection

    async def _run(self, connection: McpConnection) -> None:
        try:
            await connection.run()
        finally:
            self._connections.discard(connection)


class _McpProvider:
    display = DEFAULT_DISPLAY

    def __init__(self, pool: McpPool, target: Target, spec: McpTool) -> None:
        self._pool = pool
        self._target = target
        self._spec = spec
        self._label = spec.server_label
        self._slot: _Slot | None = None

    async def list_tools(self) -> list[ListedTool]:
        try:
            _, tools = await self._connected(lambda connection: connection.tools())
        except Problem as problem:
            raise Problem(
                f"Could not list the tools of MCP server {self._label!r}: {problem.message}.",
                status=problem.status,
                code=problem.code,
                param="tools",
                retry_after=problem.retry_after,
            ) from None
        return [
            replace(tool, needs_approval=True) if self._spec.needs_approval(tool) else tool
            for tool in tools
            if self._spec.allows(tool)
        ]

    async def call(self, name: str, arguments: dict[str, Any], context: CallContext) -> Returned:
        try:
            connection, _ = await self._connected(lambda connection: connection.prepare())
        except Problem as problem:
            return not_run(problem.message)
        return await connection.call(name, arguments, context)

    def release(self) -> None:
        slot = self._slot
        self._slot = None
        if slot:
            self._pool._release(self._target, slot)

    async def _connected(
        self, step: Callable[[McpConnection], Awaitable[_T]]
    ) -> tuple[McpConnection, _T]:
        """Take a step that is safe to repeat, again on a new connection if the old one is dead."""
        if self._slot is None:
            self._slot = self._pool._acquire(self._target)
        slot = self._slot
        connection = await self._pool._connection(self._target, slot)
        was_open = connection.is_open
        try:
            return connection, await step(connection)
        except Problem:
            if connection.usable or not was_open:
                raise
        connection = await self._pool._connection(self._target, slot)
        return connection, await step(connection)
