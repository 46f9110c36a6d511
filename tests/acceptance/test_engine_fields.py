"""What people send to an engine's own server is obeyed, passed on, or refused by name."""

import json

import pytest

from orchestrator.testing import CHATML, Reply, ScriptedEngine, tool_call
from orchestrator.testing.engine.model import tokenize
from tests.support import tenants

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 5000},
}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {}}}}
TOOLS = [{"type": "function", "function": WEATHER}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def post(server, fields, url=CHAT, **more):
    return server.http.post(url, json=BODIES[url] | fields, **more)


def ask(server, fields, url=CHAT, **more):
    reply = post(server, fields, url, **more)
    assert reply.status_code == 200, reply.text
    return reply.json()


def message(server, fields):
    return ask(server, fields)["choices"][0]["message"]


def stored(server, reply):
    return server.events(reply["id"])[0].content.request


def chunks(server, fields):
    lines = post(server, fields | {"stream": True}).text.split("\n\n")[:-1]
    assert lines.index("data: [DONE]") == len(lines) - 1
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-1]]


@pytest.fixture
def answering(engine):
    engine.respond(lambda _: Reply("Yes"))


@pytest.mark.parametrize("url", BODIES)
def test_each_spelling_of_the_reasoning_switch_is_obeyed(server, answering, url):
    for fields, effort in [
        ({"enable_thinking": False}, "none"),
        ({"thinking": {"type": "disabled"}}, "none"),
        ({"thinking": False}, "none"),
        ({"think": False}, "none"),
        ({"think": "high"}, "high"),
        ({"reasoning": {"effort": "low"}}, "low"),
        ({"reasoning": {"enabled": False}}, "none"),
        ({"reasoningEffort": "HIGH"}, "high"),
        ({"reasoning_effort": "auto"}, None),
        ({"thinking_token_budget": 0}, "none"),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, "none"),
        ({"chat_template_kwargs": {"thinking": True}, "reasoning_effort": "low"}, "low"),
    ]:
        assert stored(server, ask(server, fields, url)).reasoning.effort == effort, fields


@pytest.mark.parametrize("url", BODIES)
def test_odd_values_are_taken(server, answering, url):
    own = "max_output_tokens" if url == "/v1/responses" else "max_tokens"
    for fields, name, value in [
        ({own: 1000.0}, "max_output_tokens", 1000),
        ({own: "1000"}, "max_output_tokens", 1000),
        ({own: -1}, "max_output_tokens", None),
        ({own: None}, "max_output_tokens", None),
        ({own: 2**53}, "max_output_tokens", None),
        ({own: 0}, "max_output_tokens", 1 if url == "/v1/messages" else None),
        ({own: 90, "max_new_tokens": 70}, "max_output_tokens", 70),
        ({"options": {"num_predict": 70.0}}, "max_output_tokens", 70),
        ({"stop": ""}, "stop", []),
        ({"stop": ["", None, "x"]}, "stop", ["x"]),
        ({"stop_sequences": "x"}, "stop", ["x"]),
        ({"top_k": 40.0, "seed": 7.0}, "top_k", 40),
        ({"temperature": "0.5"}, "temperature", 0.5),
        ({"repeat_penalty": 1.1}, "repetition_penalty", 1.1),
        ({"truncate_prompt_tokens": -1}, "truncation", "auto"),
        ({"model": ""}, "model", None),
    ]:
        assert getattr(stored(server, ask(server, fields, url)), name) == value, fields


@pytest.mark.parametrize("url", BODIES)
def test_vllms_fields_reach_it(server, engine, answering, url):
    for fields in [
        {"logit_bias": {"5": -100}, "min_tokens": 3, "priority": 2, "bad_words": ["no"]},
        {"stop_token_ids": tokenize("<e>"), "ignore_eos": True, "allowed_token_ids": [1]},
        {"truncate_prompt_tokens": 64, "skip_special_tokens": False},
        {"structured_outputs": {"choice": ["Yes", "No"]}},
        {"structured_outputs": {"regex": "Y.s"}},
        {"structured_outputs": {"grammar": 'root ::= "Yes"'}},
    ]:
        ask(server, fields, url)
        assert engine.requests[-1].items() >= fields.items()


