"""From a program's decisions to the answers that a paused response takes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec import json

from orchestrator.calls.tool_question import ToolQuestion
from orchestrator.core import ids
from orchestrator.core.items import Item, McpApprovalRequest, McpApprovalResponse
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.history.chain import is_answer
from orchestrator.sdk.result import Call

Decision = bool | str  # only True approves; text is a reason to deny, which the model is told
Approver = Callable[[Call], Decision | Awaitable[Decision]]
Approvals = Decision | Mapping[str, Decision] | None
Reply = bool | Mapping[str, Any]  # a form's values; True accepts what has no fields
Answerer = Callable[[ToolQuestion], Reply | Awaitable[Reply]]


class Deciders(NamedTuple):
    """An agent's callbacks. `approve` never gets a question: it may say yes to anything."""

    approve: Approver | None = None
    answer: Answerer | None = None

    def or_else(self, others: Deciders) -> Deciders:
        return Deciders(self.approve or others.approve, self.answer or others.answer)

    def of(self, request: McpApprovalRequest) -> Callable[[], object] | None:
        question = ToolQuestion.of(request)
        if question:
            return partial(self.answer, question) if self.answer else None
        return partial(self.approve, Call.of(request)) if self.approve else None


def asked_by(state: State) -> list[McpApprovalRequest]:
    if not state.ended or state.ended.ended_by != "approval":
        return []
    return [item for item in state.output if isinstance(item, McpApprovalRequest)]


def answers_to(
    state: State, approve: Approvals, answer: Reply | None = None
) -> list[McpApprovalResponse]:
    """From the arguments of `resume`. A denial of everything declines the questions too."""
    asked = asked_by(state)
    if not asked:
        given = "answer" if approve is None else "approve"
        raise Problem(f"{state.id} does not wait for approval. Resume it without {given}=.")
    questions = [item.id or "" for item in asked if ToolQuestion.of(item)]
    calls = [item.id or "" for item in asked if item.id not in questions]
    if answer is None and approve is not True and isinstance(approve, bool | str):
        answer = False
    decisions = _decisions(calls, approve) | _replies(questions, answer)
    if answer and not questions:
        raise Problem(f"{state.id} has no question. Resume it without answer=.")
    return responses_for(state, decisions)


def _decisions(asked: list[str], approve: Approvals) -> dict[str, object]:
    if isinstance(approve, bool | str):
        return dict.fromkeys(asked, approve)
    if not isinstance(approve or {}, Mapping) or set(approve or {}) != set(asked):
        kinds = "True, False, a reason to deny, or a decision for each of"
        raise Problem(f"approve= takes {kinds}: {', '.join(asked) or 'no call'}.")
    return dict(approve or {})


def _replies(asked: list[str], answer: Reply | None) -> dict[str, object]:
    if isinstance(answer, Mapping) and answer.keys() == set(asked):
        return dict(answer)
    if not asked or isinstance(answer, bool) or (isinstance(answer, Mapping) and len(asked) == 1):
        return dict.fromkeys(asked, answer)
    kinds = "a form's values, True, False, or one of those for each of"
    raise Problem(f"A tool has asked a question. answer= takes {kinds}: {', '.join(asked)}.")


def responses_for(state: State, decisions: Mapping[str, object]) -> list[McpApprovalResponse]:
    """`decisions` has one for each request, by its id."""
    responses = []
    for item in sorted(asked_by(state), key=lambda each: each.id or ""):
        key = item.id or ""
        decision = decisions[key]
        approve = decision is True
        reason = decision if isinstance(decision, str) else None
        if ToolQuestion.of(item) and not isinstance(decision, bool):
            approve = True
            reason = _encoded(decision)
        responses.append(
            McpApprovalResponse(approval_request_id=key, approve=approve, reason=reason)
        )
    return responses


def _encoded(values: object) -> str:
    if isinstance(values, Mapping):
        with suppress(TypeError, ValueError):
            return json.encode(dict(values), order="sorted").decode()
    why = "An answer is a dict of the form's values, as JSON can hold them, or True, or False."
    raise Problem(why, code="invalid_answer")


def unused_approvals(state: State) -> list[McpApprovalResponse]:
    """Those that a response was given, and ended without sending."""
    calls = state.calls.values()
    sent = (c for c in calls if c.suspended or (c.returned and c.returned.outcome != "not_run"))
    used = {call.approval_id for call in sent}
    return [
        answer
        for answer in filter(is_answer, state.request.input)
        if answer.approve
        and answer.approval_request_id not in used
        and not ids.is_question(answer.approval_request_id)  # a suspended call keeps its answers
    ]


def verdicts(items: Iterable[Item]) -> dict[str, bool | str]:
    """With a form's values in place of True."""
    answers = filter(is_answer, items)
    return {each.approval_request_id: each.approve and (each.reason or True) for each in answers}
