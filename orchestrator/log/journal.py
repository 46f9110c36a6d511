"""The writing end of one response's log.

An event is folded when it is appended, so that the next step can be decided at once. The changes
that it causes are held here until it is committed, and only then given to the listener. There is
no other way to get them, which is what keeps anything unlogged from a client.

Appending never waits. The process's one `Writer` comes for what has gathered: it calls `cut` to
get it as one row, commits that, and calls `settle`. Events that are appended meanwhile go into the
next row. If the row can never go in, the writer calls `lose`. A row is hot, or packed together
with the hot rows before it: see `segment.py`.

How soon the writer comes depends on who is waiting: at once for a stream's client or for
`committed`, within 3 ms for a tool's result, and otherwise within 50 ms.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple, Protocol

import anyio
from msgspec.structs import replace

from orchestrator import clock
from orchestrator.core import events as ev
from orchestrator.core.changes import Began, Change
from orchestrator.core.events import (
    CallReturned,
    DeltasReceived,
    Dispatched,
    Event,
    KeptAlive,
    ResultReceived,
)
from orchestrator.core.fold import apply
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.log.attempts import marks_of
from orchestrator.log.choices import choice_marks
from orchestrator.log.commit import Entry
from orchestrator.log.keyring import Keyring
from orchestrator.log.lookup import summarise, tags_of
from orchestrator.log.resent import Prepare, Prepared, reply_digest
from orchestrator.log.rows import GENESIS, encode_row
from orchestrator.log.segment import Opening, Segment
from orchestrator.log.stored_rows import as_stored
from orchestrator.log.usage.charges import charges_of
from orchestrator.log.waiting import waiting_marks

if TYPE_CHECKING:
    from orchestrator.log.writer import Writer

# A result cannot be had again, so it waits only this long to share a commit with others.
_RESULT_SECONDS = 0.003


class JournalLost(Problem):
    """This process can commit nothing more for the response. Whoever takes it over ends it."""

    def __init__(self, cause: str | Problem) -> None:
        if isinstance(cause, str):
            super().__init__(cause, status=503, code="response_interrupted")
        else:
            super().__init__(cause.message, status=cause.status, code=cause.code)
            self.should_retry = cause.should_retry


class Listener(Protocol):
    def on_ending(self, events: list[Event], head: bytes) -> None:
        """The response's last events are being committed, which may fail. Show nothing yet."""

    def on_commit(self, events: list[Event], changes: list[Change]) -> None: ...

    def on_loss(self, problem: JournalLost) -> None: ...


class Position(NamedTuple):
    """Where a stored log ends, and the lease under which it may be written."""

    seq: int
    head: bytes
    worker: str


class _Claim(NamedTuple):
    key: str
    event: Dispatched | None
    holder: asyncio.Future[str | None]


