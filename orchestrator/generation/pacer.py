"""The tick: when several generations stream, their engine streams are read at the same moment.

A token's cost is mostly wake-ups, system calls and its commit. Reading all streams together gives
one commit for all of them, and one write to each client. With few streams nothing waits, and a
generation's first word never does.

How this works. After a read, a generation hands its stream to `pace` and sleeps. The socket is
paused, so that what the engine sends waits in the kernel and wakes nobody. At each tick one timer
polls every such stream, and passes its output on without waking its task. The task wakes when the
output is at its end, or when it should read for itself again: the stream has fallen silent or
cannot be polled, or the others have gone. The more streams, the longer the tick, up to a limit.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context, copy_context

from orchestrator.engine import Stream
from orchestrator.generation.overrun import Read

_QUIET_STREAMS = 2
_SHORTEST_TICK_SECONDS = 0.024  # about a token's time. A shorter one would save little
_SECONDS_PER_STREAM = 0.0008
_SILENT_TICKS = 4  # a stream that is a little slower than the tick should still share its commits

Take = Callable[[Read], bool]  # True: that was the last read


def tick_seconds(streams: int, most: float) -> float:
    """0 if nothing is to wait."""
    if streams <= _QUIET_STREAMS:
        return 0
    return min(max(streams * _SECONDS_PER_STREAM, _SHORTEST_TICK_SECONDS), most)


class _Sleeper:
    __slots__ = ("_silent_ticks", "_stream", "_take", "context", "error", "woken")

    def __init__(self, stream: Stream, take: Take) -> None:
        self.context = copy_context()
        self.error: Exception | None = None  # not in `woken`, which would refuse a StopIteration
        self.woken: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._stream = stream
        self._take = take
        self._silent_ticks = 0

    def poll(self) -> None:
        try:
            parts = self._stream.poll()
            if parts or self._stream.ending:
                self._silent_ticks = 0
                if self._take(parts or []):
                    self.wake(ended=True)
                return
            self._silent_ticks += 1
            if parts is None or self._silent_ticks == _SILENT_TICKS:
                self.wake(ended=False)
        except Exception as error:  # its task's, which must not stop the others' tick
            self.error = error
            self.wake(ended=True)

    def wake(self, *, ended: bool) -> None:
        if not self.woken.done():  # it is if the generation has been cancelled
            self.woken.set_result(ended)


class Pacer:
    def __init__(self, max_tick_seconds: float) -> None:
        self._max_tick = max_tick_seconds
        self._streams: set[Stream] = set()
        self._sleepers: list[_Sleeper] = []  # a tick is due whenever there are any

    async def pace(self, stream: Stream, take: Take) -> bool:
        """Call after each read of a stream that has given output and has not ended.

        `take` may get further reads. Returns whether it has had the last.
        """
        self._streams.add(stream)
        seconds = tick_seconds(len(self._streams), self._max_tick)
        if not seconds:
            return False
        if not self._sleepers:
            self._tick_in(seconds)
        stream.pause()
        sleeper = _Sleeper(stream, take)
        self._sleepers.append(sleeper)
        ended = await sleeper.woken
        if sleeper.error:
            raise sleeper.error
        return ended

    def forget(self, stream: Stream) -> None:
        self._streams.discard(stream)

    def _tick_in(self, seconds: float) -> None:
        # In a context of its own, or it would keep that of the first request for ever.
        asyncio.get_running_loop().call_later(seconds, self._tick, context=Context())

    def _tick(self) -> None:
        seconds = tick_seconds(len(self._streams), self._max_tick)
        for sleeper in self._sleepers:
            if not seconds:
                sleeper.wake(ended=False)
            elif not sleeper.woken.done():
                sleeper.context.run(sleeper.poll)
        self._sleepers = [each for each in self._sleepers if not each.woken.done()]
        if self._sleepers:
            self._tick_in(seconds)
