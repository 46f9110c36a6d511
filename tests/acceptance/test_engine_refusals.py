"""Engines that refuse part of a request: what is left out, what is learnt, and what never is."""

import json
from contextlib import ExitStack

import pytest

from orchestrator.core.events import GenerationFinished
from orchestrator.models import refusals
from orchestrator.testing import Reply, ScriptedEngine, tool_call
from tests.support.auditing import command
from tests.support.generating import Run, catalog_of, function, said
from tests.support.tenants import bearer, make_key

PAY = function("pay", amount="integer")
STRICT = PAY | {"strict": True}
ECHO = function("echo", text="string")
CALL = tool_call("pay", amount=5)
PAID = [("pay", '{"amount": 5}', True)]
CODE = {"type": "string", "pattern": r"^(?!\.)[a-z]+$"}
SCHEMA = {"type": "object", "properties": {"code": CODE}, "required": ["code"]}
OPEN = {"type": "function", "name": "open", "parameters": SCHEMA}
OPENED = tool_call("open", code="a")
JSON = {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}}
only = pytest.mark.parametrize


@pytest.fixture
def start(serve):
    """An engine of some kind that always says `text`, and a server for it."""
    with ExitStack() as stack:

        def start(kind, text="Fine.", refuses=(), context=4000, **settings):
            engine = stack.enter_context(ScriptedEngine(kind, context_length=context))
            engine.respond(text if callable(text) else lambda body: Reply(text))
            engine.refuses(*refuses)
            return engine, serve(engine=engine.url, **settings)

        yield start


def post(server, input="Hi", **fields):
    return server.http.post("/v1/responses", json={"input": input, **fields}).json()


def ask(server, input="Hi", **fields):
    response = post(server, input, **fields)
    assert response.get("status") == "completed", response
    return response


def answer(response):
    return response["output"][-1]["content"][0]["text"]


def warnings(caplog, words="asked without it"):
    return [record.msg for record in caplog.records if words in record.msg["event"]]


def under_a_schema(whole, value):
    """A model writes only the JSON where a schema, and no tag, holds it."""

    def reply(body):
        held = body.get("guided_json") or body.get("response_format", {}).get("type", "") in (
            "json",
            "json_schema",
        )
        return Reply(value if held else whole)

    return reply


@only("mode", ["raw", "chat"])
@only("kind", ["sglang", "dynamo", "vllm"])
@only("strict", [True, False])
def test_a_call_is_made_though_its_schema_does_not_compile(start, kind, mode, strict):
    text = OPENED if mode == "chat" else under_a_schema(OPENED, OPENED.split("\n")[1])
    engine, server = start(kind, text, mode=mode)
    if mode == "raw":  # a model that may think is first left to write freely
        engine.says("Hm.")
    forced = {"type": "function", "name": "open"}
    response = ask(server, tools=[OPEN | {"strict": strict}], tool_choice=forced)
    assert response["output"][-1]["arguments"] == '{"code": "a"}'
    if mode == "raw":
        assert '"code"' in json.dumps({**engine.requests[-1], "prompt": ""})
    else:
        assert engine.requests[-1]["tool_choice"]["function"] == {"name": "open"}
        assert "[a-z]+" in engine.prompts[-1]


@only("mode", ["raw", "chat"])
@only("kind", ["sglang", "dynamo"])
def test_the_gate_holds_an_answer_to_what_the_engine_could_not_compile(start, kind, mode):
    engine, server = start(kind, '{"code": "a"}', mode=mode)
    assert answer(ask(server, text=JSON)) == '{"code": "a"}'
    engine.respond(lambda body: Reply('{"code": ".a"}'))
    assert post(server, text=JSON)["error"]["code"] == "invalid_output"


