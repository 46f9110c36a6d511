"""The rules that every response's log obeys, whoever sealed it.

They are stated here and not taken from the gate, so that they check it, and so that a later gate
cannot condemn an old log. Facts are enough for most. The rest apply where content is kept.
"""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import DecodeError, Raw, json

from orchestrator.audit.verify.guard_rules import guard_breaches
from orchestrator.core import events as ev
from orchestrator.core.state import CallState, Generation, State
from orchestrator.core.tools import ListedTool

_NOT_RUN = ("refuse", "withhold")
_OF_SUSPENSION = (ev.CallSuspended, ev.QuestionsAsked, ev.CallResumed, ev.UsageReported)
_IN_GENERATION = (
    ev.DeltasReceived,
    ev.SourcesCited,
    ev.GenerationContinued,
    ev.CallParsed,
    ev.GenerationFinished,
)


def breaches(state: State, event: ev.Event, *, content: bool) -> Iterator[str]:
    """How `event` breaks the rules, in the state that the events before it add up to."""
    last = state.last_generation
    if state.guards or state.guarded or isinstance(event, ev.AnswerReleased):
        yield from guard_breaches(state, event, content)
    if state.ended and not isinstance(event, ev.Erased):
        yield "An event follows the end of the response."
    elif isinstance(event, _IN_GENERATION):
        if last is None or last.finished:
            yield "Model output stands outside any generation."
    elif isinstance(event, ev.GenerationStarted):
        if last and not last.judged:
            yield "A generation starts before the last one has its verdict."
        if state.handoff_due is not None:
            yield "An agent generates after it has handed off."
    elif isinstance(event, ev.Rerouted):
        first = state.assignment
        if last and not last.judged:
            yield "The model changes in the middle of a generation."
        elif event.model not in (first.model, *first.fallback) and not first.continues:
            yield "The response goes to a model that was not among its fallbacks."
    elif isinstance(event, ev.Reassigned):
        if state.handoff_due is None:
            yield "Another agent takes over, though no handoff was called."
        elif any(c.ruling.action == "dispatch" and not c.returned for c in state.calls.values()):
            yield "Another agent takes over while a call is open."
    elif isinstance(event, ev.BatchJudged):
        if last is None or not last.finished or last.judged:
            yield "A verdict does not follow the end of a generation."
        else:
            yield from _verdict(state, last, event, content)
    elif isinstance(event, ev.ApprovalAsked):
        call = state.calls.get(event.call)
        if call is None or call.ruling.action != "ask" or call.digest:
            yield "Approval is asked for a call that was not waiting for it."
    elif isinstance(event, ev.ApprovalAnswered):
        yield from _answer(state, event, content)
    elif isinstance(event, _OF_SUSPENSION):
        yield from _suspension(state, event, content)
    elif isinstance(event, ev.ProgressReported):
        call = state.calls.get(event.call)
        if (
            call is None
            or not (call.dispatched or call.checkpoint)
            or call.returned
            or call.suspended
        ):
            yield "Progress is reported for no call that was under way."
    elif isinstance(event, ev.CallCheckpointed):
        call = state.calls.get(event.call)
        is_sent = call is not None and bool(call.dispatched or state.requested.continues)
        if call is None or not is_sent or call.returned or call.suspended:
            yield "A checkpoint belongs to no call that was under way."
    elif isinstance(event, ev.Dispatched):
        yield from _dispatch(state, event, content)
    elif isinstance(event, ev.CallRejected):
        yield from _rejection(state, event)
    elif isinstance(event, ev.ListingSuspended):
        if event.server not in state.providers or event.server in state.listed:
            yield "A sign-in is asked for, though that server's tools were not awaited."
    elif isinstance(event, ev.ResultReceived | ev.CallReturned):
        yield from _result(state, event)
    elif isinstance(event, ev.Ended):
        if state.stop and event.failure and event.failure.code == "write_refused":
            return  # the database would not take the events that close what is open
        if any(c.dispatched and not (c.returned or c.suspended) for c in state.calls.values()):
            yield "The response ends with no outcome for a dispatched call."
        if last and not last.judged:
            yield "The response ends before its last generation has a verdict."


def _verdict(
    state: State, generation: Generation, judged: ev.BatchJudged, content: bool
) -> Iterator[str]:
    whole = all(
        call.complete and (not content or _is_json(call.content.arguments))
        for call in generation.calls
    )
    allowed: tuple[ev.Verdict, ...]
    # In format 1 a stop could be logged while the gate was at work, and so before its verdict.
    # `_dispatch` checks that nothing was sent on such a verdict.
    overtaken = state.requested.version == 1 and judged.verdict != "cancelled"
    if (state.stop and not overtaken) or generation.finish == "cancelled":
        allowed = ("cancelled",)
        cause = "the response was stopped"
    elif generation.finish == "length":
        allowed = ("truncated",)
        cause = "the generation hit the token limit"
    elif generation.finish != "stop":
        allowed = ("failed",)
        cause = "the generation did not finish"
    elif not whole:
        allowed = ("malformed",)
        cause = "a call is unfinished or not JSON"
    else:
        allowed = ("passed", "malformed", "unmet")
        cause = "the generation ended cleanly"
    if judged.verdict not in allowed:
        yield f"The verdict is `{judged.verdict}`, though {cause}."
    if len(judged.rulings) != len(generation.calls):
        yield "The verdict does not rule on each call that was parsed."
    if judged.verdict != "passed" and any(r.action not in _NOT_RUN for r in judged.rulings):
        yield "A call is let through from a batch that did not pass."
    for ruling, call in zip(judged.rulings, judged.content.calls, strict=False):
        if ruling.action == "dispatch":
            tool = _listed(state, ruling.server, call.name)
            if tool is None or tool.needs_approval:
                yield "A call is let through unasked, though its tool is not offered that way."


