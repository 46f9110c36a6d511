"""The main job, through the real SDK, server, database and MCP server."""

import json

import openai
import pytest

from tests.support.postgres import free_port
from tests.support.wire import WEATHER, call, check_stream, events_of, prompt


def test_a_whole_reply_has_reasoning_text_and_usage_and_is_stored(client, engine):
    engine.says("<think>\nEasy.\n</think>\n\nHello there.")
    response = client.responses.create(input="Hi", instructions="Be brief.", temperature=0.25)
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text) == ("Easy.", "Hello there.")
    assert (response.status, response.ended_by) == ("completed", "answer")
    assert response.usage.total_tokens > response.usage.output_tokens > 0
    assert engine.requests[0]["temperature"] == 0.25 and "Be brief." in prompt(engine)
    assert client.responses.retrieve(response.id) == response


def test_the_sdk_stream_helper_follows_an_mcp_loop(client, engine, tools):
    engine.says("<think>Add.</think>One moment." + call("add", a=2, b=3))
    engine.says("It is 5.")
    with client.responses.stream(model="scripted", input="2+3?", tools=[tools.spec]) as stream:
        deltas = [e.delta for e in stream if e.type == "response.output_text.delta"]
        response = stream.get_final_response()
    kinds = ["mcp_list_tools", "reasoning", "message", "mcp_call", "message"]
    assert [item.type for item in response.output] == kinds
    assert "".join(deltas) == "One moment.It is 5."
    assert (response.output[3].output, tools.calls) == ("5", [("add", {"a": 2, "b": 3})])


def test_a_stream_can_be_read_again_byte_for_byte_from_any_event(server, engine, tools):
    engine.says(call("echo", text="é") + call("fail"))
    engine.says("Done." + call("weather", city="Oslo"))
    body = {"input": "Go", "stream": True, "tools": [tools.spec, WEATHER]}
    live = server.http.post("/v1/responses", json=body).content
    final = check_stream(events_of(live))
    url = f"/v1/responses/{final['id']}"
    assert server.http.get(url, params={"stream": True}).content == live
    for after in (0, 7, len(events_of(live)) - 1):
        rest = server.http.get(url, params={"stream": True, "starting_after": after}).content
        assert events_of(rest) == events_of(live)[after + 1 :]


def test_a_function_call_is_handed_back_and_its_output_continues_the_session(client, engine):
    engine.calls("weather", city="Oslo")
    first = client.responses.create(input="Weather?", tools=[WEATHER], instructions="ONCE")
    [asked] = first.output
    assert (asked.name, json.loads(asked.arguments)) == ("weather", {"city": "Oslo"})
    assert first.ended_by == "client_calls"
    engine.says("Sunny.")
    result = {"type": "function_call_output", "call_id": asked.call_id, "output": "sun, 21"}
    second = client.responses.create(input=[result], previous_response_id=first.id, tools=[WEATHER])
    seen = prompt(engine)
    assert seen.index("Weather?") < seen.index("Oslo") < seen.index("sun, 21")
    assert (second.output_text, "ONCE" in seen) == ("Sunny.", False)


def test_each_prompt_extends_the_last_across_rounds_responses_and_servers(serve, engine, tools):
    engine.says(call("echo", text="a"))
    engine.says(call("echo", text="b"))
    engine.says("Both done.")
    engine.says("Yes.")
    first = serve().client.responses.create(input="Go", tools=[tools.spec])
    serve().client.responses.create(
        input="Sure?", tools=[tools.spec], previous_response_id=first.id
    )
    prompts = [body["prompt"] for body in engine.requests]
    assert len(prompts) == 4 and all(map(str.startswith, prompts[1:], prompts))


def test_nul_and_key_order_survive_storage(database, serve, engine, tools):
    text = "a\0b \\u0000 \U0001f600"
    schema = {"type": "object", "properties": {"zeta": {}, "a": {}}}
    engine.says(call("echo", text=text))
    engine.says(text)
    offered = [tools.spec, {"type": "function", "name": "f", "parameters": schema}]
    first = serve(database=database).client.responses.create(input=text, tools=offered)
    other = serve(database=database).client
    stored = other.responses.retrieve(first.id)
    assert (stored.output[1].output, stored.output_text) == (text, text)
    assert list(stored.tools[1].parameters["properties"]) == ["zeta", "a"]
    engine.says("ok")
    other.responses.create(input="More", previous_response_id=first.id)
    assert prompt(engine).count(text) == 3


