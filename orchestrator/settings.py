"""Every setting, with its default. Flags, variables and orchestrator.toml all fill these."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class EngineSettings(_Section):
    """How to call a model. At the top level these apply to every model of `engine`."""

    engine: list[str] = []  # URLs that serve the same models, or "local"
    engine_kind: str | None = None  # detected if left out
    engine_api_key: SecretStr | None = None
    mode: Literal["auto", "raw", "chat"] = "auto"
    format: str | None = None
    tokenizer: str | None = None
    chat_template: Path | None = None
    template_kwargs: dict[str, Any] = {}
    context_length: PositiveInt | None = None
    late_system_messages: Literal["user", "merge"] = "user"
    images: bool | None = None

    @field_validator("engine", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class ModelSettings(EngineSettings):
    engine_model: str | None = None  # the engine's name for it, if that differs


class McpServerSettings(_Section):
    url: str | None = None
    transport: Literal["http", "sse"] = "http"
    headers: dict[str, SecretStr] = {}
    command: str | None = None
    args: list[str] = []
    env: dict[str, SecretStr] = {}
    cwd: Path | None = None
    require_approval: bool | list[str] = False  # whatever a request says; a list names tools
    repeatable: list[str] = []  # tools that are safe to send again after a crash
    tenants: list[str] | None = None  # None: every tenant
    shared: bool = False  # one connection and tool list for all tenants
    forward_context: bool = False  # send the tenant and trace context with each call
    timeout_seconds: PositiveFloat | None = None


class Settings(EngineSettings):
    models: dict[str, ModelSettings] = {}
    mcp_servers: dict[str, McpServerSettings] = {}

    database: str | None = Field(default=None, repr=False)  # None: SQLite in the user's data folder
    secret: SecretStr | None = None
    previous_secrets: list[SecretStr] = []
    api_key: SecretStr | None = None  # seeds the first key
    keep_unstored: bool = False
    retention_days: PositiveFloat | None = None

    host: str = "127.0.0.1"
    port: int = Field(default=8080, ge=0, le=65535)
    workers: PositiveInt = 1
    allow_mcp: list[str] = []
    allow_public_mcp: bool = False
    reasoning_events: Literal["openai", "open-responses"] = "openai"

    max_iterations: int = Field(default=32, ge=1, le=10_000)
    repair_attempts: int = Field(default=0, ge=0, le=100)
    engine_retries: int = Field(default=2, ge=0, le=10)
    max_takeovers: NonNegativeInt = 3

    lease_seconds: PositiveFloat = 15
    keep_alive_seconds: PositiveFloat = 10
    drain_seconds: PositiveFloat = 25
    max_tick_ms: int = Field(default=100, ge=0, le=1000)
    engine_timeout_seconds: PositiveFloat = 600  # of silence from the engine
    tool_timeout_seconds: PositiveFloat = 300
    tool_list_seconds: float = Field(default=60, ge=0)  # how long a tool list is cached

    max_run_seconds: PositiveFloat = 3600
    max_body_bytes: PositiveInt = 32 * 1024 * 1024
    max_nesting: PositiveInt = 100
    max_input_items: PositiveInt = 20_000
    max_tools: PositiveInt = 1024
    max_schema_bytes: PositiveInt = 256 * 1024
    max_result_bytes: PositiveInt = 1024 * 1024
    max_responses: PositiveInt = 4096
    max_responses_per_tenant: PositiveInt = 2048
