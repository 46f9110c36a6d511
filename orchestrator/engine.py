"""The contract between the runtime and an engine's adapter."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NotRequired, Protocol, TypedDict, runtime_checkable

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from orchestrator.core.events import ReplyExtras, Usage
from orchestrator.core.items import Logprob
from orchestrator.core.problems import Problem
from orchestrator.core.request import AnswerGrammar
from orchestrator.core.tools import Schema

if TYPE_CHECKING:
    from orchestrator.prompting.files import ModelFiles


class ChatMessage(TypedDict):
    """A message of Chat Completions. A call's `arguments` are JSON text."""

    role: str
    content: str | list[dict[str, Any]]
    reasoning_content: NotRequired[str]  # an adapter renames it if its engine reads another key
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


class ModelCard(Struct, frozen=True):
    id: str
    context_length: int | None = None
    source: str | None = None  # the hub id or folder that the engine loaded, if it says
    images: bool | None = None
    assumed: bool = False  # the engine has no list of its models, so this name is the operator's
    sampling: dict[str, float] = {}  # the model's defaults, if it says. Named as in `Sampling`
    files: ModelFiles | None = None  # if the adapter has them


class Capabilities(Struct, frozen=True):
    raw: bool = True
    chat: bool = True
    token_ids: bool = True  # a raw prompt may be token ids
    text_prompts: bool = True  # if not, the adapter has to tokenize one, all at once
    adds_bos: bool = False  # to a text prompt, with no way to switch that off
    renders: bool = False  # `render` works
    tokenizes: bool = False  # `tokenize` works
    structural_tags: bool = False  # in raw mode; otherwise `Grammar.json_schema` is all there is
    raw_json_schema: bool = True
    named_tool_choice: bool = True  # in chat mode
    forces_calls: bool = True  # in chat mode. Otherwise a forced call is asked for as JSON
    clamps_limit: bool = True  # prompt plus token limit may exceed the context
    stop_needs_end_token: bool = False  # it reports an abort as `stop`
    end_token_field: str = ""  # the spare field without which it shows no end token
    applies_defaults: bool = False  # it has the model's sampling defaults, in both modes
    lends_defaults: bool = False  # it applies them to a prompt of ids that `wants_defaults`
    salts: tuple[str, ...] = ()  # the modes, "raw" and "chat", in which it is sent a cache salt
    constrains_calls: bool = False  # it wants `RawRequest.tools`
    tidy_schemas: bool = False  # its model is small enough to be put off by titles in a schema
    # A `priority` above 0 waits behind a request that has none. Otherwise any may go ahead of it.
    priority_can_yield: bool = False
    # What it takes of a request's `Extensions`: passed fields, and kinds of grammar. For chat mode
    # also `continue_final_message`, `chat_template_kwargs` and `thinking_token_budget`, and the
    # parts `audio`, `video` and `embeds`.
    raw_fields: frozenset[str] = frozenset()
    chat_fields: frozenset[str] = frozenset()
    # Fields of its own that the adapter sends and can do without, should this version refuse them.
    spare_fields: tuple[str, ...] = ()


class Sampling(Struct, frozen=True, omit_defaults=True):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: list[str] = []
    top_logprobs: int | None = None  # None: no log probabilities; 0: only the chosen tokens'
    passed: dict[str, Any] = {}  # the engine's own fields

    def without(self, *names: str) -> Sampling:
        passed = {name: value for name, value in self.passed.items() if name not in names}
        return replace(self, passed=passed)

    def after(self, tokens: int) -> Sampling:
        """For a request that goes on from this many tokens of output."""
        left = self.passed.get("min_tokens", 0) - tokens
        if left > 0:
            return replace(self, passed=self.passed | {"min_tokens": left})
        return self.without("min_tokens")


class Grammar(Struct, frozen=True):
    """One of the three. It applies from the first token."""

    json_schema: Schema | None = None
    structural_tag: dict[str, Any] | None = None  # xgrammar's `format` object
    asked: AnswerGrammar | None = None  # the request's own
    looser: Schema | None = None  # not for the engine: what to try if it refuses `json_schema`

    @property
    def covers_calls(self) -> bool:
        return self.asked is not None and self.asked.kind == "structural_tag"


class EngineRequest(Struct, frozen=True, kw_only=True):
    model: str
    request_id: str  # 32 hex digits
    max_tokens: int | None  # None, in chat mode only: the rest of the context
    sampling: Sampling = Sampling()
    grammar: Grammar | None = None
    cache_salt: str | None = None
    without: frozenset[str] = frozenset()  # the engine's spare fields that are to be left out
    counted: bool = False  # ask for `Chunks.written`, if that has to be asked for


class EncodedMessages(list[ChatMessage]):
    """Messages that come with their JSON. Never change them in place."""

    __slots__ = ("json",)
    json: bytes

    def to_send(self) -> Raw | list[ChatMessage]:
        """The JSON is given only once, so that it is not held while the engine works."""
        data = self.json
        self.json = b""
        return Raw(data) if data else list(self)


