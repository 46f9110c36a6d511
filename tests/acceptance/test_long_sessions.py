"""Truncation and compaction. Neither parts a call from its result."""

import openai
import pytest

from orchestrator.testing import CHATML, ScriptedEngine
from tests.support.wire import WEATHER, call, check_stream, events_of, prompt


def turns(count):
    items = [{"role": "developer", "content": "RULES"}]
    for n in range(count):
        items += [
            {"role": "user", "content": f"question {n}."},
            {
                "type": "function_call",
                "call_id": f"c{n}",
                "name": "weather",
                "arguments": f'{{"city": "asked {n}."}}',
            },
            {
                "type": "function_call_output",
                "call_id": f"c{n}",
                "output": f"result {n}." + " x" * 100,
            },
        ]
    return [*items, {"role": "user", "content": "LAST"}]


def overflowed(error):
    return (error.code, error.param) == ("context_length_exceeded", "input")


@pytest.fixture(params=["raw", "chat"])
def small(request, serve):
    with ScriptedEngine(context_length=2000) as engine:
        template = CHATML if request.param == "raw" else None
        yield engine, serve(engine=engine.url, mode=request.param, chat_template=template).client


def test_a_history_over_the_context_is_an_error_unless_truncation_is_auto(small):
    engine, client = small
    with pytest.raises(openai.BadRequestError, check=overflowed):
        client.responses.create(input=turns(60))
    engine.says("Fits.")
    assert client.responses.create(input=turns(60), truncation="auto").output_text == "Fits."
    seen = prompt(engine)
    assert "RULES" in seen and "LAST" in seen and "result 0." not in seen and "result 59." in seen
    assert all((f"asked {n}." in seen) == (f"result {n}." in seen) for n in range(60))


def test_truncation_gives_up_when_the_last_turn_alone_is_too_long(small):
    _, client = small
    with pytest.raises(openai.BadRequestError, check=overflowed):
        client.responses.create(
            input=[*turns(3), {"role": "user", "content": "x " * 9000}], truncation="auto"
        )


@pytest.mark.parametrize("calls", [1, 4])
def test_results_over_the_context_are_cut_to_what_the_model_can_read(small, tools, calls):
    engine, client = small
    engine.says(call("big", size=2_000_000) * calls)
    engine.says([call("big", size=50_000)])
    engine.says("Read.")
    spec = tools.spec | {"allowed_tools": ["big"]}
    response = client.responses.create(input="Go", tools=[spec])
    assert (response.status, response.output_text) == ("completed", "Read.")
    *first, last = (item.output for item in response.output if item.type == "mcp_call")
    assert len(first) == calls and "[Cut: the result has 50000 bytes" in last
    for output in first:
        assert output.startswith("x" * 512) and "[Cut: the result has 2000000 bytes" in output
        assert output in engine.prompts[-1]
    assert client.responses.retrieve(response.id).output == response.output


@pytest.mark.parametrize(
    ("kind", "context", "whole"),
    [
        ("vllm", 260_000, True),
        ("vllm", 250_000, False),
        ("dynamo", 350_000, True),  # it cannot count tokens
        ("dynamo", 250_000, False),
    ],
)
def test_a_megabyte_passes_whole_where_there_is_room(serve, tools, kind, context, whole):
    with ScriptedEngine(kind, context_length=context) as engine:
        engine.says(call("big", size=1_000_000))
        engine.says("Read.")
        response = serve(engine=engine.url).client.responses.create(input="Go", tools=[tools.spec])
        output = response.output[1].output
        assert response.output_text == "Read." and output in engine.prompts[-1]
    assert output == "x" * 1_000_000 if whole else 300_000 < len(output) < 500_000


def test_an_approved_calls_result_is_cut_to_the_context_too(small, tools):
    engine, client = small
    spec = tools.spec | {"allowed_tools": ["big"], "require_approval": "always"}
    engine.says(call("big", size=50_000))
    asked = client.responses.create(input="Go", tools=[spec])
    engine.says("Read.")
    answer = {"approval_request_id": asked.output[-1].id, "approve": True}
    response = client.responses.create(
        input=[{"type": "mcp_approval_response", **answer}],
        previous_response_id=asked.id,
        tools=[spec],
    )
    assert response.output_text == "Read." and "[Cut:" in prompt(engine)