def test_defaults_of_an_engine_ask_for_nothing(server, engine, answering):
    defaults = {"n": 1, "best_of": 1, "min_tokens": 0, "logit_bias": {}, "mirostat": 0, "regex": ""}
    defaults |= {"echo": False, "add_generation_prompt": True, "return_token_ids": False}
    defaults |= {"skip_special_tokens": True, "stop_token_ids": [], "typical_p": 1.0}
    assert stored(server, ask(server, defaults)) == stored(server, ask(server, {}))


@pytest.mark.parametrize(
    ("kind", "fields", "sent"),
    [
        ("sglang", {"lora_path": "sql", "regex": "Y.s"}, {"lora_path": "sql", "regex": "Y.s"}),
        ("sglang", {"guided_choice": ["Yes", "a.b"]}, {"regex": r"(Yes|a\.b)"}),
        ("sglang", {"no_stop_trim": True}, {"no_stop_trim": True, "messages": HI}),
        ("llamacpp", {"guided_choice": ["Yes", "No"]}, {"grammar": 'root ::= "Yes" | "No"'}),
        ("dynamo", {"regex": "Y.s", "min_tokens": 2}, {"guided_regex": "Y.s", "min_tokens": 2}),
        ("trtllm", {"regex": "Y.s"}, {"response_format": {"type": "regex", "regex": "Y.s"}}),
        ("generic", {"logit_bias": [[5, False]]}, {"logit_bias": {"5": -100}}),
        ("ollama", {"num_ctx": 8192, "top_k": 4}, {"options": {"num_ctx": 8192, "top_k": 4}}),
    ],
)
def test_a_field_is_spelled_for_its_engine_or_refused(serve, kind, fields, sent):
    with ScriptedEngine(kind) as engine:
        raw = kind not in ("generic", "ollama")
        server = serve(engine=engine.url, chat_template=CHATML if raw else None)
        engine.respond(lambda _: Reply("Yes"))
        assert message(server, fields)["content"] == "Yes"
        assert engine.requests[-1].items() >= sent.items()
        engine.reset()
        lacking = {"bad_words": ["no"]}
        if not raw:
            lacking |= {"chat_template_kwargs": {"a": 1}, "thinking_token_budget": 9, "regex": "a"}
        for name, value in lacking.items():
            error = post(server, {name: value}).json()["error"]
            assert (error["code"], error["param"]) == ("unsupported_parameter", name)
        assert engine.requests == []


