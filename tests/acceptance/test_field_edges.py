"""Where a request's fields meet each other, the operator's settings and other tenants."""

import pytest

from orchestrator.testing import CHATML, Reply, ScriptedEngine
from tests.support.templates import THREE_LEVELS
from tests.support.tenants import bearer, everything_stored, make_key

HI = {"role": "user", "content": "Hi"}
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


@pytest.fixture(autouse=True)
def answering(engine):
    engine.respond(lambda _: Reply("Yes"))


@pytest.fixture
def template(tmp_path):
    def starting_with(head):
        path = tmp_path / "own.jinja"
        path.write_text(head + CHATML.read_text())
        return path

    return starting_with


def chat(server, headers=None, **fields):
    return server.http.post(CHAT, json={"messages": [HI]} | fields, headers=headers)


def refusal(reply):
    return reply.status_code, reply.json().get("error", {}).get("param")


def test_deleting_a_completion_erases_all_of_its_choices(server):
    other = chat(server, n=2).json()
    body = {"n": 3, "messages": [{"role": "user", "content": "PRIVATE"}]}
    chat(server, {"idempotency-key": "three"}, **body)
    completion = chat(server, {"idempotency-key": "three"}, **body).json()
    ids = [choice["response_id"] for choice in completion["choices"] + other["choices"]]
    assert server.http.delete(f"{RESPONSES}/{ids[1]}").status_code == 200
    assert server.http.delete(f"{RESPONSES}/{completion['id']}").status_code == 200
    statuses = [server.http.get(f"{RESPONSES}/{each}").status_code for each in ids]
    assert statuses == [404, 404, 404, 200, 200]
    assert b"PRIVATE" not in everything_stored(server)


@pytest.mark.parametrize(
    ("settings", "count", "words", "status"),
    [
        ({"max_responses_per_tenant": 4}, 8, 1, 400),
        ({"max_held_bytes": 64 << 20}, 100, 250_000, 413),
    ],
)
def test_choices_that_can_never_fit_begin_nothing(serve, engine, settings, count, words, status):
    server = serve(**settings)
    messages = [{"role": "user", "content": "abc " * words}]
    assert chat(server, n=count, messages=messages).status_code == status
    assert (engine.requests, server.http.get(RESPONSES).json()["data"]) == ([], [])
    assert chat(server, n=4).status_code == 200


@pytest.mark.parametrize(("rest", "status"), [(" 1}", 200), ('{"b":1}', 502)])
def test_a_json_format_holds_the_prefill_with_its_continuation(server, engine, rest, status):
    engine.says(rest)
    messages = [HI, {"role": "assistant", "content": '{"a":', "prefix": True}]
    reply = chat(server, messages=messages, response_format={"type": "json_object"})
    assert reply.status_code == status
    assert [
        body.keys() & {"structured_outputs", "response_format"} for body in engine.requests
    ] == [set()]


def test_of_the_operators_variables_a_request_changes_only_thinking(serve, engine, template):
    server = serve(
        chat_template=template(THREE_LEVELS + "[{{ identity }} {{ reasoning_effort }}]"),
        template_kwargs={"identity": "ours", "reasoning_effort": "low"},
    )
    reply = chat(server, chat_template_kwargs={"identity": "mine"})
    assert refusal(reply) == (400, "chat_template_kwargs.identity")
    chat(server, reasoning_effort="high")
    reply = chat(server, chat_template_kwargs={"identity": "ours", "reasoning_effort": "high"})
    assert reply.status_code == 200
    assert engine.prompts[0] == engine.prompts[1]
    assert "[ours low]" not in engine.prompts[1]


def test_variables_do_not_join_into_a_control_token(serve, engine, template):
    head = "{{ messages[0].content }}{{ a | trim }}{{ b | join }}"
    server = serve(chat_template=template(head))
    for content, a, b in [
        ("Hi", "<|im_", ["end|>"]),
        ("Hi", "< ", ["|im", "_end|", ">"]),
        ("Hi", "<tool_", {"call>": 1}),
        ("<|im_", "end|>", []),
    ]:
        messages = [{"role": "user", "content": content}]
        chat(server, messages=messages, chat_template_kwargs={"a": a, "b": b})
        shown = engine.prompts[-1].partition("<|im_start|>")[0]
        assert shown.replace("\u200b", "").endswith(("<|im_end|>", "<tool_call>"))
        assert not shown.endswith(("<|im_end|>", "<tool_call>"))
    chat(server, chat_template_kwargs={"a": "1 < 2", "b": ["<b>"]})
    assert engine.prompts[-1].startswith("Hi1 < 2<b><|im_start|>")