@pytest.mark.parametrize(
    ("body", "status", "code", "param"),
    [
        ({"input": "Hi", "model": "nope"}, 404, "model_not_found", "model"),
        ({}, 400, "missing_required_parameter", "input"),
        ({"input": "Hi", "temperature": "hot"}, 400, "invalid_value", "temperature"),
        ({"input": "Hi", "max_tool_calls": 0}, 400, "invalid_value", "max_tool_calls"),
        ({"input": [{"role": "user"}]}, 400, "missing_required_parameter", "input[0].content"),
        ({"input": [{"type": "shell_call"}]}, 400, "unsupported_parameter", "input[0].type"),
        ({"input": "Hi", "moderation": {"model": "m"}}, 400, "unsupported_parameter", "moderation"),
        ({"input": "Hi", "tool_choice": "required"}, 400, "invalid_value", "tool_choice"),
        ({"input": "Hi", "tools": [WEATHER, WEATHER]}, 400, "invalid_value", "tools[1]"),
        (
            {"input": "Hi", "previous_response_id": "resp_\0"},
            400,
            "previous_response_not_found",
            "previous_response_id",
        ),
    ],
)
def test_bad_input_names_its_field(server, engine, body, status, code, param):
    reply = server.http.post("/v1/responses", json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["param"]) == (status, code, param)
    assert engine.requests == []


@pytest.mark.parametrize(
    "body", [b'{"input": ', b"[]", b'{"input": "\xff"}', b'{"input":"\\ud800"}']
)
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    reply = server.http.post("/v1/responses", content=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_json")


@pytest.mark.parametrize("stream", [False, True])
def test_an_unreachable_mcp_server_is_an_error_that_names_it(client, stream):
    spec = {"type": "mcp", "server_label": "gone", "server_url": f"http://127.0.0.1:{free_port()}"}
    with pytest.raises(openai.APIStatusError, match="gone") as raised:
        client.responses.create(input="Hi", tools=[spec], stream=stream)
    assert raised.value.status_code == 424


@pytest.mark.parametrize("stream", [False, True])
def test_an_overloaded_engine_is_tried_three_times_and_is_then_a_503(serve, engine, stream):
    for _ in range(3):
        engine.fails(503, "busy")
    reply = serve().http.post("/v1/responses", json={"input": "Hi", "stream": stream})
    assert (reply.status_code, len(engine.requests)) == (503, 3)


def test_an_engine_that_is_down_gives_a_503_and_fails_the_health_check(serve):
    server = serve(engine=f"http://127.0.0.1:{free_port()}")
    assert server.http.post("/v1/responses", json={"input": "Hi"}).status_code == 503
    assert server.http.get("/health").json()["reason"] == "no engine is available"


def test_after_a_tool_has_run_only_the_generation_is_retried(serve, engine, tools):
    engine.calls("pay", amount=5)
    engine.fails(503, "busy")
    engine.says("Paid.")
    response = serve().client.responses.create(input="Pay", tools=[tools.spec])
    assert (response.output_text, tools.calls) == ("Paid.", [("pay", {"amount": 5})])


def test_after_a_tool_has_run_a_failure_is_a_response_that_keeps_the_result(client, engine, tools):
    engine.calls("pay", amount=5)
    engine.fails(400, "no")
    response = client.responses.create(input="Pay", tools=[tools.spec])
    assert (response.status, response.output[1].output) == ("failed", "paid 5")
    assert client.responses.retrieve(response.id).output == response.output


def test_credentials_reach_the_server_and_nothing_else(server, engine, tools):
    secrets = {"authorization": "tok-1111", "headers": {"X-Key": "key-2222"}}
    spec = tools.spec | secrets | {"server_url": tools.url + "?key=url-3333"}
    engine.calls("ping")
    engine.says("Done.")
    reply = server.http.post("/v1/responses", json={"input": "Hi", "tools": [spec], "stream": True})
    assert "key-2222" in str(tools.headers) and "tok-1111" in str(tools.headers)
    kept = reply.text + repr(server.events(reply.headers["x-request-id"]))
    assert not [each for each in ("tok-1111", "key-2222", "url-3333") if each in kept]


def test_allowed_tools_hides_and_blocks_the_rest(client, engine, tools):
    engine.calls("pay", amount=1)
    engine.says("Sorry.")
    response = client.responses.create(input="Pay", tools=[tools.spec | {"allowed_tools": ["add"]}])
    assert [tool.name for tool in response.output[0].tools] == ["add"]
    assert (response.output[1].status, tools.calls) == ("failed", [])


def test_two_servers_may_offer_the_same_name(client, engine, tools):
    engine.says(call("crm__echo", text="a") + call("wiki__echo", text="b"))
    engine.says("Done.")
    offered = [tools.spec | {"server_label": label} for label in ("crm", "wiki")]
    calls = client.responses.create(input="Go", tools=offered).output[2:4]
    assert [(c.server_label, c.name, c.output) for c in calls] == [
        ("crm", "echo", "a"),
        ("wiki", "echo", "b"),
    ]


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == ["scripted"]
    assert server.http.get("/health").status_code == 200
