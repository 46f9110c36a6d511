"""A Chat Completions conversation as our items."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from orchestrator.api.chat.body import HistoryMessage
from orchestrator.api.parts import as_list, as_text, read_parts, read_result, type_of
from orchestrator.api.roles import read_message, role_of
from orchestrator.core import items as it
from orchestrator.core.tools import FunctionTool
from orchestrator.intake.conversion import convert, missing

_MOST_SEARCHED = 256  # or the work would grow with the square of a batch
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")


def as_objects(entries: list[Any]) -> list[Any]:
    """A null is no message, and any other bare value is the user's text."""
    return [
        entry if type(entry) is dict else {"role": "user", "content": as_text(entry)}
        for entry in entries
        if entry is not None
    ]


def chat_history(messages: list[HistoryMessage]) -> list[it.Item]:
    items: list[it.Item] = []
    unanswered: dict[str | None, str] = {}  # the names of the latest calls, by id
    last = len(messages) - 1
    for index, message in enumerate(messages):
        role = role_of(message.role)
        if message.tools:
            items.append(_added_tools(message.tools, f"messages[{index}].tools"))
        if role == "assistant":
            items += _said(message)
            if message.tool_calls or message.function_call:
                unanswered = {}
                for call in _calls(message, index):
                    unanswered[call.call_id] = call.name
                    items.append(call)
        elif role == "tool" and last:
            call_id = as_text(message.tool_call_id) or _first_unanswered(unanswered, message.name)
            unanswered.pop(call_id, None)
            output = read_result(message.content)
            items.append(it.FunctionCallOutput(call_id=call_id, output=output))
        elif role == "tool" and message.tool_call_id:
            output = read_result(message.content)
            items.append(it.FunctionCallOutput(call_id=str(message.tool_call_id), output=output))
        elif message.role == "tool":
            raise missing("messages[0].tool_call_id")
        elif message.content is not None or index == last:
            at = f"messages[{index}]" if index == last else None
            items.append(read_message(message.role, message.content, at, alone=not last))
    return items


def _said(message: HistoryMessage) -> Iterator[it.Item]:
    content = message.content or message.refusal
    thought = message.reasoning_content or message.reasoning or message.thinking
    thought = thought or message.thinking_blocks or message.reasoning_details
    if type(content) is list:
        thought = thought or [part for part in content if type_of(part) in _THOUGHTS]
        content = [part for part in content if type_of(part) not in _THOUGHTS]
    text = _thought_text(thought) if thought else ""
    if text:
        yield it.Reasoning(content=[it.ReasoningText(text)])
    if not content and type(message.audio) is dict:
        content = message.audio.get("transcript") or {"type": "audio"}
    if content:
        yield it.Message(role="assistant", content=read_parts(content, it.OutputText))


def _thought_text(thought: Any) -> str:
    """Text, or blocks that hold it under one of a few names. Sealed ones hold none."""
    texts = []
    for block in as_list(thought):
        if type(block) is dict:
            block = block.get("thinking") or block.get("text") or block.get("summary")
        for piece in as_list(block):
            texts.append(as_text(piece.get("text") if type(piece) is dict else piece))
    return "".join(texts)


def _calls(message: HistoryMessage, index: int) -> Iterator[it.FunctionCall | it.CustomToolCall]:
    for position, call in enumerate(as_list(message.tool_calls or message.function_call)):
        if type(call) is not dict:
            continue
        call_id = as_text(call.get("id")) or f"call_{index}_{position}"
        custom = call.get("custom")
        if type(custom) is dict:
            name = as_text(custom.get("name"))
            yield it.CustomToolCall(call_id=call_id, name=name, input=as_text(custom.get("input")))
            continue
        function = call["function"] if type(call.get("function")) is dict else call
        if function.get("name"):  # otherwise its result is shown as that of an earlier call
            name = as_text(function["name"])
            arguments = as_text(function.get("arguments")) or "{}"
            yield it.FunctionCall(call_id=call_id, name=name, arguments=arguments)


def _first_unanswered(calls: dict[str | None, str], name: Any) -> str | None:
    """A result without an id goes by its tool's name, or else by its place."""
    named = (call_id for call_id, called in islice(calls.items(), _MOST_SEARCHED) if called == name)
    return next(named, None) or next(iter(calls), None)


def _added_tools(tools: list[dict[str, Any]], at: str) -> it.AdditionalTools:
    return it.AdditionalTools(
        tools=[
            convert(tool.get("function"), FunctionTool, f"{at}[{index}].function")
            for index, tool in enumerate(tools)
        ]
    )
