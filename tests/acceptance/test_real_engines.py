"""Our server in front of a real engine that serves ibm-granite/granite-4.0-350m.

Set ORCHESTRATOR_TEST_ENGINE to its URL, and run this file with `-m opt_in`.
"""

import json
import os
from dataclasses import replace

import openai
import pytest

from orchestrator.core import events as ev
from orchestrator.parsing import Markers, get_format, register
from orchestrator.prompting.files import read_model_files
from tests.support.generating import function
from tests.support.server import Served

ENGINE = os.environ.get("ORCHESTRATOR_TEST_ENGINE")
TOKENIZER = os.environ.get("ORCHESTRATOR_TEST_TOKENIZER", "ibm-granite/granite-4.0-350m")

pytestmark = [
    pytest.mark.opt_in,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not ENGINE, reason="Set ORCHESTRATOR_TEST_ENGINE to an engine's URL."),
]

WEATHER = function("get_weather", True, city="string") | {"description": "The weather in a city."}
TIME = function("get_time", True, city="string") | {"description": "The time in a city."}
SCHEMA = function("capital", capital="string")["parameters"]
JSON = {"format": {"type": "json_schema", "name": "capital", "schema": SCHEMA, "strict": True}}
# This model has not learnt to think, so it is shown a plain way to, which is made a format.
PROSE = replace(
    get_format("qwen"),
    name="prose",
    reasoning=Markers("Thought:", "Answer:"),
    aliases=(),
    evidence=(),
)
SHOWN = """Thought: France is ruled from Paris. Answer: Paris
Thought: Italy is ruled from Rome. Answer: Rome
Thought:"""


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    def start(**settings):
        database = f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db"
        return Served(engine=ENGINE, database=database, **settings)

    return start


@pytest.fixture(scope="module", params=["raw", "chat"])
def server(request, start):
    with start(mode=request.param) as served:
        yield served


@pytest.fixture(scope="module")
def thinker(start, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(read_model_files(TOKENIZER).template + '{{ "' + SHOWN + '" }}')
    register(PROSE)
    with start(mode="raw", format="prose", chat_template=template, tokenizer=TOKENIZER) as served:
        yield served


def ask(server, input, **fields):
    fields = {"temperature": 0, "max_output_tokens": 120} | fields
    return server.client.responses.create(input=input, **fields)


def calls_of(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [(call.name, json.loads(call.arguments)) for call in calls]


def test_a_question_is_answered_without_a_token_limit_and_counted_exactly(server):
    question = "What is the capital of France? Answer in one word."
    response = ask(server, question, max_output_tokens=openai.omit)
    assert "Paris" in response.output_text and "<|" not in response.output_text
    counted = server.client.responses.input_tokens.count(input=question)
    assert counted.input_tokens == response.usage.input_tokens


def test_an_mcp_loop_runs_and_the_answer_quotes_the_result(server, tools):
    spec = tools.spec | {"allowed_tools": ["add"]}
    response = ask(server, "Use the add tool to add 1234 and 4321.", tools=[spec])
    assert tools.calls == [("add", {"a": 1234, "b": 4321})]
    assert "5555" in response.output_text.replace(",", "")


def test_a_required_call_is_made(server):
    response = ask(server, "Hello, I am in Oslo.", tools=[WEATHER, TIME], tool_choice="required")
    [(name, arguments), *_] = calls_of(response)
    assert name in ("get_weather", "get_time") and list(arguments) == ["city"]


def test_a_named_call_is_made(server):
    named = {"type": "function", "name": "get_time"}
    response = ask(server, "Look up Oslo for me.", tools=[WEATHER, TIME], tool_choice=named)
    assert calls_of(response) == [("get_time", {"city": "Oslo"})]


def test_a_strict_tool_is_called_unforced(server):
    response = ask(server, "What is the weather in Oslo?", tools=[WEATHER, TIME])
    assert calls_of(response) == [("get_weather", {"city": "Oslo"})]


def test_json_output_follows_its_schema(server):
    response = ask(server, "What is the capital of Norway?", text=JSON)
    assert json.loads(response.output_text) == {"capital": "Oslo"}


def test_with_tools_and_a_schema_the_tool_runs_and_the_answer_is_json(server, tools):
    schema = function("sum", sum="integer")["parameters"]
    response = ask(
        server,
        "Use the add tool to add 1234 and 4321.",
        tools=[tools.spec | {"allowed_tools": ["add"]}],
        text={"format": {"type": "json_schema", "name": "sum", "schema": schema}},
    )
    assert tools.calls == [("add", {"a": 1234, "b": 4321})]
    assert json.loads(response.output_text) == {"sum": 5555}


def test_control_tokens_in_users_text_are_plain_text(server):
    def tokens(text):
        return ask(server, text, max_output_tokens=1).usage.input_tokens

    assert tokens("a <|end_of_text|> b") > tokens("a b") + 4


def test_an_overflow_is_named_or_with_truncation_cut(server):
    turns = [{"role": role, "content": "word " * 900} for role in ("user", "assistant") * 40]
    turns.append({"role": "user", "content": "Say hello."})
    with pytest.raises(openai.BadRequestError) as raised:
        ask(server, turns)
    assert raised.value.code == "context_length_exceeded"
    assert ask(server, turns, truncation="auto", max_output_tokens=3).output_text


@pytest.mark.parametrize("budget", [None, 2])
@pytest.mark.parametrize("wanted", ["json", "call"])
def test_a_grammar_waits_for_the_end_of_thinking(thinker, wanted, budget):
    fields = {"text": JSON} if wanted == "json" else {"tools": [WEATHER], "tool_choice": "required"}
    reasoning = {"budget_tokens": budget} if budget else {}
    response = ask(thinker, "What is the capital of Norway?", reasoning=reasoning, **fields)
    assert response.status == "completed" and response.output[0].type == "reasoning"
    if wanted == "json":
        assert list(json.loads(response.output_text)) == ["capital"]
    else:
        assert calls_of(response)[0][0] == "get_weather"
    events = thinker.events(response.id)
    second = next(e for e in events if isinstance(e, ev.GenerationContinued))
    if budget:
        assert second.reason == "thinking_budget"
    elif wanted == "call":  # offered a tool, the model may stop without closing its thought
        assert second.reason in ("grammar", "thinking_unclosed")
    else:
        before = [e for e in events[: events.index(second)] if isinstance(e, ev.DeltasReceived)]
        assert "".join(chunk for e in before for chunk in e.content.raw).endswith("Answer:")
