"""The answers that suspended calls are given: as the guards left them, and fit for their forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import DecodeError, json
from msgspec.structs import replace

from orchestrator.core import events as ev
from orchestrator.core import ids
from orchestrator.core.elicitation import Elicitation, elicitation_in
from orchestrator.core.items import Item, McpApprovalResponse
from orchestrator.core.problems import Problem
from orchestrator.safety.schemas import violation

_Value = str | int | float | bool | list[str] | None


def with_checked_answers(
    content: ev.RequestContent, past: Sequence[Item], guarded: Sequence[ev.Event]
) -> ev.RequestContent:
    """Raises a 400 before anything is claimed, so the question can be answered again."""
    items = (*past, *content.request.input)
    reasons = {i.approval_request_id: i.reason for i in items if type(i) is McpApprovalResponse}
    asked = {approval.request_id: approval for approval in content.approvals}
    denials = [each for each in guarded if type(each) is ev.Guarded and each.decision == "deny"]

    def checked(key: str, answer: ev.Answer) -> ev.Answer:
        if key not in asked:  # an earlier response took it in
            return answer
        reason = reasons.get(key)
        question = elicitation_in(asked[key].tool, asked[key].arguments)
        if question is None:
            return replace(answer, reason=reason)
        if not answer.approved:  # MCP has no place for a reason
            return replace(answer, reason=None)
        if denials and reason != answer.reason:
            why = f"The guard {denials[0].guard!r} denied the answer. {denials[0].content.message}"
            raise Problem(why.rstrip(), code=ev.GUARD_DENIED, param="input")
        return replace(answer, reason=None, values=_values(key, question, reason))

    resumptions = []
    for resumption in content.resumptions:
        given = enumerate(resumption.suspension.answers)
        answers = [checked(ids.question_id(resumption.id, n), answer) for n, answer in given]
        suspension = replace(resumption.suspension, answers=answers)
        resumptions.append(replace(resumption, suspension=suspension))
    return replace(content, resumptions=resumptions)


def _values(key: str, question: Elicitation, reason: str | None) -> dict[str, Any] | None:
    if question.url:
        return None
    if question.fields and not reason:  # as from a client that approves whatever it is asked
        raise Problem(
            f"Request {key!r} is a form, and approving it does not fill it in. It still waits. "
            "Give its values, or {} for its defaults, or decline it. Over HTTP, the values go in "
            "`reason`, as JSON.",
            code="invalid_answer",
            param="input",
        )
    try:
        values = question.with_defaults(json.decode(reason or "{}", type=dict[str, _Value]))
    except DecodeError:
        fault = "it is not a JSON object of texts, numbers, booleans and lists of texts"
    else:
        fault = form_fault(question, values) or ""
        if not fault:
            return values
    raise Problem(
        f"The answer to {key!r} does not fit its form: {fault.rstrip('.')}. The question still "
        "waits. Over HTTP, the values go in `reason`, as JSON.",
        code="invalid_answer",
        param="input",
    )


def form_fault(question: Elicitation, values: dict[str, Any]) -> str | None:
    """It quotes no value, since errors are logged where content is not."""
    fields = question.fields
    if fields and not values.keys() <= fields.keys():
        return f"its only fields are {', '.join(fields)}"
    return violation(question.schema or {}, values, quoting=False)
