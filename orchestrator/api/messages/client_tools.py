"""The tools that a Messages client runs, and the changes to the tools that its history holds."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, json

from orchestrator.api.body import unsupported
from orchestrator.api.messages.body import MessagesTool
from orchestrator.api.messages.known_tools import is_known_tool, known_tool
from orchestrator.core.items import AdditionalTools
from orchestrator.core.tools import FunctionTool, ToolToggle
from orchestrator.intake.conversion import convert, missing

_CLIENT_TOOLSETS = ("browser_toolset", "computer_toolset")


class _ByName(Struct, tag="tool_reference"):
    name: str


class _ByServer(Struct, tag="mcp_toolset_reference"):
    server_name: str


class _ByServerAndName(Struct, tag="mcp_tool_reference"):
    server_name: str
    name: str


class _ByDefinition(Struct, tag="tool_definition"):
    definition: MessagesTool


class _ToolChange(Struct):
    type: str
    tool: _ByName | _ByServer | _ByServerAndName | _ByDefinition


def is_clients(kind: str | None) -> bool:
    """Does the client run tools of this type?"""
    return kind in (None, "custom") or is_known_tool(kind) or str(kind).startswith(_CLIENT_TOOLSETS)


def client_tool(tool: MessagesTool, at: str) -> FunctionTool:
    if (tool.type or "").startswith(_CLIENT_TOOLSETS):
        why = "Only Anthropic's models know its members. Declare each with an `input_schema`."
        raise unsupported(f"{at}.type", why)
    name = tool.name
    description = tool.description
    schema = tool.input_schema
    if tool.type and is_known_tool(tool.type):
        known = known_tool(tool)
        name = known.name
        description = description or known.description
        schema = schema or known.parameters
    if name is None or schema is None:
        raise missing(f"{at}.name" if name is None else f"{at}.input_schema")
    if tool.allowed_callers is not None and "direct" not in tool.allowed_callers:
        raise unsupported(f"{at}.allowed_callers", "Only the model calls tools here.")
    if tool.input_examples:
        examples = json.encode(tool.input_examples).decode()
        description = f"{description or ''}\n\nExamples of input: {examples}".lstrip()
    return FunctionTool(name=name, description=description, parameters=schema, strict=tool.strict)


def tool_change(block: Any, at: str) -> AdditionalTools:
    """A `tool_addition` or `tool_removal`. It decides what may run, so it is obeyed or refused."""
    change = convert(block, _ToolChange, at)
    enabled = change.type == "tool_addition"
    tool = change.tool
    if isinstance(tool, _ByName):
        return AdditionalTools(tools=[], toggles=[ToolToggle(enabled, "function", tool.name)])
    if not isinstance(tool, _ByDefinition):
        name = tool.name if isinstance(tool, _ByServerAndName) else None
        toggle = ToolToggle(enabled, "mcp", name, server_label=tool.server_name)
        return AdditionalTools(tools=[], toggles=[toggle])
    if tool.definition.type == "mcp_toolset":
        return AdditionalTools(tools=[], toggles=_toolset_toggles(tool.definition, at, enabled))
    if not is_clients(tool.definition.type):
        return AdditionalTools(tools=[])
    function = client_tool(tool.definition, f"{at}.tool.definition")
    toggle = ToolToggle(enabled, "function", function.name)
    return AdditionalTools(tools=[function], toggles=[toggle])


def _toolset_toggles(toolset: MessagesTool, at: str, enabled: bool) -> list[ToolToggle]:
    server = toolset.mcp_server_name
    if server is None:
        raise missing(f"{at}.tool.definition.mcp_server_name")
    usual = enabled and not (toolset.default_config and toolset.default_config.enabled is False)
    toggles = [ToolToggle(usual, "mcp", server_label=server)]
    for name, switch in (toolset.configs or {}).items():
        if enabled and switch.enabled is not None:
            toggles.append(ToolToggle(switch.enabled, "mcp", name, server_label=server))
    return toggles
