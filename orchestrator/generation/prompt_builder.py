"""From a history to a prompt that fits its model: the mode, the token count and the token limit.

How this works. `prepare` arranges the history as messages and, where we have the template, renders
them. Tokens are not counted beforehand: the engine is left to refuse a prompt that is too long, and
only then are old turns dropped. `raw_prompt` and `chat_limit` do what depends on the engine: they
have it render or tokenize where we cannot, and shorten a limit that it would refuse.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import Any, TypeVar

from msgspec import Struct, json
from msgspec.structs import replace

from orchestrator.core.decide import Generate
from orchestrator.core.items import Item, McpCall, has_any
from orchestrator.core.problems import Problem
from orchestrator.core.request import NO_EXTENSIONS, Request
from orchestrator.core.toolbox import Choice, OfferedTool, Toolbox
from orchestrator.core.trust import check_trust, prompt_fields, token_prompt
from orchestrator.engine import (
    ChatMessage,
    ChatRequest,
    Engine,
    EngineError,
    PackedPrompt,
    RawPrompt,
    Sampling,
)
from orchestrator.generation.engine_fields import check_chat_mode, own_variables, stays_raw
from orchestrator.generation.negotiation import LONGEST_PROMPT, render_on
from orchestrator.memory.budget import is_large, reserve
from orchestrator.memory.large_work import aside
from orchestrator.memory.weights import weigh
from orchestrator.models.engine_probe import learn_of_images
from orchestrator.models.model import Model
from orchestrator.prompting import effort
from orchestrator.prompting.content_parts import media_in
from orchestrator.prompting.dialect import Dialect, plainest
from orchestrator.prompting.history import EDITION, Transcript
from orchestrator.prompting.prefill import cannot_continue, open_end
from orchestrator.prompting.prompt import (
    TAIL_LENGTH,
    Arranged,
    Prompt,
    PromptOptions,
    arrange,
    digest,
    from_engine,
    render,
    with_prompt_fields,
)
from orchestrator.prompting.withheld import to_withhold, without_media

BYTES_PER_TOKEN = 4
_CAUTIOUS_BYTES_PER_TOKEN = 2
_MEDIA_BYTES = 8192  # the text that an image or a clip is taken for
_THREAD_ITEMS = 1000  # above this, or the next, a prompt is written in a thread
_THREAD_BYTES = 1_000_000
_ENGINE_BREAKS = 4096  # each costs a request where the engine tokenizes
_MOST_BREAKS = 100_000  # each is a segment to keep
_PACKED_BYTES = 16 * 1024  # a longer prompt's tokens are kept as JSON while the engine works
_RENDERED_BYTES = 4_000_000  # of text: the tokens of more are too many to take in one reply
_TOKENIZED_LENGTH = 256 * 1024  # characters at a time
_UNKNOWN_CONTEXT_LIMIT = 16_384
_FILL = 0.75  # of the context, after old turns have been dropped

T = TypeVar("T")


class PreparedPrompt(Struct):
    """A generation's prompt, as far as it can be written without the engine."""

    raw: bool
    options: PromptOptions
    conversation: Arranged
    prompt: Prompt | None  # None: the engine renders the conversation
    dropped: int
    size: int
    hash: str
    media: Sequence[tuple[str, str]] = ()  # as `media_in` gives them


