"""The writing end of one response's log.

An event is folded when it is appended, so that the next step can be decided at once. The changes
that it causes are held here until it is committed. There is no other way to get them, which is
what keeps anything unlogged from a client.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from orchestrator.core.changes import Began, Change
from orchestrator.core.events import Dispatched, Event, Requested
from orchestrator.core.fold import apply
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.log.commit import Entry
from orchestrator.log.keyring import Keyring
from orchestrator.log.lookup import summarise, tags_of
from orchestrator.log.rows import GENESIS, pack

if TYPE_CHECKING:
    from orchestrator.log.writer import Writer

Listener = Callable[[list[Event], list[Change]], None]


class JournalLost(Problem):
    """This process can commit nothing more for the response. Whoever takes it over ends it."""

    def __init__(self, why: str) -> None:
        super().__init__(why, status=503, code="response_interrupted")


class Journal:
    def __init__(self, writer: Writer, state: State, seq: int, head: bytes) -> None:
        self.state = state
        self.seq = seq  # of the first event that is not committed
        self.head = head
        self.size = 0  # bytes of content committed here
        self.worker = writer.worker
        self.credentials: bytes | None = None
        self.lost: JournalLost | None = None
        self.on_loss: Callable[[JournalLost], None] = lambda problem: None
        self._writer = writer
        self._listener: Listener | None = None
        self._unheard: list[tuple[list[Event], list[Change]]] = []
        self._events: list[Event] = []
        self._changes: list[Change] = []
        self._cut = (0, 0)  # how many events and changes the commit under way holds
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []
        self._claim: tuple[str, Dispatched | None, asyncio.Future[str | None]] | None = None

    @classmethod
    def begin(cls, writer: Writer, requested: Requested) -> Journal:
        """Nothing is committed until something more is appended, claimed or waited for."""
        journal = cls(writer, State(requested), 0, requested.parent_head or GENESIS)
        journal._events.append(requested)
        journal._changes.append(Began())
        return journal

    @property
    def behind(self) -> bool:
        return bool(self._events or self._claim)

    def listen(self, listener: Listener) -> None:
        """Report every commit, from the first."""
        self._listener = listener
        while self._unheard:
            listener(*self._unheard.pop(0))

    def append(self, event: Event) -> bool:
        """Fold the event and commit it soon. True if it changes what a client sees."""
        before = len(self._changes)
        apply(self.state, event, self._changes)
        self._events.append(event)
        self._writer.commit_soon(self)
        return len(self._changes) > before

    def hurry(self) -> None:
        self._writer.commit_now(self)

    def hurry_after(self, seconds: float) -> None:
        """Commit what is appended so far by then, unless another commit takes it along first."""
        wanted = self.seq + len(self._events)
        loop = asyncio.get_running_loop()
        loop.call_later(seconds, lambda: self.hurry() if self.seq < wanted else None)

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
        """Commit `event` together with a key that only one response can ever hold.

        If another holds it, return that response's id, with nothing appended or committed.
        """
        if self.lost:
            raise self.lost
        self._claim = (key, event, asyncio.get_running_loop().create_future())
        self.hurry()
        return await self._claim[2]

    # The rest is for the writer.

    def cut(self, keyring: Keyring) -> Entry:
        state, events = self.state, self._events
        self._cut = (len(events), len(self._changes))
        if self._claim and self._claim[1]:
            events = [*events, self._claim[1]]
        sealed_by = keyring if state.ended else None
        stored = state.requested.stored
        row = pack(state.id, self.seq, self.head, events, stored=stored, sealed_by=sealed_by)
        listed = self.seq == 0 or state.ended
        summary = summarise(state, self.worker, self.credentials) if listed else None
        return Entry(row, summary, tags_of(events), self._claim[0] if self._claim else None)

    def settle(self, entry: Entry) -> None:
        count, shown = self._cut
        events, changes = self._events[:count], self._changes[:shown]
        del self._events[:count], self._changes[:shown]
        if entry.claim and self._claim:
            if dispatched := self._claim[1]:
                apply(self.state, dispatched, [])
                events.append(dispatched)
            self.settle_claim(None)
        self.seq += len(events)
        self.head = entry.row.hash
        self.size += len(entry.row.content or b"")
        if self._listener:
            self._listener(events, changes)
        else:
            self._unheard.append((events, changes))
        while self._waiting and self._waiting[0][0] <= self.seq:
            done = self._waiting.pop(0)[1]
            if not done.done():
                done.set_result(None)

    def settle_claim(self, holder: str | None) -> None:
        claim, self._claim = self._claim, None
        if claim and not claim[2].done():
            claim[2].set_result(holder)
        if holder and self.seq and self._events:
            self.hurry()

    def lose(self, problem: JournalLost) -> None:
        if self.lost:
            return
        self.lost = problem
        for _, done in self._waiting:
            if not done.done():
                done.set_exception(problem)
        if self._claim and not self._claim[2].done():
            self._claim[2].set_exception(problem)
        self.on_loss(problem)