def _answer(state: State, event: ev.ApprovalAnswered, content: bool) -> Iterator[str]:
    text = event.content
    about = (event.server, event.tool, text.arguments, event.kind, text.namespace)
    given = ev.Approval(event.request_id, event.approved, *about)
    if event.call in state.calls:
        yield "An approval takes the place of another call."
    if content and [given] != state.requested.content.approvals[state.answered :][:1]:
        yield "An approval is logged that the request did not give."


def _suspension(
    state: State,
    event: ev.CallSuspended | ev.QuestionsAsked | ev.CallResumed | ev.UsageReported,
    content: bool,
) -> Iterator[str]:
    call = state.calls.get(event.call)
    if isinstance(event, ev.CallResumed):
        given = state.requested.content
        due = given.resumptions[max(state.answered - len(given.approvals), 0) :][:1]
        named = [(each.id, each.origin, each.server, each.tool, each) for each in due]
        logged = (event.request_id, event.origin, event.server, event.tool, event.content)
        if call:
            yield "A resumed call takes the place of another call."
        if content and named != [logged]:
            yield "A call is resumed that the request did not take up."
    elif isinstance(event, ev.QuestionsAsked):
        if call is None or not call.suspended or call.asked:
            yield "Questions are asked for a call that was not waiting to ask them."
    elif call is None or call.ruling.action != "dispatch" or call.returned or call.suspended:
        yield "A suspension or a report of usage belongs to no call that was under way."


def _dispatch(state: State, event: ev.Dispatched, content: bool) -> Iterator[str]:
    call = state.calls.get(event.call)
    if call is None:
        yield "A call is dispatched with neither a passing verdict nor an approval."
    elif call.ruling.action == "ask":
        yield "A call is dispatched without the approval that it needs."
    elif call.ruling.action != "dispatch":
        yield "A call is dispatched that was the client's to run."
    elif state.stop and not call.approval_id:  # an approval's claim may be under way at a stop
        yield "A call is dispatched after the response was stopped."
    elif call.suspended:
        yield "A suspended call is dispatched by the same response."
    elif call.checkpoint:
        yield "A call is dispatched whose work already goes on elsewhere."
    elif call.returned or call.received or _may_have_run(call):
        yield "A call is dispatched a second time."
    elif event.server != call.ruling.server or call.text.name not in ("", event.tool):
        yield "The tool that is dispatched is not the one that was allowed."
    elif content and event.repeatable:
        tool = _listed(state, event.server, event.tool)
        if tool is None or not tool.repeatable:
            yield "A dispatch is marked as repeatable, and its tool is not."


def _may_have_run(call: CallState) -> bool:
    """And would do harm if it ran again."""
    return bool(call.dispatched and not call.dispatched.repeatable and not call.rejected)


def _rejection(state: State, event: ev.CallRejected) -> Iterator[str]:
    call = state.calls.get(event.call)
    is_over = call and (call.rejected or call.received or call.returned or call.suspended)
    if call is None or not call.dispatched or is_over:
        yield "A rejection belongs to no dispatch that was under way."
    elif event.status != 401:
        yield "A call counts as not run, though only a 401 shows that."


def _result(state: State, event: ev.ResultReceived | ev.CallReturned) -> Iterator[str]:
    call = state.calls.get(event.call)
    if call is None or call.ruling.action != "dispatch" or call.returned or call.suspended:
        yield "A result belongs to no call that was waiting for one."
    elif (
        not (call.dispatched or call.checkpoint)
        and event.outcome != "not_run"
        and not event.recorded_in
        and not (call.resumed and event.outcome == "unknown")  # an earlier response sent it
    ):
        yield "A call has a result, and no dispatch."
    elif call.received and (
        (isinstance(event, ev.ResultReceived) and not call.received.files_unread)
        or event.outcome != call.received.outcome
    ):
        yield "A call's result takes the place of the one that was received."


def _listed(state: State, server: str, name: str) -> ListedTool | None:
    return next((tool for tool in state.listed.get(server, ()) if tool.name == name), None)


def _is_json(text: str) -> bool:
    try:
        json.decode(text, type=Raw)
    except (DecodeError, RecursionError):
        return False
    return True
