"""The fold as a Chat Completions client sees it: one message, whole or in chunks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict, cast

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.api.body import Json
from orchestrator.api.endpoint import ErrorReply, encode, openai_error
from orchestrator.api.extras import as_fields, extras_of
from orchestrator.api.late_opening import once_answered
from orchestrator.core.changes import (
    Began,
    Change,
    Concluded,
    ItemClosed,
    ItemOpened,
    ModelChanged,
    StillWorking,
    TextGrew,
)
from orchestrator.core.citations import citations_in
from orchestrator.core.display import waiting_notice
from orchestrator.core.events import EndedBy
from orchestrator.core.items import (
    CustomToolCall,
    FunctionCall,
    Item,
    Logprob,
    Message,
    OutputText,
    Reasoning,
)
from orchestrator.core.problems import Problem, problem_of
from orchestrator.core.spending import shown_usage
from orchestrator.core.state import State

FinishReason = Literal["stop", "length", "tool_calls", "function_call"]

_FINISH_REASONS: dict[EndedBy, FinishReason] = {
    "truncation": "length",
    "client_calls": "tool_calls",
}
_OWN_PARAMS = (
    (re.compile(r"^input\b.*"), "messages"),
    (re.compile(r"^text\.format\.schema"), "response_format.json_schema.schema"),
    (re.compile(r"^(tools\[\d+\])\.parameters"), r"\1.function.parameters"),
    (re.compile(r"^max_output_tokens"), "max_completion_tokens"),
)
_THINK = "<think>\n"
_THOUGHT = "\n</think>\n\n"
_NO_LOGPROBS = b'null,"finish_reason":null}]}\n\n'


class ChatReply(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    reasoning: NotRequired[str]  # the same, under vLLM's name for it
    annotations: NotRequired[list[Json]]
    tool_calls: NotRequired[list[Json]]
    function_call: NotRequired[Json]


class ChatLogprobs(TypedDict):
    content: list[Logprob]
    refusal: None


class CompletionChoice(TypedDict):
    index: int
    message: ChatReply
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    response_id: NotRequired[str]  # where there are several choices


class CompletionUsage(TypedDict):
    prompt_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens: int
    completion_tokens_details: dict[str, int]
    total_tokens: int


class ChatCompletion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: CompletionUsage
    ended_by: EndedBy


def chat_error(problem: Problem) -> ErrorReply:
    """OpenAI's shape, with `param` as this API spells it."""
    body = openai_error(problem)
    for pattern, own in _OWN_PARAMS:
        if problem.param and pattern.match(problem.param):
            body["error"]["param"] = pattern.sub(own, problem.param)
    return body


class ChatStyle(Struct, frozen=True):
    """What a request says about the shape of its reply."""

    include_usage: bool = False
    hides_reasoning: bool = False
    functions: bool = False  # a call is shown in the retired form
    echo: str = ""  # put before the answer
    inlines_reasoning: bool = False  # in the content, between think tags


_USUAL = ChatStyle()
_COMMENT = b": waiting\n\n"


