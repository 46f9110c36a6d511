"""Answering a server's questions with the order's own objects."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import cast

import msgspec
from msgspec.structs import replace

from orchestrator.api.sdk import messages as ms
from orchestrator.calls.guards.chain import Guards
from orchestrator.calls.guards.guard import ApprovalRule
from orchestrator.calls.guards.policy import GuardPolicy
from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.mcp.provider import McpProvider
from orchestrator.calls.provider import CallContext, Parent, Postponed, Provider
from orchestrator.calls.providers import displays_of, release_all
from orchestrator.core import events as ev
from orchestrator.core.state import State
from orchestrator.intake.order import Order
from orchestrator.sdk.remote.responses import RemoteResponses
from orchestrator.sdk.remote.settings import RemoteSettings


class Callbacks:
    """For one response. The program's own MCP servers are reached from here too."""

    def __init__(
        self,
        order: Order,
        settings: RemoteSettings,
        pool: McpPool,
        responses: RemoteResponses,
        note_suspended: Callable[[str, ev.Suspension], None],
        store_files: Callable[[Order], Awaitable[None]],
    ) -> None:
        self._store_files = store_files
        self._note_suspended = note_suspended
        self.stopped = asyncio.Event()
        self._order = order
        self._settings = settings
        self._pool = pool
        self._responses = responses
        self._providers: dict[str | None, dict[str, Provider]] = {}  # by agent
        self._held: list[dict[str, Provider]] = []  # with those of agents that had it twice
        self._orders: dict[str | None, Order] = {}
        self._guards: dict[str | None, Guards] = {}

    def assigned(self, order: Order) -> ms.Assigned:
        providers = dict(order.providers)
        for tool in order.request.servers:
            if tool.server_label in self._settings.mcp_servers:
                tenant = order.caller.tenant
                providers[tool.server_label] = self._pool.server(
                    tool, tenant, keyless=True, param="tools"
                )
        self._providers[order.agent] = providers
        self._held.append(providers)
        self._orders[order.agent] = order
        request = replace(order.request, model=order.request.model or self._settings.default_model)
        return ms.Assigned(
            msgspec.to_builtins(request),
            order.agent,
            displays_of(providers),
            self._declare_guards(order),
            checks_answer=order.check_answer is not None,
        )

    def _declare_guards(self, order: Order) -> list[ms.DeclaredGuard]:
        guards = GuardPolicy(()).guards_for(order.guards, order.context, order.caller)
        if guards is None:
            return []
        self._guards[order.agent] = guards
        return [
            ms.DeclaredGuard(
                name,
                cast("tuple[ms.Stage, ...]", guard.stages),
                guard.timeout_seconds,
                only_asks=isinstance(guard, ApprovalRule),
            )
            for name, guard in guards.named.items()
        ]

    async def answer(
        self,
        question: ms.Question,
        state: State | None,
        report_usage: Callable[[ev.Usage], None],
        report_progress: Callable[[ev.Progress], None],
        checkpoint: Callable[[str], None],
    ) -> object:
        match question:
            case ms.AskGuard():
                given = [each for each in (question.call, question.text) if each is not None]
                guards = self._guards[question.agent]
                return ms.GuardReply(*await guards.ask(question.name, question.stage, *given))
            case ms.CheckAnswer():
                check = self._orders[question.agent].check_answer
                return await check(question.text) if check else None
            case ms.OrderOf():
                return await self._order_of(question)
            case ms.AskTools():
                assert state is not None
                return await self._list_tools(
                    self._providers[question.agent][question.label], state
                )
            case ms.RunCall():
                assert state is not None
                return await self._call(question, state, report_usage, report_progress, checkpoint)

    def release(self) -> None:
        for providers in self._held:
            release_all(providers)

    async def _order_of(self, asked: ms.OrderOf) -> ms.Assigned:
        first = self._order
        assert first.team is not None
        last = replace(first, request=asked.midway or first.request, agent=asked.last_agent)
        order = await first.team.order(asked.agent, last, midway=asked.midway is not None)
        await self._store_files(order)
        return self.assigned(replace(order, request=replace(order.request, input=[])))

    async def _list_tools(self, provider: Provider, state: State) -> ms.Listing:
        # A fork keeps away from the state that its original's session has in a server.
        if not isinstance(provider, McpProvider) or state.requested.is_fork:
            return await provider.list_tools()
        parent = state.requested.parent
        past = (await self._responses.outline(parent, self._order.caller)).items if parent else []
        provider.join_session(state, past)
        tools = await provider.list_tools()
        state.warnings += provider.warnings
        return tools

    async def _call(
        self,
        call: ms.RunCall,
        state: State,
        report_usage: Callable[[ev.Usage], None],
        report_progress: Callable[[ev.Progress], None],
        checkpoint: Callable[[str], None],
    ) -> ms.CallOutcome:
        caller = self._order.caller
        context = CallContext(
            call.item_id,
            caller.tenant,
            caller.traceparent,
            origin=call.origin,
            resumed=call.resumed,
            parent=Parent(state, caller, self._order.spending, self.stopped),
            report_usage=report_usage,
            guarded=call.guarded,
            report_progress=report_progress,
            checkpoint=checkpoint,
        )
        provider = self._providers[call.agent][call.label]
        try:
            outcome = await provider.call(call.name, call.arguments, context)
        except Postponed as problem:
            return ms.CallOutcome(postponed=problem.message)
        if isinstance(outcome, ev.Suspension):
            self._note_suspended(call.origin, outcome)
            return ms.CallOutcome(suspension=outcome)
        return ms.CallOutcome(outcome)
