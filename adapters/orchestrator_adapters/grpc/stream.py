"""A generation that arrives over gRPC.

How this works. gRPC hands over one message for each wait, and cannot say whether another is there.
So a task of its own receives them into a list, and `read` takes the whole list. While the stream is
paused that task goes on, and wakes nobody. Cancelling the call is what aborts a generation: after
an `Abort`, SGLang would leave the stream open.
"""

from __future__ import annotations

import asyncio
from typing import Any

import anyio
from grpc.aio import EOF, AioRpcError, UnaryStreamCall

from orchestrator.engine import Ending, EngineError
from orchestrator_adapters import failures
from orchestrator_adapters.completion_reader import NO_FINISH, Output
from orchestrator_adapters.grpc.channel import GrpcChannel
from orchestrator_adapters.grpc.reader import IdReader

_MOST_UNREAD = 4096  # messages. Further ones wait in gRPC, which then holds the engine back


class GrpcStream:
    def __init__(
        self, call: UnaryStreamCall[Any, Any], channel: GrpcChannel, reader: IdReader
    ) -> None:
        self.ending: Ending | None = None
        self._call = call
        self._channel = channel
        self._reader = reader
        self._loop = asyncio.get_running_loop()
        self._unread: list[Any] = []
        self._fault: EngineError | None = None  # it counts once all before it has been read
        self._completed = False
        self._waiter: asyncio.Future[None] | None = None
        self._room: anyio.Event | None = None

    async def receive(self) -> None:
        """Run this in a task. It ends when the call does."""
        call = self._call
        fault: EngineError = failures.unavailable("The call to the engine was cancelled.")
        try:
            while not self._completed:
                message: Any = await call.read()
                ended = message is EOF
                if ended or message is None:
                    fault = failures.broken(NO_FINISH) if ended else self._channel.unreadable()
                    return
                self._unread.append(message)
                self._completed = message.HasField("complete")
                self._wake()
                if len(self._unread) >= _MOST_UNREAD and not call.cancelled():
                    self._room = anyio.Event()
                    await self._room.wait()
            # An engine would abort a call that is cancelled just before its end, and log that.
            with anyio.move_on_after(1):
                await call.code()
        except AioRpcError as error:
            fault = self._channel.failure(error)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():  # otherwise only the call was, by `close`
                raise
        finally:
            call.cancel()
            self._fault = self._fault or fault
            self._wake()

    async def accepted(self) -> None:
        """A refusal is the call's status, so only a first message shows that there is none."""
        await self._arrival()
        if self._fault and not self._unread:
            raise self._fault

    async def read(self) -> Output:
        output: Output = []
        while not output and self.ending is None:
            await self._arrival()
            output = self.poll()
        return output

    def pause(self) -> None:
        """gRPC's own thread reads the socket."""

    def poll(self) -> Output:
        reader = self._reader
        output: Output = []
        messages = self._unread
        self._unread = []
        if self._room:
            self._room.set()
        if messages:
            output = reader.feed(messages)
        elif self._fault:
            reader.fail(self._fault)
        if reader.ending is not None:
            self.ending = reader.ending
            self.close()
        return output

    def close(self) -> None:
        if not self._completed:
            self._call.cancel()
        if self._room:
            self._room.set()

    async def _arrival(self) -> None:
        while not self._fault and not self._unread:
            self._waiter = self._loop.create_future()
            timer = self._loop.call_later(self._channel.timeout, self._give_up)
            try:
                await self._waiter
            finally:
                timer.cancel()

    def _give_up(self) -> None:
        if not self._unread:
            self._fault = failures.silent(self._channel.timeout)
            self._wake()

    def _wake(self) -> None:
        waiter = self._waiter
        self._waiter = None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)
