"""Waiting for work that runs in other tasks. Those have ended when the wait has."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from functools import cache, cached_property, partial
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]

CLEAN_UP_SECONDS = 5.0  # for work under `cancelled_once`, from its cancellation
_SHIELD_POLL_SECONDS = 0.01


def is_interruption(error: BaseException) -> bool:
    """Is this task being stopped? Any other error is a failure of its work.

    That includes a cancellation that nobody asked for: the work awaited something cancelled.
    """
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    return isinstance(error, KeyboardInterrupt | GeneratorExit)


@cache
def scope_type() -> type[anyio.CancelScope]:
    """For hot paths: `anyio.CancelScope()` looks for the event loop's kind each time."""
    return type(anyio.CancelScope())


def deadline_in(seconds: float, *, shield: bool = False) -> anyio.CancelScope:
    """`anyio.move_on_after`, for hot paths."""
    return scope_type()(deadline=asyncio.get_running_loop().time() + seconds, shield=shield)


class Deferred(Coroutine[Any, Any, object]):
    """A coroutine that is made only when its task first runs."""

    def __init__(self, work: Work[object]) -> None:
        self._work = work

    @cached_property
    def _coroutine(self) -> Coroutine[Any, Any, object]:
        return self._work()

    def __await__(self) -> Generator[Any, Any, object]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # its state, which anyio may inspect


def start_in(group: TaskGroup, name: str, work: Work[object]) -> None:
    """`start_soon`, without a warning if the event loop ends before the task's first step.

    anyio wraps a coroutine in its own. Cancelled that early, it never awaits the inner one.
    """
    group.start_soon(Deferred, work, name=name)


class _Attempt(Generic[T]):
    """Work in a task of its own, whose value or error is kept for another task to take."""

    _value: T

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work = work
        self._error: BaseException | None = None
        self.succeeded = False

    async def run(self, kept_errors: type[BaseException]) -> None:
        try:
            self._value = await self._work()
            self.succeeded = True
        except kept_errors as error:
            self._error = error

    def raise_error(self) -> None:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback holds this object, and so the work's content

    def result(self) -> T:
        self.raise_error()
        return self._value


async def together(works: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
    """Run at the same time. All of them end before the first error, if any, is raised."""
    wanted = list(works)
    if len(wanted) < 2:
        return [await work() for work in wanted]
    attempts = [_Attempt(work) for work in wanted]
    async with anyio.create_task_group() as group:
        for attempt in attempts:
            start_in(group, "together", partial(attempt.run, Exception))
    await anyio.lowlevel.checkpoint_if_cancelled()
    return [attempt.result() for attempt in attempts]


async def until_first_ends(work: Work[object], other: Work[object]) -> None:
    """Run `work` in this task and `other` beside it. Whichever ends first cancels the other."""
    attempts = [_Attempt(work), _Attempt(other)]

    async def run(attempt: _Attempt[object]) -> None:
        await attempt.run(Exception)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        start_in(group, "beside", partial(run, attempts[1]))
        await run(attempts[0])
    for attempt in attempts:
        attempt.raise_error()


async def cancelled_once(work: Callable[[], Awaitable[T]], *, unhurried: bool = False) -> T:
    """Run `work` so that a cancellation reaches it once, and it then has time to clean up.

    While it is inside a shield of its own, the cancellation waits, for as long again at most.
    `unhurried` work has bounds of its own, and gets all the time that it needs: SQLite's thread
    waits out a lock, and if its closing is cut short the event loop can never end.
    If it returns a value all the same, the caller gets that, and is cancelled at its next wait.
    """
    clean_up_seconds = math.inf if unhurried else CLEAN_UP_SECONDS
    attempt = _Attempt(work)
    scope = scope_type()(shield=True)
    ended = asyncio.Event()
    working: asyncio.Task[Any] | None = None

    async def run() -> None:
        nonlocal working
        working = asyncio.current_task()
        with scope:
            await attempt.run(BaseException)
        ended.set()

    def cancel(task: asyncio.Task[Any], latest: float) -> None:
        if ended.is_set():
            return
        loop = task.get_loop()
        if _has_shield(scope, task) and loop.time() < latest:
            loop.call_later(_SHIELD_POLL_SECONDS, cancel, task, latest)
        else:
            scope.deadline = loop.time() + clean_up_seconds
            task.cancel()

    await anyio.lowlevel.checkpoint_if_cancelled()
    try:
        async with anyio.create_task_group() as group:
            start_in(group, "cancelled once", run)
            try:
                await ended.wait()
            except asyncio.CancelledError as error:
                time_is_up = anyio.current_time() + clean_up_seconds
                if working is None:  # it has not begun
                    scope.cancel()
                elif working.cancelling() and not error.args:
                    # A scope gives a reason. An event loop that ends gives none, and has
                    # cancelled the work too.
                    scope.deadline = time_is_up
                else:
                    cancel(working, time_is_up)
                raise
    except anyio.get_cancelled_exc_class():
        scope_was_cancelled = anyio.current_effective_deadline() == -math.inf
        if not (attempt.succeeded and scope_was_cancelled):
            raise
    return attempt.result()


def _has_shield(scope: Any, task: asyncio.Task[Any]) -> bool:
    """anyio has no public way to ask this about another task."""
    entered = (inner for inner in scope._child_scopes if inner._host_task is task)
    return any(inner.shield or _has_shield(inner, task) for inner in entered)
