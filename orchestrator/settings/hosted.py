"""The settings of the hosted tools."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from orchestrator.settings.section import Name, Section, Url


class WebSearchSettings(Section):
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


class FileSearchSettings(Section):
    embeddings: Url | None = Field(
        default=None, description="A server with /v1/embeddings, to search by meaning too."
    )
    embeddings_model: Name | None = Field(
        default=None, description="Its model, if it has more than one."
    )
    embeddings_api_key: SecretStr | None = Field(
        default=None, description="The key that it asks for."
    )


class CodeSettings(Section):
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
