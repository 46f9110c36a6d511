"""When a history is long enough to summarise, and what a summary cannot stand for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import json
from msgspec.structs import replace

from orchestrator.core import ids
from orchestrator.core import items as it
from orchestrator.core.deferred import clients_part, providers_part
from orchestrator.core.description import Kind, describe
from orchestrator.core.resending import leading_instructions
from orchestrator.core.reviews import as_approved
from orchestrator.core.sources import SEARCHES, numbers_in_summaries, read_sources, sources_text
from orchestrator.core.tools import TOOL_SEARCH

_CHARACTERS_PER_TOKEN = 4
_IMAGE_CHARACTERS = 4000  # an image costs about as much as this text, whatever its bytes
_MARKUP_CHARACTERS = 32
_MEASURED_AS_TEXT: set[Kind] = {
    "user",
    "assistant",
    "system",
    "developer",
    "server_call",
    "result",
}


def tokens_since_summary(history: Sequence[it.Item]) -> float:
    """An estimate of what a new summary would take out of the prompt."""
    size = 0
    for item in reversed(history):
        if isinstance(item, it.Compaction):
            break
        size += characters_of(item)
    return size / _CHARACTERS_PER_TOKEN


def compacted(history: Sequence[it.Item], summary: it.Compaction) -> list[it.Item]:
    """The items that a client sends from now on, in place of `history`."""
    kept: list[it.Item] = []
    waiting: dict[str | None, list[it.Item]] = {}  # the current exchange's calls with no result
    for item in as_approved(history):
        match item:
            case it.Message() if item.role != "assistant":
                kept.append(item)
                if item.role == "user":
                    waiting.clear()
            case it.AdditionalTools():
                kept.append(item)
            case it.FunctionCall() | it.CustomToolCall() | it.ToolSearchCall() | it.ActionCall():
                waiting[item.call_id] = [item]
            case it.FunctionCallOutput() | it.CustomToolCallOutput() | it.ActionOutput():
                waiting.pop(item.call_id, None)
            case it.ToolSearchOutput():
                waiting.pop(item.call_id, None)
                if clients_part(item):
                    kept.append(it.AdditionalTools(role="developer", tools=clients_part(item)))
            case it.McpApprovalRequest() if ids.is_review(item.id):
                pass
            case it.McpApprovalResponse() if ids.is_review(item.approval_request_id):
                pass
            case it.McpApprovalRequest():
                waiting[item.id] = [item]
            case it.McpApprovalResponse(approve=True):
                waiting.setdefault(item.approval_request_id, []).append(item)
            case it.McpApprovalResponse() | it.McpCall() if item.approval_request_id:
                waiting.pop(item.approval_request_id, None)
    # Here they leave the user's messages in one run, which the prompt keeps.
    start = leading_instructions(kept)
    kept[start:start] = _searches_still_needed(history, summary)
    return [*kept, summary, *(item for items in waiting.values() for item in items)]


def _searches_still_needed(history: Sequence[it.Item], summary: it.Compaction) -> Iterator[it.Item]:
    """For the sources that the summary cites, and the servers' tools that are loaded.

    They stand before the summary, so the prompt does not show them.
    """
    cited = set(numbers_in_summaries([summary]))
    calls = {}
    for item in history:
        if type(item) is it.McpCall and item.hosted in SEARCHES:
            sources = [each for each in read_sources(item.output) if each.number in cited]
            if sources:
                yield replace(item, output=sources_text(sources), approval_request_id=None)
        elif type(item) is it.McpCall and item.hosted == TOOL_SEARCH:
            calls[ids.origin(item.id)] = replace(item, approval_request_id=None)
        elif type(item) is it.ToolSearchOutput and any(providers_part(item)):
            search = calls.get(ids.origin(item.id))
            yield from (search, item) if search else ()


def characters_of(item: it.Item) -> int:
    return _MARKUP_CHARACTERS + _characters(item)


def _length(text: str) -> int:
    """In bytes, since other scripts take more tokens for a character."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _characters(item: it.Item) -> int:
    if type(item) is it.Message and item.role == "user" and len(item.content) == 1:
        part = item.content[0]
        if type(part) is it.InputText:  # most items, and describing one costs more than the rest
            return _length(part.text)
    if type(item) is it.Reasoning:
        return len(item.text) or sum(len(part.text) for part in item.summary)
    described = describe(item)
    if described.kind not in _MEASURED_AS_TEXT:
        stays = described.kind in ("listing", "loaded_tools")  # tools stay in the prompt
        return 0 if stays else len(json.encode(item))
    size = _length(described.result or "") + described.result_images * _IMAGE_CHARACTERS
    if described.kind == "user" and type(item) is it.Message:
        size += _IMAGE_CHARACTERS * sum([isinstance(part, it.Clip) for part in item.content])
    for text in described.parts:
        size += _IMAGE_CHARACTERS if text is None else _length(text)
    return size
