"""A Chat Completions request, as its clients write it. They send null for any default."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from orchestrator.core.request import Effort
from orchestrator.core.tools import Schema
from orchestrator.intake.bounds import (
    Metadata,
    Name,
    Positive,
    SamplingOptions,
    StopSequence,
    StopSequences,
    TopLogprobs,
)


class HistoryMessage(Struct):
    """Clients send odd values in all of these, and `history` takes whatever has a plain meaning."""

    role: Any = None
    content: Any = None
    name: Any = None
    refusal: Any = None
    audio: Any = None
    tool_calls: Any = None
    tool_call_id: Any = None
    function_call: Any = None
    tools: list[dict[str, Any]] | None = None
    # Each vendor's name for earlier reasoning.
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    thinking: Any = None
    thinking_blocks: Any = None


class FunctionDefinition(Struct):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class CustomGrammar(Struct):
    syntax: str
    definition: str


class CustomFormat(Struct):
    grammar: CustomGrammar | None = None


class CustomDefinition(Struct):
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class ChatFunction(Struct, tag="function"):
    function: FunctionDefinition


class ChatCustom(Struct, tag="custom"):
    custom: CustomDefinition


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[ChatFunction | ChatCustom]


class AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


ChatChoice = Literal["auto", "none", "required"] | ChatFunction | ChatCustom | AllowedChoice


class NamedSchema(Struct):
    schema: Schema
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class FunctionName(Struct):
    name: Name


class UserLocation(Struct, frozen=True):
    approximate: dict[str, str | None] | None = None


class WebSearchOptions(Struct, frozen=True):
    search_context_size: Literal["low", "medium", "high"] | None = None
    user_location: UserLocation | None = None


class ChatBody(SamplingOptions, frozen=True, kw_only=True):
    messages: Annotated[list[HistoryMessage], Meta(min_length=1)]
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    store: bool | None = None
    tools: list[ChatFunction | ChatCustom] | None = None
    tool_choice: ChatChoice | None = None
    functions: list[FunctionDefinition] | None = None
    function_call: Literal["auto", "none"] | FunctionName | None = None
    parallel_tool_calls: bool | None = None
    max_completion_tokens: Positive | None = None
    max_tokens: Positive | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    echo: bool | None = None
    reasoning_effort: Effort | None = None
    response_format: ResponseFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    web_search_options: WebSearchOptions | None = None
    stop: StopSequence | StopSequences | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    metadata: Metadata | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None
