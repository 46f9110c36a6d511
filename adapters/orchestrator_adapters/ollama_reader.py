"""The lines of JSON that Ollama's /api/chat streams, as output and an ending. No I/O."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Raw, Struct, json

from orchestrator.core.events import Usage
from orchestrator.core.items import Logprob
from orchestrator.engine import CallFragment, Chunks, Ending, EngineError
from orchestrator_adapters import failures, odd_chunks
from orchestrator_adapters.chunks import Logprobs, ScoredToken, Spellings, StreamedDelta, believable
from orchestrator_adapters.completion_reader import Output
from orchestrator_adapters.sse import LARGEST_EVENT, UNREADABLE


class _WholeFunction(Struct, gc=False):
    name: str = ""
    arguments: Raw = Raw(b"{}")


class _WholeCall(Struct, gc=False):
    function: _WholeFunction


class _Said(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_WholeCall] | None = None


class _StreamedLine(Struct, gc=False):
    message: _Said | None = None
    logprobs: list[ScoredToken] | None = None
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Any = None


_decode = json.Decoder(_StreamedLine).decode


def _read_odd(data: bytearray) -> _StreamedLine:
    line = odd_chunks.loads(data)
    if line is None:
        return _StreamedLine()
    if not isinstance(line, dict):
        raise ValueError("not an object")
    delta = odd_chunks.read_delta(line.get("message")) or StreamedDelta()
    calls = [
        _WholeCall(_WholeFunction(function.name or "", Raw(function.arguments or "{}")))
        for call in delta.tool_calls or ()
        if (function := call.function)
    ]
    logprobs = odd_chunks.read_logprobs(line.get("logprobs"))
    reason = line.get("done_reason")
    return _StreamedLine(
        _Said(delta.content, delta.reasoning, calls),
        logprobs.content if logprobs else None,
        line.get("done") is True,
        reason if isinstance(reason, str) else None,
        odd_chunks.read_count(line.get("prompt_eval_count")) or 0,
        odd_chunks.read_count(line.get("eval_count")) or 0,
        line.get("error"),
    )


class OllamaReader:
    def __init__(self, top_logprobs: int | None, secrets: tuple[str, ...]) -> None:
        self.ending: Ending | None = None
        self._top_logprobs = top_logprobs
        self._secrets = secrets
        self._rest = bytearray()
        self._spellings: Spellings = {}
        self._calls = 0

    def feed(self, data: bytes) -> Output:
        output: Output = []
        self._rest += data
        if b"\n" in data:
            *lines, self._rest = self._rest.split(b"\n")
            for line in lines:
                if line.strip() and self.ending is None:
                    self._take(line, output)
        if len(self._rest) > LARGEST_EVENT:
            self._unreadable(f"a line is over {LARGEST_EVENT >> 20} MiB")
        return output

    def end(self, cause: EngineError | None = None) -> None:
        """No more will come. That is a fault, `cause` if known, unless the last line came."""
        message = "The engine's stream ended without a finish reason. See the engine's log."
        self.ending = self.ending or Ending("error", error=cause or failures.broken(message))

    def _unreadable(self, why: str) -> None:
        self.end(failures.broken(f"The engine's stream is unreadable: {why}."))

    def _take(self, data: bytearray, output: Output) -> None:
        try:
            line = _decode(data)
        except UNREADABLE:
            try:
                line = _read_odd(data)
            except (ValueError, ArithmeticError, RecursionError):
                return self._unreadable("a line is not the JSON of a chat reply")
        if line.error:
            return self.end(failures.refusal(None, line.error, self._secrets))
        said = line.message or _Said()
        logprobs = []
        if self._top_logprobs is not None:
            logprobs = Logprobs(line.logprobs).read(self._top_logprobs, self._spellings)
        if said.thinking:
            _say("reasoning", said.thinking, [] if said.content else logprobs, output)
        if said.content:
            _say("text", said.content, logprobs, output)
        for call in said.tool_calls or ():
            arguments = bytes(call.function.arguments).decode(errors="replace")
            output.append(CallFragment(self._calls, call.function.name, arguments))
            self._calls += 1
        if line.done:
            self._finish(line)

    def _finish(self, line: _StreamedLine) -> None:
        reported = line.done_reason
        if reported not in ("stop", "length"):
            reason = failures.redact(repr(reported), self._secrets)
            return self.end(failures.broken(f"The engine ended the generation with {reason}."))
        usage = Usage(believable(line.prompt_eval_count), believable(line.eval_count))
        self.ending = Ending("length" if reported == "length" else "stop", reported, usage)


def _say(
    channel: Literal["reasoning", "text"], text: str, logprobs: list[Logprob], output: Output
) -> None:
    last = output[-1] if output else None
    if not isinstance(last, Chunks) or last.channel != channel:
        last = Chunks(channel, [])
        output.append(last)
    last.texts.append(text)
    last.logprobs.extend(logprobs)
