"""A response's committed changes, for its caller to read."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Protocol

from orchestrator.core.changes import (
    Change,
    Concluded,
    ItemOpened,
    StillWorking,
    TextGrew,
    take_portion,
)
from orchestrator.core.display import is_listing
from orchestrator.core.problems import Problem, problem_of
from orchestrator.core.state import State

Show = Callable[[list[Change]], bool]  # False: not now, so they are to be read as usual


class Feed(Protocol):
    # It may be ahead of the log: until `Concluded`, show a client only `state.requested`.
    state: State

    async def read(self) -> list[Change]:
        """Wait for the next changes. After `Concluded` there are none."""

    def leave(self) -> None:
        """Always call it. A foreground response that its caller leaves is cancelled."""


async def opening(feed: Feed) -> list[Change]:
    """Read until there is something to show. A failure before that is raised: an HTTP error."""
    changes = await feed.read()
    seen = 0
    while not feed.state.requested.background:
        for change in changes[seen:]:
            if isinstance(change, Concluded):
                _raise_early_failure(feed.state)
                return changes
            if isinstance(change, TextGrew | StillWorking):
                return changes
            if isinstance(change, ItemOpened) and not is_listing(change.item):
                return changes
        seen = len(changes)
        changes += await feed.read()
    return changes


async def outcome(feed: Feed, on_ending: Callable[[], None] | None = None) -> State:
    """Wait for the end. A failure before any output or dispatch is raised.

    `on_ending` may be called while the end is being committed. It must show nothing.
    """
    if type(feed) is LiveFeed:
        await feed.skip_to_end(on_ending)
    else:
        while await feed.read():
            pass
    _raise_early_failure(feed.state)
    return feed.state


def _raise_early_failure(state: State) -> None:
    problem = problem_of(state) if state.failed_early else None
    if problem:
        raise problem


class LiveFeed:
    """Of a response that runs here. Unread changes share their text with the state."""

    def __init__(self, state: State, on_leave: Callable[[], None]) -> None:
        self.state = state
        self._on_leave: Callable[[], None] | None = on_leave  # None once no more can come
        self._unread: list[Change] = []
        self._problem: Problem | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._show: Show | None = None  # only while the reader waits and nothing is unread
        self._on_ending: Callable[[], None] | None = None  # only while the reader waits

    def push(self, changes: list[Change]) -> None:
        if self._show and len(changes) == 1 and type(changes[0]) is TextGrew:
            try:
                if self._show(changes):
                    return
            except Exception as error:  # the reader's, which must not fail the others' commit
                return self._wake(error)
        if changes and self._on_leave:
            self._unread += changes
            if type(changes[-1]) is Concluded:
                self._on_leave = None
            self._wake()

    def note_ending(self) -> None:
        """The state is final, and is being committed."""
        if self._on_ending:
            self._on_ending()

    def fail(self, problem: Problem) -> None:
        if self._on_leave:
            self._on_leave = None
            self._problem = problem
            self._wake()

    async def read(self) -> list[Change]:
        while not self._unread and self._on_leave:
            await self._next_push()
        if not self._unread and self._problem:
            raise self._problem
        return take_portion(self._unread)

    async def read_showing(self, show: Show) -> list[Change]:
        """`read`, which first offers new text to `show`, from within the commit.

        That spares waking the reader's task, which is a tenth of what a token costs.
        """
        self._show = None if self._unread or not self._on_leave else show
        try:
            return await self.read()
        finally:
            self._show = None

    async def skip_to_end(self, on_ending: Callable[[], None] | None = None) -> None:
        self._on_ending = on_ending
        try:
            while self._on_leave:
                self._unread.clear()
                await self._next_push()
        finally:
            self._on_ending = None
        self._unread.clear()
        if self._problem:
            raise self._problem

    def leave(self) -> None:
        on_leave = self._on_leave
        if on_leave:
            self._unread.clear()
            self.fail(Problem("The caller left.", status=499, code="caller_left"))
            on_leave()

    def _next_push(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self, error: Exception | None = None) -> None:
        waiter = self._waiter
        self._waiter = None
        self._show = None
        if waiter is None or waiter.done():
            return
        if error:
            waiter.set_exception(error)
        else:
            waiter.set_result(None)