class ChatView:
    """One choice. `choices` are all those of its request, if there are several."""

    def __init__(
        self, state: State, style: ChatStyle = _USUAL, choices: Sequence[State] = ()
    ) -> None:
        self.state = state
        self._style = style
        self._choices = choices or (state,)
        self._index = [each.id for each in choices].index(state.id) if choices else 0
        self._forms: dict[str, bytes] = {}
        self._model = state.requested.served_as or state.requested.model
        self._undecided = bool(state.requested.fallback)  # which model will answer

    def whole(self) -> ChatCompletion:
        state = self.state
        problem = problem_of(state)
        if problem:
            raise problem
        said = [part for item in state.output if type(item) is Message for part in item.content]
        parts = [part for part in said if type(part) is OutputText]
        text = self._style.echo + "".join(part.text for part in parts)
        inline = self._style.inlines_reasoning
        if inline:
            text = self._style.echo + "".join(map(_inlined, state.output))
        text += waiting_notice(state)
        calls = self._calls()
        content = text or (None if calls else "")
        message: ChatReply = {"role": "assistant", "content": content, "refusal": None}
        thought = "".join(item.text for item in state.output if type(item) is Reasoning)
        if thought and not (inline or self._style.hides_reasoning):
            message["reasoning_content"] = message["reasoning"] = thought
        annotations = self._annotations()
        if annotations:
            message["annotations"] = annotations
        if calls and self._style.functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        assert state.ended is not None
        choice: CompletionChoice = {
            "index": self._index,
            "message": message,
            "logprobs": _logprobs([entry for part in parts for entry in part.logprobs]),
            "finish_reason": self._finish_reason(state.ended.ended_by),
        }
        if len(self._choices) > 1:
            choice["response_id"] = state.id
        completion: ChatCompletion = {
            "id": state.id,
            "object": "chat.completion",
            "created": state.requested.at // 1000,
            "model": state.requested.served_as or state.model,
            "choices": [choice],
            "usage": usage_of([state]),
            "ended_by": state.ended.ended_by,
        }
        extras = extras_of(state)
        if extras:
            cast("Json", message).update(as_fields(extras.message))
            cast("Json", choice).update(as_fields(extras.choice))
            cast("Json", completion).update(as_fields(extras.reply))
        return completion

    def frames(self, changes: list[Change]) -> list[bytes]:
        frames: list[bytes] = []
        if self._undecided:
            waited, changes = once_answered(changes)
            frames += [_COMMENT] * waited
            self._undecided = Began() not in changes
        if self._style.inlines_reasoning:
            changes = list(map(_as_content, changes))
        for change in changes:
            match change:
                case TextGrew(channel="reasoning"):
                    if not self._style.hides_reasoning:
                        form = self._forms.get("reasoning") or self._new_form("reasoning")
                        texts = list(map(encode, change.deltas))
                        frames += map(form.__mod__, zip(texts, texts, strict=True))
                case TextGrew():
                    form = self._forms.get(change.channel) or self._new_form(change.channel)
                    # One chunk for each of the engine's. This line runs once per token.
                    frames += map(form.__mod__, map(encode, change.deltas))
                    if change.logprobs:
                        end = _NO_LOGPROBS.replace(b"null", encode(_logprobs(change.logprobs)), 1)
                        frames[-1] = frames[-1].removesuffix(_NO_LOGPROBS) + end
                case Began():
                    frames.append(self._chunk({"role": "assistant", "content": self._style.echo}))
                case ModelChanged():
                    self._model = change.requested.served_as or change.requested.model
                    self._forms.clear()
                case StillWorking():
                    frames.append(self._chunk({}))
                case Concluded():
                    frames += self._last_frames(change)
        return frames

    def broken(self, problem: Problem) -> bytes:
        return b"data: %b\n\n" % encode(chat_error(problem))

    def _frame(self, /, **fields: object) -> bytes:
        requested = self._choices[0].requested
        chunk = {
            "id": requested.id,
            "object": "chat.completion.chunk",
            "created": requested.at // 1000,
            "model": self._model,
            **fields,
        }
        return b"data: %b\n\n" % encode(chunk)

    def _chunk(self, delta: Json) -> bytes:
        choice = {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._frame(choices=[choice])

    def _new_form(self, channel: str) -> bytes:
        keys = ["content"] if channel == "text" else ["reasoning_content", "reasoning"]
        chunk = self._chunk(dict.fromkeys(keys, "")).replace(b"%", b"%%")
        form = self._forms[channel] = b"%b".join(chunk.rsplit(b'""', len(keys)))
        return form

    def _last_frames(self, change: Concluded) -> list[bytes]:
        problem = problem_of(self.state)
        if problem:
            return [self.broken(problem)]
        frames = [
            self._chunk(
                {"function_call": call["function"]}
                if self._style.functions
                else {"tool_calls": [{"index": index, **call}]}
            )
            for index, call in enumerate(self._calls())
        ]
        notice = waiting_notice(self.state)
        if notice:
            frames.append(self._chunk({"content": notice}))
        annotations = self._annotations()
        if annotations:  # in one chunk, since the SDK cannot join lists whose entries have no index
            frames.append(self._chunk({"annotations": annotations}))
        ended_by = change.ended.ended_by
        last: Json = {"index": self._index, "delta": {}, "logprobs": None}
        last["finish_reason"] = self._finish_reason(ended_by)
        of_reply: Json = {}
        extras = extras_of(self.state)
        if extras:
            last |= as_fields(extras.choice) | {"delta": as_fields(extras.message)}
            of_reply = as_fields(extras.reply)
        frames.append(self._frame(choices=[last], ended_by=ended_by, **of_reply))
        if self.state is not self._choices[-1]:
            return frames
        if self._style.include_usage:
            frames.append(self._frame(choices=[], usage=usage_of(self._choices)))
        return [*frames, b"data: [DONE]\n\n"]

    def _finish_reason(self, ended_by: EndedBy) -> FinishReason:
        reason = _FINISH_REASONS.get(ended_by, "stop")
        return "function_call" if reason == "tool_calls" and self._style.functions else reason

    def _annotations(self) -> list[Json]:
        """This API has no annotation for a file."""
        annotations: list[Json] = []
        offset = len(self._style.echo)
        for item in self.state.output:
            part = item.content[0] if type(item) is Message and item.content else None
            if type(part) is OutputText and part.annotations:
                for each in citations_in(part):
                    span = {"start_index": offset + each.start, "end_index": offset + each.end}
                    cited = {"url": each.url, "title": each.title, **span}
                    if not each.file_id:
                        annotations.append({"type": "url_citation", "url_citation": cited})
            if type(item) is Message or self._style.inlines_reasoning:
                offset += len(_inlined(item))
        return annotations

    def _calls(self) -> list[Json]:
        calls: list[Json] = []
        for item in self.state.output:
            if type(item) is FunctionCall:
                function = {"name": item.name, "arguments": item.arguments}
                calls.append({"id": item.call_id, "type": "function", "function": function})
            elif type(item) is CustomToolCall:
                custom = {"name": item.name, "input": item.input}
                calls.append({"id": item.call_id, "type": "custom", "custom": custom})
        return calls


def _inlined(item: Item) -> str:
    if type(item) is Reasoning:
        return _THINK + item.text + _closer(item)
    return item.text if type(item) is Message else ""


def _closer(item: Reasoning) -> str:
    """Reasoning that the token limit cut is left open, as the model left it."""
    return _THOUGHT if item.status == "completed" or item.abandoned else ""


def _as_content(change: Change) -> Change:
    """The stream's side of `_inlined`."""
    match change:
        case TextGrew(channel="reasoning"):
            return replace(change, channel="text")
        case ItemOpened(item=Reasoning()):
            return TextGrew(change.index, "", "text", [_THINK], [])
        case ItemClosed(item=Reasoning() as item) if _closer(item):
            return TextGrew(change.index, "", "text", [_closer(item)], [])
    return change


def _logprobs(entries: list[Logprob]) -> ChatLogprobs | None:
    return {"content": entries, "refusal": None} if entries else None


def usage_of(choices: Sequence[State]) -> CompletionUsage:
    """The prompt counts once, however many choices were made from it."""
    first = shown_usage(choices[0])
    written = first.output_tokens
    reasoning = first.reasoning_tokens
    for state in choices[1:]:
        written += state.usage.output_tokens
        reasoning += state.usage.reasoning_tokens
    return {
        "prompt_tokens": first.input_tokens,
        "completion_tokens": written,
        "total_tokens": first.input_tokens + written,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
