"""What the runner needs from a source of tools: an MCP server, or the SDK's Python functions."""

from __future__ import annotations

from typing import Any, Protocol

from msgspec import Struct

from orchestrator.core.events import Outcome, Result
from orchestrator.core.items import ProtocolError
from orchestrator.core.tools import ListedTool


class CallContext(Struct, frozen=True):
    item_id: str  # of the call's `mcp_call` item
    tenant: str
    traceparent: str | None = None


class Returned(Struct, frozen=True):
    outcome: Outcome
    result: Result
    size: int | None = None  # of the whole result in bytes, if it had to be cut
    recorded_in: str | None = None  # nothing was called: the result is that response's


def not_run(reason: str) -> Returned:
    message = f"The call was not sent to the MCP server: {reason}."
    return Returned("not_run", Result(error=ProtocolError(-32000, message)))


def cut(text: bytes, size: int, limit: int) -> str:
    """As much of a result as the limit allows, and a note for the model."""
    note = f"[Cut: the result has {size} bytes, and the limit is {limit}.]"
    return f"{text[:limit].decode(errors='ignore')}\n{note}"


class ToolServer(Protocol):
    """One response's hold on a server. Its calls share a connection."""

    async def list_tools(self) -> list[ListedTool]:
        """Raises a Problem that names the server."""

    async def call(self, name: str, arguments: dict[str, Any], context: CallContext) -> Returned:
        """Send the call at most once. Every fault is a result, within a deadline."""

    def release(self) -> None: ...
