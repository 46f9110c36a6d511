"""What must hold for any output in any format. Shared by the property tests and the fuzzer."""

import re
from functools import cache

import msgspec

from orchestrator.parsing import Parser, get_format
from tests.support.spelling import schema_of, write_calls

SAMPLE = {"a": "x y", "b": [1, {"c": None}]}
TOOLS = [{"name": "f", "parameters": schema_of(SAMPLE)}]


@cache
def fragments(name):
    """Pieces that, shuffled, reach every state of a format's reader."""
    format = get_format(name)
    batch = write_calls(name, [("f", SAMPLE), ("f", {})])
    markup = [*format.call, *(format.batch or ()), *format.markers, *format.body.markers]
    markup += [format.reasoning_start, format.reasoning_end, format.answer_start, *format.wrappers]
    calls = [batch, format.spelling.batch_open + format.spelling.before_arguments("f", 0)]
    calls += [batch[: len(batch) // 2], batch[len(batch) // 2 :], *re.split(r"(?=[<{\[])", batch)]
    plain = [*"{}[]()<>\"'\\,:;= \nf1", "word", ":ab>", "to=", "STOP", "\ud800", '"name"', "None"]
    return [fragment for fragment in dict.fromkeys(calls + markup + plain) if fragment]


def run(name, chunks, thinking, finish, skip_what_passes=False):
    parser = Parser(name, TOOLS, thinking, end_markers=["STOP", ">\n\n"])
    pieces = []
    for chunk in chunks:
        channel = parser.skip(chunk) if skip_what_passes else parser.passes(chunk)
        fed = [(channel, chunk)] if channel and skip_what_passes else parser.feed(chunk)
        assert not channel or fed == [(channel, chunk)]
        pieces += fed
    pieces += parser.close(finish)
    assert all(text for _, text in pieces)
    for call in parser.calls:
        assert call.name
        if call.complete:
            msgspec.json.decode(call.arguments)
    in_order = [(channel, character) for channel, text in pieces for character in text]
    return in_order, parser.calls, parser.thinking, parser.ended_by


def check_any_chunking(name, output, sizes, thinking, finish):
    chunks, position = [], 0
    while position < len(output):
        size = sizes[len(chunks) % len(sizes)]
        chunks.append(output[position : position + size])
        position += size
    whole = run(name, [output], thinking, finish)
    assert run(name, chunks, thinking, finish) == whole
    assert run(name, chunks, thinking, finish, skip_what_passes=True) == whole
