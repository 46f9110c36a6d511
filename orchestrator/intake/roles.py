"""Which of a program's agents has a response, and what that makes of its order.

How this works. An order may come with a `Team`: an agent, and all those that it can hand off to. An
order that names a served agent as its model gets its team here. Before admission, the response that
came before it says who has the session, and the team rewrites the order as that agent's. A handoff
within the response has the team do the same again, and `handed_off` logs the outcome.

Only the log's facts say who has a session. No item that a client writes can choose an agent.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from orchestrator import clock
from orchestrator.calls.guards.policy import GuardPolicy
from orchestrator.calls.provider import Provider
from orchestrator.calls.providers import Providers, displays_of
from orchestrator.core import events as ev
from orchestrator.core import ids
from orchestrator.core.access import Caller
from orchestrator.core.defaults import wanted_defaults, with_defaults
from orchestrator.core.items import Item, McpApprovalResponse
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request
from orchestrator.core.resending import is_output, last_replies
from orchestrator.core.state import State
from orchestrator.core.tools import McpTool, label_of
from orchestrator.history.chain import Chain, Responses
from orchestrator.history.sessions import Sessions, shown_members, still_running
from orchestrator.intake.credentials import Credentials, redacted
from orchestrator.intake.order import Order, Team
from orchestrator.log.reader import Reader
from orchestrator.models.allowed import check_agent_allowed
from orchestrator.models.catalog import Catalog
from orchestrator.models.replica_group import some_of
from orchestrator.models.routing import plan_route


class ServedAgent(Protocol):
    """One that requests name as their model."""

    @property
    def model(self) -> str | None:
        """The one that it begins with."""

    @property
    def labels(self) -> Collection[str]:
        """Of its team's providers."""

    def answers_to(self, asked: str | None) -> bool:
        """Is that an alias of it? None is a request that names no model."""

    async def team_for(self, caller: Caller, asked: Request) -> Team:
        """`asked` is the caller's request, less its input."""


def agent_named(
    served: Mapping[str, ServedAgent], catalog: Catalog, asked: str | None
) -> str | None:
    """A model's own name wins over an agent's alias."""
    if asked in served:
        return asked
    if asked and catalog.find(asked):
        return None
    return next((name for name, agent in served.items() if agent.answers_to(asked)), None)


class AgentNotServed(Exception):
    """This process lacks a background response's agent, and leaves it to one that has it."""


