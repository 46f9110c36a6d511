"""Where agents' runtimes live: one for each event loop and settings, open while it is held."""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Generic, TypeVar

import anyio

from orchestrator.concurrency.threads import import_in_thread
from orchestrator.concurrency.waiting import Work, together
from orchestrator.core.problems import Problem
from orchestrator.sdk.backend import Backend
from orchestrator.sdk.remote.settings import RemoteSettings
from orchestrator.settings import Settings
from orchestrator.telemetry.tracing import tracing

if TYPE_CHECKING:
    from orchestrator.services import Services

T = TypeVar("T")
_CLOSE_SECONDS = 10
_SIGNAL_POLL_SECONDS = 0.05

_hosts: list[Host] = []
_lock = threading.Lock()
_background: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread | None = None


class Host:
    """A task of its own opens and closes the services, so any task may hold or release them.

    That task is the root of all the runtime's tasks. It has no group above it, since no block of
    the user's program is sure to span every holder.
    """

    services: Services  # unless they are a server's
    backend: Backend

    def __init__(
        self,
        settings: Settings,
        open_for_app: Callable[[], AbstractAsyncContextManager[Services]] | None = None,
    ) -> None:
        self.settings = settings
        self._open_for_app = open_for_app
        self._is_remote = isinstance(settings, RemoteSettings)
        self.loop = asyncio.get_running_loop()
        self._holders = 0
        self._is_open = False
        self._failure: BaseException | None = None
        self._settled = asyncio.Event()  # it has opened, or never will
        self._opening = anyio.CancelScope()
        self._released = asyncio.Event()
        self._closed = asyncio.Event()
        self._task = self.loop.create_task(self._keep(), name="runtime", context=Context())
        self._task.add_done_callback(self._on_done)

    @classmethod
    async def hold(cls, settings: Settings) -> Host:
        loop = asyncio.get_running_loop()
        alike = (h for h in _hosts.copy() if h.loop is loop and h.settings == settings)
        host = next(alike, None)
        if host is None:
            host = cls(settings)
            _hosts.append(host)
        return await host.enter()

    async def enter(self) -> Host:
        self._holders += 1
        try:
            await self._settled.wait()
            if not self._is_open:
                raise self._failure or asyncio.CancelledError
        except BaseException:
            await self.release()
            raise
        return self

    async def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            await self.close()

    async def close(self) -> None:
        self._withdraw()
        self._released.set()
        if not self._is_open:
            self._opening.cancel()
        with anyio.CancelScope(shield=True):  # each part closes within a deadline of its own
            await self._closed.wait()

    def _withdraw(self) -> None:
        with suppress(ValueError):
            _hosts.remove(self)

    def _on_done(self, _task: object) -> None:
        self._withdraw()
        self._settled.set()
        self._closed.set()

    async def _keep(self) -> None:
        try:
            with self._opening:
                await self._open_until_released()
        except asyncio.CancelledError:
            # The loop is ending, and has cancelled the writer too. An app's are for another server.
            if self._is_open and not (self._open_for_app or self._is_remote):
                from orchestrator.sdk.abandoned import cancel_abandoned

                self._withdraw()
                await cancel_abandoned(self.services)
            raise
        except Exception as error:
            if self._is_open:
                raise
            self._failure = error

    async def _open_until_released(self) -> None:
        async with AsyncExitStack() as stack:
            if self._is_remote:
                remote = await import_in_thread("orchestrator.sdk.remote.services")
                self.backend = await stack.enter_async_context(remote.open_remote(self.settings))
            else:
                opening = (self._open_for_app or self._open_for_agents)()
                self.backend = self.services = await stack.enter_async_context(opening)
            self._is_open = True
            self._settled.set()
            await self._released.wait()

    @asynccontextmanager
    async def _open_for_agents(self) -> AsyncIterator[Services]:
        # It takes most of a second to import, for which the caller's loop must not stall.
        module = await import_in_thread("orchestrator.services")
        async with (
            tracing(serves=False) as trace,
            module.open_services(self.settings, observers=[trace]) as services,
        ):
            yield services


class BackgroundWork(Generic[T]):
    """Work on a loop in another thread, which works where this thread has a loop: in a notebook.

    Ctrl-C may come at any point, even inside `start` with the work already running. So call `start`
    within the `try` whose `finally` calls `cancel`.
    """

    def __init__(self, work: Work[T]) -> None:
        self._work = work
        self._loop = _background_loop()
        self._task: asyncio.Task[T] | None = None
        self._is_cancelled = False
        # Ctrl-C can leave a future's lock held, and cannot do that to this queue.
        self._ended: SimpleQueue[asyncio.Task[T]] = SimpleQueue()

    def start(self) -> None:
        self._loop.call_soon_threadsafe(self._start)

    def result(self, seconds: float | None = None) -> T:
        """Ask once. Raises `queue.Empty` after `seconds`."""
        task = next_from(self._ended) if seconds is None else self._ended.get(timeout=seconds)
        return task.result()

    def cancel(self) -> None:
        if not (self._task and self._task.done()):
            self._loop.call_soon_threadsafe(self._cancel)

    def _start(self) -> None:
        self._task = self._loop.create_task(self._work())
        self._task.add_done_callback(self._ended.put)

    def _cancel(self) -> None:
        if self._task and not self._is_cancelled:  # a second time would cut its clean-up short
            self._is_cancelled = True
            self._task.cancel()


def next_from(queue: SimpleQueue[T], check: Callable[[], None] = lambda: None) -> T:
    """`queue.get`, which wakes now and then to hear Ctrl-C, and to call `check`.

    A signal that comes just before a thread sleeps, or that another thread gets, does not wake it.
    """
    while True:
        check()
        with suppress(Empty):
            return queue.get(timeout=_SIGNAL_POLL_SECONDS)


def wait_for(work: Work[T]) -> T:
    """Run `work` in the background, and cancel it on Ctrl-C."""
    if threading.current_thread() is _thread:
        raise Problem("An async tool or callback cannot block on an agent. Await it instead.")
    background = BackgroundWork(work)
    try:
        background.start()
        return background.result()
    finally:
        background.cancel()


def _background_loop() -> asyncio.AbstractEventLoop:
    global _background, _thread
    with _lock:
        if _background is None:
            loop = asyncio.new_event_loop()
            _thread = threading.Thread(target=loop.run_forever, name="agents", daemon=True)
            _thread.start()
            atexit.register(_close_all)
            _background = loop  # last, so that Ctrl-C leaves no loop that nobody runs
        return _background


def _close_all() -> None:
    async def close() -> None:
        await together(host.close for host in _hosts.copy() if host.loop is _background)

    if _background:
        closing = BackgroundWork(close)
        closing.start()
        with suppress(Empty):
            closing.result(_CLOSE_SECONDS)


def _forget_after_fork() -> None:
    global _background, _thread, _lock
    _background = None
    _thread = None
    _lock = threading.Lock()
    _hosts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