@only("mode", ["raw", "chat"])
def test_one_bad_schema_switches_nothing_off_for_others(start, mode, caplog):
    engine, server = start("sglang", ["Hm.", OPENED], mode=mode)
    quoting = CODE | {"pattern": "(?!no_stop_trim strict tool_choice)"}
    bad = OPEN | {"strict": True, "parameters": SCHEMA | {"properties": {"code": quoting}}}
    ask(server, tools=[bad], tool_choice="required")
    engine.respond(lambda body: Reply(["Hm.", CALL]))
    ask(server, tools=[STRICT], tool_choice="required")
    body = engine.requests[-1]
    if mode == "raw":
        assert body["response_format"]["format"]["tags"][0]["content"]["json_schema"]["required"]
    else:
        assert body["tool_choice"] and body["tools"][0]["function"]["strict"]
    assert not warnings(caplog)


async def test_a_field_that_a_refusal_only_quotes_is_not_given_up():
    def reply(body):
        if "response_format" in body:
            return Reply("No such value: no_stop_trim", status=400)
        return Reply("Hm.")

    with ScriptedEngine("sglang") as engine:
        engine.respond(reply)
        async with catalog_of(engine) as catalog:
            model = await catalog.model(None)
            run = await Run(model, text=JSON)
            await Run(model)
    assert run.finished.finish == "stop"
    assert engine.requests[-2]["no_stop_trim"] and engine.requests[-1]["no_stop_trim"]


@only("mode", ["raw", "chat"])
def test_a_request_that_is_sent_again_has_another_id(start, mode):
    """SGLang aborts a refused request's id a moment later, whoever has it by then."""
    engine, server = start("sglang", '{"code": "a"}', mode=mode)
    ask(server, text=JSON)
    ids = [body["rid"] for body in engine.requests]
    assert len(set(ids)) == len(ids) > 1


def test_a_refusal_that_quotes_the_whole_request_names_none_of_its_fields(start):
    def reply(body):
        return Reply(str([{"msg": "Value error, not supported", "input": body}]), status=400)

    engine, server = start("vllm", reply)
    assert post(server, seed=1, cache_salt="s")["error"]["code"] == "invalid_value"
    assert len(engine.requests) == 1


OLD_XGRAMMAR = ("grammar.separator=", "grammar.style", "grammar.excludes")


@only("kind", ["trtllm", "sglang"])
async def test_an_engine_that_refuses_our_tags_gets_simpler_ones_from_then_on(kind, caplog):
    xml = "<tool_call><function=pay><parameter=amount>5</parameter></function></tool_call>"
    with ScriptedEngine(kind) as engine:
        engine.refuses(*OLD_XGRAMMAR)
        engine.respond(lambda body: Reply(xml if "response_format" in body else "Hm."))
        async with catalog_of(engine, format="qwen_xml") as catalog:
            model = await catalog.model(None)
            first = await Run(model, tools=[STRICT], tool_choice="required")
            engine.requests.clear()
            second = await Run(model, tools=[STRICT], tool_choice="required")
    assert [json.loads(run.calls[0][1]) for run in (first, second)] == [{"amount": 5}] * 2
    assert ["response_format" in body for body in engine.requests] == [False, True]
    assert [line["without"] for line in warnings(caplog)] == ["structural tags"]


@only("refused", [["grammar.type=structural_tag"], ["grammar.type"]])
def test_an_engine_that_takes_no_tags_or_no_grammar_still_makes_a_forced_call(start, refused):
    def reply(body):
        if "response_format" in body:
            return Reply(CALL.split("\n")[1])
        begun = "<tool_call>" in body["prompt"].rpartition("assistant")[2]
        if not begun:
            return Reply("Hm.")
        return Reply(CALL[CALL.index(body["prompt"][-11:]) + 11 :])

    engine, server = start("trtllm", reply, refused)
    for _ in range(2):
        engine.requests.clear()
        response = ask(server, tools=[PAY], tool_choice={"type": "function", "name": "pay"})
        assert response["output"][-1]["arguments"] == '{"amount": 5}'
    assert len(engine.requests) == 2


