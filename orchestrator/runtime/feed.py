"""Following a response: its committed changes, from the run itself or from the log."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Protocol

from orchestrator.core.changes import Change, Finished, ItemOpened, StillWorking, TextGrew
from orchestrator.core.fold import apply, fold
from orchestrator.core.items import McpListTools
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.state import State
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.reader import Reader
from orchestrator.log.rows import Row, unpack

_POLL_SECONDS = 0.04
_BYTES_PER_READ = 256 * 1024
_FRAME_BYTES = 200  # about what an event adds to its text


class Feed(Protocol):
    # It may be ahead of the log: until `Finished`, show a client only `state.requested`.
    state: State

    async def read(self) -> list[Change]:
        """Wait for the next changes. After `Finished` there are none."""

    def leave(self) -> None:
        """Always call it. A foreground response that its caller leaves is cancelled."""


async def opening(feed: Feed) -> list[Change]:
    """Read until there is something to show. A failure before that is raised: an HTTP error."""
    changes = await feed.read()
    seen = 0
    while not feed.state.requested.background:
        for change in changes[seen:]:
            if isinstance(change, Finished):
                _raise_early_failure(feed.state)
                return changes
            listing = isinstance(change, ItemOpened) and isinstance(change.item, McpListTools)
            if isinstance(change, ItemOpened | TextGrew | StillWorking) and not listing:
                return changes
        seen = len(changes)
        changes += await feed.read()
    return changes


async def outcome(feed: Feed) -> State:
    """Wait for the end. A failure before any output or dispatch is raised."""
    while await feed.read():
        pass
    _raise_early_failure(feed.state)
    return feed.state


def _raise_early_failure(state: State) -> None:
    if state.failed_early and state.ended and (failure := state.ended.failure):
        raise Problem(
            state.ended.content.message or f"The response failed: {failure.code}.",
            status=failure.status,
            code=failure.code,
            param=failure.param,
            retry_after=1 if failure.transient else None,
        )


def _next_portion(unread: list[Change]) -> list[Change]:
    """Take a bounded part of a backlog: its frames wait in memory for a reader who is slow."""
    count, size = len(unread), 0
    if count > 1:
        for taken, change in enumerate(unread, 1):
            deltas = change.deltas if type(change) is TextGrew else [""]
            size += sum(map(len, deltas)) + len(deltas) * _FRAME_BYTES
            if size > _BYTES_PER_READ:
                count = taken
                break
    portion = unread[:count]
    del unread[:count]
    return portion


class LiveFeed:
    """Unread changes share their text with the state, so a slow reader adds little to hold."""

    def __init__(self, state: State, on_leave: Callable[[], None]) -> None:
        self.state = state
        self._on_leave = on_leave
        self._unread: list[Change] = []
        self._finished = False
        self._problem: Problem | None = None
        self._waiter: asyncio.Future[None] | None = None

    def push(self, changes: list[Change]) -> None:
        if changes and not self._finished:
            self._unread += changes
            self._finished = type(changes[-1]) is Finished
            self._wake()

    def fail(self, problem: Problem) -> None:
        if not self._finished:
            self._problem, self._finished = problem, True
            self._wake()

    async def read(self) -> list[Change]:
        while not self._unread and not self._finished:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if not self._unread and self._problem:
            raise self._problem
        return _next_portion(self._unread)

    def leave(self) -> None:
        if not self._finished:
            self._unread.clear()
            self.fail(Problem("The caller left.", status=499, code="caller_left"))
            self._on_leave()

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)


class Follower:
    """Watches the log for all of a process's stored feeds, with one query."""

    def __init__(self, reader: Reader, patience_seconds: float) -> None:
        self._reader = reader
        self._patience = patience_seconds
        self._waiting: dict[asyncio.Future[list[Row]], tuple[str, int]] = {}
        self._task: asyncio.Task[None] | None = None
        self._dismissed = False

    async def follow(self, response_id: str) -> StoredFeed:
        """From the first event, whether the response is running or has ended, here or elsewhere."""
        rows = await self._reader.rows(response_id) if response_id.startswith("resp_") else []
        if not rows:
            raise not_found("response", response_id)
        return StoredFeed(self, rows)

    async def rows_from(self, response_id: str, seq: int) -> list[Row]:
        if self._dismissed:
            raise _resume_elsewhere()
        waiter = asyncio.get_running_loop().create_future()
        self._waiting[waiter] = (response_id, seq)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._poll(), name="log-follower")
        try:
            rows: list[Row] = await waiter
        finally:
            del self._waiting[waiter]
        return rows

    def dismiss(self) -> None:
        """End every feed that one more look at the log does not."""
        self._dismissed = True

    async def close(self) -> None:
        for waiter in self._waiting:
            waiter.cancel()
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _poll(self) -> None:
        loop = asyncio.get_running_loop()
        answered = loop.time()
        while self._waiting:
            await asyncio.sleep(_POLL_SECONDS)
            asked = dict(self._waiting)
            wanted: dict[str, int] = {}
            for response_id, seq in asked.values():
                wanted[response_id] = min(seq, wanted.get(response_id, seq))
            try:
                news, answered = await self._reader.news(wanted), loop.time()
            except DatabaseUnavailable as problem:
                for waiter in asked:
                    late = self._dismissed or loop.time() - answered > self._patience
                    if late and not waiter.done():
                        waiter.set_exception(problem)
                continue
            for waiter, (response_id, seq) in asked.items():
                rows = [row for row in news.get(response_id, ()) if row.seq >= seq]
                if rows and not waiter.done():
                    waiter.set_result(rows)
                elif self._dismissed and not waiter.done():
                    waiter.set_exception(_resume_elsewhere())


def _resume_elsewhere() -> Problem:
    why = "This server is shutting down. Resume the stream."
    return Problem(why, status=503, code="shutting_down", retry_after=1)


class StoredFeed:
    def __init__(self, follower: Follower, rows: list[Row]) -> None:
        self._follower = follower
        self._unread: list[Change] = []
        events = [event for row in rows for event in unpack(row)]
        self.state = fold(events, self._unread)
        self.size = sum(len(row.content or b"") for row in rows)  # as it was at first
        self._seq = len(events)

    async def read(self) -> list[Change]:
        while not self._unread and not self.state.ended:
            for row in await self._follower.rows_from(self.state.id, self._seq):
                if row.content is None and self.state.requested.stored:
                    raise not_found("response", self.state.id)  # erased meanwhile
                for event in unpack(row):
                    apply(self.state, event, self._unread)
                    self._seq += 1
        return _next_portion(self._unread)

    def leave(self) -> None:
        pass