class PackedPrompt(Struct, frozen=True):
    """A prompt as the JSON that is sent. A string or a list could take ten times the memory."""

    data: bytes
    length: int  # the text's in UTF-8, or how many tokens

    @property
    def is_text(self) -> bool:
        return self.data.startswith(b'"')

    def unpacked(self) -> str | list[int]:
        return (
            json.decode(self.data, type=str)
            if self.is_text
            else json.decode(self.data, type=list[int])
        )

    def extended(self, more: str | list[int]) -> PackedPrompt:
        if not more:
            return self
        start = memoryview(self.data)[:-1]
        rest = json.encode(more)[1:]
        if isinstance(more, str):
            return PackedPrompt(b"".join((start, rest)), self.length + len(more.encode()))
        return PackedPrompt(b",".join((start, rest)), self.length + len(more))


RawPrompt = str | list[int] | PackedPrompt


class RawRequest(EngineRequest, frozen=True, kw_only=True):
    prompt: RawPrompt
    markers: tuple[str, ...] = ()  # special tokens that must stay in the output text
    wants_defaults: bool = False  # we do not know the model's sampling defaults
    tools: list[dict[str, Any]] = []  # those that may be called, in the shape of Chat Completions


class ChatRequest(EngineRequest, frozen=True, kw_only=True):
    messages: list[ChatMessage]
    tools: list[dict[str, Any]] = []  # in the shape of Chat Completions
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None  # with "required": this one
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    template_kwargs: dict[str, Any] = {}
    continues: bool = False  # the model goes on with the last message
    streamed: bool = True  # to the client. What an engine returns beside the text depends on it
    choice: tuple[int, int] | None = None  # its index, and how many the client asked for


class Chunks(Struct, frozen=True):
    """Consecutive, non-empty chunks of one kind, with their boundaries kept."""

    channel: Literal["raw", "reasoning", "text"]
    texts: list[str]
    logprobs: list[Logprob] = []
    written: int = 0  # the request's tokens up to the end of this read, if the engine says


class CallFragment(Struct, frozen=True):
    """Part of a call, in chat mode. Fragments with one index join up to one call."""

    index: int
    name: str = ""
    arguments: str = ""


class Ending(Struct, frozen=True):
    finish: Literal["stop", "length", "error"]  # "stop" only for the engine's stop or tool_calls
    reported: str | None = None
    usage: Usage | None = None
    stop_sequence: str | None = None
    error: Problem | None = None  # with "error": an error event, an abort, a broken stream
    extras: ReplyExtras | None = None


class Lengths(Struct, frozen=True):
    """The numbers of tokens that a refusal names. 0: it does not name that one."""

    context: int = 0
    longest_prompt: int = 0  # where that is a limit of its own
    longest_output: int = 0
    prompt: int = 0
    needed: int = 0  # the prompt's, and perhaps the token limit too
    trusted: bool = False  # they cannot be a quotation from the request


class EngineError(Problem):
    """The engine could not be reached, or refused."""

    said: str = ""  # the engine's own words, if another request might be taken
    lengths: Lengths = Lengths()

    @property
    def transient(self) -> bool:
        return False


class EngineUnavailable(EngineError):
    """Down, loading, overloaded or timed out: worth another try, perhaps on another engine."""

    @property
    def transient(self) -> bool:
        return True


class EngineBusy(EngineUnavailable):
    """It is up, and has turned a request away because it has too many."""


class Stream(Protocol):
    ending: Ending | None  # set by the read that returns the last output, which may be none

    async def read(self) -> list[Chunks | CallFragment]:
        """Wait for output, and return all that has arrived. Faults become the `ending`."""

    def pause(self) -> None:
        """Leave what arrives in the kernel until the next `read` or `poll`."""

    def poll(self) -> list[Chunks | CallFragment] | None:
        """`read` without the wait, after a `pause`. None if only a `read` can tell what came."""

    def close(self) -> None:
        """Abort the generation unless it has ended. Always call it; twice is harmless."""


RawObject = dict[str, Raw]


class Forwarded(Protocol):
    """A reply that is passed on as it is. Reading it raises EngineError."""

    usage: Usage  # as far as the engine has reported it

    async def whole(self, count: Callable[[int], None]) -> RawObject | list[Raw]:
        """`count` is told the size of each piece that arrives, and may raise."""

    async def events(self) -> list[RawObject]:
        """The next of a stream, or none at its end."""

    def close(self) -> None: ...


@runtime_checkable
class Forwarder(Protocol):
    """An engine that has OpenAI's other routes."""

    def takes_salt(self, path: str) -> bool: ...

    async def forward(self, path: str, body: dict[str, Any], salt: str | None) -> Forwarded: ...


class Engine(Protocol):
    kind: str
    url: str  # without credentials: it is logged
    capabilities: Capabilities

    async def models(self) -> list[ModelCard]: ...

    async def healthy(self) -> bool: ...

    async def generate(self, request: RawRequest | ChatRequest) -> Stream:
        """Start a generation. Raises EngineError if the engine does not accept it."""

    async def render(self, request: ChatRequest) -> str | list[int]:
        """Have the engine apply its own chat template."""

    async def tokenize(self, model: str, text: str, *, special: bool = True) -> list[int]:
        """Adds no BOS. With `special` false, control tokens stay text where the engine can."""

    async def start_tokens(self, model: str) -> list[int]:
        """What it puts before a prompt that is text."""

    async def detokenize(self, model: str, tokens: list[int]) -> str: ...

    async def chat_template(self) -> tuple[str, dict[str, str]] | None:
        """The template and its special tokens (`bos_token`...), if the engine serves them."""

    async def close(self) -> None: ...
