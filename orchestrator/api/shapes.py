"""The shapes of replies, for the OpenAPI document. A test holds real replies to them."""

from typing import Any, Literal, NotRequired, TypedDict

from orchestrator.core.events import EndedBy, FinalStatus
from orchestrator.core.items import Item, Logprob
from orchestrator.core.request import ReasoningOptions, TextOptions, ToolChoice
from orchestrator.core.tools import ToolSpec

Counts = dict[str, int]


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: Counts
    output_tokens: int
    output_tokens_details: Counts
    total_tokens: int


class Cause(TypedDict):
    code: str
    message: str


class ResponseObject(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: FinalStatus | Literal["queued", "in_progress"]
    ended_by: EndedBy | None
    error: Cause | None
    incomplete_details: dict[str, str] | None
    model: str
    output: list[Item]
    usage: ResponseUsage | None
    previous_response_id: str | None
    conversation: dict[str, str] | None
    instructions: str | None
    tools: list[ToolSpec]
    tool_choice: Literal["auto", "none", "required"] | ToolChoice
    parallel_tool_calls: bool
    max_output_tokens: int | None
    max_tool_calls: int | None
    reasoning: ReasoningOptions
    text: TextOptions
    truncation: Literal["disabled", "auto"]
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    store: bool
    background: bool
    service_tier: str
    metadata: dict[str, str]
    safety_identifier: str | None
    prompt_cache_key: str | None
    user: str | None


class CompactedResponse(TypedDict):
    id: str
    object: Literal["response.compaction"]
    created_at: int
    output: list[Item]
    usage: ResponseUsage


class ConversationObject(TypedDict):
    id: str
    object: Literal["conversation"]
    created_at: int
    metadata: dict[str, str]


class _Page(TypedDict):
    object: Literal["list"]
    first_id: str | None
    last_id: str | None
    has_more: bool


class ResponsePage(_Page):
    data: list[ResponseObject]


class ItemPage(_Page):
    data: list[Item]


class Deleted(TypedDict):
    id: str
    object: str
    deleted: bool


class TokenCount(TypedDict):
    input_tokens: int


class ChatReply(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]


class ChatLogprobs(TypedDict):
    content: list[Logprob]
    refusal: None


class CompletionChoice(TypedDict):
    index: int
    message: ChatReply
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"]


class CompletionUsage(TypedDict):
    prompt_tokens: int
    prompt_tokens_details: Counts
    completion_tokens: int
    completion_tokens_details: Counts
    total_tokens: int


class ChatCompletion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: CompletionUsage
    ended_by: EndedBy


class ContentBlock(TypedDict):
    type: Literal["text", "thinking", "tool_use", "mcp_tool_use", "mcp_tool_result"]


class MessageObject(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: Counts
    ended_by: EndedBy


class ErrorDetail(Cause):
    type: str
    param: NotRequired[str | None]


class ErrorReply(TypedDict):
    """The Messages routes add `type` and `request_id`."""

    error: ErrorDetail
