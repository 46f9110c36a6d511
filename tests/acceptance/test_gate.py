"""Every row and rule of the gate, judged from the MCP server's own record."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.core.events import CallParsed, Dispatched
from orchestrator.testing import Reply
from tests.support.server import wait_until
from tests.support.wire import WEATHER, call, prompt

PAY = call("pay", amount=120)
CUT = '<tool_call>{"name": "pay", "arguments": {"amount": 12'
NOT_JSON = '<tool_call>{"name": "%s", "arguments": {"amount": 12,,}}</tool_call>'


def with_arguments(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {json.dumps(arguments)}}}</tool_call>'


def insists(engine, text):
    """An engine that ignores grammars: it writes the same however often it is asked."""
    engine.respond(lambda body: Reply(text))


def statuses(response):
    return [item.status for item in response.output if item.type == "mcp_call"]


@pytest.mark.parametrize("text", [CUT, PAY, PAY + CUT])
def test_a_batch_cut_by_the_token_limit_is_not_dispatched(server, engine, tools, text):
    engine.says(text, finish="length")
    response = server.client.responses.create(input="Pay 120", tools=[tools.spec])
    assert (response.status, response.ended_by, tools.calls) == ("incomplete", "truncation", [])
    assert response.incomplete_details.reason == "max_output_tokens"
    refused = response.output[-1]
    assert (refused.status, refused.arguments) == ("incomplete", "")
    assert "token limit" in refused.error.message
    logged = [e for e in server.events(response.id) if isinstance(e, CallParsed)]
    assert '"amount": 12' in logged[-1].content.arguments


def test_a_stop_that_used_the_whole_limit_counts_as_truncated(client, engine, tools):
    engine.says([PAY[:20], PAY[20:]])
    response = client.responses.create(input="Pay", tools=[tools.spec], max_output_tokens=2)
    assert (response.status, tools.calls) == ("incomplete", [])


@pytest.mark.parametrize("finish", ["abort", "error", None])
def test_a_whole_call_of_a_failed_generation_is_not_dispatched(client, engine, tools, finish):
    engine.says("Paying." + PAY + call("weather"), finish=finish)
    response = client.responses.create(input="Pay", tools=[tools.spec, WEATHER])
    assert (response.status, response.ended_by, tools.calls) == ("failed", "error", [])
    assert [(item.type, item.status) for item in response.output[1:]] == [
        ("message", "incomplete"),
        ("mcp_call", "incomplete"),
    ]


def test_a_truncated_client_call_never_shows(server, engine):
    engine.says(call("weather", city="Oslo"), finish="length")
    body = {"input": "Weather?", "tools": [WEATHER], "stream": True}
    stream = server.http.post("/v1/responses", json=body).text
    assert "response.incomplete" in stream and "function_call" not in stream


@pytest.mark.parametrize("broken", [CUT, NOT_JSON % "pay", NOT_JSON % "weather"])
def test_one_broken_call_refuses_its_batch_and_keeps_earlier_results(client, engine, tools, broken):
    engine.calls("echo", text="kept")
    engine.says(PAY + broken)
    response = client.responses.create(input="Go", tools=[tools.spec, WEATHER])
    assert (response.status, response.ended_by) == ("completed", "refused_batch")
    assert (response.output[1].output, tools.calls) == ("kept", [("echo", {"text": "kept"})])
    engine.says("Fine.")
    client.responses.create(input="And?", previous_response_id=response.id)
    assert "kept" in prompt(engine) and "pay" not in prompt(engine)


def test_a_broken_batch_of_client_calls_fails_the_response(client, engine, tools):
    engine.says(call("weather") + NOT_JSON % "weather")
    response = client.responses.create(input="Go", tools=[tools.spec, WEATHER])
    assert (response.status, response.error.code) == ("failed", "malformed_tool_call")
    assert [item.type for item in response.output] == ["mcp_list_tools"]


def test_a_strict_client_call_that_breaks_its_schema_is_not_handed_back(client, engine):
    insists(engine, call("weather", city=7))
    response = client.responses.create(input="Go", tools=[WEATHER | {"strict": True}])
    assert (response.error.code, response.output) == ("malformed_tool_call", [])


def test_a_repair_attempt_tells_the_model_and_generates_again_only_so_often(serve, engine, tools):
    for text in (CUT, PAY, CUT):
        engine.says(text)
    response = serve(repair_attempts=1).client.responses.create(input="Pay", tools=[tools.spec])
    assert statuses(response) == ["incomplete", "completed", "incomplete"]
    assert (response.ended_by, len(tools.calls)) == ("refused_batch", 1)
    assert "not JSON" in prompt(engine, 1) and prompt(engine, 2).startswith(prompt(engine, 1))


@pytest.mark.parametrize(
    ("text", "sent"),
    [
        ('<tool_call>{"name": "ping"}</tool_call>', ("ping", {})),
        (with_arguments("pay", '{"amount": 3}'), ("pay", {"amount": 3})),
        (with_arguments("ping", [1]), ("ping", {})),
    ],
)
def test_arguments_that_are_no_object_run_if_nothing_is_lost(client, engine, tools, text, sent):
    engine.says(text)
    engine.says("Done.")
    client.responses.create(input="Go", tools=[tools.spec])
    assert tools.calls == [sent]


@pytest.mark.parametrize("nothing", [None, [], ""])
def test_empty_arguments_are_an_empty_object(serve, engine, nothing):
    engine.says(with_arguments("weather", nothing))
    assert serve().client.responses.create(input="Go", tools=[WEATHER]).output[0].arguments == "{}"


@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (with_arguments("pay", [120]), "must be a JSON object"),
        (call("pay", amount="lots"), "break the tool"),
        (call("browser.open", url="x"), "no tool named"),
    ],
)
def test_a_call_that_cannot_be_sent_fails_alone(client, engine, tools, bad, told):
    engine.says(bad + call("echo", text="fine"))
    engine.says("Done.")
    response = client.responses.create(input="Go", tools=[tools.spec])
    assert statuses(response) == ["failed", "completed"]
    assert (tools.calls, response.output_text) == ([("echo", {"text": "fine"})], "Done.")
    assert told in prompt(engine)


def test_calls_run_together_after_their_commit_and_are_rendered_in_order(server, engine, tools):
    engine.says(call("wait") + call("echo", text="second") + call("fail"))
    engine.says("Done.")
    with ThreadPoolExecutor() as thread:
        running = thread.submit(server.client.responses.create, input="Go", tools=[tools.spec])
        wait_until(lambda: len(tools.calls) == 3)
        [response_id] = server.runtime.running
        assert sum(isinstance(event, Dispatched) for event in server.events(response_id)) == 3
        tools.release.set()
    response = running.result()
    assert (statuses(response), response.output_text) == (["completed"] * 2 + ["failed"], "Done.")
    assert prompt(engine).rindex(response.output[1].output) < prompt(engine).rindex("second")


def test_in_a_mixed_batch_server_calls_run_and_client_calls_end_it(client, engine, tools):
    engine.says(call("weather", city="Oslo") + PAY)
    response = client.responses.create(input="Go", tools=[tools.spec, WEATHER])
    assert [item.type for item in response.output[1:]] == ["mcp_call", "function_call"]
    assert (response.ended_by, len(tools.calls), len(engine.requests)) == ("client_calls", 1, 1)


def test_max_tool_calls_stops_the_surplus_and_allows_one_last_generation(client, engine, tools):
    engine.says(PAY + PAY)
    insists(engine, PAY)
    response = client.responses.create(input="Go", tools=[tools.spec], max_tool_calls=1)
    assert (statuses(response), len(tools.calls)) == (["completed", "failed", "failed"], 1)
    assert (response.status, response.ended_by) == ("completed", "limit")


def test_the_iteration_limit_allows_one_last_generation_without_calls(serve, engine, tools):
    insists(engine, PAY)
    response = serve(max_iterations=2).client.responses.create(input="Go", tools=[tools.spec])
    assert (response.status, response.ended_by, len(tools.calls)) == ("completed", "limit", 2)


def test_the_token_limit_and_usage_cover_all_generations(client, engine, tools):
    engine.says([PAY[:9], PAY[9:20], PAY[20:]])
    engine.says(["Do", "ne."])
    response = client.responses.create(input="Go", tools=[tools.spec], max_output_tokens=50)
    limits = [body.get("max_tokens") or body["max_completion_tokens"] for body in engine.requests]
    assert (limits, response.usage.output_tokens) == ([50, 47], 5)


def test_a_forced_choice_holds_for_the_first_generation_only(client, engine, tools):
    engine.says(PAY)
    engine.says("Paid.")
    response = client.responses.create(input="Go", tools=[tools.spec], tool_choice="required")
    assert (response.status, response.output_text) == ("completed", "Paid.")


def test_a_forced_call_that_is_missing_fails_clearly(client, engine, tools):
    insists(engine, "No.")
    response = client.responses.create(input="Go", tools=[tools.spec], tool_choice="required")
    assert (response.status, response.error.code) == ("failed", "missing_tool_call")


@pytest.mark.parametrize("answer", ['{"n": "one"}', "One."])
def test_an_answer_that_breaks_its_schema_fails_clearly(client, engine, answer):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    insists(engine, answer)
    shape = {"format": {"type": "json_schema", "name": "n", "schema": schema}}
    response = client.responses.create(input="Go", text=shape)
    assert (response.status, response.error.code) == ("failed", "invalid_output")


@pytest.mark.parametrize(
    "choice",
    [
        "none",
        {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "weather"}],
        },
    ],
)
def test_tool_choice_is_enforced_even_if_the_engine_drops_it(client, engine, tools, choice):
    engine.says(PAY)
    engine.says("Sorry.")
    client.responses.create(input="Go", tools=[tools.spec, WEATHER], tool_choice=choice)
    assert tools.calls == []


def test_without_parallel_calls_only_the_first_runs(client, engine, tools):
    engine.says(PAY + PAY + call("weather"))
    engine.says("Done.")
    offered = [tools.spec, WEATHER]
    response = client.responses.create(input="Go", tools=offered, parallel_tool_calls=False)
    assert (statuses(response), len(tools.calls)) == (["completed", "failed"], 1)
    assert response.ended_by == "answer"


def test_a_call_whose_closing_marker_is_missing_is_unfinished(serve, engine, tools):
    engine.says('<tool_call>{"name": "pay", "arguments": {"amount": 12}')
    response = serve().client.responses.create(input="Pay", tools=[tools.spec])
    assert (response.ended_by, tools.calls) == ("refused_batch", [])


def test_a_whole_call_of_a_cancelled_generation_is_not_dispatched(server, engine, tools):
    engine.says(PAY + "Wait", hold=tools.release)
    for event in server.client.responses.create(input="Pay", tools=[tools.spec], stream=True):
        if event.type == "response.created":
            response_id = event.response.id
        if event.type == "response.output_text.delta":
            server.client.responses.cancel(response_id)
    assert (event.type, event.response.status) == ("response.incomplete", "cancelled")
    assert (statuses(event.response), tools.calls) == (["incomplete"], [])
    assert "stopped" in event.response.output[-1].error.message
