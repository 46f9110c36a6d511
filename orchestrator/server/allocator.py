"""Giving freed memory back to the system, which glibc's allocator is slow to do."""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import platform
from functools import cache
from pathlib import Path

from orchestrator.concurrency.threads import in_thread
from orchestrator.concurrency.waiting import Work
from orchestrator.memory.budget import Budget

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_OWN_MAPPING_BYTES = 2 * 1024 * 1024
_KEPT_BYTES = 16 * 1024 * 1024
_SLACK_BYTES = 48 * 1024 * 1024
_STATM = Path("/proc/self/statm")


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_allocator() -> None:
    """Left alone, it keeps freed blocks of up to 32 MB, in a heap for each thread."""
    libc = _glibc()
    if libc:
        libc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_ARENA_MAX, 2)


async def keep_trimming(budget: Budget, next_tick: Work[object]) -> None:
    """Act when much is resident that the budget does not know of.

    Small blocks leave holes in the heap, which a later wave of large ones cannot use. And what an
    error leaves in a cycle waits for the collector, which counts objects and not bytes.
    """
    libc = _glibc()
    if libc is None or not _STATM.exists():
        return
    at_rest = _resident()
    accepted = at_rest
    while True:
        await next_tick()
        unknown = _resident() - budget.reserved
        accepted = max(at_rest, min(accepted, unknown))
        if unknown < accepted + _SLACK_BYTES:
            continue
        await in_thread(libc.malloc_trim, 0)
        if _resident() - budget.reserved >= accepted + _SLACK_BYTES:
            gc.collect()
            await in_thread(libc.malloc_trim, 0)
        accepted = _resident() - budget.reserved


def _resident() -> int:
    return int(os.pread(_statm(), 128, 0).split()[1]) * mmap.PAGESIZE


@cache
def _statm() -> int:
    """Opening it for each look would be much of an idle server's work."""
    return os.open(_STATM, os.O_RDONLY)
