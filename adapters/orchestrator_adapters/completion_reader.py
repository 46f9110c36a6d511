"""The bytes of a streamed completion, as output and an ending. No I/O.

How this works. Nearly every event only adds a token to the channel that is being written, so each
batch is first scanned for a leading run of those, in one comprehension. Whatever is left (a change
of channel, a call, usage, a finish reason, an error) is taken one event at a time. A finish reason
is only remembered: usage may follow it, so the ending is made when the stream ends.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, cast

from orchestrator.core.items import Logprob
from orchestrator.engine import CallFragment, Chunks, Ending, EngineError
from orchestrator_adapters import failures
from orchestrator_adapters.chunks import (
    DECODER,
    CallDelta,
    CompletionChunk,
    Counts,
    Spellings,
    StreamedChoice,
)
from orchestrator_adapters.sse import SseDecoder

Channel = Literal["raw", "reasoning", "text"]
Output = list[Chunks | CallFragment]

_CLEAN = ("stop", "tool_calls")


# Each gives, for every event, its chunk of one channel, or None if it holds anything else.
# They run for every token, which is why each is one expression, with no call for an event.
def _raw(events: list[CompletionChunk]) -> list[str | None]:
    return [
        choice.text
        if event.choices
        and not (event.error or event.usage or (choice := event.choices[0]).finish_reason)
        else None
        for event in events
    ]


def _text(events: list[CompletionChunk]) -> list[str | None]:
    return [
        delta.content or delta.refusal or ""
        if event.choices
        and (delta := (choice := event.choices[0]).delta)
        and not (event.error or event.usage or choice.finish_reason or delta.tool_calls)
        and not (delta.reasoning or delta.reasoning_content)
        else None
        for event in events
    ]


def _reasoning(events: list[CompletionChunk]) -> list[str | None]:
    return [
        delta.reasoning or delta.reasoning_content or (None if delta.refusal else "")
        if event.choices
        and (delta := (choice := event.choices[0]).delta)
        and not (
            event.error or event.usage or choice.finish_reason or delta.tool_calls or delta.content
        )
        else None
        for event in events
    ]


_PLAIN = {"raw": _raw, "text": _text, "reasoning": _reasoning}


class _Begun(NamedTuple):
    number: int
    id: str | None
    name: str | None


class CompletionReader:
    def __init__(
        self, raw: bool, top_logprobs: int | None = None, secrets: tuple[str, ...] = ()
    ) -> None:
        self.ending: Ending | None = None
        self._sse = SseDecoder(DECODER)
        self._channel: Channel = "raw" if raw else "text"
        self._top_logprobs = top_logprobs
        self._secrets = secrets
        self._logprobs: list[Logprob] = []  # of tokens that have shown no text yet
        self._spellings: Spellings = {}
        self._calls: dict[int | None, _Begun] = {}  # by the engine's index
        self._call_count = 0
        self._finish: StreamedChoice | None = None
        self._counts: Counts | None = None

    def feed(self, data: bytes) -> Output:
        sse = self._sse
        events = sse.feed(data)
        output: Output = []
        if events and self._top_logprobs is None:
            # The hot path: the leading events that only continue the current channel.
            texts = _PLAIN[self._channel](events)
            count = len(texts)
            if not all(texts):
                count = texts.index(None) if None in texts else count
                texts = list(filter(None, texts[:count]))
            if texts:
                output.append(Chunks(self._channel, cast("list[str]", texts)))
            del events[:count]
        for event in events:
            if event.error:
                self._fail(failures.refusal(None, event.error, self._secrets))
                return output
            self._counts = event.usage or self._counts
            if event.choices:
                self._take(event.choices[0], output)
        if sse.done:
            self.end()
        elif sse.fault:
            self._fail(failures.broken(f"The engine's stream is unreadable: {sse.fault}."))
        return output

    def end(self, cause: EngineError | None = None) -> None:
        """No more will come. That is a fault, `cause` if known, unless a finish reason came."""
        choice = self._finish
        if choice is None:
            message = "The engine's stream ended without a finish reason. See the engine's log."
            return self._fail(cause or failures.broken(message))
        reported = choice.finish_reason
        if reported not in (*_CLEAN, "length"):
            reason = failures.redact(repr(reported), self._secrets)
            return self._fail(failures.broken(f"The engine ended the generation with {reason}."))
        stop = choice.stop_reason or choice.matched_stop
        self.ending = Ending(
            "length" if reported == "length" else "stop",
            reported,
            self._counts.read() if self._counts else None,
            stop if isinstance(stop, str) else None,
        )

    def _fail(self, error: EngineError) -> None:
        reported = self._finish.finish_reason if self._finish else None
        usage = self._counts.read() if self._counts else None
        self.ending = Ending("error", reported, usage, error=error)

    def _take(self, choice: StreamedChoice, output: Output) -> None:
        if choice.logprobs and self._top_logprobs is not None:
            self._logprobs += choice.logprobs.read(self._top_logprobs, self._spellings)
        if self._channel == "raw":
            self._say("raw", choice.text, output)
        elif choice.delta:
            delta = choice.delta
            self._say("reasoning", delta.reasoning or delta.reasoning_content, output)
            self._say("text", delta.content or delta.refusal, output)
            for call in delta.tool_calls or ():
                output.append(self._fragment(call))
                self._logprobs.clear()
        # A later "stop" must not hide that the output was cut.
        if choice.finish_reason and (not self._finish or self._finish.finish_reason in _CLEAN):
            self._finish = choice

    def _say(self, channel: Channel, text: str | None, output: Output) -> None:
        if not text:
            return
        self._channel = channel
        last = output[-1] if output else None
        if not isinstance(last, Chunks) or last.channel != channel:
            last = Chunks(channel, [])
            output.append(last)
        last.texts.append(text)
        if self._logprobs:
            last.logprobs.extend(self._logprobs)
            self._logprobs.clear()

    def _fragment(self, call: CallDelta) -> CallFragment:
        function = call.function
        name = function.name if function else None
        arguments = function.arguments if function else None
        known = self._calls.get(call.index)
        # Some engines give every call the same index, or none. A new id with a name tells.
        if known is None or (name and call.id and known.id and call.id != known.id):
            known = self._calls[call.index] = _Begun(self._call_count, call.id, name)
            self._call_count += 1
        elif name and name == known.name:  # others repeat the name with every fragment
            name = None
        return CallFragment(known.number, name or "", arguments or "")
