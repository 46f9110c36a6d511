"""Every setting, with its default. Flags, variables and orchestrator.toml all fill these."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from orchestrator.settings.access import OidcSettings, QuotaLimits, QuotaSettings, TenantQuotas
from orchestrator.settings.hosted import CodeSettings, FileSearchSettings, WebSearchSettings
from orchestrator.settings.mcp import McpServerSettings, OAuthSettings
from orchestrator.settings.models import EngineSettings, ModelSettings, RequestDefaults, Task
from orchestrator.settings.section import Url

__all__ = [
    "CodeSettings",
    "EngineSettings",
    "FileSearchSettings",
    "McpServerSettings",
    "ModelSettings",
    "OAuthSettings",
    "OidcSettings",
    "QuotaLimits",
    "QuotaSettings",
    "RequestDefaults",
    "Settings",
    "Task",
    "TenantQuotas",
    "WebSearchSettings",
]

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?")
_USUAL_PORT = re.compile(r"^(?:(http://.*):80|(https://.*):443)$")


class Settings(EngineSettings):
    models: dict[str, ModelSettings] = Field(
        default={}, description="Models by name, each with its own engine settings."
    )
    default_model: str | None = Field(
        default=None, description="The model for a request that names none."
    )
    mcp_servers: dict[str, McpServerSettings] = Field(
        default={}, description="MCP servers by label."
    )
    file_search: FileSearchSettings | None = Field(
        default=None, description="How stored files are searched. By keywords, if left out."
    )
    mcp_config: Path | None = Field(
        default=None,
        description="A JSON file of further servers, in the `mcpServers` form of other tools.",
    )
    web_search: WebSearchSettings | None = Field(
        default=None, description="Where the hosted tool `web_search` searches."
    )
    code_interpreter: CodeSettings = Field(
        default_factory=CodeSettings, description="Where the hosted tool `code_interpreter` runs."
    )

    database: str | None = Field(
        default=None,
        repr=False,
        description="postgresql://HOST/NAME or sqlite:///FILE. Else a file in your data folder.",
    )
    secret: SecretStr | None = Field(
        default=None,
        description="Signs the log and encrypts credentials. Generated for a local database.",
    )
    previous_secrets: list[SecretStr] = Field(
        default=[], description="Earlier secrets, while you rotate."
    )
    api_key: SecretStr | None = Field(default=None, description="Seeds a key of tenant `default`.")
    oidc: OidcSettings | None = Field(
        default=None, description="The issuer whose tokens users sign in with."
    )
    quotas: QuotaSettings | None = Field(
        default=None, description="Requests and tokens that a tenant, key or user may have."
    )
    keep_unstored: bool = Field(
        default=False,
        description="Log everything in full: `store: false` and DELETE only hide a response.",
    )
    search_index: Literal["auto", "on", "off"] = Field(
        default="auto",
        description="When to index content for audit: `auto` begins with the first search.",
    )
    retention_days: PositiveFloat | None = Field(
        default=None, description="Erase a session this long after its newest response."
    )
    purge_days: PositiveFloat | None = Field(
        default=None,
        description="Remove an erased session's facts too, this long after its newest response.",
    )

    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(
        default=8080, ge=0, le=65535, description="The port to listen on. 0 takes a free one."
    )
    public_url: Url | None = Field(
        default=None, description="Where users' browsers reach this server, for MCP sign-ins."
    )
    workers: PositiveInt = Field(default=1, description="How many processes serve.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info",
        description="debug adds what stdio MCP servers print, which may hold content.",
    )
    cors_origins: list[str] = Field(
        default=[], description="An origin whose pages may call from a browser. Repeatable."
    )
    allow_mcp: list[str] = Field(
        default=[],
        description="A URL prefix under which requests may name MCP servers. Repeatable.",
    )
    allow_public_mcp: bool = Field(
        default=False, description="Let requests name any MCP server at a public https address."
    )
    guards: list[Any] = Field(
        default=[], description="Guards for every response, each as `package.module:name`."
    )
    reasoning_events: Literal["openai", "open-responses"] = Field(
        default="openai", description="Whose names a stream uses for reasoning events."
    )

    max_iterations: int = Field(
        default=32,
        ge=1,
        le=10_000,
        description="Rounds of calls in a response, before the model must answer.",
    )
    max_batch_calls: PositiveInt = Field(
        default=256, description="Server calls in one generation. Further ones are not run."
    )
    max_calls_in_flight: PositiveInt = Field(
        default=32, description="Calls of one response that run at once. The others wait."
    )
    repair_attempts: int = Field(
        default=0, ge=0, le=100, description="How often a malformed batch is generated again."
    )
    answer_retries: int = Field(
        default=2, ge=0, le=100, description="Further tries of an agent's invalid typed answer."
    )
    auto_compact: bool = Field(
        default=True, description="Summarise an agent's session when it nears the context's end."
    )
    engine_retries: int = Field(
        default=2,
        ge=0,
        le=10,
        description="Further tries of a generation that fails before any output.",
    )
    max_takeovers: NonNegativeInt = Field(
        default=3, description="Crashes that a background response survives."
    )

    lease_seconds: PositiveFloat = Field(
        default=15,
        description="How long a silent process keeps its responses before another takes over.",
    )
    keep_alive_seconds: PositiveFloat = Field(
        default=10, description="The longest silence in a stream."
    )
    drain_seconds: PositiveFloat = Field(
        default=25, description="How long running responses get to finish at shutdown."
    )
    max_tick_ms: int = Field(
        default=100,
        ge=0,
        le=1000,
        description="The longest that output is held back under load, to batch commits.",
    )
    engine_timeout_seconds: PositiveFloat = Field(
        default=600, description="The longest silence from an engine."
    )
    tool_timeout_seconds: PositiveFloat = Field(
        default=300, description="The longest that a call may take, or go without progress."
    )
    mcp_task_seconds: PositiveFloat = Field(
        default=3600, description="The longest that an MCP server's task may take."
    )
    tool_list_seconds: float = Field(
        default=60, ge=0, description="How long an MCP server's tool list is cached."
    )
    mcp_idle_seconds: PositiveFloat = Field(
        default=900, description="How long an unused MCP session or process is kept."
    )
    mcp_approval_seconds: PositiveFloat = Field(
        default=86_400, description="The same, while an approval waits."
    )

    max_run_seconds: PositiveFloat = Field(
        default=3600, description="The longest that a response may run."
    )
    max_body_bytes: PositiveInt = Field(
        default=32 * 1024 * 1024, description="The largest request body."
    )
    max_file_bytes_per_tenant: PositiveInt = Field(
        default=10 * 1024**3,
        description="A tenant's stored files. Each counts again for each store that has it.",
    )
    max_nesting: PositiveInt = Field(default=100, description="The deepest JSON in a request.")
    max_json_values: PositiveInt = Field(
        default=500_000, description="The most JSON values in a request."
    )
    max_upload_seconds: PositiveFloat = Field(
        default=120, description="The longest that a request body may take to arrive."
    )
    max_input_items: PositiveInt = Field(
        default=20_000, description="The most input items in a request."
    )
    max_tools: PositiveInt = Field(
        default=1024, description="The most tools in a request, or from one MCP server."
    )
    max_schema_bytes: PositiveInt = Field(
        default=256 * 1024, description="The largest JSON schema."
    )
    max_result_bytes: PositiveInt = Field(
        default=1024 * 1024, description="A call's result is cut at this size."
    )
    max_responses: PositiveInt = Field(
        default=4096, description="The most responses that a process runs at once."
    )
    max_responses_per_tenant: PositiveInt = Field(
        default=2048, description="The same, for one tenant."
    )
    max_mcp_connections: PositiveInt = Field(
        default=1024, description="The most sessions with HTTP MCP servers that a process keeps."
    )
    max_mcp_connections_per_tenant: PositiveInt = Field(
        default=512, description="The same, for one tenant."
    )
    max_mcp_processes: PositiveInt = Field(
        default=32, description="The most stdio MCP servers that a process runs at once."
    )
    max_mcp_processes_per_tenant: PositiveInt = Field(
        default=24, description="The same, for one tenant."
    )
    max_open_requests: PositiveInt = Field(
        default=16384, description="The most requests, streams and sockets open in a process."
    )
    max_held_bytes: PositiveInt = Field(
        default=704 * 1024 * 1024,
        description="The memory that a process gives to requests and responses.",
    )

    @field_validator("public_url")
    @classmethod
    def _without_last_slash(cls, url: str | None) -> str | None:
        if url and "{" in url:
            raise ValueError("it should be a URL such as https://agents.example")
        return url and url.rstrip("/")

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _one_origin_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_write_them(cls, origins: list[str]) -> list[str]:
        written = [_USUAL_PORT.sub(r"\1\2", each.strip().lower().rstrip("/")) for each in origins]
        if not all(map(_ORIGIN.fullmatch, written)):
            raise ValueError('each is "*", or like https://app.example: no path, and no wildcard')
        return written

    @model_validator(mode="after")
    def _erases_before_it_purges(self) -> Self:
        if self.purge_days and (self.retention_days or math.inf) > self.purge_days:
            raise ValueError("purge_days needs retention_days, and must be at least as long.")
        return self
