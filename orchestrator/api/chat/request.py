"""A Chat Completions request, made into ours."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.api.body import Json
from orchestrator.api.chat import body as wire
from orchestrator.api.chat.history import as_objects, chat_history
from orchestrator.api.chat.tools import tidy_chat_tools
from orchestrator.api.chat.view import ChatStyle
from orchestrator.api.options import last_message, read_options
from orchestrator.api.table.fields import CHAT_FIELDS
from orchestrator.core.items import Message
from orchestrator.core.request import (
    ReasoningOptions,
    Request,
    TextFormat,
    TextOptions,
    ToolChoice,
)
from orchestrator.core.tools import CustomTool, FunctionTool, WebSearchTool
from orchestrator.intake.conversion import convert, missing


class AskedCompletion(Struct, frozen=True):
    request: Request
    ignored_tools: list[str]  # the hosted ones
    style: ChatStyle
    choices: int


def read_completion(given: Json) -> AskedCompletion:
    options = read_options(given, CHAT_FIELDS)
    fields = options.body
    if type(fields.get("messages")) is list:
        fields["messages"] = as_objects(fields["messages"])
    ignored: list[str] = []
    if type(fields.get("tools")) is list:
        tools, ignored = tidy_chat_tools(fields["tools"])
        fields = fields | {"tools": tools}
    body = convert(fields, wire.ChatBody)
    functions = bool(body.functions) and not body.tools
    if body.functions or body.function_call:
        body = _with_tools(body)
    last = last_message(options.body)
    assistants = last.get("role") == "assistant"
    prefix = assistants and (last.get("prefix") is True or last.get("partial") is True)
    request = _translate(body)
    said = request.input[-1] if body.echo and assistants and request.input else None
    echo = said.text if type(said) is Message and said.role == "assistant" else ""
    usage = bool(body.stream_options and body.stream_options.include_usage)
    style = ChatStyle(usage, options.hides_reasoning, functions, echo, options.inlines_reasoning)
    return AskedCompletion(options.apply(request, prefill=prefix), ignored, style, body.n or 1)


def _with_tools(body: wire.ChatBody) -> wire.ChatBody:
    """`functions` and `function_call` in today's form. Their reply has room for one call."""
    tools = [*(body.tools or ()), *map(wire.ChatFunction, body.functions or ())]
    called = body.function_call
    choice: wire.ChatChoice | None = (
        wire.ChatFunction(wire.FunctionDefinition(called.name))
        if isinstance(called, wire.FunctionName)
        else called
    )
    return replace(
        body,
        tools=tools,
        tool_choice=body.tool_choice or choice,
        parallel_tool_calls=body.parallel_tool_calls if body.tools else False,
    )


def _translate(body: wire.ChatBody) -> Request:
    return Request(
        model=body.model,
        input=chat_history(body.messages),
        store=body.store is not False,
        stream=bool(body.stream),
        tools=[*map(_tool, body.tools or ()), *_web_search(body.web_search_options)],
        tool_choice=_choice(body.tool_choice or "auto"),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        max_output_tokens=body.max_completion_tokens or body.max_tokens,
        reasoning=ReasoningOptions(effort=body.reasoning_effort),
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


def _web_search(options: wire.WebSearchOptions | None) -> list[WebSearchTool]:
    if options is None:
        return []
    place = options.user_location.approximate if options.user_location else None
    return [WebSearchTool(search_context_size=options.search_context_size, user_location=place)]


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
