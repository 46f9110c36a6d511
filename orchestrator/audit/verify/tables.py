"""The database as evidence: its rows, and whether the tables beside them agree."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import (
    Integer,
    cast,
    exists,
    func,
    null,
    select,
    text,
    tuple_,
    union_all,
)

from orchestrator import clock
from orchestrator.audit.damage import DAMAGE
from orchestrator.audit.verify.report import Finding, MissingEnd
from orchestrator.audit.verify.verifier import BATCH, SPENT_TWICE, Verifier, walk
from orchestrator.audit.verify.walk import Walked
from orchestrator.calls.approvals import claim_key
from orchestrator.core.events import Requested
from orchestrator.log.database import Database
from orchestrator.log.lookup import Summary
from orchestrator.log.purging import Horizon, read_horizon
from orchestrator.log.reader import earlier_in_session, from_start
from orchestrator.log.row_query import RowQuery
from orchestrator.log.rows import Row, first_event
from orchestrator.log.schema import (
    all_rows,
    as_bytes,
    claims,
    history_blocks,
    hot_rows,
    leases,
    log_rows,
    responses,
    tags,
    templates,
    text_holders,
    texts,
)
from orchestrator.log.store import template_hash
from orchestrator.log.tag_names import tag_names
from orchestrator.memory.budget import briefly

_PAGE_ROWS = 1024
_ID = all_rows.c.log_id
_SEQ = all_rows.c.seq
# These follow from the log alone. The others are a running response's, or depend on clocks or keys.
_UP_TO_ERASURE = Summary._fields[1 : Summary._fields.index("erased_at")]
DERIVED = ("id", "resent_root", "user_id", "owner", "agent", *_UP_TO_ERASURE)
_BYTES_FOR_IDS = text(
    f"""SELECT log_id FROM log_rows WHERE log_id >= x''
    UNION SELECT log_id FROM hot_rows WHERE log_id >= x'' LIMIT {BATCH}"""
)


class LogEnd(NamedTuple):
    last: int | None  # where its last row starts, of those that are not hot
    first_hot: int | None


class Tables:
    withholds = False

    def __init__(self, database: Database) -> None:
        self.database = database
        self._first_rows = RowQuery(
            database, lambda rows: database.among_bound(rows.c.log_id, "logs")
        )
        self._next_rows = RowQuery(database, from_start)
        self._tag_names: set[str] | None = None

    async def count(self) -> int:
        """About how many logs there are."""
        counted = select(func.count()).select_from(responses)
        return int((await self.database.run(counted, seconds=None))[0][0])

    async def ends(self) -> AsyncIterator[dict[str, LogEnd]]:
        """Every log, a batch at a time."""
        after = None
        while found := await self.database.run(_ends_after(after), seconds=None):
            # An id that is not text is a stray.
            yield {key: LogEnd(*end) for key, *end in found if isinstance(key, str)}
            after = found[-1][0]

    async def scan(self, log_ids: Sequence[str]) -> AsyncIterator[list[Row]]:
        left = sorted(key for key in log_ids if _storable(key))
        while left:
            with briefly():
                page, more = await self._first_rows.page({"logs": left}, _PAGE_ROWS)
                yield page
            if not more:
                return
            last = page[-1]
            async for page in self.pages(last.log_id, last.seq + 1):
                yield page
            left = left[left.index(last.log_id) + 1 :]

    async def pages(self, log_id: str, start: int) -> AsyncIterator[list[Row]]:
        more = _storable(log_id)
        while more:
            with briefly():
                values = {"log_id": log_id, "start": start}
                page, more = await self._next_rows.page(values, _PAGE_ROWS)
                yield page
            start = page[-1].seq + 1 if page else start

    async def hashes(self, places: Sequence[tuple[str, int]]) -> dict[tuple[str, int], bytes]:
        """The hash of the row at each place that has one."""
        places = [place for place in places if _storable(place[0])]
        query = select(_ID, _SEQ, as_bytes(all_rows.c.hash)).where(
            _ID.in_([key for key, _ in places]), tuple_(_ID, _SEQ).in_(places)
        )
        return {(row[0], row[1]): row[2] for row in await self.database.run(query)}

    async def present(self, log_ids: Sequence[str]) -> set[str]:
        """Those that have any row."""
        query = select(_ID).distinct().where(_ID.in_(list(filter(_storable, log_ids))))
        return {key for (key,) in await self.database.run(query)} if log_ids else set()

    async def earlier_in_session(self, requested: Requested) -> list[str]:
        if not (_storable(requested.id) and _storable(requested.root or "")):
            return []
        return await earlier_in_session(self.database, requested)

    async def horizon(self) -> Horizon | None:
        return await read_horizon(self.database)

    async def template_source(self, digest: str) -> bytes | None:
        query = select(as_bytes(templates.c.source)).where(templates.c.hash == digest)
        found = await self.database.run(query) if _storable(digest) else []
        return found[0][0] if found else None

    async def tags_of(self, logs: Sequence[Walked]) -> dict[str, set[str]]:
        """What `tags` holds for these logs."""
        if self._tag_names is None:
            self._tag_names = set(await tag_names(self.database, tags))
        names = list(filter(_storable, self._tag_names.union(*(log.tags for log in logs))))
        held: dict[str, set[str]] = {log.id: set() for log in logs}
        theirs = select(tags).where(tags.c.response_id.in_(list(held)))
        for start in range(0, len(names), BATCH):
            query = theirs.where(tags.c.tag.in_(names[start : start + BATCH]))
            for tag, response_id in await self.database.run(query):
                held[response_id].add(tag)
        return held

    async def corroborate(self, logs: Sequence[Walked]) -> list[Finding]:
        logs = [log for log in logs if log.rows and log.legible]
        alive = exists().where(
            leases.c.worker == responses.c.worker, leases.c.expires_at > self.database.now
        )
        columns = [responses.c[name] for name in (*DERIVED, "erased_at", "worker")]
        query = select(*columns, alive.label("alive"))
        found = await self.database.run(query.where(responses.c.id.in_([log.id for log in logs])))
        listed = {row.id: row for row in found}
        tagged = await self.tags_of(logs)
        findings: list[Finding] = []
        for log in logs:
            if log.summary:
                findings += _lookup_faults(log, log.summary, listed.get(log.id), tagged[log.id])
                if log.unsealed:
                    findings += await self._successor_faults(log, log.summary.root)
            elif log.id in listed or tagged[log.id]:
                findings.append(Finding(log.id, None, "A lookup table lists it as a response."))
            findings += await self._claim_faults(log) + await self._member_faults(log)
        return findings

    async def strays(self, verifier: Verifier) -> AsyncIterator[Finding]:
        """What points at a log that is gone, and what no log accounts for.

        Tags and claims may outlast a response that has been purged.
        """
        async for finding in self._stray_texts():
            yield finding
        for column in (responses.c.id, tags.c.response_id, claims.c.response_id):
            query = select(column).distinct().where(~exists().where(column == _ID)).limit(BATCH)
            may_outlast = column.table is not responses
            horizon = await verifier.trusted_horizon() if may_outlast else None
            if horizon:
                query = query.where(column >= clock.first_id("resp", horizon.before))
            for (key,) in await self.database.run(query, seconds=None):
                if not (may_outlast and await verifier.was_purged(key)):  # while we looked
                    yield Finding(
                        key, None, f"Its log is gone, and `{column.table.name}` names it."
                    )
        if self.database.file:  # SQLite lets an edit leave bytes for an id, and sorts them last
            for (key,) in await self.database.run(_BYTES_FOR_IDS):
                yield Finding(repr(key), None, "Rows were added or changed: their id is not text.")
        for (digest,) in await self.database.run(select(templates.c.hash)):
            if template_hash(await self.template_source(digest) or b"") != digest:
                yield Finding(f"template {digest}", None, "It does not match its hash.")

    async def _stray_texts(self) -> AsyncIterator[Finding]:
        """Such as one that an erasure should have removed."""
        holds = text_holders.c
        unheld = select(texts.c.key).where(~exists().where(holds.key == texts.c.key))
        for (key,) in await self.database.run(unheld.limit(BATCH), seconds=None):
            yield Finding(f"text {key}", None, "It is still here, though nothing holds it.")
        has_content = exists().where(holds.holder == _ID, all_rows.c.salt.is_not(None))
        is_text = exists().where(holds.holder == texts.c.key)
        idle = select(holds.holder).distinct().where(~has_content, ~is_text)
        for (key,) in await self.database.run(idle.limit(BATCH), seconds=None):
            yield Finding(key, None, "It has no content, and still holds a shared text.")
        blocks = history_blocks
        erased = exists().where(
            responses.c.root == blocks.c.root, responses.c.erased_at.is_not(None)
        )
        outlasting = select(blocks.c.first).where(erased | ~exists().where(blocks.c.first == _ID))
        for (key,) in await self.database.run(outlasting.limit(BATCH), seconds=None):
            yield Finding(key, None, "A block of its history is still here, after an erasure.")

    async def _successor_faults(self, log: Walked, root: str) -> list[Finding]:
        """A session does not include what follows it, so that is looked up."""
        view = log.requested.conversation if log.requested else None
        follows = responses.c.id > log.id if view else responses.c.parent == log.id
        in_session = (responses.c.root == root) & (responses.c.root != responses.c.id)
        successors = select(responses.c.id).where(in_session, follows)
        query = RowQuery(
            self.database,
            lambda rows: rows.c.log_id.in_(successors) & (rows.c.seq == 0),
            content=False,
        )
        rows = (await query.page({}, _PAGE_ROWS)).rows if _storable(root) else []
        conversation = (await walk(self, [view.id], None))[view.id] if view and rows else None
        for row in rows:
            with suppress(*DAMAGE):  # found when that log is verified
                later = first_event(row)
                if isinstance(later, Requested) and log.was_read_by(later, conversation):
                    return [log.cut_before(later)]
        return []

    async def _claim_faults(self, log: Walked) -> list[Finding]:
        """An approval has one holder, so if each dispatcher holds its own, none ran twice."""
        findings = []
        for approval, seq in log.spent.items():
            query = select(claims.c.response_id).where(claims.c.key == claim_key(approval))
            held = await self.database.run(query) if _storable(approval) else []
            if not held:
                findings.append(Finding(log.id, seq, "Its claim to the approval is gone."))
            elif held[0][0] != log.id:
                findings.append(Finding(log.id, seq, SPENT_TWICE))
        return findings

    async def _member_faults(self, log: Walked) -> list[Finding]:
        findings = []
        members = list(log.joined)
        for start in range(0, len(members), BATCH):
            places = [(key, 0) for key in members[start : start + BATCH]]
            present = await self.hashes(places)
            findings += [
                Finding(log.id, log.joined[key], f"Its response {key} is missing.")
                for key, _ in places
                if (key, 0) not in present
            ]
        return findings


def _ends_after(after: str | None) -> Any:
    """In one statement, since a log's rows may move from one table to the other."""
    parts = []
    for rows, last, first_hot in (
        (log_rows, func.max(log_rows.c.seq), null()),
        (hot_rows, null(), func.min(hot_rows.c.seq)),
    ):
        key = rows.c.log_id
        part = select(key, cast(last, Integer).label("last"), cast(first_hot, Integer).label("hot"))
        part = part if after is None else part.where(key > after)
        parts.append(select(part.group_by(key).order_by(key).limit(BATCH).subquery()))
    both = union_all(*parts).subquery()
    merged = select(both.c.log_id, func.max(both.c.last), func.max(both.c.hot))
    return merged.group_by(both.c.log_id).order_by(both.c.log_id).limit(BATCH)


