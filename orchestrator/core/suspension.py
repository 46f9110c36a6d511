"""Calls that are put aside in one response, and taken up by a later one.

A provider may *suspend* a call in place of returning a result. If it has *questions*, they are
shown as approval requests once the batch's other calls have ended, and the response ends as it does
for any approval. A call of a resumable tool is also suspended, with no question, when its response
loses its worker or its caller. So is a call with a *checkpoint*: its provider has said that the
work goes on elsewhere, and how to find it. A worker that takes the response over waits for it.

The response that brings the answers, or that carries the run on, *resumes* the call. That is a
dispatch like any other, and claims the id of the suspension's first question, so it happens once.
Through all of this the call keeps its *origin*, by which its provider knows it.
"""

from __future__ import annotations

from orchestrator.core import events as ev
from orchestrator.core import ids
from orchestrator.core.items import Item, McpApprovalRequest, McpCall
from orchestrator.core.state import CallState, State


def origin_of(state: State, call: CallState) -> str:
    """The id of the item that first showed the call."""
    if call.resumed:
        return call.resumed.origin
    if call.approval_id:
        return call.approval_id
    finished = state.generations[int(call.slot[:4], 16) - 1].finished
    maker = finished.recorded_in if finished else None  # a retry copies an attempt's generations
    return ids.item_id(McpCall.prefix, maker or state.id, call.slot)


def is_resumable(state: State, call: CallState) -> bool:
    listed = state.listed.get(call.ruling.server, ())
    return any(tool.resumable and tool.name == call.text.name for tool in listed)


def delegating_calls(state: State) -> list[str]:
    """The item ids of the calls that may have begun responses of their own."""
    calls = (call for call in state.calls.values() if call.dispatched)
    return [ids.item_id(McpCall.prefix, state.id, c.slot) for c in calls if is_resumable(state, c)]


def suspended_calls(state: State) -> list[CallState]:
    return [call for call in state.calls.values() if call.suspended]


def resumes_work(call: CallState) -> bool:
    """Then its tool has begun, whatever this response does."""
    suspension = call.resumed.content.suspension if call.resumed else None
    return suspension is not None and (suspension.polls or suspension.is_open)


def checkpoint_of(call: CallState) -> ev.Suspension | None:
    """What lets its provider wait for a call that has been sent, with no second dispatch."""
    if call.checkpoint:
        return call.checkpoint.content if call.checkpoint.content.kept else None  # or unstored
    if call.dispatched and call.resumed and call.resumed.content.suspension.polls:
        return call.resumed.content.suspension
    return None


def only_waits(state: State) -> bool:
    """Does the work of each call that is under way go on elsewhere?"""
    sent = (call for call in state.calls.values() if call.dispatched or call.checkpoint)
    under_way = [call for call in sent if not (call.returned or call.suspended)]
    return bool(under_way) and all(map(checkpoint_of, under_way))


def put_aside(call: CallState, now: int) -> ev.CallSuspended:
    """It keeps the answers that it was resumed with: its provider may not have had them yet."""
    content = call.resumed.content.suspension if call.resumed else ev.Suspension()
    return ev.CallSuspended(at=now, call=call.slot, content=checkpoint_of(call) or content)


def question_items(state: State, call: CallState) -> list[McpApprovalRequest]:
    shown_as = ids.item_id(McpCall.prefix, state.id, call.slot)
    questions = call.suspended.content.questions if call.suspended else []
    return [
        McpApprovalRequest(
            id=ids.question_id(shown_as, number),
            server_label=question.server,
            name=question.tool,
            arguments=question.arguments,
        )
        for number, question in enumerate(questions)
    ]


def suspension_id(item: Item) -> str | None:
    """If the item shows a suspended call: the `approval_request_id` of the item that resumes it."""
    if type(item) is McpCall and item.status == "calling" and item.id and ids.origin(item.id):
        return ids.question_id(item.id)
    return None


def resumed_calls(items: list[Item]) -> set[str]:
    """The ids of the suspended calls that a later one of these items has taken up."""
    calls = [item for item in items if type(item) is McpCall]
    links = {call.approval_request_id for call in calls if call.approval_request_id}
    return {call.id for call in calls if call.id and suspension_id(call) in links}
