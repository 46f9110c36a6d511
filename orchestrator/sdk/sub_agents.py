"""An agent as another agent's tool.

Each call is a run of its own, whose durable key is the call's origin. So however often the call is
sent, its run is begun once, and is after that resumed or read. When the run pauses for approval the
call is suspended with the same questions, and this repeats up to the run that a program holds.

A run that is only held up, as by an outage, fails its caller's response too. A model that was told
of it would ask a new sub-agent, which would repeat what the first had done.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from orchestrator.calls.context import Context
from orchestrator.calls.provider import CallContext, Parent, Postponed, Provider, Returned
from orchestrator.calls.python import NeedsApproval, check_tool, text_returned, told_of
from orchestrator.concurrency.waiting import until_first_ends
from orchestrator.core.events import DEFAULT_DISPLAY, Answer, Question, Suspension
from orchestrator.core.items import user_message
from orchestrator.core.limits import rounds_used
from orchestrator.core.problems import Problem
from orchestrator.core.results import outcome_unknown
from orchestrator.core.state import State
from orchestrator.core.tools import ListedTool
from orchestrator.intake.conversion import check_storable
from orchestrator.memory.budget import current_share
from orchestrator.sdk.answers import asked_by
from orchestrator.sdk.hosting import Host
from orchestrator.sdk.result import NoAnswer, Result
from orchestrator.sdk.run import Delegation, Run
from orchestrator.settings import Settings

if TYPE_CHECKING:
    from orchestrator.sdk.definition import Definition

_logger = logging.getLogger("orchestrator.calls.python")  # where a program's own errors go
_TAKES_TEXT = {
    "type": "object",
    "additionalProperties": False,
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


class SubAgent:
    """What `Agent.as_tool` gives. Pass it in another agent's `tools`."""

    def __init__(
        self,
        definition: Definition[Any],
        name: str,
        description: str,
        needs_approval: NeedsApproval,
    ) -> None:
        check_tool(name, description, needs_approval)
        self.definition = definition
        self.name = name
        self.needs_approval = needs_approval
        self.listed = ListedTool(
            name,
            _TAKES_TEXT,
            description or None,
            needs_approval=needs_approval is True,
            repeatable=True,
            resumable=True,
        )
        check_storable(self.listed)

    def under(self, host: Settings, model: str | None) -> SubAgent:
        """A copy for a caller with these settings and this model."""
        placed = copy.copy(self)
        placed.definition = self.definition.under(host, model)
        return placed


class SubAgents:
    """The provider of an agent's sub-agents, for one run."""

    display = DEFAULT_DISPLAY

    def __init__(self, agents: Iterable[SubAgent], context: Context[Any], settings: Settings):
        self._agents = {agent.name: agent for agent in agents}
        self._context = context
        self._most_bytes = settings.max_result_bytes

    async def list_tools(self) -> list[ListedTool]:
        return [agent.listed for agent in self._agents.values()]

    async def call(
        self, name: str, arguments: dict[str, Any], context: CallContext
    ) -> Returned | Suspension:
        parent = context.parent
        assert parent is not None
        if _must_end(parent):
            return context.resumed or Suspension()
        agent = self._agents[name]
        share = current_share.set(None)  # so that its memory is freed when it ends
        host = None
        try:
            host = await Host.hold(agent.definition.settings)
            run = await self._open(agent, host, context, parent)
            return await self._run(agent, run, arguments["input"], context, parent)
        except Postponed:
            raise
        except Exception as error:
            told = _told(name, error)
            may_go_on = _passes(error) or (context.resumed and not _is_erased(error))
            if may_go_on and parent.state.request.store:
                raise _held_up(name, told) from None
            return text_returned(told, self._most_bytes, failed=True)
        finally:
            current_share.reset(share)
            if host:
                await host.release()

    def release(self) -> None:
        pass

    async def _open(self, agent: SubAgent, host: Host, call: CallContext, parent: Parent) -> Run:
        order = await agent.definition.order(self._context, {})
        # A run that is resumed is in the log already, and only its key finds it there.
        stored = parent.state.request.store or call.resumed is not None
        root = parent.caller.trace_root or parent.state.id
        order = replace(
            order,
            request=replace(order.request, store=stored),
            caller=replace(
                parent.caller, models=None, trace_root=root
            ),  # its program chose the model
            called_by=call.item_id,
            delegated=True,
            quotas=parent.quotas,
        )
        answers = call.resumed.answers if call.resumed else []
        decisions = {each.question: _decision(each) for each in answers}
        delegation = Delegation(parent, call.origin, decisions)
        return Run(host.backend, order, agent.definition.deciders, {}, delegation)

    async def _run(
        self, agent: SubAgent, run: Run, text: str, call: CallContext, parent: Parent
    ) -> Returned | Suspension:
        async def to_its_end() -> None:
            async for _ in run.begin([user_message(text)], None):
                pass

        async def until_stopped() -> None:
            await parent.stopped.wait()

        failure = None
        try:
            await until_first_ends(to_its_end, until_stopped)
        except Exception as error:
            if (run.usage is None or _is_erased(error)) and not parent.state.stop:
                raise
            failure = _told(agent.name, error)
        finally:
            if run.usage and call.report_usage:
                call.report_usage(run.usage)
        result = Result(run.states, agent.definition.parse) if run.states else None
        if result and result.ok:
            return text_returned(_with_sources(result, run), self._most_bytes, failed=False)
        if result and asked_by(run.states[-1]) and not (failure or parent.state.stop):
            asked = asked_by(run.states[-1])
            questions = [Question(i.id or "", i.server_label, i.name, i.arguments) for i in asked]
            return Suspension(questions=questions)
        if _must_end(parent):
            return call.resumed or Suspension()
        why = failure or _passing_failure(run.states)
        if why and parent.state.request.store:
            raise _held_up(agent.name, why)
        if failure or result is None:
            return Returned("unknown", outcome_unknown(f"The sub-agent was lost. {failure}"))
        told = _told(agent.name, NoAnswer(result))
        called = dict.fromkeys(each.name for each in result.calls if each.status == "completed")
        if called:
            told += f" It had called: {', '.join(called)}."
        return text_returned(told, self._most_bytes, failed=True)


