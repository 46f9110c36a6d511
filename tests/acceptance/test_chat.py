"""Chat Completions."""

import json
import threading

import openai
import pytest
from pydantic import BaseModel

from orchestrator.testing import Reply
from tests.support.clients import CHAT_WEATHER, HI, PIXEL, chat
from tests.support.server import wait_until
from tests.support.wire import call, events_of, prompt

URL = "/v1/chat/completions"
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
NAMED = {"type": "function", "function": {"name": "weather"}}


@both_ways
def test_a_reply_has_reasoning_text_and_usage_and_names_its_session(server, engine, stream):
    engine.says('<think>Easy.</think>100% "sure" %b.', usage=(30, 9, 12))
    completion = chat(server, stream=stream, temperature=0.25, top_k=5, seed=7, stop=None, n=1)
    [choice] = completion["choices"]
    assert choice["message"]["reasoning_content"] == "Easy."
    assert choice["message"]["content"] == '100% "sure" %b.'
    assert (choice["finish_reason"], completion["ended_by"]) == ("stop", "answer")
    usage = completion["usage"]
    assert (usage["total_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (39, 12)
    assert [engine.requests[0][key] for key in ("temperature", "top_k", "seed")] == [0.25, 5, 7]
    assert server.client.responses.retrieve(completion["id"]).output_text == '100% "sure" %b.'


def test_the_sdk_stream_helper_does_a_tool_round_trip(client, engine):
    engine.says("<think>Ask.</think>" + call("weather", city="Oslo") + call("weather", city="Rome"))
    tool = CHAT_WEATHER
    with client.chat.completions.stream(model="scripted", messages=HI, tools=[tool]) as stream:
        [choice] = stream.get_final_completion().choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert [json.loads(c.function.arguments) for c in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    engine.says("Cold, then hot.")
    results = [
        {"role": "tool", "tool_call_id": calls[1].id, "content": [{"type": "text", "text": "hot"}]},
        {"role": "tool", "tool_call_id": calls[0].id, "content": "cold"},
    ]
    history = [*HI, choice.message.model_dump(), *results]
    second = client.chat.completions.create(model="scripted", messages=history, tools=[tool])
    assert second.choices[0].message.content == "Cold, then hot."
    before, after = engine.prompts
    places = [after.index(text) for text in ("Ask.", "Oslo", "Rome", "cold", "hot")]
    assert after.startswith(before) and places == sorted(places)


@both_ways
@pytest.mark.parametrize("choice", ["auto", NAMED], ids=["auto", "named"])
@pytest.mark.parametrize("cut", [None, -20], ids=["whole call", "cut call"])
def test_a_truncated_generation_is_length_with_no_calls(server, engine, stream, choice, cut):
    engine.says(call("weather", city="Oslo")[:cut], finish="length")
    [got] = chat(server, stream=stream, tools=[CHAT_WEATHER], tool_choice=choice)["choices"]
    assert (got["finish_reason"], "tool_calls" in got["message"]) == ("length", False)


@both_ways
@pytest.mark.parametrize(
    ("text", "finish"),
    [
        ('Hm.<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>', "stop"),
        ("Half a sent", None),
        ("Hm." + call("weather", city="Oslo"), "abort"),
    ],
    ids=["malformed", "no finish", "abort"],
)
def test_a_failed_generation_is_an_error_with_no_calls(client, engine, stream, text, finish):
    engine.says(text, finish=finish)
    seen = []
    with pytest.raises(openai.APIError) as raised:
        seen += client.chat.completions.create(
            model="scripted", messages=HI, tools=[CHAT_WEATHER], stream=stream
        )
    assert raised.value.type == "server_error"
    assert not any(c.choices[0].delta.tool_calls or c.choices[0].finish_reason for c in seen)
    session = seen[0].id if stream else raised.value.request_id
    assert client.responses.retrieve(session).error.code == raised.value.code


def test_a_cancelled_completion_is_an_error_and_not_a_stop(client, engine):
    engine.says("Going on and on", hold=threading.Event())
    chunks = client.chat.completions.create(model="scripted", messages=HI, stream=True)
    client.responses.cancel(next(chunks).id)
    with pytest.raises(openai.APIError, match="cancelled"):
        list(chunks)


def test_leaving_a_stream_stops_the_engine(client, engine):
    engine.says("Going on and on", hold=threading.Event())
    with client.chat.completions.create(model="scripted", messages=HI, stream=True) as chunks:
        session = next(chunks).id
    wait_until(lambda: engine.aborted and client.responses.retrieve(session).status == "cancelled")


@both_ways
def test_stop_sequences_and_logprobs(server, engine, stream):
    engine.says(["<think>", "Hm", "</think>", "One", " ", "two", " END", " three"])
    [choice] = chat(server, stream=stream, stop=" END", logprobs=True, top_logprobs=2)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("One two", "stop")
    entries = choice["logprobs"]["content"]
    assert [(e["token"], len(e["top_logprobs"])) for e in entries] == [
        ("One", 2),
        (" ", 2),
        ("two", 2),
    ]


def test_structured_output_is_parsed_by_the_sdk_and_checked_by_us(client, engine):
    class Place(BaseModel):
        city: str

    engine.respond(lambda _: Reply('{"city": "Oslo"}'))
    ask = {"model": "scripted", "messages": HI, "response_format": Place}
    assert client.chat.completions.parse(**ask).choices[0].message.parsed == Place(city="Oslo")
    engine.respond(lambda _: Reply('{"town": "Oslo"}'))
    with pytest.raises(openai.InternalServerError, match="required property"):
        client.chat.completions.parse(**ask)


def test_a_custom_tool_carries_free_text_both_ways(server, engine):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "SELECT .*"}}
    tools = [{"type": "custom", "custom": {"name": "sql", "format": grammar}}]
    engine.calls("sql", input="SELECT 1")
    said = chat(server, tools=tools)["choices"][0]["message"]
    assert said["tool_calls"][0]["custom"] == {"name": "sql", "input": "SELECT 1"}
    engine.says("One.")
    result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "a row"}
    chat(server, tools=tools, messages=[*HI, said, result])
    assert all(text in engine.prompts[1] for text in ("SELECT .*", "SELECT 1", "a row"))


