"""Going on with a request whose first attempt lost its caller.

The new response begins with a copy of the work that the earlier one finished. To the fold and to
`decide` it then looks like a response that has come that far by itself, and its caller is shown all
of it. No dispatch is copied: each result says in which response it was recorded.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from orchestrator.core import events as ev
from orchestrator.core.state import State

_COPIED = (
    ev.Rerouted,
    ev.Reassigned,
    ev.ToolsListed,
    ev.GenerationStarted,
    ev.GenerationContinued,
    ev.DeltasReceived,
    ev.SourcesCited,
    ev.CallParsed,
    ev.GenerationFinished,
    ev.BatchJudged,
    ev.Guarded,
    ev.ReviewAsked,
    ev.ApprovalAnswered,
    ev.CallResumed,
    ev.CallCheckpointed,
    ev.CallReturned,
)


def may_have_run_a_tool(state: State) -> bool:
    """Of a response that has ended."""
    return any(
        call.suspended or (call.returned and call.returned.outcome != "not_run")
        for call in state.calls.values()
    )


def was_cut_short(state: State) -> bool:
    """Did it end because its caller or its worker went away, and for no cause of its own?"""
    if state.requested.background or state.status in ("completed", "incomplete"):
        return False
    if state.stop is None:
        return state.takeovers > 0
    failure = state.stop.failure
    return state.stop.cause == "caller_left" or (failure is not None and failure.transient)


def finished_work(events: Sequence[ev.Event], response_id: str, now: int) -> Iterator[ev.Event]:
    """An ended response's events, up to the results of its last batch that passed."""
    stopped = False
    for event in events[: _end_of_work(events)]:
        stopped |= isinstance(event, ev.StopRequested | ev.TakenOver)
        if isinstance(event, ev.CallSuspended) and event.content.held:
            # Its tool has run. Other suspended calls stay open, and their providers carry on.
            held = event.content.held
            held = replace(held, recorded_in=held.recorded_in or response_id)
            yield replace(event, at=now, content=replace(event.content, held=held))
        elif isinstance(event, ev.CallSuspended) and event.content.kept and event.content.questions:
            yield replace(event, at=now)  # its tool waits for an answer
        if not isinstance(event, _COPIED):
            continue
        if stopped and isinstance(event, ev.CallReturned) and event.outcome == "not_run":
            continue  # the call stays open, and is sent now
        if isinstance(event, ev.CallReturned | ev.GenerationFinished):
            event = replace(event, recorded_in=event.recorded_in or response_id)
        yield replace(event, at=now) if hasattr(event, "at") else event


def _end_of_work(events: Sequence[ev.Event]) -> int:
    end = len(events)
    for seq in reversed(range(len(events))):
        event = events[seq]
        if isinstance(event, ev.BatchJudged) and event.verdict == "passed":
            break
        if isinstance(event, ev.GenerationStarted):
            end = seq
    return end
