"""Tools as a request declares them, in the shape of the Responses API."""

from __future__ import annotations

from typing import Any, ClassVar, Final, Literal

from msgspec import Struct

Schema = dict[str, Any]
ActionKind = Literal["shell", "local_shell", "apply_patch", "computer", "computer_use_preview"]
HostedKind = Literal["web_search", "file_search", "code_interpreter", "tool_search"]
ToolType = Literal["function", "custom", "mcp", "namespace", ActionKind, HostedKind]
TOOL_SEARCH: Final = "tool_search"
OPEN_PAGE = "open_page"  # web search's second function. Every other is named as its hosted tool


class _Tool(Struct, tag_field="type", frozen=True, kw_only=True, omit_defaults=True):
    pass


class FunctionTool(_Tool, tag="function", frozen=True, kw_only=True, omit_defaults=False):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    defer_loading: bool = False


class CustomTool(_Tool, tag="custom", frozen=True, kw_only=True):
    name: str
    description: str | None = None
    format: dict[str, str] | None = None
    defer_loading: bool = False


class NamespaceTool(_Tool, tag="namespace", frozen=True, kw_only=True, omit_defaults=False):
    name: str
    description: str = ""
    tools: list[FunctionTool | CustomTool]


class ToolSearchTool(_Tool, tag="tool_search", frozen=True, kw_only=True):
    execution: Literal["client"]
    description: str | None = None
    parameters: Schema | None = None


class Skill(Struct, frozen=True):
    name: str
    description: str
    path: str


class LocalEnvironment(Struct, frozen=True, omit_defaults=True):
    type: Literal["local"]
    skills: list[Skill] = []


class ActionTool(_Tool, frozen=True, kw_only=True):
    """One that the client runs, and declares by its type alone. See `actions`."""

    kind: ClassVar[ActionKind]
    name: ClassVar[str]


class ShellTool(ActionTool, tag="shell", frozen=True, kw_only=True):
    kind = "shell"
    name = "shell"
    environment: LocalEnvironment | None = None


class LocalShellTool(ActionTool, tag="local_shell", frozen=True, kw_only=True):
    kind = "local_shell"
    name = "local_shell"


class ApplyPatchTool(ActionTool, tag="apply_patch", frozen=True, kw_only=True):
    kind = "apply_patch"
    name = "apply_patch"


class ComputerTool(ActionTool, tag="computer", frozen=True, kw_only=True):
    kind = "computer"
    name = "computer"


class ComputerPreviewTool(ActionTool, tag="computer_use_preview", frozen=True, kw_only=True):
    kind = "computer_use_preview"
    name = "computer"
    display_width: int
    display_height: int
    environment: str


class ToolFilter(Struct, frozen=True, omit_defaults=True):
    tool_names: list[str] | None = None
    read_only: bool | None = None

    def matches(self, tool: ListedTool) -> bool:
        named = self.tool_names is None or tool.name in self.tool_names
        return named and self.read_only in (None, tool.read_only)


class ApprovalFilters(Struct, frozen=True, omit_defaults=True):
    always: ToolFilter | None = None
    never: ToolFilter | None = None


class McpTool(_Tool, tag="mcp", frozen=True, kw_only=True):
    """A server: by `server_url`, or by its label alone if the operator has configured it."""

    server_label: str
    server_url: str | None = None
    server_description: str | None = None
    headers: dict[str, str] | None = None
    authorization: str | None = None
    allowed_tools: list[str] | ToolFilter | None = None
    blocked_tools: list[str] = []
    require_approval: Literal["always", "never"] | ApprovalFilters | None = None
    defer_loading: bool = False
    defer_exceptions: list[str] = []  # the tools of which the opposite holds

    def allows(self, tool: ListedTool) -> bool:
        if tool.name in self.blocked_tools:
            return False
        if isinstance(self.allowed_tools, ToolFilter):
            return self.allowed_tools.matches(tool)
        return self.allowed_tools is None or tool.name in self.allowed_tools

    def needs_approval(self, tool: ListedTool) -> bool:
        rule = self.require_approval
        if not isinstance(rule, ApprovalFilters):
            return rule != "never"
        if rule.always and rule.always.matches(tool):
            return True
        # An empty `never` filter exempts nothing.
        return not (rule.never and rule.never != ToolFilter() and rule.never.matches(tool))


