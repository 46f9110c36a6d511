"""What an agent is, apart from where it runs. A run and a served request both order from it."""

from __future__ import annotations

import copy
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Generic

from msgspec.structs import replace
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from orchestrator.calls.call import Call
from orchestrator.calls.context import Context
from orchestrator.calls.guards.guard import ApprovalRule, Ask, Guard, checked_guards
from orchestrator.calls.provider import PYTHON, Provider
from orchestrator.calls.python import (
    PythonTools,
    Tool,
    Untitled,
    call_users_function,
    faults,
    takes,
)
from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request, TextFormat, TextOptions
from orchestrator.core.tools import HostedToolSearch, ListedTool, ToolSpec
from orchestrator.intake.conversion import check_storable
from orchestrator.intake.order import Api, Order
from orchestrator.sdk.answers import Deciders
from orchestrator.sdk.hosted import FileSearch, Hosted, with_sections
from orchestrator.sdk.options import Deps, with_options
from orchestrator.sdk.remote.settings import RemoteSettings, under_remote
from orchestrator.sdk.result import Output, Parse
from orchestrator.sdk.servers import MCPServer, with_servers
from orchestrator.sdk.sub_agents import SubAgent, SubAgents, UnderOneLabel
from orchestrator.sdk.team import Roster, RunningTeam
from orchestrator.settings import EngineSettings, Settings
from orchestrator.telemetry.tracing import current_traceparent

Instructions = str | Callable[[Context[Deps]], str | Awaitable[str] | None]

_SDK = Api("sdk")
_OF_THE_LOG = ("database", "secret", "previous_secrets", "keep_unstored")
_logger = logging.getLogger(__name__)  # not a content-free one: it tells of the program's own code


