"""The tick: under load, every engine stream is read at the same moment.

A token's cost is mostly wake-ups and system calls. Reading all streams together gives each several
tokens per read, one commit for all of them, and one write to each client. With few streams nothing
waits, and a generation's first read never does.

How this works. After each read a stream's socket is paused, so that what the engine sends meanwhile
waits in the kernel and wakes nobody. The first stream to pause sets a timer, which resumes them
all. The more streams there are, the longer the tick, up to a limit.
"""

from __future__ import annotations

import asyncio

from orchestrator.engine import Stream

_QUIET_STREAMS = 16
_SECONDS_PER_STREAM = 0.0008


class Pacer:
    def __init__(self, max_tick_seconds: float) -> None:
        self._max_tick = max_tick_seconds
        self._streams: set[Stream] = set()
        self._paused: list[Stream] = []

    def pace(self, stream: Stream) -> None:
        """Call after each read of a stream that has given output and has not ended."""
        self._streams.add(stream)
        if len(self._streams) <= _QUIET_STREAMS or not self._max_tick:
            return
        if not self._paused:
            tick = min(len(self._streams) * _SECONDS_PER_STREAM, self._max_tick)
            asyncio.get_running_loop().call_later(tick, self._resume)
        stream.pause()
        self._paused.append(stream)

    def forget(self, stream: Stream) -> None:
        self._streams.discard(stream)

    def _resume(self) -> None:
        paused = self._paused
        self._paused = []
        for stream in paused:
            stream.resume()
