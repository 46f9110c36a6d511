"""The one fold. Live streams, whole replies, stored responses, recovery and replay all use it.

It reads verdicts and parser output from the events and never works them out again, so a newer
gate or parser cannot change what a stored response says.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby, zip_longest

from msgspec import json
from msgspec.structs import replace

from orchestrator.core import envelope, ids, reviews, sign_in
from orchestrator.core import events as ev
from orchestrator.core.changes import (
    AgentChanged,
    Began,
    CallAdvanced,
    Change,
    Concluded,
    ItemClosed,
    ItemOpened,
    ModelChanged,
    StillWorking,
    TextCited,
    TextGrew,
)
from orchestrator.core.citations import cited_runs, shifted
from orchestrator.core.containers import files_named
from orchestrator.core.defaults import with_defaults
from orchestrator.core.display import (
    CallStatus,
    approval_request,
    client_call,
    comes_back_hollow,
    display_of,
    found_tools,
)
from orchestrator.core.items import (
    Compaction,
    Item,
    Logprob,
    Message,
    Reasoning,
    ReasoningText,
    user_message,
)
from orchestrator.core.results import not_sent
from orchestrator.core.state import CallState, Generation, OpenItem, State
from orchestrator.core.suspension import question_items
from orchestrator.core.tools import TOOL_SEARCH

_NO_RESULT = ev.CallResult()


def fold(events: Iterable[ev.Event], changes: list[Change] | None = None) -> State:
    """Fold a response's events from its first. What a client would see is added to `changes`."""
    remaining = iter(events)
    first = next(remaining, None)
    if not isinstance(first, ev.Requested):
        raise ValueError("A response's log must start with its request.")
    state = State(first)
    if changes is not None:
        changes.append(Began())
    for event in remaining:
        apply(state, event, [] if changes is None else changes)
    return state


def apply(state: State, event: ev.Event, changes: list[Change]) -> None:
    """Fold one more event into `state`."""
    match event:
        case ev.DeltasReceived():
            deltas = event.content
            state.generations[-1].wrote = True
            if deltas.pieces is not None:
                _write_pieces(state, deltas.pieces, deltas.logprobs, changes)
            elif deltas.raw and (event.channel == "text" or event.channel == "reasoning"):
                _write(state, event.channel, deltas.raw, deltas.logprobs, changes)
        case ev.GenerationStarted():
            _start_generation(state, event)
        case ev.GenerationFinished():
            _finish_generation(state, event, changes)
        case ev.BatchJudged():
            _take_verdict(state, event, changes)
        case ev.Ended():
            _end(state, event, changes)
        case ev.Guarded():
            state.guarded.setdefault((event.stage, event.slot), []).append(event)
            if event.stage == "answer" and event.decision == "ask":
                state.generations[-1].awaits_review = True
                state.generations[-1].holds_text = True
        case ev.CallParsed():
            state.generations[-1].wrote = True
            state.generations[-1].calls.append(event)
        case ev.Dispatched():
            state.calls[event.call].dispatched = event
            state.calls[event.call].rejected = False
        case ev.CallReturned():
            _take_result(state, event, changes)
        case ev.ResultReceived():
            state.calls[event.call].received = event
        case ev.ToolsListed():
            _take_listing(state, event, changes)
        case ev.GenerationContinued():
            _write_pieces(state, event.content.pieces, [], changes)
        case ev.SourcesCited():
            _cite(state, event.content.citations, changes)
        case ev.ApprovalAsked():
            call = state.calls[event.call]
            call.digest = event.digest
            call.index = _add(state, approval_request(state, call), changes)
        case ev.ApprovalAnswered():
            _take_approval(state, event, changes)
        case ev.CallSuspended():
            _suspend(state, event, changes)
        case ev.CallCheckpointed():
            state.calls[event.call].checkpoint = event
        case ev.QuestionsAsked():
            call = state.calls[event.call]
            call.asked = True
            for item in question_items(state, call):
                _add(state, item, changes)
        case ev.CallResumed():
            _resume(state, event, changes)
        case ev.UsageReported():
            state.calls[event.call].usage = event.usage
        case ev.ProgressReported():
            call = state.calls[event.call]
            item_id = None if call.index is None else state.output[call.index].id
            changes.append(CallAdvanced(item_id or "", call.text.name, event.content))
        case ev.ReviewAsked():
            state.reviews += 1
            _add(state, reviews.request_item(state, event), changes)
        case ev.CallRejected():
            state.calls[event.call].rejected = True
        case ev.ListingSuspended():
            state.sign_ins += 1
            _add(state, sign_in.listing_request(state, event), changes)
        case ev.AnswerReleased():
            _release_answer(state, event.content, changes)
        case ev.KeptAlive():
            changes.append(StillWorking())
        case ev.Rerouted():
            _change_model(state, event, changes)
        case ev.Reassigned():
            _change_agent(state, event, changes)
        case ev.StopRequested():
            state.stop = event
        case ev.HandedOver():
            state.handed_over = True
        case ev.TakenOver():
            state.takeovers += 1
            state.crashes += not state.handed_over
            state.handed_over = False
        case ev.Erased():
            state.erased = event
        case _:
            raise ValueError(f"{type(event).__name__} cannot stand here in a response's log.")


