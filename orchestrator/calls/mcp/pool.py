"""The owner of every MCP connection of a process.

Each connection runs in a task of the pool's, so it does not depend on the request that opened it.
Leaving the pool's block, in whatever way, closes the connections and then their sockets. `slots`
says how long a connection is kept, and `provider` who may use it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Self
from weakref import WeakValueDictionary

import anyio
from msgspec import DecodeError, json
from msgspec.structs import replace

from orchestrator.calls.mcp.known_server import KnownServer
from orchestrator.calls.mcp.lineage import calls_before, note_summary
from orchestrator.calls.mcp.oauth.desk import OAuthDesk
from orchestrator.calls.mcp.oauth.holders import holder_for
from orchestrator.calls.mcp.oauth.provider import OAuthProvider
from orchestrator.calls.mcp.paused_calls import PausedCalls
from orchestrator.calls.mcp.provider import McpProvider
from orchestrator.calls.mcp.rounds import CallPlace, KeptCall
from orchestrator.calls.mcp.slots import Clue, Slot, Slots
from orchestrator.calls.mcp.targets import Policy, Target
from orchestrator.concurrency.tasks import open_tasks
from orchestrator.concurrency.threads import import_in_thread
from orchestrator.core.access import Caller
from orchestrator.core.items import Compaction, Item
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.core.tools import McpTool
from orchestrator.memory.budget import Share, current_share
from orchestrator.settings import Settings

if TYPE_CHECKING:
    from orchestrator.calls.mcp.connection import McpConnection
    from orchestrator.calls.mcp.http.sockets import McpSockets


class McpPool:
    def __init__(self, settings: Settings, oauth: OAuthDesk | None = None) -> None:
        self._settings = settings
        self._oauth = oauth
        self._policy = Policy(settings)
        self._slots = Slots(settings)
        # A server is known for as long as a slot or a response refers to it.
        self._known: WeakValueDictionary[Target, KnownServer] = WeakValueDictionary()
        self._connections: set[McpConnection] = set()  # with those that are closing
        self._sockets: McpSockets | None = None
        self._new_connection: Callable[[KnownServer], McpConnection] | None = None
        self._importing = anyio.Lock()
        self._exits = AsyncExitStack()
        self._closed = False

    async def __aenter__(self) -> Self:
        self._exits.push_async_callback(self._close_sockets)
        self._tasks = await self._exits.enter_async_context(open_tasks())
        values = self._oauth.values if self._oauth else None
        self._paused = PausedCalls(self._connections, values, self._tasks)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        self._slots.empty_idle()
        for connection in self._connections:
            connection.close()
        await self._exits.aclose()

    async def _close_sockets(self) -> None:
        if self._sockets:
            await self._sockets.close()

    def server(
        self,
        spec: McpTool,
        tenant: str,
        *,
        keyless: bool,
        param: str,
        key: str | None = None,
        caller: Caller | None = None,
    ) -> McpProvider:
        """A response's hold on a server, with no I/O yet. Raises a 400 if it is not allowed.

        `key` is the server's in the settings, where that is not its label.
        """
        named = replace(spec, server_label=key) if key else spec
        target = self._policy.target(named, tenant, keyless=keyless, param=param)
        config = target.config(self._settings)
        if config.oauth:
            if not (self._oauth and caller):
                why = "Its tokens are kept in the database, so set it up in the server's config."
                raise Problem(f"MCP server {spec.server_label!r} uses OAuth. {why}", param=param)
            target = replace(target, holder=holder_for(caller, spec.server_label, config).id)
        return self._provider(spec, target, tenant, keyless)

    async def withdraw(self, kept: str, tenant: str, keyless: bool) -> None:
        """Nobody will resume the call that was suspended with this."""
        try:
            call = json.decode(kept, type=KeptCall)
        except DecodeError:  # it waits for a sign-in, or is another provider's
            return
        held = call.state if call.is_held else None
        if call.place is None or not (held or call.task):
            return
        if await self._paused.withdraw(call.place, held, call.task) or not call.task:
            return
        target = self._target_at(call.place, tenant, keyless)
        if target:
            provider = self._provider(McpTool(server_label=""), target, tenant, keyless)
            try:
                await provider.cancel_task(call.task)
            finally:
                provider.release()

    def _target_at(self, place: CallPlace, tenant: str, keyless: bool) -> Target | None:
        """Under today's config and policy. A new process of a program would know of no task."""
        by_label = McpTool(server_label=place.configured or "")
        for spec in (by_label, McpTool(server_label="", server_url=place.url)):
            with suppress(Problem):
                target = self._policy.target(spec, tenant, keyless=keyless, param="tools")
                has_oauth = target.config(self._settings).oauth is not None
                is_same = target.url_digest == place.url_digest and has_oauth == bool(place.holder)
                if target.url and is_same:
                    return replace(target, holder=place.holder)
        return None

    def _provider(self, spec: McpTool, target: Target, tenant: str, keyless: bool) -> McpProvider:
        provider: Callable[..., McpProvider] = McpProvider
        if self._oauth and target.holder:
            provider = partial(OAuthProvider, self._oauth)
        known = self._known.get(target)
        if known is None:
            known = KnownServer(target, self._settings)
            self._known[target] = known
        return provider(
            spec,
            known,
            tenant,
            self._slots,
            self._connect,
            self._paused,
            approval_seconds=self._settings.mcp_approval_seconds,
            is_operator=keyless,
        )

    def prepare(self, settings: Settings) -> Callable[[], None]:
        return partial(self._switch, settings, Policy(settings, self._policy))

    def _switch(self, settings: Settings, policy: Policy) -> None:
        """A response keeps the servers that it holds. They are closed when it lets go."""
        self._settings = settings
        self._policy = policy
        under_new_rules = set()
        if self._oauth:
            self._oauth.settings = settings
        for known in self._known.values():
            known.is_replaced = not policy.is_current(known.target)
            if not known.is_replaced and known.config != known.target.config(settings):
                known.config = known.target.config(settings)
                known.tools = None  # even an old list would be offered when no place is free
                under_new_rules.add(known)
        for connection in self._connections:
            if connection.server in under_new_rules:
                connection.forget_tools()
        self._slots.empty_replaced()

    def end_state_of(self, response_ids: Collection[str]) -> None:
        """End the state that these responses called, unless its scope is wider than a session."""
        self._slots.empty_used_by(response_ids)

    def calls_before(self, state: State, past: Sequence[Item], label: str) -> list[Clue]:
        return calls_before(state, past, label, self._slots)

    def note_summary(self, summary: Compaction, history: Sequence[Item]) -> None:
        note_summary(summary, history, self._slots)

    async def forget(self) -> None:
        """Close idle connections, and drop every cached tool list."""
        self._slots.empty_idle()
        for known in self._known.values():
            known.forget_tools()
        for connection in self._connections:
            connection.forget_tools()
        closing = [connection for connection in self._connections if connection.is_closing]
        for connection in closing:
            await connection.closed.wait()

    async def _connect(self, slot: Slot) -> McpConnection:
        """A held slot's connection, which is replaced after a fault. It may still be opening."""
        if slot.connection and slot.server.target.holder:
            slot.connection.catch_up()
        if slot.connection and slot.connection.usable:
            return slot.connection
        if self._new_connection is None:
            await self._import_sdk()
        if slot.holders:
            await self._slots.find_place(slot)
        if self._closed or not slot.holders:
            raise Problem("the connection was closed", status=503, code="server_error")
        if slot.connection is None or not slot.connection.usable:
            assert self._new_connection
            opened = self._new_connection(slot.server)
            self._connections.add(opened)
            self._tasks.start_shared(
                "mcp connection", partial(self._run, opened, current_share.get())
            )
            slot.connection = opened
            slot.life += 1
        return slot.connection

    async def _import_sdk(self) -> None:
        """It takes most of a second, and tens of megabytes."""
        async with self._importing:
            name = "orchestrator.calls.mcp.connection"
            await import_in_thread(name, abandon_on_cancel=True)
        from orchestrator.calls.mcp.connection import McpConnection
        from orchestrator.calls.mcp.http.sockets import McpSockets

        self._sockets = self._sockets or McpSockets()
        self._new_connection = partial(
            McpConnection,
            settings=self._settings,
            sockets=self._sockets,
            process=self._paused.process,
        )

    async def _run(self, connection: McpConnection, opener: Share | None) -> None:
        current_share.set(opener and opener.beside())  # what it reads counts for that tenant
        try:
            await connection.run()
        finally:
            self._connections.discard(connection)
