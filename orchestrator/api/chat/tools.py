"""A Chat Completions request's tools, in the spellings that other servers take."""

from __future__ import annotations

from typing import Any

from orchestrator.api.parts import type_of
from orchestrator.api.responses.tools import is_hosted


def tidy_chat_tools(tools: list[Any]) -> tuple[list[Any], list[str]]:
    """Return the tools in the usual form, and the types of the hosted ones that were left out."""
    kept = []
    ignored = []
    for tool in tools:
        if type(tool) is not dict or ("function" in tool and tool.get("type") == "function"):
            kept.append(tool)
        elif is_hosted(tool):
            ignored.append(tool["type"])
        elif type_of(tool) in ("", "function"):  # it has no type, or is flat as in Responses
            kept.append({"type": "function", "function": tool.get("function", tool)})
        else:
            kept.append(tool)
    return kept, ignored
