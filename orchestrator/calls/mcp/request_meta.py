"""What happens to our messages, on any transport, after the SDK has made them.

Where the process has a global tracer, the SDK adds trace context and baggage to every request's
`_meta`, and has no switch for it. Only the operator says which servers get those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, cast

from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCRequest, RequestParamsMeta

from orchestrator.calls.provider import CallContext

_FORWARDED = "orchestrator/forwarded"  # holds our entries, or the SDK would overwrite them
_PROTOCOL_KEYS = ("io.modelcontextprotocol/", "progressToken")


def context_of(call: CallContext) -> dict[str, str]:
    trace = {"traceparent": call.traceparent} if call.traceparent else {}
    return {"tenant": call.tenant, **trace}


def forwarded(entries: dict[str, str]) -> RequestParamsMeta:
    return cast(RequestParamsMeta, {_FORWARDED: entries})


class MetaFilter:
    """The SDK's write stream, which takes out of `_meta` what the server is not to get."""

    def __init__(self, stream: Any, on_request: Callable[[JSONRPCRequest], None]) -> None:
        self._stream = stream
        self._on_request = on_request

    async def send(self, item: SessionMessage, /) -> None:
        params = getattr(item.message, "params", None)
        meta = params.pop("_meta", None) if params else None
        if params is not None and meta:
            kept = {key: value for key, value in meta.items() if key.startswith(_PROTOCOL_KEYS)}
            kept |= meta.get(_FORWARDED, {})
            if kept:
                params["_meta"] = kept
        if isinstance(item.message, JSONRPCRequest):
            self._on_request(item.message)
        await self._stream.send(item)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stream.aclose()
