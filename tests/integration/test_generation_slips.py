"""Odd output, from the engine's stream to a generation's events."""

import pytest

from orchestrator.testing import ScriptedEngine, tool_call
from tests.support.generating import Run, catalog_of


async def run_on(engine, mode, **fields):
    async with catalog_of(engine, mode=mode) as catalog:
        return await Run(await catalog.model(None), **fields)


def test_a_call_is_text_where_no_tool_was_offered(serve, engine):
    output = "Looking.\n" + tool_call("find", city="Oslo")
    engine.says(output)
    response = serve().client.responses.create(input="Hi")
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
