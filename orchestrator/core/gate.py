"""The gate: may a generation's calls leave the process?

A batch is all the calls of one generation. It passes whole or not at all:

    the generation ended                       verdict
    at the token limit                         truncated
    with an error, an abort or no reason       failed
    because the response was stopped           cancelled
    cleanly, with a broken call                malformed
    cleanly, without what was asked for        unmet
    cleanly, with every call whole             passed

In a batch that passes, each call then gets a ruling of its own. JSON is never repaired.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, get_args

from msgspec import DecodeError, json

from orchestrator.core.actions import action_fault, without_nulls
from orchestrator.core.events import (
    HANDOFF,
    Action,
    BatchJudged,
    Judgement,
    RuledCall,
    Ruling,
    Verdict,
)
from orchestrator.core.limits import calls_left
from orchestrator.core.optional_nulls import without_optional_nulls
from orchestrator.core.state import Generation, State
from orchestrator.core.toolbox import Choice, OfferedTool, Toolbox
from orchestrator.core.tools import ActionKind, Schema

_ACTION_KINDS = frozenset(get_args(ActionKind))

# Says how a value breaks a schema, or None if it does not.
Violation = Callable[[Schema, Any], str | None]
_Ruled = tuple[Ruling, RuledCall]
NOT_JSON = object()


def judge(state: State, toolbox: Toolbox, choice: Choice, violation: Violation) -> BatchJudged:
    """Give the verdict on the last generation, which has finished."""
    generation = state.generations[-1]
    if state.stop or generation.finish == "cancelled":
        return _refuse(generation, toolbox, "cancelled", "The response was stopped.")
    if generation.finish == "length":
        # Even a whole call: the model may have been about to add one that it depends on.
        return _refuse(generation, toolbox, "truncated", "The output hit the token limit.")
    if generation.finish != "stop":
        return _refuse(generation, toolbox, "failed", "The generation did not finish.")
    fault = next(_broken_calls(generation, toolbox, violation), None) if generation.calls else None
    if fault:
        repair = _repairs(state, "malformed") < state.requested.rules.repair_attempts
        return _refuse(generation, toolbox, "malformed", fault, "malformed_tool_call", repair)
    unmet = _unmet(state, toolbox, choice, violation)
    if unmet:
        code, why = unmet
        if code == "invalid_output":
            return invalid_answer(state, why)
        return _refuse(generation, toolbox, "unmet", why, code)
    if not generation.calls:
        return BatchJudged(verdict="passed")
    return _verdict("passed", list(_rule_on_calls(state, toolbox, choice, violation)))


def invalid_answer(state: State, why: str) -> BatchJudged:
    """The verdict on an answer that is not what was asked for. It may be tried again."""
    generation = state.generations[-1]
    again = _repairs(state, "unmet") < state.requested.rules.answer_retries
    if again and generation.holds_text:  # it becomes no item, so the model has to be reminded
        why += f"\nThis was the answer:\n{''.join(generation.answer)}"
    if again:
        why += "\nCorrect that, and give the whole answer again."
    return _verdict("unmet", [], why, "invalid_output", again)


def _repairs(state: State, verdict: Verdict) -> int:
    judged = [generation.judged for generation in state.generations if generation.judged]
    return sum(each.repair and each.verdict == verdict for each in judged)


def _verdict(
    verdict: Verdict,
    ruled: list[_Ruled],
    message: str = "",
    code: str | None = None,
    repair: bool = False,
) -> BatchJudged:
    return BatchJudged(
        verdict=verdict,
        rulings=[ruling for ruling, _ in ruled],
        code=code,
        repair=repair,
        content=Judgement([call for _, call in ruled], message),
    )


def _ruled(
    action: Action, tool: OfferedTool | None, name: str, arguments: str, why: str = ""
) -> _Ruled:
    if tool is None:
        return Ruling(action), RuledCall(name, arguments, None, why)
    if action == "reject" and tool.kind != "server":
        return Ruling(action, tool.kind), RuledCall(tool.name, arguments, None, why)
    ruling = Ruling(action, tool.kind, tool.server)
    return ruling, RuledCall(tool.own_name, arguments, tool.namespace_of_calls, why)


def rejected(tool: OfferedTool | None, name: str, why: str) -> _Ruled:
    """For a call that fails alone after the gate has passed it. Its arguments are left out."""
    return _ruled("reject", tool, name, "{}", why)


def _refuse(
    generation: Generation,
    toolbox: Toolbox,
    verdict: Verdict,
    why: str,
    code: str | None = None,
    repair: bool = False,
) -> BatchJudged:
    # A name that matches no tool is taken for a server call where the client could run none.
    only_servers = bool(toolbox.tools) and all(tool.kind == "server" for tool in toolbox.tools)
    ruled = []
    for call in generation.calls:
        tool = toolbox.called(call.content.name)
        ours = tool.kind == "server" if tool else only_servers
        action: Action = "refuse" if ours and generation.finish != "abandoned" else "withhold"
        ruled.append(_ruled(action, tool, call.content.name, "", f"Not run. {why}"))
    if repair:
        why += " None of those calls ran. Make them again, whole and with valid JSON arguments."
    return _verdict(verdict, ruled, why, code, repair)


def decoded(text: str) -> Any:
    """The JSON value, or `NOT_JSON`."""
    try:
        return json.decode(text)
    except (DecodeError, RecursionError):
        return NOT_JSON


def as_object(text: str, tool: OfferedTool | None) -> tuple[str, Any]:
    """The arguments as an object, in text and decoded, wherever that loses nothing."""
    value = decoded(text)
    if isinstance(value, dict):
        return text, value
    if isinstance(value, str) and isinstance(inner := decoded(value), dict):
        return value, inner
    if value in (None, [], "") or (tool is not None and not tool.takes_arguments):
        return "{}", {}
    return text, value


def _broken_calls(generation: Generation, toolbox: Toolbox, violation: Violation) -> Iterator[str]:
    for call in generation.calls:
        name = call.content.name
        text = call.content.arguments
        tool = toolbox.called(name)
        if not call.complete or decoded(text) is NOT_JSON:
            fault = f"The call to {name!r} is unfinished, or its arguments are not JSON."
            if decoded(text) is not NOT_JSON:
                fault += " Write it with all its markers, outside any code block."
            yield fault
        elif tool and tool.strict:
            # A client that asked for `strict` has been promised that it need not check.
            how = violation(tool.parameters, as_object(text, tool)[1])
            if how:
                yield f"The arguments of the call to {name!r} break its strict schema: {how}"


def _unmet(
    state: State, toolbox: Toolbox, choice: Choice, violation: Violation
) -> tuple[str, str] | None:
    """Engines drop constraints silently, so check that the model did what it had to."""
    generation = state.generations[-1]
    if generation.started.summarising:
        empty = not "".join(generation.answer).strip()
        return ("empty_summary", "The model wrote no summary of the history.") if empty else None
    if choice.mode == "required":
        allowed = {tool.name for tool in choice.allowed}
        called = (toolbox.called(call.content.name) for call in generation.calls)
        if not any(tool and tool.name in allowed for tool in called):
            return "missing_tool_call", "The model did not make the call that tool_choice forces."
    grammar = state.request.extensions.grammar
    if grammar and grammar.kind == "choice" and not generation.calls:
        chosen = "".join(generation.answer).strip() in map(str.strip, grammar.value)
        return None if chosen else ("invalid_output", f"The answer is not among {grammar.field}.")
    schema = state.request.answer_schema
    if schema is None or generation.calls:
        return None
    begun = state.request.begun_answer
    continues = begun and generation.started.content.options.get("prefill")
    answer = decoded((begun if continues else "") + "".join(generation.answer))
    how = "it is not JSON" if answer is NOT_JSON else violation(schema, answer)
    return ("invalid_output", f"The model's answer breaks text.format: {how}") if how else None


def _rule_on_calls(
    state: State, toolbox: Toolbox, choice: Choice, violation: Violation
) -> Iterator[_Ruled]:
    generation = state.generations[-1]
    allowed = {tool.name for tool in choice.allowed}
    left = calls_left(state.request, [state])
    most = state.requested.rules.max_batch_calls
    accepted = 0
    handing_off = False
    for call in generation.calls:
        name = call.content.name
        tool = toolbox.called(name)
        text, value = as_object(call.content.arguments, tool)
        surplus = accepted > 0 and not state.request.parallel_tool_calls
        if generation.started.summarising or (surplus and tool and tool.kind != "server"):
            yield _ruled("withhold", tool, name, text)
        elif tool is None:
            yield _ruled("reject", tool, name, text, f"There is no tool named {name!r}.")
        elif tool.name not in allowed:
            yield _ruled("reject", tool, name, text, f"Not run: {name!r} may not be called now.")
        elif surplus:
            yield _ruled("reject", tool, name, text, "Not run: make one call at a time.")
        elif handing_off and state.providers.get(tool.server) == HANDOFF:
            why = "Not run: only one agent can take over, and the first was asked to."
            yield _ruled("reject", tool, name, text, why)
        elif tool.kind == "server" and left <= 0:
            yield _ruled("reject", tool, name, text, "Not run: max_tool_calls has been reached.")
        elif tool.kind == "server" and accepted >= most:
            why = f"Not run: at most {most} calls are taken at a time. Make it again."
            yield _ruled("reject", tool, name, text, why)
        elif state.requested.rules.objects_only and not isinstance(value, dict):
            yield _ruled("reject", tool, name, text, "Not run: the arguments must be an object.")
        elif fault := _argument_fault(tool, value, violation):
            yield _ruled("reject", tool, name, text, f"Not run: {fault}")
        elif tool.kind == "server":
            handing_off |= state.providers.get(tool.server) == HANDOFF
            left -= 1
            accepted += 1
            yield _ruled("ask" if tool.needs_approval else "dispatch", tool, name, text)
        else:
            accepted += 1
            yield _ruled(
                "hand_back", tool, name, _free_text(value) if tool.kind == "custom" else text
            )


def as_input(free_text: str) -> str:
    """A custom tool's text as the arguments that it came in."""
    return json.encode({"input": free_text}).decode()


def _free_text(value: Any) -> str:
    return str(value["input"] if isinstance(value, dict) else value)


def _argument_fault(tool: OfferedTool, value: Any, violation: Violation) -> str | None:
    if tool.kind == "function" or (tool.kind == "custom" and isinstance(value, str)):
        return None  # the client's to judge
    if not isinstance(value, dict):
        return "the arguments must be a JSON object."
    is_action = tool.kind in _ACTION_KINDS
    if is_action:
        value = without_nulls(value)
    how = violation(tool.parameters, value)
    if how is None and is_action:
        return action_fault(value)
    if how and tool.kind == "server":
        # Models write null for "none". It is sent as it is: to drop it could change the meaning.
        for rest in without_optional_nulls(tool.parameters, value):
            if not violation(tool.parameters, rest):
                return None
    return how and f"the arguments break the tool's schema: {how}"
