import json
import threading
from contextlib import ExitStack

import pytest
from jsonschema import Draft202012Validator

from orchestrator.core import events as ev
from orchestrator.safety import schemas
from orchestrator.testing import Reply, ScriptedEngine, tool_call
from tests.support.generating import Run, catalog_of, function, template_variant

PAY, ECHO = function("pay", amount="integer"), function("echo", text="string")
STRICT = PAY | {"strict": True}
SCHEMA = function("answer", n="integer")["parameters"]
JSON = {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}}
PAID = [("pay", '{"amount": 5}', True)]
CALL, BAD_CALL = tool_call("pay", amount=5), tool_call("pay", amount="five")
ENVELOPE = CALL.split("\n")[1]
TEMPLATES = {"opens": {"opens_thinking": True}, "may": {}, "never": {"thinks": False}}


@pytest.fixture(scope="module")
def engines():
    with ExitStack() as stack:
        kinds = ("vllm", "sglang", "llamacpp", "dynamo")
        yield {kind: stack.enter_context(ScriptedEngine(kind)) for kind in kinds}


@pytest.fixture
def play(engines, tmp_path):
    """Run one generation that must use up exactly these replies."""

    async def play(replies, kind="vllm", thinking="never", mode="raw", format=None, **fields):
        engine = engines[kind]
        engine.reset()
        script = [reply if isinstance(reply, Reply) else Reply(reply) for reply in replies]
        engine.respond(lambda body: script.pop(0))
        template = template_variant(tmp_path, **TEMPLATES[thinking])
        async with catalog_of(engine, chat_template=template, mode=mode, format=format) as catalog:
            run = await Run(await catalog.model(None), **fields)
        assert not script
        run.requests, run.prompts = list(engine.requests), engine.prompts
        run.grammars = [grammar_of(body) for body in engine.requests]
        return run

    return play


def grammar_of(body):
    wanted = body.get("response_format") or {}
    schema = body.get("json_schema") or body.get("guided_json")
    return schema or wanted.get("format") or wanted.get("json_schema", {}).get("schema")


def names_in(tag):
    return [json.loads(t["begin"].split("\n")[1] + "0}")["name"] for t in tag["tags"]]


async def test_a_plain_request_is_one_request_with_no_grammar(play):
    run = await play(["Hm</think>" + CALL], thinking="opens", tools=[PAY])
    assert (run.grammars, run.calls) == ([None], PAID)


@pytest.mark.parametrize(
    ("fields", "kind", "names", "single"),
    [
        ({"tool_choice": "required"}, "tags_with_separator", ["pay", "echo"], False),
        (
            {"tool_choice": {"type": "function", "name": "pay"}},
            "tags_with_separator",
            ["pay"],
            True,
        ),
        ({"parallel_tool_calls": False}, "triggered_tags", ["pay", "echo"], True),
        ({"tools": [STRICT]}, "triggered_tags", ["pay"], False),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "tools": [{"type": "function", "name": "pay"}],
                }
            },
            "triggered_tags",
            ["pay"],
            False,
        ),
    ],
)
@pytest.mark.parametrize("thinking", ["never", "opens", "may"])
async def test_a_grammar_for_calls_waits_until_thinking_ends(
    play, thinking, fields, kind, names, single
):
    thought = {"never": [], "opens": ["Hm.\n</think>Ignored"], "may": ["<think>\nHm.\n</think>No"]}
    run = await play(
        [*thought[thinking], CALL], thinking=thinking, **{"tools": [PAY, ECHO]} | fields
    )
    *before, tag = run.grammars
    assert (tag["type"], names_in(tag), tag["stop_after_first"]) == (kind, names, single)
    assert (run.calls, run.text, run.finished.finish) == (PAID, "", "stop")
    if thinking != "never":
        assert (before, run.reasoning) == ([None], "Hm.")
        assert run.prompts[1].startswith(run.prompts[0])
        assert run.prompts[1].endswith("<think>\nHm.\n</think>\n\n")


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp", "dynamo"])
@pytest.mark.parametrize("size", [1, 3, 100])
async def test_json_output_follows_thinking_however_the_text_is_cut(play, kind, size):
    text = "Let me see.\n</think>\n\nIt is 5."
    chunks = [text[at : at + size] for at in range(0, len(text), size)]
    run = await play([Reply(chunks, delay=0.001), '{"n": 5}'], kind, "opens", text=JSON)
    assert (run.reasoning, run.text, run.finished.finish) == ("Let me see.", '{"n": 5}', "stop")
    assert run.grammars == [None, SCHEMA]
    assert run.prompts[1] == run.prompts[0] + "Let me see.\n</think>\n\n"


