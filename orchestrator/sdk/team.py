"""An agent with all those that it can hand off to. They share one runtime, log and response."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from orchestrator.calls.context import Context
from orchestrator.calls.guards.guard import Guard
from orchestrator.calls.handoffs import Handoffs, tool_for
from orchestrator.config import suggestion
from orchestrator.core.events import HANDOFF
from orchestrator.core.ids import is_review
from orchestrator.core.items import McpApprovalResponse
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request
from orchestrator.core.tools import McpTool, ToolSpec
from orchestrator.intake.order import Order
from orchestrator.sdk.answers import Deciders
from orchestrator.sdk.hosted import sections_of, with_sections
from orchestrator.sdk.remote.settings import RemoteSettings, check_same_place
from orchestrator.sdk.servers import MCPServer, with_servers
from orchestrator.settings import EngineSettings, ModelSettings, Settings

if TYPE_CHECKING:
    from orchestrator.sdk.definition import Definition

# Each agent has its own of these. Limits and the rest belong to the run.
OWN_OPTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "seed",
    "stop",
    "reasoning",
    "parallel_tool_calls",
    "truncation",
)
_UNSET = Request()


class Roster:
    """What is the same for all of a team's runs. `settings` are those of its runtime."""

    def __init__(self, entry: Definition[Any], host: Settings, served_as: str = "") -> None:
        self.entry = entry
        self.members = _reachable(entry)
        for name, member in self.members.items():
            check_same_place(name, member.own_settings, host)
        self.settings = host
        self.models: dict[str | None, str | None] = {}
        self.servers: dict[str | None, list[McpTool]] = {}
        self.own_servers: dict[str | None, dict[str, str]] = {name: {} for name in self.members}
        self.by_tool = {tool_for(name): name for name in self.members if name}
        self.handoffs = {name: self._handoffs(each) for name, each in self.members.items()}
        self.guards = {name: self._guards(each) for name, each in self.members.items()}
        self._place_models(served_as)
        self._place_servers(served_as)
        self._place_hosted_tools(served_as)
        self.sub_agents = {
            name: [agent.under(self.settings, self.models[name]) for agent in member.sub_agents]
            for name, member in self.members.items()
        }

    def needs(self) -> list[Settings]:
        """Of the runtimes of its sub-agents, at every depth."""
        agents = [agent for agents in self.sub_agents.values() for agent in agents]
        return [settings for agent in agents for settings in agent.definition.needs()]

    def _guards(self, member: Definition[Any]) -> list[Guard]:
        """The first agent's hold for the whole run. So do all those on input, which all read."""
        guards = [*self.entry.guards, *member.guards]
        everyones = dict.fromkeys(guard for each in self.members.values() for guard in each.guards)
        guards += [
            dataclasses.replace(guard, call=None, result=None, answer=None)
            for guard in everyones
            if (guard.input or guard.media) and guard not in guards
        ]
        return [*guards, *member.approval_guards]

    def _handoffs(self, member: Definition[Any]) -> dict[str, Handoffs]:
        descriptions = {}
        for target in member.handoffs:
            name = target if isinstance(target, str) else target.name or ""
            if name not in self.members:
                hint = suggestion(name, self.by_tool.values())
                raise Problem(
                    f"The agent {member.name!r} hands off to {name!r}, which is not in this run. "
                    f"Begin with an agent that leads to it.{hint}"
                )
            other = self.by_tool[tool_for(name)]
            if other != name:
                raise Problem(f"A model cannot tell {name!r} from {other!r}. Rename one agent.")
            descriptions[name] = self.members[name].description
        return {HANDOFF: Handoffs(descriptions)} if descriptions else {}

    def _place_models(self, served_as: str) -> None:
        """An agent with an engine of its own gets a model's section in the runtime's settings."""
        host = self.settings
        sections = dict(host.models)
        inherited = self.entry.request.model
        apart = {name for name, each in self.members.items() if _is_apart(each.own_settings, host)}
        crowded = bool(apart) or any(name.startswith("agent/") for name in sections)
        for name, member in self.members.items():
            own = member.own_settings
            model = member.request.model or own.default_model
            if name not in apart:
                own = host
                model = model or inherited or host.default_model
            sections = own.models | sections
            # Among several models, "the only one" has to be given a name.
            if (
                model not in own.models
                and own.engine
                and (name in apart or (crowded and not model))
            ):
                engine = {key: getattr(own, key) for key in EngineSettings.model_fields}
                section = ModelSettings(**engine, engine_model=model)
                model = "/".join(filter(None, ["agent", served_as, name]))
                sections[model] = section
            elif crowded and not model:
                model = next(iter(own.models), None)
            if member is self.entry:
                inherited = model
            self.models[name] = model
        self.settings = host.model_copy(update={"models": sections})

    def _place_hosted_tools(self, served_as: str) -> None:
        """A runtime has one back end for each. An app's serve all callers, so no agent adds one."""
        if isinstance(self.settings, RemoteSettings):
            return
        for name, member in self.members.items():
            kinds = [spec.kind for spec in member.hosted]
            if kinds and not served_as:
                self.settings = with_sections(self.settings, member.own_settings, kinds)
            for kind, section in sections_of(member.own_settings).items():
                if kind in kinds and section != getattr(self.settings, kind):
                    whose = "the app" if served_as else "the agent that a run begins with"
                    raise Problem(
                        f"The agent {name or served_as!r} has settings of its own for {kind}, but "
                        f"shares a runtime with others. Give {kind}= to {whose} alone."
                    )

    def _place_servers(self, served_as: str) -> None:
        settings = self.entry.own_settings
        placed: dict[MCPServer, McpTool] = {}
        for name, member in self.members.items():
            new = [server for server in member.servers if server not in placed]
            configs = member.own_settings.mcp_servers | settings.mcp_servers
            settings, specs = with_servers(
                settings.model_copy(update={"mcp_servers": configs}), new
            )
            for label in {spec.server_label for spec in placed.values()} & configs.keys():
                _check_same_server(label, configs[label], settings.mcp_servers[label])
            placed |= zip(new, specs, strict=True)
            self.servers[name] = [placed[server] for server in member.servers]
        configs = settings.mcp_servers
        if served_as:
            # No request can spell these labels, so only the agent reaches its servers.
            keys = {
                spec.server_label: f"{served_as}\t{spec.server_label}" for spec in placed.values()
            }
            configs = self.settings.mcp_servers | {keys[label]: configs[label] for label in keys}
            for name, specs in self.servers.items():
                self.own_servers[name] = {s.server_label: keys[s.server_label] for s in specs}
        self.settings = self.settings.model_copy(update={"mcp_servers": configs})


