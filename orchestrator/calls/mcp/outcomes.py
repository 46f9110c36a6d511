"""The result of a call that never reached its MCP server."""

from __future__ import annotations

from orchestrator.calls.provider import Returned
from orchestrator.core.events import CallResult
from orchestrator.core.items import ProtocolError

_CONNECTION_CLOSED = -32000  # MCP's own code. Importing it would load the SDK.


def not_run(reason: str) -> Returned:
    message = f"The call was not sent to the MCP server: {reason}."
    return Returned("not_run", CallResult(error=ProtocolError(_CONNECTION_CLOSED, message)))
