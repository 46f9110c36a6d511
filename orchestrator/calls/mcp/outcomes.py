"""What the model is told where an MCP server did not get a call, or has lost its state."""

from __future__ import annotations

from orchestrator.calls.provider import Returned
from orchestrator.core.events import CallResult
from orchestrator.core.items import ProtocolError

_CONNECTION_CLOSED = -32000  # MCP's own code. Importing it would load the SDK.

# Histories are searched for this text, so it must stay as it is.
STATE_GONE = "the session in which it was approved is lost"
_WHAT_IS_LOST = "What earlier calls set up there, such as a sign-in or an open page, may be gone"


def not_run(reason: str) -> Returned:
    message = f"The call was not sent to the MCP server: {reason}."
    return Returned("not_run", CallResult(error=ProtocolError(_CONNECTION_CLOSED, message)))


def approved_for_lost_state() -> Returned:
    return not_run(f"{STATE_GONE}. {_WHAT_IS_LOST}. Restore what it needs, and call it again")


def lost_state_notice(label: str) -> str:
    return (
        f"The earlier session with MCP server {label!r} was lost, and this call ran in a new one. "
        f"{_WHAT_IS_LOST}."
    )
