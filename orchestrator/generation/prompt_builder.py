"""From a history to a prompt that fits its model: the mode, the token count and the token limit.

How this works. `prepare` arranges the history as messages and, where we have the template, renders
them. Tokens are not counted beforehand: the engine is left to refuse a prompt that is too long, and
only then are old turns dropped. `raw_prompt` and `chat_limit` do what depends on the engine: they
have it render or tokenize where we cannot, and shorten a limit that it would refuse.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

from msgspec.structs import replace

from orchestrator.concurrency.threads import in_thread
from orchestrator.core.decide import Generate
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request
from orchestrator.core.toolbox import Choice, Toolbox
from orchestrator.engine import ChatMessage, ChatRequest, Engine, EngineError
from orchestrator.models.model import Model
from orchestrator.prompting import effort
from orchestrator.prompting.history import Transcript
from orchestrator.prompting.prompt import Arranged, Prompt, PromptOptions, arrange, digest, render

BYTES_PER_TOKEN = 4
_CAUTIOUS_BYTES_PER_TOKEN = 2
_THREAD_ITEMS = 1000  # above this, or the next, a prompt is written in a thread
_THREAD_BYTES = 1_000_000
_ENGINE_BREAKS = 32  # each costs a request where the engine tokenizes
_UNKNOWN_CONTEXT_LIMIT = 16_384
_FILL = 0.75  # of the context, after old turns have been dropped

T = TypeVar("T")


@dataclass(slots=True)
class PreparedPrompt:
    """A generation's prompt, as far as it can be written without the engine."""

    raw: bool
    options: PromptOptions
    conversation: Arranged
    prompt: Prompt | None  # None: the engine renders the conversation
    dropped: int

    @property
    def size(self) -> int:
        return self.prompt.size if self.prompt else len(self.conversation.data)

    @property
    def hash(self) -> str:
        return self.prompt.hash if self.prompt else digest(self.conversation.data)


