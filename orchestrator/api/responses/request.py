"""A Responses request as clients really send it, made into ours."""

from __future__ import annotations

from typing import Any

from orchestrator.api.body import Json, unsupported, without_nulls
from orchestrator.api.responses.history import read_history
from orchestrator.api.responses.tools import is_hosted, obey_updates, tidy_tools
from orchestrator.api.unsupported import ENGINE_FIELDS, refuse_fields
from orchestrator.core.items import Item, user_message
from orchestrator.core.request import Request
from orchestrator.core.tools import McpTool
from orchestrator.intake.bounds import check_filter_keys, check_item_bounds
from orchestrator.intake.checks import only_hosted_tools
from orchestrator.intake.conversion import convert

_UNSUPPORTED = ENGINE_FIELDS | {
    "prompt": "Stored prompts are not kept here; send `instructions`.",
    "moderation": "No moderation runs here.",
    "image": "Images are not generated here.",
    "messages": "It belongs to /v1/chat/completions; send `input`.",
    "mcp_servers": "It belongs to /v1/messages; send `mcp` tools.",
    "max_tokens": "Send `max_output_tokens`.",
    "max_completion_tokens": "Send `max_output_tokens`.",
    "response_format": "Send `text.format`.",
    "reasoning_effort": "Send `reasoning.effort`.",
    "chat_template_kwargs": "Send `reasoning.effort`, or configure `template_kwargs`.",
}


def read_request(body: Json) -> tuple[Request, list[str]]:
    """Return the request, and the types of the hosted tools that were left out of it."""
    body = without_nulls(body)
    refuse_fields(body, _UNSUPPORTED)
    if _nested(body, "reasoning", "mode") not in (None, "standard"):
        raise unsupported("reasoning.mode", "Send `reasoning.effort`.")
    if _nested(body, "prompt_cache_options", "prewarm"):
        raise unsupported("prompt_cache_options.prewarm", "Set `max_output_tokens` to 1.")
    ignored: list[str] = []
    if isinstance(body.get("input"), str):
        body["input"] = [user_message(body["input"])]
    elif isinstance(body.get("input"), list):
        given = body["input"]
        body["input"] = read_history(given, "input", ignored)
        obey_updates(given, body)
    if isinstance(body.get("tools"), list):
        body["tools"] = tidy_tools(body["tools"], "tools", ignored)
    if isinstance(body.get("conversation"), dict):
        body["conversation"] = convert(body["conversation"].get("id"), str, "conversation.id")
    if isinstance(body.get("text"), dict):
        body["text"] = without_nulls(body["text"])
    if isinstance(body.get("stop"), str):
        body["stop"] = [body["stop"]]
    if isinstance(body.get("tool_choice"), dict):
        body["tool_choice"] = _tidy_choice(body["tool_choice"])
    request = convert(body, Request)
    for index, tool in enumerate(request.tools):
        if type(tool) is McpTool:
            check_filter_keys(body["tools"][index], f"tools[{index}]")
    return request, ignored


def read_items(given: Any, at: str) -> list[Item]:
    items = read_history(convert(given, list, at), at, [])
    check_item_bounds(items, at)
    return items


def _nested(body: Json, outer: str, inner: str) -> Any:
    return body[outer].get(inner) if isinstance(body.get(outer), dict) else None


def _tidy_choice(choice: Json) -> Json:
    if choice.get("type") != "tool_search" and is_hosted(choice):
        raise unsupported("tool_choice", f"The hosted tool {choice['type']!r} cannot run here.")
    if isinstance(choice.get("tools"), list):
        kept = [t for t in choice["tools"] if t == {"type": "tool_search"} or not is_hosted(t)]
        if choice["tools"] and not kept:
            raise only_hosted_tools((tool["type"] for tool in choice["tools"]), "tool_choice")
        return choice | {"tools": kept}
    return choice
