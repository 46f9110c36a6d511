"""One generation in each of the engine's APIs: as a whole reply, and as the events of a stream."""

import json
import time
from dataclasses import dataclass
from uuid import uuid4

MODEL = "bench"


@dataclass
class Output:
    """Its parts are trimmed, which is the best that an engine's parsers can do for a cache."""

    raw: str
    reasoning: str
    text: str
    calls: list[tuple[str, dict]]


def completion(output, body):
    whole = _envelope("text_completion", "stop", text=output.raw)
    return whole, [whole, "[DONE]"]


def chat(output, body):
    calls = [
        {
            "index": index,
            "id": _id("call"),
            "type": "function",
            "function": {"name": name, "arguments": _dump(arguments)},
        }
        for index, (name, arguments) in enumerate(output.calls)
    ]
    message = {"reasoning": output.reasoning, "content": output.text, "tool_calls": calls}
    finish = "tool_calls" if calls else "stop"
    kind = "chat.completion.chunk"
    events = [_envelope(kind, None, delta={key: part}) for key, part in message.items() if part]
    events += [_envelope(kind, finish, delta={}), "[DONE]"]
    return _envelope("chat.completion", finish, message={"role": "assistant"} | message), events


def responses(output, body):
    custom = {tool["name"] for tool in body.get("tools") or () if tool["type"] == "custom"}
    thought = {"type": "reasoning_text", "text": output.reasoning}
    items = [{"type": "reasoning", "id": _id("rs"), "summary": [], "content": [thought]}]
    if output.text:
        part = {"type": "output_text", "text": output.text, "annotations": [], "logprobs": []}
        items.append({"type": "message", "id": _id("msg"), "role": "assistant", "content": [part]})
    for name, arguments in output.calls:
        call = {"id": _id("fc"), "call_id": _id("call"), "name": name}
        if name in custom:
            items.append(call | {"type": "custom_tool_call", "input": arguments["input"]})
        else:
            items.append(call | {"type": "function_call", "arguments": _dump(arguments)})
    items = [item | {"status": "completed"} for item in items]
    begun = {
        "id": _id("resp"), "object": "response", "created_at": int(time.time()), "model": MODEL,
        "status": "in_progress", "output": [], "usage": None, "parallel_tool_calls": True,
        "tool_choice": "auto", "tools": body.get("tools") or [],
        "instructions": body.get("instructions"),
    }  # fmt: skip
    usage = {
        "input_tokens": 1, "output_tokens": 1, "total_tokens": 2,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }  # fmt: skip
    whole = begun | {"status": "completed", "output": items, "usage": usage}
    events = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(items):
        events += _item_events(item, index)
    events.append(("completed", {"response": whole}))
    return whole, [
        {"type": f"response.{kind}", "sequence_number": number, **fields}
        for number, (kind, fields) in enumerate(events)
    ]


def _item_events(item, index):
    where = {"item_id": item["id"], "output_index": index}
    key = next(key for key in ("content", "arguments", "input") if key in item)
    empty = item | {"status": "in_progress", key: item[key][:0]}
    yield "output_item.added", {"output_index": index, "item": empty}
    if key == "content":
        (part,) = item["content"]
        where["content_index"] = 0
        holder = "reasoning_part" if item["type"] == "reasoning" else "content_part"
        yield f"{holder}.added", where | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", where | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", where | {"text": part["text"], "logprobs": []}
        yield f"{holder}.done", where | {"part": part}
    else:
        yield f"{item['type']}_{key}.delta", where | {"delta": item[key]}
        yield f"{item['type']}_{key}.done", where | {"name": item["name"], key: item[key]}
    yield "output_item.done", {"output_index": index, "item": item}


def messages(output, body):
    content = [{"type": "thinking", "thinking": output.reasoning, "signature": uuid4().hex}]
    if output.text:
        content.append({"type": "text", "text": output.text})
    for name, arguments in output.calls:
        content.append({"type": "tool_use", "id": _id("toolu"), "name": name, "input": arguments})
    usage = {"input_tokens": 1, "output_tokens": 1}
    begun = {"id": _id("msg"), "type": "message", "role": "assistant", "model": MODEL}
    begun |= {"content": [], "stop_reason": None, "usage": usage}
    stop = {"stop_reason": "tool_use" if output.calls else "end_turn", "stop_sequence": None}
    events = [{"type": "message_start", "message": begun}]
    for index, block in enumerate(content):
        if block["type"] == "tool_use":
            empty = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": _dump(block["input"])}]
        else:
            keys = [key for key in block if key != "type"]
            empty = block | dict.fromkeys(keys, "")
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in keys]
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
    return begun | stop | {"content": content}, events


def _envelope(kind, finish, **fields):
    choice = {"index": 0, "finish_reason": finish, **fields}
    return {"id": "cmpl-0", "object": kind, "created": 0, "model": MODEL, "choices": [choice]}


def _id(prefix):
    return f"{prefix}_{uuid4().hex}"


def _dump(arguments):
    return json.dumps(arguments, ensure_ascii=False)
