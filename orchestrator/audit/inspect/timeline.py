"""A session's events, gathered into the steps that a person reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby
from typing import NamedTuple

from msgspec import json
from msgspec.structs import replace

from orchestrator.audit.damage import undamaged
from orchestrator.audit.inspect import steps as st
from orchestrator.audit.inspect.generations import parsed_text
from orchestrator.audit.read_ahead import STEPS_BEFORE_LISTING, ReadAhead
from orchestrator.core import events as ev
from orchestrator.core import items as it
from orchestrator.core import sign_in
from orchestrator.core.conversation import Conversation, edits_by_response
from orchestrator.core.description import Kind, describe, images_in, progress_text
from orchestrator.core.display import CallStatus, approval_request, display_of
from orchestrator.core.elicitation import ELICITATION
from orchestrator.core.fold import fold
from orchestrator.core.ids import is_question, origin
from orchestrator.core.problems import not_found
from orchestrator.core.resending import leading_instructions, new_items
from orchestrator.core.reviews import request_item
from orchestrator.core.state import CallState, Generation, State
from orchestrator.core.suspension import question_items
from orchestrator.log.reader import Logs
from orchestrator.log.rows import Row, events_in
from orchestrator.memory.budget import briefly, reserve

_STOPS = {
    "cancel": "Cancel requested",
    "caller_left": "The caller left",
    "error": "Stopped by an error",
}
_DECISIONS = {"allow": "allowed", "change": "changed", "deny": "denied", "ask": "asked approval of"}
_GUARDED = {
    "input": "the input",
    "call": "call",
    "result": "result",
    "answer": "the answer",
    "reasoning": "the reasoning",
    "media": "an image or a clip",
}
_INPUT_LABELS: dict[Kind, str] = {
    "server_call": "call",
    "function_call": "call",
    "approval_request": "call",
    "listing": "tools",
}
_SHOWN_AS_JSON: set[Kind] = {"custom_call", "tool_search", "loaded_tools", "reference"}


class Read(NamedTuple):
    state: State
    shown: st.ResponseTimeline


async def timeline(logs: Logs, response_id: str, *, alone: bool = False) -> st.Timeline:
    """The response after its ancestors, the turns that it resent, and its conversation's."""
    last = await read_response(logs, response_id) if response_id.startswith("resp_") else None
    if last is None:
        raise not_found("response", response_id)
    found = {response_id: last.shown}
    ahead = logs
    while not alone:
        if len(found) == STEPS_BEFORE_LISTING:
            ahead = ReadAhead(logs, await logs.earlier_in_session(last.state.requested))
        key = last.shown.parent or last.shown.follows
        earlier = await read_response(ahead, key) if key and key not in found else None
        if earlier is None:
            break
        leave_out_resent(last, earlier)
        found[earlier.shown.id] = earlier.shown
        last = earlier
    view = last.state.requested.conversation
    if view and not alone:
        with undamaged(view.id):
            edits = await logs.events(view.id)
            members = Conversation(edits[: view.events]).responses if edits else []
        skipped = set(view.skipped)
        members = [member for member in reversed(members) if member not in skipped]
        ahead = ReadAhead(logs, members)
        for member in members:
            read = await read_response(ahead, member)
            if read:
                found[member] = read.shown
        added = said_in_edits(edits)
        for shown in found.values():
            shown.added = added.get(shown.id, [])
    return st.Timeline(response_id, list(reversed(found.values())))


async def read_response(logs: Logs, key: str) -> Read | None:
    with briefly():  # a session that is resent is far larger than what is shown of it
        rows = await logs.rows(key)
    if not rows:
        return None
    with undamaged(key):
        events = [event for row in rows for event in events_in(row)]
        state = fold(events)
        read = Read(state, _response(state, events, rows[0]))
    repeats = len(json.encode(read.shown.input)) if state.requested.follows else 0
    reserve(2 * (len(json.encode(read.shown)) - repeats))
    return read


