"""Anthropic Messages."""

import json
import threading

import anthropic
import pytest
from anthropic.types import Message

from orchestrator.testing import Reply
from tests.support.clients import (
    HI,
    MESSAGES_WEATHER,
    PIXEL,
    anthropic_client,
    blocks_of,
    mcp_servers,
    message,
    strictly,
)
from tests.support.server import wait_until
from tests.support.wire import call, events_of, prompt

URL = "/v1/messages"
ASK = {"model": "scripted", "max_tokens": 1000, "messages": HI}
AGAIN = {"role": "user", "content": "Again"}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


def kinds(reply):
    return [block["type"] for block in reply["content"]]


@both_ways
def test_a_reply_has_thinking_text_and_usage_and_names_its_session(server, engine, stream):
    engine.says("<think>Easy.</think>100% sure.", usage=(30, 9, 12))
    reply = message(server, stream=stream, system="Be brief.", temperature=0.25, top_k=5)
    thinking, text = strictly(Message, reply).content
    assert (thinking.thinking, text.text, reply["stop_reason"]) == (
        "Easy.",
        "100% sure.",
        "end_turn",
    )
    assert (reply["usage"]["input_tokens"], reply["usage"]["cache_read_input_tokens"]) == (18, 12)
    assert engine.requests[0]["top_k"] == 5 and "Be brief." in prompt(engine)
    assert server.client.responses.retrieve(reply["id"]).output_text == "100% sure."


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_sdk_does_a_tool_round_trip_that_keeps_the_thinking(server, engine, display):
    said = "<think>\nAsk.\n</think>\n\nLooking." + call("weather", city="Oslo")
    engine.says(said)
    engine.says("I could not tell.")
    sdk = anthropic_client(server).messages
    ask = ASK | {"tools": [MESSAGES_WEATHER], "thinking": {"type": "adaptive", "display": display}}
    with sdk.stream(**ask, extra_body={"store": False}) as stream:
        first = stream.get_final_message()
    thinking, _, use = first.content
    assert thinking.thinking == ("" if display == "omitted" else "Ask.")
    assert (use.input, first.stop_reason) == ({"city": "Oslo"}, "tool_use")
    assert first.usage.input_tokens > 0
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "no map", "is_error": True}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = sdk.create(**ask | {"messages": HI + turns})
    assert (second.content[0].text, second._request_id) == ("I could not tell.", second.id)
    assert engine.prompts[1].startswith(engine.prompts[0] + said)
    assert "The tool failed.\nno map" in engine.prompts[1]


@both_ways
def test_mcp_calls_run_unasked_and_can_be_sent_back_as_history(server, engine, tools, stream):
    engine.says("Adding." + call("add", a="x") + call("add", a=2, b=3) + call("fail"))
    engine.says(call("echo", text="again"))
    engine.says("It is 5.")
    reply = message(server, stream=stream, mcp_servers=mcp_servers(tools))
    use, result = "mcp_tool_use", "mcp_tool_result"
    assert kinds(reply) == ["text", *[use] * 3, *[result] * 3, use, result, "text"]
    uses, results = reply["content"][1:4], reply["content"][4:7]
    assert [b["id"] for b in uses] == [b["tool_use_id"] for b in results]
    assert [b["is_error"] for b in results] == [True, False, True]
    assert (uses[1]["input"], results[1]["content"][0]["text"]) == ({"a": 2, "b": 3}, "5")
    assert (reply["stop_reason"], len(tools.calls)) == ("end_turn", 3)
    engine.says("Still 5.")
    history = [*HI, {"role": "assistant", "content": reply["content"]}, AGAIN]
    message(server, messages=history, mcp_servers=mcp_servers(tools))
    before, after = engine.prompts[2] + "It is 5.", engine.prompts[3]
    assert (after[: len(before)], len(tools.calls)) == (before, 3)


