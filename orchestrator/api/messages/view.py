"""The fold as a Messages client sees it: content blocks, whole or as events.

Blocks cannot overlap, while a batch's server calls run together and return in any order. So a
batch shows as all its uses, then all its results in call order.
"""

from __future__ import annotations

from itertools import groupby
from typing import Literal, NotRequired, TypedDict, cast

from msgspec import Raw

from orchestrator.api.body import Json
from orchestrator.api.endpoint import encode
from orchestrator.api.extras import beside
from orchestrator.api.late_opening import once_answered
from orchestrator.api.messages import hosted
from orchestrator.api.messages.citations import CitedBlocks
from orchestrator.api.messages.errors import FailedMessage, messages_error
from orchestrator.api.messages.history import signature
from orchestrator.api.messages.use_ids import use_id
from orchestrator.core import ids
from orchestrator.core.changes import (
    Began,
    Change,
    Concluded,
    ItemClosed,
    ItemOpened,
    ModelChanged,
    StillWorking,
    TextCited,
    TextGrew,
)
from orchestrator.core.citations import has_annotations
from orchestrator.core.display import waiting_notice
from orchestrator.core.events import EndedBy, Usage
from orchestrator.core.items import FunctionCall, Item, McpCall, Message, ProtocolError, Reasoning
from orchestrator.core.problems import Problem, problem_of
from orchestrator.core.results import NOT_SENT
from orchestrator.core.spending import shown_usage
from orchestrator.core.state import State
from orchestrator.core.tools import HostedTool, McpTool

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]

_STOP_REASONS: dict[EndedBy, StopReason] = {"truncation": "max_tokens", "client_calls": "tool_use"}
_NO_INPUT = Raw(b"{}")
_DELTA = (
    'event: content_block_delta\ndata: {{"type":"content_block_delta","index":{0},'
    '"delta":{{"type":"{1}_delta","{1}":%b}}}}\n\n'
)


class ContentBlock(TypedDict):
    type: Literal[
        "text",
        "thinking",
        "tool_use",
        "mcp_tool_use",
        "mcp_tool_result",
        "server_tool_use",
        "web_search_tool_result",
        "code_execution_tool_result",
        "tool_search_tool_result",
    ]


class _TextContent(ContentBlock):
    text: str
    citations: NotRequired[list[Json]]


class _ThinkingContent(ContentBlock):
    thinking: str
    signature: str


class _UseContent(ContentBlock):
    id: str | None
    name: str
    server_name: NotRequired[str]
    input: Raw


class _ResultContent(ContentBlock):
    tool_use_id: str | None
    is_error: bool
    content: list[_TextContent]


class _Stop(TypedDict):
    stop_reason: StopReason
    stop_sequence: str | None
    ended_by: EndedBy
    warnings: NotRequired[list[str]]
    container: NotRequired[Json]


