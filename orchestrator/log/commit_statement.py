"""The one Postgres statement that a commit is.

It has a *part* for each table that it writes. Parts with nothing to write are left out, since each
costs time even when empty. Rows are sent as arrays. A *lone* commit is for one response, with one
charge at most. It sends the fields of single rows as plain parameters, which is faster.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import Table
from sqlalchemy.dialects import postgresql

from orchestrator.log.lookup import Summary
from orchestrator.log.schema import hot_rows, log_rows, responses, usage_inbox
from orchestrator.log.usage.charges import Charge

# Part of a condition. It makes this one transaction wait for the disk, whatever the session says.
FLUSHED = (
    "(current_setting('synchronous_commit') <> 'off'"
    " OR set_config('synchronous_commit', 'on', true) IS NOT NULL)"
)
_AT_END = ("model", *Summary._fields[Summary._fields.index("status") :])
ON_END = "ON CONFLICT (id) DO UPDATE SET " + ", ".join(f"{c} = excluded.{c}" for c in _AT_END)
# No row may go inside a packed one. A commit that was given up for lost may yet arrive.
PACKED_UP_TO = (
    "coalesce((SELECT ends FROM log_rows p WHERE p.log_id = {} ORDER BY p.seq DESC LIMIT 1), 0)"
)

_WRITTEN = "IN (SELECT log_id FROM written)"
_FEW_WRITTEN = "= ANY (ARRAY(TABLE written))"  # for a row or two a response, with no hash table
# A part takes the next parameters in place of `?`. `_rows_of` writes what stands for `{rows}`.
_BESIDE_ROWS = {
    "replaced": f"""DELETE FROM hot_rows
        WHERE log_id = ANY (ARRAY(SELECT id FROM unnest(?::text[]) id WHERE id {_WRITTEN}))""",
    "listed": f"""INSERT INTO responses SELECT * FROM {{rows}} r
        WHERE id {_FEW_WRITTEN} {{if_listed}}""",
    "counted": f"""INSERT INTO usage_inbox SELECT {", ".join(Charge._fields)}
        FROM {{rows}} c (id) WHERE id {_FEW_WRITTEN}""",
    "tagged": f"""INSERT INTO tags SELECT * FROM unnest(?::tags[])
        WHERE response_id {_WRITTEN} ON CONFLICT DO NOTHING""",
    "marked": f"""INSERT INTO claims SELECT * FROM unnest(?::claims[])
        WHERE response_id {_WRITTEN} ON CONFLICT DO NOTHING""",
    "shared": f"""INSERT INTO texts SELECT key, data
        FROM unnest(?::text[], ?::text[], ?::bytea[]) t (id, key, data)
        WHERE id {_WRITTEN} ORDER BY key ON CONFLICT DO NOTHING""",
    "held": f"""INSERT INTO text_holders SELECT key, holder
        FROM unnest(?::text[], ?::text[], ?::text[]) h (id, key, holder) WHERE id {_WRITTEN}""",
}
PARTS = ("claimed", "hot", "packed", *_BESIDE_ROWS)
_IN_COLUMNS = {"counted": 2, "shared": 3, "held": 3}  # these take that many arrays
_ONE_ROW_IF_LONE = {
    "hot": hot_rows,
    "packed": log_rows,
    "listed": responses,
    "counted": usage_inbox,
}


@cache
def commit_statement(
    used: tuple[str, ...], lone: bool, pooled: bool, hopeful: bool = False, first: bool = False
) -> str:
    """A `hopeful` one fails as a whole if a hot row's place is taken, and costs a quarter less.

    One that is the `first` for each of its responses fails if any of them is there already.
    """
    ours = f"worker = $1 AND {FLUSHED}" if pooled else "worker = $1"
    # A takeover deletes the lease, so it waits for this lock, and later commits find no lease.
    has_lease = f"EXISTS (SELECT FROM leases WHERE {ours} FOR KEY SHARE)"
    may_write = has_lease
    parts = {}
    if "claimed" in used:
        parts["wanted"] = "SELECT * FROM unnest(?::claims[])"
        parts["claimed"] = (
            f"INSERT INTO claims SELECT * FROM wanted WHERE {has_lease} ORDER BY key"
            " ON CONFLICT DO NOTHING RETURNING response_id"
        )
        lost = "SELECT response_id FROM wanted EXCEPT SELECT response_id FROM claimed"
        may_write = f"{has_lease} AND r.log_id NOT IN ({lost})"
    outside = f"r.seq >= {PACKED_UP_TO.format('r.log_id')}"
    # A packed row at 0 needs no such check: any row that it would be inside has the same key.
    packed_fits = "true" if first else f"(r.seq = 0 OR {outside})"
    inserts = []
    for name, where in [("hot", outside), ("packed", packed_fits)]:
        if name in used:
            if_taken = "" if first or (hopeful and name == "hot") else " ON CONFLICT DO NOTHING"
            inserts.append(
                f"INSERT INTO {_ONE_ROW_IF_LONE[name].name} SELECT * FROM {_rows_of(name, lone)} r"
                f" WHERE {may_write} AND {where}{if_taken} RETURNING log_id"
            )
    if len(inserts) == 1:
        parts["written"] = inserts[0]
    else:
        parts["hot"], parts["packed"] = inserts
        parts["written"] = "TABLE hot UNION ALL TABLE packed"
    for name, part in _BESIDE_ROWS.items():
        if name in used:
            rows = _rows_of(name, lone) if name in _ONE_ROW_IF_LONE else None
            parts[name] = part.format(rows=rows, if_listed="" if first else ON_END)
    start, *rest = ", ".join(f"{name} AS ({part})" for name, part in parts.items()).split("?")
    numbered = "".join(f"${number}{part}" for number, part in enumerate(rest, 2))
    return f"WITH {start}{numbered} SELECT array(TABLE written)"


def _rows_of(part: str, lone: bool) -> str:
    """The part's rows, for a FROM clause. A charge has no id, so its response's comes first."""
    table = _ONE_ROW_IF_LONE[part]
    if lone:
        owner = "?::text, " if part == "counted" else ""
        return f"(SELECT {owner}{_fields_of(table)})"
    owners = "?::text[], " if part == "counted" else ""
    return f"unnest({owners}?::{table.name}[])"


def _fields_of(table: Table) -> str:
    dialect = postgresql.dialect()  # type: ignore[no-untyped-call]
    return ", ".join(f"?::{c.type.compile(dialect)} AS {c.name}" for c in table.c)


def arguments_for(used: Sequence[str], values: Mapping[str, list[Any]], lone: bool) -> list[Any]:
    """The statement's, after the worker. `values` has the rows of each part."""
    arguments: list[Any] = []
    for name in used:
        rows = values.get(name, [])
        if lone and name == "counted":
            log_id, charge = rows[0]
            arguments += (log_id, *charge)
        elif lone and name in _ONE_ROW_IF_LONE:
            arguments += rows[0]
        elif name in _IN_COLUMNS:
            arguments += zip(*rows, strict=True) if rows else [()] * _IN_COLUMNS[name]
        else:
            arguments.append(rows)
    return arguments
