"""Forking a stored response at a generation, through the ordinary runtime.

The fork is a new response of the same tenant. Its `called_by` names the original, as does the
`recorded_in` of each result that came from the record and not from a tool.
"""

from __future__ import annotations

from difflib import unified_diff
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.audit.inspect.comparison import Conduct, Verdict, compare
from orchestrator.audit.inspect.generations import Recorded
from orchestrator.audit.inspect.replay import outline
from orchestrator.audit.inspect.scope import TenantLogs
from orchestrator.audit.inspect.stand_ins import Fork, RecordedTeam, TeamOnRecord, asking_as_before
from orchestrator.calls.context import Context
from orchestrator.calls.guards.guard import Guard
from orchestrator.calls.provider import PYTHON, Provider
from orchestrator.core.access import Caller
from orchestrator.core.events import Guarded, Reassigned
from orchestrator.core.limits import carried_on
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request
from orchestrator.core.resending import leading_instructions
from orchestrator.core.state import State
from orchestrator.core.tools import TOOL_SEARCH, HostedTool
from orchestrator.core.trust import for_another_prompt, token_prompt, without_transfer
from orchestrator.intake.conversion import check_storable
from orchestrator.intake.credentials import REDACTED
from orchestrator.intake.order import Api, Order
from orchestrator.intake.roles import agent_named
from orchestrator.log.reader import Logs
from orchestrator.models.routing import plan_route
from orchestrator.runtime.feed import Feed, outcome
from orchestrator.services import Services

__all__ = ["CANNOT_RERUN", "Fork", "Rerun", "compared", "first_generation", "on_record", "rerun"]

CANNOT_RERUN = "cannot_rerun"


class Rerun(Struct, frozen=True):
    original: str
    fork: str
    generation: int
    before: list[str]  # what each did from that generation on
    after: list[str]
    diff: list[str]  # unified; empty if they did the same
    verdict: Verdict
    original_did: Conduct
    fork_did: Conduct


async def rerun(services: Services, response_id: str, fork: Fork, caller: Caller) -> Rerun:
    """`caller` is of the response's tenant, and may read it."""
    check_storable(Request(model=fork.model, instructions=fork.instructions))
    tenant_logs = TenantLogs(services.reader, caller)
    visible = await tenant_logs.sees(response_id)
    # A fork that its tenant can read must not copy what is hidden from that tenant.
    logs: Logs = tenant_logs if visible else services.reader
    recorded = await Recorded.read(logs, response_id, services.sessions, caller)
    original = recorded.state
    generation = first_generation(original, fork.generation)
    start = recorded.before(generation)
    fork = replace(fork, generation=generation)
    caller = replace(caller, forks_user=original.requested.user)

    def named(model: str | None) -> str | None:
        return agent_named(services.agents, services.catalog, model) if model else None

    served = named(fork.model)
    if served:  # its agents have their own models
        fork = replace(fork, model=None)
    served = served or named(original.requested.served_as)
    if not (served or fork.model):  # an agent may have taken the model's name since
        served = named(_model_that_answered(original, generation))
    if served:
        order = await _order_of_served(services, recorded, fork, caller, served)
        order = on_record(services, order, recorded, fork, visible=visible)
        return await compared(await services.runtime.start(order), original, generation)
    fork = replace(fork, agent=fork.agent or start.agent)
    team = RecordedTeam(recorded, start, fork, partial(_live_providers, services, caller, fork))
    rules = original.requested.rules
    was_agent = bool(rules.auto_compact or rules.answer_retries)
    order = Order(
        _request(recorded, start, fork, visible),
        caller,
        Api("responses", objects_only=rules.objects_only, can_ask=rules.can_ask),
        purpose=original.requested.purpose,
        called_by=response_id,
        providers=team.providers_of(start.agent),
        agent=start.agent,
        team=team if start.agent else None,
        guards=_missing_guards(services, recorded, fork, caller),
        context=Context(None, original.requested.user, caller.tenant),
        plain=not was_agent,
    )
    return await compared(await services.runtime.start(order), original, generation)


async def _order_of_served(
    services: Services, recorded: Recorded, fork: Fork, caller: Caller, name: str
) -> Order:
    """What the original's caller asked for, put to the agent that has that name today."""
    if fork.live_tools and fork.instructions is not None:
        why = f"The tools of the agent {name!r} run only under its own instructions."
        raise Problem(f"{why} Re-run without live tools.", code=CANNOT_RERUN, param="live_tools")
    if fork.model:  # leave to use an agent covers only its own models
        await plan_route(services.catalog, fork.model, None, caller.models)
    first = recorded.state.requested
    asked = first.content.asked or recorded.before(1).own_request
    asked = replace(asked, model=name, input=[])
    team = await services.agents[name].team_for(caller.claiming(first.user), asked)
    asked = replace(asked, user=None, safety_identifier=None)  # its key may have overridden them
    return Order(asked, caller, purpose=first.purpose, team=team)


