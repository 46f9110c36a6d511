import json

import pytest

from orchestrator.parsing import ParsedCall, Parser, Prose, parse

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
F = ParsedCall("f", '{"a": 1}', True)
TOOLS = [{"name": "f", "parameters": {"type": "object"}}]


def parsed(output, format="qwen", tools=TOOLS, **settings):
    """Reasoning, text and calls, which must be the same whole and a character at a time."""
    whole = parse(output, format, tools, **settings)
    assert parse(list(output), format, tools, **settings) == whole
    return whole.reasoning, whole.text, whole.calls


def outcome(output, format="qwen", **settings):
    return [(call.name, call.complete) for call in parsed(output, format, **settings)[2]]


# Holding back


def test_held_text_is_released_when_it_diverges():
    parser = Parser("qwen")
    assert parser.feed("a <") == [("text", "a ")]
    assert parser.feed("b") == [("text", "<b")]


def test_held_text_is_released_when_the_output_ends():
    parser = Parser("qwen")
    assert parser.feed("a <tool_") == [("text", "a ")]
    assert parser.close("stop") == [("text", "<tool_")]


def test_a_word_that_starts_like_a_dsml_tag_is_text():
    assert parse(["<｜DSML｜invoke", "r"], "deepseek_v4").text == "<｜DSML｜invoker"


def test_prose_before_a_call_in_the_same_chunk_is_kept():
    assert Parser("qwen").feed("Looking." + CALL) == [("text", "Looking.")]


def test_an_answer_in_json_streams_where_calls_have_no_marker():
    assert Parser("llama", TOOLS).feed('{"depth": 4') == [("text", '{"depth": 4')]
    assert Parser("json", TOOLS).feed('{"name": "Ada", ') == [("text", '{"name": "Ada", ')]


@pytest.mark.parametrize("format", ["harmony", "inkling"])
def test_prose_without_a_header_streams_as_text(format):
    pieces = Parser(format).feed("Hello there")
    assert "".join(text for _, text in pieces) == "Hello there"


# Reasoning


def test_a_call_ends_reasoning_that_was_never_closed():
    assert parsed("Hm.\n" + CALL, thinking=True) == ("Hm.", "", [F])


def test_a_call_drafted_in_reasoning_is_reasoning_and_does_not_run():
    output = f"Maybe {CALL} or not.</think>{CALL}"
    assert parsed(output, thinking=True) == (f"Maybe {CALL} or not.", "", [F])


def test_output_is_held_from_a_call_in_reasoning_until_it_is_known_to_be_a_draft():
    parser = Parser("qwen", thinking=True)
    assert parser.feed(f"Maybe{CALL} no") == [("reasoning", "Maybe")]
    assert parser.feed("</think>") == [("reasoning", f"{CALL} no")]


def test_a_half_written_draft_does_not_swallow_the_answer():
    draft = 'Like <tool_call>{"name": "f", and so on'
    assert parsed(draft + "</think>No.", thinking=True) == (draft, "No.", [])


def test_a_draft_followed_by_reasoning_that_is_cut_stays_reasoning():
    output = f"Maybe {CALL} but then"
    assert parsed(output, thinking=True, finish="length") == (output, "", [])


def test_a_draft_does_not_run_when_the_end_of_reasoning_is_a_stop_sequence():
    parser = Parser("qwen", thinking=True, end_markers=["</think>"])
    pieces = parser.feed(CALL + "</think>") + parser.close("stop")
    assert (pieces, parser.calls) == ([("reasoning", CALL)], [])


def test_reasoning_goes_on_streaming_after_it_mentions_the_call_marker():
    parser = Parser("qwen", thinking=True)
    pieces = parser.feed("Use <tool_call> tags")
    assert "".join(text for _, text in pieces) == "Use <tool_call> tags"
    assert parser.thinking


def test_the_end_of_reasoning_inside_a_value_is_data():
    output = '<tool_call>{"name": "f", "arguments": {"a": "</think>"}}</tool_call>'
    assert parsed(output, thinking=True) == ("", "", [ParsedCall("f", '{"a": "</think>"}', True)])


def test_one_chunk_may_hold_the_end_of_reasoning_and_two_calls():
    assert parsed(f"so.\n</think>\n\n{CALL}\n{CALL}", thinking=True) == ("so.", "", [F, F])


def test_reasoning_markers_in_the_middle_of_an_answer_are_text():
    assert parsed("Write <think> and </think>.") == ("", "Write <think> and </think>.", [])