def _open(state: State, item: Item, changes: list[Change]) -> int:
    state.output.append(item)
    changes.append(ItemOpened(len(state.output) - 1, item))
    return len(state.output) - 1


def _close(state: State, index: int, item: Item, changes: list[Change]) -> None:
    state.output[index] = item
    changes.append(ItemClosed(index, item))


def _add(state: State, item: Item, changes: list[Change]) -> int:
    index = _open(state, item, changes)
    _close(state, index, item, changes)
    return index


def _change_model(state: State, event: ev.Rerouted, changes: list[Change]) -> None:
    first = state.assignment
    content = replace(first.content, request=with_defaults(state.own_request, event.defaults))
    state.rerouted = replace(first, model=event.model, defaults=event.defaults, content=content)
    state.model = event.model
    state.request = content.request
    changes.append(ModelChanged(state.rerouted))


def _change_agent(state: State, event: ev.Reassigned, changes: list[Change]) -> None:
    state.request = replace(event.content.request, input=state.request.input)
    state.reassigned = replace(
        state.assignment,
        agent=event.agent,
        model=event.model,
        fallback=event.fallback,
        defaults=event.defaults,
        providers=event.providers,
        guards=event.guards,
        content=replace(state.assignment.content, request=state.request),
    )
    state.rerouted = state.reassigned
    state.model = event.model
    state.listed = {}
    state.handoff_due = None
    state.handed_off_after = len(state.generations)
    changes += [AgentChanged(event.agent), ModelChanged(state.reassigned)]


def _take_listing(state: State, event: ev.ToolsListed, changes: list[Change]) -> None:
    slot = ids.slot(0, state.listings)
    state.listings += 1
    state.listed[event.server] = event.content.tools
    state.warnings += event.content.warnings
    if event.shown:
        display = display_of(state, event.server)
        tools = [tool for tool in event.content.tools if not tool.dormant]
        item = display.listing(state.id, slot, event.server, tools)
        if item:
            _add(state, item, changes)


def _write_pieces(
    state: State,
    pieces: list[tuple[ev.Channel, str]],
    logprobs: list[Logprob],
    changes: list[Change],
) -> None:
    for channel, run in groupby(pieces, lambda piece: piece[0]):
        _write(state, channel, [text for _, text in run], logprobs, changes)
        if channel == "text":
            logprobs = []


def _write(
    state: State,
    channel: ev.Channel,
    deltas: list[str],
    logprobs: list[Logprob],
    changes: list[Change],
) -> None:
    generation = state.generations[-1]
    writing = state.open_item
    if channel == "text":
        generation.answer += deltas
        if generation.holds_text:
            return
    else:
        logprobs = []
    if generation.started.summarising:
        return
    if writing is None or writing.channel != channel:
        _close_text(state, "stop", changes)
        slot = ids.slot(generation.number, len(state.output) - generation.first_item)
        item: Item
        if channel == "text":
            item_id = ids.item_id(Message.prefix, state.id, slot)
            item = Message(id=item_id, role="assistant", content=[], status="in_progress")
        else:
            item_id = ids.item_id(Reasoning.prefix, state.id, slot)
            item = Reasoning(id=item_id, status="in_progress")
        writing = OpenItem(channel, _open(state, item, changes), item_id)
        state.open_item = writing
    writing.parts += deltas
    writing.logprobs += logprobs
    changes.append(TextGrew(writing.index, writing.id, channel, deltas, logprobs))


