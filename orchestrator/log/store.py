"""An open log, and the writes that need no lease: templates, conversations and erasure."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from hashlib import sha256
from typing import Literal

import anyio
from sqlalchemy import delete, func, select, update

from orchestrator import clock
from orchestrator.core.events import Erased
from orchestrator.core.problems import Problem
from orchestrator.log import migrate
from orchestrator.log.appender import WITHOUT_CONTENT, Appender, end_after
from orchestrator.log.container_tables import code_snapshots
from orchestrator.log.database import TIMEOUT_SECONDS, Database, data_folder
from orchestrator.log.failures import DatabaseUnavailable, is_deadlock, is_text_conflict
from orchestrator.log.file_tables import files, remove_files, void_variables
from orchestrator.log.keyring import Keyring, generated_secret
from orchestrator.log.pool import as_own_work
from orchestrator.log.reader import Reader
from orchestrator.log.rows import Row, encode_row, events_in
from orchestrator.log.schema import claims, history_blocks, log_rows, responses, secrets, templates
from orchestrator.log.scrubber import Scrubber
from orchestrator.log.search.erasure import ERASURE_LOCK, index_later_turns_again, remove_content
from orchestrator.log.stored_rows import as_stored, inflated
from orchestrator.log.texts import KnownTexts, release
from orchestrator.log.writer import HOLDER
from orchestrator.settings import Settings

_ERASED_TOGETHER = 100


@asynccontextmanager
async def open_reader(url: str | None) -> AsyncIterator[Reader]:
    database = Database(url)
    try:
        await migrate.prepare(database)
        yield Reader(database)
    finally:
        await database.close()


@asynccontextmanager
async def open_existing(url: str | None, way_out: str) -> AsyncIterator[Reader]:
    """For those who only read. A new, empty log would hide a mistyped path."""
    file = Database(url).file
    if file and not file.is_file():
        raise Problem(f"There is no log at {file}. {way_out}")
    async with open_reader(url) as reader:
        yield reader


def keyring_for(settings: Settings, database: Database, *, create: bool = True) -> Keyring:
    previous = [secret.get_secret_value() for secret in settings.previous_secrets]
    if settings.secret and settings.secret.get_secret_value():
        return Keyring(settings.secret.get_secret_value(), previous)
    file = database.file
    path = file.with_name(file.name + ".secret") if file else data_folder() / "secret"
    if not database.is_local or not (create or path.exists()):
        raise Problem(
            f"{database.name} needs ORCHESTRATOR_SECRET, the same for all that write to it. "
            "Make one with `openssl rand -base64 32`."
        )
    return Keyring(generated_secret(path), previous)


def template_hash(source: bytes) -> str:
    return sha256(source).hexdigest()[:32]


class Store:
    def __init__(self, database: Database, keyring: Keyring) -> None:
        self.database = database
        self.keyring = keyring
        self.appender = Appender(database, keyring)
        self.scrubber = Scrubber(database.file)
        self.known_texts = KnownTexts()
        self._templates: dict[str, str] = {}
        # Erasures wait for each other in the database. Waiting here takes no connection.
        self._erasing = anyio.Lock()

    async def enrol_secret(self, *, force: bool = False) -> None:
        """Refuse to write with a secret that is neither known nor the successor of a known one."""
        current = self.keyring.ids[0]
        while True:
            known = [row.id for row in await self.database.run(select(secrets.c.id))]
            if current in known:
                return
            if not known and self.keyring.weakness:
                raise Problem(
                    f"ORCHESTRATOR_SECRET {self.keyring.weakness}. "
                    "Make one with `openssl rand -base64 32`."
                )
            if known and not force and not set(known) & set(self.keyring.ids):
                raise Problem(
                    f"{self.database.name} was written with another ORCHESTRATOR_SECRET. Set that "
                    "one; or, to rotate, set the new one and put the old one in "
                    "ORCHESTRATOR_PREVIOUS_SECRETS. If it is lost, run `orchestrator db rotate`."
                )
            row = self.database.insert(secrets).values(number=len(known), id=current)
            await self.database.run(row.on_conflict_do_nothing())

    async def keep_template(self, source: str) -> str:
        if source not in self._templates:
            data = source.encode()
            digest = template_hash(data)
            row = self.database.insert(templates).values(hash=digest, source=data)
            keep = partial(self.database.run, row.on_conflict_do_nothing(), seconds=None)
            await self.database.write(len(data), keep)
            self._templates[source] = digest
        return self._templates[source]

    async def holder(self, key: str) -> str | None:
        found = await self.database.run(HOLDER, {"key": key})
        return found[0].response_id if found else None

    async def is_claimed(self, key: str) -> bool:
        return bool(await self.database.run(select(claims.c.key).where(claims.c.key == key)))

    async def release_claim(self, key: str, response_id: str) -> None:
        mine = (claims.c.key == key) & (claims.c.response_id == response_id)
        await self.database.run(delete(claims).where(mine))

    async def erase(
        self,
        log_ids: Sequence[str],
        cause: Literal["request", "retention"],
        actor: str | None = None,
        *,
        keep_content: bool = False,
    ) -> None:
        """Drop the content of conversations and ended responses, and append tombstones."""
        tombstone = Erased(at=clock.now(), cause=cause, actor=actor, content_kept=keep_content)

        def is_done(last: Row) -> bool:
            final = events_in(last)[-1]
            return isinstance(final, Erased) and (keep_content or not final.content_kept)

        for start in range(0, len(log_ids), _ERASED_TOGETHER):
            waiting = set(log_ids[start : start + _ERASED_TOGETHER])
            while waiting:  # those that another process appended to meanwhile are tried again
                ends = [last for last in await self._last_facts(waiting) if not is_done(last)]
                rows = [self._tombstone_row(last, tombstone) for last in ends]
                if not rows:
                    break
                bury = partial(self._bury, rows, tombstone)
                try:
                    with as_own_work():  # every tenant's erasures wait for this one
                        buried = await self.database.within(3 * TIMEOUT_SECONDS, bury)
                except DatabaseUnavailable as problem:
                    if is_text_conflict(problem.__cause__) or is_deadlock(problem.__cause__):
                        continue
                    raise
                finally:
                    self.known_texts.clear()
                waiting = {row.log_id for row in rows} - buried

    async def _last_facts(self, log_ids: set[str]) -> list[Row]:
        """Each log's last row, without its content."""
        key = log_rows.c.log_id
        seq = log_rows.c.seq
        ends = select(key, func.max(seq).label("seq")).where(self.database.among(key, log_ids))
        last = ends.group_by(key).subquery()
        query = WITHOUT_CONTENT.join(last, (key == last.c.log_id) & (seq == last.c.seq))
        found = [Row(*row) for row in await self.database.run(query)]
        return [row._replace(facts=inflated(row.facts)) for row in found]

    async def _bury(self, rows: list[Row], tombstone: Erased) -> set[str]:
        adding = self.database.insert(log_rows).on_conflict_do_nothing()
        async with self._erasing, self.database.transaction() as connection:
            # Replicas watch the greatest `erased_at`, so it must grow in the order of commits,
            # whatever the clocks say.
            if not self.database.file:
                await connection.execute(select(func.pg_advisory_xact_lock(ERASURE_LOCK)))
            values = [as_stored(row)._asdict() for row in rows]
            added = await connection.execute(adding.returning(log_rows.c.log_id), values)
            buried = set(added.scalars())
            ran_code = self.database.among(code_snapshots.c.response_id, buried)
            await void_variables(connection, ran_code)
            if not tombstone.content_kept:
                theirs = update(log_rows).where(self.database.among(log_rows.c.log_id, buried))
                await connection.execute(theirs.values(content=None, salt=None, size=None))
                await release(self.database, connection, buried)
                await remove_content(self.database, connection, buried)
                await remove_files(connection, self.database.among(files.c.response_id, buried))
            await index_later_turns_again(self.database, connection, buried)
            roots = select(responses.c.root).where(self.database.among(responses.c.id, buried))
            await connection.execute(delete(history_blocks).where(history_blocks.c.root.in_(roots)))
            erased = responses.c.erased_at
            latest = select(func.max(erased)).where(erased.is_not(None))
            at = max(tombstone.at, ((await connection.execute(latest)).scalar() or 0) + 1)
            await connection.execute(
                update(responses)
                .where(self.database.among(responses.c.id, buried))
                .values(erased_at=at, reply_digest=None)
            )
        return buried

    def _tombstone_row(self, last: Row, tombstone: Erased) -> Row:
        seq = end_after(last).seq
        return encode_row(
            last.log_id, seq, last.hash, [tombstone], stored=False, sealed_by=self.keyring
        )
