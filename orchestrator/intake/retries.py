"""A client's SDK sends a request again when it has had no reply. Its tools must not run again.

The retry is matched to the earlier attempts by a digest of its caller and its request. An attempt
that still runs is waited for. Then:

- one that was cut short after a tool ran is continued;
- one that came to its end is given as the answer, since its reply may have been lost;
- otherwise the request runs as a new one.

A caller may also make the same request twice on purpose, and have to retry the second. So a reply
counts as lost only if the retry comes when an SDK would send it, and not once the connection that
carried the reply has carried another request. And if we turned a retry's first try away,
no attempt from before that is its own.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio

from orchestrator import clock
from orchestrator.core.continuation import may_have_run_a_tool, was_cut_short
from orchestrator.core.events import Requested
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.intake.order import Attempt, Order
from orchestrator.log.attempts import Marked, earlier_attempts, marks_of, remove_marks
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.follower import Follower, StoredFeed
from orchestrator.log.journal import Journal, JournalLost
from orchestrator.log.store import Store
from orchestrator.memory.budget import briefly
from orchestrator.memory.large_json import encode_gently
from orchestrator.memory.large_work import aside_if_large

_PAUSE_MS = 20_000  # at most, from a lost reply to the retry: an SDK's back-off, or a failed try
_MOST_CONNECTIONS = 4096  # whose last reply is remembered
_GATHER_SECONDS = 0.1  # less than an SDK's shortest back-off


def identity_of(order: Order) -> bytes | None:
    """What a request and its retries have in common. None if running it twice does no harm."""
    request = order.request
    has_effects = request.server_tools or request.conversation or order.served_as
    if order.attempt is None or not has_effects:
        return None
    caller = order.caller
    who = [caller.realm, caller.key_id, order.idempotency_key]
    return bytes(encode_gently(["attempt", who, order.api.name, order.purpose, order.request]))


def continuation_key(response_id: str) -> str:
    """The claim of the one response that continues this one."""
    return f"continue:{response_id}"


class Refused(NamedTuple):
    """A request whose every try so far was turned away."""

    next_try: Hashable
    first_at: int


class Retries:
    def __init__(self, store: Store, follower: Follower, max_run_seconds: float) -> None:
        self._longest_run_ms = int(max_run_seconds * 1000)
        self._store = store
        self._follower = follower
        self._last_replies: OrderedDict[Hashable, list[str]] = OrderedDict()  # marks, by connection
        self._refusals: OrderedDict[Hashable, Refused] = OrderedDict()  # by connection
        self._newest: WeakValueDictionary[str, Journal] = WeakValueDictionary()  # by digest
        self._arrived: list[str] = []  # marks that are yet to be removed
        self._has_arrived = asyncio.Event()

    async def earlier_attempt(self, order: Order) -> StoredFeed | None:
        """The response that a retry is to continue if it was cut short, or else to be given."""
        attempt = order.attempt
        if attempt is None or not attempt.retries:
            return None
        digests = await aside_if_large(partial(self._digests, order))
        if not digests:
            return None
        now = clock.now()
        await self._remove_arrived()
        with briefly():
            chosen = await self._choose(await self._find(digests, attempt, now), attempt, now)
        if chosen is None:
            return None
        if not chosen.requested.stored or chosen.erased:
            why = (
                f"This request already ran a tool as {chosen.id}, whose content is not kept, so "
                "it cannot be continued. To run it again, send it as a new request."
            )
            raise Problem(why, status=409, code="retry_not_stored", should_retry=False)
        return await self._follower.follow(chosen.id)

    def _digests(self, order: Order) -> list[str]:
        identity = identity_of(order)
        return self._store.keyring.digests(identity) if identity else []

    async def _find(self, digests: list[str], attempt: Attempt, now: int) -> list[Marked]:
        ended_since = now - _longest_wait(attempt)
        begun_since = max(ended_since - self._longest_run_ms, attempt.first_refused_at)
        found = []
        for digest in digests:
            found += await earlier_attempts(self._store.database, digest, begun_since, ended_since)
        return sorted(found, reverse=True)

    async def _choose(self, newest_first: list[Marked], attempt: Attempt, now: int) -> State | None:
        """Equal requests may run side by side, so the newest need not be this caller's."""
        fallback = None
        settled = False  # only an attempt that was cut short can still be a better match
        for marked in newest_first:
            if settled and marked.completed:
                continue
            feed = await self._follower.follow(marked.id)
            requested = feed.state.requested
            if requested.background:  # its reply was only its id, and it runs on without a caller
                return feed.state if _is_due(attempt, requested.at, requested.at, now) else None
            while await feed.read():
                pass
            state = feed.state
            assert state.ended is not None
            due = _is_due(attempt, requested.at, state.ended.at, now)
            cut_short = was_cut_short(state)
            if not _must_not_run_again(state):
                # If it failed, a retry was to be expected, and this is taken to be that one.
                settled |= due and state.status in ("failed", "cancelled")
            elif cut_short and await self._store.holder(continuation_key(state.id)):
                continue
            elif cut_short and due:
                return state
            elif not settled and (cut_short or due):
                fallback = state
                settled = True
        return fallback

    def note_journal(self, journal: Journal) -> None:
        """A response has been admitted. Until its first commit, a retry cannot find it."""
        requested = journal.state.requested
        has_claim = requested.idempotency_key or requested.continues
        if requested.retry_digest and not has_claim:
            self._newest[requested.retry_digest] = journal

    async def missed_an_attempt(self, retry: Requested) -> bool:
        """Is an equal request running here? When this returns, a new search finds it."""
        journal = self._newest.get(retry.retry_digest or "")
        if journal is None or journal.state.ended:
            return False
        with suppress(JournalLost):
            await journal.committed()
        return True

    def expect_reply(self, connection: Hashable, requested: Requested) -> None:
        """A response's reply is to be written to a connection of the client's own."""
        self._last_replies[connection] = marks_of(requested)
        if len(self._last_replies) > _MOST_CONNECTIONS:
            self._last_replies.popitem(last=False)

    def withdraw_reply(self, connection: Hashable, requested: Requested) -> None:
        """The client got an error in its place, or nothing."""
        if self._last_replies.get(connection) == marks_of(requested):
            del self._last_replies[connection]

    def note_refusal(self, connection: Hashable, refused: Refused) -> None:
        self._refusals[connection] = refused
        if len(self._refusals) > _MOST_CONNECTIONS:
            self._refusals.popitem(last=False)

    def note_request(self, connection: Hashable) -> Refused | None:
        """A client uses a connection again only when it has read the last reply on it.

        Returns the refusal, if that reply was one.
        """
        marks = self._last_replies.pop(connection, None)
        if marks:
            self._arrived += marks
            self._has_arrived.set()
        return self._refusals.pop(connection, None)

    async def keep_removing_marks(self) -> None:
        while True:
            await self._has_arrived.wait()
            await anyio.sleep(_GATHER_SECONDS)
            self._has_arrived.clear()
            with suppress(DatabaseUnavailable):  # they go with the next ones
                await self._remove_arrived()

    async def _remove_arrived(self) -> None:
        marks = self._arrived.copy()
        if marks:
            await remove_marks(self._store.database, marks)
            removed = set(marks)
            self._arrived = [mark for mark in self._arrived if mark not in removed]


def _must_not_run_again(state: State) -> bool:
    """It ran a tool, or it left its input in a conversation."""
    joined = state.requested.conversation and not (state.failed_early or state.ownership.hidden)
    return bool(joined) or may_have_run_a_tool(state)


def _longest_wait(attempt: Attempt) -> int:
    """How many milliseconds ago the first attempt may have been sent."""
    return attempt.retries * (attempt.timeout_ms + _PAUSE_MS)


def _is_due(attempt: Attempt, sent_at: int, answered_at: int, now: int) -> bool:
    """A client misses a reply when its connection breaks, or else when its timeout runs out."""
    timed_out = attempt.timeout_ms <= now - sent_at <= _longest_wait(attempt)
    return timed_out or now - answered_at < attempt.retries * _PAUSE_MS
