"""What a caller asks for. Every API and the SDK translate into this one request.

It is stored as it is, so it holds no limits. Those are in `intake.bounds`.
"""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from orchestrator.core.items import Item, Message
from orchestrator.core.tools import (
    HostedTool,
    McpTool,
    Schema,
    ServerToolSpec,
    ToolSpec,
    ToolType,
)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Prefill = Literal["text", "reasoning"]  # what the last assistant message leaves open


class _Part(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass


class ToolChoice(_Part, frozen=True, kw_only=True):
    """One tool, one server's tools, or with type `allowed_tools` several of those."""

    type: Literal[ToolType, "computer_use", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolChoice] | None = None

    @property
    def names_provider(self) -> bool:
        return self.type == "mcp"


class ReasoningOptions(_Part, frozen=True, kw_only=True):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    budget_tokens: int | None = None


class TextFormat(_Part, frozen=True, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class TextOptions(_Part, frozen=True, kw_only=True):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class ContextManagement(_Part, frozen=True, kw_only=True):
    type: Literal["compaction"]
    compact_threshold: int | None = None


class AnswerGrammar(_Part, frozen=True, kw_only=True):
    """What the answer is held to, where that is not a JSON schema."""

    kind: Literal["regex", "choice", "grammar", "structural_tag"]
    value: Any
    field: str  # as the client wrote it


class Extensions(_Part, frozen=True, kw_only=True):
    """What a request asks for beyond the Responses API. Most ask for none of it."""

    passed: dict[str, Any] = {}  # an engine's own fields
    template_kwargs: dict[str, Any] = {}
    grammar: AnswerGrammar | None = None
    budget_field: str | None = None  # an engine's field gave the reasoning's budget, so it binds
    cache_salt: str | None = None
    prefill: Prefill | None = None
    may_close: bool = (
        False  # the prefill may be mere history, so it is no error if it cannot be one
    )
    choice: tuple[int, int] | None = None  # its index, and how many the request asked for
    ignored: list[str] = []  # the names of unknown fields
    hides_reasoning: bool = False  # from the response object and its stream. The log keeps it


NO_EXTENSIONS = Extensions()


class Request(_Part, frozen=True, kw_only=True):
    # The order of the fields is that of their JSON, which idempotency digests are made of.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    model: str | None = None  # may be left out when one model is served
    input: list[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | None = None
    store: bool = True
    stream: bool = False
    background: bool = False

    tools: list[ToolSpec] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None
    max_output_tokens: int | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    truncation: Literal["disabled", "auto"] = "disabled"
    context_management: list[ContextManagement] = []

    stop: list[str] = []
    top_logprobs: int | None = None

    include: list[str] = []
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None
    extensions: Extensions = NO_EXTENSIONS
    max_total_tokens: int | None = None  # input and output, with those of sub-agents

    @property
    def servers(self) -> list[McpTool]:
        return [tool for tool in self.tools if isinstance(tool, McpTool)]

    @property
    def server_tools(self) -> list[ServerToolSpec]:
        """The tools that name a provider, where the others are the client's own."""
        return [tool for tool in self.tools if isinstance(tool, McpTool | HostedTool)]

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    @property
    def begun_answer(self) -> str:
        """The text of a prefill, which the reply leaves out."""
        last = self.input[-1] if self.extensions.prefill == "text" and self.input else None
        return last.text if isinstance(last, Message) else ""

    @property
    def answer_schema(self) -> Schema | None:
        """The schema that the final answer is held to."""
        if self.text.format.type == "text":
            return None
        return {"type": "object"} if self.text.format.schema is None else self.text.format.schema
