"""Truncation and compaction. Neither parts a call from its result."""

import openai
import pytest

from orchestrator.testing import CHATML, ScriptedEngine
from tests.support.wire import WEATHER, check_stream, events_of, prompt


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
