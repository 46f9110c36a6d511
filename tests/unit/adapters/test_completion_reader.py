"""Reading an engine's stream: whatever its framing, and wherever its bytes are cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.core.events import Usage
from orchestrator_adapters.completion_reader import CompletionReader
from orchestrator_adapters.sse import LARGEST_EVENT
from tests.support.streams import calls_of, cut_at_random, said, transcribe

DONE = b"data: [DONE]\n\n"


def event(usage=None, **choice):
    value = {"choices": [choice] if choice else [], "usage": usage}
    return b"data: %b\n\n" % json.dumps(value, ensure_ascii=False).encode()


def calling(**call):
    return event(delta={"tool_calls": [call]})


STOP = event(finish_reason="stop")
FRAMINGS = [
    lambda data: data,
    lambda data: data.replace(b"\n", b"\r\n"),
    lambda data: data.replace(b"\n", b"\r"),
    lambda data: data.replace(b"data: ", b"data:", 1),
    lambda data: b": ping\n\n" + data,
    lambda data: b": ping\nevent: message\nid: 1\n" + data,
    lambda data: b"\xef\xbb\xbf" + data,
    lambda data: b"data:\n\n" + data,
    lambda data: data.replace(b'{"choices": ', b'{"choices":\ndata: ', 1),
]
TEXTS = st.text(max_size=5) | st.sampled_from(["\n\ndata: ", "data: [DONE]\n\n", "\r", "\u2028"])
DELTAS = st.tuples(st.sampled_from(["content", "reasoning", "reasoning_content"]), TEXTS)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(DELTAS, st.sampled_from(FRAMINGS))), st.booleans(), st.integers())
def test_chunks_survive_any_framing_and_any_cut(script, raw, seed):
    data, expected = b"", []
    for (key, text), frame in script:
        data += frame(event(text=text) if raw else event(delta={key: text}))
        channel = "raw" if raw else "text" if key == "content" else "reasoning"
        expected += [(channel, text)] if text else []
    data += STOP + DONE
    for pieces in ([data], cut_at_random(data, seed), [bytes([byte]) for byte in data]):
        output, ending = transcribe(pieces, raw)
        assert [(part.channel, text) for part in output for text in part.texts] == expected
        assert ending.finish == "stop"


@pytest.mark.parametrize(
    ("tail", "code", "words"),
    [
        (b"", "engine_error", "without a finish reason"),
        (DONE, "engine_error", "without a finish reason"),
        (DONE + STOP + DONE, "engine_error", "without a finish reason"),
        (STOP[:-1], "engine_error", "without a finish reason"),
        (event(finish_reason="content_filter") + DONE, "engine_error", "content_filter"),
        (event(finish_reason="abort") + STOP + DONE, "engine_error", "abort"),
        (b'data: {"error": "Out of memory"}\n\n' + STOP + DONE, "engine_error", "Out of memory"),
        (STOP + b'data: {"error": {"message": "Late"}}\n\n' + DONE, "engine_error", "Late"),
        (b'data: {"error": {"message": "Full", "code": 503}}\n\n', "engine_overloaded", "Full"),
        (b'data: {"error": "Hm", "choices": [{"text": "b"}]}\n\n' + STOP, "engine_error", "Hm"),
        (b"data: {oops\n\n" + STOP + DONE, "engine_error", "unreadable"),
        (b'data: {"choices": [{"text": "\xff"}]}\n\n' + STOP, "engine_error", "unreadable"),
        (b"data: {},{}\n\n" + STOP + DONE, "engine_error", "unreadable"),
        (b'data: {"a": 1\n\ndata: "b": 2}\n\n' + STOP + DONE, "engine_error", "unreadable"),
        (b'data: {"a": ' + b"[" * 9999 + b"\n\n" + STOP + DONE, "engine_error", "unreadable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_stream_keeps_its_earlier_text_and_ends_in_an_error(tail, code, words):
    data = event(text="a") + tail
    for pieces in ([data], cut_at_random(data, 0)):
        output, ending = transcribe(pieces, raw=True)
        assert (said(output, "raw"), ending.finish, ending.error.code) == ("a", "error", code)
        assert words in ending.error.message


def test_an_endless_event_is_cut_off():
    reader, piece = CompletionReader(raw=True), b"x" * 4096
    for _ in range(LARGEST_EVENT // len(piece)):
        reader.feed(piece)
    assert reader.ending is None
    reader.feed(piece)
    assert "over 16 MiB" in reader.ending.error.message


def test_usage_beside_text_counts_as_its_last_value():
    events = [event({"completion_tokens": n}, text="a") for n in (1, 2, 3)] + [event(text="b")]
    assert transcribe([b"".join(events) + STOP], raw=True)[1].usage == Usage(output_tokens=3)


@pytest.mark.parametrize("index", [{"index": 0}, {}])
def test_calls_that_share_an_index_are_told_apart_by_their_ids(index):
    events = [
        calling(**index, id="1", function={"name": "a", "arguments": "{"}),
        calling(**index, function={"arguments": "}"}),
        calling(**index, id="2", function={"name": "b", "arguments": "[]"}),
    ]
    assert calls_of(transcribe([*events, STOP], raw=False)[0]) == [("a", "{}"), ("b", "[]")]


def test_a_token_that_is_part_of_a_character_keeps_its_log_probability():
    events = [
        event(text=text, logprobs={"tokens": [token], "token_logprobs": [logprob]})
        for text, token, logprob in [("", "x", -1), ("é", "y", None)]
    ]
    (chunks,), _ = transcribe([*events, STOP], raw=True, top_logprobs=0)
    assert [(each.token, each.logprob) for each in chunks.logprobs] == [("x", -1), ("y", -9999)]


def test_a_name_that_comes_again_with_each_fragment_is_one_name():
    events = [calling(index=0, id="1", function={"name": "a", "arguments": c}) for c in "{}"]
    assert calls_of(transcribe([*events, STOP], raw=False)[0]) == [("a", "{}")]


@pytest.mark.parametrize("before", [{"role": "assistant"}, {"reasoning": "Hm."}])
def test_a_refusal_is_text(before):
    events = [event(delta=delta) for delta in (before, {"refusal": "I "}, {"refusal": "can't."})]
    for pieces in ([*events, STOP], [b"".join(events) + STOP]):
        assert said(transcribe(pieces, raw=False)[0], "text") == "I can't."
