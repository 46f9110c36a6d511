"""Reaching a call that is open in another process, through the database.

After a handshake, only the connection that carried a question can take its answer. A process that
gets such an answer leaves it in an encrypted row, addressed to the process that has the connection:

    the row holds   written by                  then
    the letter      the sender                  if nobody takes it soon, the sender takes it back
    "taken"         the holder, again and again the row expires if the holder dies
    the reply       the holder                  the sender reads it, and removes the row

Each step replaces the value before it, so a letter is taken once or not at all. A sender that stops
waiting removes the row, which cancels the call. A process looks for letters only while it holds
a call.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from secrets import token_hex

import anyio

from orchestrator.concurrency.tasks import Tasks
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.oauth_values import OAuthValues, ValueKey

TAKING_SECONDS = 5.0  # after which its holder counts as gone

_KIND = "relay"
_TAKEN = "taken"
_REPLY = "reply "
_ROW_SECONDS = 15
_RENEWAL_SECONDS = 1.0
_LOOK_SECONDS = 0.25
_FIRST_PAUSE_SECONDS = 0.02
_MOST_AT_ONCE = 256


class Relay:
    def __init__(
        self,
        values: OAuthValues,
        tasks: Tasks,
        reply_to: Callable[[str], Awaitable[str]],
        holds_calls: Callable[[], bool],
    ) -> None:
        self.address = token_hex(16)
        self._values = values
        self._tasks = tasks
        self._reply_to = reply_to
        self._holds_calls = holds_calls
        self._is_listening = False

    async def post(self, address: str, letter: str) -> ValueKey:
        key = ValueKey(f"{_KIND}_{token_hex(16)}", _KIND, address)
        await self._values.replace(key, None, letter, _ROW_SECONDS)
        return key

    async def ask(self, address: str, letter: str) -> str | None:
        """None if that process does not take the letter, or stops before it has a reply."""
        try:
            key = await self.post(address, letter)
            try:
                return await self._reply_in(key, letter)
            finally:
                with anyio.move_on_after(2, shield=True), suppress(DatabaseUnavailable):
                    await self._values.remove(key.id)
        except DatabaseUnavailable:
            return None

    def listen(self) -> None:
        if not self._is_listening:
            self._is_listening = True
            self._tasks.start_shared("mcp relay", self._keep_listening)

    async def _reply_in(self, key: ValueKey, letter: str) -> str | None:
        taken_by = anyio.current_time() + TAKING_SECONDS
        pause = _FIRST_PAUSE_SECONDS
        while True:
            await anyio.sleep(pause)
            pause = min(1.5 * pause, _LOOK_SECONDS)
            value = await self._values.get(key.id)
            if value is None or value.startswith(_REPLY):
                return value and value.removeprefix(_REPLY)
            is_late = value == letter and anyio.current_time() > taken_by
            if is_late and await self._values.replace(key, letter, None):
                return None

    async def _keep_listening(self) -> None:
        try:
            while self._holds_calls():
                await anyio.sleep(_LOOK_SECONDS)
                with suppress(DatabaseUnavailable):
                    await self._take_letters()
        finally:
            self._is_listening = False

    async def _take_letters(self) -> None:
        for row_id, value in await self._values.page(_KIND, self.address, None, "", _MOST_AT_ONCE):
            key = ValueKey(row_id, _KIND, self.address)
            if value is None or value == _TAKEN or value.startswith(_REPLY):
                continue
            if await self._values.replace(key, value, _TAKEN, _ROW_SECONDS):
                self._tasks.start("mcp relayed call", partial(self._serve, key, value))

    async def _serve(self, key: ValueKey, letter: str) -> None:
        replies: list[str] = []
        has_ended = anyio.Event()

        async def work() -> None:
            replies.append(await self._reply_to(letter))
            has_ended.set()

        async with anyio.create_task_group() as group:
            group.start_soon(work)
            while not replies:
                with anyio.move_on_after(_RENEWAL_SECONDS):
                    await has_ended.wait()
                if not replies and not await self._renew(key):
                    return group.cancel_scope.cancel()
        with suppress(DatabaseUnavailable):
            await self._values.replace(key, _TAKEN, _REPLY + replies[0], _ROW_SECONDS)
            await anyio.sleep(_ROW_SECONDS)
            await self._values.remove(key.id)  # if its sender has not

    async def _renew(self, key: ValueKey) -> bool:
        """False if its sender has stopped waiting."""
        with suppress(DatabaseUnavailable):
            return await self._values.replace(key, _TAKEN, _TAKEN, _ROW_SECONDS)
        return True