def leave_out_resent(later: Read, earlier: Read) -> None:
    """If `earlier` has been erased, what `later` holds of it is shown there."""
    if later.shown.follows != earlier.shown.id or earlier.shown.content != "kept":
        return
    items = later.state.request.input
    before = earlier.state.request.input
    leading = items[: leading_instructions(items)]
    changed = [] if leading == before[: leading_instructions(before)] else leading
    shown = [*changed, *new_items(items, before, earlier.state.output)]
    places = {id(item): place for place, item in enumerate(items)}
    later.shown.input = [_said(item, places.get(id(item))) for item in shown]
    later.shown.repeated = len(items) - len(shown)


def said_in_edits(events: Sequence[ev.Event]) -> dict[str | None, list[st.Said]]:
    """A conversation's edits, as `edits_by_response` groups them."""
    places = count()
    found: dict[str | None, list[st.Said]] = {}
    for key, edits in edits_by_response(events).items():
        found[key] = []
        for edit in edits:
            found[key] += (_said(item, next(places)) for item in edit.added)
            if edit.removed:
                found[key].append(st.Said("removed", edit.removed))
    return found


def _caller(called_by: str | None) -> str | None:
    item = origin(called_by)
    return f"resp_{item.owner}" if item else called_by


def _response(state: State, events: Sequence[ev.Event], first: Row) -> st.ResponseTimeline:
    requested = state.requested
    ended = state.ended
    error = None
    if ended and ended.failure:
        error = ": ".join(filter(None, [ended.failure.code, ended.content.message]))
    return st.ResponseTimeline(
        id=state.id,
        tenant=requested.tenant,
        actor=requested.actor,
        model=state.model,
        api=requested.api,
        parent=requested.parent,
        follows=requested.follows,
        root=requested.session,
        conversation=requested.conversation.id if requested.conversation else None,
        called_by=requested.called_by,
        at=requested.at,
        ended_at=ended.at if ended else None,
        status=state.status,
        ended_by=ended.ended_by if ended else None,
        error=error,
        input_tokens=state.usage.input_tokens,
        output_tokens=state.usage.output_tokens,
        content=_standing(state, first),
        hidden=state.ownership.hidden,
        events=len(events),
        instructions=requested.content.request.instructions,
        input=[_said(item, place) for place, item in enumerate(state.request.input)],
        steps=list(_steps(state, events)),
        user=requested.user,
        agent=requested.agent,
        metadata=state.requested.content.request.metadata or {},
        caller=_caller(requested.called_by),
    )


def _standing(state: State, first: Row) -> st.Content:
    if first.content is not None:
        return "kept"
    if not state.requested.stored:
        return "unstored"
    if state.erased and not state.erased.content_kept:
        return "erased"
    return "withheld" if state.ownership.hidden else "missing"


def _steps(state: State, events: Sequence[ev.Event]) -> Iterator[st.Step]:
    """A step is yielded when it begins, and may be filled in by later events."""
    starts = [seq for seq, event in enumerate(events) if type(event) is ev.GenerationStarted]
    ends = zip(state.generations, [*starts[1:], len(events)], strict=False)
    calls: dict[str, st.CallStep] = {}
    at = state.requested.at
    agent = state.requested.agent
    for seq, event in enumerate(events):
        at = getattr(event, "at", at)
        if isinstance(event, ev.Reassigned):
            agent = event.agent
        match event:
            case ev.GenerationStarted():
                generation, end = next(ends)
                yield replace(_generation(seq, generation, events[seq:end]), agent=agent)
            case ev.Dispatched() | ev.CallReturned():
                if event.call not in calls:
                    calls[event.call] = _call(seq, at, state, state.calls[event.call])
                    yield calls[event.call]
                calls[event.call].dispatches += isinstance(event, ev.Dispatched)
            case ev.ProgressReported() if event.call in calls:
                calls[event.call].progress = progress_text(event.content) or None
            case ev.ApprovalAsked():
                asked = approval_request(state, state.calls[event.call])
                yield _request_step(seq, at, asked)
            case ev.ReviewAsked() | ev.ListingSuspended():
                yield _request_step(seq, at, request_item(state, event))
            case ev.QuestionsAsked():
                for asked in question_items(state, state.calls[event.call]):
                    yield _request_step(seq, at, asked)
            case ev.CallSuspended():
                if event.call in calls:
                    calls[event.call].ended_at = at
                name = state.calls[event.call].text.name or "a tool"
                yield st.NoteStep(seq, at, f"A call of {name} was suspended, to be resumed later")
            case ev.ApprovalAnswered():
                about = event.server, event.tool, event.content.arguments
                answer: st.Standing = "approved" if event.approved else "denied"
                actor = state.requested.actor
                step = st.ApprovalStep(seq, at, event.request_id, *about, answer, actor)
                yield _marked_if_question(step)
            case _:
                text = _note(event)
                if text:
                    yield st.NoteStep(seq, at, text, _is_routine(event))


