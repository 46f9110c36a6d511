"""Which items show a provider's tools and calls.

A provider names its display when a response begins, and that name is logged. The fold asks the
display for items, and so knows no kind of provider. To show calls as a new kind of item, add the
item to `items` and a display to `DISPLAYS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from msgspec import UNSET, Struct

from orchestrator.core import ids
from orchestrator.core.events import DEFAULT_DISPLAY, CallResult
from orchestrator.core.items import Item, McpApprovalRequest, McpCall, McpListTools, McpToolEntry
from orchestrator.core.state import CallState, State
from orchestrator.core.tools import ListedTool

CallStatus = Literal["in_progress", "completed", "failed", "incomplete"]


class Display(Struct, frozen=True):
    """Both functions take the response's id first."""

    # Then a slot, the provider's label and its tools. None: the list is not shown.
    listing: Callable[[str, str, str, Sequence[ListedTool]], Item | None]
    call: Callable[[str, CallState, CallStatus, CallResult], Item]


def _tool_list(response_id: str, slot: str, label: str, tools: Sequence[ListedTool]) -> Item:
    entries = [
        McpToolEntry(tool.name, tool.input_schema, tool.description, {"read_only": tool.read_only})
        for tool in tools
    ]
    item_id = ids.item_id(McpListTools.prefix, response_id, slot)
    return McpListTools(id=item_id, server_label=label, tools=entries)


def _tool_call(response_id: str, call: CallState, status: CallStatus, result: CallResult) -> Item:
    return McpCall(
        id=ids.item_id(McpCall.prefix, response_id, call.slot),
        server_label=call.ruling.server,
        name=call.text.name,
        arguments=call.text.arguments,
        approval_request_id=call.approval_id,
        status=status,
        output=result.output,
        error=result.error,
        images=result.images or UNSET,
        notice=result.notice or UNSET,
    )


DISPLAYS = {DEFAULT_DISPLAY: Display(_tool_list, _tool_call)}


def display_of(state: State, label: str) -> Display:
    """A call that names no known tool has no provider, and is shown in the default way."""
    return DISPLAYS[state.providers.get(label, DEFAULT_DISPLAY)]


def approval_request(state: State, call: CallState) -> McpApprovalRequest:
    """The same item for every provider: it is the one that clients can answer."""
    return McpApprovalRequest(
        id=ids.item_id(McpApprovalRequest.prefix, state.id, call.slot),
        server_label=call.ruling.server,
        name=call.text.name,
        arguments=call.text.arguments,
    )


def is_listing(item: Item) -> bool:
    return type(item) is McpListTools


def listed_labels(history: Iterable[Item]) -> set[str]:
    """The providers whose tools a history has shown already."""
    return {item.server_label for item in history if type(item) is McpListTools}
