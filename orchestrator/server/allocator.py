"""Having glibc's allocator give freed memory back. Other allocators do so by themselves."""

from __future__ import annotations

import ctypes
import platform

import anyio

from orchestrator.concurrency.threads import in_thread
from orchestrator.memory.budget import Budget

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_OWN_MAPPING_BYTES = 2 * 1024 * 1024
_KEPT_BYTES = 16 * 1024 * 1024
_FALL_BYTES = 64 * 1024 * 1024
_LOOK_SECONDS = 0.1


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_allocator() -> None:
    """Left alone, it keeps freed blocks of up to 32 MB, in a heap for each thread."""
    libc = _glibc()
    if libc:
        libc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_ARENA_MAX, 2)


async def keep_trimming(budget: Budget) -> None:
    """Small blocks leave holes in the heap, which a later wave of large ones cannot use."""
    libc = _glibc()
    highest = 0
    while libc:
        await anyio.sleep(_LOOK_SECONDS)
        highest = max(highest, budget.used)
        if highest - budget.used > _FALL_BYTES:
            highest = budget.used
            await in_thread(libc.malloc_trim, 0)
