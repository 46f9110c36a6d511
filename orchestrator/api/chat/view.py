"""The fold as a Chat Completions client sees it: one message, whole or in chunks."""

from __future__ import annotations

import re
from typing import Literal, NotRequired, TypedDict

from orchestrator.api.body import Json
from orchestrator.api.endpoint import ErrorReply, encode, openai_error
from orchestrator.core.changes import Began, Change, Concluded, StillWorking, TextGrew
from orchestrator.core.events import EndedBy, Usage
from orchestrator.core.items import (
    CustomToolCall,
    FunctionCall,
    Logprob,
    Message,
    OutputText,
    Reasoning,
)
from orchestrator.core.problems import Problem, problem_of
from orchestrator.core.state import State

FinishReason = Literal["stop", "length", "tool_calls"]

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
_NO_LOGPROBS = b'null,"finish_reason":null}]}\n\n'


class ChatReply(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[Json]]


class ChatLogprobs(TypedDict):
    content: list[Logprob]
    refusal: None


class CompletionChoice(TypedDict):
    index: int
    message: ChatReply
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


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


class ChatView:
    def __init__(self, state: State, *, include_usage: bool = False) -> None:
        self._state = state
        self._include_usage = include_usage
        self._forms: dict[str, bytes] = {}

    def whole(self) -> ChatCompletion:
        state = self._state
        problem = problem_of(state)
        if problem:
            raise problem
        said = [part for item in state.output if type(item) is Message for part in item.content]
        parts = [part for part in said if type(part) is OutputText]
        text = "".join(part.text for part in parts)
        calls = self._calls()
        content = text or (None if calls else "")
        message: ChatReply = {"role": "assistant", "content": content, "refusal": None}
        thought = "".join(item.text for item in state.output if type(item) is Reasoning)
        if thought:
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = calls
        assert state.ended is not None
        choice: CompletionChoice = {
            "index": 0,
            "message": message,
            "logprobs": _logprobs([entry for part in parts for entry in part.logprobs]),
            "finish_reason": _FINISH_REASONS.get(state.ended.ended_by, "stop"),
        }
        return {
            "id": state.id,
            "object": "chat.completion",
            "created": state.requested.at // 1000,
            "model": state.requested.model,
            "choices": [choice],
            "usage": _usage(state.usage),
            "ended_by": state.ended.ended_by,
        }

    def frames(self, changes: list[Change]) -> list[bytes]:
        frames: list[bytes] = []
        for change in changes:
            match change:
                case TextGrew():
                    form = self._forms.get(change.channel) or self._new_form(change.channel)
                    # One chunk for each of the engine's. This line runs once per token.
                    frames += map(form.__mod__, map(encode, change.deltas))
                    if change.logprobs:
                        end = _NO_LOGPROBS.replace(b"null", encode(_logprobs(change.logprobs)), 1)
                        frames[-1] = frames[-1].removesuffix(_NO_LOGPROBS) + end
                case Began():
                    frames.append(self._chunk({"role": "assistant", "content": ""}))
                case StillWorking():
                    frames.append(self._chunk({}))
                case Concluded():
                    frames += self._last_frames(change)
        return frames

    def broken(self, problem: Problem) -> bytes:
        return b"data: %b\n\n" % encode(chat_error(problem))

    def _frame(self, **fields: object) -> bytes:
        requested = self._state.requested
        chunk = {
            "id": requested.id,
            "object": "chat.completion.chunk",
            "created": requested.at // 1000,
            "model": requested.model,
            **fields,
        }
        return b"data: %b\n\n" % encode(chunk)

    def _chunk(self, delta: Json, finish: str | None = None, **fields: object) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return self._frame(choices=[choice], **fields)

    def _new_form(self, channel: str) -> bytes:
        key = "content" if channel == "text" else "reasoning_content"
        before, _, after = self._chunk({key: ""}).replace(b"%", b"%%").rpartition(b'""')
        form = self._forms[channel] = before + b"%b" + after
        return form

    def _last_frames(self, change: Concluded) -> list[bytes]:
        problem = problem_of(self._state)
        if problem:
            return [self.broken(problem)]
        frames = [
            self._chunk({"tool_calls": [{"index": index, **call}]})
            for index, call in enumerate(self._calls())
        ]
        ended_by = change.ended.ended_by
        frames.append(self._chunk({}, _FINISH_REASONS.get(ended_by, "stop"), ended_by=ended_by))
        if self._include_usage:
            frames.append(self._frame(choices=[], usage=_usage(self._state.usage)))
        return [*frames, b"data: [DONE]\n\n"]

    def _calls(self) -> list[Json]:
        calls: list[Json] = []
        for item in self._state.output:
            if type(item) is FunctionCall:
                function = {"name": item.name, "arguments": item.arguments}
                calls.append({"id": item.call_id, "type": "function", "function": function})
            elif type(item) is CustomToolCall:
                custom = {"name": item.name, "input": item.input}
                calls.append({"id": item.call_id, "type": "custom", "custom": custom})
        return calls


def _logprobs(entries: list[Logprob]) -> ChatLogprobs | None:
    return {"content": entries, "refusal": None} if entries else None


def _usage(usage: Usage) -> CompletionUsage:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
