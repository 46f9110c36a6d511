"""Chunks that do not have the usual shape, put into it.

Only an event that the typed decoder turned down comes here, so this costs the others nothing. Each
part is read by itself: what is plain is taken, and what says nothing of the output is left out.
Output that cannot be read is never skipped, because a call might be whole without it, and wrong.
"""

from __future__ import annotations

import json
import math
from decimal import Decimal
from typing import Any

import msgspec

from orchestrator_adapters.chunks import (
    CallDelta,
    CompletionChunk,
    Counts,
    Logprobs,
    StreamedChoice,
    StreamedDelta,
    StreamedFunction,
)

# Numbers are kept as decimals, so that arguments are written again digit for digit.
_encode = msgspec.json.Encoder(decimal_format="number").encode
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")


def loads(data: bytes | bytearray) -> Any:
    """Also takes NaN and Infinity, as engines written in Python send them."""
    return json.loads(data.decode(), parse_float=Decimal, parse_constant=msgspec.Raw)


def read_event(payload: bytes) -> list[CompletionChunk]:
    """One chunk for each of its choices. Raises ValueError if output may be lost."""
    event = loads(payload)
    if event and isinstance(event, list):
        raise ValueError("a list")
    if not isinstance(event, dict):
        return []
    choices = [choice for choice in _listed(event.get("choices")) if isinstance(choice, dict)]
    ours = [choice for choice in choices if choice.get("index") == choices[0].get("index")]
    rest = CompletionChunk(None, _counts(event.get("usage")), event.get("error"))
    if event.get("object") == "error":
        rest.error = rest.error or event
    return [*(CompletionChunk((_choice(choice),)) for choice in ours), rest]


def _choice(choice: dict[str, Any]) -> StreamedChoice:
    reason = choice.get("finish_reason") or None
    if isinstance(reason, dict):
        reason = reason.get("type") or reason
    stop = choice.get("stop_reason") or choice.get("matched_stop")
    return StreamedChoice(
        text="".join(map(_raw_text, _listed(choice.get("text")))),
        delta=read_delta(choice.get("delta")),
        message=read_delta(choice.get("message")),
        logprobs=read_logprobs(choice.get("logprobs")),
        finish_reason=_written(reason),
        stop_reason=_written(stop) if isinstance(stop, str) else None,
    )


def _raw_text(part: Any) -> str:
    if part and isinstance(part, dict) and not isinstance(part.get("text"), str):
        raise ValueError("a part without text")
    return _text(part)


def read_delta(delta: Any) -> StreamedDelta | None:
    if not delta:
        return None
    if not isinstance(delta, dict):
        delta = {"content": delta if isinstance(delta, str | list) else None}
    parts = _listed(delta.get("content"))
    thoughts = [part for part in parts if _is_reasoning(part)]
    reasoning = delta.get("reasoning") or delta.get("reasoning_content") or delta.get("thinking")
    calls = _listed(delta.get("tool_calls") or delta.get("function_call") or None)
    return StreamedDelta(
        content=_text([part for part in parts if not _is_reasoning(part)]),
        reasoning=_text(reasoning or thoughts),
        tool_calls=[_call(call) for call in calls if call],
        refusal=_text(delta.get("refusal") or None),
    )


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _text(value: Any) -> str:
    """The text of a string, a number, a part or a list of parts."""
    if isinstance(value, list):
        return "".join(map(_text, value))
    if isinstance(value, dict):
        keys = ("text", "content", "refusal", *_REASONING_PARTS)
        return next((_text(value[key]) for key in keys if value.get(key)), "")
    return "" if isinstance(value, bool) else _written(value) or ""


def _call(call: Any) -> CallDelta:
    function = (call.get("function") or call) if isinstance(call, dict) else call
    if not isinstance(function, dict):
        # A call of its own without a name, for which the gate refuses the batch.
        return CallDelta(-1, None, StreamedFunction(None, _written(function)))
    name = _written(function.get("name"))
    arguments = _written(function.get("arguments"))
    index = read_count(call.get("index"))
    return CallDelta(index, _written(call.get("id")), StreamedFunction(name, arguments))


def _written(value: Any) -> str | None:
    """A string as it is, and any other value as JSON."""
    if value is None:
        return None
    return (value.encode() if isinstance(value, str) else _encode(value)).decode()


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def read_count(value: Any) -> int | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(number) if math.isfinite(number) else None


def _counts(usage: Any) -> Counts | None:
    if not isinstance(usage, dict):
        return None
    numbers: dict[str, Any] = {}
    for key in Counts.__struct_fields__:
        value = usage.get(key)
        if not key.endswith("_details"):
            numbers[key] = read_count(value)
        elif isinstance(value, dict):
            numbers[key] = {name: read_count(count) for name, count in value.items()}
    return msgspec.convert(numbers, Counts)


def read_logprobs(logprobs: Any) -> Logprobs | None:
    if isinstance(logprobs, list):
        logprobs = {"content": logprobs}
    try:
        # As floats, numbers that JSON does not have become null.
        data = msgspec.json.encode(json.loads(_encode(logprobs)))
        return msgspec.json.decode(data, type=Logprobs, strict=False)
    except (ValueError, msgspec.DecodeError):
        return None
