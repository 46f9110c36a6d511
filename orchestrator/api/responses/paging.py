"""Lists of items, a page at a time."""

from __future__ import annotations

from typing import Annotated, Literal, TypedDict

from msgspec import Meta, Struct
from msgspec.structs import replace

from orchestrator.api.responses.hosted import EVERYTHING, ShownItem, as_shown
from orchestrator.api.responses.view import ResponseObject, response_object
from orchestrator.core.items import AdditionalTools, Item, McpCall, ToolSearchCall, ToolSearchOutput
from orchestrator.core.problems import not_found
from orchestrator.core.state import State


class Paging(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _Page(TypedDict):
    object: Literal["list"]
    first_id: str | None
    last_id: str | None
    has_more: bool


class ResponsePage(_Page):
    data: list[ResponseObject]


class ItemPage(_Page):
    data: list[ShownItem]


def response_list(states: list[State], *, has_more: bool) -> ResponsePage:
    return {
        "object": "list",
        "data": list(map(response_object, states)),
        "first_id": states[0].id if states else None,
        "last_id": states[-1].id if states else None,
        "has_more": has_more,
    }


def as_listed(item: Item) -> ShownItem:
    """Clients leave these fields out of what they send, and require them in what they read."""
    if type(item) is McpCall and item.hosted:
        return as_shown(item, EVERYTHING)
    if isinstance(item, ToolSearchCall | ToolSearchOutput):
        item = replace(item, execution=item.execution or "client")
    elif isinstance(item, AdditionalTools):
        item = replace(item, role=item.role or "developer")
    return replace(item, status="completed") if getattr(item, "status", "") is None else item


def item_list(items: list[Item], *, has_more: bool = False) -> ItemPage:
    return {
        "object": "list",
        "data": list(map(as_listed, items)),
        "first_id": items[0].id if items else None,
        "last_id": items[-1].id if items else None,
        "has_more": has_more,
    }


def item_page(items: list[Item], paging: Paging) -> ItemPage:
    """Clients may repeat an id. As a cursor it means its last item, so a page runs on to that."""
    ordered = items if paging.order == "asc" else items[::-1]
    after = {item.id: n for n, item in enumerate(ordered, 1)}
    if paging.after is not None and paging.after not in after:
        raise not_found("item", paging.after, "after")
    start = 0 if paging.after is None else after[paging.after]
    end = start + paging.limit
    while end < len(ordered) and after[ordered[end - 1].id] != end:
        end += 1
    return item_list(ordered[start:end], has_more=end < len(ordered))
