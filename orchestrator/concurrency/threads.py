"""Work that would stall the event loop."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TypeVar, TypeVarTuple

import anyio
from anyio import to_thread  # noqa: TID251
from anyio.lowlevel import RunVar

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_MOST_THREADS = 40
# anyio's own limit is shared with the user's program, whose threads may all be waiting for us.
_limiter: RunVar[anyio.CapacityLimiter] = RunVar("threads")
_importing = threading.Lock()


async def in_thread(
    work: Callable[[*Arguments], T], *arguments: *Arguments, abandon_on_cancel: bool = False
) -> T:
    limiter = _limiter.get(None)
    if limiter is None:
        limiter = anyio.CapacityLimiter(_MOST_THREADS)
        _limiter.set(limiter)
    return await to_thread.run_sync(
        work, *arguments, abandon_on_cancel=abandon_on_cancel, limiter=limiter
    )


async def in_own_thread(work: Callable[[], T]) -> T:
    """For a user's function, which may be waiting for another one, and may never return."""
    unlimited = anyio.CapacityLimiter(math.inf)
    return await to_thread.run_sync(work, abandon_on_cancel=True, limiter=unlimited)


async def import_in_thread(name: str, *, abandon_on_cancel: bool = False) -> ModuleType:
    """One at a time: threads that enter one package by different modules can deadlock, and fail."""

    def in_turn() -> ModuleType:
        with _importing:
            return import_module(name)

    return await in_thread(in_turn, abandon_on_cancel=abandon_on_cancel)