def _request_step(seq: int, at: int, asked: it.McpApprovalRequest) -> st.ApprovalStep:
    about = asked.server_label, asked.name, asked.arguments
    return _marked_if_question(st.ApprovalStep(seq, at, asked.id or "", *about, "asked"))


def _marked_if_question(step: st.ApprovalStep) -> st.ApprovalStep:
    """A server's tool may have such a name too, and its approval has another kind of id."""
    step.is_question = is_question(step.id) and step.tool in (ELICITATION, sign_in.TOOL)
    return step


def _generation(seq: int, generation: Generation, events: Sequence[ev.Event]) -> st.GenerationStep:
    started = generation.started
    finished = generation.finished
    judged = generation.judged
    step = st.GenerationStep(
        seq,
        started.at,
        generation.number,
        started.engine,
        started.mode,
        started.format,
        started.summarising,
        generation.model,
    )
    for _, run in groupby(_raw(events), lambda part: part.source):
        parts = list(run)
        step.raw.append(st.Raw(parts[0].source, "".join(part.text for part in parts)))
    step.reasoning = parsed_text(events, "reasoning")
    step.text = parsed_text(events, "text")
    step.sources = _cited_sources(step.text, generation.citations)
    step.calls = [
        st.WrittenCall(call.content.name, call.content.arguments, call.complete)
        for call in generation.calls
    ]
    if finished:
        step.ended_at = finished.at
        step.finish = generation.finish
        step.input_tokens = finished.usage.input_tokens
        step.output_tokens = finished.usage.output_tokens
        step.without = finished.without
        step.message = finished.content.message
    if judged:
        step.verdict = judged.verdict
        step.message = step.message or judged.content.message
        step.refused = judged.verdict != "passed" and bool(judged.rulings)
        for call, ruling in zip(step.calls, judged.rulings, strict=False):
            call.action = ruling.action
        for call, ruled in zip(step.calls, judged.content.calls, strict=False):
            call.reason = ruled.reason
    return step


def _cited_sources(text: str, citations: Sequence[ev.CitedSpan]) -> list[st.CitedSource]:
    sources: dict[str, st.CitedSource] = {}
    for each in citations:
        first = st.CitedSource(each.source, each.title, each.url or each.file_id, [])
        sources.setdefault(each.source, first).statements.append(text[each.start : each.end])
    return list(sources.values())


def _raw(events: Sequence[ev.Event]) -> Iterator[st.Raw]:
    for event in events:
        if isinstance(event, ev.DeltasReceived) and event.content.raw:
            yield st.Raw("model", "".join(event.content.raw))
        elif isinstance(event, ev.GenerationContinued):
            if event.content.discarded:
                yield st.Raw("discarded", event.content.discarded)
            if event.content.inserted:
                yield st.Raw("inserted", event.content.inserted)


