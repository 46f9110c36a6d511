"""What a response's events add up to. Only `fold` writes to it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from orchestrator.core import ids
from orchestrator.core.access import Ownership, ownership_of
from orchestrator.core.citations import annotation_of
from orchestrator.core.defaults import without_defaults
from orchestrator.core.events import (
    DEFAULT_DISPLAY,
    ApprovedAnswer,
    BatchJudged,
    CallCheckpointed,
    CallParsed,
    CallResumed,
    CallReturned,
    CallSuspended,
    Channel,
    CitedSpan,
    Dispatched,
    Ended,
    Erased,
    Failure,
    FinalStatus,
    Finish,
    GenerationFinished,
    GenerationStarted,
    Guarded,
    GuardStage,
    Requested,
    ResultReceived,
    RuledCall,
    Ruling,
    StopRequested,
    Usage,
)
from orchestrator.core.items import Item, Logprob, Message, OutputText, Reasoning, ReasoningText
from orchestrator.core.request import Request
from orchestrator.core.tools import ListedTool

_UNSET = Request()


class OpenItem(Struct):
    """The reasoning or message that is being written."""

    channel: Channel
    index: int
    id: str
    parts: list[str] = []
    logprobs: list[Logprob] = []
    citations: list[CitedSpan] = []
    offset: int = 0  # of its text in the generation's, once it has a citation

    def last(self, characters: int) -> str:
        """The end of its text so far."""
        first = len(self.parts)
        left = characters
        while first and left > 0:
            first -= 1
            left -= len(self.parts[first])
        return "".join(self.parts[first:])[max(-left, 0) :]

    def item(
        self, status: Literal["in_progress", "completed", "incomplete"]
    ) -> Message | Reasoning:
        text = "".join(self.parts)
        if self.channel == "reasoning":
            return Reasoning(id=self.id, content=[ReasoningText(text)], status=status)
        annotations = list(map(annotation_of, self.citations)) if self.citations else []
        content = OutputText(text, annotations, self.logprobs)
        return Message(id=self.id, role="assistant", content=[content], status=status)


class Generation(Struct):
    number: int
    started: GenerationStarted
    first_item: int  # where its items begin in the output
    model: str = ""
    wrote: bool = False
    holds_text: bool = False  # until its verdict says whether it is tried again
    awaits_review: bool = False  # its text becomes no item, since a guard asked for approval
    answer: list[str] = []  # its text, without the reasoning
    citations: list[CitedSpan] = []  # by their places in that text
    calls: list[CallParsed] = []
    finished: GenerationFinished | None = None
    judged: BatchJudged | None = None

    @property
    def is_automatic_summary(self) -> bool:
        return self.started.summarising and self.started.keeps_ends

    @property
    def failure(self) -> Failure | None:
        return self.finished.failure if self.finished else None

    @property
    def finish(self) -> Finish | None:
        """How it really ended: some engines say `stop` when they hit the token limit."""
        if self.finished is None:
            return None
        limit = self.started.max_tokens
        reached = limit is not None and self.finished.usage.output_tokens >= limit
        return "length" if reached and self.finished.finish == "stop" else self.finished.finish


class CallState(Struct):
    """A call that the gate has let through, or that an approval has brought back."""

    slot: str
    ruling: Ruling
    text: RuledCall
    approval_id: str | None = None
    index: int | None = None  # of its item, once it has one
    digest: str | None = None  # of its approval request, once that is made
    dispatched: Dispatched | None = None
    rejected: bool = False  # that dispatch did not run
    received: ResultReceived | None = None  # only until it has been fitted
    returned: CallReturned | None = None
    resumed: CallResumed | None = None
    checkpoint: CallCheckpointed | None = None
    suspended: CallSuspended | None = None
    asked: bool = False  # its suspension's questions are shown
    usage: Usage | None = None  # its sub-agent's


class State(Struct):
    requested: Requested
    output: list[Item] = []
    open_item: OpenItem | None = None
    listed: dict[str, list[ListedTool]] = {}
    warnings: list[str] = []
    generations: list[Generation] = []
    calls: dict[str, CallState] = {}
    guarded: dict[tuple[GuardStage, str], list[Guarded]] = {}  # by stage and slot
    reviews: int = 0  # how many texts it has put up for approval
    sign_ins: int = 0  # how many of its listings wait for one
    released: ApprovedAnswer | None = None  # which it gives in place of generating
    answered: int = 0  # how many of the request's approvals and resumptions are logged
    asides: dict[int, Message] = {}  # what only the model is told, before that output index
    abandoned: set[int] = set()  # output indexes that enter no prompt
    usage: Usage = field(default_factory=Usage)
    stop: StopRequested | None = None
    handed_over: bool = False
    takeovers: int = 0
    crashes: int = 0  # takeovers that no handover preceded
    ended: Ended | None = None
    erased: Erased | None = None
    rerouted: Requested | None = None  # `assignment`, with a fallback's name and defaults
    reassigned: Requested | None = None  # `requested`, as the last handoff has changed it
    handoff_due: str | None = None  # the tool of one that was called, and has yet to be made
    handed_off_after: int = 0  # how many generations earlier agents had
    listings: int = 0  # with those of earlier agents
    # These follow from the others. They are fields because every step reads them.
    id: str = ""
    model: str = ""  # the one that generates now, or did last
    request: Request = _UNSET  # with the defaults of that model

    def __post_init__(self) -> None:
        self.id = self.requested.id
        self.model = self.requested.model
        self.request = self.requested.content.request
        self.handoff_due = self.requested.handoff_due

    @property
    def assignment(self) -> Requested:
        """With the agent, the model, the providers and the request that hold now."""
        return self.reassigned or self.requested

    @property
    def agent(self) -> str | None:
        return self.assignment.agent

    @property
    def own_request(self) -> Request:
        """With no model's defaults."""
        return without_defaults(self.assignment.content.request, self.assignment.defaults)

    @property
    def ownership(self) -> Ownership:
        return ownership_of(self.requested, erased=self.erased is not None)

    @property
    def providers(self) -> dict[str, str]:
        """Each provider's label, and the name of its display."""
        if self.requested.version == 1:  # which had them among the request's tools alone
            return {tool.server_label: DEFAULT_DISPLAY for tool in self.request.servers}
        return (self.reassigned or self.requested).providers

    @property
    def guards(self) -> dict[str, tuple[GuardStage, ...]]:
        return self.assignment.guards

    @property
    def last_generation(self) -> Generation | None:
        return self.generations[-1] if self.generations else None

    @property
    def answer(self) -> str:
        if self.released is not None:
            return self.released.message
        return "".join(self.generations[-1].answer) if self.generations else ""

    @property
    def citations(self) -> list[CitedSpan]:
        """Of `answer`."""
        if self.released is not None:
            return self.released.citations
        return self.generations[-1].citations if self.generations else []

    @property
    def status(self) -> FinalStatus | Literal["in_progress"]:
        return self.ended.status if self.ended else "in_progress"

    @property
    def called_off(self) -> bool:
        """Did somebody ask for it to be cancelled? A caller who merely left did not."""
        return self.stop is not None and self.stop.cause == "cancel"

    @property
    def dispatched(self) -> bool:
        """Has a call been sent for it, here or by a response whose result it has copied?"""
        calls = self.calls.values()
        return any(c.dispatched or (c.returned and c.returned.recorded_in) for c in calls)

    @property
    def failed_early(self) -> bool:
        """Did it fail before any output or call? Its caller then gets an error, and may retry."""
        if self.status != "failed" or self.calls or self.requested.background:
            return False
        return not any(generation.wrote for generation in self.generations)

    def items(self) -> list[Item]:
        """The output, with the text so far of an item that is still being written."""
        items = self.output.copy()
        if self.open_item:
            items[self.open_item.index] = self.open_item.item("in_progress")
        return items

    def input_items(self) -> list[Item]:
        return with_ids(self.request.input, self.id)

    def history(self) -> list[Item]:
        """What this response adds to its session's prompts: its input, then its output."""
        if not self.asides and not self.abandoned:
            return [*self.request.input, *self.output]
        items = self.request.input.copy()
        for index in range(len(self.output) + 1):
            if index in self.asides:
                items.append(self.asides[index])
            if index < len(self.output) and index not in self.abandoned:
                items.append(self.output[index])
        return items


def with_ids(items: Iterable[Item], log_id: str, start: int = 0) -> list[Item]:
    """Give ids to the items that a client sent without one."""
    return [
        item
        if item.id
        else replace(item, id=ids.item_id(item.prefix, log_id, ids.slot(ids.INPUT, n)))
        for n, item in enumerate(items, start)
    ]
