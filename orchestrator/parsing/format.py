"""A format: how one model family spells reasoning and calls, as data."""

import re
from dataclasses import dataclass
from functools import cached_property

from orchestrator.parsing.envelope import JsonEnvelope, PythonCalls
from orchestrator.parsing.messages import ChannelMessages, TypedMessages
from orchestrator.parsing.named import NameThenJson
from orchestrator.parsing.notation import JSON, quote
from orchestrator.parsing.reading import Body, Markers
from orchestrator.parsing.scanner import without_suffix
from orchestrator.parsing.tagged import TaggedValues

THINK = Markers("<think>", "</think>")

# What a tokenizer may have as one token, within a marker that spans several.
_TOKEN = re.compile(r'\]<\]\w+\[>\[|<[^<>\s="]+>|\[/?[A-Z_]+\]|｜DSML｜|◁/?\w+▷')


@dataclass(frozen=True)
class CallSpelling:
    """One right way to write a batch of calls, for grammars and tests.

    A batch is `batch_open`, its calls joined by `separator`, and `batch_close`. A call is
    `before_arguments(name, index)`, the arguments in `style`, and `after_arguments`.
    """

    head: str  # with NAME for the name, and INDEX (from 0) or ORDINAL (from 1) for the position
    after_arguments: str
    separator: str = ""
    batch_open: str = ""
    batch_close: str = ""
    style: str | None = "json"  # xgrammar's name for the arguments' notation, if it has one

    def before_arguments(self, name: str, index: int = 0) -> str:
        head = self.head.replace("INDEX", str(index)).replace("ORDINAL", str(index + 1))
        return head.replace("NAME", quote(name)[1:-1])


@dataclass(frozen=True)
class Format:
    name: str
    call: Markers  # around each call
    body: Body | ChannelMessages | TypedMessages
    batch: Markers | None = None  # around all of them
    reasoning: Markers | None = None
    older_reasoning: Markers | None = None  # also read, never written
    wrappers: tuple[str, ...] = ()  # dropped from prose
    end_of_turn: tuple[str, ...] = ()
    unmarked: bool = False  # an output that is nothing but calls of offered tools needs no marker
    suffixed: bool = False  # any tag may have a checkpoint's suffix: `<think:6124c78e>`
    after_reasoning: str = ""  # what the model writes after it closes reasoning, whatever follows
    answer_start: str = ""  # what must then precede a plain answer
    spelled: CallSpelling | None = None  # where the markers alone do not give the spelling
    aliases: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()  # patterns that this format's templates all match

    def __post_init__(self) -> None:
        if self.unmarked and not isinstance(self.body, JsonEnvelope | PythonCalls):
            raise ValueError(f"Format {self.name!r}: only JsonEnvelope calls can be unmarked.")
        if not self.call.open and not self.unmarked:
            raise ValueError(f"Format {self.name!r} needs a marker that opens a call.")
        if self.reasoning and not all(self.reasoning):
            raise ValueError(f"Format {self.name!r} needs a marker at each end of reasoning.")

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The control tokens in this format's markup, which an engine must leave in the text."""
        outer = (*(self.batch or self.call), *self.reasoning_opens, *self.reasoning_closes)
        inner = (*self.call, *self.body.markers, *self.wrappers, *self.end_of_turn)
        tokens = [
            token for marker in outer if marker for token in _TOKEN.findall(marker) or [marker]
        ]
        tokens += [token for marker in inner for token in _TOKEN.findall(marker)]
        if isinstance(self.body, NameThenJson) and "<" in self.body.notation.opening_quote:
            tokens.append(self.body.notation.opening_quote.replace("\\", ""))
        return tuple(dict.fromkeys(tokens))

    @cached_property
    def reasoning_opens(self) -> tuple[str, ...]:
        return tuple(pair.open for pair in (self.reasoning, self.older_reasoning) if pair)

    @cached_property
    def reasoning_closes(self) -> tuple[str, ...]:
        return tuple(pair.close for pair in (self.reasoning, self.older_reasoning) if pair)

    @cached_property
    def interruptions(self) -> tuple[str, ...]:
        """Markers that cannot be part of a call, outside its values."""
        if isinstance(self.body, TypedMessages):
            return self.call.open, *self.body.markers
        if isinstance(self.body, ChannelMessages):
            return self.body.start, self.body.channel
        markers = (self.call.open, *(self.batch or ()), *self.reasoning_closes)
        return tuple(marker for marker in markers if marker)

    @property
    def reasoning_start(self) -> str | None:
        return self.reasoning.open if self.reasoning else None

    @property
    def reasoning_end(self) -> str | None:
        """Text to append to a prompt to close reasoning, so that the answer or a call follows."""
        return self.reasoning.close + self.after_reasoning if self.reasoning else None

    @property
    def call_start(self) -> str | None:
        """The marker that begins a batch of calls."""
        return (self.batch or self.call).open or None

    def opens_thinking(self, prompt_tail: str) -> bool:
        """Whether a prompt that ends like this leaves reasoning open."""
        tail = prompt_tail.rstrip()
        tail = without_suffix(tail[-128:]) if self.suffixed else tail
        return any(tail.endswith(marker.rstrip()) for marker in self.reasoning_opens)

    @cached_property
    def spelling(self) -> CallSpelling:
        if self.spelled:
            return self.spelled
        body, after = self.body, self.call.close
        style = None
        if isinstance(body, JsonEnvelope):
            head, after = f'{{"{body.name_key}": "NAME", "{body.arguments_key}": ', "}" + after
        elif isinstance(body, NameThenJson):
            head = f"{body.before_name}NAME{':INDEX' * body.numbered}{body.after_name}"
            if body.fence:
                head, after = f"{head}{body.fence.open}\n", f"\n{body.fence.close}{after}"
        elif isinstance(body, TaggedValues):
            head = f"{''.join(body.before_name)}NAME{body.after_name}"
        else:
            raise ValueError(f"Format {self.name!r} has a body of its own: give it `spelled`.")
        if not isinstance(body, TaggedValues) and body.notation is JSON:
            style = "json"
        return CallSpelling(self.call.open + head, after, "", *(self.batch or ("", "")), style)
