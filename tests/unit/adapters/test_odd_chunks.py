"""One odd part of a stream never costs the rest, and never lets a cut call through."""

import json

import pytest

from orchestrator.core.events import Usage
from orchestrator_adapters.ollama_reader import OllamaReader
from tests.support.streams import calls_of, cut_at_random, said, transcribe


def data(value):
    return value if isinstance(value, bytes) else b"data: %b\n\n" % json.dumps(value).encode()


def choice(**fields):
    return {"choices": [fields]}


def delta(**fields):
    return choice(delta=fields)


def call(name=None, arguments=None, **labels):
    return delta(tool_calls=[{**labels, "function": {"name": name, "arguments": arguments}}])


def read(*events, raw=False, finish="stop", top_logprobs=None):
    """Reasoning, text, calls and the ending, which must not depend on where the bytes are cut."""
    stream = b"".join(map(data, [*events, choice(finish_reason=finish), b"data: [DONE]\n\n"]))
    results = []
    for pieces in ([stream], stream.splitlines(keepends=True), cut_at_random(stream, 7)):
        output, ending = transcribe(pieces, raw, top_logprobs)
        text = said(output, "raw" if raw else "text")
        results.append((said(output, "reasoning"), text, calls_of(output), ending.finish))
    assert results.count(results[0]) == 3
    return results[0]


EMPTY = [
    *(None, "ping", 7, [], {}, {"type": "ping"}, {"message": "Loading"}, {"error": None}),
    *({"choices": value} for value in (None, [], [None], {}, "", 0, [[]], [{}, {}])),
    *(choice(delta=value) for value in (None, {}, [], "", 0, 5, True)),
    *(choice(finish_reason=value) for value in ("", "null", "None", False, {})),
    *(choice(logprobs=value) for value in (0, "x", [], [1], {"content": [None]}, {"tokens": 1})),
    *({"usage": value} for value in (0, "x", [], {"prompt_tokens": "many"})),
    *(delta(tool_calls=value) for value in (None, {}, "", [], [None], [{}], [{"index": 3}])),
    delta(content=[], reasoning={}, refusal=False, function_call=None),
    delta(content=[{"type": "image_url", "image_url": {"url": "x"}}]),
    choice(index=None, text=None),
    b": keep-alive\n\n",
    b"data: keep-alive\n\n",
    b"event: ping\ndata: 12:00\n\n",
    b"retry: 100\nid: 4\n\n",
    b"\n\n\n",
]


@pytest.mark.parametrize("odd", EMPTY, ids=repr)
def test_an_event_that_holds_no_output_changes_nothing(odd):
    assert read(odd, choice(text="a"), odd, choice(text="b"), raw=True) == ("", "ab", [], "stop")
    events = [
        delta(content="a"),
        odd,
        call("f", '{"n": 1', index=0),
        odd,
        call(None, "2}", index=0),
    ]
    assert read(odd, *events, top_logprobs=0) == ("", "a", [("f", '{"n": 12}')], "stop")
    assert read(*events[:-1], finish="length")[2:] == ([("f", '{"n": 1')], "length")


@pytest.mark.parametrize(
    ("event", "reasoning", "text"),
    [
        (delta(content=[{"type": "text", "text": "a"}, "b"]), "", "ab"),
        (delta(content={"type": "text", "text": "a"}), "", "a"),
        (delta(content=[{"type": "thinking", "thinking": [{"text": "r"}]}, "a"]), "r", "a"),
        (delta(content=0), "", "0"),
        (delta(reasoning="r", reasoning_content="r"), "r", ""),
        (delta(reasoning={"text": "r"}, content="a"), "r", "a"),
        (delta(thinking="r"), "r", ""),
        (choice(delta="a"), "", "a"),
        (choice(text="a"), "", "a"),
        (choice(message={"content": "a", "reasoning_content": "r"}), "r", "a"),
        ({"choices": {"delta": {"content": "a"}}}, "", "a"),
        (
            {"choices": [{"index": n, "delta": {"content": c}} for n, c in ["0a", "1x", "0b"]]},
            "",
            "ab",
        ),
        (choice(delta={"content": "a"}, logprobs="x") | {"usage": 1.5}, "", "a"),
    ],
    ids=repr,
)
def test_prose_is_taken_in_any_plain_shape(event, reasoning, text):
    assert read(event) == (reasoning, text, [], "stop")


def test_raw_text_is_taken_from_a_delta_or_from_parts():
    events = delta(content="a"), choice(text=[{"text": "b"}]), choice(text=0)
    assert read(*events, raw=True)[1] == "ab0"


def test_a_last_message_that_repeats_the_stream_is_not_said_twice():
    assert read(delta(content="a"), choice(message={"content": "a"}))[1] == "a"


