"""What a response does next, as a function of its state.

In order: close what is open (a generation, its verdict, calls under way), end the response if it
was stopped, and only then begin something new. So a response that was taken over after a crash
needs no other code: whatever its last worker left open is found here and closed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.core import crowding, ids, limits, results, reviews
from orchestrator.core import events as ev
from orchestrator.core.compaction import tokens_since_summary
from orchestrator.core.items import Item
from orchestrator.core.state import CallState, Generation, State
from orchestrator.core.suspension import checkpoint_of, is_resumable, put_aside, resumes_work
from orchestrator.core.toolbox import Choice, Toolbox

MEDIA_REFUSED = "media_refused"  # the code of a failed generation
_COMPACT_THRESHOLD = 24_000  # leaves room to answer in a context of 32K

ContextLength = Callable[[], int | None]


class Record(Struct, frozen=True):
    """Append an event that needs nothing from the outside world."""

    event: ev.Event


class ListTools(Struct, frozen=True):
    labels: list[str]  # of providers


class Generate(Struct, frozen=True):
    max_tokens: int | None
    summarising: bool = False
    dropped: int = 0  # leave out at least this many of the oldest turns
    overflowed: bool = False  # and more than that, since the last prompt was too long
    attempt: int = 0  # how many tries have just failed
    media_refusals: int = 0  # how often the engine has refused a prompt with media in its history
    keeps_ends: bool = False  # as in `GenerationStarted`
    first_room: int = 0  # and so is this
    follows: bool = False  # the model has written already, so the prompt is not the request's own


class Judge(Struct, frozen=True):
    pass


class Dispatch(Struct, frozen=True):
    calls: list[CallState]


class AskApproval(Struct, frozen=True):
    call: CallState


class Fit(Struct, frozen=True):
    """Cut results that are in the log to what the model has room for."""

    calls: list[CallState]


class HandOff(Struct, frozen=True):
    """Its call has gone through, and so have the others of that batch."""


Step = Record | HandOff | ListTools | Generate | Judge | Dispatch | AskApproval | Fit


def decide(
    state: State, past: Sequence[Item], now: int, context: ContextLength = lambda: None
) -> Step:
    """Name the next step of a response that has not ended.

    `past` is its session's history, and `context` gives its model's length in tokens, if known.
    """
    last = state.last_generation
    if last and not last.finished:
        finish: ev.Finish = "cancelled" if state.stop else "abandoned"
        return Record(ev.GenerationFinished(at=now, finish=finish))
    if last and not last.judged:
        return Judge()

    pending: list[CallState] = []
    if state.calls:
        calls = state.calls.values()
        ours = [call for call in calls if call.ruling.action == "dispatch"]
        pending = [call for call in ours if not (call.returned or call.suspended)]
        received = [call for call in pending if call.received]
        if received:  # before a halt too: these results are known, and are kept
            return Fit(received)
        for call in pending:
            reviewed = reviews.reviewed_result(call, now)
            if reviewed:
                return Record(reviewed)
    halt = _halt(state, now)
    for call in pending:
        goes_on = checkpoint_of(call) is not None
        if halt and not state.called_off and (goes_on or is_resumable(state, call)):
            return Record(put_aside(call, now))
        may_repeat = goes_on or (call.dispatched and call.dispatched.repeatable)
        is_sent = call.dispatched or call.checkpoint or (halt and resumes_work(call))
        if is_sent and (halt or not may_repeat):
            return Record(outcome_unknown(call.slot, now, "The call was interrupted."))
        if halt:
            why = "The response was stopped first."
            if call.approval_id:  # its claim, if there is one, is in another response's log
                why += " If the approval was sent twice, the other response may have run it."
            return Record(not_run(call.slot, now, why))
    content = state.requested.content
    unanswered = state.answered < len(content.approvals) + len(content.resumptions)
    if halt:
        # Unless it fails early, its input joins the session, and the next response would run an
        # approval that has no result.
        joins = halt.status == "cancelled" or state.requested.background or state.calls
        return Record(_answer(state) if unanswered and joins else halt)

    if state.requested.purpose == "hold":
        return _end(now, "completed", "answer")
    if state.sign_ins:  # the request's answers stay open, for the response after the sign-in
        return _end(now, "completed", "approval")
    providers = state.providers
    if not providers.keys() <= state.listed.keys():
        return ListTools([label for label in providers if label not in state.listed])
    if unanswered:
        return Record(_answer(state))
    if pending:
        return Dispatch(pending)
    is_awaited = state.guarded and state.generations and state.generations[-1].awaits_review
    review = reviews.answer_to_review(state) if is_awaited else None
    if review:
        return Record(review)
    asked = state.reviews > 0
    for call in state.calls.values():
        if call.ruling.action == "ask" and call.index is None:
            return AskApproval(call)
        if call.suspended and call.suspended.content.questions and not call.asked:
            servers = [question.server for question in call.suspended.content.questions]
            return Record(ev.QuestionsAsked(call=call.slot, servers=servers))
        asked |= call.asked
    if asked:
        return _end(now, "completed", "approval")
    if content.approvals and not last:
        if any(call.ruling.action == "hand_back" for call in state.calls.values()):
            return _end(now, "completed", "client_calls")
        conclusion = reviews.after_review(state, now)
        if conclusion:
            return Record(conclusion)
    if last and _compacts(state) and _makes_room(state, last, past, context):
        return _generate(state, past, now, context)
    return (last and _conclude(state, last, now)) or _generate(state, past, now, context)


def choose(state: State, toolbox: Toolbox, *, summarising: bool) -> Choice:
    """What the generation that is about to start, or to be judged, may call."""
    if summarising or not toolbox.tools or not limits.may_call(state.request, [state]):
        return Choice("none")
    first = limits.rounds_used(state, state.handed_off_after) == 0
    return toolbox.choice(state.request, first=first)


def outcome_unknown(slot: str, now: int, why: str) -> ev.CallReturned:
    result = results.outcome_unknown(why)
    return ev.CallReturned(at=now, call=slot, outcome="unknown", content=result)


def not_run(slot: str, now: int, why: str) -> ev.CallReturned:
    result = results.not_sent(f"Not run. {why}")
    return ev.CallReturned(at=now, call=slot, outcome="not_run", content=result)


def _failed(now: int, failure: ev.Failure, message: str) -> ev.Ended:
    note = ev.Note(message)
    return ev.Ended(at=now, status="failed", ended_by="error", failure=failure, content=note)


def _end(now: int, status: ev.FinalStatus, ended_by: ev.EndedBy) -> Record:
    return Record(ev.Ended(at=now, status=status, ended_by=ended_by))


def _halt(state: State, now: int) -> ev.Ended | None:
    """The end of a response that must not go on."""
    if state.stop and state.stop.failure:
        return _failed(now, state.stop.failure, state.stop.content.message)
    if state.stop:
        return ev.Ended(at=now, status="cancelled", ended_by="cancel")
    if state.takeovers and not state.requested.background:
        why = "The process that ran this response stopped. Continue it with a new response."
        return _failed(now, ev.Failure("interrupted"), why)
    if state.crashes > state.requested.rules.max_takeovers:
        why = f"The response was given up after {state.crashes} of its workers had stopped."
        return _failed(now, ev.Failure("interrupted"), why)
    return None


def _answer(state: State) -> ev.ApprovalAnswered | ev.CallResumed:
    content = state.requested.content
    if state.answered >= len(content.approvals):
        resumption = content.resumptions[state.answered - len(content.approvals)]
        return ev.CallResumed(
            call=ids.slot(0, state.answered),
            request_id=resumption.id,
            origin=resumption.origin,
            server=resumption.server,
            tool=resumption.tool,
            content=resumption,
        )
    approval = content.approvals[state.answered]
    return ev.ApprovalAnswered(
        call=ids.slot(0, state.answered),
        request_id=approval.request_id,
        approved=approval.approved,
        server=approval.server,
        tool=approval.tool,
        kind=approval.kind,
        content=ev.CallText(approval.tool, approval.arguments, approval.namespace),
    )


def _conclude(state: State, last: Generation, now: int) -> Step | None:
    """End the response as its last verdict demands, or return None to generate again."""
    judged = last.judged
    finished = last.finished
    assert judged is not None and finished is not None
    actions = {ruling.action for ruling in judged.rulings}
    if judged.repair or finished.finish == "abandoned" or finished.moves_on:
        return None
    match judged.verdict:
        case "truncated":
            return _end(now, "incomplete", "truncation")
        case "cancelled":
            return _end(now, "cancelled", "cancel")
        case "failed":
            failure = finished.failure or ev.Failure("engine_error", 502)
            # Each refusal of media leaves less to refuse, so those tries need no limit.
            retries = _failed_tries(state) <= state.requested.rules.engine_retries
            retries = retries or failure.code == MEDIA_REFUSED
            if not last.wrote and ((failure.transient and retries) or _can_shorten(state, last)):
                return None
            return Record(_failed(now, failure, finished.content.message or judged.content.message))
        case "malformed" if "refuse" in actions:
            return _end(now, "completed", "refused_batch")
        case "malformed" | "unmet":
            # With client calls only, nothing but a failure would tell the client.
            failure = ev.Failure(judged.code or "invalid_output", 502)
            note = ev.Note(judged.content.message)
            by: ev.EndedBy = "refused_batch" if judged.verdict == "malformed" else "error"
            return Record(
                ev.Ended(at=now, status="failed", ended_by=by, failure=failure, content=note)
            )
    if last.started.summarising:
        return _end(now, "completed", "answer") if state.requested.purpose == "compact" else None
    if "ask" in actions:
        return _end(now, "completed", "approval")
    if "hand_back" in actions:
        return _end(now, "completed", "client_calls")
    # The one last generation, with calls forbidden, has been had.
    spent = limits.calls_left(state.request, [state]) <= 0 and "dispatch" not in actions
    if spent or limits.has_used_rounds([state], state.requested.rules.max_iterations + 1):
        return _end(now, "completed", "limit")
    return None if actions else _end(now, "completed", "answer")


def _failed_tries(state: State) -> int:
    tries = 0
    for generation in reversed(state.generations):
        if not _failed_in_passing(generation):
            break
        tries += 1
    return tries


def _failed_in_passing(generation: Generation) -> bool:
    """Its failure says nothing of the prompt for the next try."""
    finished = generation.finished
    return bool(finished and finished.failure and (finished.failure.transient or finished.moves_on))


def _overflowed(generation: Generation) -> bool:
    failure = generation.failure
    if failure is None or failure.code != "context_length_exceeded":
        return False
    return not (generation.finished and generation.finished.moves_on)


def _can_shorten(state: State, last: Generation) -> bool:
    """The prompt was too long, may be cut, and the last cut still left something out."""
    if not _overflowed(last):
        return False
    if state.request.truncation != "auto" and not last.started.summarising:
        return False
    return _has_cut_more(state, last)


def _has_cut_more(state: State, last: Generation) -> bool:
    # A transient failure says nothing of the prompt's length, so look past it.
    before = reversed(state.generations[:-1])
    earlier = next((g for g in before if not _failed_in_passing(g)), None)
    if not earlier or not _overflowed(earlier):
        return True
    if earlier.started.summarising != last.started.summarising:
        return True
    return earlier.started.dropped != last.started.dropped


def _compacts(state: State) -> bool:
    """By itself, since the request says nothing of it."""
    requested = state.requested
    if not requested.rules.auto_compact or requested.purpose != "respond":
        return False
    return not state.request.context_management


def _makes_room(
    state: State, last: Generation, past: Sequence[Item], context: ContextLength
) -> bool:
    """Neither a prompt that is too long nor a summary that came to nothing ends the response."""
    if _is_spoilt_summary(last):
        return True
    if last.wrote or last.started.summarising or not _overflowed(last):
        return False
    return _has_cut_more(state, last) and crowding.could_make_room(state, past, context())


def _is_spoilt_summary(generation: Generation) -> bool:
    judged = generation.judged
    spoilt = judged is not None and judged.verdict in ("truncated", "malformed", "unmet")
    return spoilt and generation.is_automatic_summary


def _is_time_to_compact(state: State, past: Sequence[Item], context: int | None) -> bool:
    """Once a summary has failed or has not been enough, the oldest turns are left out instead."""
    last = state.last_generation
    if last is None:
        return context is not None and crowding.is_crowded(state, past, context)
    for generation in reversed(state.generations):
        if generation.started.summarising:
            # It is made again if it was interrupted, or if its own prompt was too long.
            return generation.finish not in ("stop", "length")
        if generation.wrote:
            break
    crowded = _overflowed(last) or (context and crowding.is_crowded(state, past, context))
    return bool(crowded) and not any(map(_is_spoilt_summary, state.generations))


def _generate(state: State, past: Sequence[Item], now: int, context: ContextLength) -> Step:
    left = limits.tokens_left(state.request, [state])
    if left is not None and left <= 0:
        return _end(now, "incomplete", "truncation")
    if state.handoff_due is not None:
        return HandOff()
    summarising = state.requested.purpose == "compact" or _needs_summary(state, past)
    automatic = _compacts(state)
    if automatic and _is_time_to_compact(state, past, context()):
        summarising = True
        left = None
    last = state.last_generation
    if last is None:
        return _sparing_ends(Generate(left, summarising), state, past, context)
    compacted = last.started.summarising and last.finish == "stop"
    dropped = 0 if compacted else last.started.dropped
    # A summary's prompt leaves the newest results out, so it may fit where the last did not.
    begins_summary = automatic and summarising and not last.started.summarising
    overflowed = _overflowed(last) and not begins_summary
    step = Generate(
        left,
        summarising,
        dropped=dropped,
        overflowed=overflowed,
        attempt=_failed_tries(state),
        media_refusals=_media_refusals(state),
        follows=_has_written(state),
    )
    return _sparing_ends(step, state, past, context)


def _sparing_ends(
    step: Generate, state: State, past: Sequence[Item], context: ContextLength
) -> Generate:
    if not (step.summarising or step.overflowed or step.dropped) or not _compacts(state):
        return step
    overflowed = any(map(_overflowed, state.generations))
    room = crowding.first_message_room([*past, *state.history()], context(), overflowed=overflowed)
    return replace(step, keeps_ends=True, first_room=room)


def _media_refusals(state: State) -> int:
    failures = [g.failure for g in state.generations if g.failure and g.model == state.model]
    return sum([failure.code == MEDIA_REFUSED for failure in failures])


def _has_written(state: State) -> bool:
    return state.generations[0].wrote or any(g.wrote for g in state.generations)


def _needs_summary(state: State, past: Sequence[Item]) -> bool:
    """Is the history since the last summary over `compact_threshold`, by estimate?"""
    if not state.request.context_management:
        return False
    last = state.last_generation
    if last and last.started.summarising and last.finish == "stop":
        return False
    threshold = state.request.context_management[0].compact_threshold or _COMPACT_THRESHOLD
    return tokens_since_summary([*past, *state.history()]) > threshold
