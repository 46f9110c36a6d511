"""What a fork has in place of tools, agents and guards, so that it repeats no effect."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from orchestrator.audit.inspect.comparison import call_text
from orchestrator.audit.inspect.filters import Name
from orchestrator.audit.inspect.generations import Recorded
from orchestrator.calls.call import Call
from orchestrator.calls.context import Context
from orchestrator.calls.guards.guard import ApprovalRule, Ask, Guard
from orchestrator.calls.handoffs import tool_for
from orchestrator.calls.hosted.provider import HostedProvider
from orchestrator.calls.links import READER
from orchestrator.calls.mcp.outcomes import not_run
from orchestrator.calls.provider import CallContext, Provider, Returned, SignInNeeded
from orchestrator.calls.providers import Providers
from orchestrator.core.events import HANDOFF, Reassigned, Suspension
from orchestrator.core.fold import fold
from orchestrator.core.items import Item, McpApprovalRequest, McpApprovalResponse
from orchestrator.core.limits import carried_on
from orchestrator.core.sources import SEARCHES
from orchestrator.core.state import State
from orchestrator.core.tools import TOOL_SEARCH, ListedTool
from orchestrator.intake.bounds import Positive
from orchestrator.intake.order import Order, Team


class Fork(Struct, frozen=True, forbid_unknown_fields=True):
    generation: Positive = 1  # the first to be generated again
    model: str | None = None
    instructions: str | None = None
    live_tools: bool = False  # send the calls that the record has no result for
    agent: Name | None = None  # whose instructions are replaced. Default: the one that begins


class RecordedProvider:
    """Answers a call as the same call was answered in the record."""

    def __init__(
        self,
        state: State,
        label: str,
        first_item: int,
        live: Provider | None,
        *,
        sends: bool,
        relists: bool = False,
    ) -> None:
        """With `sends`, other calls go to `live`. With `relists`, its tools are offered."""
        self.display = live.display if live and relists else state.providers[label]
        self._state = state
        self._label = label
        self._live = live
        self._sends = sends
        self._relists = relists
        own = [call for call in state.calls.values() if call.ruling.server == label]
        calls = [call for call in own if call.returned or call.suspended]
        # Results from after the fork come first, since those are the ones that it would have got.
        self._calls = sorted(calls, key=lambda call: (call.index or 0) < first_item)

    async def list_tools(self) -> list[ListedTool]:
        listed = self._state.listed.get(self._label, [])
        recorded = [replace(t, dormant=True) if t.name == READER.name else t for t in listed]
        if not self._live:
            return recorded
        try:
            today = await self._live.list_tools()
        except SignInNeeded:
            if self._sends:
                raise
            return recorded
        if self._relists:
            return today
        # The operator may have come to require approval since.
        asking = {tool.name for tool in today if tool.needs_approval}
        return [replace(t, needs_approval=True) if t.name in asking else t for t in recorded]

    async def call(
        self, name: str, arguments: dict[str, Any], context: CallContext
    ) -> Returned | Suspension:
        wanted = call_text(name, json.encode(arguments).decode())
        same = [c for c in self._calls if call_text(c.text.name, c.text.arguments) == wanted]
        returned = same[0].returned if same else None
        if returned:
            if len(same) > 1:  # a call that was made several times gets its results in order
                self._calls.remove(same[0])
            ran_in = returned.recorded_in or self._state.id
            return Returned(returned.outcome, returned.content, returned.size, ran_in)
        if same and same[0].suspended and same[0].suspended.content.questions:
            # It asks the same, with no hold on the sub-agent that is really waiting.
            suspension = same[0].suspended.content
            return Suspension(questions=suspension.questions, held=suspension.held)
        if self._live and self._sends:
            if name not in [tool.name for tool in await self._live.list_tools()]:
                return not_run("the tool is not offered now")
            return await self._live.call(name, arguments, context)
        return not_run("this is a re-run, and the record has no result for these arguments")

    def join_session(self, state: State, past: Sequence[Item]) -> None:
        """A live search reads the fork's history. No tool gets the state that the original left."""
        if isinstance(self._live, HostedProvider) and self._label in SEARCHES:
            HostedProvider.join_session(self._live, state, past)
            self._live.session.keep_labels_of(self._state.output)  # for results on record

    def release(self) -> None:
        if self._live:
            self._live.release()


