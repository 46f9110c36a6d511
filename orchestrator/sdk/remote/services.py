"""A server, as a `Run` uses a runtime."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING

import anyio

from orchestrator.api.sdk import messages as ms
from orchestrator.calls.handoffs import tool_for
from orchestrator.calls.mcp.paused_calls import WITHDRAWAL_SECONDS
from orchestrator.calls.mcp.pool import McpPool
from orchestrator.concurrency.tasks import Tasks, open_tasks
from orchestrator.core.access import Caller
from orchestrator.core.events import Suspension
from orchestrator.core.state import State
from orchestrator.core.suspension import origin_of, suspended_calls
from orchestrator.intake.order import Order
from orchestrator.runtime.feed import Feed
from orchestrator.sdk.remote.callbacks import Callbacks
from orchestrator.sdk.remote.http import Http
from orchestrator.sdk.remote.link import ClientLink
from orchestrator.sdk.remote.responses import RemoteResponses
from orchestrator.sdk.remote.settings import RemoteSettings
from orchestrator.sdk.remote.shelf import ServerShelf

if TYPE_CHECKING:
    from orchestrator.sdk.remote.server_log import ServerLog

_MOST_SUSPENDED = 1024


class RemoteServices:
    def __init__(self, settings: RemoteSettings, http: Http, pool: McpPool, tasks: Tasks) -> None:
        self.settings = settings
        self.responses = RemoteResponses(http)
        self.sessions = self.responses
        self._http = http
        self._pool = pool
        self._tasks = tasks
        self._shelving = anyio.Lock()
        self._kept: dict[str, str] = {}  # by a suspended call's origin. The log has it encrypted

    @property
    def runtime(self) -> RemoteServices:
        return self

    async def start(self, order: Order, forking: ms.Forking | None = None) -> Feed:
        await self._store_files(order)
        callbacks = Callbacks(
            order,
            self.settings,
            self._pool,
            self.responses,
            self._note_suspended,
            self._store_files,
        )
        start = ms.Start(
            callbacks.assigned(order),
            order.caller.user,
            _durable_key(order),
            order.called_by,
            order.delegated,
            order.spending.left if order.spending else None,
            {tool_for(name): name for name in order.team.names if name} if order.team else None,
            order.caller.trace_root,
            order.called_off,
            forking,
        )
        link = ClientLink(order, callbacks, self._http, self.responses)
        self._tasks.start("keep a link", partial(link.run, start))
        opened = await link.opened()
        return (
            await self.responses.follow(opened, order.caller) if isinstance(opened, str) else opened
        )

    async def holder_of(self, order: Order) -> Feed | None:
        holder = await self._http.get(
            f"{ms.PATH}/holder", ms.Holder, _durable_key(order), post=True
        )
        return await self.responses.follow(holder.id, order.caller) if holder.id else None

    def log(self) -> ServerLog:
        from orchestrator.sdk.remote.server_log import ServerLog

        return ServerLog(self._http)

    async def cancel(self, response_id: str, caller: Caller) -> State:
        """The server cannot reach the calls that are open in this process."""
        state = await self.responses.cancel(response_id, caller)
        for call in suspended_calls(state):
            kept = self._kept.pop(origin_of(state, call), None)
            if kept:
                with anyio.move_on_after(WITHDRAWAL_SECONDS):
                    await self._pool.withdraw(kept, caller.tenant, keyless=True)
        return state

    async def _store_files(self, order: Order) -> None:
        if order.own_files:
            await order.own_files.ensure(ServerShelf(self._http), self._shelving)

    def _note_suspended(self, origin: str, suspension: Suspension) -> None:
        self._kept[origin] = suspension.kept
        if len(self._kept) > _MOST_SUSPENDED:
            del self._kept[next(iter(self._kept))]


def _durable_key(order: Order) -> ms.DurableKey | None:
    if order.idempotency_key is None or order.identity is None:
        return None
    return ms.DurableKey(
        order.idempotency_key, sha256(order.identity).hexdigest(), order.caller.user
    )


@asynccontextmanager
async def open_remote(settings: RemoteSettings) -> AsyncIterator[RemoteServices]:
    async with AsyncExitStack() as stack:
        http = Http(settings)
        stack.push_async_callback(http.close)
        pool = await stack.enter_async_context(McpPool(settings))
        tasks = await stack.enter_async_context(open_tasks())
        yield RemoteServices(settings, http, pool, tasks)