def test_an_opening_marker_that_repeats_the_prompt_is_dropped():
    assert parsed("<think>Hm.</think>Yes.", thinking=True) == ("Hm.", "Yes.", [])


@pytest.mark.parametrize(
    ("format", "output"), [("mistral", "<think>a</think>b"), ("kimik2", "◁think▷a◁/think▷b")]
)
def test_older_reasoning_markers_are_read(format, output):
    assert parsed(output, format) == ("a", "b", [])


# Calls


def test_a_call_without_arguments_has_an_empty_object_and_the_next_is_read():
    output = '<tool_call>{"name": "g"}</tool_call>' + CALL
    assert parsed(output)[2] == [ParsedCall("g", "{}", True), F]


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_a_call_cut_short_stays_unfinished_and_unrepaired(finish):
    output = CALL + '<tool_call>{"name": "pay", "arguments": {"amount": 12'
    assert parsed(output, finish=finish)[2] == [F, ParsedCall("pay", '{"amount": 12', False)]


def test_a_broken_call_leaves_its_neighbours_whole():
    broken = '<tool_call>{"name": "g", "arguments": {"a": </tool_call>'
    assert outcome(CALL + broken + CALL) == [("f", True), ("g", False), ("f", True)]


def test_envelope_keys_come_in_any_order_and_only_top_level_keys_count():
    output = '<tool_call>{"arguments": {"name":  "x"}, "name": "f"}</tool_call>'
    assert parsed(output)[2] == [ParsedCall("f", '{"name":  "x"}', True)]


@pytest.mark.parametrize("value", ["null", "[]", '"{\\"a\\": 1}"', "12", "1" + "0" * 40])
@pytest.mark.parametrize(
    ("format", "template"),
    [
        ("qwen", '<tool_call>{"name": "f", "arguments": %s}</tool_call>'),
        ("mistral", "[TOOL_CALLS]f[ARGS]%s"),
        ("harmony", " to=functions.f<|channel|>commentary<|message|>%s"),
    ],
)
def test_arguments_may_be_any_json_value(format, template, value):
    assert parsed(template % value, format)[2] == [ParsedCall("f", value, True)]


@pytest.mark.parametrize(
    "value",
    ["NaN", "-Infinity", "1e999", '"\\ud800"', '"\ud800"', "[" * 200 + "]" * 200, "'a'", ""],
)
def test_what_strict_json_refuses_is_not_complete(value):
    output = '<tool_call>{"name": "f", "arguments": {"a": %s}}</tool_call>'.replace("%s", value)
    assert outcome(output) == [("f", False)]


