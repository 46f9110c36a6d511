"""Replay: a stored response through the one fold and the Responses view, with no engine or tool."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from orchestrator.api.responses.view import ResponsesView
from orchestrator.core.changes import Change
from orchestrator.core.events import VERSION, Erased, Event, Requested
from orchestrator.core.fold import apply, fold
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.state import State
from orchestrator.log.reader import Logs
from orchestrator.log.rows import Row, unpack

# What decoding and folding raise on bytes or events that no writer of ours produced.
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


@contextmanager
def undamaged(log_id: str) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        why = f"The log of {log_id} cannot be read. `orchestrator verify` says where it is damaged."
        raise Problem(why, status=409, code="log_damaged") from error


async def replay(
    logs: Logs, response_id: str, until: int | None = None
) -> AsyncIterator[tuple[State, list[Change]]]:
    """Fold a row at a time, up to and including the log's event number `until`."""
    state: State | None = None
    async for page in logs.pages(response_id if response_id.startswith("resp_") else ""):
        for row in page:
            if state and until is not None and row.seq > until:
                return
            changes: list[Change] = []
            with undamaged(response_id):
                events = _with_content(row)[: None if until is None else until + 1 - row.seq]
                if state is None:
                    state = fold(events, changes)
                else:
                    for event in events:
                        apply(state, event, changes)
            yield state, changes
    if state is None:
        raise not_found("response", response_id)


async def replay_state(logs: Logs, response_id: str, until: int | None = None) -> State:
    """The response as it stood. `response_object` gives it the shape that a client got."""
    steps = replay(logs, response_id, until)
    state, _ = await anext(steps)
    async for _ in steps:
        pass
    return state


async def replay_stream(
    logs: Logs, response_id: str, until: int | None = None
) -> AsyncIterator[bytes]:
    """The bytes that a streaming Responses client got."""
    view: ResponsesView | None = None
    async for state, changes in replay(logs, response_id, until):
        view = view or ResponsesView(state)
        if frames := view.frames(changes):
            yield b"".join(frames)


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
