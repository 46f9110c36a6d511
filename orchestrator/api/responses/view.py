"""The fold as a Responses client sees it: the response object, and its stream of events.

Both depend on the events alone, so a replay gives the bytes that the client got.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast

from msgspec import Meta, json
from msgspec.structs import replace

from orchestrator.api.body import Json
from orchestrator.api.endpoint import Cause
from orchestrator.api.extras import beside, extras_of
from orchestrator.api.responses.hosted import (
    CodeInterpreterCall,
    HostedCall,
    ShownItem,
    as_shown,
    opening_events,
)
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
from orchestrator.core.citations import annotation_of
from orchestrator.core.display import is_listing
from orchestrator.core.events import EndedBy, FinalStatus, Requested, Usage
from orchestrator.core.items import (
    ActionCall,
    CustomToolCall,
    FunctionCall,
    Item,
    McpCall,
    McpListTools,
    Message,
    OutputText,
    Reasoning,
    ReasoningText,
    ShellCall,
    SummaryText,
)
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request, ToolChoice
from orchestrator.core.spending import shown_usage
from orchestrator.core.state import State
from orchestrator.core.tools import TOOL_SEARCH, HostedToolSearch, McpTool, ToolSpec, label_of

_encode_lines = json.Encoder().encode_lines
_encode = json.Encoder().encode

_OUR_SEARCH = cast("ToolSpec", {"type": TOOL_SEARCH, "execution": "server"})

Status = FinalStatus | Literal["queued", "in_progress"]
# These two have the shape of the request's own types, with the defaults that those leave out.
_COMPONENTS = "#/components/schemas"
SpeltReasoning = Annotated[
    Json, Meta(extra_json_schema={"$ref": f"{_COMPONENTS}/ReasoningOptions"})
]
SpeltText = Annotated[Json, Meta(extra_json_schema={"$ref": f"{_COMPONENTS}/TextOptions"})]


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseObject(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Status
    ended_by: EndedBy | None
    warnings: NotRequired[list[str]]
    agent: NotRequired[str]
    error: Cause | None
    incomplete_details: dict[str, str] | None
    model: str
    output: list[ShownItem]
    usage: ResponseUsage | None
    previous_response_id: str | None
    conversation: dict[str, str] | None
    instructions: str | None
    tools: list[ToolSpec]
    tool_choice: Literal["auto", "none", "required"] | ToolChoice
    parallel_tool_calls: bool
    max_output_tokens: int | None
    max_tool_calls: int | None
    reasoning: SpeltReasoning
    text: SpeltText
    truncation: Literal["disabled", "auto"]
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    store: bool
    background: bool
    service_tier: str
    metadata: dict[str, str]
    safety_identifier: str | None
    prompt_cache_key: str | None
    user: str | None


class Deleted(TypedDict):
    id: str
    object: str
    deleted: bool


def begun_object(requested: Requested, status: Status = "in_progress") -> ResponseObject:
    """A response before it has any output."""
    request = _as_asked(requested)
    conversation = requested.conversation
    response: ResponseObject = {
        "id": requested.id,
        "object": "response",
        "created_at": requested.at // 1000,
        "completed_at": None,
        "status": status,
        "ended_by": None,
        "error": None,
        "incomplete_details": None,
        "model": requested.served_as or requested.model,
        "output": [],
        "usage": None,
        "previous_response_id": requested.parent,
        "conversation": {"id": conversation.id} if conversation else None,
        "instructions": request.instructions,
        "tools": _tools(requested),
        "tool_choice": request.tool_choice,
        "parallel_tool_calls": request.parallel_tool_calls,
        "max_output_tokens": request.max_output_tokens,
        "max_tool_calls": request.max_tool_calls,
        "reasoning": {"effort": request.reasoning.effort, "summary": request.reasoning.summary},
        "text": _text_options(requested),
        "truncation": request.truncation,
        "temperature": 1.0 if request.temperature is None else request.temperature,
        "top_p": 1.0 if request.top_p is None else request.top_p,
        "presence_penalty": request.presence_penalty or 0.0,
        "frequency_penalty": request.frequency_penalty or 0.0,
        "top_logprobs": request.top_logprobs or 0,
        "store": requested.visible,
        "background": requested.background,
        "service_tier": "default",
        "metadata": request.metadata,
        "safety_identifier": request.safety_identifier,
        "prompt_cache_key": request.prompt_cache_key,
        "user": request.user,
    }
    if requested.agent:
        response["agent"] = requested.agent
    return response


def _as_asked(requested: Requested) -> Request:
    """A served agent's instructions are not its caller's to read."""
    asked = requested.content.asked
    request = requested.content.request
    return (
        replace(request, instructions=asked.instructions, tools=asked.tools) if asked else request
    )


def response_object(state: State, include: Sequence[str] = ()) -> ResponseObject:
    response = begun_object(state.rerouted or state.requested, state.status)
    items = state.items()
    if state.request.extensions.hides_reasoning:
        items = [item for item in items if type(item) is not Reasoning]
    if state.requested.rules.shows_summary:
        items = list(map(_with_summary, items))
    include = (*state.request.include, *include)
    response["output"] = [as_shown(item, include) for item in items] if state.listings else [*items]
    if state.warnings:
        response["warnings"] = state.warnings
    ended = state.ended
    if ended:
        response["ended_by"] = ended.ended_by
        response["usage"] = usage_object(shown_usage(state))
        if ended.status == "completed":
            response["completed_at"] = ended.at // 1000
        elif ended.status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        elif ended.failure:
            response["error"] = {"code": ended.failure.code, "message": ended.content.message}
        extras = extras_of(state)
        if extras:
            cast("Json", response).update(beside(response, extras))
    return response


def usage_object(usage: Usage) -> ResponseUsage:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }


def _tools(requested: Requested) -> list[ToolSpec]:
    """Clients know one kind of provider, so one that came with the order is shown as that kind."""
    request = _as_asked(requested)
    if not requested.providers:
        return request.tools
    tools = request.tools
    if TOOL_SEARCH in requested.providers:
        tools = [_OUR_SEARCH if type(tool) is HostedToolSearch else tool for tool in tools]
    if requested.served_as:
        return tools
    named = set(map(label_of, request.server_tools))
    unnamed = [label for label in requested.providers if label not in named]
    given = [McpTool(server_label=label, require_approval="never") for label in unnamed]
    return [*given, *tools]


def _text_options(requested: Requested) -> SpeltText:
    text = requested.content.request.text
    shape = text.format
    if shape.type == "json_schema" and shape.name is None:
        shape = replace(shape, name="output")
    return {"format": shape, "verbosity": text.verbosity} if text.verbosity else {"format": shape}


def _at_first_sight(requested: Requested, changes: list[Change]) -> Requested:
    """A stream opens when it has something to show, which may be after a change of model."""
    for change in changes:
        if type(change) is ModelChanged:
            requested = change.requested
        elif type(change) is StillWorking or (
            type(change) is ItemOpened and not is_listing(change.item)
        ):
            break
    return requested


class ResponsesView:
    """Leaves out the events up to and including sequence number `after`."""

    def __init__(
        self,
        state: State,
        after: int = -1,
        encode: Callable[[object], bytes] = _encode,
        include: Sequence[str] = (),
    ) -> None:
        self._state = state
        self._requested = state.requested  # with the model that the stream has come to
        self._after = after
        self._encode = encode  # for all but deltas
        self._next = 0
        self._frames: list[bytes] = []
        self._delta_form: tuple[int, bytes] = (-1, b"")
        spec = state.requested.rules.reasoning_events == "open-responses"
        self._reasoning = "reasoning" if spec else "reasoning_text"
        self._shows_summary = state.requested.rules.shows_summary
        self._hides_reasoning = state.request.extensions.hides_reasoning
        self._include = (*state.request.include, *include)
        self._hidden: list[int] = []  # output indexes

    def whole(self) -> ResponseObject:
        return response_object(self._state, self._include)

    def frames(self, changes: list[Change]) -> list[bytes]:
        frames: list[bytes] = []
        self._frames = frames
        first = self._next
        if self._hides_reasoning:
            changes = list(self._without_reasoning(changes))
        for change in changes:
            match change:
                case TextGrew():
                    if self._shows_summary and change.channel != "text":
                        self._text_and_summary_grew(change)
                    else:
                        self._text_grew(change)
                case ItemOpened():
                    self._item_opened(change.index, as_shown(change.item, ()))
                case ItemClosed():
                    self._item_closed(change.index, as_shown(change.item, self._include))
                case TextCited():
                    self._emit(
                        "output_text.annotation.added",
                        item_id=change.item_id,
                        output_index=change.index,
                        content_index=0,
                        annotation_index=change.number,
                        annotation=annotation_of(change.citation),
                    )
                case Began():
                    self._began(changes)
                case ModelChanged():
                    self._requested = change.requested
                case StillWorking():
                    self._emit("in_progress", response=begun_object(self._requested))
                case Concluded():
                    status = change.ended.status
                    self._emit(
                        "incomplete" if status == "cancelled" else status, response=self.whole()
                    )
        return frames if first > self._after else frames[self._after + 1 - first :]

    def broken(self, problem: Problem) -> bytes:
        """Not in the log, so it takes no sequence number of its own: resume after the last one."""
        # The SDK's type is flat, and only the nested form makes it raise.
        flat = {"code": problem.code, "message": problem.message, "param": problem.param}
        event = {"type": "error", "sequence_number": max(self._next - 1, self._after), **flat}
        nested = {"error": {"type": "server_error", **flat}}
        return b"event: error\ndata: %b\n\n" % _encode(event | nested)

    def _without_reasoning(self, changes: list[Change]) -> Iterator[Change]:
        """The other items move up, so that their indexes are those of the response object."""
        hidden = self._hidden
        for change in changes:
            if not isinstance(change, ItemOpened | TextGrew | TextCited | ItemClosed):
                yield change
            elif type(change) is ItemOpened and type(change.item) is Reasoning:
                hidden.append(change.index)
            elif change.index not in hidden:
                yield replace(change, index=change.index - bisect_left(hidden, change.index))

    def _emit(self, name: str, /, **fields: Any) -> None:
        kind = f"response.{name}"
        data = self._encode({"type": kind, "sequence_number": self._next, **fields})
        self._frames.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))
        self._next += 1

    def _began(self, changes: list[Change]) -> None:
        requested = self._requested
        if requested.fallback and not requested.background:
            requested = _at_first_sight(requested, changes)
        begun = begun_object(requested)
        if requested.background:
            queued = begun_object(requested, "queued")
            self._emit("created", response=queued)
            self._emit("queued", response=queued)
        else:
            self._emit("created", response=begun)
        self._emit("in_progress", response=begun)

    def _text_grew(self, change: TextGrew) -> None:
        if self._delta_form[0] != change.index:
            kind = "output_text" if change.channel == "text" else self._reasoning
            logprobs = ',"logprobs":[]' if change.channel == "text" else ""
            form = (
                f'event: response.{kind}.delta\ndata: {{"type":"response.{kind}.delta",'
                f'"sequence_number":%d,"item_id":"{change.item_id}","output_index":{change.index},'
                f'"content_index":0,"delta":%b{logprobs}}}\n\n'
            )
            self._delta_form = (change.index, form.encode())
        # One event for each of the engine's chunks. This line runs once per token.
        numbered = enumerate(_encode_lines(change.deltas).splitlines(), self._next)
        self._frames += map(self._delta_form[1].__mod__, numbered)
        self._next += len(change.deltas)
        if change.logprobs:
            last = self._frames[-1].removesuffix(b"[]}\n\n")
            self._frames[-1] = b"%b%b}\n\n" % (last, _encode(change.logprobs))

    def _text_and_summary_grew(self, change: TextGrew) -> None:
        # They alternate, so that the stream does not depend on how the chunks were batched.
        form = (
            'event: response.reasoning_summary_text.delta\ndata: {"type":'
            '"response.reasoning_summary_text.delta","sequence_number":%d,'
            f'"item_id":"{change.item_id}","output_index":{change.index},'
            '"summary_index":0,"delta":%b}\n\n'
        ).encode()
        for delta in change.deltas:
            self._text_grew(replace(change, deltas=[delta]))
            self._frames.append(form % (self._next, _encode(delta)))
            self._next += 1

    def _item_opened(self, index: int, item: ShownItem) -> None:
        emit = self._emit
        where = {"item_id": item.id, "output_index": index}
        emit("output_item.added", output_index=index, item=_emptied(item))
        match item:
            case Message():
                emit("content_part.added", **where, content_index=0, part=OutputText(""))
            case Reasoning():
                emit("content_part.added", **where, content_index=0, part=ReasoningText(""))
                if self._shows_summary:
                    part = SummaryText("")
                    emit("reasoning_summary_part.added", **where, summary_index=0, part=part)
            case McpCall():
                emit("mcp_call.in_progress", **where)
                if item.arguments:
                    emit("mcp_call_arguments.delta", **where, delta=item.arguments)
                emit("mcp_call_arguments.done", **where, arguments=item.arguments)
            case McpListTools():
                emit("mcp_list_tools.in_progress", **where)
            case FunctionCall():
                emit("function_call_arguments.delta", **where, delta=item.arguments)
            case CustomToolCall():
                emit("custom_tool_call_input.delta", **where, delta=item.input)
            case ShellCall():
                for number, command in enumerate(item.action["commands"]):
                    place = {"output_index": index, "command_index": number}
                    emit("shell_call_command.added", **place, command="")
                    emit("shell_call_command.delta", **place, delta=command)
                    emit("shell_call_command.done", **place, command=command)
            case _ if isinstance(item, HostedCall):
                for name, fields in opening_events(item):
                    emit(name, **where, **fields)

    def _item_closed(self, index: int, item: ShownItem) -> None:
        emit = self._emit
        where = {"item_id": item.id, "output_index": index}
        match item:
            case Message(content=[OutputText() as part]):
                emit(
                    "output_text.done",
                    **where,
                    content_index=0,
                    text=part.text,
                    logprobs=part.logprobs,
                )
                emit("content_part.done", **where, content_index=0, part=part)
            case Reasoning(content=[thought]):
                emit(f"{self._reasoning}.done", **where, content_index=0, text=thought.text)
                emit("content_part.done", **where, content_index=0, part=thought)
                if self._shows_summary:
                    item = _with_summary(item)
                    summary = SummaryText(thought.text)
                    emit("reasoning_summary_text.done", **where, summary_index=0, text=summary.text)
                    emit("reasoning_summary_part.done", **where, summary_index=0, part=summary)
            case McpCall() if item.status != "calling":  # a suspended call has done neither
                emit(
                    "mcp_call.completed" if item.status == "completed" else "mcp_call.failed",
                    **where,
                )
            case McpListTools():
                emit("mcp_list_tools.completed", **where)
            case FunctionCall():
                emit(
                    "function_call_arguments.done",
                    **where,
                    name=item.name,
                    arguments=item.arguments,
                )
            case CustomToolCall():
                emit("custom_tool_call_input.done", **where, input=item.input)
            case _ if isinstance(item, HostedCall) and item.status == "completed":
                emit(f"{item.__struct_config__.tag}.completed", **where)
        emit("output_item.done", output_index=index, item=item)


def _with_summary(item: Item) -> Item:
    """Some clients ask for a summary of the reasoning, and read nothing else of it."""
    if type(item) is Reasoning and item.content:
        return replace(item, summary=[SummaryText(item.text)])
    return item


def _emptied(item: ShownItem) -> ShownItem:
    """An item as it is announced, before the events that fill it."""
    match item:
        case McpCall():
            return replace(item, arguments="")
        case FunctionCall():
            return replace(item, arguments="", status="in_progress")
        case CustomToolCall():
            return replace(item, input="", status="in_progress")
        case McpListTools():
            return replace(item, tools=[])
        case CodeInterpreterCall():
            return replace(item, code="")
        case ShellCall():
            return replace(item, action=item.action | {"commands": []}, status="in_progress")
        case ActionCall():
            return replace(item, status="in_progress")
    return item
