"""Tools that are loaded on the way, and defined at that place so that the prompt's head stays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile

from msgspec import json
from msgspec.structs import replace

from orchestrator.core import items as it
from orchestrator.core.deferred import clients_part, providers_part
from orchestrator.core.request import Request
from orchestrator.core.toolbox import OfferedTool, Toolbox
from orchestrator.core.tools import NamespaceTool


class LoadedTools:
    def __init__(self, request: Request, history: Sequence[it.Item], toolbox: Toolbox) -> None:
        self._request = request
        self._history = history
        self._toolbox = toolbox

    @cached_property
    def _declared(self) -> set[str]:
        """The tools that were on offer before the model first wrote."""
        start = takewhile(lambda item: not _is_models(item), self._history)
        return {tool.name for tool in self._tools_of(self._request, start)}

    def of(self, item: it.AdditionalTools | it.ToolSearchOutput) -> list[OfferedTool]:
        """Those that an item loads, and that the head of the prompt does not list."""
        tools = self._tools_of(Request(), [item])
        offered = self._toolbox.by_name
        own = [t for t in tools if t.name in offered and t.name not in self._declared]
        return own + self._toolbox.found_by(item) if type(item) is it.ToolSearchOutput else own

    def _tools_of(self, request: Request, items: Iterable[it.Item]) -> list[OfferedTool]:
        """A safe name depends on the other tools, so each gets the one that it has among all."""
        name_for = self._toolbox.client_name
        tools = Toolbox(request, items, {}).tools
        return [replace(t, name=name_for(t.namespace, t.own_name)) for t in tools]


def _is_models(item: it.Item) -> bool:
    if isinstance(item, it.Message):
        return item.role == "assistant"
    return not isinstance(item, it.AdditionalTools | it.McpListTools)


def definitions_text(tools: Sequence[OfferedTool]) -> str:
    lines = [
        json.encode(
            {"name": t.name, "description": t.description or "", "parameters": t.parameters}
        ).decode()
        for t in tools
    ]
    return "\n".join(["Call these tools in the same way as the others:", *lines])


def tool_names(found: it.ToolSearchOutput, toolbox: Toolbox) -> Iterator[str]:
    offered = [tool.name for tool in toolbox.found_by(found)]
    yield from offered or (name for _, name in providers_part(found))  # as after a handoff
    for spec in clients_part(found):
        if isinstance(spec, NamespaceTool):
            yield from (toolbox.client_name(spec.name, tool.name) for tool in spec.tools)
        else:
            yield toolbox.client_name(None, getattr(spec, "name", "tool_search"))
