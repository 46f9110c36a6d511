"""The course of one output: reasoning, text and batches of calls, in one machine.

reasoning   its closing marker        -> text
reasoning   a batch                   -> held: a draft if reasoning closes later, else real
text        reasoning's opening marker -> reasoning, if no text has been written yet
text        a batch                   -> text
"""

from orchestrator.parsing.envelope import JsonEnvelope, PythonCalls
from orchestrator.parsing.format import Format
from orchestrator.parsing.messages import ChannelMessages, TypedMessages
from orchestrator.parsing.prose import Channel
from orchestrator.parsing.reading import Body, Markers, Parts, Reading, has_call
from orchestrator.parsing.scanner import END, OTHER, Read


def read_turn(format: Format, reading: Reading) -> Read[None]:
    if isinstance(format.body, ChannelMessages | TypedMessages):
        return format.body.read_turn(reading)
    return _read_marked(format, format.body, reading)


def _read_marked(format: Format, body: Body, reading: Reading) -> Read[None]:
    if format.unmarked and reading.tools and not reading.thinking:
        assert isinstance(body, JsonEnvelope | PythonCalls)
        yield from _read_unmarked(body, reading)
    start = format.opener
    markers = (start, *format.reasoning_opens, *format.reasoning_closes, *format.wrappers)
    while True:
        channel: Channel = "reasoning" if reading.thinking else "text"
        marker = yield from reading.stream(channel, markers)
        if marker == END:
            return
        if marker == start:
            reading.thinking = False
            parts = yield from _read_batch(format, body, reading)
            if not has_call(parts):
                reading.thinking = channel == "reasoning"
                reading.say(channel, reading.scanner.since())
            elif channel == "reasoning":
                yield from _hold(parts, format, body, reading)
            else:
                reading.accept(parts)
        elif marker in format.wrappers:
            continue
        elif reading.thinking and marker in format.reasoning_closes:
            reading.thinking = False
        elif reading.prose.begun(channel):
            # In the middle of prose the model is writing about the marker, not using it.
            reading.say(channel, reading.scanner.found)
        else:
            reading.thinking = marker in format.reasoning_opens


def _read_batch(format: Format, body: Body, reading: Reading) -> Read[Parts]:
    """Read on from the marker that begins a batch."""
    if not format.batch:
        return (yield from body.read(reading))
    parts: Parts = []
    marker = yield from reading.expect(format.call.open)
    while marker == format.call.open:
        mark = len(reading.scanner.tape) - 1
        call = yield from body.read(reading)
        parts += call if has_call(call) else [reading.scanner.since(mark)]
        stray, marker = yield from reading.inside(format.call.open, format.batch.close)
        if stray.strip():
            parts.append(stray)
    return parts


def _hold(parts: Parts, format: Format, body: Body, reading: Reading) -> Read[None]:
    """Calls were made in open reasoning. Only the rest of the output tells if they are meant."""
    scanner = reading.scanner
    wanted = reading.until(format.opener, *format.reasoning_closes, *format.wrappers)
    while True:
        text, marker = yield wanted
        parts.append(text)
        if marker in format.reasoning_closes:
            scanner.tape.pop()
            reading.say("reasoning", scanner.since())
            return
        if marker == END:
            # Still drafts if a stop sequence took the closing marker, or if the model went on
            # after them and was cut: it may have been about to close its reasoning.
            closed = any(close in (reading.ended_by or "") for close in format.reasoning_closes)
            if closed or (text.strip() and not reading.clean):
                reading.thinking = True
                reading.say("reasoning", scanner.since())
            else:
                reading.accept(parts)
            return
        if marker == format.opener:
            mark = len(scanner.tape) - 1
            more = yield from _read_batch(format, body, reading)
            parts += more if has_call(more) else [scanner.since(mark)]


def _read_unmarked(body: JsonEnvelope | PythonCalls, reading: Reading) -> Read[None]:
    """Take the output as calls if it is nothing but calls of offered tools, else leave it."""
    promising = yield from body.begins_unmarked(reading)
    if promising:
        reading.scanner.rewind()
        marked = reading.call
        reading.call = Markers("")
        parts = yield from body.read(reading)
        reading.call = marked
        alone = (yield from reading.expect()) != OTHER
        offered = all(
            not (reading.clean and part.strip())
            if isinstance(part, str)
            else part.name in reading.schemas
            for part in parts
        )
        if alone and offered and has_call(parts):
            reading.accept(parts)
            return
    reading.scanner.rewind()