def _call(seq: int, at: int, state: State, call: CallState) -> st.CallStep:
    tool = call.dispatched.tool if call.dispatched else call.text.name
    step = st.CallStep(seq, at, call.ruling.server, tool, call.text.arguments, call.approval_id)
    step.by_client = call.dispatched is not None and call.dispatched.by_client
    step.id = None if call.index is None else state.output[call.index].id
    # A result that is not yet cut to fit, or whose worker died first, is shown whole.
    result = call.returned or call.received
    if result and call.index is not None:
        status: CallStatus = "completed" if result.outcome == "ok" else "failed"
        item = display_of(state, call.ruling.server).call(state, call, status, result.content)
        step.result = describe(item).result or ""
        step.notice = result.content.notice
        step.ended_at = result.at
        step.outcome = result.outcome
        step.images = len(result.content.images)
        step.cut_from = result.size
        step.recorded_in = result.recorded_in
    return step


def _note(event: ev.Event) -> str | None:
    match event:
        case ev.Requested(continues=str(earlier)):
            return f"Its caller retried, so it continues {earlier} with a copy of that one's work"
        case ev.Requested(defaults=defaults) if defaults:
            return f"Asked of {event.model}{_with_defaults(defaults)}"
        case ev.Rerouted():
            return f"Went to {event.model} after {event.cause}{_with_defaults(event.defaults)}"
        case ev.Reassigned():
            told = event.content.request.instructions
            note = f"Handed off to {event.agent}, on {event.model}{_with_defaults(event.defaults)}"
            return f"{note}. Its instructions: {told}" if told else note
        case ev.ToolsListed():
            tools = [tool for tool in event.content.tools if not tool.dormant]
            names = ", ".join(tool.name for tool in tools)
            note = f"Tools listed by {event.server}{': ' if names else ''}{names}"
            told = tools[0].server_instructions if tools else None
            return f"{note}. Its instructions: {told}" if told else note
        case ev.StopRequested():
            return ": ".join(filter(None, [_STOPS[event.cause], event.content.message]))
        case ev.CallResumed():
            return f"Resumed the call {event.origin} of {event.tool}"
        case ev.Guarded():
            return _decision(event)
        case ev.AnswerReleased():
            return f"Gave the answer that was approved: {event.content.message}"
        case ev.GenerationFinished(redacted=True):
            return "Guards kept some of its output, and its raw text, out of the log"
        case ev.CallCheckpointed():
            return f"Call {int(event.call[4:], 16) + 1} runs as a task, which outlasts a crash"
        case ev.HandedOver():
            return "Its worker shut down, and handed it over"
        case ev.TakenOver():
            return f"Taken over by worker {event.worker}"
        case ev.Erased():
            what = "Hidden from its tenant" if event.content_kept else "Content erased"
            return f"{what} by {event.cause}{f' of key {event.actor}' if event.actor else ''}"
    return None


def _is_routine(event: ev.Event) -> bool:
    match event:
        case ev.Requested(continues=None) | ev.ToolsListed() | ev.Guarded(decision="allow"):
            return True
    return False


def _decision(event: ev.Guarded) -> str:
    what = _GUARDED[event.stage]
    if event.slot[8:]:
        what = f"a question of call {int(event.slot[4:8], 16) + 1}"
    elif event.stage in ("call", "result"):
        what += f" {int(event.slot[4:], 16) + 1}" if event.slot else "s in the input"
    said = f"Guard {event.guard} {_DECISIONS[event.decision]} {what}"
    return ": ".join(filter(None, [said, event.content.message or event.fault]))


def _with_defaults(defaults: Mapping[str, object]) -> str:
    shown = ", ".join(f"{name} = {value!r}" for name, value in defaults.items())
    return f", with its defaults {shown}" if shown else ""


def _said(item: it.Item, place: int | None = None) -> st.Said:
    described = describe(item)
    if described.kind in _SHOWN_AS_JSON:
        return st.Said("item", json.encode(item).decode())
    label = _INPUT_LABELS.get(described.kind, described.kind)
    text = described.text
    if described.kind == "server_call":
        text += f"\n{described.result or ''}"
    images = len(images_in(item))
    return st.Said(label, text, images, place if images else None)
