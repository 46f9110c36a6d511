"""History is never fatal: what we cannot use is left out, or becomes a note to the model."""

import base64
import copy
import json
import random

import pytest

from orchestrator.api.table import items as table
from orchestrator.api.table.row import Fate
from tests.support.clients import PIXEL, mcp_servers
from tests.support.generating import function
from tests.support.mcp_server import PNG
from tests.support.sdk_items import example, kinds_in

HI = {"role": "user", "content": "Hi"}
HELLO = {"role": "assistant", "content": "Hello."}
MORE = {"role": "user", "content": "More"}
PATHS = {"responses": "responses", "chat": "chat/completions", "messages": "messages"}
GONE = "0" * 32 + "00010000"


def post(server, api, history, **fields):
    body = {"input": history} if api == "responses" else {"messages": history, "max_tokens": 50}
    return server.http.post(f"/v1/{PATHS[api]}", json=body | fields)


@pytest.fixture
def shown(server, engine):
    def prompt(api, history, **fields):
        engine.says("Fine.")
        reply = post(server, api, history, **fields)
        assert reply.status_code == 200, (history, reply.text)
        return engine.prompts[-1]

    return prompt


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def in_order(prompt, *texts):
    places = [prompt.index(text) for text in texts]
    return places == sorted(places)