class Definition(Generic[Output]):
    def __init__(
        self,
        settings: Settings,
        *,
        name: str | None,
        model: str | None,
        description: str | None,
        instructions: Instructions[Any] | None,
        handoffs: Sequence[Definition[Any] | str],
        tools: Iterable[Callable[..., object] | Tool | SubAgent | MCPServer | Hosted],
        output_type: Any,
        defaults: Mapping[str, Any],
        guards: Sequence[Guard] = (),
        deciders: Deciders | None = None,
    ) -> None:
        if callable(instructions) and not takes(instructions, "ctx"):
            raise Problem("instructions takes text, or a function of (ctx).")
        self._instruct = instructions if callable(instructions) else None
        instructions = None if callable(instructions) else instructions
        texts = {"name": name, "description": description, "model": model}
        for label, given in (*texts.items(), ("instructions", instructions)):
            if not isinstance(given, str | None):  # it would be logged, and then be unreadable
                raise Problem(f"{label} must be text, not {type(given).__name__}.")
        if name is not None and not (0 < len(name) <= 64 and name.isprintable()):
            raise Problem("An agent's name is printable text of 1 to 64 characters.")
        if handoffs and name is None:
            raise Problem("An agent that hands off needs a name. Pass name=.")
        self.name = name
        self.guards = checked_guards(guards, "guards")
        check_storable(ListedTool("handoff", {}, description))  # as another agent would list it
        self.description = description
        self.handoffs = handoffs
        self.deciders = deciders or Deciders()
        self.own_settings = settings
        self.servers = [tool for tool in tools if isinstance(tool, MCPServer)]
        own = [_tool(tool) for tool in tools if not isinstance(tool, MCPServer | Hosted)]
        self.tools = [tool for tool in own if isinstance(tool, Tool)]
        self.sub_agents = [tool for tool in own if isinstance(tool, SubAgent)]
        self.hosted = [tool.spec for tool in tools if isinstance(tool, Hosted)]
        self._files = next((tool.files for tool in tools if isinstance(tool, FileSearch)), None)
        if any(t.listed.deferred for t in self.tools) or any(s.defer_loading for s in self.servers):
            self.hosted.append(HostedToolSearch())
        rules = {tool.name: tool.needs_approval for tool in own if callable(tool.needs_approval)}
        self.approval_guards = [_asking(rules)] if rules else []
        self._names = [tool.name for tool in own]
        for agent in self.sub_agents:
            if any(tool.name == agent.name and tool is not agent for tool in own):
                raise Problem(f"Two tools are named {agent.name!r}. Rename one.")
        _, specs = with_servers(settings, self.servers)
        text, self._parse = _answer_format(output_type)
        offered: list[ToolSpec] = [*specs, *self.hosted]
        request = Request(model=model, instructions=instructions, tools=offered, text=text)
        check_storable(request)
        self.request = with_options(request, defaults)
        self._functions = PythonTools(self.tools, settings)

    @cached_property
    def roster(self) -> Roster:
        """Not made until it runs: an agent that it hands off to by name may be defined later."""
        return Roster(self, self.own_settings)

    @property
    def settings(self) -> Settings:
        """Of the runtime that it needs."""
        return self.roster.settings

    @cached_property
    def parse(self) -> Mapping[str | None, Parse[Any]]:
        return {name: member._parse for name, member in self.roster.members.items()}

    @cached_property
    def tool_needing_deps(self) -> str | None:
        """The name of one, among its own and those of the agents that it leads to."""
        others = [each for each in self.handoffs if not isinstance(each, str)]
        others += [agent.definition for agent in self.sub_agents]
        names = [tool.name for tool in self.tools if tool.needs_deps]
        return next(filter(None, [*names, *(other.tool_needing_deps for other in others)]), None)

    def check_deps(self, are_given: bool) -> None:
        """Before the run, since a tool that fails for lack of them would use up an approval."""
        if self.tool_needing_deps and not are_given:
            why = f"The tool {self.tool_needing_deps!r} needs the context's deps."
            raise Problem(f"{why} Pass deps=, also to resume a run: they are never logged.")

    def needs(self) -> list[Settings]:
        """Of its own runtime first, then of its sub-agents', so that no call has to open one."""
        if _names_no_place(self.settings):
            raise Problem('No engine is configured. Pass engine="URL", or set ORCHESTRATOR_ENGINE.')
        return [self.settings, *self.roster.needs()]

    def under(self, host: Settings, model: str | None) -> Definition[Output]:
        """As a sub-agent. If it names no engine or no database, it has its caller's.

        The same goes for the settings of each hosted tool.
        """
        own = self.own_settings
        taken: dict[str, Any] = {}
        if not own.database:
            taken |= {name: getattr(host, name) for name in _OF_THE_LOG}
            taken["public_url"] = own.public_url or host.public_url  # its pages read that database
        if not own.engine and not own.models:
            taken |= {
                name: getattr(host, name) for name in (*EngineSettings.model_fields, "models")
            }
            taken["default_model"] = model or host.default_model
        placed = copy.copy(self)
        if isinstance(host, RemoteSettings) and _names_no_place(own):
            placed.own_settings = under_remote(own, host, model)
        elif not isinstance(own, RemoteSettings):
            placed.own_settings = with_sections(own.model_copy(update=taken), host)
        vars(placed).pop("roster", None)
        return placed

    def with_settings(
        self, change: Callable[[Settings], Settings], copies: dict[Definition[Any], Definition[Any]]
    ) -> Definition[Any]:
        """A copy of its whole team. `copies` has those made so far, so that each is made once."""
        if self not in copies:
            changed = copies[self] = copy.copy(self)
            vars(changed).pop("roster", None)
            changed.own_settings = change(self.own_settings)
            changed.handoffs = [
                each if isinstance(each, str) else each.with_settings(change, copies)
                for each in self.handoffs
            ]
            changed.sub_agents = list(map(copy.copy, self.sub_agents))
            for agent in changed.sub_agents:
                agent.definition = agent.definition.with_settings(change, copies)
        return copies[self]

    async def order(self, context: Context[Any], options: Mapping[str, Any]) -> Order:
        """All of a run's order but its input and its parent."""
        order = await self.own_order(context, self.roster, options)
        if not (self.handoffs or self._instruct):
            return order
        given = [name for name, value in options.items() if value is not None]
        fixed = [name.removesuffix("_effort") for name in given]
        return replace(order, team=RunningTeam(self.roster, context, fixed))

    async def instructions_for(self, context: Context[Any]) -> str | None:
        if self._instruct is None:
            return self.request.instructions
        whose = f"The instructions of {self.name!r}" if self.name else "The agent's instructions"
        try:
            text = await call_users_function(partial(self._instruct, context))
        except Exception as error:  # its message may quote `deps`, so it stays out of the log
            _logger.warning("%s raised", whose, exc_info=error)
            why = f"{whose} raised {type(error).__name__}."
            raise Problem(why, status=500, code="server_error", should_retry=False) from error
        if not isinstance(text, str | None):
            why = f"{whose} must return text, not {type(text).__name__}."
            raise Problem(why, status=500, code="server_error", should_retry=False)
        check_storable(Request(instructions=text))
        return text

    async def own_order(
        self, context: Context[Any], roster: Roster, options: Mapping[str, Any] = {}
    ) -> Order:
        """What it brings to a run, whichever team it is in."""
        return Order(
            with_options(self.request, options),
            Caller(context.tenant, traceparent=current_traceparent(), user=context.user),
            _SDK,
            agent=self.name,
            providers={PYTHON: self._provider(context, roster)} if self._names else {},
            own_files=self._files,
            guards=roster.guards[self.name],
            context=context,
            check_answer=self._check_answer if self.request.answer_schema else None,
        )

    async def _check_answer(self, text: str) -> str | None:
        try:
            await call_users_function(partial(self._parse, text))
        except ValueError as error:
            return f"The model's answer is not a valid output_type: {error}"
        except Exception:
            pass  # a fault in a validator, which reading the result raises
        return None

    def _provider(self, context: Context[Any], roster: Roster) -> Provider:
        functions = self._functions.given(context)
        if not self.sub_agents:
            return functions
        agents = SubAgents(roster.sub_agents[self.name], context, self.own_settings)
        return UnderOneLabel([functions, agents], self._names)


