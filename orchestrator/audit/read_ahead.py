"""Reading a session's responses one by one, without a round trip to the database for each."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from orchestrator.audit.damage import DAMAGE
from orchestrator.log.reader import Logs
from orchestrator.log.rows import Row

AT_ONCE = 64
# A short session is read sooner than its responses are listed, and may have many branches.
STEPS_BEFORE_LISTING = 3


class ReadAhead(Logs):
    """`logs`, for a reader that will probably ask for `expected`, in that order."""

    def __init__(self, logs: Logs, expected: Sequence[str]) -> None:
        self._logs = logs
        self._expected = expected
        self._places = {key: place for place, key in enumerate(expected)}
        self._untried = 0  # the place from which none has been read ahead
        self._held: dict[str, list[Row]] = {}

    async def pages(self, log_id: str, start: int = 0) -> AsyncIterator[list[Row]]:
        place = self._places.get(log_id, -1)
        if place >= self._untried:
            await self._read_from(place)
        rows = self._held.pop(log_id, None)
        if rows and not start:
            yield rows
            return
        async for page in self._logs.pages(log_id, start):
            yield page

    async def _read_from(self, place: int) -> None:
        wanted = self._expected[place : place + AT_ONCE]
        self._held = {}
        with suppress(*DAMAGE):  # it is reported when that log is read alone
            self._held = await self._logs.small_logs(wanted)
        places = (self._places[key] + 1 for key in self._held)
        self._untried = max(places, default=place + len(wanted))

    async def lineage(self, response_id: str, since: str = "") -> list[str]:
        return await self._logs.lineage(response_id, since)

    async def template(self, digest: str) -> str | None:
        return await self._logs.template(digest)