async def test_both_requests_share_one_token_limit_and_one_usage(play):
    replies = [Reply(["a", "b", "</think>"], usage=(50, 3)), Reply(["{", "}"], usage=(54, 2))]
    run = await play(replies, thinking="opens", text=JSON, max_output_tokens=10)
    assert [body["max_tokens"] for body in run.requests] == [10, 7]
    usage = run.finished.usage
    assert usage.output_tokens == 5 and usage.input_tokens in (50, 51)


async def test_thinking_that_uses_up_the_limit_ends_with_length(play):
    run = await play([["a", "b", "</think>"]], thinking="opens", text=JSON, max_output_tokens=3)
    assert run.finished.finish == "length"


async def test_a_call_that_ends_unclosed_reasoning_needs_no_second_request(play):
    run = await play(["Hm." + CALL], thinking="opens", tools=[PAY], tool_choice="required")
    assert (run.reasoning, run.calls) == ("Hm.", PAID)


async def test_a_call_drafted_while_thinking_is_not_constrained_or_run(play):
    run = await play([f"Try {BAD_CALL}. No.</think>", CALL], thinking="opens", tools=[STRICT])
    assert run.calls == PAID and "five" in run.reasoning


async def test_a_model_that_skips_thinking_starts_again_under_the_grammar(play):
    run = await play([["Five"], '{"n": 5}'], thinking="may", text=JSON)
    assert (run.text, run.grammars, run.prompts[0]) == ('{"n": 5}', [None, SCHEMA], run.prompts[1])
    assert run.of(ev.GenerationContinued)[0].content.discarded == "Five"


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
@pytest.mark.parametrize(
    "fields", [{"tools": [STRICT]}, {"tools": [PAY], "tool_choice": "required"}]
)
async def test_a_free_call_that_breaks_no_rule_is_kept(play, kind, fields):
    assert (await play([CALL], kind, "may", **fields)).calls == PAID


@pytest.mark.parametrize(("kind", "again"), [("vllm", CALL), ("llamacpp", ENVELOPE)])
async def test_a_free_call_that_breaks_its_strict_schema_is_written_again(play, kind, again):
    replies = ["Paying." + BAD_CALL, again]
    run = await play(replies, kind, "may", tools=[STRICT], parallel_tool_calls=False)
    assert (run.text, run.calls, run.grammars[0]) == ("Paying.", PAID, None)
    assert run.grammars[1] and "five" not in run.prompts[1]
    assert run.of(ev.GenerationContinued)[0].content.discarded == BAD_CALL


async def test_forbidden_calls_keep_the_tools_in_the_prompt(play):
    run = await play(["No."], tools=[PAY], tool_choice="none")
    assert '"pay"' in run.prompts[0]
    assert run.grammars == [{"type": "any_text", "excludes": ["<tool_call>"]}]


@pytest.mark.parametrize("kind", ["llamacpp", "dynamo"])
async def test_without_structural_tags_we_write_the_markup_around_a_call(play, kind):
    nested = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": "null"}}}
    tools = [ECHO | {"parameters": nested}, PAY]
    run = await play([ENVELOPE + "\n\t", ""], kind, tools=tools, tool_choice="required")
    assert (run.calls, run.text, run.finished.finish) == (PAID, "", "stop")
    assert run.prompts[1].endswith("assistant\n" + CALL) and run.grammars[1] is None
    fits = Draft202012Validator(run.grammars[0]).is_valid
    assert fits(json.loads(ENVELOPE)) and fits({"name": "echo", "arguments": {"a": None}})
    assert not fits({"name": "echo", "arguments": {"a": 1}})
    assert not fits({"name": "pay", "arguments": {"a": None}})


async def test_where_a_name_stands_between_markers_it_is_chosen_first(play):
    replies = ['"pay"', '{"amount": 5}', ""]
    run = await play(
        replies, "llamacpp", format="mistral", tools=[ECHO, PAY], tool_choice="required"
    )
    assert run.grammars == [{"type": "string", "enum": ["echo", "pay"]}, PAY["parameters"], None]
    assert run.calls == PAID and run.prompts[2].endswith('[TOOL_CALLS]pay[ARGS]{"amount": 5}')


