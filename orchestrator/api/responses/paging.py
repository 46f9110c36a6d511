"""Lists of items, a page at a time."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from orchestrator.api.body import Json
from orchestrator.core.items import AdditionalTools, Item, ToolSearchCall, ToolSearchOutput
from orchestrator.core.problems import not_found


class Paging(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def list_object(data: list[Any], ids: list[str | None], *, has_more: bool = False) -> Json:
    first, last = (ids[0], ids[-1]) if ids else (None, None)
    return {
        "object": "list",
        "data": data,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }


def as_listed(item: Item) -> Item:
    """Clients leave these fields out of what they send, and require them in what they read."""
    if isinstance(item, ToolSearchCall | ToolSearchOutput):
        item = replace(item, execution=item.execution or "client")
    elif isinstance(item, AdditionalTools):
        item = replace(item, role=item.role or "developer")
    return replace(item, status="completed") if getattr(item, "status", "") is None else item


def item_list(items: list[Item], *, has_more: bool = False) -> Json:
    return list_object(list(map(as_listed, items)), [item.id for item in items], has_more=has_more)


def item_page(items: list[Item], paging: Paging) -> Json:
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