def test_results_come_in_call_order_and_pings_fill_the_wait(serve, engine, tools):
    engine.says(call("wait") + call("ping"))
    engine.says("Done.")
    server, seen = serve(keep_alive_seconds=0.05), b""
    body = ASK | {"stream": True, "mcp_servers": mcp_servers(tools)}
    with server.http.stream("POST", URL, json=body) as reply:
        for data in reply.iter_bytes():
            seen += data
            if len(tools.calls) == 2 and seen.rpartition(b"mcp_tool_use")[2].count(b"t: ping") > 2:
                tools.release.set()
    blocks = blocks_of([event for event in events_of(seen) if "index" in event])
    assert [block["content"][0]["text"] for block in blocks[2:4]] == ["released", "pong"]


def test_the_sdk_follows_a_mixed_batch(server, engine, tools):
    engine.says(call("weather", city="Oslo") + call("add", a=1, b=2))
    ask = ASK | {"mcp_servers": mcp_servers(tools), "tools": [MESSAGES_WEATHER]}
    with anthropic_client(server).beta.messages.stream(**ask) as stream:
        reply = stream.get_final_message()
    assert [b.type for b in reply.content] == ["mcp_tool_use", "mcp_tool_result", "tool_use"]
    assert (reply.content[0].input, reply.stop_reason) == ({"a": 1, "b": 2}, "tool_use")


def test_tool_choice_can_force_a_server_s_tool(server, engine, tools):
    engine.calls("ping")
    engine.says("Pong.")
    message(server, mcp_servers=mcp_servers(tools), tool_choice={"type": "tool", "name": "ping"})
    assert tools.calls == [("ping", {})]


ON, OFF = {"enabled": True}, {"enabled": False}


@pytest.mark.parametrize(
    ("toolset", "configuration"),
    [
        ({"configs": {"pay": OFF}}, None),
        ({"default_config": OFF, "configs": {"add": ON, "pay": {"defer_loading": True}}}, None),
        ({"default_config": OFF, "configs": {"add": ON, "pay": ON}}, {"allowed_tools": ["add"]}),
        ({}, {"allowed_tools": ["add"]}),
    ],
)
def test_a_disabled_tool_is_neither_offered_nor_run(server, engine, tools, toolset, configuration):
    engine.says(call("pay", amount=5) + call("add", a=1, b=1))
    engine.says("Two.")
    message(
        server,
        mcp_servers=[mcp_servers(tools)[0] | {"tool_configuration": configuration}],
        tools=[{"type": "mcp_toolset", "mcp_server_name": "shop", **toolset}],
    )
    assert tools.calls == [("add", {"a": 1, "b": 1})] and "Pay an amount" not in engine.prompts[0]


def test_a_token_reaches_its_server_and_not_the_log(server, engine, tools):
    engine.says("Hello.")
    reply = message(server, mcp_servers=[mcp_servers(tools)[0] | {"authorization_token": "s3cr3t"}])
    assert tools.headers["authorization"] == "Bearer s3cr3t"
    assert "s3cr3t" not in repr(server.events(reply["id"]))


def test_a_server_for_which_the_operator_requires_approval_is_refused(serve, engine, tools):
    server = serve(mcp_servers={"shop": {"url": tools.url, "require_approval": ["pay"]}})
    with pytest.raises(anthropic.BadRequestError, match="needs approval"):
        anthropic_client(server).beta.messages.create(**ASK, mcp_servers=[{"name": "shop"}])
    assert engine.requests == []


@both_ways
@pytest.mark.parametrize("choice", [{"type": "auto"}, {"type": "tool", "name": "weather"}])
@pytest.mark.parametrize("cut", [None, -20], ids=["whole call", "cut call"])
def test_a_truncated_generation_is_max_tokens_with_no_use(server, engine, stream, choice, cut):
    engine.says(call("weather", city="Oslo")[:cut], finish="length")
    reply = message(server, stream=stream, tools=[MESSAGES_WEATHER], tool_choice=choice)
    assert (reply["stop_reason"], reply["content"]) == ("max_tokens", [])