def test_compact_returns_items_that_stand_for_the_history(client, engine):
    engine.says("<think>Hm.</think>THE GIST")
    compacted = client.responses.compact(model="scripted", input=turns(2))
    assert [item.type for item in compacted.output] == ["message"] * 4 + ["compaction"]
    assert "result 1." in prompt(engine)
    *kept, summary = (item.to_dict(warnings=False) for item in compacted.output)
    opaque = {"type": "compaction", "encrypted_content": summary["encrypted_content"]}
    engine.says("Ok.")
    client.responses.create(input=[*kept, opaque, {"role": "user", "content": "Next"}])
    seen = prompt(engine)
    assert "THE GIST" in seen and "question 0." in seen and "result" not in seen


def test_a_summary_that_was_cut_short_replaces_nothing(client, engine):
    engine.says("THE GI", finish="length")
    with pytest.raises(openai.InternalServerError, match="not compacted"):
        client.responses.compact(model="scripted", input=turns(2))


def test_context_management_compacts_once_past_its_threshold(server, engine):
    fields = {
        "context_management": [{"type": "compaction", "compact_threshold": 500}],
        "tools": [WEATHER],
    }
    engine.says("THE GIST")
    engine.says("Answer.")
    stream = server.http.post("/v1/responses", json=fields | {"input": turns(20), "stream": True})
    first = check_stream(events_of(stream.content))
    assert [item["type"] for item in first["output"]] == ["compaction", "message"]
    assert "THE GIST" in prompt(engine) and "LAST" in prompt(engine)
    engine.says("More.")
    second = server.client.responses.create(
        input="And?", previous_response_id=first["id"], **fields
    )
    assert [item.type for item in second.output] == ["message"]
    assert "THE GIST" in prompt(engine) and "result 3." not in prompt(engine)


def compacted_items(client, engine, **fields):
    engine.says("THE GIST")
    compacted = client.responses.compact(model="scripted", **fields)
    return [item.to_dict(warnings=False) for item in compacted.output]


@pytest.mark.parametrize("by_id", [True, False])
def test_a_call_that_awaits_its_result_outlives_compaction(server, client, engine, by_id):
    *history, _, _ = turns(2)
    kept = compacted_items(client, engine, input=history)
    assert [item.get("call_id") for item in kept[-2:]] == [None, "c1"]
    result = {"type": "function_call_output", "call_id": "c1", "output": "SUNNY"}
    engine.says("Ok.")
    if by_id:
        [newest] = server.http.get("/v1/responses?limit=1").json()["data"]
        client.responses.create(input=[result], previous_response_id=newest["id"])
    else:
        client.responses.create(input=[*kept, result])
    seen = prompt(engine)
    assert seen.index("THE GIST") < seen.index("asked 1.") < seen.index("SUNNY")
    assert "asked 0." not in seen


def test_tools_that_the_history_brought_outlive_compaction(client, engine):
    history = [
        {"type": "additional_tools", "role": "developer", "tools": [WEATHER | {"name": "tides"}]},
        {"role": "user", "content": "Find a tool"},
        {"type": "tool_search_call", "call_id": "s", "arguments": {}},
        {"type": "tool_search_output", "call_id": "s", "tools": [WEATHER]},
    ]
    kept = compacted_items(client, engine, input=compacted_items(client, engine, input=history))
    engine.says(call("tides") + call("weather"))
    response = client.responses.create(input=kept)
    assert [(item.type, item.name) for item in response.output] == [
        ("function_call", "tides"),
        ("function_call", "weather"),
    ]


def test_the_answers_stop_sequences_do_not_cut_a_summary(client, engine):
    engine.says("THE END OF THE GIST")
    engine.says("Answer.")
    managed = [{"type": "compaction", "compact_threshold": 500}]
    client.responses.create(input=turns(20), context_management=managed, extra_body={"stop": "END"})
    assert "THE END OF THE GIST" in prompt(engine)


def test_an_images_bytes_do_not_count_as_tokens_towards_compaction(serve, engine):
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 200_000}
    engine.says("A cat.")
    response = serve(mode="chat", chat_template=None).client.responses.create(
        input=[{"role": "user", "content": [image]}], context_management=[{"type": "compaction"}]
    )
    assert [item.type for item in response.output] == ["message"]