@pytest.mark.parametrize(
    ("format", "output"),
    [
        ("qwen", '<tool_call>{"name": "f", "arguments": {}}'),
        ("qwen", '<tool_call>{"name": "f", "arguments": {}</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "arguments": }</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "arguments": {}]</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "arguments": {}}, "b": 2}</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "name": "g"}</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "arguments": {}, "parameters": {"a": 1}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "path": "/tmp"}</tool_call>'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": 1}, "b": 2}'),
        ("mistral", '[TOOL_CALLS][{"name": "f"}'),
        ("glm47", "<tool_call>f<arg_key>a</arg_key></tool_call>"),
        ("glm47", "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value>y</tool_call>"),
        (
            "qwen_xml",
            "<tool_call><function=f><parameter=a>1</parameter><parameter=a>2</parameter></function>",
        ),
        ("minimax_m3", '§<tool_call>§<invoke name="f">§<a>1§</b>§</invoke>'),
        (
            "minimax_m3",
            '§<tool_call>§<invoke name="f">' + "§<a>" * 999 + "§</a>" * 999 + "§</invoke>",
        ),
        ("pythonic", "[f(1)]"),
        ("pythonic", "[f(a=1 2)]"),
        ("pythonic", "[f(a=open('x'))]"),
        ("gemma4", "<|tool_call>call:f{a:Oslo}<tool_call|>"),
    ],
    ids=lambda value: value[:60],
)
def test_a_doubtful_call_is_not_complete(format, output):
    assert outcome(output.replace("§", "]<]minimax[>["), format) == [("f", False)]


@pytest.mark.parametrize(
    ("format", "output"),
    [
        ("qwen", "Use <tool_call> and </tool_call> tags."),
        ("qwen", '<tool_call>{"arguments": {}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "unfini'),
        ("qwen_xml", "<tool_call>\nno function\n</tool_call>"),
        ("glm47", "A <tool_call> tag starts a call.\nSee?"),
        ("mistral", "The [TOOL_CALLS] token comes first."),
        ("llama", "<|python_tag|>print(1)"),
        ("json", '{"name": "not_offered", "arguments": {}}'),
        ("json", '{"name": "f", "arguments": {}} is what I would send.'),
        ("json", 'I would send {"name": "f", "arguments": {}}'),
        ("pythonic", "[f(a=1), not_offered()]"),
    ],
)
def test_markup_that_is_no_call_is_text_in_full(format, output):
    assert parsed(output, format) == ("", output, [])


def test_a_marked_call_is_a_call_even_if_its_tool_was_not_offered():
    assert outcome(CALL, tools=[]) == [("f", True)]


def test_a_harmony_call_without_its_stop_token_needs_a_clean_stop():
    output = "<|channel|>commentary to=functions.f<|message|>{}"
    assert outcome(output, "harmony") == [("f", True)]
    assert outcome(output, "harmony", finish="length") == [("f", False)]


def test_python_literals_are_rewritten_as_json():
    output = r"""[f(a=(1, (2), ()), b={'k': None,}, c=-.5, d='''it's\n''', e='\x41\d', g=1_000)]"""
    (call,) = parsed(output, "pythonic")[2]
    expected = {"a": [1, 2, []], "b": {"k": None}, "c": -0.5, "d": "it's\n", "e": "A\\d", "g": 1000}
    assert json.loads(call.arguments) == expected


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "5", 5),
        ({"type": "string"}, "02134", "02134"),
        ({"type": "string"}, "null", "null"),
        ({"$ref": "#/$defs/thing"}, '{"a":1}', {"a": 1}),
        ({"$ref": "#/$defs/loop"}, "5", "5"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer"}, "9" * 30, int("9" * 30)),
        ({}, "5", 5),
        ({}, '"quoted"', '"quoted"'),
        ({"type": 7, "anyOf": "x", "$ref": []}, "x", "x"),
    ],
)
def test_the_schema_decides_the_type_of_a_tagged_value(schema, raw, value):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "string"}]}
    parameters = {"properties": {"a": schema}, "$defs": {"thing": {"type": "object"}, "loop": loop}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    output = f"<tool_call><function=f><parameter=a>\n{raw}\n</parameter></function></tool_call>"
    (call,) = parsed(output, "qwen_xml", tools)[2]
    assert repr(json.loads(call.arguments)) == repr({"a": value})


# Whitespace


def test_whitespace_around_calls_is_never_text():
    assert parsed(f"\n\n{CALL}\n{CALL}\n") == ("", "", [F, F])
    assert parsed(f"Look.{CALL}\n{CALL}\n")[1] == "Look."


def test_words_that_a_call_separates_are_not_glued():
    assert parsed(f"before{CALL}\nafter")[1] == "before\nafter"


def test_reasoning_is_trimmed_at_both_ends():
    assert parsed("<think>\n a \n b \n</think>\n\nc")[:2] == ("a \n b", "c")


def test_whitespace_in_text_is_not_held():
    prose = Prose()
    pieces = [prose.push("text", text) for text in (" ", " a ", "\n")]
    assert pieces == [[], [("text", "a ")], [("text", "\n")]]


# Ends


@pytest.mark.parametrize(
    ("output", "text", "ended_by"),
    [
        ("Hi<|im_end|>", "Hi", "<|im_end|>"),
        ("Hi STOP", "Hi ", "STOP"),
        ("STOP is <|im_end|>.", "STOP is <|im_end|>.", None),
        ("Hi STO", "Hi STO", None),
    ],
)
def test_an_end_marker_is_dropped_only_at_the_very_end(output, text, ended_by):
    parser = Parser("qwen", end_markers=["STOP"])
    pieces = [piece for character in output for piece in parser.feed(character)]
    pieces += parser.close("stop")
    assert ("".join(text for _, text in pieces), parser.ended_by) == (text, ended_by)


def test_ordinary_prose_passes_and_a_possible_marker_does_not():
    parser = Parser("mistral")
    assert parser.passes("First") is None
    parser.feed("First")
    assert parser.passes(" a < b and c[0], <b>bold</b> ") == "text"
    assert [parser.passes(text) for text in ("a [TOOL", "a </s>", "")] == [None] * 3


def test_a_closed_parser_refuses_more():
    parser = Parser("qwen")
    parser.close("stop")
    with pytest.raises(ValueError, match="closed"):
        parser.feed("more")