def on_record(
    services: Services, order: Order, recorded: Recorded, fork: Fork, *, visible: bool
) -> Order:
    """The order of a fork that today's agents are to run. They are the team of `order`."""
    assert order.team is not None
    original = recorded.state
    start = recorded.before(first_generation(original, fork.generation))
    return replace(
        order,
        request=placed_after(recorded, start, order.request, visible=visible),
        caller=replace(order.caller, forks_user=original.requested.user),
        called_by=original.id,
        team=TeamOnRecord(order.team, services.providers, original, start, fork),
    )


async def compared(feed: Feed, original: State, generation: int) -> Rerun:
    """Wait for the end of a fork."""
    try:
        forked = await outcome(feed)
    finally:
        feed.leave()
    first_item = original.generations[generation - 1].first_item
    plain = outline(original, first_item, respelt=True), outline(forked, respelt=True)
    diff = list(unified_diff(*plain, original.id, forked.id, lineterm=""))
    before = outline(original, first_item)
    found = compare(original, generation, forked)
    return Rerun(original.id, forked.id, generation, before, outline(forked), diff, *found)


def first_generation(state: State, wanted: int) -> int:
    """A summary that an agent made by itself is kept: the history would not fit without it."""
    while (
        0 < wanted < len(state.generations) and state.generations[wanted - 1].is_automatic_summary
    ):
        wanted += 1
    return wanted


def _missing_guards(
    services: Services, recorded: Recorded, fork: Fork, caller: Caller
) -> list[Guard]:
    """A program's own guards cannot be had here, and a fork must not be a way round them.

    One that has only asked about calls gets a stand-in.
    """
    had = dict(recorded.state.requested.guards)
    for event in recorded.events:
        if type(event) is Reassigned:
            had |= event.guards
    guards = services.policy.guards_for((), None, caller) if had else None
    needed = {"answer", *(("call", "result") if fork.live_tools else ())}
    decisions = [event for event in recorded.events if type(event) is Guarded]
    stand_ins = []
    for name in sorted(had.keys() - (guards.facts if guards else {}).keys()):
        did = {each.decision for each in decisions if each.guard == name and each.stage == "call"}
        if did - {"allow", "ask"} or needed.intersection(had[name]):
            why = f"It ran under the guard {name!r}, which is not configured here."
            way_out = "Use `agent.rerun` in its program, or `--server` for a served agent."
            raise Problem(f"{why} {way_out}", code=CANNOT_RERUN)
        if "ask" in did:
            stand_ins.append(asking_as_before(recorded.state, name))
    return stand_ins


def _live_providers(
    services: Services, caller: Caller, fork: Fork, original: State
) -> dict[str, Provider]:
    """Those that the request names. The functions of the program that made it cannot be had."""
    live: dict[str, Provider] = {}
    hosted = [tool for tool in original.request.tools if isinstance(tool, HostedTool)]
    if not fork.live_tools:  # a search for tools has no effect
        return services.providers.for_tools(
            [t for t in hosted if t.kind == TOOL_SEARCH], caller, {}
        )
    for spec in original.request.servers:
        label = spec.server_label
        if label == PYTHON and not (spec.server_url or label in services.settings.mcp_servers):
            continue  # format 1 logged a program's functions as a server
        if spec.headers or spec.authorization or REDACTED in (spec.server_url or ""):
            why = f"The MCP server {label!r} had credentials, which the log does not keep."
            raise Problem(
                f"{why} Re-run without live tools.", code=CANNOT_RERUN, param="live_tools"
            )
        live[label] = services.providers.for_tool(spec, caller, "live_tools")
    return live | services.providers.for_tools(hosted, caller, {})


def _model_that_answered(state: State, generation: int) -> str:
    """That generation's model, or if it failed before any output, that of the try that did not."""
    tries = state.generations[generation - 1 :]
    return next((each for each in tries if each.wrote or not each.failure), tries[0]).model


def _request(recorded: Recorded, start: State, fork: Fork, visible: bool) -> Request:
    """The original request, with what had happened by then as input and its limits used up."""
    request = carried_on(start.own_request, [start])
    model = _model_that_answered(recorded.state, fork.generation)
    wrote = any(generation.wrote for generation in start.generations)
    request = for_another_prompt(request) if wrote else without_transfer(request)
    if fork.instructions is not None and token_prompt(request.extensions.passed):
        why = "This prompt was sent as token ids, so other instructions would not reach the model."
        raise Problem(why, code=CANNOT_RERUN, param="instructions")
    request = replace(request, model=fork.model or model)
    if fork.instructions is None or fork.agent != start.agent:
        return placed_after(recorded, start, request, visible=visible)
    history = recorded.past + start.history()
    # Clients of Chat Completions have their instructions in the messages.
    leading = 0 if request.instructions else leading_instructions(history)
    request = replace(request, instructions=fork.instructions)
    request = placed_after(recorded, start, request, visible=visible)
    if leading:
        return replace(request, input=history[leading:], previous_response_id=None)
    return request


def placed_after(recorded: Recorded, start: State, request: Request, *, visible: bool) -> Request:
    """With all that had happened by `start` as its history."""
    parent = start.requested.parent if visible else None
    return replace(
        request,
        input=start.history() if parent else recorded.past + start.history(),
        previous_response_id=parent,
        conversation=None,  # a fork must not add to it
        user=None,  # or the fork would use up that user's quota
        safety_identifier=None,
        store=visible,
        stream=False,
        background=False,
    )
