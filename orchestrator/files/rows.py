"""What the queries on files and stores have in common."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from sqlalchemy import ColumnElement, Row, Select, Table
from sqlalchemy.ext.asyncio import AsyncConnection

from orchestrator.core.access import Caller
from orchestrator.log.database import Database

T = TypeVar("T")
AnyRow = Row[*tuple[Any, ...]]


class FilePaging(NamedTuple):
    limit: int = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None
    before: str | None = None


def seen_by(table: Table, caller: Caller) -> ColumnElement[bool]:
    """`Caller.owns`, in SQL."""
    theirs = table.c.tenant == caller.tenant
    return theirs & (table.c.owner == caller.user) if caller.confined else theirs


def owner_named(user: str) -> str:
    """As it is stored when a request claims that user."""
    return Caller().claiming(user).user or ""


def storable(text: str) -> str:
    """For a name that is looked up. Postgres takes no NUL, and nothing stored has one."""
    return text.replace("\0", "\ufffd")


async def page_of(
    database: Database, query: Select[*tuple[Any, ...]], key: ColumnElement[Any], page: FilePaging
) -> tuple[Sequence[AnyRow], bool]:
    """The rows, and whether there are more in the direction of travel."""
    rising = page.order == "asc"
    for cursor, above in ((page.after, rising), (page.before, not rising)):
        if cursor is not None:
            edge = storable(cursor)
            query = query.where(key > edge if above else key < edge)
    backwards = page.before is not None and page.after is None
    ordered = query.order_by(key.asc() if rising != backwards else key.desc())
    found = await database.run(ordered.limit(page.limit + 1))
    rows = found[: page.limit]
    return rows[::-1] if backwards else rows, len(found) > page.limit


async def in_transaction(
    database: Database, work: Callable[[AsyncConnection], Awaitable[T]], size: int = 0
) -> T:
    async def run() -> T:
        async with database.transaction() as connection:
            return await work(connection)

    return await database.write(size, run)
