"""A client's order, as the runtime takes it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from orchestrator.api.responses.request import read_request
from orchestrator.api.sdk import messages as ms
from orchestrator.api.sdk.guards import relayed_guard
from orchestrator.api.sdk.questions import Questions
from orchestrator.api.sdk.relays import RelayedTools
from orchestrator.audit.inspect.generations import Recorded
from orchestrator.audit.inspect.rerun import Fork, on_record
from orchestrator.audit.inspect.scope import TenantLogs
from orchestrator.calls.context import Context
from orchestrator.core import ids
from orchestrator.core.access import Caller
from orchestrator.core.display import DISPLAYS
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.request import Request
from orchestrator.intake.bounds import check_bounds
from orchestrator.intake.checks import check_schemas
from orchestrator.intake.conversion import convert
from orchestrator.intake.order import Api, Order
from orchestrator.safety.schemas import without_stalling
from orchestrator.services import Services
from orchestrator.settings import Settings

_SDK = Api("sdk", from_afar=True)
_MOST_FAULT = 4000  # characters
_OF_THE_RUN = (
    "input",
    "extensions",
    "previous_response_id",
    "conversation",
    "store",
    "stream",
    "context_management",
    "include",
)


def bare_order(caller: Caller, user: str | None, durable: ms.DurableKey | None) -> Order:
    """Whose it is, and its key."""
    if user and caller.user not in (None, user):
        why = "This API key is another user's. Leave user= out, or use a service's key."
        raise Problem(why, status=403, code="permission_denied", param="user")
    order = Order(Request(), caller.claiming(user), _SDK)
    if durable is None:
        return order
    return replace(order, idempotency_key=durable.key, identity=durable.identity.encode())


async def as_fork(services: Services, order: Order, forking: ms.Forking) -> Order:
    logs = TenantLogs(services.reader, order.caller)
    if not await logs.sees(forking.original):
        raise not_found("response", forking.original)
    if order.team is None:
        raise Problem("A fork needs the team that is to run it.", param="team")
    recorded = await Recorded.read(logs, forking.original, services.sessions, order.caller)
    return on_record(services, order, recorded, Fork(live_tools=forking.live_tools), visible=True)


class RelayedAgents:
    """A client's agent, or its team. It alone can say what each agent's order is."""

    def __init__(self, start: ms.Start, questions: Questions, settings: Settings) -> None:
        self.entry = start.assigned.agent
        self.names = {self.entry, *(start.team or {}).values()}
        self._by_tool = start.team or {}
        self._questions = questions
        self._settings = settings

    def first_order(
        self, start: ms.Start, caller: Caller, is_served: Callable[[str | None], object]
    ) -> Order:
        if start.called_by is not None and not ids.origin(start.called_by):
            raise Problem("called_by must be the id of a call.", param="called_by")
        caller = replace(caller, trace_root=start.trace_root)
        order = replace(
            bare_order(caller, start.user, start.durable),
            called_by=start.called_by,
            delegated=start.delegated and start.called_by is not None,
            called_off=start.called_off,
            team=None if start.team is None else self,
        )
        order = self._assigned(order, start.assigned)
        model = order.request.model
        if is_served(model) and start.forking:
            why = f"{model!r} is an agent of the server's."
            raise Problem(f"{why} Re-run it with `orchestrator rerun --server`.", param="model")
        if is_served(model) and (order.providers or order.guards or order.team):
            raise Problem(
                f"{model!r} is an agent of the server's, with its own tools, guards and handoffs. "
                "Leave yours out, give instructions as text, or name a model.",
                param="model",
            )
        return order

    def agent_behind(self, tool: str | None) -> str | None:
        return self._by_tool.get(tool or "")

    async def order(self, agent: str | None, order: Order, *, midway: bool = False) -> Order:
        question = ms.OrderOf(agent, order.agent, order.request if midway else None)
        assigned = convert(await self._questions.ask(question), ms.Assigned)
        own = self._assigned(order, replace(assigned, agent=agent))
        # The rest was admitted with the first order, and is no agent's to change.
        kept = {name: getattr(order.request, name) for name in _OF_THE_RUN}
        request = replace(own.request, **kept)
        check_bounds(request)
        await without_stalling(partial(check_schemas, replace(request, input=[]), self._settings))
        return replace(own, request=request, api=_SDK, team=self)

    def _assigned(self, order: Order, assigned: ms.Assigned) -> Order:
        agent = assigned.agent
        questions = self._questions
        settings = self._settings
        request, ignored = read_request(assigned.request)
        if request.background:
            why = "A response that calls back to its client cannot be a background one."
            raise Problem(why, param="background")
        providers = {}
        for label, display in assigned.providers.items():
            if label in settings.mcp_servers:  # or the log would show calls that it never got
                why = f"The server has an MCP server {label!r} of its own."
                raise Problem(f"{why} Give yours another label=.", param="tools")
            if display not in DISPLAYS:
                raise Problem(f"This server cannot show the calls of {label!r}. Upgrade it.")
            providers[label] = RelayedTools(questions, settings, agent, label, display)
        return replace(
            order,
            request=request,
            ignored_tools=ignored,
            agent=agent,
            providers=providers,
            guards=[relayed_guard(each, agent, questions, settings) for each in assigned.guards],
            context=Context(None, order.caller.user, order.caller.tenant),
            check_answer=partial(self._check_answer, agent) if assigned.checks_answer else None,
        )

    async def _check_answer(self, agent: str | None, text: str) -> str | None:
        fault = await self._questions.ask(ms.CheckAnswer(agent, text))
        return None if fault is None else convert(fault, str)[:_MOST_FAULT]
