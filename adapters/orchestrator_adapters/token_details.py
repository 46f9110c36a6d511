"""Token ids and a prompt's log probabilities, read only for a request that asks for them."""

from __future__ import annotations

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from orchestrator.core.events import TokenDetails
from orchestrator.engine import Chunks, Ending, EngineError, Sampling
from orchestrator.memory.budget import reserve
from orchestrator_adapters import failures
from orchestrator_adapters.completion_reader import CompletionReader, Output
from orchestrator_adapters.sse import SseDecoder

# Each field of a request, and the one of `TokenDetails` that answers it.
_ANSWERS = {
    "return_token_ids": "token_ids",
    "return_prompt_token_ids": "prompt_token_ids",
    "prompt_logprobs": "prompt_logprobs",
}
TOKEN_FIELDS = frozenset(_ANSWERS)
_NULL = Raw(b"null")
_COPIES = 4  # of a whole reply: as it came, as it is read, in the log and on its way out


class _ChoiceIds(Struct):
    token_ids: list[int] | None = None
    response_token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None  # SGLang's place for them


class _ChunkIds(Struct):
    choices: list[_ChoiceIds] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: Raw = _NULL


_DECODER = msgspec.json.Decoder(list[_ChunkIds])


def _unreadable(_: bytes) -> list[_ChunkIds]:
    raise ValueError("ids may be lost")


class TokenReader(CompletionReader):
    """It decodes each event a second time, so that other requests pay nothing."""

    def __init__(self, sampling: Sampling, secrets: tuple[str, ...]) -> None:
        super().__init__(False, sampling.top_logprobs, secrets)
        self._asked = sorted(TOKEN_FIELDS.intersection(sampling.passed))
        self._ids = SseDecoder(_DECODER, _unreadable)
        self._prompt_ids: list[int] | None = None
        self._output_ids: list[int] | None = None
        self._prompt_logprobs: str | None = None

    def feed(self, data: bytes) -> Output:
        for chunk in self._ids.feed(data):
            choice = chunk.choices[0] if chunk.choices else _ChoiceIds()
            self._prompt_ids = self._prompt_ids or chunk.prompt_token_ids or choice.prompt_token_ids
            written = choice.response_token_ids or choice.token_ids
            if written is not None:
                self._output_ids = self._output_ids or []
                self._output_ids += written
            if chunk.prompt_logprobs != _NULL:
                self._prompt_logprobs = bytes(chunk.prompt_logprobs).decode(errors="replace")
        return super().feed(data)

    def end(self, cause: EngineError | None = None) -> None:
        super().end(cause)
        if self.ending is None or self.ending.error:
            return
        details = TokenDetails(self._prompt_ids, self._output_ids, self._prompt_logprobs)
        for field in self._asked:
            if self._ids.fault or getattr(details, _ANSWERS[field]) is None:
                why = f"The engine did not obey {field!r}. Leave it out, or upgrade the engine."
                return self._fail(failures.broken(why))
        self.ending = replace(self.ending, tokens=details)


class WholeReply:
    """A reply that was not streamed, as a stream of one read."""

    def __init__(self, body: Raw, reader: TokenReader) -> None:
        self.ending: Ending | None = None
        self._body = body
        self._reader = reader

    async def read(self) -> Output:
        reader = self._reader
        reserve(len(self._body) * _COPIES)
        output = reader.feed(b"data: %b\n\n" % bytes(self._body).translate(None, b"\r\n"))
        self._body = _NULL
        if reader.ending is None:
            reader.end()
        self.ending = reader.ending
        said = [part for part in output if type(part) is Chunks]
        if len(said) > 1:  # they came with the reasoning, and only an answer keeps any
            said[-1].logprobs.extend(said[0].logprobs)
            said[0].logprobs.clear()
        return output

    def pause(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def close(self) -> None:
        pass
