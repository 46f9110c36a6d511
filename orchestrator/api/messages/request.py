"""A Messages request, made into ours."""

from __future__ import annotations

import re
from typing import Literal, TypeVar

from msgspec.structs import replace

from orchestrator.api.body import Json, unsupported
from orchestrator.api.messages import body as wire
from orchestrator.api.messages.client_tools import client_tool, is_clients
from orchestrator.api.messages.deferred import with_deferred
from orchestrator.api.messages.history import history, latest_effort
from orchestrator.api.messages.hosted import hosted_tool, kind_of, with_definitions
from orchestrator.api.options import GivenOptions, last_message, read_options
from orchestrator.api.table.fields import MESSAGES_FIELDS
from orchestrator.core.items import ToolSearchOutput, has_any
from orchestrator.core.problems import Problem
from orchestrator.core.request import (
    ReasoningOptions,
    Request,
    TextFormat,
    TextOptions,
    ToolChoice,
)
from orchestrator.core.tools import (
    TOOL_SEARCH,
    CodeInterpreterTool,
    FunctionTool,
    HostedTool,
    McpTool,
    ToolSpec,
)
from orchestrator.intake.conversion import convert, missing

_TOOLSET_KEYS = {"type", "mcp_server_name", "default_config", "configs", "cache_control", "tools"}
# Claude Code's user_id names its session too, in a JSON record or, in older versions, a string.
_DEVICE = re.compile(r'\{"device_id":"([^"\\]+)",.*"session_id":|user_([0-9a-f]{64})_account_')
Body = TypeVar("Body", bound=wire.CountBody)


def read_request(given: Json) -> tuple[Request, list[str]]:
    """Return the request, and the types of the vendor's own tools that were left out of it."""
    options = read_options(given, MESSAGES_FIELDS)
    if "max_tokens" in given:  # it is required, but may say that there is no limit
        options.body.setdefault("max_tokens", None)
    body = _read(options.body, wire.MessagesBody)
    request = _translate(body)
    user = body.metadata.user_id if body.metadata else None
    device = _DEVICE.match(user) if user else None
    request = replace(
        request,
        max_output_tokens=body.max_tokens,
        stream=bool(body.stream),
        store=body.store is not False,
        stop=body.stop_sequences or [],
        user=user,  # whole, since it keeps equal histories of two sessions apart
        safety_identifier=device[1] or device[2] if device else None,
    )
    request = _with_options(request, options)
    kinds = [tool.type for tool in body.tools or () if tool.type and tool.type != "mcp_toolset"]
    return request, [kind for kind in kinds if not (is_clients(kind) or kind_of(kind))]


def read_count_request(given: Json) -> Request:
    options = read_options(given, MESSAGES_FIELDS)
    return _with_options(_translate(_read(options.body, wire.CountBody)), options)


def _with_options(request: Request, options: GivenOptions) -> Request:
    if options.hides_reasoning:
        request = replace(request, include=["reasoning.encrypted_content"])
    return options.apply(request, prefill=last_message(options.body).get("role") == "assistant")


def _read(given: Json, kind: type[Body]) -> Body:
    body = convert(given, kind)
    for index, tool in enumerate(given.get("tools") or ()):
        # It may be meant to switch a tool off, so it must not be ignored.
        if tool.get("type") == "mcp_toolset" and not tool.keys() <= _TOOLSET_KEYS:
            unknown = tool.keys() - _TOOLSET_KEYS
            raise unsupported(f"tools[{index}].{min(unknown)[:64]}", "Use `configs`.")
    return body


