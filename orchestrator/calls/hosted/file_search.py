"""`file_search`, on this server's vector stores."""

from __future__ import annotations

from typing import Any

from msgspec import convert

from orchestrator.calls.hosted.provider import HostedProvider, SessionSoFar, failed
from orchestrator.calls.provider import CallContext, Provider, Returned
from orchestrator.core.access import Caller
from orchestrator.core.events import CallResult
from orchestrator.core.problems import Problem
from orchestrator.core.sources import HOW_TO_CITE, Source
from orchestrator.core.tools import FileSearchTool, ListedTool
from orchestrator.files.filters import Filter
from orchestrator.files.library import Library
from orchestrator.files.options import Ranking, SearchOptions, options_of
from orchestrator.files.own_files import AUTHOR, OwnFiles
from orchestrator.files.stores import check_not_expired

_MOST_STORES = 16
_WAIT_SECONDS = 30  # for files that are still being read
_SEARCH = ListedTool(
    "file_search",
    {
        "type": "object",
        "properties": {"query": {"type": "string", "description": "A question, or keywords."}},
        "required": ["query"],
    },
    f"Search the user's files and documents for passages that answer a question. {HOW_TO_CITE}",
    read_only=True,
    repeatable=True,
)


class FileSearchHost:
    def __init__(self, files: Library) -> None:
        self._files = files

    def provider(
        self, tool: FileSearchTool, caller: Caller, session: SessionSoFar, param: str
    ) -> Provider:
        at = f"{param}.vector_store_ids"
        if not 0 < len(tool.vector_store_ids) <= _MOST_STORES:
            raise Problem(f"file_search takes 1 to {_MOST_STORES} vector stores.", param=at)
        # Admission has held these two to their types.
        filters = convert(tool.filters, Filter) if tool.filters else None
        ranking = convert(tool.ranking_options or {}, Ranking)
        options = options_of(tool.max_num_results, filters, ranking, f"{param}.filters")
        self._files.search.embedding_share(ranking)  # which refuses what it cannot obey
        return FileSearchProvider(self._files, tool.vector_store_ids, options, caller, session, at)


class FileSearchProvider(HostedProvider):
    display = "file_search"

    def __init__(
        self,
        files: Library,
        store_ids: list[str],
        options: SearchOptions,
        caller: Caller,
        session: SessionSoFar,
        param: str,
    ) -> None:
        super().__init__(session)
        self._files = files
        self._store_ids = store_ids
        self._options = options
        self._caller = caller
        self._param = param
        self._own: OwnFiles | None = None

    def take_as_agents(self, own: OwnFiles) -> None:
        """The agent's author has chosen these stores, for whichever user it answers."""
        self._own = own
        self._caller = AUTHOR if own.name else Caller(self._caller.tenant)

    async def list_tools(self) -> list[ListedTool]:
        if self._own:
            await self._own.ensure(self._files.shelf, self._files.shelving)
        await self._stores()
        return [_SEARCH]

    async def _stores(self) -> list[str]:
        get = self._files.stores.get
        stores = [await get(each, self._caller, self._param) for each in self._store_ids]
        for store in stores:
            check_not_expired(store, self._param)
        return [store.id for store in stores]

    async def call(self, name: str, arguments: dict[str, Any], context: CallContext) -> Returned:
        query = arguments.get("query")
        if not isinstance(query, str):
            return failed("Give `query` as a string.")
        try:
            store_ids = await self._stores()
            await self._files.stores.until_read(store_ids, _WAIT_SECONDS)
            found = await self._files.search.run(store_ids, self._caller, [query], self._options)
        except Problem as problem:
            return failed(problem.message)
        gaps = []
        if found.unread:
            gaps.append(f"Files that are still being read, and were not searched: {found.unread}.")
        if found.failed:
            gaps.append(f"Files that could not be read, and were not searched: {found.failed}.")
        if gaps and not found.searched:
            return failed(" ".join(gaps))
        sources = [
            Source(
                title=hit.filename,
                file_id=hit.file_id,
                score=round(hit.score, 3),
                attributes=hit.attributes,
                text=hit.text,
            )
            for hit in found.hits
        ]
        returned = self.session.found(sources)
        text = "\n".join([*gaps, returned.result.output or ""])
        return Returned("ok", CallResult(output=text))