A = '{"a":1}'
B = '{"b":2}'
FA = [("f", A)]
CALLS = {
    "arguments as an object": ([call("f", {"a": 1}, index=0)], FA),
    "labels of other types": ([call("f", "{", index="0", id=7), call(None, A[1:], index=0.0)], FA),
    "no list": ([delta(tool_calls={"function": {"name": "f", "arguments": A}})], FA),
    "no function": ([delta(tool_calls=[{"name": "f", "arguments": A}])], FA),
    "function_call": (
        [delta(function_call={"name": "f"}), delta(function_call={"arguments": A})],
        FA,
    ),
    "a number for a fragment": ([call("f", '{"a":'), call(None, 1), call(None, "}")], FA),
    "an index at first only": ([call("f", index=0, id="x"), call(None, A)], FA),
    "an index later only": ([call("f", id="x"), call(None, A, index=0)], FA),
    "an index that counts fragments": (
        [call("f", index=0, id="x"), call("", A, index=1, id="x")],
        FA,
    ),
    "a new id for each fragment": (
        [call("f", index=0, id="x"), call(None, A, index=0, id="y")],
        FA,
    ),
    "the name last": ([call(None, A, index=0, id="x"), call("f", index=0)], FA),
    "the name once more": ([call("f", A, index=0), call("f", "", index=0)], FA),
    "the call once more": ([call("f", A, index=0, id="x")] * 2, FA),
    "the name in parts": ([call("f", index=0), call("g", A, index=0)], [("fg", A)]),
    "no labels": ([call("f", A), call("g", B)], [*FA, ("g", B)]),
    "no labels, one tool": ([call("f", A), call("f"), call(None, B)], [*FA, ("f", B)]),
    "one id": ([call("f", A, index=0, id="x"), call("f", B, index=1, id="x")], [*FA, ("f", B)]),
    "one id and index": ([call(n, A, index=0, id="x") for n in "fg"], [*FA, ("g", A)]),
    "interleaved by id": (
        [call("f", id="x"), call("g", id="y"), call(None, A, id="x"), call(None, B, id="y")],
        [*FA, ("g", B)],
    ),
}


@pytest.mark.parametrize("case", CALLS)
def test_fragments_join_up_to_the_calls_that_were_made(case):
    events, calls = CALLS[case]
    assert read(*events)[2:] == (calls, "stop")


def test_arguments_that_come_as_an_object_keep_their_digits():
    arguments = '{"a":0.10000000000000000001,"b":100000000000000000000001,"c":"港"}'
    event = data(call("f", "HERE")).replace(b'"HERE"', arguments.encode())
    assert read(event)[2] == [("f", arguments)]


def passes_the_gate(name, arguments):
    try:
        json.loads(arguments, parse_constant=int)
    except ValueError:
        return False
    return bool(name)


@pytest.mark.parametrize(
    "events",
    [
        [call("f", {"a": "x"}, index=0, id="x"), call("f", {"a": "xy"}, index=0, id="x")],
        [call("f", "{}", index=0), call("f", A, index=0)],
        [call("f", A), call("f", A)],
        [call("f", '{"a":'), call("g", B)],
        [call("f", A, index=0), delta(tool_calls=[{"index": 1, "id": "y"}])],
        [call("f", A), delta(tool_calls=["g"])],
        [call("f", {"a": float("nan")})],
    ],
)
def test_calls_that_are_in_doubt_cost_no_text_and_do_not_pass(events):
    _, text, calls, _ = read(*events, delta(content="a"))
    assert text == "a"
    assert not all(passes_the_gate(*each) for each in calls)


@pytest.mark.parametrize(
    ("reasons", "finish"),
    [
        (["STOP", "eos_token", "end_turn", "function_call", {"type": "stop"}], "stop"),
        (["MAX_TOKENS", "model_length", {"type": "length"}], "length"),
        (["repetition", "never heard of", 3, ["stop"], True], "error"),
    ],
)
def test_only_a_finish_reason_that_is_known_to_be_clean_is_clean(reasons, finish):
    for reason in reasons:
        assert read(delta(content="a"), choice(finish_reason=reason))[1::2] == ("a", finish)


@pytest.mark.parametrize(
    "event",
    [
        {"object": "error", "message": "Lost"},
        b'event: error\ndata: {"message": "Lost"}\n\n',
        b"event: error\ndata: Lost\n\n",
        b'error: {"message": "Lost"}\n\n',
        choice(text={"tokens": [1]}),
        choice(text="\ud83d"),
    ],
)
def test_an_error_or_lost_output_is_not_hidden_by_a_later_stop(event):
    assert read(choice(text="a"), event, raw=True)[1::2] == ("a", "error")


@pytest.mark.parametrize(
    ("reports", "usage"),
    [
        (
            [{"prompt_tokens": "7", "completion_tokens": 2.0, "prompt_tokens_details": 0}],
            Usage(7, 2),
        ),
        ([{"input_tokens": 7, "output_tokens": 2}], Usage(7, 2)),
        ([{"prompt_tokens": 7}, {"completion_tokens": 2}, {}], Usage(7, 2)),
        ([{"prompt_tokens": -1, "completion_tokens": 10**30}], None),
    ],
)
def test_usage_is_what_can_be_believed_of_it(reports, usage):
    events = [choice(finish_reason="stop"), *({"usage": report} for report in reports)]
    assert transcribe(map(data, events), raw=True)[1].usage == usage


def test_a_log_probability_of_minus_infinity_is_kept():
    event = choice(text="a", logprobs={"tokens": ["a"], "token_logprobs": [float("-inf")]})
    (chunks,), _ = transcribe([data(event)], raw=True, top_logprobs=0)
    assert [(each.token, each.logprob) for each in chunks.logprobs] == [("a", -9999)]


def test_odd_lines_from_ollama_cost_nothing():
    lines = [
        {"message": {"content": [{"text": "a"}]}, "done": None, "logprobs": 0},
        None,
        {"message": {"tool_calls": [None, {"function": {"name": "f", "arguments": {"a": 1}}}]}},
        {"done": True, "done_reason": "stop", "prompt_eval_count": None, "eval_count": 2.0},
    ]
    reader = OllamaReader(0, ())
    output = reader.feed("".join(json.dumps(line) + "\n" for line in lines).encode())
    assert (said(output, "text"), calls_of(output)) == ("a", FA)
    assert (reader.ending.finish, reader.ending.usage) == ("stop", Usage(0, 2))
