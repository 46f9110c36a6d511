"""A Responses request as clients really send it, made into ours."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from orchestrator.api.body import Json, unsupported
from orchestrator.api.options import last_message, read_options
from orchestrator.api.responses.harmony import earlier_items
from orchestrator.api.responses.history import read_history
from orchestrator.api.responses.tools import by_our_type, cannot_run, obey_updates, tidy_tools
from orchestrator.api.table.fields import RESPONSES_FIELDS
from orchestrator.core.items import Item, user_message
from orchestrator.core.request import Request
from orchestrator.core.tools import McpTool, WebSearchTool
from orchestrator.intake.bounds import check_filter_keys, check_item_bounds
from orchestrator.intake.conversion import convert
from orchestrator.intake.hosted_tools import only_hosted_tools


def read_request(body: Json) -> tuple[Request, list[str]]:
    """Return the request, and the types of the hosted tools that were left out of it."""
    options = read_options(body, RESPONSES_FIELDS)
    last = last_message(options.body)
    body = dict(options.body)
    ignored: list[str] = []
    if isinstance(body.get("input"), str):
        body["input"] = [user_message(body["input"])]
    elif isinstance(body.get("input"), list):
        given = body["input"]
        body["input"] = read_history(given, "input", ignored)
        obey_updates(given, body)
    if "previous_input_messages" in body:
        earlier = earlier_items(body.pop("previous_input_messages"))
        body["input"] = earlier + convert(body.get("input", []), list, "input")
    if isinstance(body.get("tools"), list):
        body["tools"] = tidy_tools(body["tools"], "tools", ignored)
    if isinstance(body.get("conversation"), dict):
        body["conversation"] = convert(body["conversation"].get("id"), str, "conversation.id")
    if isinstance(body.get("tool_choice"), dict):
        body["tool_choice"] = _tidy_choice(body["tool_choice"])
    request = convert(body, Request)
    for index, tool in enumerate(request.tools):
        if type(tool) is McpTool or type(tool) is WebSearchTool:
            check_filter_keys(body["tools"][index], f"tools[{index}]")
    unfinished = last.get("status") in ("in_progress", "incomplete") and not last.get("abandoned")
    request = options.apply(request, prefill=unfinished)
    if options.hides_reasoning:
        request = replace(request, extensions=replace(request.extensions, hides_reasoning=True))
    return request, ignored


def read_items(given: Any, at: str) -> list[Item]:
    items = read_history(convert(given, list, at), at, [])
    check_item_bounds(items, at)
    return items


def _tidy_choice(choice: Json) -> Json:
    choice = by_our_type(choice)
    if cannot_run(choice):
        raise unsupported("tool_choice", f"The hosted tool {choice['type']!r} cannot run here.")
    if isinstance(choice.get("tools"), list):
        kept = [tool for tool in map(by_our_type, choice["tools"]) if not cannot_run(tool)]
        if choice["tools"] and not kept:
            raise only_hosted_tools((tool["type"] for tool in choice["tools"]), "tool_choice")
        return choice | {"tools": kept}
    return choice