class PromptBuilder(Struct):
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
                clips=self.engine.capabilities.chat_fields,
                summarising=step.summarising,
                keeps_ends=step.keeps_ends,
                first_room=step.first_room,
                defines_tools=self.model.mode == "raw",
            )
            return transcript, transcript.messages(step.dropped)

        unknown = self.model.images is None and not self.model.images_probed
        if unknown and _has_tool_images(history):
            await learn_of_images(self.model, self.engine)
        transcript, messages = await _run(read, len(history) > _THREAD_ITEMS)
        prepared = await self._write(messages, transcript, step.dropped, step)
        if step.overflowed:
            dropped = step.dropped + await self._to_drop(prepared, transcript, step.dropped)
            messages = transcript.messages(dropped)
            prepared = await self._write(messages, transcript, dropped, step)
        return prepared

    async def _write(
        self, messages: list[ChatMessage], transcript: Transcript, dropped: int, step: Generate
    ) -> PreparedPrompt:
        has_images = transcript.has_images
        model = self.model
        choice = self.choice
        again = step.attempt > 0
        withheld: tuple[int, ...] = ()
        media: Sequence[tuple[str, str]] = ()
        if has_images:
            media = media_in(messages)
            withheld = to_withhold(
                messages, media, self.request, model.trusted, step.media_refusals
            )
            if withheld:
                messages = without_media(messages, withheld)
                media = media_in(messages)
                has_images = bool(media)
            self._check_media({kind for kind, _ in media}, transcript.images)
        raw = model.mode == "raw" and not has_images
        extensions = self.request.extensions
        if extensions is not NO_EXTENSIONS:
            check_trust(extensions.passed, model.trusted)
            raw = raw and stays_raw(extensions, self.engine)
            if not raw:
                check_chat_mode(extensions, self.engine)
        template = model.template if raw else None
        prefill = extensions.prefill and open_end(extensions.prefill, messages)
        if extensions.may_close and not (
            template and model.format and model.format.reasoning_opens
        ):
            prefill = None
        if template and self.toolbox.tools and not model.takes_tools:
            message = f"The chat template of {model.name!r} cannot show tools and their results."
            raise Problem(message, code="tools_not_supported", param="tools")
        only_allowed = not raw and 0 < len(choice.allowed) < len(self.toolbox.tools)
        if only_allowed and self.forced_tool:
            only_allowed = not self.engine.capabilities.named_tool_choice
        options = PromptOptions(
            model.dialect if template else model.chat_dialect,
            self._variables(local=template is not None, thinking=prefill == "reasoning"),
            transcript.images,
            only_allowed,
            tidy_schemas=self.engine.capabilities.tidy_schemas,
            defines_tools=bool(transcript.defined),
            edition=EDITION,
            prefill=prefill,
            opener=self._reasoning_opener(template is not None) if prefill == "reasoning" else "",
            old_clips=tuple(sorted(transcript.old_clips)) if transcript.has_images else (),
            withheld=withheld,
        )
        # In chat mode the engine reads only calls to the tools that it is sent.
        offered = transcript.tools_for_head() if raw else self.toolbox.tools
        tools = choice.allowed if only_allowed else offered
        local = template is not None
        as_ids = raw and (local or model.retokenizes) and self.engine.capabilities.token_ids

        def write_in(dialect: Dialect) -> PreparedPrompt:
            fit = partial(
                arrange, messages, tools, control=model.control, local=local, chat=not raw
            )
            used = options if dialect is options.dialect else replace(options, dialect=dialect)
            arranged = fit(replace(used, exact=True) if as_ids and not local else used)
            if arranged.breaks:
                exact = as_ids and self._can_tokenize(arranged, local=local)
                used = replace(used, control=arranged.control, exact=exact)
                if as_ids and not (local or exact):
                    del arranged
                    arranged = fit(used)
            if template:
                prompt = render(arranged, template, used, self.at)
                nothing = Arranged([], [], b"", [], 0)
                return PreparedPrompt(raw, used, nothing, prompt, dropped, prompt.size, prompt.hash)
            data = arranged.data
            arranged.data = b""
            if extensions.passed:
                data = with_prompt_fields(data, extensions.passed)
            return PreparedPrompt(
                raw, used, arranged, None, dropped, len(data), digest(data), media
            )

        def write() -> PreparedPrompt:
            if again and not (local or has_images):
                return write_in(self._tried_on_our_copy(messages, tools, options))
            try:
                return write_in(options.dialect)
            except Problem as refusal:
                if refusal.code != "template_error":
                    raise
                first = Problem(refusal.message, code=refusal.code, param=refusal.param)
            for dialect in _plainer(options.dialect, model.notation):
                with suppress(Problem):
                    return write_in(dialect)
            raise first

        large = len(messages) > _THREAD_ITEMS or _length(messages, has_images) > _THREAD_BYTES
        prepared = await _run(write, large)
        if prepared.conversation.breaks and prepared.size > _PACKED_BYTES:  # they are copies then
            reserve((await _run(partial(weigh, prepared.conversation.messages), large)).held)
        return prepared

    def _check_media(self, kinds: set[str], images: bool | None) -> None:
        if "image" in kinds and images is False:
            message = f"The model {self.model.name!r} takes no images."
            raise Problem(message, code="images_not_supported", param="input")
        for kind in sorted(kinds - {"image"} - self.engine.capabilities.chat_fields):
            message = f"This engine ({self.engine.kind}) takes no {kind}. Leave it out."
            raise Problem(message, code=f"{kind}_not_supported", param="input")

    def _reasoning_opener(self, local: bool) -> str:
        format = self.model.format
        if not local:
            raise cannot_continue("Reasoning can be left open only in raw mode, with a template.")
        if not (format and format.reasoning_opens):
            raise cannot_continue("It leaves reasoning open, and this model has none.")
        return format.reasoning_opens[0]

    def _tried_on_our_copy(
        self, messages: list[ChatMessage], tools: Sequence[OfferedTool], options: PromptOptions
    ) -> Dialect:
        """The dialect for another try, where the engine renders a template that we have too."""
        model = self.model
        if not model.template or not model.takes_tools:
            return options.dialect
        ours = [model.dialect, *_plainer(model.dialect, model.notation)]
        engines = [options.dialect, *_plainer(options.dialect, model.notation)]
        for dialect, for_engine in zip(ours, engines, strict=True):
            tried = replace(options, dialect=dialect, variables=self._variables(local=True))
            with suppress(Problem):
                arranged = arrange(messages, tools, tried, model.control, local=True, chat=False)
                render(arranged, model.template, tried, self.at)
                return for_engine
        return options.dialect

    def _can_tokenize(self, arranged: Arranged, *, local: bool) -> bool:
        if not local and len(arranged.data) > _RENDERED_BYTES:
            return False
        if self.model.tokenizer:
            return arranged.breaks <= _MOST_BREAKS
        return self.engine.capabilities.tokenizes and arranged.breaks <= _ENGINE_BREAKS

    @property
    def effort_level(self) -> str | None:
        """For an engine's own field, which it hands to the template as it is."""
        asked = self.request.reasoning.effort
        return asked and self.model.efforts.nearest(asked)

    @property
    def forced_tool(self) -> str | None:
        choice = self.choice
        forced = choice.mode == "required" and len(choice.allowed) == 1
        return choice.allowed[0].name if forced else None

    def _variables(self, *, local: bool, thinking: bool = False) -> dict[str, Any]:
        model = self.model
        variables = model.special_tokens | model.template_kwargs if local else model.template_kwargs
        asked = self.request.reasoning.effort
        if thinking and asked in (None, "none"):
            asked = "medium"
        read = model.template.variables if model.template else None
        if self.request.reasoning.context == "all_turns":
            variables = effort.keeping_reasoning(read) | variables  # the operator's choice stands
        if asked:
            name = model.format.name if model.format else None
            variables = variables | effort.switches(asked, name, read, model.efforts)
        own = self.request.extensions.template_kwargs
        return variables | own_variables(own, model) if own else variables

    async def _to_drop(self, prepared: PreparedPrompt, transcript: Transcript, dropped: int) -> int:
        """How many more turns must go. Guessing low would cost another failed request."""
        sizes = transcript.droppable_sizes()[dropped:]
        longest = self.model.refusals_of(self.engine).recall(LONGEST_PROMPT)
        context = min(filter(None, (self.model.context_length, longest)), default=None)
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
        passed = self.request.extensions.passed
        ids = token_prompt(passed) if passed else None
        if ids:
            return len(ids)
        try:
            if prepared.prompt:
                if not self.tokenizes:
                    return None
                return sum([len(tokens) async for tokens in self._tokens(prepared.prompt)])
            if prepared.size > _RENDERED_BYTES and _has_only_text(prepared):
                return None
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

    async def _tokens(self, prompt: Prompt) -> AsyncIterator[list[int]]:
        """A part at a time: as a list, tokens take ten times the memory of their text."""
        texts: list[str] = []
        length = 0
        for text in prompt.texts():
            texts.append(text)
            length += len(text)
            if length >= _TOKENIZED_LENGTH // 2:
                yield await self.tokenize(texts)
                texts = []
                length = 0
        if texts:
            yield await self.tokenize(texts)

    async def _start_tokens(self) -> list[int]:
        """A template's unknown BOS is left to the engine, which adds none to a prompt of ids."""
        can = self.engine.capabilities
        if can.adds_bos and can.tokenizes and self.model.special_tokens.get("bos_token") == "":
            return await self.engine.start_tokens(self.model.engine_model)
        return []

    async def _as_tokens(self, prompt: Prompt, start: list[int]) -> RawPrompt:
        if prompt.size <= _PACKED_BYTES:
            return start + await self.tokenize(list(prompt.texts()))
        parts = [b"%d" % token for token in start]
        count = len(start)
        async for tokens in self._tokens(prompt):
            if tokens:
                parts.append(json.encode(tokens)[1:-1])
                count += len(tokens)
                reserve(len(parts[-1]))
        return PackedPrompt(b"[%b]" % b",".join(parts), count)

    async def _rendered(self, prepared: PreparedPrompt) -> str | list[int]:
        request = ChatRequest(
            model=self.model.engine_model,
            request_id="0" * 32,
            max_tokens=1,
            sampling=Sampling(passed=prompt_fields(self.request.extensions.passed)),
            messages=prepared.conversation.messages,
            tools=prepared.conversation.tools,
            template_kwargs=prepared.options.variables,
            continues=prepared.options.prefill is not None,
        )
        prompt = await render_on(self.model, self.engine, request)
        if not prepared.options.exact:
            return prompt
        # The breaks went through the template. Now they go, and each side is tokenized apart.
        name = self.model.engine_model
        start = await self.engine.start_tokens(name) if isinstance(prompt, str) else []
        text = prompt if isinstance(prompt, str) else await self.engine.detokenize(name, prompt)
        cut = partial(from_engine, text, prepared.conversation, prepared.options)
        written = await _run(cut, len(text) > _THREAD_BYTES)
        return start + [token async for tokens in self._tokens(written) for token in tokens]

    async def raw_prompt(
        self, prepared: PreparedPrompt, limit: int | None
    ) -> tuple[RawPrompt, str, int]:
        """The prompt as the engine is sent it, the text that it ends with, and the token limit."""
        model = self.model
        can = self.engine.capabilities
        context = model.context_length
        limit = min(limit or context or _UNKNOWN_CONTEXT_LIMIT, context or 2**31)
        may_overrun = (
            context is not None and not can.clamps_limit and prepared.size + limit > context
        )
        prompt: RawPrompt
        if prepared.prompt is None:
            prompt = await self._rendered(prepared)
            if isinstance(prompt, str):
                tail = prompt
            else:
                tail = await self.engine.detokenize(model.engine_model, prompt[-32:])
        else:
            written = prepared.prompt
            tail = written.tail
            bos = (model.bos_token or "") if can.adds_bos else ""
            doubled = bool(bos) and written.segments[0].startswith(json.encode(bos)[:-1])
            needs_ids = prepared.options.exact or doubled or may_overrun
            needs_ids |= not can.text_prompts and written.size > _PACKED_BYTES
            needs_ids |= model.lacks_defaults and can.lends_defaults
            if needs_ids and can.token_ids and self.tokenizes:
                prompt = await self._as_tokens(written, await self._start_tokens())
            else:
                prompt = await _run(partial(_as_text, written, bos if doubled else ""), False)
        return prompt, tail[-TAIL_LENGTH:], self.raw_limit(prompt, limit)

    def raw_limit(self, prompt: RawPrompt, limit: int) -> int:
        context = self.model.context_length
        if context is None or self.engine.capabilities.clamps_limit:
            return limit
        if isinstance(prompt, PackedPrompt):
            return _clamped(
                limit, context, None if prompt.is_text else prompt.length, prompt.length
            )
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
        # An image or a clip has far fewer tokens than its data would have as text.
        media = [len(url) for _, url in media_in(prepared.conversation.messages)]
        size = prepared.size - sum(media) + len(media) * _MEDIA_BYTES
        return _clamped(limit, context, await self.count(prepared), size)