def test_dynamo_that_lacks_a_field_of_ours_is_asked_once(start, caplog):
    engine, server = start("dynamo", refuses=["no_stop_trim"])
    assert [answer(ask(server)) for _ in range(2)] == ["Fine."] * 2
    assert ["no_stop_trim" in body for body in engine.requests] == [True, False, False]
    assert [line["without"] for line in warnings(caplog)] == ["no_stop_trim"]
    events = server.events(ask(server)["id"])
    assert [e.without for e in events if type(e) is GenerationFinished] == [["no_stop_trim"]]
    shown = command("show", events[0].id, database=server.settings.database)
    assert "without no_stop_trim" in shown.text


def test_what_was_learnt_does_not_outlive_an_upgrade(start, monkeypatch, caplog):
    monkeypatch.setattr(refusals, "REMEMBERED_SECONDS", 0)
    engine, server = start("dynamo", refuses=["no_stop_trim"])
    ask(server)
    ask(server)
    engine.refuses()
    ask(server)
    assert engine.requests[-1]["no_stop_trim"]
    assert len(warnings(caplog)) == 1


@only("kind", ["trtllm", "generic"])
def test_the_gate_keeps_the_rules_that_an_engine_refuses(start, kind):
    refused = ["tool_choice=required", "strict", "parallel_tool_calls"]
    engine, server = start(kind, CALL + CALL, refused, mode="chat")
    rules = {"tools": [STRICT, ECHO], "tool_choice": "required", "parallel_tool_calls": False}
    assert [item["name"] for item in ask(server, **rules)["output"]] == ["pay"]
    engine.requests.clear()
    engine.says("No call.")
    assert post(server, **rules)["error"]["code"] == "missing_tool_call"
    assert len(engine.requests) == 1
    engine.respond(lambda body: Reply(tool_call("pay", amount="five")))
    assert post(server, **rules)["error"]["code"] == "malformed_tool_call"


def test_a_hosted_api_gets_the_limit_under_its_newer_name(start):
    engine, server = start("generic", "word " * 50, ["max_tokens", "stream_options"], mode="chat")
    for _ in range(2):
        assert post(server, max_output_tokens=20)["status"] == "incomplete"
    assert [body.get("max_completion_tokens") for body in engine.requests] == [None, 20, 20, 20]


def test_earlier_reasoning_that_an_engine_refuses_does_not_end_the_conversation(start):
    _, server = start("trtllm", "<think>Hm.</think>" + CALL, ["reasoning_content"], mode="chat")
    first = ask(server, tools=[PAY])
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"]}
    ask(server, [result | {"output": "Paid."}], tools=[PAY], previous_response_id=first["id"])


@only("kind", ["ollama", "trtllm"])
@only(("asked", "sent"), [("minimal", "low"), ("xhigh", "high"), ("medium", "medium")])
def test_effort_becomes_the_nearest_level_that_the_engine_takes(start, kind, asked, sent):
    engine, server = start(kind, mode="chat", chat_template=None)
    ask(server, reasoning={"effort": asked})
    engine.requests.clear()
    ask(server, reasoning={"effort": asked})
    assert [body.get("think", body.get("reasoning_effort")) for body in engine.requests] == [sent]


def test_ollama_is_made_to_call_by_a_schema(start):
    engine, server = start("ollama", '{"name": "pay", "arguments": {"amount": 5}}')
    forced = {"tools": [PAY, ECHO], "tool_choice": {"type": "function", "name": "pay"}}
    [call] = ask(server, **forced)["output"]
    assert (call["name"], call["arguments"]) == ("pay", '{"amount": 5}')
    [option] = engine.requests[0]["format"]["anyOf"]
    assert option["properties"]["name"] == {"const": "pay"}
    engine.says('{"name": "pay", "arguments": {"amount": 5')
    assert post(server, **forced)["error"]["code"] == "missing_tool_call"


