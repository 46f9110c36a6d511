"""Text that a guard has put up for approval: an input, a result or an answer.

A *review* is shown as an approval request of the server "guard", and ends the response as any
approval does. Its text is in the log meanwhile, so that it can wait for as long as it takes.

    text                    waits                             once it is approved
    what a caller sent      in the history, but in no prompt  prompts have it
    a server call's result  in that call's suspension         the resumed call returns it
    an answer               in the request alone              the next response gives it
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import DecodeError, json
from msgspec.structs import replace

from orchestrator.core import events as ev
from orchestrator.core import ids, results, sign_in
from orchestrator.core import items as it
from orchestrator.core.description import describe
from orchestrator.core.notes import left_out
from orchestrator.core.resending import is_output
from orchestrator.core.state import CallState, State

SERVER = "guard"
_CLIENT_RESULTS = (it.FunctionCallOutput, it.CustomToolCallOutput, it.ActionOutput)


def arguments_of(review: ev.Review) -> str:
    return json.encode(review).decode()


def review_in(arguments: str) -> ev.Review:
    try:
        return json.decode(arguments, type=ev.Review)
    except DecodeError:  # a client may resend anything
        return ev.Review()


def text_in(arguments: str) -> str:
    return review_in(arguments).text


def request_item(
    state: State, event: ev.ReviewAsked | ev.ListingSuspended
) -> it.McpApprovalRequest:
    if isinstance(event, ev.ListingSuspended):
        return sign_in.listing_request(state, event)
    return it.McpApprovalRequest(
        id=ids.review_id(state.id, event.number),
        server_label=SERVER,
        name=event.stage,
        arguments=arguments_of(event.content),
    )


def review_of(decisions: Sequence[ev.Guarded], text: str, tool: str | None = None) -> ev.Review:
    first = next(event for event in decisions if event.decision == "ask")
    return ev.Review(text, first.guard, first.content.message, tool)


def answer_to_review(state: State) -> ev.ReviewAsked | None:
    """If the last generation's answer has passed the gate, and has yet to be asked about."""
    last = state.last_generation
    if not (last and last.awaits_review and last.judged) or state.reviews:
        return None
    if last.judged.verdict != "passed" or not last.answer:
        return None
    review = review_of(state.guarded["answer", ids.slot(last.number, 0)], "".join(last.answer))
    review = replace(review, citations=last.citations)
    return ev.ReviewAsked(number=0, stage="answer", content=review)


def after_review(state: State, now: int) -> ev.AnswerReleased | ev.Ended | None:
    """For a request that ends with the answers to reviews. None if the model is to go on."""
    if state.released is not None:
        return ev.Ended(at=now, status="completed", ended_by="answer")
    items = state.request.input
    if not items or type(items[-1]) is not it.McpApprovalResponse:
        return None
    for approval in state.requested.content.approvals:
        if not ids.is_review(approval.request_id) or approval.tool in ("result", sign_in.TOOL):
            continue
        if not approval.approved:
            reason = _answers_in(items).get(approval.request_id, items[-1]).reason
            note = ev.Note(f"The {approval.tool} was not approved. {reason or ''}".rstrip())
            failure = ev.Failure(ev.GUARD_DENIED, 400)
            return ev.Ended(
                at=now, status="failed", ended_by="error", failure=failure, content=note
            )
        if approval.tool == "answer":
            review = review_in(approval.arguments)
            return ev.AnswerReleased(content=ev.ApprovedAnswer(review.text, review.citations))
    return None


def reviewed_result(call: CallState, now: int) -> ev.Event | None:
    """Of a resumed call whose tool has run already, and is not called again."""
    suspension = call.resumed.content.suspension if call.resumed else None
    origin = ids.origin(call.approval_id)
    if not (suspension and suspension.held and origin):
        return None
    held = suspension.held
    if not suspension.answers:  # its response was stopped before it could ask
        return ev.CallSuspended(at=now, call=call.slot, content=suspension)
    asker = held.recorded_in or f"resp_{origin.owner}"
    answer = suspension.answers[0]
    if answer.approved:
        return replace(held, at=now, call=call.slot, recorded_in=asker)
    known = held.outcome != "unknown"
    why = f"The tool {'ran' if known else 'may have run'}. Its result was not approved."
    error = results.tool_error(f"{why} {answer.reason or ''}".rstrip())
    return ev.CallReturned(
        at=now,
        call=call.slot,
        outcome="error" if known else "unknown",
        recorded_in=asker,
        content=ev.CallResult(error=error, notice=held.content.notice),
    )


def can_wait(item: it.Item) -> bool:
    """Can it be kept from the model while it is reviewed?"""
    if type(item) is it.Message:
        return item.role != "assistant"
    return isinstance(item, _CLIENT_RESULTS)


def as_approved(history: Sequence[it.Item]) -> Sequence[it.Item]:
    """What the model may read. A note stands for each item whose review has not approved it."""
    if not it.has_any(history, it.McpApprovalRequest):
        return history
    answers = _answers_in(history)
    approved = {key for key, answer in answers.items() if answer.approve}
    # Once a client's call is approved, an item of its own shows it.
    handed_back = approved & client_requests(history)
    shown: list[it.Item] = []
    turn: list[int] = []  # where in `shown` the input is that the next reviews are about
    asked_about: dict[str | None, list[int]] = {}
    for item in history:
        if type(item) is it.McpApprovalRequest and ids.is_review(item.id):
            text = text_in(item.arguments)
            is_about_input = text and item.name != "answer"
            places = [n for n in turn if is_about_input and text in describe(shown[n]).text]
            asked_about[item.id] = places
            if item.id not in approved:
                for place in places:
                    shown[place] = _unapproved(shown[place], answers.get(item.id))
        elif type(item) is it.McpApprovalRequest and item.id in handed_back:
            continue
        elif type(item) is it.McpApprovalResponse and item.approval_request_id in approved:
            places = asked_about.pop(item.approval_request_id, [])
            if set(places).isdisjoint(turn):
                # Turns have followed, so the model would not see it as news.
                shown += [shown[n] for n in places if type(shown[n]) is it.Message]
        elif is_output(item) and type(item) is not it.McpListTools:
            turn = []
        if can_wait(item):
            turn.append(len(shown))
        shown.append(item)
    return shown


def client_requests(history: Sequence[it.Item]) -> set[str | None]:
    """The ids of the approval requests for calls that the client runs."""
    requests = (item for item in history if type(item) is it.McpApprovalRequest)
    return {item.id for item in requests if not item.server_label}


def _answers_in(items: Sequence[it.Item]) -> dict[str | None, it.McpApprovalResponse]:
    answers = (item for item in items if type(item) is it.McpApprovalResponse)
    return {answer.approval_request_id: answer for answer in answers}


def _unapproved(item: it.Item, answer: it.McpApprovalResponse | None) -> it.Item:
    why = "it was not approved" if answer else "it has not been approved"
    reason = f" {answer.reason}" if answer and answer.reason else ""
    if isinstance(item, _CLIENT_RESULTS):
        note = f"The tool ran. {left_out('Its result', why)}{reason}"
        return it.FunctionCallOutput(id=item.id, call_id=item.call_id, output=note)
    return replace(item, content=[it.InputText(left_out("A message", why) + reason)])
