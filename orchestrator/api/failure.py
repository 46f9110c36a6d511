"""For APIs whose replies have no status: a response that did not come to an end, as an error."""

from __future__ import annotations

from orchestrator.core.problems import Problem
from orchestrator.core.state import State


def failure_of(state: State) -> Problem | None:
    ended = state.ended
    if ended is None or ended.status in ("completed", "incomplete"):
        return None
    failure = ended.failure
    if failure is None:
        why = f"Response {state.id} was cancelled."
        return Problem(why, status=409, code="cancelled", should_retry=False)
    return Problem(
        ended.content.message or f"The response failed: {failure.code}.",
        status=failure.status,
        code=failure.code,
        param=failure.param,
        should_retry=False if state.dispatched else None,
    )