class Journal:
    def __init__(
        self,
        writer: Writer,
        state: State,
        listener: Listener,
        *,
        position: Position | None = None,
        credentials: bytes | None = None,
        prepare: Prepare | None = None,
    ) -> None:
        """Without a `position` the response is new, and nothing is committed until more is added.

        With one, its hot rows must have been kept. `credentials` are stored beside the log while
        the response runs.
        """
        requested = state.requested
        self.state = state
        self.seq = position.seq if position else 0  # of the first event that is not committed
        self.head = position.head if position else requested.parent_head or GENESIS
        self.worker = position.worker if position else writer.worker
        self.credentials = credentials
        self.lost: JournalLost | None = None
        self.watched = state.request.stream or requested.background
        self.shown_at: int | None = None  # when a client that watches last had something to see
        self._has_shown_output = False
        self._writer = writer
        self._prepare = prepare  # until it has been called
        self._prepared: Prepared | None = None
        if not prepare:
            self._begin_segment()
        # After a takeover the first row is packed, so that a late one from before finds no place.
        self._packs_next = position is not None
        self._listener: Listener | None = listener
        self._events: list[Event] = [] if position else [requested]
        self._changes: list[Change] = [] if position else [Began()]
        self._cut = (0, 0)  # how many events and changes the commit under way holds
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []
        self._claim: _Claim | None = None
        self._patience: anyio.CancelScope | None = None
        self._tagged: set[str] = set()  # the tags that are committed

    @property
    def behind(self) -> bool:
        return bool(self._events or self._claim)

    def prepare_ahead(self) -> None:
        """Encode the request before the first `cut`. If this fails, so will that, with an error."""
        with suppress(Exception):
            self._prepare_request()

    def _prepare_request(self) -> None:
        if self._prepare:
            self._prepared = self._prepare()
            self._prepare = None
            self._begin_segment(self._prepared.opening)

    def _begin_segment(self, opening: Opening | None = None) -> None:
        requested = self.state.requested
        self._segment = Segment(requested.id, self.seq, self.head, requested.stored, opening)

    def append(self, event: Event) -> None:
        """Fold the event, and commit it at once if a client would see it."""
        changes = self._changes
        before = len(changes)
        apply(self.state, event, changes)
        self._events.append(event)
        if self.watched and len(changes) > before:
            if self._has_shown_output or type(event) is KeptAlive:
                self._writer.commit_now(self)
            else:
                self._has_shown_output = True
                self._writer.commit_first_output(self)
            self.shown_at = clock.now()
        else:
            self._writer.commit_soon(self)

    def append_unhurried(self, event: Event) -> None:
        apply(self.state, event, self._changes)
        self._events.append(event)
        self._writer.commit_soon(self)

    def open_with(self, events: Sequence[Event]) -> None:
        """Fold events that go into the first commit, whenever that is made."""
        for event in events:
            apply(self.state, event, self._changes)
        self._events += events

    def append_result(self, event: ResultReceived | CallReturned) -> None:
        self.append_unhurried(event)
        self.shown_at = event.at
        wanted = self.seq + len(self._events)
        asyncio.get_running_loop().call_later(_RESULT_SECONDS, self._hurry_up_to, wanted)

    def hurry(self) -> None:
        self._writer.commit_now(self)

    def _hurry_up_to(self, seq: int) -> None:
        if self.seq < seq:
            self.hurry()

    async def committed(self) -> None:
        """Wait until everything appended so far is committed."""
        if self.lost:
            raise self.lost
        if self._events:
            done = asyncio.get_running_loop().create_future()
            self._waiting.append((self.seq + len(self._events), done))
            self.hurry()
            await done

    async def claim(self, key: str, event: Dispatched | None = None) -> str | None:
        """Commit `event` together with a key that only one response can hold.

        If another holds it, return that response's id, with nothing appended or committed.
        """
        if self.lost:
            raise self.lost
        self._claim = _Claim(key, event, asyncio.get_running_loop().create_future())
        self.hurry()
        return await self._claim.holder

    @contextmanager
    def waiting_at_most(self, seconds: float) -> Iterator[None]:
        """`fail_after`, which starts again once a large row has been sent."""
        try:
            with anyio.fail_after(seconds) as self._patience:
                yield
        finally:
            self._patience = None

    def close(self) -> None:
        """Let go of the listener, which holds this journal, so that both are freed at once."""
        self._listener = None

    # The rest is for the writer.

    def cut(self, keyring: Keyring) -> Entry:
        state = self.state
        events = self._events
        self._cut = (len(events), len(self._changes))
        if len(events) == 1 and type(events[0]) is DeltasReceived and not self._claim:
            deltas_row = self._segment.cut_deltas(self.seq, self.head, events[0])
            if deltas_row:
                return Entry(deltas_row, True, None, ())
        if self._claim and self._claim.event:
            events = [*events, self._claim.event]
        self._prepare_request()
        prepared = self._prepared
        sharing = prepared.sharing if prepared else None
        ended = state.ended is not None
        row, hot = self._segment.cut(
            self.seq,
            self.head,
            events,
            sharing if state.listed else None,
            last=ended or self._packs_next,
            deflates=self._writer.deflates,
            sealed_by=keyring if ended else None,
        )
        summary = None
        if ended:  # the callback runs while the writer waits for this row's commit
            asyncio.get_running_loop().call_soon(self._note_ending, row.hash)
        # After a fork, a client's next turn follows the original, which has the same reply.
        if ended and prepared and prepared.asked and state.output and not state.requested.is_fork:
            reply = reply_digest(keyring, prepared.asked, state.output)
            summary = summarise(state, self.worker, reply_digest=reply)
        elif ended or self.seq == 0:
            summary = summarise(state, self.worker, self.credentials)
        claim = self._claim.key if self._claim else None
        marks = marks_of(state.requested) + choice_marks(state.requested) if self.seq == 0 else []
        if state.ended and state.ended.ended_by == "approval":
            marks += waiting_marks(state, events)
        replaces_hot = not hot and self._segment.has_hot_rows
        spent = charges_of(state) if ended and ev.Ended in map(type, events) else ()
        tags = tags_of(events) - self._tagged
        entry = Entry(row, hot, summary, tags, claim, marks, replaces_hot, spent)
        if sharing and sharing.marked:
            holds = [*sharing.holds, *((key, state.id) for key in sharing.marked)]
            return replace(entry, texts=sharing.new, holds=holds)
        return entry

    def _note_ending(self, head: bytes) -> None:
        if self._listener is not None:
            with suppress(Exception):  # what fails here is done again after the commit
                self._listener.on_ending(self._events, head)

    def share_afresh(self) -> None:
        """A text that its row marks has been erased meanwhile. The next cut brings them all."""
        if self._prepared and self._prepared.sharing:
            self._prepared.sharing.forget_known()
            if self.seq == 0:
                self._prepared.share(self.state.requested.content)

    def cut_failure(self, keyring: Keyring, problem: Problem) -> Entry | None:
        """A small row that fails the response, in place of all that is not committed.

        It is a stop, so that whoever takes the response over closes what is open, as after a crash.
        If even that closing was refused, it is the end itself. The hot rows must be kept first.
        """
        state = self.state
        at = clock.now()
        note = ev.Note(problem.message)
        event: Event
        summary = None
        if not state.stop or any(type(each) is ev.StopRequested for each in self._events):
            event = ev.StopRequested(at=at, cause="error", failure=problem.failure, content=note)
        elif state.takeovers:
            failure = problem.failure
            event = ev.Ended(
                at=at, status="failed", ended_by="error", failure=failure, content=note
            )
            summary = summarise(state, self.worker)._replace(
                model=state.model, status="failed", ended_by="error", ended_at=at, worker=None
            )
        else:
            return None
        sealed_by = keyring if summary else None
        stored = state.requested.stored
        row = encode_row(state.id, self.seq, self.head, [event], stored=stored, sealed_by=sealed_by)
        spent = charges_of(state, unlogged=self._events) if summary else ()
        return Entry(as_stored(row), False, summary, set(), spent=spent)

    def wait_from_now(self, seconds: float) -> None:
        if self._patience:
            self._patience.deadline = anyio.current_time() + seconds

    def settle(self, entry: Entry) -> None:
        event_count, change_count = self._cut
        events = self._events[:event_count]
        changes = self._changes[:change_count]
        del self._events[:event_count]
        del self._changes[:change_count]
        if entry.claim and self._claim:
            if self._claim.event:  # it is folded only now that the claim is known to be ours
                apply(self.state, self._claim.event, [])
                events.append(self._claim.event)
            self.settle_claim(None)
        self.seq += len(events)
        self.head = entry.row.hash
        if entry.tags:
            self._tagged.update(entry.tags)
        if entry.hot:
            self._segment.keep_cut()
        elif not self.state.ended or self._events:
            self._begin_segment()
            self._packs_next = False
        if entry.holds and self._prepared and self._prepared.sharing:
            self._prepared.sharing.settle()
        if self._listener is not None:
            self._listener.on_commit(events, changes)
        while self._waiting and self._waiting[0][0] <= self.seq:
            done = self._waiting.pop(0)[1]
            if not done.done():
                done.set_result(None)

    def settle_claim(self, holder: str | None) -> None:
        claim = self._claim
        self._claim = None
        if claim and not claim.holder.done():
            claim.holder.set_result(holder)
        if holder and self.seq and self._events:
            self.hurry()

    def lose(self, problem: JournalLost) -> None:
        if self.lost:
            return
        self.lost = problem
        for _, done in self._waiting:
            if not done.done():
                done.set_exception(problem)
        if self._claim and not self._claim.holder.done():
            self._claim.holder.set_exception(problem)
        if self._listener is not None:
            self._listener.on_loss(problem)