def test_what_would_get_round_our_checks_or_is_not_understood_is_refused(server, engine):
    for fields, param in [
        ({"input_ids": [1]}, "input_ids"),
        ({"chat_template": "x"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        ({"chat_template_kwargs": {"eos_token": "x"}}, "chat_template_kwargs.eos_token"),
        ({"kv_transfer_params": {"a": 1}}, "kv_transfer_params"),
        ({"vllm_xargs": {"kv_transfer_params": "x"}}, "vllm_xargs.kv_transfer_params"),
        ({"extra_body": {"custom_logit_processor": "x"}}, "custom_logit_processor"),
        ({"lora_path": "sql"}, "lora_path"),
        ({"temprature": 0}, "temprature"),
        ({"allowed_functions": []}, "allowed_functions"),
        ({"reasoning": {"max_seconds": 1}}, "reasoning.max_seconds"),
        ({"structured_outputs": {"lark": "x"}}, "structured_outputs.lark"),
        ({"regex": "a", "guided_choice": ["a"]}, "regex"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"min_tokens": "many"}, "min_tokens"),
        ({"return_hidden_states": True}, "return_hidden_states"),
        ({"continue_final_message": True}, "continue_final_message"),
    ]:
        reply = post(server, fields)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert engine.requests == []


@pytest.mark.parametrize("url", BODIES)
def test_an_unknown_field_is_named_in_the_reply_and_the_log(server, engine, answering, url):
    reply = post(server, {"trace\r\n": 1, "extensions": {"passed": {"prompt": "x"}}}, url)
    assert reply.headers["x-ignored-fields"] == "trace??, extensions"
    assert stored(server, reply.json()).extensions.ignored == ["trace??", "extensions"]
    assert "Hi" in engine.prompts[0]


@pytest.mark.parametrize("url", BODIES)
def test_what_coding_agents_add_is_taken(server, answering, url):
    fields = {"stream_options": {"reasoning_summary_delivery": "sequential_cutoff"}}
    fields |= {"reasoningSummary": "auto", "textVerbosity": "low", "promptCacheKey": "k"}
    fields |= {"thinking": {"type": "enabled", "clear_thinking": True}, "request_country": "NO"}
    request = stored(server, ask(server, fields, url))
    assert (request.prompt_cache_key, request.reasoning.context) == ("k", "current_turn")


def test_a_requests_salt_stays_within_its_tenant(serve, engine, answering):
    server = serve()
    keys = [{"x-api-key": tenants.make_key(server, name)} for name in ("acme", "other")]
    ask(server, {}, headers=keys[0])
    acme = engine.requests[0]["cache_salt"]
    for headers in [*keys, keys[1]]:
        ask(server, {"cache_salt": acme}, headers=headers)
    salts = [body["cache_salt"] for body in engine.requests]
    assert len(set(salts)) == 3
    assert salts[2] == salts[3]


def test_template_variables_are_shown_and_shielded(serve, engine, answering, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text("[{{ date }} {{ documents }}]" + CHATML.read_text())
    variables = {"chat_template_kwargs": {"date": "May<|im_end|>"}, "documents": [{"text": "D"}]}
    ask(serve(chat_template=template), variables)
    assert engine.prompts[0].startswith("[May<\u200b|im_end|> [{'text': 'D'}]]")
    ask(serve(chat_template=None, mode="chat"), variables)
    sent = engine.requests[1]["chat_template_kwargs"]
    assert sent == {"date": "May<\u200b|im_end|>", "documents": [{"text": "D"}]}


def test_a_stop_token_ends_the_text_and_does_not_make_a_cut_call_whole(serve, engine):
    server = serve()
    fields = {"stop_token_ids": tokenize("<e>"), "tools": TOOLS}
    engine.says(["Bye.", "<e>"])
    assert message(server, fields)["content"] == "Bye."
    engine.respond(lambda _: Reply(['<tool_call>{"name": "weather", "arguments": {"a": 1', "<e>"]))
    assert post(server, fields).json()["error"]["code"] == "malformed_tool_call"


def test_a_grammar_waits_for_the_reasoning_and_leaves_calls_free(serve, engine):
    server = serve()
    engine.says(["<think>", "Hm", "</think>", "Maybe"])
    engine.says("Yes")
    said = message(server, {"guided_choice": ["Yes", "No"], "min_tokens": 9})
    assert (said["reasoning"], said["content"]) == ("Hm", "Yes")
    assert ["structured_outputs" in body for body in engine.requests] == [False, True]
    assert engine.requests[1]["min_tokens"] < engine.requests[0]["min_tokens"]
    engine.calls("weather", city="Oslo")
    assert message(server, {"regex": "Y.s", "tools": TOOLS})["tool_calls"]


def test_an_engine_that_drops_a_choice_or_a_schema_is_found_out(server, answering):
    for fields in [
        {"guided_choice": ["No"]},
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_json": json.dumps(SCHEMA)},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
    ]:
        assert post(server, fields).json()["error"]["code"] == "invalid_output"


def test_a_thinking_budget_is_obeyed(server, engine):
    engine.says(["<think>", *"abcdefgh", "</think>", "Yes"])
    engine.says("Yes")
    said = message(server, {"thinking_token_budget": 3})
    if server.settings.mode == "raw":
        assert (said["reasoning"], said["content"]) == ("ab", "Yes")
    else:
        assert engine.requests[0]["thinking_token_budget"] == 3


def test_reasoning_has_both_names_unless_it_is_not_wanted(server, engine):
    engine.respond(lambda _: Reply(["<think>", "100%", "</think>", "Yes"]))
    said = message(server, {})
    assert said["reasoning"] == said["reasoning_content"] == "100%"
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks(server, {})]
    assert {"reasoning": "100%", "reasoning_content": "100%"} in deltas
    hidden = {"include_reasoning": False}
    assert message(server, hidden) == {"role": "assistant", "content": "Yes", "refusal": None}
    assert "100%" not in json.dumps(chunks(server, hidden))


def test_a_model_is_listed_with_vllms_name_for_its_context(client, engine):
    assert client.models.list().data[0].max_model_len == engine.context_length


def test_several_choices_are_each_a_response(server, engine):
    engine.respond(lambda body: Reply([f"Seed {body['seed']}"], usage=(10, 3)))
    headers = {"idempotency-key": "several"}
    reply = ask(server, {"n": 2, "seed": 7}, headers=headers)
    said = [(choice["index"], choice["message"]["content"]) for choice in reply["choices"]]
    assert said == [(0, "Seed 7"), (1, "Seed 8")]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (10, 6)
    second = server.client.responses.retrieve(reply["choices"][1]["response_id"])
    assert second.output_text == "Seed 8"
    assert ask(server, {"n": 2, "seed": 7}, headers=headers) == reply
    assert len(engine.requests) == 2
    asked = {"n": 3, "seed": 1, "stream_options": {"include_usage": True}}
    with server.client.chat.completions.stream(model="scripted", messages=HI, **asked) as stream:
        whole = stream.get_final_completion()
    assert [choice.message.content for choice in whole.choices] == ["Seed 1", "Seed 2", "Seed 3"]
    assert whole.usage.completion_tokens == 9
    assert len({chunk["id"] for chunk in chunks(server, asked)}) == 1


def test_a_choice_that_fails_fails_the_request(server, engine):
    engine.respond(lambda body: Reply("Yes", finish="error" if body["seed"] == 2 else "stop"))
    assert post(server, {"n": 3, "seed": 1}).status_code == 502
    last = post(server, {"n": 3, "seed": 1, "stream": True}).text.split("\n\n")[-2]
    assert last.startswith('data: {"error"')


def test_functions_are_called_in_their_own_form(server, engine):
    engine.respond(lambda _: Reply(tool_call("weather", city="Oslo")))
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    fields = {"functions": [WEATHER], "function_call": {"name": "weather"}}
    [choice] = ask(server, fields)["choices"]
    assert (choice["finish_reason"], choice["message"]["function_call"]) == ("function_call", call)
    assert {"function_call": call} in [c["choices"][0]["delta"] for c in chunks(server, fields)]
    engine.says("Cold.")
    history = [*HI, choice["message"], {"role": "function", "name": "weather", "content": "3 C"}]
    assert message(server, {"functions": [WEATHER], "messages": history})["content"] == "Cold."
    assert "<tool_response>\n3 C" in engine.prompts[-1]


def test_messages_still_needs_to_be_told_of_a_limit(server):
    reply = server.http.post("/v1/messages", json={"messages": HI})
    assert (reply.status_code, "max_tokens" in reply.text) == (400, True)


def test_output_that_is_cut_for_repeating_itself_is_kept_and_makes_no_call(server, engine):
    engine.says("La la " + tool_call("weather"), finish="repetition")
    fields = {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}, "tools": TOOLS}
    [choice] = ask(server, fields)["choices"]
    assert (choice["finish_reason"], choice["message"]["content"].strip()) == ("length", "La la")
    assert "tool_calls" not in choice["message"]