@both_ways
@pytest.mark.parametrize(
    ("finish", "reason", "ended_by"),
    [("length", "max_tokens", "truncation"), ("stop", "end_turn", "refused_batch")],
)
def test_a_refused_batch_keeps_earlier_results(
    server, engine, tools, stream, finish, reason, ended_by
):
    engine.calls("ping")
    broken = '<tool_call>\n{"name": "pay", "arguments": {"amount": 1'
    engine.says(call("add", a=1, b=2) + broken, finish=finish)
    reply = message(server, stream=stream, mcp_servers=mcp_servers(tools))
    assert (reply["stop_reason"], reply["ended_by"]) == (reason, ended_by)
    assert (kinds(reply), tools.calls) == (["mcp_tool_use", "mcp_tool_result"], [("ping", {})])


def test_a_failure_after_a_dispatch_keeps_the_result_and_is_not_retried(server, engine, tools):
    engine.calls("pay", amount=5)
    engine.says("Half a sent", finish=None)
    sdk = anthropic_client(server, max_retries=2).beta.messages
    with pytest.raises(anthropic.InternalServerError) as raised:
        sdk.create(**ASK, mcp_servers=mcp_servers(tools))
    body = raised.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "api_error")
    assert body["partial_message"]["content"][1]["content"][0]["text"] == "paid 5"
    assert (body["request_id"], len(tools.calls)) == (raised.value.request_id, 1)
    assert server.client.responses.retrieve(body["request_id"]).status == "failed"


def test_a_stream_that_fails_shows_its_results_and_ends_with_an_error(server, engine, tools):
    engine.calls("pay", amount=5)
    engine.fails(400)
    sdk, seen = anthropic_client(server).beta.messages, []
    with pytest.raises(anthropic.APIStatusError):
        seen += sdk.create(**ASK, mcp_servers=mcp_servers(tools), stream=True)
    assert seen[-2].content_block.content[0].text == "paid 5"
    assert seen[-1].type == "content_block_stop"


@both_ways
def test_a_malformed_client_call_is_an_error(server, engine, stream):
    engine.says('<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>')
    with pytest.raises(anthropic.APIStatusError, match="not JSON"):
        sdk = anthropic_client(server).messages
        list(sdk.create(**ASK, tools=[MESSAGES_WEATHER], stream=stream))


def test_arguments_that_are_no_object_are_never_a_tool_use(server, engine):
    engine.says('<tool_call>\n{"name": "weather", "arguments": ["Oslo"]}\n</tool_call>')
    engine.calls("weather", city="Oslo")
    reply = message(server, tools=[MESSAGES_WEATHER])
    assert [block["input"] for block in reply["content"]] == [{"city": "Oslo"}]
    assert "must be an object" in prompt(engine)


@both_ways
def test_a_stop_sequence_is_reported(server, engine, stream):
    engine.says("One two END three")
    reply = message(server, stream=stream, stop_sequences=["zzz", " END"])
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", " END")
    assert reply["content"] == [{"type": "text", "text": "One two"}]


def test_a_thinking_budget_ends_the_thinking(serve, engine):
    engine.says(["<think>", *["hm "] * 50], hold=threading.Event())
    engine.says("Enough.")
    reply = message(serve(), thinking={"type": "enabled", "budget_tokens": 8})
    assert (kinds(reply), reply["content"][1]["text"]) == (["thinking", "text"], "Enough.")
    assert "</think>" in engine.prompts[1][-20:]


def test_structured_output_is_checked(server, engine):
    wanted = {"format": {"type": "json_schema", "schema": {"type": "object", "required": ["a"]}}}
    engine.respond(lambda _: Reply('{"a": 1}'))
    assert message(server, output_config=wanted)["content"][0]["text"] == '{"a": 1}'
    engine.respond(lambda _: Reply('{"b": 1}'))
    assert server.http.post(URL, json=ASK | {"output_config": wanted}).status_code == 502


