"""A Responses request as clients really send it, made into ours."""

from __future__ import annotations

from typing import Any, get_args

from orchestrator.api.body import Json, unsupported, without_nulls
from orchestrator.api.unsupported import ENGINE_FIELDS, refuse_fields
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem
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
HOSTED_TOOLS = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "computer",
    "shell",
    "local_shell",
    "apply_patch",
    "clock",
    "video_read",
    "programmatic_tool_calling",
)
_ITEM_TYPES = {kind.__struct_config__.tag for kind in get_args(Item)}
_MCP_KEYS = {*McpTool.__struct_fields__, "type", "defer_loading", "allowed_callers"}
_PART_TYPES = ("input_text", "output_text", "input_image", "refusal")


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
        body["input"] = [{"role": "user", "content": body["input"]}]
    if isinstance(body.get("input"), list):
        body["input"] = _tidy_items(body["input"], "input", ignored)
    if isinstance(body.get("tools"), list):
        body["tools"] = _tidy_tools(body["tools"], "tools", ignored)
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
    items = convert(_tidy_items(convert(given, list, at), at, []), list[Item], at)
    check_item_bounds(items, at)
    return items


def _nested(body: Json, outer: str, inner: str) -> Any:
    return body[outer].get(inner) if isinstance(body.get(outer), dict) else None


def _is_hosted(tool: Any) -> bool:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind == "tool_search":
        return bool(tool.get("execution") != "client")
    return isinstance(kind, str) and kind.startswith(HOSTED_TOOLS)


def _tidy_choice(choice: Json) -> Json:
    if choice.get("type") != "tool_search" and _is_hosted(choice):
        raise unsupported("tool_choice", f"The hosted tool {choice['type']!r} cannot run here.")
    if isinstance(choice.get("tools"), list):
        kept = [t for t in choice["tools"] if t == {"type": "tool_search"} or not _is_hosted(t)]
        if choice["tools"] and not kept:
            raise only_hosted_tools((tool["type"] for tool in choice["tools"]), "tool_choice")
        return choice | {"tools": kept}
    return choice


def _tidy_tools(tools: list[Any], at: str, ignored: list[str]) -> list[Any]:
    kept = []
    for index, tool in enumerate(tools):
        if _is_hosted(tool):
            ignored.append(tool["type"])
            continue
        if isinstance(tool, dict):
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
            if isinstance(tool.get("tools"), list):
                tool["tools"] = _tidy_tools(tool["tools"], f"{path}.tools", ignored)
        kept.append(tool)
    return kept


def _tidy_items(items: list[Any], at: str, ignored: list[str]) -> list[Any]:
    return [
        _tidy_item(item, f"{at}[{index}]", ignored) if type(item) is dict else item
        for index, item in enumerate(items)
    ]


def _tidy_item(given: Json, at: str, ignored: list[str]) -> Json:
    item = without_nulls(given)
    bare_id = "id" in item and "role" not in item
    kind = item.setdefault("type", "item_reference" if bare_id else "message")
    if not isinstance(kind, str) or kind not in _ITEM_TYPES:
        raise unsupported(f"{at}.type", f"Items of type {str(kind)[:64]!r} cannot be input here.")
    if kind == "message":
        content = item.get("content")
        if isinstance(content, str):
            part = "output_text" if item.get("role") == "assistant" else "input_text"
            item["content"] = [{"type": part, "text": content}]
        elif isinstance(content, list):
            item["content"] = _tidy_parts(content, f"{at}.content")
    elif isinstance(item.get("output"), list):
        item["output"] = _tidy_parts(item["output"], f"{at}.output")
    elif kind in ("additional_tools", "tool_search_output") and isinstance(item.get("tools"), list):
        item["tools"] = _tidy_tools(item["tools"], f"{at}.tools", ignored)
    elif kind == "item_reference" and "id" not in item:
        raise Problem("An item_reference needs an `id`.", param=f"{at}.id")
    return item


def _tidy_parts(parts: list[Any], at: str) -> list[Any]:
    tidy = []
    for index, part in enumerate(parts):
        kind = part.get("type") if type(part) is dict else None
        if kind == "output_text":
            part = {"type": kind, "text": part.get("text")}
        elif kind == "input_image":
            part = without_nulls(part)
            if "file_id" in part:
                raise unsupported(f"{at}[{index}].file_id", "Give `image_url`.")
        elif isinstance(kind, str) and kind not in _PART_TYPES:
            raise unsupported(f"{at}[{index}].type", f"Content of type {kind[:64]!r} is not read.")
        tidy.append(part)
    return tidy