@dataclass(slots=True)
class PromptBuilder:
    model: Model
    engine: Engine
    request: Request
    toolbox: Toolbox
    choice: Choice
    at: int

    async def prepare(self, history: list[Item], step: Generate) -> PreparedPrompt:
        def read() -> tuple[Transcript, list[ChatMessage]]:
            transcript = Transcript(
                self.request,
                history,
                self.toolbox,
                images=self.model.images,
                summarising=step.summarising,
            )
            return transcript, transcript.messages(step.dropped)

        transcript, messages = await _run(read, len(history) > _THREAD_ITEMS)
        prepared = await self._write(messages, transcript.has_images, step.dropped)
        if step.overflowed:
            dropped = step.dropped + await self._to_drop(prepared, transcript, step.dropped)
            messages = transcript.messages(dropped)
            prepared = await self._write(messages, transcript.has_images, dropped)
        return prepared

    async def _write(
        self, messages: list[ChatMessage], has_images: bool, dropped: int
    ) -> PreparedPrompt:
        model = self.model
        choice = self.choice
        if has_images and model.images is False:
            message = f"The model {model.name!r} takes no images."
            raise Problem(message, code="images_not_supported", param="input")
        raw = model.mode == "raw" and not has_images
        template = model.template if raw else None
        if template and self.toolbox.tools and not model.takes_tools:
            message = f"The chat template of {model.name!r} cannot show tools and their results."
            raise Problem(message, code="tools_not_supported", param="tools")
        only_allowed = not raw and 0 < len(choice.allowed) < len(self.toolbox.tools)
        if only_allowed and self.forced_tool:
            only_allowed = not self.engine.capabilities.named_tool_choice
        options = PromptOptions(
            model.dialect if template else model.chat_dialect,
            self._variables(local=template is not None),
            model.images,
            only_allowed,
            tidy_schemas=self.engine.capabilities.tidy_schemas,
        )
        tools = choice.allowed if only_allowed else self.toolbox.tools
        local = template is not None
        many = len(messages) > _THREAD_ITEMS
        fit = partial(arrange, messages, tools, options, model.control, local=local, chat=not raw)
        conversation = await _run(fit, many or sum(map(_length, messages)) > _THREAD_BYTES)
        if conversation.breaks:
            by_engine = self.engine.capabilities.tokenizes and conversation.breaks <= _ENGINE_BREAKS
            exact = local and self.engine.capabilities.token_ids and (by_engine or model.tokenizer)
            options = replace(options, control=conversation.control, exact=bool(exact))
        prompt = None
        if template:
            large = many or len(conversation.data) > _THREAD_BYTES
            prompt = await _run(partial(render, conversation, template, options, self.at), large)
        return PreparedPrompt(raw, options, conversation, prompt, dropped)

    @property
    def forced_tool(self) -> str | None:
        choice = self.choice
        forced = choice.mode == "required" and len(choice.allowed) == 1
        return choice.allowed[0].name if forced else None

    def _variables(self, *, local: bool) -> dict[str, Any]:
        model = self.model
        variables = model.special_tokens | model.template_kwargs if local else model.template_kwargs
        asked = self.request.reasoning.effort
        if asked:
            read = model.template.variables if model.template else None
            name = model.format.name if model.format else None
            return variables | effort.switches(asked, name, read)
        return variables

    async def _to_drop(self, prepared: PreparedPrompt, transcript: Transcript, dropped: int) -> int:
        """How many more turns must go. Guessing low would cost another failed request."""
        sizes = transcript.droppable_sizes()[dropped:]
        context = self.model.context_length
        tokens = await self.count(prepared)
        if context and tokens and tokens > context * _FILL:
            excess = (1 - context * _FILL / tokens) * prepared.size
        else:
            excess = sum(sizes) / 2
            if context:
                excess = max(excess, prepared.size - context * _FILL * BYTES_PER_TOKEN)
        return min(sum(total < excess for total in accumulate(sizes)) + 1, len(sizes))

    async def count(self, prepared: PreparedPrompt) -> int | None:
        """The prompt's tokens, or None if nothing can tell exactly."""
        try:
            if prepared.prompt:
                return (
                    len(await self.tokenize(prepared.prompt.segments)) if self.tokenizes else None
                )
            if self.engine.capabilities.renders and self.engine.capabilities.tokenizes:
                prompt = await self._rendered(prepared)
                return len(await self.tokenize([prompt]) if isinstance(prompt, str) else prompt)
        except EngineError:
            pass  # if the engine is at fault, generating will say so
        return None

    @property
    def tokenizes(self) -> bool:
        return self.model.tokenizes(self.engine)

    async def tokenize(self, segments: list[str]) -> list[int]:
        return await self.model.tokenize(self.engine, segments)

    async def _rendered(self, prepared: PreparedPrompt) -> str | list[int]:
        return await self.engine.render(
            ChatRequest(
                model=self.model.engine_model,
                request_id="0" * 32,
                max_tokens=1,
                messages=prepared.conversation.messages,
                tools=prepared.conversation.tools,
                template_kwargs=prepared.options.variables,
            )
        )

    async def raw_prompt(
        self, prepared: PreparedPrompt, limit: int | None
    ) -> tuple[str | list[int], str, int]:
        """The prompt as the engine is sent it, the text that it ends with, and the token limit."""
        model = self.model
        can = self.engine.capabilities
        context = model.context_length
        limit = min(limit or context or _UNKNOWN_CONTEXT_LIMIT, context or 2**31)
        may_overrun = (
            context is not None and not can.clamps_limit and prepared.size + limit > context
        )
        prompt: str | list[int]
        if prepared.prompt is None:
            prompt = await self._rendered(prepared)
            if isinstance(prompt, str):
                tail = prompt
            else:
                tail = await self.engine.detokenize(model.engine_model, prompt[-32:])
        else:
            prompt = tail = prepared.prompt.text
            bos = model.bos_token if can.adds_bos else None
            doubled = bos is not None and prompt.startswith(bos)
            needs_ids = prepared.options.exact or doubled or may_overrun
            if needs_ids and can.token_ids and self.tokenizes:
                prompt = await self.tokenize(prepared.prompt.segments)
            elif bos:
                prompt = prompt.removeprefix(bos)
        return prompt, tail[-256:], self.raw_limit(prompt, limit)

    def raw_limit(self, prompt: str | list[int], limit: int) -> int:
        context = self.model.context_length
        if context is None or self.engine.capabilities.clamps_limit:
            return limit
        if isinstance(prompt, str):
            return _clamped(limit, context, None, len(prompt.encode()))
        return _clamped(limit, context, len(prompt), 0)

    async def chat_limit(self, prepared: PreparedPrompt, limit: int | None) -> int | None:
        context = self.model.context_length
        if limit is None or context is None:
            return limit
        if limit >= context:
            return None  # the rest of the context
        if self.engine.capabilities.clamps_limit or prepared.size + limit <= context:
            return limit
        return _clamped(limit, context, await self.count(prepared), prepared.size)


def _clamped(limit: int, context: int, tokens: int | None, size: int) -> int:
    """For an engine that refuses a prompt and a limit that add up to more than its context."""
    if tokens is not None:
        return max(1, min(limit, context - tokens - 1))
    # Most prompts have far fewer tokens than this, so a long one still gets a little room.
    left = context - max(min(size, 512), size // _CAUTIOUS_BYTES_PER_TOKEN)
    return max(1, min(limit, max(left, context // 16)))


def _length(message: ChatMessage) -> int:
    content = message["content"]
    return len(content) if type(content) is str else _THREAD_BYTES // 2  # it has an image


async def _run(work: Callable[[], T], large: bool) -> T:
    return await in_thread(work) if large else work()
