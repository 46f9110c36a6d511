"""Finding the earlier attempts at a request, for when its caller retries.

A response that could call a tool is marked in `claims` by its first commit, under a key that begins
with its request's digest. The mark is removed once its reply is known to have arrived.
"""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import delete, select

from orchestrator.core.events import Requested
from orchestrator.log.database import Database
from orchestrator.log.schema import claims, responses

_MOST_UNFINISHED = 16


def marks_of(requested: Requested) -> list[str]:
    return [_mark(requested.retry_digest, requested.id)] if requested.retry_digest else []


async def earlier_attempts(database: Database, digest: str, since: int) -> list[str]:
    """The newest attempt since that time, and then the newest that have not completed."""
    key = claims.c.key
    marked = (
        select(claims.c.response_id)
        .where(key > _mark(digest, f"resp_{since:012x}"), key < _mark(digest, "resp~"))
        .order_by(key.desc())
    )
    newest = await database.run(marked.limit(1))
    if not newest:
        return []
    unfinished = marked.join(responses, responses.c.id == claims.c.response_id).where(
        responses.c.status != "completed"
    )
    found = [*newest, *await database.run(unfinished.limit(_MOST_UNFINISHED))]
    return list(dict.fromkeys(row.response_id for row in found))


async def remove_marks(database: Database, marks: Sequence[str]) -> None:
    await database.run(delete(claims).where(database.among(claims.c.key, marks)))


def _mark(digest: str, response_id: str) -> str:
    return f"attempt:{digest}:{response_id}"
