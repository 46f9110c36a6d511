"""Odd output, from the engine's stream to a generation's events."""

import pytest

from orchestrator.testing import ScriptedEngine, tool_call
from tests.support.generating import Run, catalog_of
from tests.support.manual_engine import CHUNKED, CLOSING, ManualEngine, event


async def run_on(engine, mode, **fields):
    async with catalog_of(engine, mode=mode) as catalog:
        return await Run(await catalog.model(None), **fields)


@pytest.mark.parametrize("mode", ["raw", "chat"])
def test_a_call_is_text_where_no_tool_was_offered(serve, engine, mode):
    output = "Looking.\n" + tool_call("find", city="Oslo")
    engine.says(output)
    response = serve(mode=mode).client.responses.create(input="Hi")
    assert (response.status, response.output_text) == ("completed", output)
    assert len(engine.requests) == 1


@pytest.mark.parametrize("kind", ["sglang", "dynamo"])
@pytest.mark.parametrize("token", ["<|im_end|>", "<|endoftext|>"])
async def test_a_stop_sequence_found_in_the_end_token_is_a_plain_end(kind, token):
    with ScriptedEngine(kind) as engine:
        engine.says(["Bye", ".", token])
        run = await run_on(engine, "raw", stop=["end"])
    finished = run.finished
    assert (run.text, finished.finish, finished.content.stop_sequence) == ("Bye.", "stop", None)


@pytest.mark.parametrize("usage", [b"", b'data: {"usage": {"completion_tokens": 0}}\n\n'])
def test_without_usage_a_chat_engine_is_judged_by_its_words_and_not_its_chunks(serve, usage):
    replies = [list("Extraordinarily straightforward considerations."), [" word"] * 24]

    def answer(stream):
        stream.send(b"".join(map(event, replies.pop(0))) + usage)
        stream.finish()
        stream.close()

    with ManualEngine(CLOSING + CHUNKED, on_stream=answer) as engine:
        create = serve(engine=engine.url).client.responses.create
        honest = create(input="Hi", max_output_tokens=16)
        assert (honest.status, len(honest.output_text)) == ("completed", 47)
        assert 0 < honest.usage.output_tokens < 16
        assert honest.usage.input_tokens > 0
        assert create(input="Hi", max_output_tokens=16).status == "incomplete"


@pytest.mark.parametrize("size", [1, 5, 999])
async def test_a_stop_sequence_is_found_in_the_answer_and_not_in_control_tokens(engine, size):
    output = (
        "<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>The very end of it."
    )
    engine.says([output[start : start + size] for start in range(0, len(output), size)])
    async with catalog_of(engine, mode="raw", format="harmony") as catalog:
        run = await Run(await catalog.model(None), stop=["end", "other"])
    assert (run.reasoning, run.text) == ("Hm.", "The very ")
    assert (run.finished.finish, run.finished.content.stop_sequence) == ("stop", "end")
