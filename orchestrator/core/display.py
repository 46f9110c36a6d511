"""Which items show a provider's tools and calls, and the calls that a client runs.

A provider names its display when a response begins, and that name is logged. The fold asks the
display for items, and so knows no kind of provider. To show calls in a new way, add a display to
`DISPLAYS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal

from msgspec import UNSET, Struct, json
from msgspec.structs import replace

from orchestrator.core import ids
from orchestrator.core.actions import with_defaults, without_nulls
from orchestrator.core.events import DEFAULT_DISPLAY, HANDOFF, CallResult
from orchestrator.core.items import (
    ApplyPatchCall,
    ComputerCall,
    CustomToolCall,
    FunctionCall,
    Item,
    LocalShellCall,
    McpApprovalRequest,
    McpCall,
    McpListTools,
    McpToolEntry,
    ShellCall,
    ToolSearchCall,
    ToolSearchOutput,
)
from orchestrator.core.resending import approval_notice
from orchestrator.core.state import CallState, State
from orchestrator.core.tools import TOOL_SEARCH, HostedKind, ListedTool

CallStatus = Literal["in_progress", "calling", "completed", "failed", "incomplete"]


class Display(Struct, frozen=True):
    # It takes the response's id, a slot, the provider's label and its tools. None: it is not shown.
    listing: Callable[[str, str, str, Sequence[ListedTool]], Item | None]
    call: Callable[[State, CallState, CallStatus, CallResult], Item]
    prefix: str = McpCall.prefix  # of the ids of its calls' items


def _tool_list(response_id: str, slot: str, label: str, tools: Sequence[ListedTool]) -> Item:
    entries = [
        McpToolEntry(tool.name, tool.input_schema, tool.description, {"read_only": tool.read_only})
        for tool in tools
    ]
    item_id = ids.item_id(McpListTools.prefix, response_id, slot)
    return McpListTools(id=item_id, server_label=label, tools=entries)


def _tool_call(state: State, call: CallState, status: CallStatus, result: CallResult) -> McpCall:
    return McpCall(
        id=call_item_id(state, call.ruling.server, call.slot),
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


def _hosted_call(
    kind: HostedKind, state: State, call: CallState, status: CallStatus, result: CallResult
) -> Item:
    listed = state.listed.get(call.ruling.server)
    container_id = listed[0].container_id if listed else None
    item = _tool_call(state, call, status, result)
    return replace(item, hosted=kind, container_id=container_id or UNSET)


def _hosted(kind: HostedKind, prefix: str) -> Display:
    return Display(lambda *_: None, partial(_hosted_call, kind), prefix)


DISPLAYS = {
    DEFAULT_DISPLAY: Display(_tool_list, _tool_call),
    HANDOFF: Display(lambda *_: None, _tool_call),
    "web_search": _hosted("web_search", "ws"),
    "file_search": _hosted("file_search", "fs"),
    "code_interpreter": _hosted("code_interpreter", "ci"),
    TOOL_SEARCH: _hosted(TOOL_SEARCH, ToolSearchCall.prefix),
}


def display_of(state: State, label: str) -> Display:
    """A call that names no known tool has no provider, and is shown in the default way."""
    return DISPLAYS[state.providers.get(label, DEFAULT_DISPLAY)]


def call_item_id(state: State, label: str, slot: str) -> str:
    return ids.item_id(display_of(state, label).prefix, state.id, slot)


def found_tools(state: State, call: CallState, result: CallResult) -> ToolSearchOutput:
    """It follows a search for tools, and has the same slot."""
    return ToolSearchOutput(
        id=ids.item_id(ToolSearchOutput.prefix, state.id, call.slot),
        tools=result.loaded,
        execution="server",
        status="completed",
    )


def approval_request(state: State, call: CallState) -> McpApprovalRequest:
    """The same item for every provider: it is the one that clients can answer."""
    return McpApprovalRequest(
        id=ids.item_id(McpApprovalRequest.prefix, state.id, call.slot),
        server_label=call.ruling.server,
        name=call.text.name,
        arguments=call.text.arguments,
    )


def waiting_notice(state: State) -> str:
    """What an API with no item for an approval says in its place. Empty if none is asked for."""
    if not state.ended or state.ended.ended_by != "approval":
        return ""
    return approval_notice(state.output)


def client_call(state: State, call: CallState) -> Item:
    """A call that is handed back, as the item that its kind of tool has."""
    text = call.text
    call_id = ids.item_id("call", state.id, call.slot)
    if call.ruling.kind == "tool_search":
        return ToolSearchCall(
            id=ids.item_id(ToolSearchCall.prefix, state.id, call.slot),
            call_id=call_id,
            arguments=json.decode(text.arguments or "{}"),
            execution="client",
            status="completed",
        )
    if call.ruling.kind == "custom":
        return CustomToolCall(
            id=ids.item_id(CustomToolCall.prefix, state.id, call.slot),
            call_id=call_id,
            name=text.name,
            namespace=text.namespace,
            input=text.arguments,
            status="completed",
        )
    if call.ruling.kind != "function":
        return _action_call(state.id, call, call_id)
    return FunctionCall(
        id=ids.item_id(FunctionCall.prefix, state.id, call.slot),
        call_id=call_id,
        name=text.name,
        namespace=text.namespace,
        arguments=text.arguments,
        status="completed",
    )


def _action_call(response_id: str, call: CallState, call_id: str) -> Item:
    action = without_nulls(json.decode(call.text.arguments))
    item: ShellCall | LocalShellCall | ApplyPatchCall | ComputerCall
    match call.ruling.kind:
        case "shell":
            item = ShellCall(call_id=call_id, action=action, environment={"type": "local"})
        case "local_shell":
            item = LocalShellCall(call_id=call_id, action={"type": "exec", "env": {}} | action)
        case "apply_patch":
            item = ApplyPatchCall(call_id=call_id, operation=action)
        case "computer":
            item = ComputerCall(call_id=call_id, actions=[with_defaults(action)])
        case _:
            item = ComputerCall(call_id=call_id, action=with_defaults(action))
    return replace(item, id=ids.item_id(item.prefix, response_id, call.slot), status="completed")


def comes_back_hollow(item: Item) -> bool:
    """Is it a call that clients may send again without its result?"""
    return type(item) is McpCall and item.hosted not in (UNSET, "tool_search")


def is_listing(item: Item) -> bool:
    return type(item) is McpListTools


def listed_labels(history: Iterable[Item]) -> set[str]:
    """The providers whose tools a history has shown already."""
    return {item.server_label for item in history if type(item) is McpListTools}
