"""A response that this process runs, and the ways in which others can stop it.

To stop a response is to append `stop_requested`, and then to interrupt the step that its loop is
in. The loop's task itself is not cancelled: it goes on, and `decide` closes whatever is open. So a
stopped response ends through the same code as any other.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import anyio

from orchestrator import clock
from orchestrator.calls.provider import Provider
from orchestrator.concurrency.waiting import scope_type
from orchestrator.core import events as ev
from orchestrator.core.access import Caller
from orchestrator.core.changes import Change, Concluded
from orchestrator.core.problems import Problem, server_fault
from orchestrator.core.spending import Spending
from orchestrator.core.state import State
from orchestrator.core.suspension import only_waits
from orchestrator.diagnostics import get_logger
from orchestrator.history.cache import Session
from orchestrator.history.sessions import Past
from orchestrator.intake.order import CheckAnswer, Team
from orchestrator.intake.quotas.enforcement import Tab
from orchestrator.log.journal import Journal, JournalLost, Position
from orchestrator.log.resent import Prepare
from orchestrator.log.writer import Writer
from orchestrator.memory.budget import LARGE_BYTES, Share
from orchestrator.memory.weights import expected_output, output_bytes
from orchestrator.runtime.feed import LiveFeed

if TYPE_CHECKING:
    from orchestrator.calls.guards.chain import Guards

logger = get_logger(__name__)

_GROWTH_BYTES = 16 * 1024


class Observer(Protocol):
    def __call__(self, state: State, events: list[ev.Event], caller: Caller, /) -> None:
        """Called with events once they are committed. It must not raise."""


class RunningResponse:
    def __init__(
        self,
        writer: Writer,
        state: State,
        caller: Caller,
        past: Past,
        providers: Mapping[str, Provider],
        observers: Sequence[Observer],
        share: Share,
        tab: Tab,
        *,
        on_end: Callable[[Session], None] | None = None,
        position: Position | None = None,
        credentials: bytes | None = None,
        prepare: Prepare | None = None,
        spending: Spending | None = None,
        guards: Guards | None = None,
        team: Team | None = None,
        check_answer: CheckAnswer | None = None,
    ) -> None:
        """`on_end` is called once the end is committed, before any client hears of it."""
        self.state = state
        self.caller = caller
        self.past = past
        self.providers = providers
        self.tab = tab
        self.guards = guards
        self.team = team
        self.check_answer = check_answer
        self.journal = Journal(
            writer, state, self, position=position, credentials=credentials, prepare=prepare
        )
        self.feed = LiveFeed(state, self._caller_left)
        self.accepted_at: int | None = None  # when an engine first took the request
        self.calling = False  # calls have been sent, and their results are awaited
        self.handing_over = False
        self.stopped = asyncio.Event()  # for sub-agents, which stop with it
        limit = state.request.max_total_tokens
        self.spending = spending or (Spending(limit) if limit else None)
        self._observers = observers
        self._on_end = on_end
        self._share = share
        self._room = expected_output(state.request)  # what is left of the memory for its output
        self._step: anyio.CancelScope | None = None
        self._session: Session | None = None  # made while its end is being committed

    def interruptible(self) -> anyio.CancelScope:
        """The scope for a step of the loop that `interrupt` may cut short."""
        self._step = scope_type()()
        return self._step

    def interrupt(self) -> None:
        if self._step:
            self._step.cancel()  # which does nothing once that step is over

    def stop(self, cause: ev.StopCause, problem: Problem | None = None) -> None:
        """End early. A call already sent finishes if the caller merely left."""
        if self.state.ended or self.state.handed_over:
            return
        if not self.state.stop:
            failure = problem.failure if problem else None
            note = ev.Note(problem.message if problem else "")
            self.journal.append(
                ev.StopRequested(at=clock.now(), cause=cause, failure=failure, content=note)
            )
        self.stopped.set()
        if cause != "caller_left" or not self.calling:
            self.interrupt()

    def fail(self, error: Exception) -> None:
        if not isinstance(error, Problem):
            logger.error("response failed", response=self.state.id, exc_info=error)
        self.stop("error", error if isinstance(error, Problem) else server_fault())

    def hand_over(self) -> None:
        """Leave the rest to another worker. A call that only this one can end finishes first."""
        self.handing_over = True
        if not self.calling or only_waits(self.state):
            self.interrupt()

    def fail_caller(self, cause: Problem) -> None:
        """Answer the caller with an error that is not in the log."""
        requested = self.state.requested
        # A background request may be on disk though we never heard so, and would then be run.
        unkeyed = requested.background and not requested.idempotency_key
        self.feed.fail(
            Problem(
                f"{cause.message} (Response {requested.id}.)",
                status=cause.status,
                code=cause.code,
                should_retry=False if self.state.dispatched or unkeyed else cause.should_retry,
            )
        )

    def note_accepted(self) -> None:
        self.accepted_at = self.accepted_at or clock.now()

    def _caller_left(self) -> None:
        if not self.state.requested.background:
            self.stop("caller_left")

    # What the journal reports.

    def on_ending(self, events: list[ev.Event], head: bytes) -> None:
        if self._on_end:
            self._session = self.past.extended(self.state, head)
        if self._share.total + output_bytes(events) <= LARGE_BYTES:
            self.feed.note_ending()

    def on_commit(self, events: list[ev.Event], changes: list[Change]) -> None:
        if self._on_end and changes and type(changes[-1]) is Concluded:
            session = self._session
            if session is None or session.head != self.journal.head:
                session = self.past.extended(self.state, self.journal.head)
            self._on_end(session)
        self.feed.push(changes)
        for observe in self._observers:
            observe(self.state, events, self.caller)
        self._room -= output_bytes(events)
        if self._room < 0:
            self._make_room()

    def _make_room(self) -> None:
        share = self._share
        more = _GROWTH_BYTES - self._room
        self._room = _GROWTH_BYTES
        try:
            share.expect(more)
        except Problem as problem:
            self.stop("error", problem)
        share.resize(share.size + more)

    def on_loss(self, problem: JournalLost) -> None:
        self.interrupt()
        self.fail_caller(problem)