def _cite(state: State, citations: list[ev.CitedSpan], changes: list[Change]) -> None:
    generation = state.generations[-1]
    generation.citations += citations
    writing = state.open_item
    if generation.holds_text or writing is None or writing.channel != "text":
        return
    if not writing.citations:
        writing.offset = sum(map(len, generation.answer)) - sum(map(len, writing.parts))
    _annotate(writing, citations, changes)


def _annotate(writing: OpenItem, citations: list[ev.CitedSpan], changes: list[Change]) -> None:
    for citation in citations:
        citation = shifted(citation, -writing.offset)
        statement = writing.last(citation.end - citation.start)
        number = len(writing.citations)
        changes.append(TextCited(writing.index, writing.id, number, citation, statement))
        writing.citations.append(citation)


def _close_text(state: State, finish: ev.Finish | None, changes: list[Change]) -> None:
    writing = state.open_item
    if writing is None:
        return
    if writing.channel == "text" and state.providers:
        for citation in files_named("".join(writing.parts), state.output):
            number = len(writing.citations)
            changes.append(TextCited(writing.index, writing.id, number, citation, ""))
            writing.citations.append(citation)
    state.open_item = None
    item = writing.item("completed" if finish == "stop" else "incomplete")
    keys = state.requested.content.envelope
    if finish == "abandoned":
        item = replace(item, abandoned=True)
    elif isinstance(item, Reasoning) and keys:
        item = replace(item, encrypted_content=envelope.encrypt(keys, writing.index, item.text))
    _close(state, writing.index, item, changes)


def _start_generation(state: State, event: ev.GenerationStarted) -> None:
    generation = Generation(len(state.generations) + 1, event, len(state.output), state.model)
    if state.requested.rules.hides_retries:
        generation.holds_text = state.request.answer_schema is not None
    state.generations.append(generation)


def _show_held_text(state: State, generation: Generation, changes: list[Change]) -> None:
    runs = cited_runs("".join(generation.answer), generation.citations)
    generation.holds_text = False
    generation.answer = []
    generation.citations = []
    for text, citations in runs:
        _write(state, "text", [text], [], changes)
        _cite(state, citations, changes)
    _close_text(state, generation.finish, changes)


def _release_answer(state: State, answer: ev.ApprovedAnswer, changes: list[Change]) -> None:
    state.released = answer
    item_id = ids.item_id(Message.prefix, state.id, ids.slot(0, len(state.output)))
    item = Message(id=item_id, role="assistant", content=[], status="in_progress")
    writing = OpenItem("text", _open(state, item, changes), item_id)
    state.open_item = writing
    for text, citations in cited_runs(answer.message, answer.citations):
        writing.parts.append(text)
        changes.append(TextGrew(writing.index, item_id, "text", [text], []))
        _annotate(writing, citations, changes)
    _close_text(state, "stop", changes)


def _finish_generation(state: State, event: ev.GenerationFinished, changes: list[Change]) -> None:
    generation = state.generations[-1]
    generation.finished = event
    state.usage += event.usage
    _close_text(state, generation.finish, changes)
    if event.finish == "abandoned":
        # An item that had closed before the crash stays as clients saw it.
        state.abandoned.update(range(generation.first_item, len(state.output)))


def _take_verdict(state: State, event: ev.BatchJudged, changes: list[Change]) -> None:
    generation = state.generations[-1]
    keys = state.requested.content.envelope
    generation.judged = event
    if generation.holds_text and generation.answer and not generation.awaits_review:
        discarded = (event.repair and not event.rulings) or generation.finish == "abandoned"
        if not discarded:
            _show_held_text(state, generation, changes)
    automatic = generation.started.keeps_ends
    if generation.started.summarising and event.verdict == "passed" and (keys or automatic):
        summary = "".join(generation.answer).strip()
        item_id = ids.item_id(Compaction.prefix, state.id, ids.slot(generation.number, 0))
        token = envelope.encrypt(keys, len(state.output), summary) if keys else ""
        item = Compaction(id=item_id, encrypted_content=token, summary=summary, automatic=automatic)
        _add(state, replace(item, first_room=generation.started.first_room), changes)
    for position, (ruling, text) in enumerate(zip_longest(event.rulings, event.content.calls)):
        call = CallState(ids.slot(generation.number, position), ruling, text or ev.RuledCall())
        if ruling.action == "dispatch":
            _open_call(state, call, changes)
        elif ruling.action in ("ask", "hand_back"):
            state.calls[call.slot] = call
        elif ruling.action in ("reject", "refuse"):
            _add_unsent_call(state, call, changes)
    if event.repair:
        state.asides[len(state.output)] = user_message(event.content.message)