@pytest.mark.parametrize("kind", ["vllm", "dynamo"])
async def test_a_model_that_stops_in_the_middle_of_thinking_still_answers(play, kind):
    end = ["<|im_end|>"] if kind == "vllm" else []  # the other adds it
    run = await play([["Hm.", *end], '{"n": 5}'], kind, "opens", text=JSON)
    assert (run.reasoning, run.text) == ("Hm.", '{"n": 5}')
    assert run.prompts[1].endswith("<think>\nHm.\n</think>\n\n")


async def test_an_abort_in_the_middle_of_thinking_is_not_taken_for_its_end(play):
    assert (await play([Reply("Hm.", "abort")], "dynamo", "opens", text=JSON)).finished.failure


@pytest.mark.parametrize("finish", ["length", "abort"])
@pytest.mark.parametrize("kind", ["llamacpp", "dynamo"])
async def test_arguments_that_were_cut_short_are_not_closed_for_the_model(play, kind, finish):
    named = {"type": "function", "name": "pay"}
    run = await play([Reply(ENVELOPE[:-2], finish)], kind, tools=[PAY], tool_choice=named)
    assert run.calls == [("pay", '{"amount": 5', False)] and run.finished.finish != "stop"


async def test_our_own_markup_is_no_output_if_the_engine_refuses_to_go_on_from_it(play):
    run = await play([Reply("Busy", status=503)], "llamacpp", tools=[PAY], tool_choice="required")
    assert run.events == [run.started, run.finished] and run.finished.failure.transient


async def test_whole_arguments_before_a_hidden_abort_are_an_error(play):
    named = {"type": "function", "name": "pay"}
    run = await play([Reply(ENVELOPE, "abort")], "dynamo", tools=[PAY], tool_choice=named)
    assert run.finished.finish == "error"


async def test_a_loose_tool_whose_schema_the_engine_cannot_compile_is_still_forced(play):
    run = await play([Reply("Unsupported", status=400), CALL], tools=[PAY], tool_choice="required")
    assert run.calls == PAID
    assert "properties" not in run.grammars[1]["tags"][0]["content"]["json_schema"]


@pytest.mark.parametrize("mode", ["raw", "chat"])
@pytest.mark.parametrize("thinking", ["never", "may"])
async def test_with_tools_and_a_schema_the_tools_stay_callable(play, mode, thinking):
    run = await play(["One moment." + CALL], "vllm", thinking, mode, tools=[PAY], text=JSON)
    assert (run.text, run.calls, run.grammars) == ("One moment.", PAID, [None])


@pytest.mark.parametrize("mode", ["raw", "chat"])
@pytest.mark.parametrize("free", ["It is five.", '{"n": "five"}'])
async def test_with_tools_and_a_schema_only_the_answer_is_held_to_it(play, mode, free):
    run = await play([free, '{"n": 5}'], mode=mode, tools=[PAY], text=JSON)
    assert (run.text, run.grammars) == ('{"n": 5}', [None, SCHEMA])
    assert '"pay"' in run.prompts[1]


async def test_a_call_in_another_spelling_is_not_forced_into_an_answer(play):
    free = ' to=functions.pay<|channel|>commentary json<|message|>{"amount": 5}'
    usual = '<|channel|>commentary to=functions.pay <|constrain|>json<|message|>{"amount": 5}'
    run = await play([free, usual], format="harmony", tools=[PAY], text=JSON)
    assert run.calls == PAID and run.grammars[1]["type"] == "tags_with_separator"


async def test_a_thinking_budget_closes_the_reasoning_and_goes_on_to_the_answer(play):
    replies = [["a", "b", "c", "d", "e"], "Done."]
    run = await play(replies, thinking="opens", reasoning={"budget_tokens": 3})
    assert (run.reasoning, run.text, run.grammars) == ("abc", "Done.", [None, None])
    assert run.prompts[1].endswith("<think>\nabc\n</think>\n\n")


async def test_a_thinking_budget_does_not_cut_an_answer(play):
    replies = [["a", "</think>", *"long answer"]]
    run = await play(replies, thinking="opens", reasoning={"budget_tokens": 3})
    assert run.text == "long answer"


@pytest.mark.parametrize(
    ("kind", "choice", "listed"),
    [("vllm", {"type": "function", "function": {"name": "pay"}}, 2), ("llamacpp", "required", 1)],
)
async def test_chat_mode_forces_a_named_call_as_each_engine_allows(play, kind, choice, listed):
    named = {"type": "function", "name": "pay"}
    run = await play([CALL], kind, mode="chat", tools=[STRICT, ECHO], tool_choice=named)
    [body] = run.requests
    assert (body["tool_choice"], len(body["tools"])) == (choice, listed)
    assert body["tools"][0]["function"]["strict"] is True


