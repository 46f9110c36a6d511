"""The three APIs through their own SDKs, with each reply held strictly to the SDK's types."""

import base64
import json
from functools import cache

import anthropic
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from websockets.sync.client import connect as websocket

from tests.support.mcp_server import PNG
from tests.support.wire import WEATHER, check_stream, events_of

# Fields that the SDKs do not know. docs/api.md lists them.
OUR_FIELDS = {
    "ended_by",
    "reasoning_content",
    "reasoning",
    "images",
    "notice",
    "warnings",
    "abandoned",
    "blocked_tools",
    *("source", "marker", "inserted", "start_index"),  # of an annotation
}
# Fields that other readers know and this SDK's types leave out: Open Responses has the first
# four, older SDKs the `name` in `function_call_arguments.done`, and Codex a custom call's `status`.
SPEC_FIELDS = {"store", "presence_penalty", "frequency_penalty", "bytes", "name", "status"}
SPEC_FIELDS |= {"annotations"}  # in a chunk's delta, from which the SDK's stream builds the message
CHAT_WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": WEATHER["parameters"]},
}
MESSAGES_WEATHER = {"name": "weather", "input_schema": WEATHER["parameters"]}
HI = [{"role": "user", "content": "Hi"}]
PIXEL = base64.b64encode(PNG).decode()

_adapter = cache(TypeAdapter)


def strictly(kind, value):
    """No coercion, no missing field, and no field that neither the SDK nor our docs name."""
    parsed = _adapter(kind).validate_json(json.dumps(value), strict=True)
    assert set(_unknown_fields(parsed)) <= OUR_FIELDS | SPEC_FIELDS, value
    return parsed


def _unknown_fields(value):
    if isinstance(value, BaseModel):
        yield from value.model_extra or ()
        value = list(value.__dict__.values())
    if isinstance(value, list):
        for each in value:
            yield from _unknown_fields(each)


def strict_stream(events):
    """Check a Responses stream that did not fail, and return its response."""
    for event in events:
        strictly(ResponseStreamEvent, event)
    return check_stream(events)


def respond(server, **body):
    """A Responses reply, whole or streamed."""
    reply = server.http.post("/v1/responses", json=body)
    assert reply.status_code == 200, reply.text
    if body.get("stream"):
        return strict_stream(events_of(reply.content))
    strictly(Response, reply.json())
    return reply.json()


def chat(server, **body):
    """A Chat Completions reply. A stream is added up to the shape of a whole one."""
    body = {"messages": HI, "stream_options": {"include_usage": True}} | body
    reply = server.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    completion = _add_up_chunks(reply.content) if body.get("stream") else reply.json()
    strictly(ChatCompletion, completion)
    assert reply.headers["x-request-id"] == completion["id"]
    return completion


def _add_up_chunks(stream):
    data, done, rest = stream.rpartition(b"data: [DONE]\n\n")
    assert done and not rest, stream
    *chunks, last, usage = events = events_of(data)
    for chunk in events:
        strictly(ChatCompletionChunk, chunk)
    assert len({(e["id"], e["created"], e["model"]) for e in events}) == 1
    assert usage["choices"] == [] and last["choices"][0]["delta"] == {}
    message, logprobs = {"refusal": None}, []
    for chunk in chunks:
        [choice] = chunk["choices"]
        assert choice["finish_reason"] is None
        logprobs += choice["logprobs"]["content"] if choice["logprobs"] else []
        for key, more in choice["delta"].items():
            message[key] = message[key] + more if key in message else more
    for index, call in enumerate(message.get("tool_calls", ())):
        assert call.pop("index") == index
        message["content"] = message["content"] or None
    choice = {
        "index": 0,
        "message": message,
        "logprobs": {"content": logprobs, "refusal": None} if logprobs else None,
        "finish_reason": last["choices"][0]["finish_reason"],
    }
    return last | {"object": "chat.completion", "choices": [choice], "usage": usage["usage"]}


def anthropic_client(server, **options):
    """It shares the server's HTTP client, which the server closes."""
    options = {"api_key": "none", "max_retries": 0} | options
    return anthropic.Anthropic(base_url=server.url, http_client=server.http, **options)


def message(server, **body):
    """A Messages reply. A stream is added up to the shape of a whole one."""
    reply = server.http.post("/v1/messages", json={"messages": HI, "max_tokens": 4000} | body)
    assert reply.status_code == 200, reply.text
    whole = _add_up_events(reply.content) if body.get("stream") else reply.json()
    strictly(BetaMessage, whole)
    assert reply.headers["x-request-id"] == reply.headers["request-id"] == whole["id"]
    return whole


def _add_up_events(stream):
    events = events_of(stream)
    names = [line[7:].decode() for line in stream.split(b"\n") if line.startswith(b"event: ")]
    assert names == [event["type"] for event in events]
    start, *inner, delta, stop = events = [event for event in events if event != {"type": "ping"}]
    for event in events:
        strictly(BetaRawMessageStreamEvent, event)
    assert (start["type"], stop["type"]) == ("message_start", "message_stop")
    return (
        start["message"] | delta["delta"] | {"content": blocks_of(inner), "usage": delta["usage"]}
    )


def blocks_of(events):
    """Add up content block events. Blocks are numbered in order and never overlap."""
    blocks, block = [], None
    for event in events:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = dict(event["content_block"])
        elif event["type"] == "content_block_stop":
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            blocks, block = [*blocks, block], None
        elif event["delta"]["type"] == "citations_delta":
            block.setdefault("citations", []).append(event["delta"]["citation"])
        else:
            [key] = event["delta"].keys() - {"type"}
            block[key] = block.get(key, "") + event["delta"][key]
    assert block is None
    return blocks


def mcp_servers(tools):
    return [{"type": "url", "name": "shop", "url": tools.url}]


def connect(server, **options):
    return websocket(f"ws{server.url[4:]}/v1/responses", proxy=None, max_size=None, **options)


def turn(socket, **fields):
    socket.send(json.dumps({"type": "response.create", **fields}))
    return next_turn(socket)


def next_turn(socket):
    """The frames up to the next that ends a response."""
    ends = ("error", "response.completed", "response.incomplete", "response.failed")
    events = [json.loads(socket.recv(30))]
    while events[-1]["type"] not in ends:
        events.append(json.loads(socket.recv(30)))
    return events
