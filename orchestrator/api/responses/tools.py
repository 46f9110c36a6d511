"""The tools of a Responses request, and the updates to them that its history holds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from orchestrator.api.body import Json, unsupported, without_nulls
from orchestrator.api.parts import as_list, type_of
from orchestrator.core.items import AdditionalTools
from orchestrator.core.tools import TOOL_SEARCH, HostedToolSearch, McpTool, ToolToggle, ToolType
from orchestrator.intake.conversion import convert

HOSTED_TOOLS = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "shell",
    "clock",
    "video_read",
    "programmatic_tool_calling",
)
_OURS = ("web_search", "file_search", "code_interpreter")  # each may have a date after it
_OUR_SEARCH = str(HostedToolSearch.__struct_config__.tag)
_MCP_KEYS = {*McpTool.__struct_fields__, "type", "allowed_callers"}


# An unknown key may be meant to withdraw a tool, so it must not be ignored.
class _ToolUpdate(Struct, forbid_unknown_fields=True):
    replace: list[Json] | None = None
    add: list[Json] | None = None
    remove: list[Json] | None = None


class _ToolReference(Struct):
    type: ToolType
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None


def is_hosted(tool: Any) -> bool:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind == "tool_search":
        return bool(tool.get("execution") != "client")
    if kind == "shell":
        return type_of(tool.get("environment")).startswith("container")
    return isinstance(kind, str) and kind.startswith(HOSTED_TOOLS)


def our_kind(tool: Any) -> str | None:
    """If it is a hosted tool that this server has: its type, without a version."""
    kind = type_of(tool)
    if kind == TOOL_SEARCH:
        return None if tool.get("execution") == "client" else _OUR_SEARCH
    return next(filter(kind.startswith, _OURS)) if kind.startswith(_OURS) else None


def by_our_type(named: Json) -> Json:
    """For what names a tool, as a `tool_choice` does. One name stands for both kinds of search."""
    kind = our_kind(named)
    return {"type": kind} if kind and kind != _OUR_SEARCH else named


def cannot_run(named: Any) -> bool:
    return is_hosted(named) and not our_kind(named)


def tidy_tools(tools: list[Any], at: str, ignored: list[str]) -> list[Any]:
    kept = []
    for index, tool in enumerate(tools):
        if is_hosted(tool):
            kind = our_kind(tool)
            if kind is None:
                ignored.append(tool["type"])
            if kind is None or at != "tools":  # `obey_updates` has moved those of items there
                continue
            tool = tool | {"type": kind}
        if isinstance(tool, dict):
            if type(tool.get("function")) is dict:  # as Chat Completions spells it
                tool = {"type": "function", **tool["function"], **tool}
            tool = without_nulls(tool)
            path = f"{at}[{index}]"
            for key in tool.keys() & {"connector_id", "tunnel_id"}:
                raise unsupported(f"{path}.{key}", "Give `server_url`.")
            # Either may be meant to hold a tool back, so it must not be ignored.
            if tool.get("type") == "mcp":
                for key in sorted(tool.keys() - _MCP_KEYS):
                    raise unsupported(f"{path}.{key[:64]}", "An `mcp` tool has no such field.")
            elif tool.get("require_approval", "never") != "never":
                why = "Only `mcp` tools wait for approval; a client approves its own calls."
                raise unsupported(f"{path}.require_approval", why)
            callers = tool.get("allowed_callers", ["direct"])
            if not isinstance(callers, list) or "direct" not in callers:
                raise unsupported(f"{path}.allowed_callers", "Only the model calls tools here.")
            if type(tool.get("environment")) is dict:
                tool["environment"] = without_nulls(tool["environment"])
            if isinstance(tool.get("tools"), list):
                tool["tools"] = tidy_tools(tool["tools"], f"{path}.tools", ignored)
        kept.append(tool)
    return kept


def read_tool_update(given: Any, at: str, ignored: list[str]) -> AdditionalTools:
    """As an item, it also holds for the responses that continue this one."""
    update = convert(given, _ToolUpdate, at)
    toggles = [] if update.replace is None else [ToolToggle(enabled=False)]
    for reference in update.remove or ():
        toggles += _toggle(reference, at, enabled=False)
    defined = []
    for entry in [*(update.replace or ()), *(update.add or ())]:
        toggles += _toggle(entry.get("reference") or _definition(entry), at, enabled=True)
        if "reference" not in entry and type_of(_definition(entry)) != "mcp":
            defined.append(_definition(entry))
    item = {"tools": tidy_tools(defined, at, ignored), "toggles": toggles}
    return convert(item, AdditionalTools, at)


def obey_updates(items: list[Any], body: Json) -> None:
    """Put into a request's own fields what its items have changed, or have added for us to run."""
    for item in items:
        kind = item.get("type") if type(item) is dict else None
        if kind == "additional_tools":
            _add_server_tools(filter(our_kind, as_list(item.get("tools"))), body)
        if kind != "configuration_update":
            continue
        for field in ("reasoning", "text"):
            if type(item.get(field)) is dict and type(body.get(field, {})) is dict:
                body[field] = body.get(field, {}) | without_nulls(item[field])
        update = item.get("tools") or {}
        entries = [*(update.get("replace") or ()), *(update.get("add") or ())]
        _add_server_tools(map(_definition, entries), body)


def _add_server_tools(added: Iterable[Any], body: Json) -> None:
    for tool in added:
        tools = as_list(body.get("tools"))
        if _server_name(tool) not in (None, *map(_server_name, tools)):
            body["tools"] = [*tools, tool]


def _server_name(tool: Any) -> object:
    return ("mcp", tool.get("server_label")) if type_of(tool) == "mcp" else our_kind(tool)


def _definition(entry: Json) -> Any:
    return entry.get("definition", entry)


def _toggle(tool: Any, at: str, *, enabled: bool) -> list[ToolToggle]:
    if cannot_run(tool):
        return []
    named = convert(by_our_type(tool), _ToolReference, at)
    return [ToolToggle(enabled, named.type, named.name, named.namespace, named.server_label)]
