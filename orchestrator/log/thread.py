"""A thread for blocking work that must still run as the program exits.

An executor refuses work by the time `atexit` runs, which is when the SDK makes its last commit.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


class OwnThread:
    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None]
        self._jobs = SimpleQueue()
        Thread(target=self._work, name=name, daemon=True).start()

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        future = self._loop.create_future()
        self._jobs.put((job, future))
        return future

    def end_with(self, job: Callable[[], T]) -> asyncio.Future[T]:
        future = self.run(job)
        self._jobs.put(None)
        return future

    def _work(self) -> None:
        while entry := self._jobs.get():
            self._do(*entry)
            del entry  # it holds content, which may be erased while we wait

    def _do(self, job: Callable[[], Any], future: asyncio.Future[Any]) -> None:
        try:
            settle, outcome = future.set_result, job()
        except Exception as error:
            settle, outcome = future.set_exception, error
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: future.done() or settle(outcome))