def _with_sources(result: Result[Any], run: Run) -> str:
    """Its markers are gone, and its labels mean nothing to its caller. JSON stays JSON."""
    if not result.citations or run.states[-1].request.answer_schema is not None:
        return result.text
    sources = dict.fromkeys(each.url or each.title for each in result.citations)
    return "\n".join([result.text, "", "Sources:", *(f"- {each}" for each in sources)])


def _decision(answer: Answer) -> object:
    if answer.approved:
        return True if answer.values is None else answer.values
    return answer.reason or False


def _must_end(parent: Parent) -> bool:
    return parent.state.stop is not None or bool(parent.spending and parent.spending.exhausted)


def _passes(error: Exception) -> bool:
    return isinstance(error, Problem) and (error.transient or error.status == 429)


def _passing_failure(states: Sequence[State]) -> str | None:
    """A dying engine fails in any way. The same failure twice running is the prompt's own."""
    ended = states[-1].ended if states else None
    if ended is None or ended.failure is None:
        return None
    passes = ended.failure.transient or ended.failure.status == 429
    if not passes and _engine_broke(states[-1]):
        again = len(states) > 1 and _engine_broke(states[-2])
        passes = not again or rounds_used(states[-1]) > 0
    return (ended.content.message or ended.failure.code) if passes else None


def _engine_broke(state: State) -> bool:
    last = state.last_generation
    if last is None or last.judged is None or last.judged.verdict != "failed":
        return False
    failure = state.ended.failure if state.ended else None
    return failure is not None and failure.status >= 500 and not failure.transient


def _is_erased(error: Exception) -> bool:
    return isinstance(error, Problem) and error.code in ("idempotency_conflict", "not_found")


def _held_up(name: str, why: str) -> Postponed:
    return Postponed(f"The sub-agent {name!r} is held up, and goes on when resumed. {why}")


def _told(name: str, error: Exception) -> str:
    if isinstance(error, Problem):  # our own words, so the model may read them
        return f"{type(error).__name__}: {error.message}"
    _logger.warning("sub-agent %s raised", name, exc_info=error)
    return told_of(error)


class UnderOneLabel:
    """An agent's functions and its sub-agents, which clients see as the tools of one server."""

    display = DEFAULT_DISPLAY

    def __init__(self, providers: Sequence[Provider], names: Sequence[str]) -> None:
        """`names` are those of all their tools, in the order in which they are offered."""
        self._providers = providers
        self._places = {name: place for place, name in enumerate(names)}
        self._provider_of: dict[str, Provider] = {}

    async def list_tools(self) -> list[ListedTool]:
        tools = []
        for provider in self._providers:
            for tool in await provider.list_tools():
                self._provider_of[tool.name] = provider
                tools.append(tool)
        return sorted(tools, key=lambda tool: self._places[tool.name])

    async def call(
        self, name: str, arguments: dict[str, Any], context: CallContext
    ) -> Returned | Suspension:
        return await self._provider_of[name].call(name, arguments, context)

    def release(self) -> None:
        for provider in self._providers:
            provider.release()
