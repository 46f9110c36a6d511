"""Reading a session's items, once and in order, into entries.

The log holds a flat list of items, and a template expects turns. An entry is a plain message, or an
assistant's turn that gathers one generation's reasoning, text and calls. A result or an approval
may come much later, and is filed under its call.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any, cast

from msgspec import DecodeError, json
from msgspec.structs import replace

from orchestrator.core import ids
from orchestrator.core import items as it
from orchestrator.core.citations import KnownSources
from orchestrator.core.deferred import found_text
from orchestrator.core.request import Request
from orchestrator.core.results import NOT_SENT
from orchestrator.core.sources import sources_in
from orchestrator.core.suspension import suspension_id
from orchestrator.core.toolbox import Toolbox
from orchestrator.core.tools import TOOL_SEARCH
from orchestrator.engine import ChatMessage
from orchestrator.prompting.content_parts import (
    chat_part,
    image_part,
    text_part,
    texts_of,
    with_images_if,
    without_billing_header,
)
from orchestrator.prompting.entries import (
    NOT_RUN,
    NOTICE,
    AssistantTurn,
    Entry,
    PastCall,
    abridged,
    first_user,
    generation_of,
    last_user,
    newest_calls,
)
from orchestrator.prompting.loaded_tools import LoadedTools, definitions_text, tool_names

_NOT_APPROVED = "Not run: this call has not been approved."
_SUSPENDED = "Not finished: this call is paused, and part of its work may be done."
_INTERRUPTED = "Outcome unknown: the call was interrupted, and may have run."
_SUMMARY = (
    "The rest of the conversation so far was replaced by this summary:\n\n{}\n\n"
    "Carry on from there, with any request above that is still open."
)
_LEFT_OUT = it.InputText("[An image is left out: this model takes text only.]")
_INSTRUCTING = ("system", "developer")
_TEXT_PARTS = (it.InputText, it.OutputText)
_UNFINISHED = ("in_progress", "incomplete")


class HistoryReader:
    """The arguments are those of `Transcript`."""

    def __init__(
        self,
        request: Request,
        history: Sequence[it.Item],
        toolbox: Toolbox,
        *,
        images: bool | None,
        clips: Container[str],
        defines_tools: bool,
        edition: int,
    ) -> None:
        self._request = request
        self._history = history
        self._toolbox = toolbox
        self._images = images
        self._clips = clips
        self._loaded_tools = LoadedTools(request, history, toolbox) if defines_tools else None
        self._edition = edition
        self._calls: dict[str | None, PastCall] = {}  # by call id, or by approval request id
        self._waiting: dict[str | None, tuple[it.Item, int]] = {}  # calls not run, and their turn
        self._searches: dict[ids.Origin | None, PastCall] = {}  # our own, for tools
        self._answered: PastCall | None = None  # the call that got the latest result
        self._turns = 0
        self._turn: AssistantTurn | None = None
        self.entries: list[Entry] = []
        self.kept = 0  # the entries up to the last summary are never dropped
        self.announced: set[str] = set()  # tools that a system message defines
        self.old_clips: set[str] = set()  # the kinds that are shown, outside the newest message
        for item in history:
            if type(item) is it.Message:
                self._read_message(item)
            else:
                self._read(item)

    @cached_property
    def _last_compaction(self) -> it.Item:
        return next(item for item in reversed(self._history) if isinstance(item, it.Compaction))

    @cached_property
    def _sources(self) -> KnownSources:
        return KnownSources(sources_in(self._history))

    def _as_written(self, part: it.Part) -> it.Part:
        """With its markers, so that the cached prefix holds and the model goes on citing."""
        if type(part) is it.OutputText and part.annotations:
            return it.OutputText(self._sources.as_written(part))
        return part

    def _read_message(self, item: it.Message) -> None:
        if item.abandoned:
            return
        parts = item.content
        role = item.role
        if len(parts) == 1 and isinstance(parts[0], _TEXT_PARTS) and role not in _INSTRUCTING:
            content: str | list[dict[str, Any]] = parts[0].text
            if type(parts[0]) is it.OutputText and parts[0].annotations:
                content = self._sources.as_written(parts[0])
        elif role in _INSTRUCTING:
            texts = texts_of(self._parts_of(item))
            content = "\n\n".join(filter(None, map(without_billing_header, texts)))
            if not content:
                return
        elif role == "user":
            content = self._users_content(item, self._parts_of(item))
        else:
            content = "".join(texts_of(list(map(self._as_written, self._parts_of(item)))))
        if role != "assistant":
            self._say(role, content)
        elif content and isinstance(content, str):
            turn = self._turn_of(item)
            if turn.cut or item.status in _UNFINISHED:
                self._note_cut(turn, item, turn.text)
            turn.text.append(content)

    def _note_cut(
        self, turn: AssistantTurn, item: it.Message | it.Reasoning, texts: list[str]
    ) -> None:
        """An item that a client sends back to be continued takes the place of our copy of it."""
        generation = generation_of(item.id) if self._edition else None
        if texts and generation and generation == generation_of(turn.cut):
            texts.pop()
            turn.mid_thought = False
        elif generation and item.status in _UNFINISHED:
            turn.cut = item.id
        elif type(item) is it.Message:
            turn.cut = None

    def _parts_of(self, item: it.Message) -> list[it.Part]:
        # Only a new image is worth refusing the request for: the client resends an old one.
        if self._images is False and self._edition and item is not self._history[-1]:
            return [_LEFT_OUT if type(part) is it.InputImage else part for part in item.content]
        return item.content

    def _users_content(self, item: it.Message, parts: list[it.Part]) -> str | list[dict[str, Any]]:
        kinds = {part.kind for part in parts if isinstance(part, it.Clip)}
        # A new clip always stays, so that its sender hears of it if it cannot be used.
        if kinds and [item] != self._request.input[-1:]:
            kinds = {kind for kind in kinds if kind in self._clips}
            self.old_clips |= kinds
        if not (kinds or any(isinstance(part, it.InputImage) for part in parts)):
            return "\n".join(texts_of(parts))
        return [chat_part(part, kinds) for part in parts]

    def _read(self, item: it.Item) -> None:
        match item:
            case it.McpCall():
                self._read_server_call(item)
            case it.Reasoning(abandoned=False):
                text = item.text or "\n\n".join(part.text for part in item.summary)
                if text:
                    self._think(item, text)
            case it.FunctionCall():
                name = self._toolbox.client_name(item.namespace, item.name)
                self._await(item.call_id, item, name, item.arguments)
            case it.CustomToolCall():
                name = self._toolbox.client_name(item.namespace, item.name)
                arguments = {"input": item.input}
                self._await(item.call_id, item, name, _dump(arguments))
            case it.ToolSearchCall():
                self._await(item.call_id, item, "tool_search", _dump(item.arguments))
            case it.FunctionCallOutput() | it.CustomToolCallOutput() | it.ActionOutput():
                output = item.result if isinstance(item, it.ActionOutput) else item.output
                parts = [it.InputText(output)] if isinstance(output, str) else output
                images = [part.image_url for part in parts if isinstance(part, it.InputImage)]
                self._read_output(item.call_id, "\n".join(texts_of(parts)), images)
            case it.ActionCall():
                self._await(item.call_id, item, item.name, item.arguments)
            case it.ToolSearchOutput():
                text = found_text(tool_names(item, self._toolbox))
                search = self._searches.get(ids.origin(item.id))
                if search:
                    search.results = [text]
                    self._answered = search
                else:
                    self._read_output(item.call_id, text, [])
                self._define(item)
            case it.AdditionalTools():
                self._define(item)
            case it.McpApprovalResponse() if ids.is_question(item.approval_request_id):
                # Questions and their answers are the provider's. The model sees only its call.
                self._repeat_call(ids.question_id(item.approval_request_id), if_turns_followed=True)
            case it.McpApprovalRequest() if not ids.is_question(item.id):
                name = self._toolbox.name_of(item.server_label, item.name)
                self._await(item.id, item, name, item.arguments).missing = _NOT_APPROVED
            case it.McpApprovalResponse():
                self._repeat_call(item.approval_request_id, if_turns_followed=True)
                asked = self._calls.get(item.approval_request_id)
                if asked:
                    denial = f"Not run: the user refused this call. {item.reason or ''}".rstrip()
                    asked.missing = NOT_RUN if item.approve else denial
                    self._close_turn()
            case it.Compaction() if item is self._last_compaction:
                self._compact(item)

    def _think(self, item: it.Reasoning, text: str) -> None:
        turn = self._turn_of(item)
        ours = generation_of(item.id) is not None
        if turn.cut or item.status in _UNFINISHED:
            self._note_cut(turn, item, turn.reasoning)
        if turn.mid_thought and ours and self._edition:
            turn.reasoning[-1] += text
        else:
            turn.reasoning.append(text)
        turn.mid_thought = item.status in _UNFINISHED

    def _await(self, key: str | None, item: it.Item, name: str, arguments: str) -> PastCall:
        """Add a call whose result is another item. A client may send it again with that result."""
        if item.id and (earlier := self._waiting.get(key)) and earlier[0].id == item.id:
            call = self._calls.get(key)
            if call and earlier[1] == self._turns:
                return call
        call = self._calls[key] = self._add_call(item, name, arguments)
        self._waiting[key] = item, self._turns
        return call

    def _repeat_call(self, key: str | None, *, if_turns_followed: bool) -> None:
        """Show a call again beside its answer, which the model would otherwise not see as news."""
        earlier = self._waiting.get(key)
        if earlier:
            item, turn = earlier
            if key not in self._calls or (if_turns_followed and turn != self._turns):
                self._read(item)

    def _read_server_call(self, item: it.McpCall) -> None:
        if item.status == "incomplete":
            return
        unsent = isinstance(item.error, it.ProtocolError) and item.error.code == NOT_SENT
        if item.approval_request_id and not unsent:
            self._waiting.pop(item.approval_request_id, None)
        call = self._calls.get(item.approval_request_id) if item.approval_request_id else None
        if call is None:
            name = self._toolbox.name_of(item.server_label, item.name)
            call = self._add_call(item, name, item.arguments)
        suspension = suspension_id(item)
        if suspension:
            call.missing = _SUSPENDED
            self._calls[suspension] = call
            self._waiting[suspension] = replace(item, approval_request_id=None), self._turns
            return self._close_turn()
        result = item.result_text
        if result is None:
            result = "" if item.status == "completed" else _INTERRUPTED
        # Nobody chose to send these, so they must not break a model that may take no images.
        result, images = with_images_if(result, item.images or (), self._images is True)
        call.results = [result, NOTICE.format(item.notice)] if item.notice else [result]
        call.images = list(images)
        if item.hosted == TOOL_SEARCH and ids.origin(item.id):
            self._searches[ids.origin(item.id)] = call
        self._answered = call
        self._close_turn()

    def _read_output(self, call_id: str | None, text: str, images: Sequence[str]) -> None:
        text, images = with_images_if(text, images, self._images is not False)
        self._repeat_call(call_id, if_turns_followed=False)
        self._waiting.pop(call_id, None)
        call = self._calls.get(call_id)
        if call:
            call.results.append(text)
            call.images += images
            self._answered = call
            self._close_turn()
        else:
            # Templates refuse a result that follows no call.
            text = f"The result of an earlier tool call:\n{text}"
            self._say("user", [text_part(text), *map(image_part, images)] if images else text)

    def _say(self, role: str, content: str | list[dict[str, Any]]) -> None:
        self.entries.append({"role": role, "content": content})
        self._turn = None

    def _close_turn(self) -> None:
        if self._turn:
            self._turn.answered = True

    def _turn_of(self, item: it.Item) -> AssistantTurn:
        """Our ids say which generation wrote an item. Others' items go by their neighbours."""
        turn = self._turn
        if turn:
            ours = generation_of(turn.item_id)
            its = generation_of(item.id)
            if ours and its:
                if ours == its:
                    return turn
                # What follows a prefill goes on with it. After an answer, reasoning begins a turn.
                anew = type(item) is it.Reasoning and turn.text
                if turn.cut and not (turn.calls or anew):
                    turn.item_id = item.id
                    return turn
            elif not turn.answered or (isinstance(item, it.McpCall) and not ours):
                turn.item_id = turn.item_id if ours else item.id
                return turn
        turn = self._turn = AssistantTurn(item.id)
        self.entries.append(turn)
        self._turns += 1
        return turn

    def _add_call(self, item: it.Item, name: str, arguments: str) -> PastCall:
        turn = self._turn_of(item)
        origin = ids.origin(item.id)
        ours = origin is not None and origin.generation != ids.INPUT
        position = origin.position if origin and ours else len(turn.calls)
        shown = _object(arguments)
        call = PastCall(name, shown or "{}", position)
        if shown is None and self._edition and arguments.strip() not in ("", "null"):
            call.unshown = arguments
        turn.calls.append(call)
        return call

    def _compact(self, item: it.Compaction) -> None:
        """Keep the instructions, and the request that the model was working on."""
        entries = self.entries
        last = first = last_user(entries)
        if not any(isinstance(entry, AssistantTurn) for entry in entries[last + 1 :]):
            while first > 0 and isinstance(entries[first - 1], dict):
                first -= 1
        self.entries = [
            entry
            for index, entry in enumerate(entries)
            if isinstance(entry, dict) and (entry["role"] in _INSTRUCTING or index >= first)
        ]
        opening = first_user(entries)
        if item.automatic and 0 <= opening < first:
            # Only instructions precede it, and they have all stayed.
            place = sum(isinstance(entry, dict) for entry in entries[:opening])
            self.entries.insert(
                place, abridged(cast(ChatMessage, entries[opening]), item.first_room)
            )
        self._say("user", _SUMMARY.format(item.summary))
        self.kept = len(self.entries)
        newest = newest_calls(entries) if item.automatic else None
        stay = newest.calls if newest else []
        if newest:
            self.entries.append(newest)
        self._calls = {
            key: call for key, call in self._calls.items() if any(call is each for each in stay)
        }

    def _define(self, item: it.AdditionalTools | it.ToolSearchOutput) -> None:
        tools = self._loaded_tools.of(item) if self._loaded_tools else []
        if self._answered and self._turn and self._turn.answered:
            self._answered.loaded += tools
        elif tools:
            self._say("system", definitions_text(tools))
            self.announced.update(tool.name for tool in tools)


def _dump(value: Any) -> str:
    return json.encode(value).decode()


def _object(arguments: str) -> str | None:
    """Arguments as a JSON object, if they are one."""
    try:
        value = json.decode(arguments)
        if isinstance(value, str):
            arguments = value
            value = json.decode(value)
    except (DecodeError, RecursionError):
        return None
    return arguments if isinstance(value, dict) else None