NOT_JSON = CALL.replace("5", "five")
ONLY_ECHO = {"type": "allowed_tools", "tools": [{"type": "function", "name": "echo"}]}


@pytest.mark.parametrize("kind", ["vllm", "llamacpp", "dynamo"])
@pytest.mark.parametrize("text", [NOT_JSON, CALL[:-16], BAD_CALL + NOT_JSON])
@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [STRICT]},
        {"tools": [STRICT], "text": JSON},
        {"tools": [PAY], "tool_choice": "required"},
        {"tools": [PAY, ECHO], "tool_choice": ONLY_ECHO},
    ],
)
async def test_a_free_batch_with_a_broken_call_goes_to_the_gate_as_written(
    play, kind, text, fields
):
    run = await play([text], kind, "may", **fields)
    assert [complete for *_, complete in run.calls] == [True] * text.count(BAD_CALL) + [False]
    assert "".join(raw for e in run.of(ev.DeltasReceived) for raw in e.content.raw).startswith(text)


async def test_a_broken_call_in_another_spelling_goes_to_the_gate_too(play):
    free = ' to=functions.pay<|channel|>commentary json<|message|>{"amount": '
    run = await play([free], format="harmony", tools=[PAY], text=JSON)
    assert [(name, complete) for name, _, complete in run.calls] == [("pay", False)]


@pytest.mark.parametrize("text", [BAD_CALL, "It is"])
async def test_held_output_before_a_hidden_abort_is_not_written_again(play, text):
    run = await play([Reply(text, "abort")], "dynamo", tools=[STRICT], text=JSON)
    assert (run.finished.finish, len(run.requests)) == ("error", 1)


async def test_a_held_call_that_used_up_the_limit_is_logged_as_a_call(play):
    reply = Reply([BAD_CALL], usage=(50, 9))
    run = await play([reply], "llamacpp", tools=[STRICT], max_output_tokens=9)
    assert run.calls == [("pay", '{"amount": "five"}', True)]


async def test_an_end_token_beyond_the_thinking_budget_stays_out_of_the_reasoning(play):
    replies = [["a", "b", "c<|im_end|>"], '{"n": 5}']
    run = await play(replies, thinking="opens", text=JSON, reasoning={"budget_tokens": 2})
    assert run.reasoning == "ab" and run.prompts[1].endswith("<think>\nab\n</think>\n\n")


@pytest.mark.parametrize("mode", ["raw", "chat"])
async def test_a_slow_check_of_held_output_leaves_the_event_loop(play, monkeypatch, mode):
    threads = []

    def violation(schema, value):
        threads.append(threading.current_thread())
        return schemas.violation(schema, value)

    monkeypatch.setattr(schemas, "_LOOP_SECONDS", -1e-6)
    monkeypatch.setattr(f"orchestrator.generation.{mode}_mode.violation", violation)
    reply = CALL if mode == "raw" else '{"n": 5}'
    await play([reply], "llamacpp", mode=mode, tools=[STRICT], text=JSON)
    assert threads[-1] is not threading.current_thread()


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("prose", ["[1] Paying. ", "Well. " * 340])
async def test_the_choice_between_call_and_answer_is_the_same_however_text_is_cut(
    play, prose, size
):
    text = prose + CALL
    chunks = [text[at : at + size] for at in range(0, len(text), size)]
    run = await play([chunks, '{"n": 5}'], tools=[PAY], text=JSON)
    assert (run.text, run.calls, run.grammars) == ('{"n": 5}', [], [None, SCHEMA])


async def test_a_bare_call_with_its_keys_in_another_order_is_not_taken_for_the_answer(play):
    free = Reply(['{"parameters":', ' {"amount": 5}, "name": "pay"}'], delay=0.001)
    usual = '<|python_tag|>{"name": "pay", "parameters": {"amount": 5}}'
    run = await play([free, usual], format="llama", tools=[PAY], text=JSON)
    assert run.calls == PAID and run.grammars[1]["type"] == "tags_with_separator"


@pytest.mark.parametrize(("thinking", "start"), [("opens", "Hm."), ("may", "<think>Hm.")])
async def test_the_marker_that_ends_thinking_is_data_inside_an_argument(play, thinking, start):
    call = "<tool_call><function=echo><parameter=text>a</think>b</parameter></function></tool_call>"
    tools = [ECHO | {"strict": True}]
    run = await play([start + call], thinking=thinking, format="nemotron", tools=tools)
    assert json.loads(run.calls[0][1]) == {"text": "a</think>b"}
