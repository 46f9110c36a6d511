"""What an engine returns beside the text, read only for a request that asks for some of it.

How this works. Every field of a reply, its choice or its message that the API does not define is
kept as the JSON that it came as, so a field that is new to us is kept too. The engine is asked for
a stream only if the client asked for one and the engine can stream all that was asked for, since
what it returns depends on that. The parts that a stream has of one field are joined.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Raw, json
from msgspec.structs import replace

from orchestrator.core.events import ReplyExtras
from orchestrator.core.problems import Problem
from orchestrator.engine import Chunks, Ending, EngineError, Sampling
from orchestrator.http_connection import HttpConnection, Silence
from orchestrator.memory.budget import reserve
from orchestrator.memory.large_work import aside_if_large
from orchestrator_adapters import failures
from orchestrator_adapters.completion_reader import CompletionReader, Output
from orchestrator_adapters.sse import UNREADABLE, SseDecoder

Fields = dict[str, Raw]

LARGEST_REPLY = 64 << 20
# Each field of a request that asks for more than text, and the names under which an engine that
# obeys it is sure to answer.
ASKING: dict[str, tuple[str, ...]] = {
    "return_token_ids": ("token_ids", "response_token_ids"),
    "return_prompt_token_ids": ("prompt_token_ids",),
    "prompt_logprobs": ("prompt_logprobs",),
    "top_logprobs": (),
    "return_prompt_text": ("prompt_text",),
    "enable_response_messages": ("token_ids",),
    "return_hidden_states": ("hidden_states",),
    "return_routed_experts": ("routed_experts", "sglext"),
    "return_meta_info": ("meta_info",),
    "return_input_ids_in_sglext": ("sglext",),
    "return_output_ids_in_sglext": ("sglext",),
    **dict.fromkeys(("return_cached_tokens_details", "return_spec_tokens_details"), ()),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "disaggregated_params"), ()),
    **dict.fromkeys(("routed_experts_prompt_start", "nvext", "use_beam_search"), ()),
}
_OF_A_REPLY = {"id", "object", "created", "model", "choices", "usage", "error", "service_tier"}
_OF_A_CHOICE = {"index", "message", "delta", "text", "logprobs", "finish_reason"}
_OF_A_MESSAGE = {
    *("role", "content", "refusal", "reasoning", "reasoning_content", "thinking"),
    *("tool_calls", "function_call", "annotations", "audio"),
}
_STOPS = ("stop_reason", "matched_stop")
_NULL = Raw(b"null")
_COPIES = 6  # as it came, as it is kept, in the log's row and the driver, and on its way out
_WIDE_COPIES = 4  # besides: one wide character widens all of its string
_EVENTS = json.Decoder(list[Fields])
_OBJECT = json.Decoder(Fields)


def _unreadable(_: bytes) -> list[Fields]:
    raise ValueError("it is no object")


def _choices(reply: Fields) -> list[Fields]:
    listed = reply.get("choices", _NULL)
    return [] if listed == _NULL else _EVENTS.decode(listed)


def _without(fields: Fields, names: Iterable[str]) -> Fields:
    return {name: fields[name] for name in fields if name not in names and fields[name] != _NULL}


def _joined(name: str, parts: list[bytes]) -> bytes:
    """Lists are joined and objects merged. Of anything else, or of a prompt, the last one holds."""
    kinds = {part[:1] for part in parts}
    if len(parts) == 1 or name.startswith("prompt_") or kinds not in ({b"["}, {b"{"}):
        return parts[-1]
    if kinds == {b"["}:
        return b"[%b]" % b",".join(filter(None, (part[1:-1].strip() for part in parts)))
    inner: defaultdict[str, list[bytes]] = defaultdict(list)
    for part in parts:
        for key, value in _without(_OBJECT.decode(part), ()).items():
            inner[key].append(bytes(value))
    return json.encode({key: Raw(_joined(key, each)) for key, each in inner.items()})


class ExtrasReader(CompletionReader):
    """It decodes each event a second time, so that other requests pay nothing."""

    def __init__(self, sampling: Sampling, secrets: tuple[str, ...]) -> None:
        super().__init__(False, sampling.top_logprobs, secrets)
        self._asked = sorted(ASKING.keys() & sampling.passed)
        self._of_a_choice = _OF_A_CHOICE - {"logprobs" if "top_logprobs" in self._asked else ""}
        self._events = SseDecoder(_EVENTS, _unreadable)
        # By place (reply, choice, message), the parts of each field.
        self._kept: list[defaultdict[str, list[bytes]]] = [defaultdict(list) for _ in range(3)]
        self._size = 0

    def feed(self, data: bytes) -> Output:
        try:
            for event in self._events.feed(data):
                self._keep(event, next(iter(_choices(event)), {}))
            if self._events.fault:
                raise failures.broken(f"The engine's stream is unreadable: {self._events.fault}.")
        except (Problem, *UNREADABLE) as error:
            return self._give_up(error)
        return super().feed(data)

    def take_whole(self, body: bytes | bytearray, beam: int | None) -> Output:
        """With `beam`, the reply has all the beams of a search, and that one is taken."""
        try:
            reply = _OBJECT.decode(body)
            choices = _choices(reply)
            if beam and beam >= len(choices):
                raise failures.broken(f"The engine returned only {len(choices)} beams.")
            choice = choices[beam or 0] if choices else {}
            self._keep(reply, choice)
            event: dict[str, Any] = {key: reply[key] for key in reply.keys() & {"usage", "error"}}
            if len(choices) > 1 and reply.get("usage", _NULL) != _NULL:  # it counts all the beams
                written = json.decode(choice.get("token_ids", _NULL), type=list[int] | None) or []
                event["usage"] = _OBJECT.decode(reply["usage"]) | {
                    "completion_tokens": len(written)
                }
        except (Problem, *UNREADABLE) as error:
            return self._give_up(error)
        said = {key: choice[key] for key in choice.keys() & {*self._of_a_choice, *_STOPS}}
        if said.get("finish_reason") == Raw(b'"not_finished"'):  # the first half of a transfer
            said["finish_reason"] = Raw(b'"length"')
        data = json.encode(event | {"choices": [said]}).translate(None, b"\r\n")
        output = super().feed(b"data: %b\n\n" % data)
        if self.ending is None:
            self.end()
        texts = [part for part in output if type(part) is Chunks]
        if len(texts) > 1:  # they came with the reasoning, and only an answer keeps any
            texts[-1].logprobs.extend(texts[0].logprobs)
            texts[0].logprobs.clear()
        return output

    def end(self, cause: EngineError | None = None) -> None:
        super().end(cause)
        if self.ending is None or self.ending.error:
            return
        for field in self._asked:
            answers = ASKING[field]
            if answers and not any(name in kept for name in answers for kept in self._kept):
                why = f"The engine did not obey {field!r}. Leave it out, or turn it on there."
                return self._fail(failures.broken(why))
        places = [
            {name: _joined(name, parts).decode(errors="replace") for name, parts in kept.items()}
            for kept in self._kept
        ]
        self._kept.clear()
        self.ending = replace(self.ending, extras=ReplyExtras(*places))

    def _keep(self, reply: Fields, choice: Fields) -> None:
        said = choice.get("delta", _NULL)
        said = choice.get("message", _NULL) if said == _NULL else said
        places = (
            _without(reply, _OF_A_REPLY),
            _without(choice, self._of_a_choice),
            {} if said == _NULL else _without(_OBJECT.decode(said), _OF_A_MESSAGE),
        )
        for kept, fields in zip(self._kept, places, strict=True):
            for name, value in fields.items():
                part = bytes(value).translate(None, b"\r\n")  # it will be sent on in an event
                self._size += len(part)
                if self._size > LARGEST_REPLY:
                    raise _too_large()
                reserve(len(part) * (_COPIES - 1 + _WIDE_COPIES * (not part.isascii())))
                kept[name].append(part)

    def _give_up(self, error: Exception) -> Output:
        if not isinstance(error, Problem):
            error = failures.broken("The engine's reply is not the JSON of a completion.")
        self.ending = Ending("error", error=error)
        return []


def _too_large() -> EngineError:
    why = (
        f"What the engine returns beside the text is over {LARGEST_REPLY >> 20} MiB. Ask for less."
    )
    return EngineError(why, code="limit_exceeded")


async def read_whole(connection: HttpConnection, timeout: float) -> bytearray:
    """A reply that is not streamed, counted against the memory budget as it arrives."""
    body = bytearray()
    try:
        while part := await connection.read():
            if len(body) + len(part) > LARGEST_REPLY:
                raise _too_large()
            reserve(len(part))
            body += part
    except Silence:
        raise failures.silent(timeout) from None
    except OSError:
        raise failures.unavailable("The connection to the engine broke during its reply.") from None
    except Problem as problem:
        raise EngineError(problem.message, status=problem.status, code=problem.code) from None
    finally:
        connection.release()
    return body


class WholeReply:
    """A reply that was not streamed, as a stream of one read."""

    def __init__(self, output: Output, ending: Ending) -> None:
        self.ending: Ending | None = None
        self._output = output
        self._ending = ending

    async def read(self) -> Output:
        self.ending = self._ending
        return self._output

    def pause(self) -> None:
        pass

    def poll(self) -> None:
        pass

    def close(self) -> None:
        pass


async def parse_whole(
    body: bytearray, reader: ExtrasReader, beam: int | None
) -> tuple[Output, Ending]:
    output = await aside_if_large(lambda: reader.take_whole(body, beam))
    assert reader.ending is not None
    return output, reader.ending