def test_a_model_that_does_not_think_takes_any_effort(start):
    engine, server = start("ollama", refuses=["think"], chat_template=None)
    for effort in ("high", "low"):
        ask(server, reasoning={"effort": effort})
    assert [body.get("think") for body in engine.requests] == ["high", None, None]


@only(
    ("fields", "refused"),
    [({"min_p": 0.1}, "min_p"), ({"seed": 1}, "seed"), ({"cache_salt": "s"}, "cache_salt")],
)
def test_what_the_gate_cannot_enforce_is_refused_by_name(start, fields, refused):
    engine, server = start("trtllm", refuses=[refused], mode="chat")
    error = post(server, **fields)["error"]
    assert (error["code"], error["param"]) == ("unsupported_parameter", refused)
    assert all(refused in body for body in engine.requests)


@only(("kind", "told"), [("trtllm", 1), ("llamacpp", 1), ("vllm", 0)])
def test_the_operator_is_told_once_of_an_engine_that_takes_no_cache_salt(start, caplog, kind, told):
    _, server = start(kind)
    server.http.headers.update(bearer(make_key(server, "acme")))
    for _ in range(2):
        ask(server)
    assert len(warnings(caplog, "cache salt")) == told


def test_a_grammar_that_the_request_itself_gave_is_never_dropped(start):
    engine, server = start("sglang", refuses=["regex"], mode="chat")
    assert "regex" in post(server, regex="a+")["error"]["message"]
    assert len(engine.requests) == 1


@only(("kind", "asked", "sent"), [("sglang", 0, -1), ("trtllm", -1, 0), ("generic", 0, None)])
def test_no_top_k_is_said_in_each_engines_way(start, kind, asked, sent):
    engine, server = start(kind)
    ask(server, top_k=asked)
    assert engine.requests[0].get("top_k") == sent


PAIR = {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]}
OLD_DRAFTS = {
    "type": "object",
    "properties": {
        "pair": PAIR,
        "size": {"type": "number", "minimum": 0, "exclusiveMinimum": True, "required": True},
        "name": {"$id": "#name", "type": "string", "pattern": r"^\p{L}+$"},
    },
}


@only("mode", ["raw", "chat"])
def test_sglang_is_given_schemas_of_older_drafts_in_a_form_that_it_takes(start, mode):
    engine, server = start("sglang", mode=mode, chat_template=None)
    ask(server, tools=[OPEN | {"parameters": OLD_DRAFTS}])
    for part in ('"prefixItems": [{', '"exclusiveMinimum": 0', '"required": ["size"]', r"p{L}"):
        assert part in engine.prompts[-1]


@only("mode", ["raw", "chat"])
def test_sglang_does_not_give_the_assistants_last_message_to_the_user(start, mode):
    engine, server = start("sglang", mode=mode, chat_template=None)
    ask(server, [said("user", "Hi"), said("assistant", "Hello")])
    assert engine.prompts[-1].endswith("assistant\nHello<|im_end|>\n<|im_start|>assistant\n")


@only("reasoning", [{"context": "all_turns"}, {"effort": "high"}])
def test_an_engine_that_takes_no_template_variables_goes_without_our_switches(start, reasoning):
    """As vLLM with a Mistral model."""

    def reply(body):
        if "chat_template_kwargs" in body:
            return Reply("chat_template is not supported for Mistral tokenizers.", status=400)
        return Reply("Fine.")

    engine, server = start("vllm", reply, mode="chat", chat_template=None)
    assert answer(ask(server, reasoning=reasoning)) == "Fine."
    assert engine.requests[-1].get("reasoning_effort") == reasoning.get("effort")
    engine.requests.clear()
    ask(server, reasoning=reasoning)
    assert len(engine.requests) == 1
    own = post(server, reasoning=reasoning, chat_template_kwargs={"tone": "dry"})
    assert "Mistral tokenizers" in own["error"]["message"]
