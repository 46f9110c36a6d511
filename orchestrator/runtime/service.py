"""The runtime that the server, the SDK and the CLI all use."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import lru_cache
from typing import Any

from cryptography.exceptions import InvalidTag
from msgspec import json

from orchestrator import clock
from orchestrator.core import events as ev
from orchestrator.core.conversation import Conversation
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.state import State
from orchestrator.core.toolbox import Toolbox
from orchestrator.core.tools import McpTool, ToolSpec
from orchestrator.log.api_keys import KnownKeys, seed_key
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.journal import Journal
from orchestrator.log.leases import Leases
from orchestrator.log.reader import Reader
from orchestrator.log.retention import Retention
from orchestrator.log.store import Store, keyring_for, open_reader
from orchestrator.log.writer import Writer
from orchestrator.logs import get_logger
from orchestrator.runtime.admission import Admission, Admitted, Order
from orchestrator.runtime.caller import DEFAULT_TENANT, Caller
from orchestrator.runtime.capacity import Capacity, Share
from orchestrator.runtime.catalog import Catalog
from orchestrator.runtime.conversations import Conversations
from orchestrator.runtime.credentials import Credentials
from orchestrator.runtime.entrance import Entrance
from orchestrator.runtime.erasure import Eraser
from orchestrator.runtime.feed import Feed, Follower, StoredFeed
from orchestrator.runtime.generation import count_tokens
from orchestrator.runtime.inputs import Inputs
from orchestrator.runtime.pacer import Pacer
from orchestrator.runtime.recovery import Recovery
from orchestrator.runtime.runner import Run, Services
from orchestrator.runtime.sessions import Session, Sessions, extend
from orchestrator.runtime.worker import Worker
from orchestrator.settings import Settings
from orchestrator.tools.mcp import McpPool
from orchestrator.tools.schemas import forget_schemas
from orchestrator.tools.server import ToolServer

logger = get_logger(__name__)

_REFUSE_AFTER_SECONDS = 3  # of a stalled commit: new work would only queue behind it


@asynccontextmanager
async def open_runtime(settings: Settings, *, serves: bool = False) -> AsyncIterator[Runtime]:
    """With `serves`, it also carries on other workers' background responses."""
    async with AsyncExitStack() as stack:
        reader = await stack.enter_async_context(open_reader(settings.database))
        store = Store(reader.database, keyring_for(settings, reader.database))
        await store.enrol_secret()
        catalog, pool = Catalog(settings), McpPool(settings)
        await stack.enter_async_context(catalog)
        await stack.enter_async_context(pool)
        leases = Leases(reader.database, settings.lease_seconds)
        writer = Writer(reader.database, store.keyring, await leases.take())
        runtime = Runtime(settings, reader, store, writer, leases, catalog, pool, serves=serves)
        stack.push_async_callback(runtime.close)
        if serves:
            await _load_keys(runtime)
        if serves and settings.retention_days:
            runtime.run_in_background(Retention(store, settings.retention_days).keep_pruning())
        yield runtime


async def _load_keys(runtime: Runtime) -> None:
    if given := runtime.settings.api_key and runtime.settings.api_key.get_secret_value().strip():
        key = await seed_key(runtime.reader.database, given, DEFAULT_TENANT)
        if key.revoked_at:
            logger.warning("ORCHESTRATOR_API_KEY is a revoked key", key=key.id)
        elif len(given) < 16:
            logger.warning("ORCHESTRATOR_API_KEY is short enough to guess", key=key.id)
    await runtime.keys.load()
    runtime.run_in_background(runtime.keys.watch())