class _MessageBase(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: Json


class _UnfinishedMessage(_MessageBase):
    stop_reason: None
    stop_sequence: None


class MessageObject(_MessageBase, _Stop):
    pass


class MessagesView:
    def __init__(self, state: State) -> None:
        self._state = state
        self._model = state.requested.served_as or state.requested.model
        self._undecided = bool(state.requested.fallback)  # which model will answer
        self._omits_thinking = "reasoning.encrypted_content" in state.request.include
        asked = state.requested.content.asked or state.request
        self._has_servers = any(isinstance(tool, McpTool) for tool in asked.tools)
        self._hosted = [tool for tool in asked.tools if isinstance(tool, HostedTool)]
        self._frames: list[bytes] = []
        self._index = -1  # of the last block begun
        self._delta_form = b""  # empty while the text is not shown
        self._cited: CitedBlocks | None = None  # of the open message, once it has a citation
        self._block_start = 0  # in its message's text
        self._cited_to = 0  # where that block ends, if it is cited
        self._batch: int | None = None
        self._unanswered: dict[int, McpCall | None] = {}  # uses shown, and results held back

    def whole(self) -> MessageObject:
        state = self._state
        content: list[ContentBlock] = []
        for _, run in groupby(filter(self._shows, state.output), _batch):
            items = list(run)
            content += (block for item in items for block in self._blocks(item))
            content += [self._result(item) for item in items if type(item) is McpCall]
        notice = waiting_notice(state)
        if notice:
            content.append(_TextContent(type="text", text=notice))
        self._model = state.requested.served_as or state.model
        message = self._message(content, self._final_usage())
        problem = problem_of(state)
        if problem:
            raise FailedMessage(problem, message)
        return {**message, **self._stop()}

    def frames(self, changes: list[Change]) -> list[bytes]:
        frames: list[bytes] = []
        self._frames = frames
        if self._undecided:
            waited, changes = once_answered(changes)
            for _ in range(waited):
                self._emit("ping")
            self._undecided = Began() not in changes
        for change in changes:
            match change:
                case TextGrew():
                    if self._cited_to:
                        self._divide()
                    if self._delta_form:
                        # One event for each of the engine's chunks. This line runs once per token.
                        frames += map(self._delta_form.__mod__, map(encode, change.deltas))
                case ItemOpened() if self._shows(change.item):
                    self._item_opened(change.index, change.item)
                case ItemClosed() if self._shows(change.item):
                    self._item_closed(change.index, change.item)
                case TextCited() if not change.citation.file_id:
                    self._cite(change)
                case Began():
                    self._emit("message_start", message=self._message([], _usage(Usage())))
                case ModelChanged():
                    self._model = change.requested.served_as or change.requested.model
                case StillWorking():
                    self._emit("ping")
                case Concluded():
                    self._finished()
        return frames

    def broken(self, problem: Problem) -> bytes:
        self._frames = []
        self._fail(problem)
        return b"".join(self._frames)

    def _shows(self, item: Item) -> bool:
        if type(item) is McpCall:
            # The gate's refusals have no arguments, and this API no way to mark a use as not run.
            return (self._has_servers or self._is_native(item)) and bool(item.arguments)
        return isinstance(item, Message | Reasoning | FunctionCall)

    def _is_native(self, call: McpCall) -> bool:
        """A served agent's own hosted tools are shown no more than its others."""
        return any(tool.kind == call.hosted for tool in self._hosted)

    def _use(self, call: FunctionCall | McpCall, input: Raw) -> _UseContent:
        if isinstance(call, McpCall) and self._is_native(call):
            name = hosted.use_name(call, self._hosted)
            return {"type": "server_tool_use", "id": call.id, "name": name, "input": input}
        return _use(call, input)

    def _result(self, call: McpCall) -> ContentBlock:
        if self._is_native(call):
            return cast("ContentBlock", hosted.result_block(call, self._state))
        return _result(call)

    def _final_usage(self) -> Json:
        usage = _usage(shown_usage(self._state))
        if self._hosted:
            usage["server_tool_use"] = hosted.searches_made(self._state.output)
        return usage

    def _message(self, content: list[ContentBlock], usage: Json) -> _UnfinishedMessage:
        return {
            "id": self._state.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _blocks(self, item: Item) -> list[ContentBlock]:
        if type(item) is Message and has_annotations(item):
            return cast("list[ContentBlock]", list(CitedBlocks(self._state).whole(item)))
        return [self._block(item)]

    def _block(self, item: Item) -> ContentBlock:
        if isinstance(item, FunctionCall | McpCall):
            return self._use(item, Raw(_input(item)))
        if isinstance(item, Reasoning):
            thinking = "" if self._omits_thinking else item.text
            return _ThinkingContent(type="thinking", thinking=thinking, signature=signature(item))
        assert isinstance(item, Message)
        return _TextContent(type="text", text=item.text)

    def _stop(self) -> _Stop:
        state = self._state
        assert state.ended is not None
        ended_by = state.ended.ended_by
        finished = state.generations[-1].finished if state.generations else None
        sequence = finished.content.stop_sequence if finished and ended_by == "answer" else None
        reason = _STOP_REASONS.get(ended_by, "end_turn")
        stop: _Stop = {"stop_reason": reason, "stop_sequence": None, "ended_by": ended_by}
        if sequence in state.request.stop:
            stop["stop_reason"] = "stop_sequence"
            stop["stop_sequence"] = sequence
        container = hosted.container_used(state) if self._hosted else None
        if container:
            stop["container"] = container
        if state.warnings:
            stop["warnings"] = state.warnings
        if finished and finished.content.extras:
            fields = beside(self._message([], {}), finished.content.extras)
            cast("Json", stop).update(fields)
        return stop

    def _emit(self, kind: str, /, **fields: object) -> None:
        data = encode({"type": kind, **fields})
        self._frames.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def _begin(self, block: ContentBlock) -> None:
        self._index += 1
        self._emit("content_block_start", index=self._index, content_block=block)

    def _end(self, last_delta: Json | None = None) -> None:
        if last_delta:
            self._emit("content_block_delta", index=self._index, delta=last_delta)
        self._emit("content_block_stop", index=self._index)

    def _item_opened(self, index: int, item: Item) -> None:
        batch = _batch(item)
        if batch != self._batch:
            self._batch = batch
            self._send_results()
        if isinstance(item, FunctionCall | McpCall):
            self._begin(self._use(item, _NO_INPUT))
            self._end({"type": "input_json_delta", "partial_json": _input(item)})
            if isinstance(item, McpCall):
                self._unanswered[index] = None
        elif isinstance(item, Reasoning):
            self._begin(_ThinkingContent(type="thinking", thinking="", signature=""))
            shown = not self._omits_thinking
            self._delta_form = _DELTA.format(self._index, "thinking").encode() if shown else b""
        else:
            self._cited = None
            self._begin_text(0)

    def _begin_text(self, start: int) -> None:
        self._begin(_TextContent(type="text", text=""))
        self._delta_form = _DELTA.format(self._index, "text").encode()
        self._block_start = start

    def _cite(self, change: TextCited) -> None:
        cited = self._cited = self._cited or CitedBlocks(self._state)
        shown = cited.shown(change.citation, change.statement, self._block_start)
        delta = {"type": "citations_delta", "citation": shown}
        self._emit("content_block_delta", index=self._index, delta=delta)
        if cited.divides:
            self._cited_to = change.citation.end

    def _divide(self) -> None:
        self._end()
        self._begin_text(self._cited_to)
        self._cited_to = 0

    def _item_closed(self, index: int, item: Item) -> None:
        if isinstance(item, Message):
            self._end()
            self._cited_to = 0
        elif isinstance(item, Reasoning):
            self._end({"type": "signature_delta", "signature": signature(item)})
        elif isinstance(item, McpCall):
            self._unanswered[index] = item
            # A call that was not sent closes at once, before the rest of its batch has opened.
            if not (isinstance(item.error, ProtocolError) and item.error.code == NOT_SENT):
                self._send_results()

    def _send_results(self, *, skip_running: bool = False) -> None:
        for index, call in list(self._unanswered.items()):
            if call is not None:
                del self._unanswered[index]
                self._begin(self._result(call))
                self._end()
            elif not skip_running:
                return

    def _finished(self) -> None:
        problem = problem_of(self._state)
        if problem:
            return self._fail(problem)
        self._send_results()
        notice = waiting_notice(self._state)
        if notice:
            self._begin(_TextContent(type="text", text=""))
            self._end({"type": "text_delta", "text": notice})
        stop = self._stop()
        # After a round of server calls, another model may have gone on than the one that began.
        delta = {**stop, "model": self._model} if self._state.rerouted else stop
        self._emit("message_delta", delta=delta, usage=self._final_usage())
        self._emit("message_stop")

    def _fail(self, problem: Problem) -> None:
        self._send_results(skip_running=True)
        self._emit("error", **messages_error(problem) | {"request_id": self._state.id})


def _batch(item: Item) -> int | None:
    """The generation that made a server call. Other items are in no batch."""
    origin = ids.origin(item.id) if type(item) is McpCall else None
    return origin.generation if origin else None


def _use(call: FunctionCall | McpCall, input: Raw) -> _UseContent:
    if isinstance(call, FunctionCall):
        marked = use_id(call.call_id, call.arguments)
        return {"type": "tool_use", "id": marked, "name": call.name, "input": input}
    return {
        "type": "mcp_tool_use",
        "id": call.id,
        "name": call.name,
        "server_name": call.server_label,
        "input": input,
    }


def _input(call: FunctionCall | McpCall) -> str:
    """Only a call that the gate rejected can have arguments that are no object."""
    return call.arguments if call.arguments.lstrip().startswith("{") else "{}"


def _result(call: McpCall) -> _ResultContent:
    return {
        "type": "mcp_tool_result",
        "tool_use_id": call.id,
        "is_error": call.status != "completed",
        "content": [{"type": "text", "text": call.result_text or ""}],
    }


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    }
