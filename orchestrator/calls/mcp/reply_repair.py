"""What happens to a server's messages, on any transport, before the SDK sees them.

The SDK refuses a whole reply for one slip, so harmless ones are mended. It copies error messages
into its trace spans, so those are redacted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import msgspec
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCError, JSONRPCResponse

from orchestrator.calls.mcp.redaction import Redactor


class RepairedReplies:
    """The SDK's read stream, which also tells us when it ends."""

    def __init__(self, stream: Any, redactor: Redactor, on_end: Callable[[], None]) -> None:
        self._stream = stream
        self._redactor = redactor
        self._on_end = on_end

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionMessage | Exception:
        try:
            item: SessionMessage | Exception = await self._stream.__anext__()
        except StopAsyncIteration:
            self._on_end()
            raise
        message = item.message if isinstance(item, SessionMessage) else None
        if isinstance(message, JSONRPCResponse):
            mend(message.result)
        elif isinstance(message, JSONRPCError):
            message.error.message = self._redactor.text(message.error.message)
        return item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stream.aclose()


def mend(result: dict[str, Any]) -> None:
    if "content" in result or "structuredContent" in result:
        _mend_call_result(result)
    elif isinstance(result.get("tools"), list):
        result["tools"] = [_mended_tool(t) for t in result["tools"] if isinstance(t, dict)]


def _mend_call_result(result: dict[str, Any]) -> None:
    """Structured content, of any shape, becomes the text if there is none."""
    content = result["content"] = result.get("content") or []
    result["isError"] = bool(result.get("isError"))
    structured = result.pop("structuredContent", None)
    if structured is None or not isinstance(content, list):
        return
    if not any(isinstance(block, dict) and block.get("text") for block in content):
        content.insert(0, {"type": "text", "text": msgspec.json.encode(structured).decode()})


def _mended_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Only the fields that we use."""
    schema = tool.get("inputSchema")
    schema = (schema if isinstance(schema, dict) else {}) | {"type": "object"}
    for keyword, kind in (("properties", dict), ("required", list), ("$schema", str)):
        if not isinstance(schema.get(keyword), kind):
            schema.pop(keyword, None)
    for name, value in schema.get("properties", {}).items():
        if not isinstance(value, dict | bool):
            schema["properties"][name] = {"type": value} if isinstance(value, str) else {}
    mended = {"name": tool.get("name"), "inputSchema": schema}
    if isinstance(tool.get("description"), str):
        mended["description"] = tool["description"]
    match tool:
        case {"annotations": {"readOnlyHint": True}}:
            mended["annotations"] = {"readOnlyHint": True}
    return mended
