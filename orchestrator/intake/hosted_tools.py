"""Leaving out the hosted tools that cannot run here. Some clients declare them unasked."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import get_args

from msgspec.structs import replace

from orchestrator.calls.hosted.catalog import HostedTools
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem
from orchestrator.core.request import ToolChoice
from orchestrator.core.toolbox import Toolbox
from orchestrator.core.tools import (
    CodeInterpreterTool,
    HostedKind,
    HostedTool,
    HostedToolSearch,
    WebSearchTool,
)
from orchestrator.intake.order import Order


def with_tools_that_run(order: Order, hosted: HostedTools, agents_own: Container[str]) -> Order:
    """A served agent's own tool takes the place of the caller's, unless that one says more."""
    request = order.request
    declared = [tool for tool in request.tools if isinstance(tool, HostedTool)]
    doubled = [tool.kind for tool in declared if tool.kind in agents_own and _is_plain(tool)]
    lacking = [tool.kind for tool in declared if hosted.obstacle(tool.kind)]
    unused = doubled + lacking
    if not unused:
        return order
    tools = [t for t in request.tools if not (isinstance(t, HostedTool) and t.kind in unused)]
    choice = request.tool_choice
    if isinstance(choice, ToolChoice):
        named = choice.tools or [choice]
        kept = [entry for entry in named if entry.type not in lacking]
        if not kept:
            raise only_hosted_tools((entry.type for entry in named), "tool_choice", hosted)
        choice = replace(choice, tools=kept) if choice.tools else choice
    request = replace(request, tools=tools, tool_choice=choice)
    return replace(order, request=request, ignored_tools=[*lacking, *order.ignored_tools])


def _is_plain(tool: HostedTool) -> bool:
    if isinstance(tool, WebSearchTool):
        return not (tool.filters or tool.max_uses)
    return isinstance(tool, HostedToolSearch) or tool == CodeInterpreterTool()


def check_some_tool_runs(order: Order, history: Iterable[Item], hosted: HostedTools) -> None:
    """With no tool left the model would make up a result, which a client shows as the tool's."""
    request = order.request
    if order.purpose != "respond" or order.only_counted or request.tool_choice == "none":
        return
    if not (request.server_tools or order.providers or Toolbox(request, history, {}).tools):
        param = order.api.hosted_tools if request.tool_choice == "auto" else "tool_choice"
        raise only_hosted_tools(order.ignored_tools, param, hosted)


def only_hosted_tools(
    kinds: Iterable[str], param: str, hosted: HostedTools | None = None
) -> Problem:
    names = dict.fromkeys(kinds)
    known = [kind for kind in get_args(HostedKind) if kind in names]
    obstacles = [hosted.obstacle(kind) for kind in known] if hosted else []
    sentences = [
        f"The only tools offered are hosted ones, which cannot run here: {', '.join(names)[:200]}.",
        *filter(None, obstacles),
        "Offer a function or an MCP server that does the same, or leave them out for an answer "
        "without tools.",
    ]
    return Problem(" ".join(sentences), code="unsupported_parameter", param=param)