def test_an_image_reaches_the_engine(serve, engine):
    engine.says("A dot.")
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
    chat(serve(), messages=[{"role": "user", "content": [{"type": "text", "text": "?"}, image]}])
    assert engine.requests[0]["messages"][0]["content"][1] == image


def test_the_thinking_switch_and_the_effort_reach_the_template(serve, engine):
    server = serve(mode="chat", chat_template=None)
    for fields in (
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ):
        engine.says("Yes.")
        chat(server, **fields)
    switches = [body["chat_template_kwargs"]["enable_thinking"] for body in engine.requests]
    assert switches == [False, False, True]


def test_an_unstored_completion_leaves_no_content(server, engine):
    engine.says("A secret.")
    session = chat(server, store=False)["id"]
    assert server.http.get(f"/v1/responses/{session}").status_code == 404
    assert "secret" not in repr(server.events(session))


def test_an_idempotency_key_runs_once(server, engine):
    engine.says("Once.")
    key = {"idempotency-key": "chat"}
    first, again = (server.http.post(URL, json={"messages": HI}, headers=key) for _ in range(2))
    assert (first.json(), len(engine.requests)) == (again.json(), 1)
    assert server.http.post(URL, json={"messages": HI * 2}, headers=key).status_code == 409


def test_a_slow_engine_gets_empty_chunks_and_usage_is_sent_only_if_asked_for(serve, engine):
    engine.says("Slow.", hold=(release := threading.Event()))
    server, lines = serve(keep_alive_seconds=0.05), []
    with server.http.stream("POST", URL, json={"messages": HI, "stream": True}) as reply:
        for line in reply.iter_lines():
            lines += [line] if line else []
            if '"delta":{}' in line:
                release.set()
    chunks = events_of("\n".join(lines[:-1]).encode())
    assert lines[-1] == "data: [DONE]" and not any("usage" in chunk for chunk in chunks)
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_web_search_is_left_out_and_logged(server, engine):
    engine.says("No idea.")
    tools = [{"type": "function", "function": {"name": "note"}}]
    ignored = {"web_search_options": {}, "service_tier": "flex", "logit_bias": {}}
    session = chat(server, tools=tools, **ignored)["id"]
    assert server.events(session)[0].content.ignored_tools == ["web_search"]
    assert "search" not in prompt(engine)


BAD_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}
AUDIO = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
        ({"messages": [{"role": "function", "content": "x"}]}, "messages[0].role"),
        ({"messages": AUDIO}, "messages[0].content[0].type"),
        ({"n": 129}, "n"),
        ({"max_tokens": -7}, "max_tokens"),
        ({"temperature": 3}, "temperature"),
        ({"logit_bias": [5]}, "logit_bias"),
        ({"functions": [{}]}, "functions[0].name"),
        ({"moderation": {"model": "m"}}, "moderation"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs.tools"),
        ({"tool_choice": NAMED}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": BAD_SCHEMA}, "response_format.json_schema.schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_a_400_that_names_its_field(server, engine, fields, param):
    reply = server.http.post(URL, content=json.dumps({"messages": HI, "stream": True} | fields))
    assert (reply.status_code, reply.json()["error"]["param"], engine.requests) == (400, param, [])
