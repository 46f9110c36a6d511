"""A Messages request, as its clients write it."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from orchestrator.core.request import Effort
from orchestrator.core.tools import Schema
from orchestrator.intake.bounds import Name, Positive, SamplingOptions, StopSequences


class Turn(Struct):
    """Clients send odd values in all of these, and `history` takes whatever has a plain meaning."""

    role: Any = None
    content: Any = None
    clear_at: Any = None
    output_config: Any = None


# A misspelt key in any of the next three would otherwise leave a tool switched on.
class ToolSwitch(Struct, forbid_unknown_fields=True):
    enabled: bool | None = None
    defer_loading: bool | None = None


class ServerTools(Struct, forbid_unknown_fields=True):
    enabled: bool | None = None
    allowed_tools: list[str] | None = None


class McpServer(Struct, forbid_unknown_fields=True):
    name: Name
    type: Literal["url"] = "url"
    url: str | None = None  # left out for a server that the operator has configured
    authorization_token: str | None = None
    tool_configuration: ServerTools | None = None


class MessagesTool(Struct):
    """A client's tool, an `mcp_toolset`, or under any other type one of the vendor's own."""

    type: str | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None
    display_width_px: int | None = None
    display_height_px: int | None = None
    enable_zoom: bool | None = None
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None
    max_uses: Positive | None = None
    user_location: dict[str, str | None] | None = None
    mcp_server_name: str | None = None
    default_config: ToolSwitch | None = None
    configs: dict[str, ToolSwitch] | None = None
    tools: None = None  # a toolset's pinned listing: we always ask the server


class MessagesChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "enabled"
    budget_tokens: Positive | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextEdit(Struct):
    type: str
    keep: Any = None


class ContextEdits(Struct):
    edits: list[ContextEdit] = []


class UserMetadata(Struct):
    user_id: str | None = None


class NamedContainer(Struct, frozen=True):
    id: str | None = None
    skills: list[Any] | None = None


class CountBody(SamplingOptions, frozen=True, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    model: str | None = None
    system: str | list[Any] | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesChoice | None = None
    mcp_servers: list[McpServer] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    context_management: ContextEdits | None = None
    container: str | NamedContainer | None = None


class MessagesBody(CountBody, frozen=True, kw_only=True):
    max_tokens: Positive | None
    stream: bool | None = None
    store: bool | None = None
    stop_sequences: StopSequences | None = None
    metadata: UserMetadata | None = None