def _plainer(dialect: Dialect, notation: str) -> list[Dialect]:
    """What to try when a template refuses something that no sample had."""
    plain = plainest(dialect, notation)
    return [replace(dialect, bare_schemas=True), plain, replace(plain, bare_schemas=True)]


def _as_text(prompt: Prompt, without: str) -> PackedPrompt:
    """`without` is a start of the prompt that the engine adds by itself."""
    data = prompt.as_json()
    if without:
        data = b'"' + data[len(json.encode(without)) - 1 :]
    return PackedPrompt(data, prompt.size - len(without.encode()))


def _has_only_text(prepared: PreparedPrompt) -> bool:
    return all(type(message["content"]) is not list for message in prepared.conversation.messages)


def _clamped(limit: int, context: int, tokens: int | None, size: int) -> int:
    """For an engine that refuses a prompt and a limit that add up to more than its context."""
    if tokens is not None:
        return max(1, min(limit, context - tokens - 1))
    # Where the guess would cost the answer its room, the engine is left to say what does not fit.
    left = context - max(min(size, 512), size // _CAUTIOUS_BYTES_PER_TOKEN)
    return left if limit >= context and left >= context * _FILL else limit


def _has_tool_images(history: list[Item]) -> bool:
    if has_any(history, McpCall):
        for item in history:
            if type(item) is McpCall and item.images:
                return True
    return False


def _length(messages: list[ChatMessage], has_media: bool) -> int:
    contents = map(itemgetter("content"), messages)
    if not has_media:
        return sum(map(len, contents))
    return sum(len(each) if type(each) is str else _THREAD_BYTES // 2 for each in contents)


async def _run(work: Callable[[], T], large: bool) -> T:
    return await aside(work) if large or is_large() else work()
