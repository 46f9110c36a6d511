"""The settings of an MCP server."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    SecretStr,
    field_validator,
    model_validator,
)

from orchestrator.settings.section import Section, Url


class OAuthSettings(Section):
    grant: Literal["authorization_code", "client_credentials"] = Field(
        default="authorization_code",
        description="Each user signs in, or the orchestrator gets a token for itself.",
    )
    issuer: Url | None = Field(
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
    redirect_uri: Url | None = Field(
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


class McpServerSettings(Section):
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
