"""A changed agent, run against the sessions that are in its log."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from orchestrator.api.sdk.messages import Forking
from orchestrator.audit.inspect.filters import Filters
from orchestrator.audit.inspect.generations import Recorded
from orchestrator.audit.inspect.listed import Listed
from orchestrator.audit.inspect.regression import Regression, RerunReport
from orchestrator.audit.inspect.rerun import (
    Fork,
    Rerun,
    compared,
    first_generation,
    on_record,
)
from orchestrator.audit.inspect.search import Finder
from orchestrator.calls.context import Context
from orchestrator.core.access import Caller
from orchestrator.core.request import Request
from orchestrator.core.state import State
from orchestrator.intake.order import Order
from orchestrator.sdk.backend import Backend
from orchestrator.sdk.definition import Definition
from orchestrator.sdk.log import checked_filters
from orchestrator.sdk.team import RunningTeam
from orchestrator.services import Services

if TYPE_CHECKING:
    from orchestrator.sdk.remote.services import RemoteServices


def filters_for(agent: str | None, given: Mapping[str, Any]) -> Filters:
    return checked_filters(given if "session" in given else {"agent": agent, **given}, Filters)


def regression_of(
    definition: Definition[Any],
    services: Backend,
    deps: object,
    live_tools: bool,
    on_progress: Callable[[RerunReport], object] | None,
) -> Regression:
    fork = Fork(live_tools=live_tools)

    async def todays_order(original: State) -> Order:
        first = original.requested
        context = Context(deps, first.user, first.tenant)
        asked = first.content.asked or Request()
        clients = Request(tools=[tool for tool in asked.tools if tool not in asked.server_tools])
        order = await definition.own_order(context, definition.roster)
        caller = replace(order.caller, user=None)  # a fork is not counted against the user
        team = RunningTeam(definition.roster, context, (), clients)
        return replace(order, caller=caller, team=team)

    async def run_again(row: Listed, _: Fork) -> Rerun:
        if isinstance(services, Services):
            caller = Caller(row.tenant)
            recorded = await Recorded.read(services.reader, row.id, services.sessions, caller)
            original = recorded.state
            order = await todays_order(original)
            order = on_record(services, order, recorded, fork, visible=row.visible)
            feed = await services.runtime.start(order)
        else:
            original = await services.responses.load(row.id, Caller())
            feed = await remote.start(await todays_order(original), Forking(row.id, live_tools))
        return await compared(feed, original, first_generation(original, 1))

    if isinstance(services, Services):
        finder = Finder(services.reader, services.search_index)
        return Regression(finder.all, run_again, fork, on_progress)
    remote = cast("RemoteServices", services)
    return Regression(remote.log().all, run_again, fork, on_progress)
