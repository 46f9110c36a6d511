"""A last assistant message that the model is to go on with."""

from __future__ import annotations

from typing import Literal

from msgspec.structs import replace

from orchestrator.core import ids
from orchestrator.core import items as it
from orchestrator.core.envelope import holds_call
from orchestrator.core.request import Request

_OPEN = "<think>"
_CLOSE = "</think>"


def with_prefill(request: Request) -> tuple[Request, Literal["text", "reasoning"] | None]:
    """The request, and what is left open at its end.

    Clients write reasoning between think tags, whatever the model's own markers are.
    """
    last = request.input[-1] if request.input else None
    if isinstance(last, it.Reasoning) and not holds_call(last.encrypted_content):
        if last.status in ("in_progress", "incomplete"):
            return request, "reasoning"
        return request, "text"
    if not (isinstance(last, it.Message) and last.role == "assistant" and last.text):
        return request, None
    text = last.text.lstrip()
    if not text.startswith(_OPEN):
        if last.status != "incomplete" and ids.origin(last.id):  # so later prompts join the two
            last = replace(last, status="incomplete")
            request = replace(request, input=[*request.input[:-1], last])
        return request, "text"
    thought, closed, answer = text.removeprefix(_OPEN).partition(_CLOSE)
    thought = thought.strip() if closed else thought.lstrip()
    answer = answer.lstrip()
    items = request.input[:-1]
    if thought:
        status: it.Status | None = None if closed else "incomplete"
        items.append(it.Reasoning(content=[it.ReasoningText(thought)], status=status))
    if answer:
        items.append(it.Message(role="assistant", content=[it.OutputText(answer)]))
    request = replace(request, input=items)
    if not closed:
        return _thinking(request, on=True), "reasoning" if thought else None
    if thought or answer:
        return request, "text"
    return _thinking(request, on=False), None  # which is what empty tags are sent for


def _thinking(request: Request, *, on: bool) -> Request:
    effort = request.reasoning.effort
    if on and effort not in (None, "none"):
        return request
    return replace(request, reasoning=replace(request.reasoning, effort="medium" if on else "none"))
