"""Outputs that are a run of messages, each with a header that says what it holds."""

import re
from dataclasses import dataclass
from functools import partial

from orchestrator.parsing.envelope import JsonEnvelope
from orchestrator.parsing.named import call_with
from orchestrator.parsing.notation import JSON
from orchestrator.parsing.prose import Channel
from orchestrator.parsing.reading import NAME, NOT_IN_A_NAME, ParsedCall, Reading, has_call
from orchestrator.parsing.scanner import END, OTHER, Read
from orchestrator.parsing.slips import named_tool, read_or_refuse

# The lookahead tells a whole name from one that was cut.
_RECIPIENT = re.compile(rf"\bto=(?:functions\.)?+({NAME})(?=[\s<])")


def _message(reading: Reading, channel: Channel, ends: tuple[str, ...]) -> Read[None]:
    """Stream prose up to one of `ends`, which is left unread."""
    reading.thinking = channel == "reasoning"
    if (yield from reading.stream(channel, ends)) != END:
        reading.thinking = False
        reading.scanner.back()


@dataclass(frozen=True)
class ChannelMessages:
    """Harmony: the header names a channel, and a recipient makes the message a call."""

    start: str = "<|start|>"
    channel: str = "<|channel|>"
    constrain: str = "<|constrain|>"
    message: str = "<|message|>"
    ends: tuple[str, ...] = ("<|end|>", "<|call|>", "<|return|>")

    @property
    def markers(self) -> tuple[str, ...]:
        return self.start, self.channel, self.constrain, self.message, *self.ends

    def read_turn(self, reading: Reading) -> Read[None]:
        breaks = (self.start, self.channel, *self.ends)
        if reading.thinking:
            yield from _message(reading, "reasoning", breaks)
        while True:
            reading.scanner.tape.clear()
            space, marker = yield reading.until(*self.markers, "to=", other=r"\S")
            if marker == END:
                return
            if marker == reading.call.close:
                reading.lost_call = True
            elif marker == OTHER:
                reading.say("text", space)
                yield from _message(reading, "text", breaks)
            elif marker not in self.ends:
                if marker != self.message:
                    _, marker = yield reading.until(self.message, *self.ends)
                yield from self._after_header(reading, marker, breaks)

    def _after_header(self, reading: Reading, marker: str, breaks: tuple[str, ...]) -> Read[None]:
        header = reading.scanner.since()
        recipient = _RECIPIENT.search(header)
        if recipient and not reading.read_calls:
            reading.say("text", header)
            if marker == self.message:
                yield from _message(reading, "text", breaks)
        elif marker != self.message:
            reading.lost_call |= marker == reading.call.close and not recipient
            if recipient:
                reading.accept([ParsedCall(recipient[1], "", False)])
            elif (marker != END or reading.clean) and header.strip() != self.start + "assistant":
                reading.say("text", header.strip())
        elif recipient:
            text, closed = yield from reading.literal(JSON, "", self.ends)
            text = text.strip()
            # The closing markers are stop tokens, which engines often leave out.
            closed = closed or reading.ended_by in self.ends or (reading.clean and bool(text))
            reading.accept([call_with(recipient[1], text, closed)])
        else:
            reading.lost_call |= "functions." in header
            thinks = header.partition(self.channel)[2].lstrip().startswith("analysis")
            yield from _message(reading, "reasoning" if thinks else "text", breaks)


@dataclass(frozen=True)
class TypedMessages:
    """Inkling: the header is at most a tool's name, and the marker after it gives the type."""

    start: str
    text: tuple[str, ...]
    reasoning: str
    envelope: JsonEnvelope

    @property
    def markers(self) -> tuple[str, ...]:
        return self.start, self.reasoning, *self.text

    def read_turn(self, reading: Reading) -> Read[None]:
        breaks = (*self.markers, *reading.call)
        if reading.thinking:
            yield from _message(reading, "reasoning", breaks)
        while True:
            reading.scanner.tape.clear()
            yield from reading.expect()
            header, marker = yield reading.until(*breaks, other=NOT_IN_A_NAME)
            if marker == END:
                if header and reading.clean:
                    reading.say("text", reading.scanner.since())
                return
            if marker == OTHER:
                if reading.tools and (yield from _untyped_call(reading, header)):
                    continue
                reading.say("text", reading.scanner.since())
                yield from _message(reading, "text", breaks)
            elif marker == reading.call.open and not reading.read_calls:
                reading.say("text", reading.scanner.since())
                yield from _message(reading, "text", breaks)
            elif marker == reading.call.open:
                parts = yield from read_or_refuse(partial(self.envelope.read, reading), reading)
                reading.accept(parts if has_call(parts) else [reading.scanner.since()])
            elif marker in (self.start, reading.call.close):
                reading.say("text", header)
            else:
                channel: Channel = "reasoning" if marker == self.reasoning else "text"
                yield from _message(reading, channel, breaks)


def _untyped_call(reading: Reading, header: str) -> Read[bool]:
    """Take a call's object that no marker announced as an unfinished call. Else take nothing."""
    scanner = reading.scanner
    mark = len(scanner.tape)
    first = yield from reading.expect("{", "<", "|")
    if first in ("<", "|"):
        yield reading.until(other=r"[^\w|>]")  # the rest of a control token that is misspelt
        first = yield from reading.expect("{")
    if (not header or header in reading.schemas) and first == "{":
        name = yield from named_tool(reading)
        if name:
            written, _ = yield from reading.inside(reading.call.close)
            reading.accept([ParsedCall(name, written, False)])
            return True
    scanner.rewind(mark)
    return False
