"""The Alembic history of the log's schema."""

# Oldest first. Listed here so that start-up can check a database without importing Alembic.
REVISIONS = ("0001", "0002", "0003", "0004", "0005", "0006", "0007", "0008", "0009")
# Processes of an earlier release cannot write once one of these is applied.
NEED_STOPPED_SERVERS = ("0002",)
# By revision, the indexes that Postgres builds before it, without locking their tables.
BUILT_FIRST = {
    "0003": {
        "responses_visible": "responses (tenant, id) WHERE visible AND erased_at IS NULL",
        "responses_by_reply": (
            "responses (reply_digest, created_at) WHERE reply_digest IS NOT NULL"
        ),
        "conversations_unerased": (
            "log_rows (log_id) WHERE seq = 0 AND salt IS NOT NULL AND log_id < 'd'"
        ),
    },
    "0004": {"responses_by_owner": "responses (tenant, owner, id) WHERE owner IS NOT NULL"},
    "0006": {
        "responses_by_resent_root": "responses (resent_root, id) WHERE resent_root IS NOT NULL",
        "responses_by_caller": "responses (called_by) WHERE called_by IS NOT NULL",
        "responses_by_user": "responses (user_id, id) WHERE user_id IS NOT NULL",
        "responses_by_key": "responses (key_id, id) WHERE key_id IS NOT NULL",
        "responses_with_client_calls": "responses (id) WHERE ended_by = 'client_calls'",
    },
}
# Not Alembic's default, which an application sharing the database may be using.
VERSION_TABLE = "orchestrator_version"