def _call_item(
    state: State, call: CallState, status: CallStatus, result: ev.CallResult = _NO_RESULT
) -> Item:
    return display_of(state, call.ruling.server).call(state, call, status, result)


def _add_unsent_call(state: State, call: CallState, changes: list[Change]) -> None:
    index = _open(state, _call_item(state, call, "in_progress"), changes)
    status: CallStatus = "failed" if call.ruling.action == "reject" else "incomplete"
    _close_call(state, index, _call_item(state, call, status, not_sent(call.text.reason)), changes)


def _close_call(state: State, index: int, item: Item, changes: list[Change]) -> None:
    _close(state, index, item, changes)
    keys = state.requested.content.envelope
    if not (keys and comes_back_hollow(item)) or state.requested.visible:
        return
    # Nothing is stored. Clients do send reasoning back whole, so an empty one carries the call.
    item_id = ids.item_id(Reasoning.prefix, state.id, f"{ids.place_of(item.id or '')}0000")
    index = _open(state, Reasoning(id=item_id, status="in_progress"), changes)
    token = envelope.encrypt(keys, index, json.encode(item).decode(), is_call=True)
    carrier = Reasoning(id=item_id, content=[ReasoningText("")], encrypted_content=token)
    _close(state, index, replace(carrier, status="completed"), changes)


def _open_call(state: State, call: CallState, changes: list[Change]) -> None:
    state.calls[call.slot] = call
    call.index = _open(state, _call_item(state, call, "in_progress"), changes)


def _take_approval(state: State, event: ev.ApprovalAnswered, changes: list[Change]) -> None:
    state.answered += 1
    if not event.approved or ids.is_question(event.request_id):
        return
    text = ev.RuledCall(event.tool, event.content.arguments, event.content.namespace)
    if event.kind == "server":
        ruling = ev.Ruling("dispatch", server=event.server)
        _open_call(state, CallState(event.call, ruling, text, event.request_id), changes)
    else:
        state.calls[event.call] = CallState(event.call, ev.Ruling("hand_back", event.kind), text)


def _take_result(state: State, event: ev.CallReturned, changes: list[Change]) -> None:
    call = state.calls[event.call]
    if call.index is None:
        raise ValueError(f"Call {event.call} has a result, but was not ours to run.")
    call.received = None
    call.returned = event
    if event.outcome == "ok" and state.providers.get(call.ruling.server) == ev.HANDOFF:
        state.handoff_due = call.dispatched.tool if call.dispatched else call.text.name
    status: CallStatus = "completed" if event.outcome == "ok" else "failed"
    _close_call(state, call.index, _call_item(state, call, status, event.content), changes)
    if event.outcome == "ok" and state.providers.get(call.ruling.server) == TOOL_SEARCH:
        _add(state, found_tools(state, call, event.content), changes)


def _suspend(state: State, event: ev.CallSuspended, changes: list[Change]) -> None:
    call = state.calls[event.call]
    if call.index is None:
        raise ValueError(f"Call {event.call} is suspended, but was not ours to run.")
    call.suspended = event
    _close(state, call.index, _call_item(state, call, "calling"), changes)


def _resume(state: State, event: ev.CallResumed, changes: list[Change]) -> None:
    state.answered += 1
    ruling = ev.Ruling("dispatch", server=event.server)
    text = ev.RuledCall(event.tool, event.content.arguments)
    _open_call(state, CallState(event.call, ruling, text, event.request_id, resumed=event), changes)


def _end(state: State, event: ev.Ended, changes: list[Change]) -> None:
    # Client calls show last of all: a client runs whatever it sees, however the response ends.
    if event.status == "completed":
        for call in state.calls.values():
            if call.ruling.action == "hand_back":
                call.index = _add(state, client_call(state, call), changes)
    state.ended = event
    changes.append(Concluded(event))
