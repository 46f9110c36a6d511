"""Stored responses, as a caller may read them."""

from __future__ import annotations

from orchestrator.core.access import Caller
from orchestrator.core.problems import not_found
from orchestrator.core.state import State
from orchestrator.log.follower import Follower, StoredFeed
from orchestrator.log.reader import Reader


class StoredResponses:
    def __init__(self, reader: Reader, follower: Follower) -> None:
        self._reader = reader
        self._follower = follower

    async def load(self, response_id: str, caller: Caller) -> State:
        """A response as far as it is committed."""
        stored = await self._reader.load(response_id)
        if stored is None or not caller.sees(stored.state.ownership):
            raise not_found("response", response_id)
        return stored.state

    async def follow(self, response_id: str, caller: Caller) -> StoredFeed:
        feed = await self._follower.follow(response_id)
        if not caller.sees(feed.state.ownership):
            raise not_found("response", response_id)
        return feed

    async def children(self, parent: State) -> list[str]:
        """The ids of those that continue one which the caller has read, newest first."""
        return await self._reader.children(parent.requested)
