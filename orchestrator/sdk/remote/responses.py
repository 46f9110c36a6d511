"""The server's stored responses. Whose they may be is for the API key to say."""

from __future__ import annotations

from typing import NamedTuple

from orchestrator.api.sdk import messages as ms
from orchestrator.core.access import Caller
from orchestrator.core.ids import is_log_id
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.state import State
from orchestrator.log.follower import StoredFeed
from orchestrator.log.rows import Row
from orchestrator.sdk.remote.http import Http


class Outline(NamedTuple):
    items: list[Item]  # only calls and approvals are whole enough to use


class RemoteResponses:
    def __init__(self, http: Http) -> None:
        self._http = http

    async def follow(self, response_id: str, caller: Caller) -> StoredFeed:
        return StoredFeed(self, await self.rows_from(response_id, 0))

    async def load(self, response_id: str, caller: Caller) -> State:
        return (await self.follow(response_id, caller)).state

    async def find(self, response_id: str, caller: Caller) -> State | None:
        try:
            return await self.load(response_id, caller)
        except Problem as problem:
            if problem.code != "not_found":
                raise
        return None

    async def children(self, parent: State) -> list[str]:
        return await self._http.get(_path(parent.id, "children"), list[str])

    async def outline(self, response_id: str, caller: Caller) -> Outline:
        try:
            return Outline(await self._http.get(_path(response_id, "outline"), list[Item]))
        except Problem as problem:
            if problem.code != "not_found":
                raise
        return Outline([])  # the order that continues it is refused in the usual words

    async def rows_from(self, response_id: str, seq: int) -> list[Row]:
        path = _path(response_id, f"rows?start={seq}")
        return [
            Row(
                response_id,
                row.seq,
                row.facts.encode(),
                row.content.encode() if row.content else None,
                None,
                b"",
                b"",
                None,
            )
            for row in await self._http.get(path, list[ms.SentRow])
        ]

    async def cancel(self, response_id: str, caller: Caller) -> State:
        await self._http.get(
            f"/v1/responses/{checked_log_id(response_id)}/cancel", object, post=True
        )
        return await self.load(response_id, caller)


def _path(response_id: str, rest: str) -> str:
    return f"{ms.PATH}/responses/{checked_log_id(response_id)}/{rest}"


def checked_log_id(response_id: str) -> str:
    if not is_log_id(response_id):
        raise not_found("response", response_id)
    return response_id