def _translate(body: wire.CountBody) -> Request:
    edits = body.context_management.edits if body.context_management else ()
    for index, edit in enumerate(edits):
        if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
            raise unsupported(f"context_management.edits[{index}]", "History is not edited here.")
    config = body.output_config or wire.OutputConfig()
    effort = latest_effort(body.messages)
    if effort:
        config = replace(config, effort=effort)
    choice = body.tool_choice
    text = TextOptions()
    wanted = config.format or body.output_format
    if wanted:
        text = TextOptions(format=TextFormat(type="json_schema", schema=wanted.schema))
    omitted = body.thinking is not None and body.thinking.display == "omitted"
    reasoning = _reasoning(body.thinking, config)
    tools = _tools(body)
    if body.container and not any(isinstance(tool, CodeInterpreterTool) for tool in tools):
        raise unsupported("container", "It needs the tool `code_execution`. Add that.")
    items = history(body.system, body.messages, tools)
    request = Request(
        model=body.model,
        input=with_definitions(items, tools) if has_any(items, ToolSearchOutput) else items,
        tools=tools,
        tool_choice=_choice(choice, tools),
        parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
        reasoning=replace(reasoning, context="all_turns") if edits else reasoning,
        include=["reasoning.encrypted_content"] if omitted else [],
        text=text,
        **body.sampling(),
    )
    deferred = {tool.name for tool in body.tools or () if tool.name and tool.defer_loading}
    return with_deferred(request, deferred) if deferred else request


def _reasoning(thinking: wire.Thinking | None, config: wire.OutputConfig) -> ReasoningOptions:
    if thinking is None:
        return ReasoningOptions(effort=config.effort)
    if thinking.type == "disabled":
        return ReasoningOptions(effort="none")
    return ReasoningOptions(effort=config.effort or "medium", budget_tokens=thinking.budget_tokens)


def _choice(
    choice: wire.MessagesChoice | None, tools: list[ToolSpec]
) -> Literal["auto", "none", "required"] | ToolChoice:
    if choice is None:
        return "auto"
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise missing("tool_choice.name")
    declared = any(isinstance(tool, FunctionTool) and tool.name == choice.name for tool in tools)
    kind = kind_of(choice.name)
    if not declared and any(isinstance(tool, HostedTool) and tool.kind == kind for tool in tools):
        return ToolChoice(type=kind or "mcp")
    return ToolChoice(type="function" if declared else "mcp", name=choice.name)


def _tools(body: wire.CountBody) -> list[ToolSpec]:
    servers = body.mcp_servers or []
    names = {server.name for server in servers}
    toolsets: dict[str, wire.MessagesTool] = {}
    tools: list[ToolSpec] = []
    we_search = any(tool.type and kind_of(tool.type) == TOOL_SEARCH for tool in body.tools or ())
    for index, tool in enumerate(body.tools or ()):
        at = f"tools[{index}]"
        if is_clients(tool.type):
            function = client_tool(tool, at)
            is_deferred = we_search and tool.defer_loading
            tools.append(replace(function, defer_loading=True) if is_deferred else function)
        elif kind_of(tool.type):
            tools.append(hosted_tool(tool, at, body))
        elif tool.type in ("function", "mcp"):
            why = "That is OpenAI's form. Send `name` and `input_schema`, or `mcp_servers`."
            raise unsupported(f"{at}.type", why)
        elif tool.type == "mcp_toolset":
            name = tool.mcp_server_name
            if name is None or name not in names or name in toolsets:
                why = "Each mcp_toolset must name a server of its own from `mcp_servers`."
                raise Problem(why, param=f"{at}.mcp_server_name")
            toolsets[name] = tool
    for server in servers:
        if not server.tool_configuration or server.tool_configuration.enabled is not False:
            tools.append(_server(server, toolsets.get(server.name)))
    return tools


def _server(server: wire.McpServer, toolset: wire.MessagesTool | None) -> McpTool:
    """A tool is offered only if both the server's entry and its toolset allow it."""
    allowed = server.tool_configuration.allowed_tools if server.tool_configuration else None
    switches = (toolset.configs if toolset else None) or {}
    if toolset and toolset.default_config and toolset.default_config.enabled is False:
        enabled = [name for name, switch in switches.items() if switch.enabled]
        allowed = [name for name in enabled if allowed is None or name in allowed]
    defers = bool(toolset and toolset.default_config and toolset.default_config.defer_loading)
    return McpTool(
        server_label=server.name,
        server_url=server.url,
        authorization=server.authorization_token,
        allowed_tools=allowed,
        blocked_tools=[name for name, switch in switches.items() if switch.enabled is False],
        require_approval="never",
        defer_loading=defers,
        defer_exceptions=[name for name, s in switches.items() if s.defer_loading is (not defers)],
    )