class RunningTeam:
    """A roster, for one run or one served request."""

    def __init__(
        self, roster: Roster, context: Context[Any], fixed: Collection[str], asked: Request = _UNSET
    ) -> None:
        """`fixed` are the options that the caller has set, for every agent.

        The tools and the format of a served request, `asked`, join each agent's own.
        """
        self.entry = roster.entry.name
        self.names = roster.members.keys()
        self._roster = roster
        self._context = context
        self._fixed = fixed
        self._asked = asked

    def deciders_of(self, agent: str | None) -> Deciders:
        """If it has a callback of its own, and is not the one that the run began with."""
        member = self._roster.members.get(agent)
        return member.deciders if member and agent != self.entry else Deciders()

    def agent_behind(self, tool: str | None) -> str | None:
        return self._roster.by_tool.get(tool or "")

    async def order(self, agent: str | None, order: Order, *, midway: bool = False) -> Order:
        roster = self._roster
        member = roster.members[agent]
        asked = self._asked
        own = await member.own_order(self._context, roster)
        tools: list[ToolSpec] = [*roster.servers[agent], *member.hosted, *asked.tools]
        request = replace(
            order.request,
            model=roster.models[agent],
            instructions=await member.instructions_for(self._context),
            tools=tools,
            text=member.request.text if member.request.answer_schema else asked.text,
            **self._options(member, order, midway),
        )
        if order.served_as:
            request = _within(request, roster.entry.request)
        return replace(
            order,
            request=request,
            agent=agent,
            team=self,
            providers={**own.providers, **roster.handoffs[agent]},
            guards=own.guards,
            context=own.context,
            check_answer=own.check_answer,
            own_servers=roster.own_servers[agent],
            own_files=own.own_files,
        )

    def _options(self, member: Definition[Any], order: Order, midway: bool) -> dict[str, Any]:
        """A value that is no agent's default came from the caller, perhaps in another process."""
        roster = self._roster
        request = order.request
        others = (roster.entry, member, roster.members.get(order.agent, member))
        defaults = [_UNSET, *(each.request for each in others)]
        options = {
            name: getattr(member.request, name)
            for name in OWN_OPTIONS
            if name not in self._fixed
            and any(getattr(request, name) == getattr(each, name) for each in defaults)
        }
        # A forced call holds for an agent's first generation, which a paused run has had.
        begins = not all(
            type(item) is McpApprovalResponse and not is_review(item.approval_request_id)
            for item in request.input
        )
        if midway:
            is_forced = request.tool_choice == "required" or _names_a_tool(request)
            swaps = is_forced or request.tool_choice == "auto"
        else:
            swaps = begins and "tool_choice" not in self._fixed
        if swaps:
            options["tool_choice"] = member.request.tool_choice
        return options


def _names_a_tool(request: Request) -> bool:
    choice = request.tool_choice
    return not isinstance(choice, str) and choice.type != "allowed_tools"


def _within(request: Request, agents: Request) -> Request:
    """A caller may lower an agent's limits, and not raise them."""
    limits = {}
    for name in ("max_output_tokens", "max_total_tokens", "max_tool_calls"):
        both = (getattr(request, name), getattr(agents, name))
        limits[name] = min((each for each in both if each is not None), default=None)
    return replace(request, metadata=agents.metadata | request.metadata, **limits)


def _reachable(entry: Definition[Any]) -> dict[str | None, Definition[Any]]:
    members = {entry.name: entry}
    waiting = [entry]
    for member in waiting:
        for target in member.handoffs:
            if isinstance(target, str) or members.get(target.name) is target:
                continue
            if target.name in members:
                raise Problem(
                    f"Two agents are named {target.name!r}. Rename one, or hand off to the other "
                    f"by its name: handoffs=[{target.name!r}]."
                )
            members[target.name] = target
            waiting.append(target)
    return members


def _is_apart(own: Settings, host: Settings) -> bool:
    """Does it name an engine or a model that the runtime would call otherwise, or not at all?"""
    given = own.model_fields_set & EngineSettings.model_fields.keys()
    differs = bool(own.engine) and any(getattr(own, key) != getattr(host, key) for key in given)
    return differs or not own.models.keys() <= host.models.keys()


def _check_same_server(label: str, before: Any, after: Any) -> None:
    reach = ("url", "headers", "command", "args", "env", "cwd")
    if any(getattr(before, key) != getattr(after, key) for key in reach):
        raise Problem(f"Two agents have different MCP servers labelled {label!r}. Relabel one.")
