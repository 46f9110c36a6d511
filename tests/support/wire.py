"""Reading what a Responses client is sent, and checking it against the SDK's own types."""

import json

from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
WEATHER = {
    "type": "function",
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def prompt(engine, n=-1):
    body = engine.requests[n]
    return body.get("prompt") or json.dumps(body["messages"], ensure_ascii=False)


def call(name, **arguments):
    """A call as a Qwen model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def events_of(stream_bytes):
    lines = stream_bytes.split(b"\n")
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]


def check_stream(events):
    """Every event is valid and numbered, and the items add up to the final response. Return it."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    added, done, text, summary, annotations = {}, {}, {}, {}, {}
    for event in events:
        if event["type"] == "response.failed":  # the SDK lists only its vendor's error codes
            error = event["response"]["error"] | {"code": "server_error"}
            event = event | {"response": event["response"] | {"error": error}}
        _EVENT.validate_python(event)
        index = event.get("output_index")
        if event["type"] == "response.output_item.added":
            assert index == len(added)
            added[index] = event["item"]
        elif index is not None:
            assert index in added and index not in done
            assert event.get("item_id", added[index]["id"]) == added[index]["id"]
            if event["type"] == "response.output_item.done":
                done[index] = event["item"]
            elif event["type"] == "response.reasoning_summary_text.delta":
                summary[index] = summary.get(index, "") + event["delta"]
            elif event["type"] == "response.output_text.annotation.added":
                assert event["annotation_index"] == len(annotations.setdefault(index, []))
                annotations[index].append(event["annotation"])
            elif event["type"].endswith(".delta"):
                text[index] = text.get(index, "") + event["delta"]
    final = events[-1]["response"]
    assert final["status"] not in ("queued", "in_progress")
    assert final["output"] == [done[index] for index in range(len(added))]
    for index, item in done.items():
        if item["type"] == "reasoning":
            assert summary.get(index, "") == "".join(part["text"] for part in item["summary"])
        if item["type"] == "message":
            assert annotations.get(index, []) == item["content"][0]["annotations"]
        whole = item["content"][0]["text"] if "content" in item else item.get("arguments")
        if item["type"] == "code_interpreter_call":
            whole = item["code"]
        if item["type"] == "shell_call":
            whole = "".join(item["action"]["commands"])
        assert item["type"] in ("mcp_approval_request", "tool_search_call") or (
            text.get(index, "") == (whole or item.get("input", ""))
        )
    return final


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]