def test_what_concerns_only_the_vendor_stays_out_of_the_prompt(server, engine):
    engine.says("Fine.")
    cached = {"cache_control": {"type": "ephemeral"}}
    foreign = [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "thinking", "thinking": "", "signature": "opaque.opaque"},
        {"type": "text", "text": "Hello."},
    ]
    reply = message(
        server,
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=1; cch=opaque"},
            {"type": "text", "text": "Be brief.", **cached},
        ],
        messages=[*HI, {"role": "assistant", "content": foreign}, AGAIN],
        tools=[{"type": "web_search_20250305", "name": "web_search"}, MESSAGES_WEATHER | cached],
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "u"},
        service_tier="auto",
    )
    seen = engine.prompts[0]
    assert "Be brief." in seen and "opaque" not in seen and "web_search" not in seen
    assert server.events(reply["id"])[0].content.ignored_tools == ["web_search"]


def test_images_and_text_documents_reach_the_engine(serve, engine):
    engine.says("Two dots.")
    source = {"type": "base64", "media_type": "image/png", "data": PIXEL}
    image = {"type": "image", "source": source}
    document = {"type": "document", "source": {"type": "text", "data": "The minutes."}}
    use = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [image]}
    turns = [("user", [document, image]), ("assistant", [use]), ("user", [result])]
    message(serve(), messages=[{"role": role, "content": content} for role, content in turns])
    assert prompt(engine).count(f"data:image/png;base64,{PIXEL}") == 2
    assert "The minutes." in prompt(engine)


def test_counted_tokens_are_those_of_the_prompt(server, engine):
    engine.says("Hi.")
    ask = {"model": "scripted", "messages": HI, "system": "Be brief.", "tools": [MESSAGES_WEATHER]}
    counted = anthropic_client(server).messages.count_tokens(**ask).input_tokens
    assert counted == message(server, **ask)["usage"]["input_tokens"]


def test_an_idempotency_key_replays_the_stream_and_runs_no_tool_again(server, engine, tools):
    engine.calls("pay", amount=5)
    engine.says("Paid.")
    body = ASK | {"stream": True, "mcp_servers": mcp_servers(tools)}
    key = {"idempotency-key": "messages"}
    first, again = (server.http.post(URL, json=body, headers=key).content for _ in range(2))
    assert (first, len(tools.calls)) == (again, 1) and b"message_stop" in first


def test_leaving_a_stream_stops_the_engine(server, engine):
    engine.says("Going on and on", hold=threading.Event())
    with anthropic_client(server).messages.create(**ASK, stream=True) as events:
        next(events)
    wait_until(lambda: engine.aborted)


def test_errors_have_the_types_that_the_sdk_knows(serve, engine):
    sdk = anthropic_client(serve(engine_retries=0, context_length=2000)).messages
    with pytest.raises(anthropic.NotFoundError) as unknown:
        sdk.create(**ASK | {"model": "other"})
    engine.fails(503)
    with pytest.raises(anthropic.APIStatusError) as busy:
        sdk.create(**ASK, stream=True)
    engine.fails(400, "This model's maximum context length is 2000 tokens.")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        sdk.create(**ASK)
    types = [raised.value.body["error"]["type"] for raised in (unknown, busy)]
    assert types == ["not_found_error", "overloaded_error"]


PDF = {"type": "document", "source": {"type": "base64", "data": ""}}
USE = {"type": "tool_use", "id": "a", "name": "b", "input": {}}
TOOLSET = {"type": "mcp_toolset", "mcp_server_name": "shop"}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": "all"}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [USE]}]}, "Only an assistant message"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tools": [TOOLSET]}, "mcp_toolset"),
        ({"tools": [TOOLSET | {"configs": {"pay": {"enable": False}}}]}, "enable"),
        ({"tools": [TOOLSET | {"allowed_tools": ["add"]}]}, "tools[0].allowed_tools"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"container": "c"}, "container"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses"}]}}, "context_management"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_a_400_that_names_its_field(server, engine, fields, named):
    reply = server.http.post(URL, content=json.dumps(ASK | fields))
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], engine.requests) == (400, "invalid_request_error", [])
    assert named in error["message"]
