"""Chores wake on a common beat, since waking an idle process is most of what they cost."""

from __future__ import annotations

import asyncio
import math

import anyio

_EARLY = 0.05  # of a period. A timer may ring a little before its time


def until_beat(period: float) -> float:
    """The seconds until the event loop's clock is next a multiple of `period`."""
    now = asyncio.get_running_loop().time()
    return (math.floor(now / period + _EARLY) + 1) * period - now


async def next_beat(period: float) -> None:
    await anyio.sleep(until_beat(period))
