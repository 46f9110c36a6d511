"""Telling apart calls that a client gave one id, as some engines number every call `call_0`."""

from __future__ import annotations

from collections import deque

from msgspec.structs import replace

from orchestrator.core.items import (
    ActionCall,
    ActionOutput,
    CustomToolCall,
    CustomToolCallOutput,
    FunctionCall,
    FunctionCallOutput,
    Item,
    Message,
)

_CALLS = (FunctionCall, CustomToolCall, ActionCall)


def with_distinct_call_ids(items: list[Item]) -> list[Item]:
    """Results go to such calls in order. An id that only comes again in a later batch stays."""
    given = [item.call_id for item in items if isinstance(item, _CALLS)]
    if len(set(given)) == len(given):
        return items
    distinct = items.copy()
    batch: dict[str, Item] = {}  # the calls since the last result or user message
    waiting: dict[str | None, deque[str]] = {}
    for index, item in enumerate(items):
        if isinstance(item, _CALLS):
            first = batch.setdefault(item.call_id, item)
            if first is item:
                waiting[item.call_id] = deque([item.call_id])
            elif not (item.id and item == first):  # otherwise it is one call, sent twice
                call_id = f"{item.call_id}#{index}"
                waiting[item.call_id].append(call_id)
                distinct[index] = replace(item, call_id=call_id)
        elif isinstance(item, FunctionCallOutput | CustomToolCallOutput | ActionOutput):
            batch.clear()
            if waiting.get(item.call_id):
                distinct[index] = replace(item, call_id=waiting[item.call_id].popleft())
        elif type(item) is Message and item.role == "user":
            batch.clear()
    return distinct
