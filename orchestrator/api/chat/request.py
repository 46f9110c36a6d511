"""A Chat Completions request, made into ours."""

from __future__ import annotations

from typing import Literal

from orchestrator.api.body import Json, unsupported
from orchestrator.api.chat import body as wire
from orchestrator.api.chat.history import chat_history
from orchestrator.api.unsupported import ENGINE_FIELDS, refuse_fields
from orchestrator.core.request import (
    Effort,
    ReasoningOptions,
    Request,
    TextFormat,
    TextOptions,
    ToolChoice,
)
from orchestrator.core.tools import CustomTool, FunctionTool
from orchestrator.intake.conversion import convert, missing

_UNSUPPORTED = ENGINE_FIELDS | {
    "functions": "Send `tools`.",
    "function_call": "Send `tool_choice`.",
    "audio": "Only text is generated here.",
    "moderation": "No moderation runs here.",
    "mcp_servers": "It belongs to /v1/messages.",
    "input": "It belongs to /v1/responses; send `messages`.",
    "previous_response_id": "It belongs to /v1/responses.",
}


def read_body(given: Json) -> wire.ChatBody:
    refuse_fields(given, _UNSUPPORTED)
    body = convert(given, wire.ChatBody)
    if body.n not in (None, 1):
        raise unsupported("n", "Send one request for each choice.")
    if body.modalities and body.modalities != ["text"]:
        raise unsupported("modalities", "Only text is generated here.")
    if given.get("add_generation_prompt") is False:
        raise unsupported("add_generation_prompt")
    return body


def translate(body: wire.ChatBody) -> Request:
    return Request(
        model=body.model,
        input=chat_history(body.messages),
        store=body.store is not False,
        stream=bool(body.stream),
        tools=[_tool(tool) for tool in body.tools or ()],
        tool_choice=_choice(body.tool_choice or "auto"),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        max_output_tokens=body.max_completion_tokens or body.max_tokens,
        reasoning=ReasoningOptions(effort=_effort(body)),
        text=TextOptions(format=_format(body.response_format), verbosity=body.verbosity),
        stop=[body.stop] if isinstance(body.stop, str) else body.stop or [],
        top_logprobs=body.top_logprobs,
        include=["message.output_text.logprobs"] if body.logprobs else [],
        metadata=body.metadata or {},
        prompt_cache_key=body.prompt_cache_key,
        safety_identifier=body.safety_identifier,
        user=body.user,
        **body.sampling(),
    )


def _tool(tool: wire.ChatFunction | wire.ChatCustom) -> FunctionTool | CustomTool:
    if isinstance(tool, wire.ChatFunction):
        function = tool.function
        return FunctionTool(
            name=function.name,
            description=function.description,
            parameters=function.parameters,
            strict=function.strict,
        )
    custom = tool.custom
    shape = None
    grammar = custom.format.grammar if custom.format else None
    if grammar:
        shape = {"type": "grammar", "syntax": grammar.syntax, "definition": grammar.definition}
    return CustomTool(name=custom.name, description=custom.description, format=shape)


def _choice(choice: wire.ChatChoice) -> Literal["auto", "none", "required"] | ToolChoice:
    if isinstance(choice, wire.AllowedChoice):
        allowed = choice.allowed_tools
        tools = [_named(tool) for tool in allowed.tools]
        return ToolChoice(type="allowed_tools", mode=allowed.mode, tools=tools)
    return choice if isinstance(choice, str) else _named(choice)


def _named(tool: wire.ChatFunction | wire.ChatCustom) -> ToolChoice:
    if isinstance(tool, wire.ChatFunction):
        return ToolChoice(type="function", name=tool.function.name)
    return ToolChoice(type="custom", name=tool.custom.name)


def _effort(body: wire.ChatBody) -> Effort | None:
    switch = body.chat_template_kwargs
    settings = (switch.enable_thinking, switch.thinking) if switch else ()
    if False in settings:
        return "none"
    return body.reasoning_effort or ("medium" if True in settings else None)


def _format(wanted: wire.ResponseFormat | None) -> TextFormat:
    if wanted is None or wanted.type != "json_schema":
        return TextFormat(type=wanted.type if wanted else "text")
    named = wanted.json_schema
    if named is None:
        raise missing("response_format.json_schema")
    return TextFormat(
        type="json_schema",
        name=named.name,
        description=named.description,
        schema=named.schema,
        strict=named.strict,
    )
