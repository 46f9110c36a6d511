"""Tools that wait to be found, and what a search among them found.

An item of the history is the record of which tools are loaded. As in OpenAI's API, it shows the
tools of a provider as a namespace whose name is the provider's label after `mcp_`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from orchestrator.core.items import ToolSearchOutput
from orchestrator.core.request import Request
from orchestrator.core.tools import (
    ClientToolSpec,
    CustomTool,
    FunctionTool,
    ListedTool,
    McpTool,
    NamespaceTool,
    ToolSpec,
)

if TYPE_CHECKING:
    from orchestrator.core.toolbox import OfferedTool

_MOST_OF_A_GROUP = 120  # characters
_MOST_OF_AN_OVERVIEW = 1000
PROVIDERS = "mcp_"  # with no label after it, the namespace stands for any provider


def is_deferred(tool: ListedTool, server: McpTool | None) -> bool:
    if server is None:
        return tool.deferred
    return server.defer_loading != (tool.name in server.defer_exceptions)


def overview(deferred: Sequence[OfferedTool], request: Request) -> str:
    """Each server and namespace, then single tools by name, for as long as that stays short."""
    about = {spec.server_label: spec.server_description for spec in request.servers}
    about |= {s.name: s.description for s in request.tools if isinstance(s, NamespaceTool)}
    groups = dict.fromkeys(tool.namespace or tool.server for tool in deferred)
    names = [
        f"{group} ({(about[group] or '')[:_MOST_OF_A_GROUP]})" if about[group] else group
        for group in groups
        if group in about
    ]
    names += [tool.name for tool in deferred if (tool.namespace or tool.server) not in about]
    text = ", ".join(names)
    if len(text) > _MOST_OF_AN_OVERVIEW:
        text = f"{text[:_MOST_OF_AN_OVERVIEW].rpartition(', ')[0]} and many more"
    return text and f"It can find: {text}."


def found_text(names: Iterable[str]) -> str:
    found = ", ".join(names)
    return f"These tools can now be called: {found}" if found else "No tools found."


def definitions_of(
    loaded: Sequence[OfferedTool],
    declared: Sequence[ToolSpec],
    listed: Mapping[str, Sequence[ListedTool]],
) -> list[ClientToolSpec]:
    wanted = {(tool.server, tool.namespace, tool.own_name) for tool in loaded}
    found: list[ClientToolSpec] = []
    for spec in declared:
        if isinstance(spec, FunctionTool | CustomTool) and ("", None, spec.name) in wanted:
            found.append(spec)
        elif isinstance(spec, NamespaceTool):
            members = [tool for tool in spec.tools if ("", spec.name, tool.name) in wanted]
            found += [replace(spec, tools=members)] if members else []
    for label, tools in listed.items():
        members = [_as_function(tool) for tool in tools if (label, None, tool.name) in wanted]
        found += [NamespaceTool(name=PROVIDERS + label, tools=members)] if members else []
    return found


def clients_part(found: ToolSearchOutput) -> list[ClientToolSpec]:
    return [spec for spec in found.tools if not _is_providers(spec, found)]


def providers_part(found: ToolSearchOutput) -> Iterator[tuple[str, str]]:
    """Each tool's provider and name."""
    for spec in found.tools:
        if isinstance(spec, NamespaceTool) and _is_providers(spec, found):
            yield from ((spec.name.removeprefix(PROVIDERS), tool.name) for tool in spec.tools)


def _is_providers(spec: ClientToolSpec, found: ToolSearchOutput) -> bool:
    is_named_so = isinstance(spec, NamespaceTool) and spec.name.startswith(PROVIDERS)
    return is_named_so and found.execution == "server" and not _has_deferred(spec)


def _has_deferred(spec: ClientToolSpec) -> bool:
    """A client's own namespace may have such a name too, but its tools say `defer_loading`."""
    return isinstance(spec, NamespaceTool) and any(tool.defer_loading for tool in spec.tools)


def _as_function(tool: ListedTool) -> FunctionTool:
    return FunctionTool(name=tool.name, description=tool.description, parameters=tool.input_schema)
