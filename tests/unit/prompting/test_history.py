import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.core.toolbox import Toolbox
from orchestrator.prompting.history import Transcript
from tests.support.generating import request_of, said

IMAGE = "data:image/png;base64,AAAA"


def ours(prefix, generation, position=0):
    return f"{prefix}_{'a' * 32}{generation:04x}{position:04x}"


def call(call_id, name="f", arguments="{}", **more):
    return {
        "type": "function_call",
        "call_id": call_id,
        "name": name,
        "arguments": arguments,
    } | more


def output(call_id, text):
    return {"type": "function_call_output", "call_id": call_id, "output": text}


def served(name, **more):
    return {"type": "mcp_call", "server_label": "s", "name": name, "arguments": "{}"} | more


def thought(text, **more):
    return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]} | more


def transcript(items, images=None, summarising=False, **fields):
    request = request_of(items, **fields)
    toolbox = Toolbox(request, request.input, {})
    return Transcript(request, request.input, toolbox, images=images, summarising=summarising)


def outline(items, dropped=0, **fields):
    """Each message as its role's initial, its text and the names that it calls."""
    return [
        " ".join(
            [m["role"][0] + ":" + m["content"]]
            + [c["function"]["name"] + "()" for c in m.get("tool_calls", [])]
        )
        for m in transcript(items, **fields).messages(dropped)
    ]


def test_reasoning_text_and_calls_are_one_turn_with_results_in_call_order():
    items = [said("user", "Go"), thought("Hm"), said("assistant", "On it.\n")]
    items += [call("a", "f"), call("b", "g"), output("b", "B"), output("a", "A")]
    assert outline(items) == ["u:Go", "a:On it. f() g()", "t:A", "t:B"]
    _, turn, first, second = transcript(items).messages()
    assert turn["reasoning_content"] == "Hm"
    ids = [c["id"] for c in turn["tool_calls"]]
    assert ids == [first["tool_call_id"], second["tool_call_id"]]
    assert len(set(ids)) == 2 and all(len(i) == 9 and i.isalnum() for i in ids)


def test_server_calls_of_two_generations_are_two_turns():
    slots = [("f", 1, 0), ("g", 1, 1), ("h", 2, 0)]
    items = [served(name, id=ours("mcp", *slot), output=name) for name, *slot in slots]
    assert outline(items) == ["a: f() g()", "t:f", "t:g", "a: h()", "t:h"]


def test_a_mixed_batch_is_rendered_in_the_order_that_the_model_wrote_it():
    items = [served("g", id=ours("mcp", 1, 1), output="G"), call("a", id=ours("fc", 1, 0))]
    assert outline([*items, output("a", "F")]) == ["a: f() g()", "t:F", "t:G"]


def test_items_without_our_ids_start_a_new_turn_after_a_result():
    items = [call("a"), output("a", "1"), call("a", "g"), output("a", "2"), said("assistant", "Ok")]
    assert outline(items) == ["a: f()", "t:1", "a: g()", "t:2", "a:Ok"]


@pytest.mark.parametrize(
    ("arguments", "rendered"),
    [
        ('{"city":', "{}"),
        ("", "{}"),
        ("[1]", "{}"),
        ('"{\\"a\\":1}"', '{"a":1}'),
        ('{"a": 1}',) * 2,
    ],
)
def test_arguments_are_always_an_object(arguments, rendered):
    turn = transcript([call("a", arguments=arguments)]).messages()[0]
    assert turn["tool_calls"][0]["function"]["arguments"] == rendered


def test_refused_abandoned_and_listing_items_enter_no_prompt():
    items = [
        {"type": "mcp_list_tools", "server_label": "s"},
        said("user", "Go"),
        said("assistant", "Half") | {"abandoned": True},
        thought("Half", abandoned=True),
        served("f", status="incomplete", error="cut"),
    ]
    assert outline(items) == ["u:Go"]


def test_a_call_without_a_result_and_a_result_without_a_call_both_render():
    lines = outline([call("a"), said("user", "Never mind"), output("zzz", "Late")])
    assert lines[1].startswith("t:Not run") and lines[2] == "u:Never mind"
    assert lines[3].startswith("u:") and lines[3].endswith("Late")


ASKED = served("pay", type="mcp_approval_request", id=ours("mcpr", 1))


def answer(approve, **more):
    kind = "mcp_approval_response"
    return {"type": kind, "approval_request_id": ASKED["id"], "approve": approve} | more


def test_an_approved_call_is_one_call_with_its_result():
    ran = served("pay", id=ours("mcp", 0), approval_request_id=ASKED["id"], output="paid")
    assert outline([ASKED, answer(True), ran]) == ["a: pay()", "t:paid"]


