"""Replay: a stored response through the one fold, with no engine or tool."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from msgspec import Struct, ValidationError, json
from msgspec.structs import replace

from orchestrator.audit.damage import undamaged
from orchestrator.core import items as it
from orchestrator.core.changes import Change
from orchestrator.core.description import Kind, describe
from orchestrator.core.events import VERSION, Deltas, DeltasReceived, Erased, Event, Requested
from orchestrator.core.fold import apply, fold
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.state import State
from orchestrator.log.reader import Logs
from orchestrator.log.rows import Row, unpack

# An outline leaves out the other kinds.
_OUTPUT_LABELS: dict[Kind, str] = {
    "reasoning": "reasoning",
    "assistant": "text",
    "server_call": "call",
    "approval_request": "asks approval",
    "function_call": "client call",
    "custom_call": "client call",
    "tool_search": "tool search",
    "summary": "summary",
}


# With `gc=False`, since collecting a page of these would cost more than decoding it.
class _Unchanged(Struct, forbid_unknown_fields=True, gc=False):
    """`Deltas` that the parser passed as they were, with no log probabilities."""

    raw: tuple[str, ...]


class _OnlyUnchanged(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A row's content."""

    deltas: _Unchanged


_decode_unchanged = json.Decoder(list[_OnlyUnchanged]).decode


async def replay(
    logs: Logs, response_id: str, until: int | None = None
) -> AsyncIterator[tuple[State, list[Change]]]:
    """Fold a page of rows at a time, up to and including the log's event number `until`."""
    state: State | None = None
    async for page in logs.pages(response_id if response_id.startswith("resp_") else ""):
        changes: list[Change] = []
        with undamaged(response_id):
            events = _merged(page) if until is None else _up_to(page, until)
            if state is None:
                state = fold(events, changes)
            else:
                for event in events:
                    apply(state, event, changes)
        yield state, changes
        if until is not None and page[-1].seq >= until:
            return
    if state is None:
        raise not_found("response", response_id)


async def replay_state(logs: Logs, response_id: str, until: int | None = None) -> State:
    """The response as it stood. `response_object` gives it the shape that a client got."""
    steps = replay(logs, response_id, until)
    state, _ = await anext(steps)
    async for _ in steps:
        pass
    return state


async def kept_events(logs: Logs, response_id: str) -> list[Event]:
    """All of a response's events, or a Problem if their content is not kept."""
    rows = await logs.rows(response_id) if response_id.startswith("resp_") else []
    if not rows:
        raise not_found("response", response_id)
    with undamaged(response_id):
        return [event for row in rows for event in _with_content(row)]


def _up_to(rows: Sequence[Row], until: int) -> Iterator[Event]:
    for row in rows:
        if row.seq <= until:
            yield from _with_content(row)[: until + 1 - row.seq]


def _merged(rows: Sequence[Row]) -> Iterator[Event]:
    """An idle server commits a row for each token. A run of those folds as one event would."""
    for _, group in groupby(rows, attrgetter("facts")):
        first, *rest = group
        events = _with_content(first)
        yield from events
        event, *others = events
        if rest and not others and type(event) is DeltasReceived:
            raw = _unchanged(rest)
            if raw:
                yield replace(event, content=Deltas(raw))
                continue
        for row in rest:
            yield from _with_content(row)


def _unchanged(rows: Sequence[Row]) -> list[str] | None:
    """The chunks of these rows, if they hold nothing else."""
    try:
        contents = _decode_unchanged(b"[%b]" % b",".join([row.content or b"[]" for row in rows]))
    except ValidationError:
        return None
    return [text for content in contents for text in content.deltas.raw]


def _with_content(row: Row) -> list[Event]:
    events = unpack(row)
    first = events[0]
    if isinstance(first, Requested) and first.version > VERSION:
        raise Problem(f"{row.log_id} was written by a newer release. Upgrade this one.")
    if row.content is None and not isinstance(first, Erased):
        unstored = isinstance(first, Requested) and not first.stored
        cause = "was made with store: false" if unstored else "has had its content erased"
        why = f"{row.log_id} {cause}. `orchestrator show` gives the facts that remain."
        raise Problem(why, status=410, code="content_not_kept")
    return events


def outline(state: State, first_item: int = 0) -> list[str]:
    """A response's output as lines of plain text, with no ids or times."""
    lines = [line for text in _labelled(state.output[first_item:]) for line in text.splitlines()]
    ended_by = f", ended by {state.ended.ended_by}" if state.ended else ""
    return [*lines, f"status: {state.status}{ended_by}"]


def _labelled(output: Sequence[it.Item]) -> Iterator[str]:
    for described in map(describe, output):
        if described.kind in _OUTPUT_LABELS:
            yield f"{_OUTPUT_LABELS[described.kind]}: {described.text}"
        if described.kind == "server_call":
            yield f"{'error' if described.failed else 'result'}: {described.result}"