class Runtime:
    def __init__(
        self,
        settings: Settings,
        reader: Reader,
        store: Store,
        writer: Writer,
        leases: Leases,
        catalog: Catalog,
        pool: McpPool,
        *,
        serves: bool,
    ) -> None:
        self.settings = settings
        self.reader = reader
        self.store = store
        self.writer = writer
        self.catalog = catalog
        self.pool = pool
        self.keys = KnownKeys(reader.database)
        self.capacity = Capacity(settings)
        self.on_error_reply: Callable[[str | None, int], None] = lambda tenant, status: None
        self.sessions = Sessions(reader)
        self.worker = Worker(settings, writer, leases)
        self.follower = Follower(reader, settings.lease_seconds)
        caches = (self.sessions.forget, pool.forget_tools, forget_schemas)
        self.eraser = Eraser(store, reader, caches, only_hide=settings.keep_unstored)
        self._entrance = Entrance(store, reader, writer, self.worker, self.follower, self.eraser)
        inputs = Inputs(reader, store.keyring, settings.max_body_bytes)
        self.conversations = Conversations(store, reader, self.sessions, inputs)
        self._leases = leases
        self._admission = Admission(settings, reader, store.keyring, self.sessions, inputs)
        self._active: Counter[str] = Counter()
        self._total = 0
        pacer = Pacer(settings.max_tick_ms / 1000)
        salt = lru_cache(1024)(lambda tenant: store.keyring.digest(b"cache " + tenant.encode()))
        self._services = Services(
            catalog, store, self.follower, pacer, lambda c: salt(c.tenant) if c.key_id else None
        )
        self._recovery = Recovery(
            leases,
            writer,
            self.worker,
            self._take_over,
            lease_seconds=settings.lease_seconds,
            serves=serves,
        )
        self.chores: list[asyncio.Task[None]] = []
        self.run_in_background(self.worker.keep_time())
        self.run_in_background(self._recovery.keep_lease())
        self.run_in_background(self._recovery.watch())
        self.run_in_background(self.eraser.watch())

    def run_in_background(self, chore: Coroutine[Any, Any, None]) -> None:
        """Until the runtime closes."""
        self.chores.append(asyncio.create_task(chore))

    @property
    def unready(self) -> str | None:
        """Why new work should go elsewhere, if it should."""
        if self.worker.draining:
            return "shutting down"
        if not self._recovery.reachable or self.writer.stalled_for > _REFUSE_AFTER_SECONDS:
            return "the database is not available"
        return None if self.catalog.ready else "no engine is available"

    async def start(self, order: Order, on_end: Callable[[Session], None] | None = None) -> Feed:
        """Begin a response. `on_end` gets its session, to hold if it is not stored."""
        tenant = order.caller.tenant
        self.check_room(tenant)
        self._count(tenant, 1)
        share = Share(self.capacity.bytes, tenant)
        try:
            model = await self.catalog.model(order.request.model)
            servers = self._servers(order.request.tools, order.caller, order.servers)
            admitted = await self._admission.admit(order, model.name)
            if size := _size_beyond_body(order, admitted):
                share.grow(size)
            journal, repeated = await self._entrance.begin(order, admitted.requested)
            if self.worker.draining and not journal.seq:
                raise _shutting_down()
        except BaseException:
            self._free_place(tenant, share)
            raise
        if repeated:
            self._free_place(tenant, share)
            return repeated
        run = Run(self._services, journal, admitted.past, servers, order.caller)
        return self._launch(run, admitted, share, on_end)

    async def load(self, response_id: str, caller: Caller) -> State:
        """A response as far as it is committed."""
        stored = await self.reader.load(response_id)
        if stored is None or not caller.sees(stored.state):
            raise not_found("response", response_id)
        return stored.state

    async def follow(self, response_id: str, caller: Caller) -> StoredFeed:
        feed = await self.follower.follow(response_id)
        if not caller.sees(feed.state):
            raise not_found("response", response_id)
        return feed

    async def cancel(self, response_id: str, caller: Caller) -> State:
        """Stop a response, wherever it runs, and wait for its end."""
        feed = await self.follow(response_id, caller)
        if not feed.state.ended:
            await self._leases.request_cancel(response_id)
            if run := self.worker.runs.get(response_id):
                run.stop("cancel")
            try:
                # If its worker is dead, it ends when another has taken over.
                async with asyncio.timeout(2 * self.settings.lease_seconds + 5):
                    while await feed.read():
                        pass
            except TimeoutError:
                why = f"Response {response_id} is marked as cancelled, but has not ended yet."
                raise Problem(why, status=503, code="cancel_pending", retry_after=1) from None
        return feed.state

    async def delete(self, response_id: str, caller: Caller) -> None:
        await self.cancel(response_id, caller)
        await self.eraser.erase([response_id], caller)

    async def delete_conversation(self, conversation_id: str, caller: Caller) -> None:
        """Its responses hold most of its content, so they go too."""
        conversation = await self.conversations.get(conversation_id, caller)
        members = conversation.responses
        await self._end_all(members, caller)
        await self.eraser.erase([*members, conversation_id], caller)
        # Others may have joined meanwhile. From now on none can.
        erased = Conversation(await self.reader.events(conversation_id))
        if late := erased.responses[len(members) :]:
            await self._end_all(late, caller)
            await self.eraser.erase(late, caller)

    async def _end_all(self, response_ids: list[str], caller: Caller) -> None:
        for key, stored in (await self.reader.load_many(response_ids)).items():
            if not stored.state.ended:
                await self.cancel(key, caller)

    async def count_tokens(self, order: Order) -> int:
        model = await self.catalog.model(order.request.model)
        servers = self._servers(order.request.tools, order.caller, order.servers)
        admitted = await self._admission.admit(order, model.name)
        request, listed = admitted.requested.content.request, {}
        try:
            for spec in request.tools:
                if isinstance(spec, McpTool):
                    tools = await servers[spec.server_label].list_tools()
                    listed[spec.server_label] = [tool for tool in tools if spec.allows(tool)]
        finally:
            for server in servers.values():
                server.release()
        history = admitted.past + request.input
        return await count_tokens(model, request, history, Toolbox(request, history, listed))

    async def drain(self) -> None:
        await self.worker.drain(self.settings.drain_seconds)
        self.follower.dismiss()

    async def close(self) -> None:
        await self.worker.drain(0)
        for chore in self.chores:
            chore.cancel()
        await asyncio.wait(self.chores)
        await self.follower.close()
        await self.writer.close()
        with suppress(DatabaseUnavailable):  # then it expires instead
            await self._leases.release(self.writer.worker)

    def check_room(self, tenant: str) -> None:
        """Raise if one more response could not start now."""
        if self.worker.draining:
            raise _shutting_down()
        if self.writer.stalled_for > _REFUSE_AFTER_SECONDS:
            raise DatabaseUnavailable("commits are failing")
        for name, count in (
            ("max_responses", self._total),
            ("max_responses_per_tenant", self._active[tenant]),
        ):
            if count >= getattr(self.settings, name):
                why = f"{count} responses are running, which is {name}. Try again shortly."
                raise Problem(why, status=429, code="rate_limit_exceeded", retry_after=1)

    def _free_place(self, tenant: str, share: Share) -> None:
        share.resize(0)
        self._count(tenant, -1)

    def _count(self, tenant: str, step: int) -> None:
        self._total += step
        self._active[tenant] += step

    def _servers(
        self, tools: Iterable[ToolSpec], caller: Caller, given: Mapping[str, ToolServer]
    ) -> dict[str, ToolServer]:
        keyless = caller.key_id is None
        return {
            tool.server_label: given.get(tool.server_label)
            or self.pool.server(tool, caller.tenant, keyless=keyless, param=f"tools[{index}]")
            for index, tool in enumerate(tools)
            if isinstance(tool, McpTool)
        }

    def _launch(
        self,
        run: Run,
        admitted: Admitted,
        share: Share,
        on_end: Callable[[Session], None] | None = None,
    ) -> Feed:
        state, journal, erasures = run.state, run.journal, self.eraser.erasures

        def ended() -> None:
            if state.requested.visible or on_end:
                session = extend(run.past, admitted.past_size, state, journal.head, journal.size)
                # Not if some of its history may have been erased while it ran.
                if session.visible and not state.takeovers and erasures == self.eraser.erasures:
                    self.sessions.remember(session, state.requested.parent)
                if on_end:
                    on_end(session)

        feed = self.worker.launch(run, ended, lambda: self._free_place(run.caller.tenant, share))
        if state.requested.background:
            journal.hurry()
        if self.worker.draining and state.requested.background:
            run.hand_over()
        return feed

    async def _take_over(self, response_id: str, sealed: bytes | None, cancel: bool) -> None:
        stored = await self.reader.load(response_id)
        if stored is None or stored.state.ended:
            return
        state, requested = stored.state, stored.state.requested
        caller, past, servers = Caller(requested.tenant, requested.actor), [], {}
        obstacle: Problem | None = None
        try:
            await self._entrance.rejoin(requested)
            if requested.background and not cancel:
                credentials = Credentials.decrypt(self.store.keyring, state.id, sealed or b"")
                caller = credentials.caller
                servers = self._servers(credentials.servers, caller, {})
                past = await self.sessions.before(requested)
        except InvalidTag:
            obstacle = Problem("Its credentials were encrypted with a secret that is gone.")
        except DatabaseUnavailable:
            raise
        except Problem as problem:
            obstacle = problem
        journal = Journal(self.writer, state, stored.seq, stored.head)
        run = Run(self._services, journal, past, servers, caller)
        run.append(ev.TakenOver(at=clock.now(), worker=journal.worker))
        if cancel:
            run.stop("cancel")
        elif obstacle:
            run.fail(obstacle)
        self._count(caller.tenant, 1)
        share = Share(self.capacity.bytes, caller.tenant)
        share.resize(stored.size)
        feed = self._launch(run, Admitted(requested, past, 0), share)
        if requested.background:
            feed.leave()


def _size_beyond_body(order: Order, admitted: Admitted) -> int:
    """What a response holds that its caller's connection does not account for."""
    request = admitted.requested.content.request
    if request.background or request.input != order.request.input:  # references were filled in
        return admitted.past_size + len(json.encode(request))
    return admitted.past_size


def _shutting_down() -> Problem:
    why = "This server is shutting down. Try another."
    return Problem(why, status=503, code="shutting_down", retry_after=1)
