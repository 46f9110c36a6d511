"""Compressed bodies, tools known by their type, summaries of reasoning, and logged refusals."""

import gzip
import json
import logging
import os
import zlib

import openresponses_types.types as spec
import pytest

from orchestrator.api.compression import zstd
from tests.support.clients import anthropic_client, connect, respond, strictly, turn
from tests.support.wire import events_of

HI = [{"role": "user", "content": "Hi"}]
SPEC = {"OpenResponses-Version": "2026-04-24"}
CODERS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}


def send(server, data, encoding):
    return server.http.post("/v1/responses", content=data, headers={"content-encoding": encoding})


@pytest.mark.parametrize("encoding", CODERS)
def test_a_compressed_body_is_decoded_under_the_same_limit(serve, engine, encoding):
    server = serve(max_body_bytes=1_500_000)
    pack = CODERS[encoding]
    body = json.dumps({"input": "Packed.", "padding": os.urandom(600_000).hex()}).encode()
    for data in (pack(body), pack(body[:700_000]) + pack(body[700_000:])):
        engine.says("Hello.")
        assert send(server, data, encoding).status_code == 200
        assert "Packed." in engine.prompts[-1]
    faulty = [pack(b" " * 20_000_000), pack(body)[:-9], body, b""]
    codes = [send(server, data, encoding).json()["error"]["code"] for data in faulty]
    assert codes == ["request_too_large", *["invalid_encoding"] * 3]


def test_an_unknown_encoding_is_refused_by_name(server):
    reply = send(server, b"{}", "br")
    assert reply.status_code == 415 and "'br'" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250728", "str_replace_based_edit_tool", {"view_range": [1, 2]}),
        ("memory_20250818", "memory", {"new_path": "/memories/b"}),
        ("computer_20250124", "computer", {"scroll_amount": 3}),
    ],
)
def test_a_tool_known_by_its_type_is_the_clients(server, engine, kind, name, arguments):
    engine.calls(name, **arguments)
    reply = anthropic_client(server).messages.create(
        model="scripted", max_tokens=200, messages=HI, tools=[{"type": kind, "name": name}]
    )
    assert [(block.name, block.input) for block in reply.content] == [(name, arguments)]
    assert all(f'"{key}"' in engine.prompts[0] for key in arguments)


def test_reasoning_is_its_own_summary_when_one_is_asked_for(server, engine):
    for _ in range(3):
        engine.says("<think>One and two.</think>Three.")
    assert respond(server, input="Hi")["output"][0]["summary"] == []
    asked = {"input": "Hi", "reasoning": {"summary": "auto"}}
    summary = [{"type": "summary_text", "text": "One and two."}]
    assert respond(server, **asked)["output"][0]["summary"] == summary
    stream = server.http.post("/v1/responses", json=asked | {"stream": True}).content
    events = events_of(stream)
    deltas = [e["delta"] for e in events if e["type"] == "response.reasoning_summary_text.delta"]
    assert "".join(deltas) == "One and two."
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert server.http.get(f"/v1/responses/{final['id']}?stream=true").content == stream
    assert final["output"][0]["summary"] == summary


def test_a_header_selects_open_responses_for_one_request(server, engine):
    kinds = {
        next(iter(kind.model_fields["type"].annotation)).value: kind
        for name, kind in vars(spec).items()
        if name.endswith("StreamingEvent")
    }
    for _ in range(3):
        engine.says("<think>Hm.</think>Well.")
    body = {"input": "Hi", "stream": True, "reasoning": {"summary": "auto"}}
    events = events_of(server.http.post("/v1/responses", json=body, headers=SPEC).content)
    for event in events:
        strictly(kinds[event["type"]], event)
    assert "response.reasoning.delta" in [event["type"] for event in events]
    with connect(server, additional_headers=SPEC) as socket:
        assert "response.reasoning.delta" in [event["type"] for event in turn(socket, input="Hi")]
    assert "response.reasoning_text.delta" in server.http.post("/v1/responses", json=body).text


def test_open_responses_compacts_only_for_a_named_model(serve):
    for settings, headers in (({}, SPEC), ({"reasoning_events": "open-responses"}, {})):
        http = serve(**settings).http
        reply = http.post("/v1/responses/compact", json={"input": "Hi"}, headers=headers)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "model")


def test_each_refusal_logs_one_line_with_its_cause_and_no_content(server, caplog):
    caplog.set_level(logging.INFO, "orchestrator")
    server.http.post("/v1/responses", json={"input": "private", "truncation": "private"})
    server.http.post("/v1/chat/completions", json={"messages": HI, "model": "private"})
    server.http.get("/v2/models?key=private")
    with connect(server) as socket:
        turn(socket, input="private", truncation="private")
    lines = [record.msg for record in caplog.records if record.name.startswith("orchestrator")]
    assert [(line["status"], line["code"], line["param"], line["path"]) for line in lines] == [
        (400, "invalid_value", "truncation", "/v1/responses"),
        (404, "model_not_found", "model", "/v1/chat/completions"),
        (404, "unknown_url", None, "/v2/models"),
        (400, "invalid_value", "truncation", "/v1/responses"),
    ]
    assert "private" not in str([dict(line) for line in lines])
