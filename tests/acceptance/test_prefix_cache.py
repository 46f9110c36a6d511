"""Each prompt goes on from the last one and its output, so that an engine's cache holds."""

import pytest

from tests.support.clients import HI, message
from tests.support.templates import source_of
from tests.support.wire import call

PROPERTIES = {
    "path": {"type": "string"},
    "text": {"type": "string"},
    "append": {"type": "boolean", "default": False},
}
WRITE = {"name": "write", "input_schema": {"type": "object", "properties": PROPERTIES}}
KEEP_ALL = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


def send_back(server, engine, written, returned, stream=False):
    """The model writes some arguments, and the client returns others in their place."""
    engine.says(call("write", **written))
    engine.says("Done.")
    (use,) = message(server, tools=[WRITE], stream=stream)["content"]
    assert use["input"] == written and len(use["id"]) <= 64
    result = {"type": "tool_result", "tool_use_id": use["id"], "content": "Saved."}
    turns = [
        {"role": "assistant", "content": [use | {"input": returned}]},
        {"role": "user", "content": [result]},
    ]
    message(server, tools=[WRITE], messages=HI + turns)
    assert "<tool_response>\nSaved." in engine.prompts[-1]
    return engine.prompts[-1]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_arguments_that_a_client_sorts_and_fills_in_are_shown_as_written(server, engine, stream):
    written = {"text": "Hello", "path": "a.txt"}
    returned = {"append": False, "path": "a.txt", "text": "Hello"}
    prompt = send_back(server, engine, written, returned, stream)
    assert prompt.startswith(engine.prompts[0] + call("write", **written))


def test_a_default_that_the_model_wrote_stays_in_its_place(server, engine):
    written = {"path": "a.txt", "append": False, "text": "Hello"}
    prompt = send_back(server, engine, written, dict(sorted(written.items())))
    assert prompt.startswith(engine.prompts[0] + call("write", **written))


@pytest.mark.parametrize("append", [True, 0])
def test_what_a_client_really_changed_is_shown(server, engine, append):
    returned = {"append": append, "mode": "600", "path": "b.txt"}
    prompt = send_back(server, engine, {"text": "Hello", "path": "a.txt"}, returned)
    assert call("write", path="b.txt", append=append, mode="600") in prompt


def test_more_arguments_than_an_id_can_order_come_back_whole(server, engine):
    written = {f"key{number}": number for number in range(10)}
    assert call("write", **written) in send_back(server, engine, written, written)


def test_a_request_to_keep_all_reasoning_sets_the_templates_switch(serve, engine, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("[{{ clear_thinking | default('unset') }}]" + source_of())

    def switch(server, **body):
        engine.says("Fine.")
        message(server, **body)
        return engine.prompts[-1].partition("]")[0][1:]

    server = serve(chat_template=template, format="qwen")
    assert switch(server) == "unset"
    assert switch(server, context_management=KEEP_ALL) == "False"
    engine.says("Fine.")
    server.client.responses.create(input="Hi", reasoning={"context": "all_turns"})
    assert engine.prompts[-1].startswith("[False]")
    fixed = serve(chat_template=template, format="qwen", template_kwargs={"clear_thinking": True})
    assert switch(fixed, context_management=KEEP_ALL) == "True"


def test_an_engine_that_alone_has_the_template_is_asked_to_keep_reasoning(serve, engine):
    engine.says("Fine.")
    message(serve(mode="chat", chat_template=None), context_management=KEEP_ALL)
    assert engine.requests[-1]["chat_template_kwargs"]["clear_thinking"] is False