def _names_no_place(settings: Settings) -> bool:
    return not (settings.engine or settings.models or isinstance(settings, RemoteSettings))


def _asking(rules: Mapping[str, Callable[[Context[Any], Call], object]]) -> Guard:
    """For the tools whose `needs_approval` is a function. Only False lets a call by unasked."""

    async def needs_approval(context: Context[Any], call: Call) -> Ask | None:
        rule = rules.get(call.name) if call.server == PYTHON else None
        if rule is None or await call_users_function(partial(rule, context, call)) is False:
            return None
        return Ask()

    return ApprovalRule(call=needs_approval)


def _tool(given: Callable[..., object] | Tool | SubAgent) -> Tool | SubAgent:
    if isinstance(given, Tool | SubAgent):
        return given
    if hasattr(given, "as_tool"):
        raise Problem("To use an agent as a tool, pass agent.as_tool(name, description).")
    if isinstance(given, type) and issubclass(given, Hosted):
        raise Problem(f"Pass {given.__name__}(), with the brackets.")
    if not callable(given):
        raise Problem(f"A tool is a function, a Tool or an MCPServer, not {type(given).__name__}.")
    return Tool(given)


def _answer_format(kind: Any) -> tuple[TextOptions, Parse[Any]]:
    if kind is None or kind is str:
        return TextOptions(), str
    try:
        adapter = TypeAdapter(kind)
        schema = adapter.json_schema(schema_generator=Untitled)
    except PydanticUserError as error:
        why = str(error).splitlines()[0]
        raise Problem(f"output_type gives no JSON schema: {why}") from error

    def parse(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            raise ValueError(faults(error)) from error

    return TextOptions(format=TextFormat(type="json_schema", name="answer", schema=schema)), parse
