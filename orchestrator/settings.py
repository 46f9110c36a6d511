"""Every setting, with its default. Flags, variables and orchestrator.toml all fill these."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from orchestrator.core.request import Effort
from orchestrator.core.trust import Trust

_Name = Annotated[str, Field(min_length=1, max_length=256)]
Task = Literal["generate", "embed", "rerank"]
_Url = Annotated[str, Field(pattern=r"^https?://[^/\s@?#{]+(/[^\s?#]*)?$")]
_Quota = PositiveInt | Literal["unlimited"] | None

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OUR_HEADERS = re.compile(
    "content-(length|encoding)|(transfer|accept)-encoding|connection|upgrade|expect|te|proxy-.*"
)
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?")
_USUAL_PORT = re.compile(r"^(?:(http://.*):80|(https://.*):443)$")
_OUR_FIELDS = ("model", "messages", "prompt", "stream", "tools", "tool_choice", "n")


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        defer_build=True,
        allow_inf_nan=False,
    )


class EngineSettings(_Section):
    """How to call a model. At the top level these apply to every model of `engine`."""

    engine: list[str] = Field(
        default=[],
        description="An engine's URL, or `local` for a small built-in one. Repeat it for replicas.",
    )
    engine_kind: str | None = Field(
        default=None,
        description="vllm, sglang, trtllm, dynamo, llamacpp, ollama or generic. Else detected.",
    )
    engine_api_key: SecretStr | None = Field(
        default=None, description="The key that the engine asks for."
    )
    engine_headers: dict[str, SecretStr] = Field(
        default={}, description="Headers for every request to the engine. They are kept secret."
    )
    engine_body: dict[str, Any] = Field(
        default={}, repr=False, description="Further fields for every request to generate."
    )
    engine_ca_file: Path | None = Field(
        default=None, description="A PEM file of authorities to trust, besides the system's."
    )
    mode: Literal["auto", "raw", "chat"] = Field(
        default="auto",
        description="raw: we render the prompt and parse the output. chat: the engine does.",
    )
    format: str | None = Field(
        default=None,
        description="The model's notation for reasoning and calls. Recognised if left out.",
    )
    tokenizer: str | None = Field(
        default=None,
        description="The model's folder or hub id, for its tokenizer and chat template.",
    )
    chat_template: Path | None = Field(
        default=None, description="A Jinja chat template, to use instead of the model's own."
    )
    template_kwargs: dict[str, Any] = Field(
        default={}, description="Extra variables for the chat template."
    )
    context_length: PositiveInt | None = Field(
        default=None, description="The model's context in tokens. The engine is asked if left out."
    )
    late_system_messages: Literal["user", "merge"] = Field(
        default="user", description="Where a late system message goes if the template refuses it."
    )
    images: bool | None = Field(
        default=None, description="Whether the model takes images. Detected if left out."
    )
    trust_callers_with: list[Trust] = Field(
        default=[], description="What requests may send although it is not safe with strangers."
    )

    @field_validator("engine", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("engine_headers", mode="before")
    @classmethod
    def _numbers_as_text(cls, headers: Any) -> Any:
        if not isinstance(headers, dict):
            return headers
        return {
            name: json.dumps(value) if isinstance(value, int | float) else value
            for name, value in headers.items()
        }

    @field_validator("engine_headers")
    @classmethod
    def _sendable(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name):  # not quoted: it may be a whole header line
                raise ValueError("a header's name cannot have spaces, colons or the like")
            if _OUR_HEADERS.fullmatch(name.lower()):
                raise ValueError(f"{name} belongs to the connection. Leave it out")
            if not value.get_secret_value().strip().isprintable():
                raise ValueError(f"the value of {name} has a control character in it")
        return headers

    @field_validator("engine_body")
    @classmethod
    def _only_further_fields(cls, body: dict[str, Any]) -> dict[str, Any]:
        for name in _OUR_FIELDS:
            if name in body:
                raise ValueError(f"{name} is for the orchestrator to set. Leave it out")
        try:
            json.dumps(body, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("it has a value that JSON cannot hold") from None
        return body


class RequestDefaults(_Section):
    """Within the bounds that a request's own values have."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, gt=0, le=10)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: list[_Name] | None = Field(default=None, max_length=16)
    max_output_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    max_tool_calls: int | None = Field(default=None, ge=1, lt=2**31)
    reasoning_effort: Effort | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_any_apis_words(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        ours: dict[str, Any] = {}
        for written, value in values.items():
            name = written
            if name in ("max_tokens", "max_completion_tokens"):
                name = "max_output_tokens"
            elif name == "reasoning" and isinstance(value, dict) and list(value) == ["effort"]:
                name = "reasoning_effort"
                value = value["effort"]
            elif name == "stop" and isinstance(value, str):
                value = [value]
            if name in ours:
                raise ValueError(f"{name} is given twice, once as {written}")
            if name not in cls.model_fields:
                close = get_close_matches(str(name), cls.model_fields, 1) or cls.model_fields
                raise ValueError(f"{name} cannot have a default. Use {', '.join(close)}")
            ours[name] = value
        return ours


class ModelSettings(EngineSettings):
    task: Task = Field(
        default="generate", description="What the model is for: generate, embed or rerank."
    )
    engine_model: str | None = Field(
        default=None, description="The engine's name for the model, if that differs."
    )
    aliases: list[_Name] = Field(
        default=[], description="Other names that requests may use. `*` stands for any text."
    )
    fallback: list[_Name] = Field(
        default=[], description="Models that answer, in order, while it is down or overloaded."
    )
    defaults: RequestDefaults | None = Field(
        default=None, description="Values for what a request leaves out."
    )

    @field_validator("aliases", "fallback", mode="before")
    @classmethod
    def _one_name_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _embeds_alone(self) -> Self:
        if self.task == "embed" and self.fallback:
            raise ValueError(
                "another model's embeddings would not match its own. "
                "Leave out fallback, and list replicas in engine"
            )
        return self


class OAuthSettings(_Section):
    grant: Literal["authorization_code", "client_credentials"] = Field(
        default="authorization_code",
        description="Each user signs in, or the orchestrator gets a token for itself.",
    )
    issuer: _Url | None = Field(
        default=None, description="Who issues the tokens. The server is asked if left out."
    )
    client_id: str | None = Field(
        default=None, description="A client that you registered there. Else one is registered."
    )
    client_secret: SecretStr | None = Field(default=None, description="That client's secret.")
    client_metadata_url: str | None = Field(
        default=None,
        pattern=r"^https://[^/\s@#]+/[^\s#]+$",
        description="A client metadata document of yours, for issuers that take one.",
    )
    scopes: list[Annotated[str, Field(pattern=r"^[!#-\[\]-~]+$")]] | None = Field(
        default=None, description="What to ask for, in place of what the server suggests."
    )
    redirect_uri: _Url | None = Field(
        default=None, description="A page of your application that finishes sign-ins."
    )
    callback_port: int = Field(
        default=0, ge=0, le=65535, description="Without `public_url`: the port on loopback."
    )
    allow_http: bool = Field(
        default=False, description="Send tokens over plain http beyond this machine."
    )

    @field_validator("scopes", mode="before")
    @classmethod
    def _as_oauth_writes_them(cls, value: Any) -> Any:
        return value.split() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.grant == "client_credentials" and not (self.client_id and self.client_secret):
            raise ValueError("client_credentials needs issuer, client_id and client_secret")
        if self.client_secret and not self.client_id:
            raise ValueError("client_secret needs its client_id")
        if self.client_id and not self.issuer:
            raise ValueError("client_id needs the issuer that it is registered with")
        rest = (self.redirect_uri or "").replace("{issuer_hash}", "")
        if "{" in rest or (rest == self.redirect_uri and not self.issuer):
            raise ValueError("redirect_uri needs issuer, or {issuer_hash} in its path")
        return self


class McpServerSettings(_Section):
    url: str | None = Field(
        default=None, repr=False, description="The server's URL. Give this or `command`."
    )
    transport: Literal["http", "sse"] = Field(
        default="http", description="Streamable HTTP, or the older SSE."
    )
    protocol: Literal["auto", "2025-11-25", "2026-07-28"] = Field(
        default="auto",
        description="The revision of MCP. 2025-11-25 has sessions, and covers earlier ones too.",
    )
    headers: dict[str, SecretStr] = Field(
        default={}, description="Headers for every request to `url`."
    )
    oauth: OAuthSettings | None = Field(
        default=None, description="Get its tokens by OAuth: true, or a table."
    )
    command: str | None = Field(
        default=None, description="A program that speaks MCP on its standard input and output."
    )
    args: list[str] = Field(default=[], repr=False, description="The command's arguments.")
    env: dict[str, SecretStr] = Field(
        default={}, description="Variables for the command, besides PATH, HOME and a few like them."
    )
    cwd: Path | None = Field(default=None, description="The folder that the command runs in.")
    allowed_tools: list[str] | None = Field(
        default=None, description="The only tools that are offered. `*` stands for any text."
    )
    blocked_tools: list[str] = Field(default=[], description="Tools that are never offered.")
    require_approval: bool | list[str] = Field(
        default=False,
        description="Ask first, whatever a request says: true, or the names of tools.",
    )
    repeatable: list[str] = Field(
        default=[], description="Tools that are safe to send again after a crash."
    )
    tenants: list[str] | None = Field(
        default=None, description="The tenants that may use it. All, if left out."
    )
    scope: Literal["session", "user", "tenant"] = Field(
        default="session", description="Who shares a process or an HTTP session, and its state."
    )
    shared: bool = Field(
        default=False,
        description="Treat all tenants as one. Unless `scope` is set, they share its state too.",
    )
    forward_context: bool = Field(
        default=False, description="Send the tenant and trace context with each call."
    )
    timeout_seconds: PositiveFloat | None = Field(
        default=None, description="This server's own `tool_timeout_seconds`."
    )
    max_call_seconds: PositiveFloat | None = Field(
        default=None, description="How far progress can extend a call. Ten timeouts, if left out."
    )
    use_instructions: bool = Field(
        default=True, description="Add the server's own instructions to the system prompt."
    )

    @field_validator("oauth", mode="before")
    @classmethod
    def _true_or_a_table(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        if self.oauth and not self.url:
            raise ValueError("oauth is for a server with a url")
        if self.oauth and "authorization" in map(str.lower, self.headers):
            raise ValueError("give oauth or an Authorization header, not both")
        return self

    @model_validator(mode="before")
    @classmethod
    def _shared_widens_scope(cls, values: Any) -> Any:
        is_shared = isinstance(values, dict) and values.get("shared") is True
        return {"scope": "tenant"} | values if is_shared else values


class QuotaLimits(_Section):
    rpm: _Quota = Field(default=None, description="Requests in any minute.")
    tpm: _Quota = Field(default=None, description="Input and output tokens in any minute.")
    tokens_per_day: _Quota = Field(default=None, description="The same, from midnight UTC.")

    @field_validator("rpm", "tpm", "tokens_per_day", mode="wrap")
    @classmethod
    def _number_or_unlimited(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        with suppress(ValueError):
            if not isinstance(value, bool):
                return validate(value)
        raise ValueError('it must be a whole number above 0, or "unlimited"')


class TenantQuotas(QuotaLimits):
    key: QuotaLimits | None = Field(default=None, description="For each of this tenant's keys.")
    user: QuotaLimits | None = Field(default=None, description="For each of its users.")
    users: dict[str, QuotaLimits] = Field(default={}, description="For its users, by name.")


class QuotaSettings(_Section):
    tenant: QuotaLimits | None = Field(default=None, description="For each tenant.")
    key: QuotaLimits | None = Field(default=None, description="For each key.")
    user: QuotaLimits | None = Field(default=None, description="For each user.")
    tenants: dict[str, TenantQuotas] = Field(default={}, description="For tenants, by name.")


class OidcSettings(_Section):
    issuer: str = Field(description="The issuer's URL, as in its tokens' `iss`.")
    audience: list[_Name] = Field(min_length=1, description="What a token's `aud` must name.")
    tenant_claim: _Name | None = Field(
        default=None, description="The claim that names the tenant. Else it is `default`."
    )
    user_claim: _Name = Field(default="sub", description="The claim that names the user.")
    ca_file: Path | None = Field(
        default=None, description="A PEM file of authorities to trust, besides the system's."
    )

    @field_validator("issuer")
    @classmethod
    def _is_an_issuers_url(cls, url: str) -> str:
        if not re.fullmatch(r"https?://[^/\s@?#]+[^\s?#]*", url):
            raise ValueError("it should be a URL such as https://login.example")
        return url.removesuffix("/.well-known/openid-configuration")

    @field_validator("audience", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class WebSearchSettings(_Section):
    searxng: str | None = Field(
        default=None, repr=False, description="A SearXNG's URL. Give this, or `server` and `tool`."
    )
    server: str | None = Field(default=None, description="The label of a configured MCP server.")
    tool: str | None = Field(default=None, description="That server's tool that searches.")
    open_pages: bool = Field(
        default=True, description="Let the model read a page that a search or the user has named."
    )

    @field_validator("searxng")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        with suppress(ValueError):  # as for a port that is no number
            parts = urlsplit(url or "")
            if url is None or (
                parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            ):
                return url
        raise ValueError("it should be a URL such as http://search.internal:8080")

    @model_validator(mode="after")
    def _has_one_back_end(self) -> Self:
        if bool(self.searxng) == bool(self.server) or bool(self.server) != bool(self.tool):
            raise ValueError("give either searxng, or both server and tool")
        return self


class FileSearchSettings(_Section):
    embeddings: _Url | None = Field(
        default=None, description="A server with /v1/embeddings, to search by meaning too."
    )
    embeddings_model: _Name | None = Field(
        default=None, description="Its model, if it has more than one."
    )
    embeddings_api_key: SecretStr | None = Field(
        default=None, description="The key that it asks for."
    )


class CodeSettings(_Section):
    sandbox: Literal["monty", "bubblewrap", "off"] = Field(
        default="monty", description="Where code runs, unless `server` is given."
    )
    python: Path | None = Field(
        default=None, description="For bubblewrap: the Python to run. Else the server's own."
    )
    server: str | None = Field(default=None, description="The label of a configured MCP server.")
    tool: str | None = Field(default=None, description="That server's tool that runs Python.")
    timeout_seconds: PositiveFloat = Field(
        default=60, le=86_400, description="The longest that one call may run."
    )
    memory_mb: int = Field(default=1024, ge=64, le=2**24, description="A sandbox's memory.")
    disk_mb: int = Field(
        default=128, ge=1, le=2**24, description="Its files, which are in memory besides."
    )
    idle_seconds: PositiveFloat = Field(
        default=1200, description="How long an unused sandbox and unstored variables are kept."
    )
    max_sandboxes: PositiveInt = Field(default=16, description="The most that a process keeps.")
    max_sandboxes_per_tenant: PositiveInt = Field(default=8, description="The same, for a tenant.")

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if bool(self.server) != bool(self.tool):
            raise ValueError("give both server and tool")
        unused = self.model_dump(exclude_defaults=True, exclude={"server", "tool"})
        if self.server and unused:
            raise ValueError(f"{min(unused)} does not apply to an MCP server; leave it out")
        if self.python and self.sandbox != "bubblewrap":
            raise ValueError('python is only for sandbox = "bubblewrap"')
        return self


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
    public_url: _Url | None = Field(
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
