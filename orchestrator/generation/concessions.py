"""What a request can go without, how a refusal names it, and the request without it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Set
from typing import Any, NamedTuple, cast, get_args

from msgspec.structs import replace

from orchestrator.core.request import Effort
from orchestrator.core.tools import Schema
from orchestrator.engine import ChatMessage, ChatRequest, Grammar
from orchestrator.generation.schema_forms import modern, outline, with_modern_schemas, with_outlines
from orchestrator.prompting.effort import SWITCHES

OLD_SCHEMAS = "schemas of older drafts"
_EXACT_TOOLS = "exact schemas of tools"
_SWITCHES = "switches for thinking"
_OF_VARIABLES = "chat_template_kwargs|chat_template is not supported"  # the latter, for Mistral
_EFFORT = "reasoning_effort"
_EFFORTS: tuple[str, ...] = get_args(Effort)
NEVER_NAMED = "(?!)"
_OF_EFFORT = r"reasoning[_. ]effort|effort|think|thinking"
OF_OLD_SCHEMAS = r"invalid.{0,30}schema|schema is invalid|metaschema"
_NO_SUCH_FIELD = re.compile(
    r"not support thinking|extra inputs|(?:unsupported|unknown|unrecogni[sz]ed) (?!value)",
    re.IGNORECASE,
)


class Concession(NamedTuple):
    name: str
    words: str  # a pattern for how a refusal names it. Steps of one ladder share theirs

    def is_named(self, said: str) -> bool:
        return is_named(said, self.words)


def is_named(said: str, words: str) -> bool:
    return re.search(rf"\b(?:{words})\b", said, re.IGNORECASE) is not None


def looser_than(grammar: Grammar) -> list[Schema | None]:
    schema = grammar.json_schema
    assert schema is not None
    steps = [schema, modern(schema), outline(schema), grammar.looser]
    if schema.get("type") == "object" or grammar.looser:
        steps.append({"type": "object"})
    return [*(s for at, s in enumerate(steps) if at and s and s not in steps[:at]), None]


def chat_concessions(request: ChatRequest, said: str) -> Iterator[Concession]:
    tools = request.tools
    if is_named(said, OF_OLD_SCHEMAS) and with_modern_schemas(tools) != tools:
        yield Concession(OLD_SCHEMAS, OF_OLD_SCHEMAS)
    if tools and not request.parallel_tool_calls:
        yield Concession("parallel_tool_calls", "parallel_tool_calls")
    strict = any("strict" in tool["function"] for tool in tools)
    if (strict or request.tool_choice == "required") and with_outlines(tools) != tools:
        yield Concession(_EXACT_TOOLS, NEVER_NAMED)
    if strict:
        yield Concession("strict", "strict")
    if request.forced_tool:
        yield Concession("named tool_choice", "tool_choice")
    if request.tool_choice != "auto":
        yield Concession(f"tool_choice={request.tool_choice}", "tool_choice")
    if request.thinking_budget is not None:
        yield Concession("thinking_token_budget", "thinking_token_budget")
    if any("reasoning_content" in message for message in request.messages):
        yield Concession("earlier reasoning", r"reasoning_content|'reasoning'\B")
    if request.template_kwargs and request.template_kwargs.keys() <= SWITCHES:
        yield Concession(_SWITCHES, _OF_VARIABLES)
    effort = request.reasoning_effort
    if effort:
        if not _NO_SUCH_FIELD.search(said):
            yield Concession(f"{_EFFORT}={effort}", _OF_EFFORT)
        yield Concession(_EFFORT, _OF_EFFORT)


def chat_without(request: ChatRequest, without: Set[str]) -> ChatRequest:
    tools = request.tools
    if OLD_SCHEMAS in without:
        tools = with_modern_schemas(tools)
    if _EXACT_TOOLS in without:
        tools = with_outlines(tools)
    if "strict" in without:
        tools = [tool | {"function": _but(tool["function"], "strict")} for tool in tools]
    forced = request.forced_tool
    if forced and "named tool_choice" in without:
        tools = [tool for tool in tools if tool["function"]["name"] == forced]
        forced = None
    choice = request.tool_choice
    if not forced and f"tool_choice={choice}" in without:
        choice = "auto"
    messages = request.messages
    if "earlier reasoning" in without:
        messages = [cast(ChatMessage, _but(each, "reasoning_content")) for each in messages]
    variables = request.template_kwargs
    if _SWITCHES in without and variables.keys() <= SWITCHES:
        variables = {}
    return replace(
        request,
        messages=messages,
        template_kwargs=variables,
        tools=tools,
        forced_tool=forced,
        tool_choice=choice,
        parallel_tool_calls=request.parallel_tool_calls or "parallel_tool_calls" in without,
        thinking_budget=None if "thinking_token_budget" in without else request.thinking_budget,
        reasoning_effort=_nearest_effort(request.reasoning_effort, without),
    )


def _but(fields: Any, name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def _nearest_effort(wanted: str | None, without: Set[str]) -> str | None:
    """Of two that are as near, the higher, unless that is the highest. Never down to none."""
    if wanted is None or _EFFORT in without:
        return None
    if f"{_EFFORT}={wanted}" not in without:
        return wanted
    at = _EFFORTS.index(wanted) if wanted in _EFFORTS else 0

    def distance(level: str) -> tuple[int, bool, int]:
        step = _EFFORTS.index(level) - at
        return abs(step), level == "max", -step

    taken = [level for level in _EFFORTS[1:] if f"{_EFFORT}={level}" not in without]
    return min(taken, key=distance, default=None)