class RecordedTeam:
    """The agents that had a response, each as it was when it last did."""

    def __init__(
        self,
        recorded: Recorded,
        start: State,
        fork: Fork,
        live: Callable[[State], dict[str, Provider]],
    ) -> None:
        events = recorded.events
        ends = [seq for seq, event in enumerate(events) if type(event) is Reassigned]
        states = [*(fold(events[:end]) for end in ends), recorded.state]
        self._states = {state.agent: state for state in states}
        self._first_item = len(start.output)
        self._fork = fork
        self._live = live
        self._first: Order | None = None
        self.entry = start.agent
        self.names = [start.agent]  # the fork begins with it, whoever had the session before

    def agent_behind(self, tool: str | None) -> str | None:
        return next((name for name in self._states if name and tool_for(name) == tool), None)

    async def order(self, agent: str | None, order: Order, *, midway: bool = False) -> Order:
        if not midway:
            self._first = order
            return order
        assert self._first is not None
        order = replace(order, guards=self._first.guards, context=self._first.context)
        request = replace(self._states[agent].own_request, input=[], store=order.request.store)
        request = replace(request, user=None, safety_identifier=None)
        request = replace(request, model=self._fork.model or self._states[agent].model)
        if self._fork.instructions is not None and agent == self._fork.agent:
            request = replace(request, instructions=self._fork.instructions)
        # The fork is its caller's, whose key has to allow the next agent's model too.
        api = replace(order.api, from_afar=True)
        providers = self.providers_of(agent)
        return replace(order, request=request, api=api, agent=agent, providers=providers)

    def providers_of(self, agent: str | None) -> dict[str, Provider]:
        state = self._states[agent]
        live = self._live(state)
        return {
            label: RecordedProvider(
                state, label, self._first_item, live.get(label), sends=label in live
            )
            if label != TOOL_SEARCH
            else live[label]
            for label in state.providers
        }


class TeamOnRecord:
    """Today's agents, tools and guards, with the results that a logged response got."""

    def __init__(
        self, team: Team, providers: Providers, original: State, start: State, fork: Fork
    ) -> None:
        self.entry = start.agent if start.agent in team.names else team.entry
        self.names = [self.entry]  # the fork begins with it, whoever had the session before
        self.agent_behind = team.agent_behind
        self._team = team
        self._providers = providers
        self._original = original
        self._start = start
        self._fork = fork

    async def order(self, agent: str | None, order: Order, *, midway: bool = False) -> Order:
        fork = self._fork
        order = await self._team.order(agent, order, midway=midway)
        request = replace(order.request, model=fork.model or order.request.model)
        if fork.instructions is not None and agent == (fork.agent or self.entry):
            request = replace(request, instructions=fork.instructions)
        if not midway:
            request = carried_on(request, [self._start])
            if any(type(item) is McpApprovalResponse for item in self._original.request.input):
                # A forced call was made before the pause.
                request = replace(request, tool_choice=self._start.own_request.tool_choice)
        context = order.context
        if context and context.user is None:
            context = dataclasses.replace(context, user=self._original.requested.user)
        providers = self._on_record(order)
        return replace(order, request=request, team=self, providers=providers, context=context)

    def _on_record(self, order: Order) -> dict[str, Provider]:
        original = self._original
        first_item = len(self._start.output)
        # The log keeps no credentials for the servers that a served agent's caller brought.
        asked = original.requested.content.asked or original.request
        brought = [spec.server_label for spec in asked.servers if order.served_as]
        given = {
            label: RecordedProvider(original, label, first_item, None, sends=False)
            for label in brought
            if label in original.providers
        }
        tools = order.request.tools
        today = self._providers.for_tools(
            tools, order.caller, {**order.providers, **given}, order.own_servers, order.own_files
        )
        sends = self._fork.live_tools
        return {
            label: RecordedProvider(original, label, first_item, each, sends=sends, relists=True)
            if label not in (HANDOFF, TOOL_SEARCH)  # which have no effect
            else each
            for label, each in today.items()
        }


def asking_as_before(original: State, name: str) -> Guard:
    """For a program's guard that asked about calls. It asks about the same ones."""
    requests = [item for item in original.output if type(item) is McpApprovalRequest]
    asked = {call_text(item.name, item.arguments) for item in requests}

    def ask(context: Context[Any], call: Call) -> Ask | None:
        is_same = call_text(call.name, json.encode(call.arguments).decode()) in asked
        return Ask() if is_same else None

    return ApprovalRule(call=ask, name=name)