def _storable(name: str) -> bool:
    """A damaged log can name anything, and Postgres refuses even to compare with a NUL."""
    return "\0" not in str(name)


def _shows_an_end(row: Any, summary: Summary) -> bool:
    """Whether a row of `responses` holds anything that only the end of a response writes."""
    if (row.status, row.ended_by, row.ended_at) != ("in_progress", None, None):
        return True
    # Its first commit may have had some usage, but not more than the log has.
    counts = ((row.input_tokens, summary.input_tokens), (row.output_tokens, summary.output_tokens))
    return row.worker is None or any(held not in range(logged + 1) for held, logged in counts)


def _lookup_faults(log: Walked, summary: Summary, row: Any, held: set[str]) -> Iterator[Finding]:
    if log.unsealed:
        if row is None or _shows_an_end(row, summary):
            problem = "Its tail was cut off: it has no end, and is not listed as running."
            yield Finding(log.id, log.events, problem)
        elif not row.alive:
            problem = (
                "It has no sealed end and no live worker. Either its worker died and no server "
                "has recovered it yet, or its tail was cut off: the log cannot tell which. Start a "
                "server to recover it. If you expected no crash, first verify with --checkpoint."
            )
            yield MissingEnd(log.id, log.events, problem)
    if row is None:
        yield Finding(log.id, None, "It is missing from `responses`, so no list shows it.")
        return
    # A running response's usage is written when it ends.
    names = DERIVED[: DERIVED.index("status")] if log.unsealed else DERIVED
    wrong = [name for name in names if getattr(row, name) != getattr(summary, name)]
    if (row.erased_at is None) != (summary.erased_at is None):
        wrong.append("erased_at")
    if wrong:
        yield Finding(log.id, None, f"`responses` disagrees with the log on {', '.join(wrong)}.")
    if held != log.tags:
        yield Finding(log.id, None, "`tags` disagrees with the log, so filters would mislead.")
