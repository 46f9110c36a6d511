"""The hosted tools, as an agent is given them. They run where its loop does."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from os import PathLike
from typing import Any, Literal

from orchestrator.core.problems import Problem
from orchestrator.core.tools import (
    CodeInterpreterTool,
    FileSearchTool,
    HostedToolSpec,
    WebSearchTool,
)
from orchestrator.files.own_files import OwnFiles
from orchestrator.intake.conversion import convert
from orchestrator.settings import Settings

_CONFIGURED = ("web_search", "file_search", "code_interpreter")


class Hosted:
    spec: HostedToolSpec

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class WebSearch(Hosted):
    """Searches the web and opens what it finds, through the `web_search` setting."""

    def __init__(
        self,
        *,
        allowed_domains: Iterable[str] | None = None,
        blocked_domains: Iterable[str] | None = None,
        max_uses: int | None = None,
        context_size: Literal["low", "medium", "high"] | None = None,
        location: Mapping[str, str] | None = None,
    ) -> None:
        filters = {
            "allowed_domains": _listed(allowed_domains),
            "blocked_domains": _listed(blocked_domains),
        }
        if filters["allowed_domains"] == []:
            raise Problem("allowed_domains is empty. Name a domain, or leave it out to allow all.")
        fields = {
            "filters": filters if any(filters.values()) else None,
            "max_uses": max_uses,
            "search_context_size": context_size,
            "user_location": location and {"type": "approximate", **location},
        }
        self.spec = convert(fields, WebSearchTool, "WebSearch")


class FileSearch(Hosted):
    """Searches `files`, which are files and folders on this machine, or else vector stores."""

    def __init__(
        self,
        vector_store_ids: str | Iterable[str] | None = None,
        *,
        files: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
        max_results: int | None = None,
        filters: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(vector_store_ids, PathLike) or (vector_store_ids is None) == (files is None):
            raise Problem('Give FileSearch either files=["PATH"], or the ids of vector stores.')
        if files is not None and filters:
            raise Problem("filters choose by attributes, which only a vector store's files have.")
        self.files = OwnFiles([files] if isinstance(files, str | PathLike) else files)
        fields = {
            "vector_store_ids": _listed(self.files.name or vector_store_ids),
            "max_num_results": max_results,
            "filters": filters and dict(filters),
        }
        self.spec = convert(fields, FileSearchTool, "FileSearch")


class CodeInterpreter(Hosted):
    """Runs the model's Python in a sandbox. Its variables last for the session."""

    def __init__(self, *, file_ids: str | Iterable[str] | None = None) -> None:
        container = {"type": "auto", "file_ids": _listed(file_ids)}
        self.spec = convert({"container": container}, CodeInterpreterTool, "CodeInterpreter")


def sections_of(settings: Settings) -> dict[str, Any]:
    """The hosted tools' settings that are not the defaults."""
    sections = {kind: getattr(settings, kind) for kind in _CONFIGURED}
    fields = Settings.model_fields
    return {
        kind: section
        for kind, section in sections.items()
        if section != fields[kind].get_default(call_default_factory=True)
    }


def with_sections(
    settings: Settings, other: Settings, kinds: Container[str] = _CONFIGURED
) -> Settings:
    """With those of `other` for these tools, and their MCP servers, where it has none itself."""
    own = sections_of(settings)
    taken = {kind: each for kind, each in sections_of(other).items() if kind in kinds}
    taken = {kind: each for kind, each in taken.items() if kind not in own}
    labels = [getattr(each, "server", None) for each in taken.values()]
    servers = {label: each for label, each in other.mcp_servers.items() if label in labels}
    return settings.model_copy(update={**taken, "mcp_servers": servers | settings.mcp_servers})


def _listed(given: str | Iterable[str] | None) -> list[str] | None:
    if given is None:
        return None
    return [given] if isinstance(given, str) else list(given)
