"""Our server in front of a real engine that serves ibm-granite/granite-4.0-350m.

`python -m tests.engines` starts an engine and runs this file: see docs/development.md.
"""

import json
from dataclasses import replace
from functools import cache

import openai
import pytest

from orchestrator.core import events as ev
from orchestrator.parsing import Markers, get_format, register
from orchestrator.prompting.files import read_model_files
from tests.engines.cache import GRANITE
from tests.engines.running import CONTEXT, Running
from tests.support.generating import function
from tests.support.pdf import pdf
from tests.support.server import Served
from tests.support.stores import store_of

ENGINE = Running.from_variables()

pytestmark = [
    pytest.mark.opt_in,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not ENGINE.url, reason="Needs an engine: run `python -m tests.engines`."),
]


WEATHER = function("get_weather", True, city="string") | {"description": "The weather in a city."}
TIME = function("get_time", True, city="string") | {"description": "The time in a city."}
SCHEMA = function("capital", capital="string")["parameters"]
JSON = {"format": {"type": "json_schema", "name": "capital", "schema": SCHEMA, "strict": True}}
STORY = "Write a strange story about a fox."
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
        if settings.get("mode") == "chat" and ENGINE.grpc:
            pytest.skip("The gRPC servers take only prompts, and have no chat route.")
        if settings.get("mode") == "raw" and ENGINE.kind == "ollama":
            pytest.skip("Ollama takes no token ids, and leaves control tokens out of its text.")
        database = f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db"
        defaults = {"engine": ENGINE.url, "tokenizer": ENGINE.tokenizer, "database": database}
        return Served(**defaults | settings)

    return start


@pytest.fixture(scope="module", params=["raw", "chat"])
def server(request, start):
    with start(mode=request.param) as served:
        yield served


@pytest.fixture(scope="module")
def thinker(start, tmp_path_factory):
    tokenizer = ENGINE.tokenizer or GRANITE
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(read_model_files(tokenizer).template + '{{ "' + SHOWN + '" }}')
    register(PROSE)
    with start(mode="raw", format="prose", chat_template=template, tokenizer=tokenizer) as served:
        yield served


def ask(server, input, **fields):
    fields = {"temperature": 0, "max_output_tokens": 120} | fields
    return server.client.responses.create(input=input, **fields)


