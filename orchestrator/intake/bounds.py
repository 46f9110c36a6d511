"""The bounds on a request's values. The stored types hold none, so they read whatever was stored.

Admission holds every order to these, whichever way it came. An API whose fields have other names
also uses them in its own types, so that its errors have those names. The limits that an operator
sets are in `checks`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, ValidationError

from orchestrator.core.items import AdditionalTools, Item, ToolSearchOutput, has_any
from orchestrator.core.problems import Problem
from orchestrator.core.request import ContextManagement, ReasoningOptions, Request
from orchestrator.core.tools import (
    ApprovalFilters,
    CustomTool,
    DomainFilters,
    FileSearchTool,
    FunctionTool,
    McpTool,
    NamespaceTool,
    ToolFilter,
    ToolSpec,
    WebSearchTool,
)
from orchestrator.files.filters import Filter
from orchestrator.files.options import Ranking, ResultCount
from orchestrator.intake.conversion import convert

_LONGEST_NAME = 256

Name = Annotated[str, Meta(min_length=1, max_length=_LONGEST_NAME, pattern=r"^[^\x00-\x1f]+\Z")]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]
StopSequence = Annotated[str, Meta(min_length=1, max_length=256)]
StopSequences = Annotated[list[StopSequence], Meta(max_length=16)]


class SamplingOptions(Struct, frozen=True, kw_only=True):
    """Every API takes these, under the same names."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=10)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SamplingOptions.__struct_fields__}


class RequestBounds(SamplingOptions, frozen=True, kw_only=True):
    max_tool_calls: Positive | None
    max_output_tokens: Positive | None
    max_total_tokens: Positive | None
    stop: StopSequences
    top_logprobs: TopLogprobs | None
    metadata: Metadata


class _ReasoningBounds(Struct):
    budget_tokens: Positive | None


class _CompactionBounds(Struct):
    compact_threshold: Positive | None


class _ToolBounds(Struct):
    name: Name


class _ServerBounds(Struct):
    server_label: Name


class _DomainBounds(Struct):
    allowed_domains: Annotated[list[str], Meta(max_length=256)] | None
    blocked_domains: Annotated[list[str], Meta(max_length=256)] | None


class _WebSearchBounds(Struct):
    max_uses: Positive | None
    user_location: dict[str, Annotated[str, Meta(max_length=256)] | None] | None


class _FileSearchBounds(Struct):
    max_num_results: ResultCount | None
    filters: Filter | None
    ranking_options: Ranking | None


# For each stored type, those of its fields that are bounded. Only they are read a second time.
BOUNDS: dict[type, type[Struct]] = {
    Request: RequestBounds,
    ReasoningOptions: _ReasoningBounds,
    ContextManagement: _CompactionBounds,
    FunctionTool: _ToolBounds,
    CustomTool: _ToolBounds,
    NamespaceTool: _ToolBounds,
    McpTool: _ServerBounds,
    FileSearchTool: _FileSearchBounds,
    WebSearchTool: _WebSearchBounds,
    DomainFilters: _DomainBounds,
}
# These take no unknown field: a misspelt key in a filter would otherwise match every tool.
CLOSED = (ToolFilter, ApprovalFilters, DomainFilters)
_NO_REASONING = ReasoningOptions()
_WITH_TOOLS = (AdditionalTools, ToolSearchOutput)


def check_bounds(request: Request) -> None:
    _check(request, "")
    if request.reasoning != _NO_REASONING:
        _check(request.reasoning, "reasoning")
    for index, management in enumerate(request.context_management):
        _check(management, f"context_management[{index}]")
    if declares_tools(request):
        for tool, at in declared_tools(request.tools, request.input):
            _check(tool, at)
            if type(tool) is WebSearchTool and tool.filters:
                _check(tool.filters, f"{at}.filters")


def check_item_bounds(items: Sequence[Item], at: str) -> None:
    for tool, place in declared_tools([], items, at):
        _check(tool, place)


def check_label(label: object) -> None:
    """For a label that a program or a config gives, before there is a request to refuse."""
    try:
        msgspec.convert(label, Name).encode()
    except (ValidationError, UnicodeError):
        raise Problem(
            f"{label!r:.80} cannot be an MCP server's label. Use text of 1 to {_LONGEST_NAME} "
            "characters, with no control character such as a newline."
        ) from None


def check_filter_keys(tool: dict[str, Any], at: str) -> None:
    """It takes a tool's JSON, since converting that drops unknown keys."""
    _check_keys(tool.get("filters"), DomainFilters, f"{at}.filters")
    _check_keys(tool.get("allowed_tools"), ToolFilter, f"{at}.allowed_tools")
    rule = tool.get("require_approval")
    _check_keys(rule, ApprovalFilters, f"{at}.require_approval")
    if isinstance(rule, dict):
        for when, chosen in rule.items():
            _check_keys(chosen, ToolFilter, f"{at}.require_approval.{when}")


def declares_tools(request: Request) -> bool:
    return bool(request.tools) or has_any(request.input, *_WITH_TOOLS)


def declared_tools(
    tools: Sequence[ToolSpec], items: Sequence[Item], items_at: str = "input"
) -> Iterator[tuple[ToolSpec, str]]:
    """Each tool with its place, also those in items and in namespaces."""
    lists: list[tuple[Sequence[ToolSpec], str]] = [(tools, "tools")]
    if has_any(items, *_WITH_TOOLS):
        for index, item in enumerate(items):
            if isinstance(item, _WITH_TOOLS):
                lists.append((item.tools, f"{items_at}[{index}].tools"))
    for listed, path in lists:
        for index, tool in enumerate(listed):
            yield tool, f"{path}[{index}]"
            if isinstance(tool, NamespaceTool):
                lists.append((tool.tools, f"{path}[{index}].tools"))


def _check(value: Struct, at: str) -> None:
    bounds = BOUNDS.get(type(value))
    if bounds:
        convert(value, bounds, at, from_attributes=True)


def _check_keys(given: object, kind: type[Struct], at: str) -> None:
    if isinstance(given, dict):
        for key in given:
            if key not in kind.__struct_fields__:
                why = f"Object contains unknown field `{key}`"
                raise Problem(f"Invalid {at!r}: {why[:300]}.", param=at)
