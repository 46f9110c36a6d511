"""Where agents' runtimes live: one for each event loop and settings, open while it is held."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import os
import threading
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import Context
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from orchestrator.core.problems import Problem
from orchestrator.settings import Settings

if TYPE_CHECKING:
    from orchestrator.runtime.service import Runtime

T = TypeVar("T")
_CLOSE_SECONDS = 10

_hosts: list[Host] = []
_lock = threading.Lock()
_background: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread | None = None


class Host:
    """A task of its own opens and closes the runtime, so any task may hold or release it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self._holders = 0
        self._opened: asyncio.Future[Runtime] = self.loop.create_future()
        self._released = asyncio.Event()
        self._task = asyncio.create_task(self._keep(), name="runtime", context=Context())

    @classmethod
    async def hold(cls, settings: Settings) -> Host:
        loop = asyncio.get_running_loop()
        alike = (h for h in _hosts.copy() if h.loop is loop and h.settings == settings)
        if (host := next(alike, None)) is None:
            _hosts.append(host := cls(settings))
        host._holders += 1
        try:
            if not host._opened.done():
                await asyncio.wait([host._opened])
            host._opened.result()
        except BaseException:
            await host.release()
            raise
        return host

    @property
    def runtime(self) -> Runtime:
        return self._opened.result()

    async def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            await self.close()

    async def close(self) -> None:
        self._withdraw()
        self._released.set()
        if not self._opened.done():
            self._task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self._task])

    def _withdraw(self) -> None:
        with suppress(ValueError):
            _hosts.remove(self)

    async def _keep(self) -> None:
        try:
            # It takes most of a second to import, for which the caller's loop must not stall.
            service = await asyncio.to_thread(import_module, "orchestrator.runtime.service")
            async with service.open_runtime(self.settings) as runtime:
                self._opened.set_result(runtime)
                try:
                    await self._released.wait()
                except asyncio.CancelledError:
                    # They are cancelled too. Closing would do it again, and strand a connection.
                    await asyncio.wait(runtime.chores, timeout=1)
                    raise
        except asyncio.CancelledError:
            if self._opened.done():  # so the loop is ending, and has cancelled the writer too
                from orchestrator.runtime.abandoned import cancel_abandoned

                self._withdraw()
                await asyncio.create_task(cancel_abandoned(self.runtime))
            raise
        except Exception as error:
            if self._opened.done():
                raise
            self._opened.set_exception(error)
        finally:
            self._withdraw()
            self._opened.cancel()


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Run on a loop in another thread, which works where this thread has a loop: in a notebook."""
    if threading.current_thread() is _thread:
        work.close()
        raise Problem("An async tool or callback cannot block on an agent. Await it instead.")
    future = in_background(work)
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C


def in_background(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    global _background, _thread
    with _lock:
        if _background is None:
            _background = asyncio.new_event_loop()
            _thread = threading.Thread(target=_background.run_forever, name="agents", daemon=True)
            _thread.start()
            atexit.register(_close_all)
        return asyncio.run_coroutine_threadsafe(work, _background)


def _close_all() -> None:
    async def close() -> None:
        await asyncio.gather(*(host.close() for host in _hosts.copy() if host.loop is _background))

    if _background:
        with suppress(TimeoutError):
            in_background(close()).result(_CLOSE_SECONDS)


def _forget_after_fork() -> None:
    global _background, _thread, _lock
    _background, _thread, _lock = None, None, threading.Lock()
    _hosts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