def calls_of(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [(call.name, json.loads(call.arguments)) for call in calls]


def words(count):
    return "Words:" + " word" * count + "\nSay hello."


@cache
def tokens_around_words(server):
    return ask(server, words(1), max_output_tokens=1).usage.input_tokens - 1


def prompt_of(server, tokens):
    return words(tokens - tokens_around_words(server))


def scripted(**script):
    """A message that makes the worker behind Dynamo write what a model would not."""
    return f"SCRIPT {json.dumps(script)}"


def test_with_nothing_configured_the_engine_is_known_and_the_best_mode_chosen(start):
    with start() as server:
        response = ask(server, "Say hello.", max_output_tokens=2)
        [started] = [e for e in server.events(response.id) if isinstance(e, ev.GenerationStarted)]
        model = server.call(server.services.catalog.model(None))
        assert server.http.get("/health").status_code == 200
    assert started.mode == ("chat" if ENGINE.kind == "ollama" else "raw")
    if ENGINE.kind:
        assert model.engines[0].engine.kind == ENGINE.kind
        assert response.model == ENGINE.model


def test_a_question_is_answered_without_a_token_limit(server):
    question = "What is the capital of France? Answer in one word."
    response = ask(server, question, max_output_tokens=openai.omit)
    assert "Paris" in response.output_text and "<|" not in response.output_text


def test_a_prompt_is_counted_exactly(server):
    if ENGINE.kind in ("ollama", "dynamo") and server.settings.mode == "chat":
        pytest.skip("It renders the prompt, and has no route that shows or tokenizes it.")
    counted = server.client.responses.input_tokens.count(input=STORY)
    assert counted.input_tokens == ask(server, STORY, max_output_tokens=1).usage.input_tokens


def test_a_stream_gives_whole_characters_as_they_come(server):
    word = "Tromsø 🌧 日本語"  # several of these take more than one token
    schema = SCHEMA | {"properties": {"capital": {"type": "string", "enum": [word]}}}
    text = {"format": JSON["format"] | {"schema": schema}}
    events = list(ask(server, f"Answer in JSON: the capital is {word}", text=text, stream=True))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert len(deltas) > 1 and "".join(deltas) == events[-1].response.output_text
    assert json.loads("".join(deltas)) == {"capital": word}


def test_the_token_limit_is_kept_and_counted(server):
    response = ask(server, STORY, max_output_tokens=7)
    assert (response.status, response.usage.output_tokens) == ("incomplete", 7)


def test_a_stop_sequence_ends_the_answer_and_is_left_out(server):
    def tell(**fields):
        messages = [{"role": "user", "content": STORY}]
        fields |= {"model": "", "messages": messages, "temperature": 0, "max_tokens": 12}
        return server.client.chat.completions.create(**fields).choices[0]

    whole = tell().message.content
    stop = whole[14:24]  # so that it spans tokens
    cut = tell(stop=[stop])
    assert (cut.finish_reason, cut.message.content.rstrip()) == ("stop", whole[:14].rstrip())


@pytest.mark.skipif(not ENGINE.kind, reason="Needs the model's defaults that our recipes set.")
def test_a_request_without_sampling_gets_the_models_own(server):
    greedy = ask(server, STORY, max_output_tokens=16)
    unset = ask(server, STORY, max_output_tokens=16, temperature=openai.omit)
    assert unset.output_text == greedy.output_text


@pytest.mark.parametrize("top_k", [0, -1])
def test_either_way_to_switch_top_k_off_is_taken(server, top_k):
    response = ask(server, STORY, max_output_tokens=2, temperature=0.1, extra_body={"top_k": top_k})
    assert response.output_text


@pytest.mark.parametrize("effort", ["minimal", "low", "xhigh"])
def test_an_effort_is_no_error_for_a_model_that_does_not_think(server, effort):
    assert ask(server, STORY, max_output_tokens=2, reasoning={"effort": effort}).output_text


def test_a_last_assistant_message_is_continued(server):
    if ENGINE.kind == "dynamo" and server.settings.mode == "chat":
        pytest.skip("Dynamo's chat route cannot continue a message.")
    begun = {"role": "assistant", "content": "1, 2, 3, 4,", "status": "incomplete"}
    turns = [{"role": "user", "content": "Count from 1 to 9, with commas."}, begun]
    assert ask(server, turns, max_output_tokens=5).output_text.lstrip().startswith("5, 6")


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


def test_a_call_cut_by_the_token_limit_is_not_dispatched(server, tools):
    spec = tools.spec | {"allowed_tools": ["add"]}
    response = ask(
        server, "Use the add tool to add 1234 and 4321.", tools=[spec], max_output_tokens=18
    )
    assert (response.status, tools.calls) == ("incomplete", [])


def test_a_forced_call_is_made_though_its_schema_does_not_compile(server):
    city = {"type": "string", "pattern": "^(?<!x)[A-Za-z]+$"}  # xgrammar cannot look behind
    tool = WEATHER | {"strict": False}
    tool["parameters"] = tool["parameters"] | {"properties": {"city": city}}
    response = ask(server, "What is the weather in Oslo?", tools=[tool], tool_choice="required")
    assert calls_of(response)[0] == ("get_weather", {"city": "Oslo"})


def test_a_tool_with_a_draft_7_schema_can_be_offered(server):
    pair = {"type": "array", "items": [{"type": "number"}, {"type": "number"}]}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}
    schema["properties"] = {"city": {"type": "string"}, "near": pair}
    tool = WEATHER | {"strict": False, "parameters": schema}
    response = ask(server, "What is the weather in Oslo?", tools=[tool], max_output_tokens=1)
    assert response.incomplete_details.reason == "max_output_tokens"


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
    turns = [{"role": role, "content": "word " * 2100} for role in ("user", "assistant") * 10]
    turns.append({"role": "user", "content": "My name is Ada."})
    turns.append({"role": "assistant", "content": "Hello, Ada."})
    turns.append({"role": "user", "content": "What is my name?"})
    with pytest.raises(openai.BadRequestError) as raised:
        ask(server, turns)
    assert raised.value.code == "context_length_exceeded"
    assert "Ada" in ask(server, turns, truncation="auto", max_output_tokens=12).output_text


def test_a_prompt_that_fits_is_answered_though_its_limit_does_not(server):
    response = ask(server, prompt_of(server, 60), max_output_tokens=CONTEXT - 10)
    assert response.output_text and response.usage.input_tokens == 60


def test_a_prompt_one_token_too_long_is_named_an_overflow(server):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(server, prompt_of(server, CONTEXT + 1), max_output_tokens=1)
    assert raised.value.code == "context_length_exceeded"


