"""One generation's prompt. The live one and an auditor's copy are both written here."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from msgspec import Struct, convert, json, msgpack

from orchestrator.core.events import GenerationStarted
from orchestrator.core.items import Item
from orchestrator.core.request import Request
from orchestrator.core.toolbox import Choice, OfferedTool, Toolbox
from orchestrator.engine import ChatMessage
from orchestrator.prompting.control import BREAK, VISIBLE_BREAK, ControlTokens
from orchestrator.prompting.dialect import Dialect, fit_fields, fit_roles
from orchestrator.prompting.history import Transcript
from orchestrator.prompting.template import Template, load_template
from orchestrator.prompting.tidy import tidy


class PromptOptions(Struct, frozen=True, omit_defaults=True):
    """Whatever shapes a prompt besides the history, the template and the clock. It is stored."""

    dialect: Dialect = Dialect()
    variables: dict[str, Any] = {}
    images: bool | None = None
    only_allowed: bool = False  # list just the tools that may be called
    control: list[str] = []  # the model's control tokens that had to be broken up
    exact: bool = False  # it went as token ids, which leaves no trace of those breaks
    tidy_schemas: bool = False


@dataclass(slots=True)
class Arranged:
    """The messages and tools, ready for a template: ours, or the engine's."""

    messages: list[ChatMessage]
    tools: list[dict[str, Any]]
    data: bytes  # both, as JSON
    control: list[str]
    breaks: int


@dataclass(slots=True)
class Prompt:
    """A rendered template, cut wherever a control-token string was broken up."""

    segments: list[str]
    text: str
    size: int  # in bytes: no prompt has more tokens than that
    hash: str


class RebuiltPrompt(Struct, frozen=True):
    text: str  # the exact prompt, or the JSON request where the engine rendered it
    matches: bool  # is it what the log says was sent?


def definitions(tools: Iterable[OfferedTool], *, strict: bool = False) -> list[dict[str, Any]]:
    """Tools in the shape of Chat Completions, which is also what templates take."""
    return [
        {
            "type": "function",
            "function": {
                "name": tool.name,
                "description": tool.description or "",
                "parameters": tool.parameters,
                **({"strict": True} if strict and tool.strict else {}),
            },
        }
        for tool in tools
    ]


def arrange(
    messages: list[ChatMessage],
    tools: Iterable[OfferedTool],
    options: PromptOptions,
    control: ControlTokens,
    *,
    local: bool,
    chat: bool,
) -> Arranged:
    """Fit the messages to a template, which is ours to render if `local`, and shield them."""
    messages = fit_roles(messages, options.dialect)
    if local:
        messages = fit_fields(messages, options.dialect)
    else:
        messages = [_unescaped(m, control) if "tool_calls" in m else m for m in messages]
    listed = definitions(tools, strict=chat)
    if options.tidy_schemas:
        for tool in listed:
            tool["function"]["parameters"] = tidy(tool["function"]["parameters"])
    plain = json.encode({"messages": messages, "tools": listed, **_kwargs(options, local)})
    data, found = control.shield(plain)
    breaks = (len(data) - len(plain)) // len(BREAK.encode())
    if breaks:
        if not local:
            data = data.replace(BREAK.encode(), VISIBLE_BREAK.encode())
        shielded = json.decode(data)
        messages = shielded["messages"]
        listed = shielded["tools"]
    return Arranged(messages, listed, data, found, breaks)


def _unescaped(message: ChatMessage, control: ControlTokens) -> ChatMessage:
    """An engine decodes arguments, which would reveal a control token spelled with escapes."""
    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        if "\\u" in (text := function["arguments"]) or "\\/" in text:
            plain = json.encode(json.decode(text))
            if control.shield(plain)[0] != plain:
                call = {**call, "function": {**function, "arguments": plain.decode()}}
        calls.append(call)
    return {**message, "tool_calls": calls}


def _kwargs(options: PromptOptions, local: bool) -> dict[str, Any]:
    return {"chat_template_kwargs": options.variables} if options.variables and not local else {}


def render(conversation: Arranged, template: Template, options: PromptOptions, at: int) -> Prompt:
    text = template.render(conversation.messages, conversation.tools, options.variables, at)
    if conversation.breaks and not options.exact:
        text = text.replace(BREAK, VISIBLE_BREAK)
    segments = text.split(BREAK) if conversation.breaks else [text]
    text = "".join(segments)
    msgpack.encode(text)  # leaves the UTF-8 cached in the string, for here and for the adapter
    data = text.encode()
    return Prompt(segments, text, len(data), digest(data))


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]


def rebuild_prompt(
    started: GenerationStarted,
    template: str | None,
    request: Request,
    history: list[Item],
    toolbox: Toolbox,
    choice: Choice,
) -> RebuiltPrompt:
    """Write a logged generation's prompt again, with no engine and no model files."""
    options = convert(started.content.options, PromptOptions)
    transcript = Transcript(
        request, history, toolbox, images=options.images, summarising=started.summarising
    )
    conversation = arrange(
        transcript.messages(started.dropped),
        choice.allowed if options.only_allowed else toolbox.tools,
        options,
        ControlTokens(options.control),
        local=template is not None,
        chat=started.mode == "chat",
    )
    if template is None:
        text = conversation.data.decode()
    else:
        text = render(conversation, load_template(template), options, started.at).text
    return RebuiltPrompt(text, digest(text.encode()) == started.content.prompt_hash)
