"""Ollama cuts a long prompt unless it is told not to. We never let it."""

import openai
import pytest

from orchestrator.engine import ChatRequest, Grammar, Sampling
from orchestrator.testing import ScriptedEngine
from orchestrator_adapters import connect
from orchestrator_adapters.ollama_reader import OllamaReader
from tests.support.generating import function
from tests.support.server import Served
from tests.support.streams import calls_of, closing, drain, said

CONTEXT = 200
ONE_MESSAGE = [{"role": "user", "content": "word " * 400}]
HISTORY = [
    *[{"role": role, "content": "word " * 40} for role in ("user", "assistant") * 4],
    {"role": "user", "content": "What is the code?"},
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    database = f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db"
    with (
        ScriptedEngine("ollama", context_length=CONTEXT) as ollama,
        Served(engine=ollama.url, database=database) as server,
    ):
        yield ollama, server.client


@pytest.fixture
def ollama(served):
    served[0].reset()
    return served[0]


@pytest.fixture
def client(served):
    return served[1]


@pytest.mark.parametrize("messages", [ONE_MESSAGE, HISTORY], ids=["one message", "history"])
def test_a_prompt_over_the_context_is_refused(ollama, client, messages):
    ollama.says("Invented.")
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(input=messages)
    assert raised.value.code == "context_length_exceeded"


def test_truncation_auto_drops_whole_turns_until_the_prompt_fits(ollama, client):
    ollama.says("No idea.")
    response = client.responses.create(input=HISTORY, truncation="auto")
    assert (response.status, response.output_text) == ("completed", "No idea.")
    assert len(ollama.prompts[0]) > CONTEXT * 4 > len(ollama.prompts[-1])


def test_a_prompt_that_just_fits_is_answered_in_one_request(ollama, client):
    ollama.says("Yes.")
    response = client.responses.create(input="word " * 148)
    assert (response.status, len(ollama.requests)) == ("completed", 1)
    assert response.usage.input_tokens == CONTEXT - 2


def test_a_call_and_its_result_go_there_and_back(ollama, client):
    tools = [function("add", a="integer")]
    ollama.context_length = 1000
    try:
        ollama.calls("add", a=1)
        ollama.says("Two.")
        first = client.responses.create(input="Add", tools=tools)
        call = first.output[0]
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "2"}
        second = client.responses.create(input=[result], tools=tools, previous_response_id=first.id)
    finally:
        ollama.context_length = CONTEXT
    assert (call.name, call.arguments, second.output_text) == ("add", '{"a": 1}', "Two.")
    _, asked, answered = ollama.requests[1]["messages"]
    assert asked["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    assert (answered["tool_name"], answered["content"]) == ("add", "2")


async def test_a_request_is_sent_in_ollamas_own_form(ollama):
    parts = [
        {"type": "text", "text": "See"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    ]
    request = ChatRequest(
        model="scripted",
        request_id="0" * 32,
        max_tokens=9,
        messages=[{"role": "user", "content": parts}],
        sampling=Sampling(temperature=0.0, stop=["END"]),
        grammar=Grammar(json_schema={"type": "object"}),
        reasoning_effort="none",
    )
    ollama.says("{}")
    async with closing(await connect(ollama.url)) as engine:
        await drain(await engine.generate(request))
    assert ollama.requests[0] == {
        "model": "scripted",
        "messages": [{"role": "user", "content": "See", "images": ["AAAA"]}],
        "options": {"num_predict": 9, "temperature": 0.0, "stop": ["END"]},
        "format": {"type": "object"},
        "think": False,
        "truncate": False,
        "shift": False,
    }


STREAM = (
    '{"message":{"content":"","thinking":"Hm"},"done":false}\n'
    '{"message":{"content":"é"},"done":false}\n'
    '{"message":{"tool_calls":[{"function":{"name":"a","arguments":{"x":1.50}}}]},"done":false}\n'
    '{"message":{"content":""},"done":true,"done_reason":"stop","eval_count":7}\n'
).encode()


def test_a_stream_may_be_cut_anywhere():
    for at in range(1, len(STREAM)):
        reader = OllamaReader(None, ())
        output = reader.feed(STREAM[:at]) + reader.feed(STREAM[at:])
        assert (said(output, "reasoning"), said(output, "text")) == ("Hm", "é")
        assert calls_of(output) == [("a", '{"x":1.50}')]
        assert (reader.ending.finish, reader.ending.usage.output_tokens) == ("stop", 7)


@pytest.mark.parametrize(
    "line", [b"<html>", b'{"done":true}', b'{"done":true,"done_reason":"load"}']
)
def test_a_stream_that_does_not_end_as_a_generation_does_is_an_error(line):
    reader = OllamaReader(None, ())
    reader.feed(line + b"\n")
    assert (reader.ending.finish, reader.ending.error.code) == ("error", "engine_error")