class HostedTool(_Tool, frozen=True, kw_only=True):
    """One that this server runs itself. Its kind is also its provider's label and display."""

    kind: ClassVar[HostedKind]


class DomainFilters(Struct, frozen=True, omit_defaults=True):
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None


class WebSearchTool(HostedTool, tag="web_search", frozen=True, kw_only=True):
    kind = "web_search"
    filters: DomainFilters | None = None
    search_context_size: Literal["low", "medium", "high"] | None = None
    user_location: dict[str, str | None] | None = None
    external_web_access: bool | None = None
    max_uses: int | None = None


class FileSearchTool(HostedTool, tag="file_search", frozen=True, kw_only=True):
    kind = "file_search"
    vector_store_ids: list[str]
    max_num_results: int | None = None
    filters: dict[str, Any] | None = None
    ranking_options: dict[str, Any] | None = None


class AutoContainer(Struct, tag_field="type", tag="auto", frozen=True, omit_defaults=True):
    file_ids: list[str] | None = None
    memory_limit: Literal["1g", "4g", "16g", "64g"] | None = None
    network_policy: dict[str, Any] | None = None
    # These two are for Messages, which names a container and files side by side.
    id: str | None = None
    earlier_file_ids: list[str] | None = None  # of its history, which may have been deleted since


class CodeInterpreterTool(
    HostedTool, tag="code_interpreter", frozen=True, kw_only=True, omit_defaults=False
):
    kind = "code_interpreter"
    container: str | AutoContainer = AutoContainer()


class HostedToolSearch(HostedTool, tag="hosted_tool_search", frozen=True, kw_only=True):
    """With it, tools that say `defer_loading` are not offered until it has found them."""

    kind = "tool_search"
    name: str | None = None  # by which the caller's API shows its calls


ClientToolSpec = (
    FunctionTool
    | CustomTool
    | NamespaceTool
    | ToolSearchTool
    | ShellTool
    | LocalShellTool
    | ApplyPatchTool
    | ComputerTool
    | ComputerPreviewTool
)
HostedToolSpec = WebSearchTool | FileSearchTool | CodeInterpreterTool | HostedToolSearch
ServerToolSpec = McpTool | HostedToolSpec
ToolSpec = ClientToolSpec | ServerToolSpec


def label_of(tool: ServerToolSpec) -> str:
    """Of the provider that runs it."""
    return tool.server_label if isinstance(tool, McpTool) else tool.kind


class ToolToggle(Struct, frozen=True, omit_defaults=True):
    """Withdraws or restores the tools that it names as a `tool_choice` would. No type means all."""

    enabled: bool
    type: ToolType | None = None
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None


class ListedTool(Struct, frozen=True, omit_defaults=True):
    """A tool as its server lists it, with what the operator and the request say about it."""

    name: str
    input_schema: Schema
    description: str | None = None
    read_only: bool = False
    needs_approval: bool = False
    repeatable: bool = False  # the operator's word that it is safe to send again after a crash
    resumable: bool = False  # its provider can take up a call that was interrupted
    by_client: bool = False  # it runs in a remote client, whose word its results are
    offered_as: str | None = None  # where some engine or format of calls cannot take its name
    shared_as: str | None = None  # the same, for its name with the server's label in front
    dormant: bool = False  # it is not offered yet: see `calls/links.py`
    server_instructions: str | None = None  # for all of its server's tools. The first has them
    deferred: bool = False
    container_id: str | None = None  # where its code runs, which each call's item says
