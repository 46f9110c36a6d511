"""The audit of one log, as far as one caller may see it."""

from __future__ import annotations

from collections.abc import AsyncGenerator

from orchestrator.audit.inspect import steps as st
from orchestrator.audit.inspect.dataset import Dataset, DatasetQuery
from orchestrator.audit.inspect.following import News, Revision, news_of, revision_of
from orchestrator.audit.inspect.lookup import Located, locate
from orchestrator.audit.inspect.scope import TenantLogs
from orchestrator.audit.inspect.search import Finder
from orchestrator.audit.inspect.suggestions import Suggestions, suggestions
from orchestrator.audit.inspect.timeline import timeline
from orchestrator.audit.inspect.turns import Direction, TurnReader
from orchestrator.audit.inspect.waiting import Waiting, WaitingQuery, waiting
from orchestrator.audit.verify.bundle import export
from orchestrator.audit.verify.checkpoint import write_checkpoint
from orchestrator.audit.verify.proof import verify_log, verify_session
from orchestrator.audit.verify.report import Report
from orchestrator.audit.verify.seals import TrustedKeys, spell
from orchestrator.audit.verify.tables import Tables
from orchestrator.core.access import Caller
from orchestrator.core.ids import is_log_id
from orchestrator.core.problems import Problem, not_found
from orchestrator.log.reader import Logs
from orchestrator.services import Services


class Audit:
    def __init__(self, services: Services, caller: Caller) -> None:
        self._reader = services.reader
        self._database = services.reader.database
        self._keyring = services.store.keyring
        self._caller = caller
        self.finder = Finder(services.reader, services.search_index, caller)

    @property
    def public_keys(self) -> list[str]:
        return [spell(key) for key in self._keyring.public_keys]

    async def logs_around(self, log_id: str) -> Logs:
        """What the caller may read, provided that this log is part of it."""
        if self._caller.auditor and is_log_id(log_id):
            return self._reader
        logs = TenantLogs(self._reader, self._caller)
        if not await logs.sees(log_id):
            raise not_found("response", log_id)
        return logs

    async def timeline(self, response_id: str, *, alone: bool) -> st.Timeline:
        logs = await self.logs_around(response_id)
        found = await timeline(logs, response_id, alone=alone)
        if not alone:
            await TurnReader(self._reader, logs, self._caller).link(found)
        return found

    async def turns(self, response_id: str, limit: int, direction: Direction) -> st.Turns:
        reader = TurnReader(self._reader, await self.logs_around(response_id), self._caller)
        return await reader.turns(response_id, limit, direction)

    async def revision(self, response_id: str) -> Revision:
        await self.logs_around(response_id)
        return await revision_of(self._reader, response_id, self._caller)

    async def news(self, response_id: str, known: int) -> News:
        await self.logs_around(response_id)
        return await news_of(self._reader, response_id, known)

    async def waiting(self, query: WaitingQuery) -> list[Waiting]:
        return await waiting(self._reader, query, self._caller)

    async def suggestions(self) -> Suggestions:
        return await suggestions(self._reader, self._caller)

    async def locate(self, text: str) -> Located:
        return await locate(self._database, text, self._caller)

    async def verify(self, log_id: str) -> Report:
        await self.logs_around(log_id)
        return await verify_session(self._database, log_id, TrustedKeys(self._keyring.public_keys))

    async def export(self, log_id: str) -> AsyncGenerator[bytes]:
        return export(Tables(self._database), await self.logs_around(log_id), log_id)

    async def dataset(self, query: DatasetQuery) -> AsyncGenerator[bytes]:
        if query.id is not None:
            await self.logs_around(query.id)
        return Dataset(self._reader, self.finder, self._caller).lines(query)

    async def verify_all(self) -> Report:
        self._require_auditor()
        return await verify_log(self._database, TrustedKeys(self._keyring.public_keys))

    def checkpoint(self) -> AsyncGenerator[bytes]:
        self._require_auditor()
        return write_checkpoint(Tables(self._database), self._keyring)

    def _require_auditor(self) -> None:
        if not self._caller.auditor:
            why = "This covers every tenant. Use a key from `orchestrator keys create --auditor`."
            raise Problem(why, status=403, code="permission_denied")
