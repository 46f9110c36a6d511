"""Looking after `hot_rows`, apart from the commits that fill and empty it."""

from __future__ import annotations

from contextlib import suppress

from sqlalchemy import delete, exists, func, select, table, text

from orchestrator.concurrency.beat import next_beat
from orchestrator.log.database import TIMEOUT_SECONDS, Database, DatabaseUnavailable
from orchestrator.log.schema import hot_rows, leases, log_rows, responses

_LOOK_SECONDS = 2
_EMPTY_BYTES = 64 * 1024  # with its indexes
# One statement, so that the lock is never held while we are waited for. At a stricter isolation
# level it would not see the rows that were committed just before it had the lock.
_TRUNCATE_IF_EMPTY = text("""DO $$ BEGIN
    IF current_setting('transaction_isolation') = 'read committed' THEN
        LOCK hot_rows NOWAIT;
        IF NOT EXISTS (SELECT FROM hot_rows) THEN
            TRUNCATE hot_rows;
        END IF;
    END IF;
END $$""")
_WORTH_SHRINKING = select(
    (func.pg_total_relation_size(text("'hot_rows'")) > _EMPTY_BYTES)
    & func.has_table_privilege(text("'hot_rows'"), text("'TRUNCATE'"))
    & ~exists().select_from(hot_rows)
    # Its lock would cancel those who read on a standby, whom we cannot see from here.
    & ~exists().select_from(table("pg_stat_replication"))
)


async def keep_hot_rows(database: Database, log_id: str, worker: str) -> None:
    """Move a log's hot rows to `log_rows` as they are, if it is `worker`'s and that has its lease.

    This is for a response whose writing has gone wrong. Its rows stay as evidence, and a commit of
    it that is still under way finds its place taken.
    """
    own = hot_rows.c.log_id == log_id
    lease = (
        select(leases).where(leases.c.worker == worker).with_for_update(read=True, key_share=True)
    )
    lease = lease.where(exists().where(responses.c.id == log_id, responses.c.worker == worker))
    packed = select(func.coalesce(func.max(log_rows.c.ends), 0)).where(log_rows.c.log_id == log_id)
    unpacked = select(hot_rows).where(own, hot_rows.c.seq >= packed.scalar_subquery())

    async def move() -> None:
        async with database.transaction() as connection:
            if (await connection.execute(lease)).first():
                await connection.execute(log_rows.insert().from_select(hot_rows.c.keys(), unpacked))
                moved = exists().where(
                    log_rows.c.log_id == log_id, log_rows.c.ends > hot_rows.c.seq
                )
                await connection.execute(delete(hot_rows).where(own, moved))

    await database.within(3 * TIMEOUT_SECONDS, move)


async def keep_shrinking(database: Database) -> None:
    """Give back the table's room whenever nothing runs. A vacuum never shrinks an index."""
    was_idle = False
    while True:
        await next_beat(_LOOK_SECONDS)
        idle = False
        with suppress(DatabaseUnavailable):  # such as when a backup is reading the table
            idle = bool((await database.poll(_WORTH_SHRINKING))[0][0])
            # Twice, so that a backup which has only just begun has had time to lock it.
            if idle and was_idle:
                await database.run(_TRUNCATE_IF_EMPTY)
        was_idle = idle