def test_a_prompt_that_all_but_fills_the_context_is_answered_or_named_an_overflow(start):
    """SGLang keeps a few tokens for itself, and refuses such a prompt in other words."""
    with start() as server:  # in one mode only, as reading it takes a CPU long
        prompt = prompt_of(server, CONTEXT - 3)
        try:
            response = ask(server, prompt, max_output_tokens=1)
        except openai.BadRequestError as error:
            assert (ENGINE.kind or "sglang", error.code) == ("sglang", "context_length_exceeded")
        else:
            assert (response.status, response.usage.input_tokens) == ("incomplete", CONTEXT - 3)


@pytest.mark.skipif(not ENGINE.kind, reason="Needs the name that our recipes give the model.")
def test_a_model_that_the_engine_lacks_is_down_and_the_others_serve(start):
    # Ollama lists the first as `granite:latest`.
    models = {name: {"engine": ENGINE.url, "engine_model": name} for name in ("granite", "absent")}
    with start(engine=[], tokenizer=None, models=models) as server:
        assert ask(server, STORY, model="granite", max_output_tokens=2).output_text
        with pytest.raises(openai.InternalServerError, match="does not serve 'absent'"):
            ask(server, STORY, model="absent", max_output_tokens=2)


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


class TestDynamo:
    """Its frontend is apart from its workers, and ours can be scripted."""

    __test__ = ENGINE.kind == "dynamo"

    def test_a_frontend_without_workers_costs_no_request(self, start):
        with start(engine=[ENGINE.empty_url, ENGINE.url]) as server:
            answers = [ask(server, scripted(text=f"{n}")).output_text for n in range(12)]
        assert answers == [f"{n}" for n in range(12)]

    def test_a_limit_that_fits_is_not_shortened(self, server):
        text = "word" + " word" * 299
        response = ask(
            server, " word" * 550 + scripted(text=text, per_chunk=20), max_output_tokens=1000
        )
        assert (response.status, response.output_text) == ("completed", text)

    def test_a_long_prompt_is_answered_with_what_is_left(self, server):
        prompt = " word" * (CONTEXT - 100) + scripted(text="Hello.")
        assert ask(server, prompt, max_output_tokens=1000).output_text == "Hello."

    def test_a_thinking_budget_counts_tokens_and_not_chunks(self, thinker):
        script = scripted(text=" word" * 300, per_chunk=10)
        response = ask(thinker, script, reasoning={"budget_tokens": 20}, max_output_tokens=400)
        assert 20 <= response.output[0].content[0].text.count("word") <= 40

    @pytest.mark.skipif(
        ENGINE.version == "1.5.1", reason="It shows a cancellation as a clean stop."
    )
    def test_a_call_whose_worker_was_cancelled_is_not_dispatched(self, start, tools):
        call = '<tool_call>\n{"name": "pay", "arguments": {"amount": 5}}\n</tool_call>'
        spec = tools.spec | {"allowed_tools": ["pay"]}
        script = scripted(text=call, finish="cancelled")
        with start(mode="raw") as server:
            events = list(ask(server, script, tools=[spec], stream=True))
        assert (events[-1].response.status, tools.calls) == ("failed", [])


class TestGateway:
    """SGLang's gateway hides the engine's kind and its context length."""

    __test__ = ENGINE.gateway_url is not None

    @pytest.mark.parametrize("settings", [{}, {"engine_kind": "sglang", "mode": "raw"}])
    def test_a_short_prompt_is_answered_without_a_token_limit(self, start, settings):
        question = "What is the capital of France? Answer in one word."
        with start(engine=ENGINE.gateway_url, tokenizer=GRANITE, **settings) as server:
            assert "Paris" in ask(server, question, max_output_tokens=openai.omit).output_text


def test_the_model_answers_from_an_uploaded_pdf(server):
    handbook = pdf("Lunch is served at noon.", "The door code of the Ghent warehouse is 48213.")
    store = store_of(server.client, {"handbook.pdf": handbook, "other.txt": "Parking is free."})
    response = server.client.responses.create(
        input="Search my files: what is the door code of the Ghent warehouse?",
        tools=[{"type": "file_search", "vector_store_ids": [store]}],
        include=["file_search_call.results"],
        temperature=0,
        max_output_tokens=200,
    )
    [search, *_] = (item for item in response.output if item.type == "file_search_call")
    assert search.results[0].filename == "handbook.pdf"
    assert "48213" in response.output_text