def test_a_denied_or_unanswered_call_is_rendered_as_not_run():
    assert outline([ASKED, answer(False, reason="Too dear")])[1].endswith("call. Too dear")
    assert "not been approved" in outline([ASKED, said("user", "Hi")])[1]


def test_custom_namespaced_and_search_calls_use_the_names_that_the_model_saw():
    found = {"type": "namespace", "name": "docs", "tools": [{"type": "function", "name": "find"}]}
    items = [
        {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "docs"}},
        {"type": "tool_search_output", "call_id": "s", "tools": [found]},
        call("a", "find", namespace="docs"),
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "x"},
    ]
    assert outline(items)[:3] == [
        "a: tool_search()",
        "t:These tools can now be called: docs__find",
        "a: docs__find() patch()",
    ]
    patch = transcript(items).messages()[2]["tool_calls"][1]
    assert patch["function"]["arguments"] == '{"input":"x"}'


def test_reasoning_falls_back_on_its_summary_and_can_be_limited_to_the_current_turn():
    old = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Old"}]}
    items = [old, said("assistant", "A"), said("user", "B"), thought("New"), call("a")]

    def thoughts(**fields):
        messages = transcript(items, **fields).messages()
        return [m["reasoning_content"] for m in messages if "reasoning_content" in m]

    assert thoughts() == ["Old", "New"]
    assert thoughts(reasoning={"context": "current_turn"}) == ["New"]


def test_the_billing_header_is_left_out():
    header = "x-anthropic-billing-header: cch=123;"
    system = said("system", header)
    system["content"].append({"type": "input_text", "text": "Be brief."})
    assert outline([system], instructions=f"{header}\nRules") == ["s:Rules", "s:Be brief."]


COMPACTION = {"type": "compaction", "encrypted_content": "", "summary": "So far"}


def test_a_summary_replaces_all_but_the_instructions_and_the_request_in_hand():
    past = [said("developer", "D"), said("user", "1"), said("assistant", "A")]
    lines = outline([*past, said("user", "2"), said("user", "3"), COMPACTION])
    assert lines[:-1] == ["d:D", "u:2", "u:3"] and "So far" in lines[-1]
    looping = [*past, said("user", "2"), said("user", "3"), served("f", output="F"), COMPACTION]
    assert outline(looping)[:-1] == ["d:D", "u:3"]
    assert outline([*looping, served("f", output="F"), COMPACTION]) == outline(looping)


def test_the_answers_schema_is_told_except_when_summarising():
    text = {"format": {"type": "json_schema", "schema": {"title": "Wanted"}}}
    assert '{"title":"Wanted"}' in outline([said("user", "Hi")], text=text)[0]
    lines = outline([said("user", "Hi")], text=text, summarising=True)
    assert lines[0] == "u:Hi" and lines[1].startswith("u:Summarise")


def test_the_oldest_turns_are_dropped_whole():
    items = [
        said("user", "1"),
        served("f", output="F"),
        said("assistant", "A"),
        said("system", "S"),
    ]
    items += [said("user", "2"), served("g", id=ours("mcp", 1), output="G")]
    items += [served("h", id=ours("mcp", 2), output="H")]
    assert outline(items, 1) == ["s:S", "u:2", "a: g()", "t:G", "a: h()", "t:H"]
    assert outline(items, 2) == outline(items, 99) == ["s:S", "u:2", "a: h()", "t:H"]


def test_a_tools_image_is_shown_only_to_a_model_known_to_take_images():
    items = [served("f", output="Here", images=[IMAGE])]
    assert "left out" in outline(items)[1]
    seeing = transcript(items, images=True)
    assert seeing.messages()[-1]["content"][1]["image_url"] == {"url": IMAGE}
    assert seeing.has_images


ITEMS = st.sampled_from(
    [
        *(said(role, "x") for role in ("user", "assistant", "system")),
        *(call("a"), call("b", id=ours("fc", 1)), output("a", "A"), output("b", "B")),
        *(served("f", output="F"), served("g", id=ours("mcp", 2)), thought("Hm")),
        *(ASKED, answer(True), answer(False), COMPACTION),
    ]
)


@given(st.lists(ITEMS, max_size=12), st.integers(0, 3))
def test_whatever_the_history_each_call_is_followed_by_its_one_result(items, dropped):
    due = []
    for message in transcript(items).messages(dropped):
        if message["role"] == "tool":
            assert message["tool_call_id"] == due.pop(0)
        else:
            assert not due
            due = [c["id"] for c in message.get("tool_calls", [])]
    assert not due
