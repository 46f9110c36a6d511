"""The shape of a timeline, as `show --json` and the REST API give it.

Times are Unix milliseconds, and `seq` is the number of the event in its response's log.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from orchestrator.audit.inspect.comparison import Conduct, Verdict
from orchestrator.core import events as ev

Content = Literal["kept", "unstored", "erased", "withheld", "missing"]
Standing = Literal["asked", "approved", "denied"]


class Said(Struct, omit_defaults=True):
    """An item of a request's input."""

    who: str  # a role, or the item's type
    text: str
    images: int = 0
    item: int | None = None  # its place in the input or among those added, to ask for its images


class Link(Struct):
    """Another response."""

    id: str
    at: int
    status: str
    model: str
    agent: str | None


class ApprovalAnswer(Struct):
    """To a request for approval."""

    approved: bool
    at: int
    key: str | None
    user: str | None
    response: str


class Raw(Struct):
    """A run of a generation's output, before parsing."""

    # `inserted` is ours, to steer it; `discarded` was written again under a grammar.
    source: Literal["model", "inserted", "discarded"]
    text: str


class WrittenCall(Struct):
    name: str
    arguments: str
    complete: bool
    action: ev.Action | None = None
    reason: str = ""


class CitedSource(Struct):
    source: str  # its label
    title: str
    place: str  # a URL, or a file's id
    statements: list[str]


class GenerationStep(Struct, tag="generation"):
    seq: int
    at: int
    number: int
    engine: str
    mode: str
    format: str | None
    summarising: bool
    model: str
    raw: list[Raw] = []
    reasoning: str = ""
    text: str = ""
    sources: list[CitedSource] = []
    calls: list[WrittenCall] = []
    ended_at: int | None = None
    finish: ev.Finish | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    without: list[str] = []  # what the engine refused, and so was asked without
    verdict: ev.Verdict | None = None
    refused: bool = False  # it had calls, and they did not pass
    message: str = ""  # why it failed, or did not pass
    agent: str | None = None


class CallStep(Struct, tag="call"):
    seq: int
    at: int
    server: str
    tool: str
    arguments: str
    approval: str | None
    dispatches: int = 0
    by_client: bool = False  # the client ran it, and the result is its word
    ended_at: int | None = None
    outcome: ev.Outcome | None = None
    result: str = ""
    notice: str | None = None  # what we told the model besides
    images: int = 0
    cut_from: int | None = None  # the result's whole size in bytes, if it was cut
    recorded_in: str | None = None  # the tool was not called: this is that response's result
    id: str | None = None  # of its item
    sub_agents: list[Link] = []
    progress: str | None = None  # the last that its tool reported


class ApprovalStep(Struct, tag="approval"):
    seq: int
    at: int
    id: str
    server: str
    tool: str
    arguments: str
    standing: Standing
    actor: str | None = None  # the id of the key that answered
    awaiting: bool = False
    answer: ApprovalAnswer | None = None
    is_question: bool = False  # a tool's own, or a sign-in: not whether a call may run


class NoteStep(Struct, tag="note"):
    seq: int
    at: int
    text: str
    routine: bool = False  # it tells of nothing that changed the response's course


Step = GenerationStep | CallStep | ApprovalStep | NoteStep


class Compared(Struct):
    """A fork, beside its original."""

    verdict: Verdict
    before: Conduct
    after: Conduct


class ResponseTimeline(Struct):
    id: str
    tenant: str
    actor: str | None
    model: str
    api: str
    parent: str | None
    follows: str | None  # the response whose history and reply its input repeats
    root: str  # the first response of its session, or its conversation
    conversation: str | None
    called_by: str | None
    at: int
    ended_at: int | None
    status: str
    ended_by: str | None
    error: str | None
    input_tokens: int
    output_tokens: int
    content: Content
    hidden: bool  # from its tenant
    events: int
    instructions: str | None
    input: list[Said]
    steps: list[Step]
    user: str | None = None
    agent: str | None = None
    metadata: dict[str, str] = {}
    repeated: int = 0  # how many items of its input are left out, since they were sent before
    added: list[Said] = []  # to its conversation, since the response before
    branches: list[Link] = []  # the responses that go on from it, other than the next one shown
    forks: list[Link] = []
    compared: Compared | None = None  # of a fork that has ended, among a session's turns
    caller: str | None = None  # the response of `called_by`


class Timeline(Struct):
    id: str
    responses: list[ResponseTimeline]  # oldest first


class Turns(Struct):
    """Part of a session, as a conversation."""

    id: str
    root: str
    line: list[str]  # every response of the branch that `id` is on, oldest first
    turns: list[ResponseTimeline]
    added: list[Said]  # to its conversation, since the last response
