"""Opening a response's journal: its idempotency key, and its place in a conversation."""

from __future__ import annotations

import asyncio

from msgspec import json
from msgspec.structs import replace

from orchestrator import clock
from orchestrator.core import events as ev
from orchestrator.core.conversation import Conversation
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.tools import McpTool
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.journal import Journal
from orchestrator.log.reader import Reader
from orchestrator.log.store import Store
from orchestrator.log.writer import Writer
from orchestrator.runtime.admission import Order
from orchestrator.runtime.caller import Caller
from orchestrator.runtime.credentials import Credentials
from orchestrator.runtime.erasure import Eraser
from orchestrator.runtime.feed import Feed, Follower
from orchestrator.runtime.worker import OUTAGE_SECONDS, Worker


class Entrance:
    def __init__(
        self,
        store: Store,
        reader: Reader,
        writer: Writer,
        worker: Worker,
        follower: Follower,
        eraser: Eraser,
    ) -> None:
        self._store = store
        self._reader = reader
        self._writer = writer
        self._worker = worker
        self._follower = follower
        self._eraser = eraser

    async def begin(self, order: Order, requested: ev.Requested) -> tuple[Journal, Feed | None]:
        """Open the journal. If the request is a repeat, also return the feed of the first."""
        keyring = self._store.keyring
        if order.idempotency_key:
            requested = replace(
                requested,
                idempotency_key=keyring.digest(_key_of(order)),
                body_digest=keyring.digest(_body_of(order)),
            )
        journal = Journal.begin(self._writer, requested)
        if requested.background:
            servers = [tool for tool in order.request.tools if isinstance(tool, McpTool)]
            journal.credentials = Credentials(order.caller, servers).encrypt(keyring, requested.id)
        if not requested.idempotency_key and not requested.conversation:
            return journal, None
        self._worker.entering.add(requested.id)
        try:
            async with asyncio.timeout(OUTAGE_SECONDS):
                return journal, await self._enter(journal, order)
        except (TimeoutError, DatabaseUnavailable):
            problem = DatabaseUnavailable("commits are failing")
            if requested.background and not requested.idempotency_key:
                problem.should_retry = False  # it may be on disk, and is then run
            raise problem from None
        finally:
            self._worker.entering.discard(requested.id)

    async def _enter(self, journal: Journal, order: Order) -> Feed | None:
        """Claim the idempotency key and join the conversation, before anything runs."""
        requested, keyring = journal.state.requested, self._store.keyring
        keys = keyring.digests(_key_of(order)) if order.idempotency_key else []
        for key in reversed(keys):  # one from before a rotation still stands for its response
            find = journal.claim if key == keys[0] else self._store.holder
            while holder := await find(key):
                first = await self._follower.follow(holder)
                if not first.state.failed_early:
                    return _repeat(first, keyring.digests(_body_of(order)), order.caller)
                await self._store.release_claim(key, holder)  # nothing happened: it may run again
        if view := requested.conversation:
            await journal.committed()
            if not await self._join(view.id, requested):
                # It was deleted just now. Left open, the response would be taken over and run.
                journal.append(ev.StopRequested(at=clock.now(), cause="cancel"))
                journal.append(ev.Ended(at=clock.now(), status="cancelled", ended_by="cancel"))
                await journal.committed()
                await self._eraser.erase([requested.id], order.caller)
                raise not_found("conversation", view.id, "conversation")
        return None

    async def rejoin(self, requested: ev.Requested) -> None:
        """For a takeover: its worker may have stopped between its first commit and joining."""
        if view := requested.conversation:
            members = Conversation(await self._reader.events(view.id)).responses
            if requested.id not in members and not await self._join(view.id, requested):
                raise not_found("conversation", view.id, "conversation")

    async def _join(self, conversation_id: str, requested: ev.Requested) -> bool:
        joined = ev.ConversationEdited(at=requested.at, joined=requested.id)
        return await self._store.append(conversation_id, joined) is not None


def _key_of(order: Order) -> bytes:
    return json.encode([order.caller.tenant, order.idempotency_key])


def _body_of(order: Order) -> bytes:
    return json.encode([order.api, order.purpose, order.request])


def _repeat(first: Feed, body_digests: list[str], caller: Caller) -> Feed:
    if first.state.requested.body_digest not in body_digests:
        why = "This Idempotency-Key was used with another request."
    elif not caller.sees(first.state):
        why = f"This request already ran as {first.state.id}, whose content is not kept."
    else:
        return first
    raise Problem(why, status=409, code="idempotency_conflict", should_retry=False)