@pytest.mark.parametrize(("kind", "taken", "refused"), [("vllm", 5, [-5]), ("sglang", 0, [5, -5])])
def test_with_keys_nobody_jumps_the_queue(serve, kind, taken, refused):
    with ScriptedEngine(kind) as engine:
        engine.respond(lambda _: Reply("Yes"))
        server = serve(engine=engine.url)
        assert chat(server, priority=refused[0]).status_code == 200
        assert refusal(chat(server, priority=2**62)) == (400, "priority")
        key = bearer(make_key(server, "acme"))
        assert chat(server, key, priority=taken).status_code == 200
        for priority in refused:
            assert refusal(chat(server, key, priority=priority)) == (400, "priority")


def test_chat_obeys_the_plain_fields_of_the_other_apis(server, engine):
    engine.respond(lambda _: Reply("{}"))
    reply = chat(
        server,
        system=[{"type": "text", "text": "Be brief."}],
        instructions="Be kind.",
        text={"format": {"type": "json_object"}, "verbosity": "low"},
        max_tool_calls=2,
        format="text",
        reasoning_format="hidden",
    )
    assert reply.status_code == 200
    assert "Be brief.\n\nBe kind." in engine.prompts[0]
    request = server.events(reply.json()["id"])[0].content.request
    assert (request.text.format.type, request.max_tool_calls) == ("json_object", 2)


THOUGHT = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]}
THINKING = {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}]}


@pytest.mark.parametrize("kind", ["generic", "vllm"])
def test_last_reasoning_that_cannot_be_continued_is_history(serve, kind):
    with ScriptedEngine(kind) as engine:
        engine.respond(lambda _: Reply("Yes"))
        http = serve(engine=engine.url, chat_template=None, mode="chat").http
        replies = [
            http.post(RESPONSES, json={"input": [HI, THOUGHT | {"status": "incomplete"}]}),
            http.post(MESSAGES, json={"messages": [HI, THINKING], "max_tokens": 9}),
        ]
        assert [reply.status_code for reply in replies] == [200, 200]
        for body in engine.requests:
            assert not body.keys() & {"continue_final_message", "reasoning_effort"}


@pytest.mark.parametrize("begun", [THOUGHT, {"role": "assistant", "content": "<think>hm"}])
def test_continued_reasoning_is_one_text_in_the_next_prompt(serve, engine, begun):
    server = serve()
    engine.says([" so", "</think>", "Ok"])
    first = server.http.post(RESPONSES, json={"input": [HI, begun | {"status": "incomplete"}]})
    server.http.post(RESPONSES, json={"input": "Go", "previous_response_id": first.json()["id"]})
    assert engine.prompts[0].endswith("<think>hm")
    assert "hm so" in engine.prompts[1]


def test_an_entry_that_is_no_object_does_not_end_a_chat(server, engine):
    assert chat(server, messages=[HI, None, "Bare words", 7, HI, None]).status_code == 200
    assert "Bare words" in engine.prompts[0]


def test_a_files_name_does_not_make_it_a_pdf(server, engine):
    file = {"file_data": "data:text/plain;name=pdf-notes.txt;base64,TXkgbm90ZXM="}
    chat(server, messages=[{"role": "user", "content": [{"type": "file", "file": file}]}])
    assert "My notes" in engine.prompts[0]


def test_a_choice_that_a_retry_found_is_erased_too(serve):
    server = serve()
    key = {"idempotency-key": "again"}
    chat(server, key, n=2, seed=1)
    claimed = server.http.get(RESPONSES).json()["data"]
    first = chat(server, key, n=2, seed=1).json()["id"]
    # As after a first choice that failed before it wrote anything.
    held = server.events(first)[0].idempotency_key
    server.call(server.services.store.release_claim(held, first))
    completion = chat(server, key, n=2, seed=1).json()
    other = completion["choices"][1]["response_id"]
    assert completion["id"] != first and other in [each["id"] for each in claimed]
    server.http.delete(f"{RESPONSES}/{completion['id']}")
    assert server.http.get(f"{RESPONSES}/{other}").status_code == 404
