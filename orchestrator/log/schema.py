"""The tables. The record is `log_rows`, `hot_rows` and the texts that they mark.

`responses`, `tags` and the search index can be rebuilt from it.
"""

from __future__ import annotations

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    cast,
    func,
    select,
    text,
    union_all,
)

metadata = MetaData()
Id = Text().with_variant(Text(collation="C"), "postgresql")

# The first row of a conversation that has its content. A query must spell it so, to use the index.
UNERASED_CONVERSATION = "seq = 0 AND salt IS NOT NULL AND log_id < 'd'"


def partial_index(name: str, columns: str, where: str) -> Index:
    return Index(name, *columns.split(), postgresql_where=text(where), sqlite_where=text(where))


def as_bytes(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """SQLite lets an edit leave text or a number in any column."""
    return cast(column, LargeBinary) if isinstance(column.type, LargeBinary) else column


def _row_columns() -> list[Column[Any]]:
    return [
        Column("log_id", Id, primary_key=True),  # a response or a conversation
        Column("seq", Integer, primary_key=True, autoincrement=False),  # of the row's first event
        Column("facts", LargeBinary, nullable=False),
        Column("content", LargeBinary),
        Column("salt", LargeBinary),
        Column("digest", LargeBinary, nullable=False),
        Column("hash", LargeBinary, nullable=False),
        Column("seal", LargeBinary),
        Column("ends", Integer),
        Column("size", Integer),
    ]


log_rows = Table(
    "log_rows",
    metadata,
    *_row_columns(),
    partial_index("conversations_unerased", "log_id", UNERASED_CONVERSATION),
)
# A table of their own, since they are soon deleted, and would leave the other's index full of gaps.
hot_rows = Table("hot_rows", metadata, *_row_columns())
all_rows = union_all(select(log_rows), select(hot_rows)).subquery("all_rows")

texts = Table(
    "texts",
    metadata,
    Column("key", Id, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

text_holders = Table(  # no primary key: an index keeps a repeated value only once
    "text_holders",
    metadata,
    Column("key", Id, ForeignKey("texts.key"), nullable=False),
    Column("holder", Id, nullable=False),  # a response, or another text
    Index("text_holders_by_key", "key"),
    Index("text_holders_by_holder", "holder"),
)

history_blocks = Table(
    "history_blocks",
    metadata,
    Column("first", Id, primary_key=True),  # of its responses
    Column("root", Id, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Column("digest", LargeBinary, nullable=False),
    Index("history_blocks_by_root", "root"),
)

responses = Table(
    "responses",
    metadata,
    Column("id", Id, primary_key=True),  # sorts by time
    Column("tenant", Id, nullable=False),
    Column("model", Id, nullable=False),
    Column("api", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("parent", Id),
    Column("root", Id, nullable=False),  # the session's first response, or its conversation
    Column("background", Boolean, nullable=False),
    Column("visible", Boolean, nullable=False),
    Column("status", Text, nullable=False),
    Column("ended_by", Text),
    Column("ended_at", BigInteger),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("erased_at", BigInteger),  # or hidden, with keep_unstored
    # These three are set only while it runs.
    Column("worker", Id),
    Column("cancel_requested", Boolean),
    Column("credentials", LargeBinary),  # encrypted
    Column("reply_digest", BigInteger),  # keyed: a history that is sent again finds it by this
    Column("resent_root", Id),
    Column("key_id", Id),
    Column("user_id", Id),
    Column("agent", Id),
    Column("called_by", Id),
    Column("owner", Id),  # the user who may read it, where `user_id` is whose usage it is
    partial_index("responses_by_owner", "tenant owner id", "owner IS NOT NULL"),
    Index("responses_by_tenant", "tenant", "id"),
    Index(
        "responses_visible",
        "tenant",
        "id",
        postgresql_where=text("visible AND erased_at IS NULL"),
        sqlite_where=text("visible = 1 AND erased_at IS NULL"),
    ),
    Index("responses_by_model", "model", "id"),
    partial_index("responses_not_completed", "status id", "status <> 'completed'"),
    partial_index("responses_running", "worker", "worker IS NOT NULL"),
    Index(  # first responses are left out: their id finds them
        "responses_by_root",
        "root",
        "id",
        postgresql_where=text("root <> id"),
        sqlite_where=text("root <> id"),
    ),
    partial_index("responses_by_reply", "reply_digest created_at", "reply_digest IS NOT NULL"),
    partial_index("responses_by_resent_root", "resent_root id", "resent_root IS NOT NULL"),
    partial_index("responses_by_caller", "called_by", "called_by IS NOT NULL"),
    partial_index("responses_by_user", "user_id id", "user_id IS NOT NULL"),
    partial_index("responses_by_key", "key_id id", "key_id IS NOT NULL"),
    partial_index("responses_with_client_calls", "id", "ended_by = 'client_calls'"),
    partial_index("responses_erased", "erased_at", "erased_at IS NOT NULL"),
    partial_index("responses_erased_by_root", "root", "erased_at IS NOT NULL"),
)

SESSION = func.coalesce(responses.c.resent_root, responses.c.root)  # `Requested.session`, in SQL

tags = Table(  # "tool:NAME", "agent:NAME", "by_client", "refused" and "unknown"
    "tags",
    metadata,
    Column("tag", Id, primary_key=True),
    Column("response_id", Id, primary_key=True),
)

search_entries = Table(  # see `search/index.py`
    "search_entries",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("response_id", Id, nullable=False),
    Column("conversation", Id),  # if the text is that of items which were added to one
    Column("follows", Id),  # the response whose text it leaves out, since that one has it
    Column("provisional", Boolean, nullable=False),  # to be written again, once the response ends
    Column("periods", Text, nullable=False),
    Column("terms", LargeBinary, nullable=False),  # see `search/terms.py`
    Index("search_entries_by_response", "response_id"),
    partial_index("search_entries_by_conversation", "conversation", "conversation IS NOT NULL"),
    partial_index("search_entries_by_follows", "follows", "follows IS NOT NULL"),
    partial_index("search_entries_provisional", "response_id", "provisional"),
)
# What Postgres's index `search_entries_by_terms` holds. A query must spell it so, to use that.
SEARCH_TERMS = func.orchestrator_search_terms(
    search_entries.c.terms.op("||")(text("''")), search_entries.c.periods
)

search_tags = Table(  # "client:NAME", which is content, and "server:LABEL.NAME"
    "search_tags",
    metadata,
    Column("tag", Id, primary_key=True),
    Column("response_id", Id, primary_key=True),
    Index("search_tags_by_response", "response_id"),
)

search_progress = Table(  # one row, once the index has been started
    "search_progress",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("oldest", Id, nullable=False),  # the responses from this id on have their entries,
    Column("until", BigInteger, nullable=False),  # up to this time
    Column("stale", Boolean, nullable=False),  # for `search/sqlite.py`
    Column("merging", Boolean, nullable=False),
)

claims = Table(  # approvals and idempotency keys: each belongs to one response, once
    "claims",
    metadata,
    Column("key", Id, primary_key=True),
    Column("response_id", Id, nullable=False),
)


def _usage_columns() -> list[Column[Any]]:
    counts = ("requests", "input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")
    return [
        Column("day", Integer, nullable=False),
        *(Column(name, Id, nullable=False) for name in ("tenant", "user_id", "key_id", "model")),
        Column("logged", Boolean, nullable=False),
        *(Column(name, BigInteger, nullable=False) for name in counts),
    ]


usage_inbox = Table(  # no index, so that a commit pays little for it; see `usage/`
    "usage_inbox", metadata, *_usage_columns()
)

usage_sums = Table(
    "usage_sums",
    metadata,
    Column("detail", Integer, nullable=False),
    Column("span", Integer, nullable=False),  # how many days, from `day` on
    *_usage_columns(),
    PrimaryKeyConstraint("detail", "span", "day", "tenant", "user_id", "key_id", "model", "logged"),
    Index("usage_sums_by_user", "detail", "span", "tenant", "user_id", "day"),
)

quota_notes = Table(  # what each process has counted against quotas in the last minute
    "quota_notes",
    metadata,
    Column("id", Id, primary_key=True),
    Column("at", BigInteger, nullable=False),  # by the database's clock
    Column("data", LargeBinary, nullable=False),
    Index("quota_notes_by_time", "at"),
)

leases = Table(
    "leases",
    metadata,
    Column("worker", Id, primary_key=True),
    Column("expires_at", BigInteger, nullable=False),  # by the database's clock
)

templates = Table(
    "templates",
    metadata,
    Column("hash", Id, primary_key=True),
    Column("source", LargeBinary, nullable=False),
)

pruning = Table(  # how far retention and purging have come; see `retention.py`
    "pruning",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("done_before", BigInteger, nullable=False),
    Column("seal", LargeBinary),
)

secrets = Table(  # which secrets may write; `verify` never takes a key from here
    "secrets",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("id", Id, nullable=False),
)

issuer_keys = Table(  # the public keys that an OIDC issuer last published
    "issuer_keys",
    metadata,
    Column("issuer", Id, primary_key=True),
    Column("fetched_at", BigInteger, nullable=False),  # by the database's clock
    Column("data", LargeBinary, nullable=False),
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Id, primary_key=True),
    Column("hash", LargeBinary, nullable=False, unique=True),
    Column("tenant", Id, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("revoked_at", BigInteger),
    Column("role", Text, nullable=False, server_default="tenant"),
    Column("name", Text),
    Column("user_id", Id),
    Column("models", Text),  # a JSON list
    Column("rpm", BigInteger),
    Column("tpm", BigInteger),
    Column("tokens_per_day", BigInteger),
    Column("expires_at", BigInteger),
    Column("created_by", Id),
    Column("changes", Integer, nullable=False, server_default="0"),  # so that servers notice one
)

oauth_values = Table(  # no part of the log: tokens change, and are deleted
    "oauth_values",
    metadata,
    Column("id", Id, primary_key=True),
    Column("kind", Id, nullable=False),
    Column("tenant", Id),
    Column("user_id", Id),
    Column("expires_at", BigInteger),  # by the database's clock
    Column("data", LargeBinary, nullable=False),  # encrypted, for this id alone
    Index("oauth_values_by_user", "tenant", "user_id", "id"),
    Index("oauth_values_by_expiry", "expires_at"),
)