class Roles:
    def __init__(
        self,
        served: Mapping[str, ServedAgent],
        catalog: Catalog,
        providers: Providers,
        policy: GuardPolicy,
        reader: Reader,
        sessions: Sessions,
        responses: Responses,
    ) -> None:
        self._responses = responses
        self._served = served
        self._catalog = catalog
        self._providers = providers
        self._policy = policy
        self._reader = reader
        self._sessions = sessions

    def recognised(self, order: Order) -> Order:
        """Marked, if its model is a served agent."""
        name = self._served and agent_named(self._served, self._catalog, order.request.model)
        if not name:
            return order
        check_agent_allowed(self._catalog, name, order.caller.models)
        order = replace(order, request=replace(order.request, model=name))
        # Where an API cannot answer a request for approval, somebody else can.
        return replace(order, served_as=name, api=replace(order.api, can_ask=True))

    def mention_agents(self, problem: Problem, caller: Caller) -> None:
        """In a refusal that lists the models."""
        if self._served and problem.code == "model_not_found" and caller.models is None:
            problem.message += f" Its agents are: {some_of(list(self._served))}."

    async def cast(self, order: Order, follows: str | None) -> Order:
        """The order of the agent that has its session. `follows` is a response that it repeats."""
        team = order.team
        last = None
        if team is None or len(team.names) > 1:
            last = await self._last_response(order, follows)
        if team is None:
            if last:  # whoever answers an approval, the call is made for the same user
                order = replace(order, caller=order.caller.claiming(last.requested.user))
            team = await self._served_team(order)
            order = await self._with_outcomes(order)
        if last is None or last.agent not in team.names:
            return await team.order(team.entry, order)
        due = last.handoff_due if team.agent_behind(last.handoff_due) else None
        return replace(await team.order(last.agent, order), handoff_due=due)

    async def would_move(self, order: Order, follows: str) -> bool:
        """Does the response that a cast order turns out to repeat give it to another agent?"""
        if order.team is None or len(order.team.names) == 1:
            return False
        last = await self._own(follows, order.caller)
        return last is not None and (last.agent != order.agent or last.handoff_due is not None)

    async def handed_off(
        self, team: Team, state: State, caller: Caller
    ) -> tuple[list[ev.Event], Order]:
        """The events of the handoff that is due, and the order of the agent that it names."""
        agent = team.agent_behind(state.handoff_due)
        if agent is None:
            raise Problem(f"No agent stands behind {state.handoff_due} now.", status=500)
        order = await self.order_of(team, agent, state, caller)
        allowed = caller.models if order.api.from_afar else None
        name, fallback, _ = await plan_route(self._catalog, order.request.model, None, allowed)
        guards = self._policy.guards_for(order.guards, order.context, caller)
        request = order.request
        asked = state.requested.content.asked
        decisions = []
        if asked:
            # The team has its caller's tools as they came, and the log as guards left them.
            own = request.tools[: len(request.tools) - len(asked.tools)]
            instructions = _joined(request.instructions, asked.instructions)
            request = replace(request, instructions=instructions, tools=[*own, *asked.tools])
        elif guards and guards.policy:  # as they see those that a run begins with
            from orchestrator.calls.guards.inputs import guard_input

            guarded = await guard_input(guards, request)
            if guarded.refusal:
                raise guarded.refusal
            request = guarded.request
            decisions = guarded.events
        defaults = wanted_defaults(request, self._catalog.defaults_of(name))
        event = ev.Reassigned(
            at=clock.now(),
            agent=agent,
            model=name,
            fallback=fallback,
            defaults=defaults,
            providers=displays_of(self.providers_of(order)),
            guards=guards.facts if guards else {},
            content=ev.Assignment(redacted(with_defaults(request, defaults))),
        )
        return [event, *decisions], order

    async def order_of(self, team: Team, agent: str | None, state: State, caller: Caller) -> Order:
        """For a response that is under way."""
        request = replace(state.own_request, input=[])
        return await team.order(agent, Order(request, caller, agent=state.agent), midway=True)

    def providers_of(self, order: Order) -> dict[str, Provider]:
        tools = order.request.tools
        return self._providers.for_tools(
            tools, order.caller, order.providers, order.own_servers, order.own_files
        )

    async def taken_over(self, state: State, credentials: Credentials) -> Order:
        """The order of a served agent's background response, whose worker is lost."""
        served = self._served.get(state.requested.served_as or "")
        if served is None:
            raise AgentNotServed
        asked = state.requested.content.asked or Request()
        asked = replace(asked, tools=credentials.in_tools_of(asked))
        team = await served.team_for(credentials.caller, asked)
        if state.agent not in team.names:
            raise AgentNotServed
        return await self.order_of(team, state.agent, state, credentials.caller)

    def labels_of(self, order: Order) -> Container[str]:
        """Those that the agent which it asks for uses itself."""
        return self._served[order.served_as].labels if order.served_as else ()

    async def _served_team(self, order: Order) -> Team:
        request = order.request
        served = self._served[order.served_as or ""]
        if request.extensions.choice:
            why = f"{order.served_as!r} is an agent, whose calls must not run once for each choice."
            raise Problem(f"{why} Leave n out.", code="unsupported_parameter", param="n")
        for tool in request.server_tools:
            if label_of(tool) in served.labels:
                why = f"The agent {order.served_as!r} uses the label {label_of(tool)!r} itself."
                is_server = isinstance(tool, McpTool)
                way_out = "Give your MCP server another" if is_server else "Leave your tool out"
                raise Problem(f"{why} {way_out}.", param="tools")
        return await served.team_for(order.caller, replace(request, input=[]))

    async def _with_outcomes(self, order: Order) -> Order:
        parent = order.request.previous_response_id
        if parent is None or (order.held and order.held.ownership.hidden):
            return order
        past = await self._sessions.outline(parent, order.caller)
        chain = Chain(self._responses, order.caller)
        return replace(order, request=await chain.with_outcomes(order.request, past.items))

    async def _last_response(self, order: Order, follows: str | None) -> State | None:
        request = order.request
        caller = order.caller
        if request.conversation:
            conversation, members = await self._sessions.with_members(request.conversation, caller)
            members = shown_members(members)
            keys = reversed(conversation.responses)
            return next((members[key] for key in keys if key in members), None)
        named = request.previous_response_id or follows or _last_named(request.input)
        last = await self._own(named, caller) if named else None
        if last and not last.ended and request.previous_response_id and not last.ownership.hidden:
            raise still_running(last.id)
        return last

    async def _own(self, response_id: str, caller: Caller) -> State | None:
        if not ids.is_log_id(response_id):
            return None
        stored = await self._reader.load(response_id)
        return stored.state if stored and caller.owns(stored.state.ownership) else None


def as_served(content: ev.RequestContent, own: str | None) -> ev.RequestContent:
    """`content` has what its caller wrote, as guards left it. `own` is the agent's instructions."""
    assert content.asked is not None
    left = content.request
    theirs = left.instructions
    asked = replace(
        content.asked,
        input=[],
        instructions=theirs,
        tools=left.tools[len(left.tools) - len(content.asked.tools) :],
        metadata={key: left.metadata[key] for key in content.asked.metadata},
    )
    request = replace(content.request, instructions=_joined(own, theirs))
    return replace(content, request=request, asked=asked)


def _joined(own: str | None, callers: str | None) -> str | None:
    return f"{own}\n\n{callers}" if own and callers else own or callers


def _last_named(items: Sequence[Item]) -> str | None:
    """The response that made the last reply of a resent history, if its ids were kept."""
    start = next(iter(last_replies(items, 1)), 0)
    for item in reversed(items[start:]):
        named: list[str | None] = []
        if type(item) is McpApprovalResponse:
            named = [item.approval_request_id]
        elif is_output(item):
            named = [item.id, getattr(item, "call_id", None)]
        for origin in filter(None, map(ids.origin, named)):
            return f"resp_{origin.owner}"
    return None