@pytest.mark.parametrize(
    ("api", "section", "wrap"),
    [
        ("responses", "RESPONSES_ITEMS", lambda item: [item]),
        ("responses", "RESPONSES_PARTS", lambda part: [user(part)]),
        ("chat", "CHAT_PARTS", lambda part: [user(part)]),
        ("messages", "MESSAGES_BLOCKS", lambda block: [assistant(block)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_type_of_the_sdks_meets_the_fate_in_the_table(shown, api, section, wrap):
    plain = shown(api, [HI, HELLO, MORE])
    values = {value["type"]: value for value in map(example, kinds_in(section))}
    values.pop("mcp_approval_response", None)  # one that we did not ask for is refused
    for kind, value in values.items():
        prompt = shown(api, [HI, HELLO, *wrap(value), MORE])
        fate = getattr(table, section)[kind].fate
        if fate is Fate.IGNORED:
            assert prompt == plain, kind
        elif fate is Fate.NOTED:
            assert f"of type '{kind}' was left out" in prompt
        else:
            assert "does not know" not in prompt and "it is damaged" not in prompt, kind
            assert fate is Fate.OBEYED or prompt != plain, kind


@pytest.mark.parametrize(
    ("item", "said"),
    [
        ({"type": "agent_message", "author": "scout", "content": "Found it."}, "Found it."),
        ({"type": "hologram", "rays": 3}, "An item of type 'hologram' was left out"),
        ({"type": "function_call", "call_id": "a"}, "it is damaged"),
        ({"type": "item_reference", "id": f"msg_{GONE}"}, "it is not stored here"),
        ({"type": "mcp_call", "id": f"mcp_{GONE}", "name": "add"}, "it is not stored here"),
        ({"type": "compaction", "encrypted_content": "gAAAAB"}, "cannot decrypt it"),
        ({"type": "reasoning", "encrypted_content": "gAAAAB", "summary": None}, "Hi"),
        ({"type": "reasoning", "id": f"rs_{GONE}", "summary": []}, "Hi"),
        ({"type": "function_call_output", "call_id": 7, "output": {"rows": 3}}, '{"rows": 3}'),
        ({"role": "critic", "content": "Too long.", "status": "done", "id": 4}, "Too long."),
        (user({"type": "text", "text": "Chat's spelling."}), "Chat's spelling."),
        (user({"type": "input_image", "file_id": "file-1"}), "it is not stored here"),
        (user({"type": "input_image", "image_url": "a.png"}), "it could not be fetched"),
        (user({"type": "input_file", "file_url": "a.pdf"}), "it could not be fetched"),
    ],
    ids=range(14),
)
def test_an_odd_item_does_not_end_the_conversation(shown, item, said):
    prompt = shown("responses", [HI, item, HELLO, MORE])
    assert said in prompt and in_order(prompt, "Hi", "Hello.", "More") and "gAAAAB" not in prompt


def test_what_is_gone_does_not_hide_what_is_stored(server, shown):
    conversation = server.client.conversations.create(items=[{"role": "user", "content": "Kept."}])
    kept = server.client.conversations.items.list(conversation.id).data[0].id
    gone = [{"id": f"msg_{digit * 32}ffff0000"} for digit in "0f"]
    assert "Kept." in shown("responses", [*gone, {"id": kept}])


@pytest.mark.parametrize(
    "data", ["", "%%%", "AAAA", base64.b64encode(PNG[:-20]).decode()], ids=range(4)
)
def test_a_broken_image_in_history_is_a_note(shown, data):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    assert "An image was left out: it is damaged" in shown("chat", [user(image), HELLO, MORE])


def test_a_whole_image_in_history_stays_however_its_lines_are_wrapped(serve, engine):
    engine.says("A dot.")
    urls = [f"data:image/png;base64,{data}" for data in (PIXEL, f"{PIXEL[:9]}\n{PIXEL[9:]}")]
    images = [{"type": "image_url", "image_url": url} for url in urls]
    assert post(serve(), "chat", [user(*images), HELLO, MORE]).status_code == 200
    assert json.dumps(engine.requests[-1], default=vars).count(PIXEL[9:]) >= 2


@pytest.mark.parametrize("api", PATHS)
def test_what_the_user_has_just_written_is_refused_once(server, shown, api):
    sound = user({"type": "text", "text": "Listen:"}, {"type": "input_audio"})
    reply = post(server, api, [HI, HELLO, sound])
    assert reply.status_code == 400 and "[2].content[1]" in reply.text
    assert "'input_audio' was left out: it has no data" in shown(api, [HI, HELLO, sound, MORE])


def test_past_arguments_may_be_an_object_and_a_result_null(shown):
    def history(arguments, content):
        call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "a", "content": content}
        return [HI, {"role": "assistant", "tool_calls": [call]}, result]

    assert shown("chat", history({"n": 1}, None)) == shown("chat", history('{"n": 1}', ""))


@pytest.mark.parametrize("ids", [("call_0", "call_0"), ("", ""), (None, None), (1, 2)])
def test_results_find_their_calls_whatever_the_ids(shown, ids):
    def history(ids):
        calls = [{"id": i, "function": {"name": f"f{n}"}} for n, i in enumerate(ids)]
        results = [{"role": "tool", "tool_call_id": i, "content": n} for n, i in enumerate(ids)]
        return [HI, *[{"role": "assistant", "tool_calls": calls}, *results] * 2]

    assert shown("chat", history(ids)) == shown("chat", history(("a", "b")))


def test_the_retired_form_of_a_call_is_a_call(shown):
    called = {"name": "f", "arguments": "{}"}
    old = [{"role": "assistant", "function_call": called}, {"role": "function", "content": "3"}]
    new = [
        {"role": "assistant", "tool_calls": [{"id": "a", "function": called}]},
        {"role": "tool", "tool_call_id": "a", "content": "3"},
    ]
    assert shown("chat", [HI, *old]) == shown("chat", [HI, *new])


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize(
    "thought",
    [
        "<think>\nHm.\n</think>\n\n",
        '<details type="reasoning" done="true">\n<summary>Thought</summary>\nHm.\n</details>\n',
    ],
    ids=["tags", "details"],
)
def test_reasoning_inside_an_answer_is_read_as_reasoning(shown, engine, api, thought):
    apart = shown("chat", [HI, HELLO | {"reasoning_content": "Hm."}, MORE])
    assert shown(api, [HI, HELLO | {"content": f"{thought}Hello."}, MORE]) == apart
    # The engine's template may take tags apart too, so look at what it was sent.
    assert engine.requests[-1].get("messages") == engine.requests[-2].get("messages")


def test_anthropics_summary_stands_for_what_came_before(shown):
    summary = assistant({"type": "compaction", "content": "We greeted.", "signature": "x"})
    prompt = shown("messages", [HI, HELLO, MORE, summary, MORE])
    assert "We greeted." in prompt and "Hello." not in prompt


def test_a_system_message_can_be_for_one_turn(shown):
    hint = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    assert "Be brief." in shown("messages", [HI, hint])
    assert "Be brief." not in shown("messages", [HI, hint, HELLO, MORE])


def test_a_compaction_trigger_compacts(server, engine):
    engine.says("We greeted.")
    output = post(server, "responses", [HI, HELLO, {"type": "compaction_trigger"}]).json()["output"]
    assert [(item["type"], item["summary"]) for item in output] == [("compaction", "We greeted.")]


def test_a_withdrawn_tool_does_not_run_in_that_response_or_the_next(server, engine, tools, shown):
    pay = {"type": "mcp", "server_label": tools.spec["server_label"], "name": "pay"}
    change = {"remove": [pay], "add": [{"definition": function("sing")}]}
    update = {"type": "configuration_update", "tools": change, "reasoning": {"effort": "low"}}
    parent = {}
    for history in ([update, HI], [MORE]):
        engine.calls("pay", amount=5)
        engine.says("I cannot.")
        response = post(server, "responses", history, tools=[tools.spec], **parent).json()
        assert response["reasoning"]["effort"] == (None if parent else "low")
        assert '"sing"' in engine.prompts[-1] and tools.calls == []
        parent = {"previous_response_id": response["id"]}
        engine.reset()
    restore = {"type": "configuration_update", "tools": {"replace": [{"reference": pay}]}}
    prompt = shown("responses", [update, restore, HI], tools=[tools.spec])
    assert '"pay"' in prompt and '"sing"' not in prompt and '"add"' not in prompt


def test_messages_add_and_remove_tools(shown, tools):
    servers = mcp_servers(tools)
    pay = {"type": "mcp_tool_reference", "server_name": servers[0]["name"], "name": "pay"}
    sing = {"type": "tool_definition", "definition": {"name": "sing", "input_schema": {}}}
    changes = [{"type": "tool_removal", "tool": pay}, {"type": "tool_addition", "tool": sing}]
    prompt = shown("messages", [HI, {"role": "system", "content": changes}], mcp_servers=servers)
    assert '"sing"' in prompt and '"add"' in prompt and '"pay"' not in prompt


@pytest.mark.parametrize(
    "item",
    [
        {"type": "mcp_approval_response", "approval_request_id": f"mcpr_{GONE}", "approve": True},
        {"type": "mcp_approval_response", "approval_request_id": "a", "approve": "yes"},
        {"type": "configuration_update", "tools": {"disable": ["pay"]}},
    ],
)
def test_what_decides_which_tools_run_is_exact_or_refused(server, engine, item):
    assert post(server, "responses", [HI, item, MORE]).status_code in (400, 404)
    assert engine.requests == []


@pytest.mark.parametrize(
    ("api", "section", "wrap"),
    [
        ("responses", "RESPONSES_ITEMS", lambda values: values),
        ("responses", "RESPONSES_PARTS", lambda values: [user(*values)]),
        ("chat", "CHAT_ROLES", lambda values: values),
        ("chat", "CHAT_PARTS", lambda values: [user(*values), assistant(*values)]),
        ("messages", "MESSAGES_ROLES", lambda values: values),
        ("messages", "MESSAGES_BLOCKS", lambda values: [user(*values), assistant(*values)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_odd_value_in_any_field_is_fatal(shown, api, section, wrap):
    exact = ("mcp_approval", "additional_tools", "configuration_update", "tool_add", "tool_rem")
    kinds = [k for k in kinds_in(section) if not example(k).get("type", "").startswith(exact)]
    odd = [None, "", 0, 1.5, True, [], {}, [None], [[]], [{}], {"type": []}, [{"type": "x"}]]
    chance = random.Random(1)
    for _ in range(8):
        values = []
        for kind in chance.choices(kinds, k=40):
            value = copy.deepcopy(example(kind))
            field = chance.choice(sorted(kind.__annotations__.keys() - {"tool_changes"}))
            values.append(value | {field: chance.choice(odd)})
        assert "More" in shown(api, [HI, *wrap(values), MORE])


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_half_an_emoji_in_history_is_a_replacement_character(server, engine, start):
    engine.says("Fine.")
    body = json.dumps({"messages": [user("a\ud83d b\ude00 😀 \\ud83d"), HELLO, MORE]}).encode()
    assert server.http.post("/v1/chat/completions", content=start + body).status_code == 200
    assert "a\ufffd b\ufffd 😀 \\ud83d" in engine.prompts[0]


def test_a_function_may_be_declared_in_another_apis_spelling(shown):
    flat = {"name": "sing", "parameters": {"type": "object", "properties": {}}}
    nested = {"type": "function", "function": flat}
    usual = shown("chat", [HI], tools=[nested])
    assert shown("chat", [HI], tools=[{"function": flat}, {"type": "web_search"}]) == usual
    assert shown("chat", [HI], tools=[flat | {"type": "function"}]) == usual
    assert shown("responses", [HI], tools=[nested]) == usual and '"sing"' in usual


def test_an_image_in_an_earlier_system_message_is_a_note(serve, engine):
    engine.says("A dot.")
    image = {"type": "image_url", "image_url": f"data:image/png;base64,{PIXEL}"}
    assert post(serve(), "chat", [{"role": "system", "content": [image]}, HI]).status_code == 200
    assert "An image was left out" in engine.prompts[0]
