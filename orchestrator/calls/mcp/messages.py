"""JSON-RPC messages out of what a server wrote, wherever their meaning is plain."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from mcp_types import (
    INTERNAL_ERROR,
    PARSE_ERROR,
    ErrorData,
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCRequest,
    JSONRPCResponse,
    jsonrpc_message_adapter,
)

from orchestrator.calls.mcp.replies import Payload


def messages_in(
    payload: Payload, request: JSONRPCRequest | None = None, *, is_body: bool = False
) -> list[JSONRPCMessage]:
    """Empty for a log line, a keep-alive and the like. `request` is the one that it may answer."""
    if payload.is_cut:
        return _start_of_reply(payload, request)
    try:
        value = payload.json()
    except (ValueError, RecursionError):
        # Without an answer, the call would wait until its deadline.
        reply_id = payload.reply_id() if payload.begins_as_reply() and not request else None
        return [] if reply_id is None else [_unreadable(reply_id, "its reply is not JSON-RPC")]
    batch = value if isinstance(value, list) else [value]
    if not is_body:  # in a stream, a structured log line may have an `id` and a `result` too
        batch = [fields for fields in batch if isinstance(fields, dict) and "jsonrpc" in fields]
    return [message for fields in batch if (message := _message(fields, request))]


def error_of(error: Any) -> ErrorData:
    fields = error if isinstance(error, dict) else {"message": error}
    code = INTERNAL_ERROR
    with suppress(ValueError, TypeError, OverflowError):
        code = int(fields.get("code", code))
    message = fields.get("message")
    if not isinstance(message, str):
        message = json.dumps(error, ensure_ascii=False)
    code = code if abs(code) < 2**53 else INTERNAL_ERROR
    return ErrorData(code=code, message=message, data=fields.get("data"))


def _message(fields: Any, request: JSONRPCRequest | None) -> JSONRPCMessage | None:
    if not isinstance(fields, dict):
        return None
    reply_id = fields.get("id")
    if isinstance(reply_id, float) and reply_id.is_integer():
        reply_id = int(reply_id)
    if "jsonrpc" not in fields and not (request and str(reply_id) == str(request.id)):
        return None
    if reply_id is None and request and ("result" in fields or "error" in fields):
        reply_id = request.id
    result = fields.get("result")
    error = fields.get("error")
    try:
        if error or (error is not None and result is None):
            return JSONRPCError(jsonrpc="2.0", id=reply_id, error=error_of(error))
        if reply_id is not None and (result is not None or "method" not in fields):
            if "result" not in fields:
                return _unreadable(reply_id, "its reply holds no result")
            return JSONRPCResponse(jsonrpc="2.0", id=reply_id, result=_as_object(result))
        given = {key: value for key, value in fields.items() if value not in (None, [])}
        return jsonrpc_message_adapter.validate_python(given | {"jsonrpc": "2.0"}, by_name=False)
    except (ValueError, RecursionError):
        return None


def _as_object(result: Any) -> dict[str, Any]:
    if isinstance(result, dict):
        return result
    return {"content" if isinstance(result, str | list) else "structuredContent": result}


def _start_of_reply(payload: Payload, request: JSONRPCRequest | None) -> list[JSONRPCMessage]:
    reply_id = request.id if request else payload.reply_id()
    if reply_id is None:
        return []
    with suppress(ValueError, RecursionError):
        start = payload.start_of_result()
        if start:
            return [JSONRPCResponse(jsonrpc="2.0", id=reply_id, result=start)]
    return [_unreadable(reply_id, f"its reply is larger than {payload.limit} bytes")]


def _unreadable(reply_id: int | str, why: str) -> JSONRPCError:
    return JSONRPCError(jsonrpc="2.0", id=reply_id, error=ErrorData(code=PARSE_ERROR, message=why))
