"""Outputs that are a run of messages, each with a header that says what it holds."""

import re
from dataclasses import dataclass

from orchestrator.parsing.envelope import JsonEnvelope
from orchestrator.parsing.named import call_with
from orchestrator.parsing.notation import JSON
from orchestrator.parsing.prose import Channel
from orchestrator.parsing.reading import NAME, NOT_IN_A_NAME, ParsedCall, Reading, has_call
from orchestrator.parsing.scanner import END, OTHER, Read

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
            if marker == OTHER:
                reading.say("text", space)
                yield from _message(reading, "text", breaks)
            elif marker not in self.ends:
                if marker != self.message:
                    _, marker = yield reading.until(self.message, *self.ends)
                yield from self._after_header(reading, marker, breaks)

    def _after_header(self, reading: Reading, marker: str, breaks: tuple[str, ...]) -> Read[None]:
        header = reading.scanner.since()
        recipient = _RECIPIENT.search(header)
        if marker != self.message:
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
                reading.say("text", reading.scanner.since())
                yield from _message(reading, "text", breaks)
            elif marker == reading.call.open:
                parts = yield from self.envelope.read(reading)
                reading.accept(parts if has_call(parts) else [reading.scanner.since()])
            elif marker in (self.start, reading.call.close):
                reading.say("text", header)
            else:
                channel: Channel = "reasoning" if marker == self.reasoning else "text"
                yield from _message(reading, channel, breaks)
