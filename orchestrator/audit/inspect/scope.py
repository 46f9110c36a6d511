"""The log as one tenant may read it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence

from orchestrator.audit.damage import undamaged
from orchestrator.core.access import Caller, ownership_of
from orchestrator.core.events import ConversationOpened, Erased, Requested
from orchestrator.log.reader import Logs, Reader
from orchestrator.log.rows import Row, events_in


class TenantLogs(Logs):
    """Other tenants' logs are not there. Its own hidden ones read as if they had been erased."""

    def __init__(self, reader: Reader, caller: Caller) -> None:
        self._reader = reader
        self._caller = caller

    async def sees(self, log_id: str) -> bool:
        return (await self._standing(log_id))[1]

    async def pages(self, log_id: str, start: int = 0) -> AsyncIterator[list[Row]]:
        owned, visible = await self._standing(log_id)
        if owned:
            async for page in self._reader.pages(log_id, start):
                yield page if visible else _without_content(page)

    async def small_logs(self, log_ids: Sequence[str]) -> dict[str, list[Row]]:
        logs = {}
        for key, rows in (await self._reader.small_logs(log_ids)).items():
            owned, visible = self._standing_by([rows[0], rows[-1]])
            if owned:
                logs[key] = rows if visible else _without_content(rows)
        return logs

    async def earlier_in_session(self, requested: Requested) -> list[str]:
        return await self._reader.earlier_in_session(requested)

    async def lineage(self, response_id: str, since: str = "") -> list[str]:
        return await self._reader.lineage(response_id, since)

    async def template(self, digest: str) -> str | None:
        return await self._reader.template(digest)

    async def _standing(self, log_id: str) -> tuple[bool, bool]:
        """Is the log the tenant's, and may the tenant read it? The log decides, not a lookup."""
        ends = await self._reader.ends(log_id)
        with undamaged(log_id):
            return self._standing_by(ends)

    def _standing_by(self, ends: Sequence[Row]) -> tuple[bool, bool]:
        events = [event for row in ends for event in events_in(row._replace(content=None))]
        first = events[0] if events else None
        if not isinstance(first, Requested | ConversationOpened):
            return False, False
        ownership = ownership_of(first, erased=isinstance(events[-1], Erased))
        return self._caller.owns(ownership), self._caller.sees(ownership)


def _without_content(rows: Sequence[Row]) -> list[Row]:
    return [row._replace(content=None, salt=None) for row in rows]
