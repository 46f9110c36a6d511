"""Erasing sessions that have aged. A session is as old as its newest response."""

from __future__ import annotations

import random
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from itertools import groupby

import anyio
from sqlalchemy import exists, select, text

from orchestrator import clock
from orchestrator.core.events import ConversationEdited, ConversationOpened
from orchestrator.diagnostics import get_logger
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.rows import Row, unpack
from orchestrator.log.schema import UNERASED_CONVERSATION, log_rows, pruning, responses
from orchestrator.log.store import Store

logger = get_logger(__name__)

BATCH = 200
_DAY_SECONDS = 86_400
_LONGEST_PAUSE_SECONDS = 3600
# True of hidden logs too, and false of unstored and erased ones.
_HAS_CONTENT = (log_rows.c.seq == 0) & log_rows.c.salt.is_not(None)
_CONTINUES = responses.c.root != responses.c.id  # the condition of the index on `root`


@dataclass
class Pruned:
    responses: int = 0
    conversations: int = 0


class Retention:
    """Any number of processes may prune at once: a log gets one tombstone, whoever is first."""

    def __init__(self, store: Store, days: float) -> None:
        self._store = store
        self._run = store.database.run
        self._among = store.database.among
        self._seconds = days * _DAY_SECONDS

    async def prune(self, *, dry_run: bool = False) -> Pruned:
        cutoff = max(clock.now() - int(self._seconds * 1000), 0)
        busy = select(responses.c.root, responses.c.created_at).where(
            responses.c.worker.is_not(None)
        )
        oldest_running = min((row.created_at for row in await self._run(busy)), default=cutoff)
        pruned = Pruned()
        counted: set[str] = set()  # both walks may find a conversation
        async for roots, reached in self._aged(cutoff):
            # Asked for each batch: an old response may be running still, after an outage.
            roots -= {row.root for row in await self._run(busy)}
            roots -= counted
            counted |= {root for root in roots if dry_run and root.startswith("conv_")}
            async for logs in self._with_content(roots):
                if not dry_run:
                    await self._store.erase(logs, "retention")
                conversations = sum(log_id.startswith("conv_") for log_id in logs)
                pruned.conversations += conversations
                pruned.responses += len(logs) - conversations
            if reached and not dry_run:
                await self._note_progress(min(reached, oldest_running))
        if not dry_run:
            await self._note_progress(min(cutoff, oldest_running))
            if pruned != Pruned() and not await self._store.scrubber.scrub():
                logger.warning("erased text stays in the write-ahead file while it is being read")
        return pruned

    async def _note_progress(self, done_before: int) -> None:
        row = self._store.database.insert(pruning).values(id=0, done_before=done_before)
        further = pruning.c.done_before < done_before
        await self._run(
            row.on_conflict_do_update(
                index_elements=["id"], set_={"done_before": done_before}, where=further
            )
        )

    async def keep_pruning(self) -> None:
        pause = min(max(self._seconds / 10, 0.1), _LONGEST_PAUSE_SECONDS)
        while True:
            try:
                pruned = await self.prune()
            except DatabaseUnavailable as problem:
                logger.warning("pruning failed", reason=problem.code)
                pruned = Pruned()
            if pruned != Pruned():
                logger.info("pruned", **vars(pruned))
            await anyio.sleep(pause * random.uniform(0.5, 1))  # replicas drift apart

    async def _aged(self, cutoff: int) -> AsyncIterator[tuple[set[str], int | None]]:
        """Roots, in batches, each with the time that the walk of the responses has reached.

        Ids sort by time, so both walks are of an index.
        """
        progress = await self._run(select(pruning.c.done_before))
        after = _id_at("resp", progress[0].done_before if progress else 0)
        end = _id_at("resp", cutoff)
        page = select(responses.c.id, responses.c.root, responses.c.created_at)
        page = page.order_by(responses.c.id).limit(BATCH)
        later = responses.alias()
        has_later = exists().where(
            later.c.root == responses.c.root,
            later.c.root != later.c.id,
            later.c.id > responses.c.id,
        )
        page = page.add_columns(has_later.label("has_later")).where(responses.c.id < end)
        while found := await self._run(page.where(responses.c.id > after)):
            after = found[-1].id
            roots = {row.root for row in found if not row.has_later}
            conversations = [root for root in roots if root.startswith("conv_")]
            roots = roots.difference(conversations) | await self._idle(conversations, cutoff)
            yield roots, found[-1].created_at

        after, end = _id_at("conv", 0), _id_at("conv", cutoff)
        key = log_rows.c.log_id
        opened = (
            select(key).where(text(UNERASED_CONVERSATION), key < end).order_by(key).limit(BATCH)
        )
        while found := await self._run(opened.where(key > after)):
            after = found[-1].log_id
            yield await self._idle([row.log_id for row in found], cutoff), None

    async def _idle(self, conversations: list[str], cutoff: int) -> set[str]:
        """Those with no edit and no response since the cutoff."""
        if not conversations:
            return set()
        facts = select(log_rows.c.log_id, log_rows.c.facts).order_by(log_rows.c.log_id)
        found = await self._run(facts.where(self._among(log_rows.c.log_id, conversations)))
        idle = {
            log_id
            for log_id, rows in groupby(found, lambda row: row.log_id)
            if all(_last_edit(row.facts) < cutoff for row in rows)
        }
        # A response that continues a member by its id is of the session, and is no edit.
        recent = select(responses.c.root).where(
            self._among(responses.c.root, idle), _CONTINUES, responses.c.id > _id_at("resp", cutoff)
        )
        return idle - {row.root for row in await self._run(recent.distinct())}

    async def _with_content(self, roots: Collection[str]) -> AsyncIterator[list[str]]:
        """Roots come last, so that the next pass finds a conversation that this one left half."""
        if not roots:
            return
        later = select(responses.c.id).where(self._among(responses.c.root, roots), _CONTINUES)
        logs = [*(row.id for row in await self._run(later)), *roots]
        for start in range(0, len(logs), BATCH):
            named = self._among(log_rows.c.log_id, logs[start : start + BATCH])
            if found := await self._run(select(log_rows.c.log_id).where(named, _HAS_CONTENT)):
                yield [row.log_id for row in found]


def _id_at(prefix: str, at: int) -> str:
    """It sorts after every id from before `at`, and before every other."""
    return f"{prefix}_{at:012x}"


def _last_edit(facts: bytes) -> int:
    events = unpack(Row("", 0, facts, None, None, b"", b"", None))
    edits = (
        event for event in events if isinstance(event, ConversationOpened | ConversationEdited)
    )
    return max((edit.at for edit in edits), default=0)
