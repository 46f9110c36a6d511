"""Everything that can happen to a response, as it is stored.

An event's own fields are content-free: ids, counts, reasons, a dispatch's tool. Whatever a user,
model or tool wrote is under `content`, which `store: false` never commits and erasure drops. It
then reads as empty, and the rest still folds. Times (`at`) are Unix milliseconds.

These types are the storage format. Add fields with defaults; never rename or reinterpret one.
They hold no limits, so they read whatever was stored.
"""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import astuple

from orchestrator.core.items import CallError, Item, Logprob
from orchestrator.core.request import Request
from orchestrator.core.tools import ActionKind, ClientToolSpec, ListedTool

VERSION = 2
DEFAULT_DISPLAY = "tool_call"
GUARD_DENIED = "guard_denied"  # the code of a failure
HANDOFF = "handoff"  # the label and the display of the provider whose calls change the agent

Channel = Literal["reasoning", "text"]
Finish = Literal["stop", "length", "error", "cancelled", "abandoned"]
FinalStatus = Literal["completed", "incomplete", "failed", "cancelled"]
EndedBy = Literal[
    "answer", "client_calls", "approval", "refused_batch", "limit", "truncation", "error", "cancel"
]
Verdict = Literal["passed", "truncated", "failed", "cancelled", "malformed", "unmet"]
Action = Literal[
    "dispatch",  # we run it
    "ask",  # it waits for approval
    "hand_back",  # the client runs it
    "reject",  # it fails alone, and the model is told
    "refuse",  # its batch did not pass; shown as an incomplete call
    "withhold",  # a client call that is not shown
]
Outcome = Literal["ok", "error", "unknown", "not_run"]
StopCause = Literal["cancel", "caller_left", "error"]
GuardStage = Literal["input", "call", "result", "answer", "reasoning", "media"]
Decision = Literal["allow", "change", "deny", "ask"]
ToolKind = Literal["function", "custom", "tool_search", "server", ActionKind]


class _Record(Struct, frozen=True, omit_defaults=True):
    pass


class _Event(_Record, tag_field="type", frozen=True, kw_only=True):
    pass


class Usage(_Record, frozen=True):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )

    def beyond(self, earlier: Usage) -> Usage:
        pairs = zip(astuple(self), astuple(earlier), strict=True)
        return Usage(*(max(now - before, 0) for now, before in pairs))


class Failure(_Record, frozen=True):
    """The kind of an error. Its message may quote content, and is kept with the content."""

    code: str
    status: int = 500
    param: str | None = None
    transient: bool = False  # the same generation may work if it is tried again
    retry_after: float | None = None  # seconds, if a wait was asked for


class Note(_Record, frozen=True):
    message: str = ""


class Rules(_Record, frozen=True):
    """What shapes a response besides its request. These defaults are part of the format."""

    # The operator's settings.
    max_iterations: int = 32
    max_batch_calls: int = 256
    max_calls_in_flight: int = 32
    repair_attempts: int = 0
    answer_retries: int = 0
    auto_compact: bool = False
    engine_retries: int = 2
    max_takeovers: int = 3
    reasoning_events: str = "openai"
    # What the caller's API can carry.
    objects_only: bool = False  # a call's arguments must be a JSON object
    can_ask: bool = True  # a response can end with a request for approval
    hides_retries: bool = False  # an answer with a schema is shown only once it is final
    shows_summary: bool = False  # reasoning is shown as its own summary too


class ConversationView(_Record, frozen=True):
    """What a response read: a conversation's first events, less some of its responses."""

    id: str
    events: int
    skipped: list[str] = []


class Envelope(_Record, frozen=True):
    """A response's own key for `encrypted_content`, and that key wrapped by the server's."""

    key: bytes
    wrapped: str


class Approval(_Record, frozen=True):
    """A verified answer to an approval request. The arguments are the logged ones."""

    request_id: str
    approved: bool
    server: str
    tool: str
    arguments: str = ""
    kind: ToolKind = "server"  # any other is the client's to run
    namespace: str | None = None


class Question(_Record, frozen=True):
    """What a suspended call needs a yes or a no to. Clients see an approval request."""

    id: str  # its provider's own
    server: str
    tool: str
    arguments: str


class Answer(_Record, frozen=True):
    question: str
    approved: bool
    reason: str | None = None
    values: dict[str, Any] | None = None  # of a form: see `elicitation.py`


class Suspension(_Record, frozen=True):
    kept: str = ""  # for its provider, which gets it back. The log has it encrypted
    questions: list[Question] = []
    answers: list[Answer] = []
    held: ResultReceived | None = None  # the tool has run, and its result is under review
    polls: bool = False  # its work goes on elsewhere, so resuming it is safe to repeat
    is_open: bool = False  # its tool is running, and waits for the answers


class Resumption(_Record, frozen=True):
    """A suspended call that a request takes up, as the log has it, with the verified answers."""

    id: str = ""  # of the suspension
    origin: str = ""
    server: str = ""
    tool: str = ""
    arguments: str = ""
    suspension: Suspension = Suspension()
    usage: Usage = Usage()  # of its sub-agent, as earlier responses have counted it


class RequestContent(_Record, frozen=True):
    request: Request = field(default_factory=Request)
    ignored_tools: list[str] = []  # hosted tools that were left out
    envelope: Envelope | None = None
    approvals: list[Approval] = []
    resumptions: list[Resumption] = []
    asked: Request | None = None  # of a served agent: the caller's own request, less its input


class Requested(_Event, tag="requested", frozen=True, kw_only=True):
    version: int
    id: str
    at: int
    tenant: str
    model: str  # by its own name. The request has the name that the caller gave
    api: str = "responses"  # a label for lists and metrics. Nothing is decided by it
    purpose: Literal["respond", "compact", "hold"] = "respond"  # hold: keep the input, no output
    actor: str | None = None  # the id of the API key
    user: str | None = None  # a fact, so that usage outlasts the content
    owner: str | None = None  # the user whose session it is, and who may read it
    agent: str | None = None  # the name of the agent that began it
    served_as: str | None = None  # the name of the agent that the caller asked for, as a model
    handoff_due: str | None = None  # the tool of a handoff that the last response ended before
    parent: str | None = None
    parent_head: bytes | None = None  # the parent's hash, at which this chain starts
    root: str | None = None  # the session's first response, if this is not it
    follows: str | None = None  # the response whose history and reply its input repeats
    resent_root: str | None = None  # the first of those, for lists. Nothing is decided by either
    conversation: ConversationView | None = None
    called_by: str | None = None  # the call item whose tool, or the response whose fork, this is
    delegated: bool = False  # a sub-agent's: its approvals and usage go to that call
    stored: bool = True  # is the content committed?
    visible: bool = True  # may the tenant read it back?
    background: bool = False
    idempotency_key: str | None = None  # keyed digests of the key and of the body
    body_digest: str | None = None
    retry_digest: str | None = None  # keyed, of the caller and the request: a retry has the same
    continues: str | None = None  # the earlier attempt at this request, whose work it copies
    first_choice: str | None = None  # the id of the completion, if this is a later choice of it
    rules: Rules = Rules()
    providers: dict[str, str] = {}  # each one's label, and the name of its display
    fallback: tuple[str, ...] = ()  # the only other models that may answer
    defaults: dict[str, Any] = {}  # the request's values that are the model's and not the caller's
    guards: dict[str, tuple[GuardStage, ...]] = {}  # in their order, with what each checks
    content: RequestContent = RequestContent()

    @property
    def session(self) -> str:
        """As people see it: its first response or its conversation, also across resent turns."""
        return self.resent_root or self.root or self.id

    @property
    def is_fork(self) -> bool:
        return (self.called_by or "").startswith("resp_")


class Rerouted(_Event, tag="rerouted", frozen=True, kw_only=True):
    """From here on another model generates, and its defaults take the place of the last one's."""

    at: int
    model: str
    cause: str  # an error's code: why the last model was left
    defaults: dict[str, Any] = {}


class Assignment(_Record, frozen=True):
    request: Request = field(default_factory=Request)  # with no input


class Reassigned(_Event, tag="handed_off", frozen=True, kw_only=True):
    """From here on another agent has the response. These take the place of `Requested`'s."""

    at: int
    agent: str
    model: str
    fallback: tuple[str, ...] = ()
    defaults: dict[str, Any] = {}
    providers: dict[str, str] = {}
    guards: dict[str, tuple[GuardStage, ...]] = {}
    content: Assignment = Assignment()


class ToolListing(_Record, frozen=True):
    tools: list[ListedTool] = []
    warnings: list[str] = []  # for the caller, such as of a misspelt name in an allow list


class ToolsListed(_Event, tag="tools_listed", frozen=True, kw_only=True):
    at: int
    server: str
    shown: bool = True  # false if the history already has a list of this server
    content: ToolListing = ToolListing()


class ListingSuspended(_Event, tag="listing_suspended", frozen=True, kw_only=True):
    """The server lists its tools only once the user has signed in. See `sign_in`."""

    at: int
    server: str
    number: int  # of its request
    content: Note = Note()  # that request's arguments


class Prompting(_Record, frozen=True):
    """With the history, all that it takes to make a generation's prompt again."""

    prompt_hash: str = ""
    sampling: dict[str, Any] = {}
    options: dict[str, Any] = {}  # the template's variables and the model's prompting settings
    end_tokens: tuple[str, ...] = ()  # where the parser ended the text, besides its format's own
    lead: str = ""  # what the parser read first, where the prompt ended inside a message


class GenerationStarted(_Event, tag="generation_started", frozen=True, kw_only=True):
    at: int  # also the template's clock
    engine: str
    mode: Literal["raw", "chat"]
    format: str | None = None
    template: str | None = None  # its hash
    thinking: bool = False  # the prompt left reasoning open
    max_tokens: int | None = None
    summarising: bool = False
    dropped: int = 0  # how many of the oldest turns were left out
    keeps_ends: bool = False  # its summary, or those turns, spare the first and newest messages
    first_room: int = 0  # for how many characters of that first message
    content: Prompting = Prompting()


class Continuation(_Record, frozen=True):
    inserted: str = ""  # our own text, which the parser reads as if the model had written it
    pieces: list[tuple[Channel, str]] = []
    discarded: str = ""  # what the model wrote before, which the parser never saw


class GenerationContinued(_Event, tag="generation_continued", frozen=True, kw_only=True):
    """The generation goes on in a second engine request, such as one with a grammar."""

    at: int
    reason: str
    content: Continuation = Continuation()


class Deltas(_Record, frozen=True):
    raw: list[str] = []  # the engine's chunks, boundaries kept
    pieces: list[tuple[Channel, str]] | None = None  # what the parser made of them; None: the same
    logprobs: list[Logprob] = []


class DeltasReceived(_Event, tag="deltas", frozen=True, kw_only=True):
    """Chunks that were read together.

    `channel` is where they went unchanged or, in chat mode, where the engine put them.
    """

    channel: Literal["reasoning", "text", "call"] | None = None
    content: Deltas = Deltas()


def pieces_of(event: DeltasReceived | GenerationContinued) -> list[tuple[Channel, str]]:
    if isinstance(event, GenerationContinued):
        return event.content.pieces
    if event.content.pieces is not None:
        return event.content.pieces
    if event.channel == "text" or event.channel == "reasoning":
        return [(event.channel, text) for text in event.content.raw]
    return []


class CitedSpan(_Record, frozen=True, kw_only=True):
    """A source for the text from `start` to `end`, in code points."""

    start: int
    end: int
    source: str = ""  # its label
    title: str = ""
    url: str = ""
    file_id: str = ""
    marker: str | None = None  # what the model wrote at `end`. One for several is with the first
    inserted: int = 0  # how many characters before `end` are the source's name, in its place
    container_id: str = ""  # if the text names a file that code wrote


class CitedSpans(_Record, frozen=True):
    citations: list[CitedSpan] = []  # by their places in all of the generation's text


class SourcesCited(_Event, tag="sources_cited", frozen=True, kw_only=True):
    """The text so far ends with a statement that has a source."""

    content: CitedSpans = CitedSpans()


class CallText(_Record, frozen=True):
    name: str = ""
    arguments: str = ""
    namespace: str | None = None  # of a client's call that was approved


class CallParsed(_Event, tag="call_parsed", frozen=True, kw_only=True):
    complete: bool  # whole, and its arguments are JSON
    content: CallText = CallText()


class ReplyExtras(_Record, frozen=True):
    """What an engine returned beside the text, by where in its reply. We do not read it.

    Each value is JSON, which as objects would take ten times the memory.
    """

    reply: dict[str, str] = {}
    choice: dict[str, str] = {}
    message: dict[str, str] = {}


class FinishContent(_Record, frozen=True):
    message: str = ""
    stop_sequence: str | None = None
    extras: ReplyExtras | None = None


class GenerationFinished(_Event, tag="generation_finished", frozen=True, kw_only=True):
    at: int
    finish: Finish
    reported: str | None = None  # the engine's own word
    usage: Usage = Usage()
    recorded_in: str | None = None  # the earlier attempt that generated it
    without: list[str] = []  # what the engine refuses, and was therefore asked without
    failure: Failure | None = None
    moves_on: bool = False  # it failed before any output, and another replica or model is to try
    redacted: bool = False  # guards kept some of its output, and so its raw text, out of the log
    content: FinishContent = FinishContent()


class Ruling(_Record, frozen=True):
    action: Action
    kind: ToolKind = "server"
    server: str = ""


class RuledCall(_Record, frozen=True):
    name: str = ""  # the tool's own name, which the model may have seen with a prefix
    arguments: str = ""
    namespace: str | None = None
    reason: str = ""


class Judgement(_Record, frozen=True):
    calls: list[RuledCall] = []
    message: str = ""


class BatchJudged(_Event, tag="batch_judged", frozen=True, kw_only=True):
    """The gate's verdict on the last generation, with one ruling for each of its calls."""

    verdict: Verdict
    rulings: list[Ruling] = []
    code: str | None = None  # why it was malformed or unmet
    repair: bool = False  # the model is told, and generates again
    content: Judgement = Judgement()


class Guarded(_Event, tag="guarded", frozen=True, kw_only=True):
    """One guard's decision. What it let through is in the same commit; what it removed, nowhere."""

    at: int
    guard: str
    stage: GuardStage
    slot: str = ""  # of the call, or the first of the answer's generation. Empty for the input
    decision: Decision
    fault: Literal["raised", "timeout", "invalid"] | None = None  # why it denied without deciding
    content: Note = Note()  # its reason


class Review(_Record, frozen=True):
    """What a guard asks about. Clients see it as the arguments of an approval request."""

    text: str = ""
    guard: str = ""
    reason: str = ""
    tool: str | None = None  # of a result
    citations: list[CitedSpan] = []  # of an answer


class ReviewAsked(_Event, tag="review_asked", frozen=True, kw_only=True):
    number: int
    stage: GuardStage
    content: Review = Review()


class ApprovedAnswer(_Record, frozen=True):
    message: str = ""
    citations: list[CitedSpan] = []


class AnswerReleased(_Event, tag="answer_released", frozen=True, kw_only=True):
    """The answer that an earlier response held back has been approved, and is this one's."""

    content: ApprovedAnswer = ApprovedAnswer()


class ApprovalAsked(_Event, tag="approval_asked", frozen=True, kw_only=True):
    call: str  # a slot
    digest: str  # keyed, of the request item: an unstored one is checked against it


class ApprovalAnswered(_Event, tag="approval_answered", frozen=True, kw_only=True):
    call: str
    request_id: str
    approved: bool
    server: str
    tool: str
    kind: ToolKind = "server"
    content: CallText = CallText()


class Dispatched(_Event, tag="dispatched", frozen=True, kw_only=True):
    at: int
    call: str
    server: str
    tool: str
    repeatable: bool = False
    by_client: bool = False  # it was sent to the client, over its link


class CallRejected(_Event, tag="call_rejected", frozen=True, kw_only=True):
    """The server turned the last dispatch away for its credentials, so the tool did not run."""

    at: int
    call: str
    status: int


class CallResult(_Record, frozen=True):
    output: str | None = None
    error: CallError | None = None
    images: list[str] = []
    notice: str | None = None  # our own word to the model about the call, apart from its result
    # The deferred tools that it has found, in full: a history is read without its requests' tools.
    loaded: list[ClientToolSpec] = []


class ResultReceived(_Event, tag="result_received", frozen=True, kw_only=True):
    """A whole result, kept safe while we work out how much of it the model has room for."""

    at: int
    call: str
    outcome: Outcome
    size: int | None = None
    recorded_in: str | None = None
    files_unread: bool = False  # it stands only if the response stops while they are read
    content: CallResult = CallResult()


class CallReturned(_Event, tag="call_returned", frozen=True, kw_only=True):
    """The end of a call, with what the model is shown."""

    at: int
    call: str
    outcome: Outcome
    size: int | None = None  # of the whole result in bytes, if it had to be cut
    recorded_in: str | None = None  # the response that ran it, if this one did not
    content: CallResult = CallResult()


class CallSuspended(_Event, tag="call_suspended", frozen=True, kw_only=True):
    """The call is over for this response, and a later one may resume it."""

    at: int
    call: str
    content: Suspension = Suspension()


class CallCheckpointed(_Event, tag="call_checkpointed", frozen=True, kw_only=True):
    """The call's work goes on elsewhere. With this, any worker can wait for its result."""

    at: int
    call: str
    content: Suspension = Suspension()


class QuestionsAsked(_Event, tag="questions_asked", frozen=True, kw_only=True):
    call: str
    servers: list[str]  # one for each question


class CallResumed(_Event, tag="call_resumed", frozen=True, kw_only=True):
    call: str
    request_id: str  # the id of the suspension, which the dispatch claims
    origin: str
    server: str
    tool: str
    content: Resumption = Resumption()


class UsageReported(_Event, tag="usage_reported", frozen=True, kw_only=True):
    """All that a call's sub-agent has used so far. Its own responses have these tokens too."""

    call: str
    usage: Usage


class Progress(_Record, frozen=True):
    done: float = 0.0
    total: float | None = None
    message: str = ""


class ProgressReported(_Event, tag="progress_reported", frozen=True, kw_only=True):
    """A tool's word on a call that is under way. The model never sees it."""

    at: int
    call: str
    content: Progress = Progress()


class KeptAlive(_Event, tag="kept_alive", frozen=True, kw_only=True):
    at: int


class StopRequested(_Event, tag="stop_requested", frozen=True, kw_only=True):
    at: int
    cause: StopCause
    failure: Failure | None = None
    content: Note = Note()


class HandedOver(_Event, tag="handed_over", frozen=True, kw_only=True):
    """Its worker is shutting down in good order."""

    at: int


class TakenOver(_Event, tag="taken_over", frozen=True, kw_only=True):
    at: int
    worker: str


class Ended(_Event, tag="ended", frozen=True, kw_only=True):
    at: int
    status: FinalStatus
    ended_by: EndedBy
    failure: Failure | None = None
    content: Note = Note()


class Erased(_Event, tag="erased", frozen=True, kw_only=True):
    """A tombstone. With `content_kept`, the log is only hidden from its tenant."""

    at: int
    cause: Literal["request", "retention"]
    actor: str | None = None
    content_kept: bool = False


class ConversationContent(_Record, frozen=True):
    metadata: dict[str, str] | None = None
    added: list[Item] = []
    removed: str | None = None


class ConversationOpened(_Event, tag="conversation_opened", frozen=True, kw_only=True):
    version: int
    id: str
    at: int
    tenant: str
    owner: str | None = None  # the user who may read it
    guarded: list[Guarded] = []  # the decisions on its items, without their reasons
    content: ConversationContent = ConversationContent()


class ConversationEdited(_Event, tag="conversation_edited", frozen=True, kw_only=True):
    at: int
    joined: str | None = None  # a response, whose input and output are now items too
    guarded: list[Guarded] = []
    content: ConversationContent = ConversationContent()


Event = (
    Requested
    | Rerouted
    | Reassigned
    | ToolsListed
    | ListingSuspended
    | GenerationStarted
    | GenerationContinued
    | DeltasReceived
    | SourcesCited
    | CallParsed
    | GenerationFinished
    | BatchJudged
    | Guarded
    | ReviewAsked
    | AnswerReleased
    | ApprovalAsked
    | ApprovalAnswered
    | Dispatched
    | CallRejected
    | ResultReceived
    | CallReturned
    | CallSuspended
    | CallCheckpointed
    | QuestionsAsked
    | CallResumed
    | UsageReported
    | ProgressReported
    | KeptAlive
    | StopRequested
    | HandedOver
    | TakenOver
    | Ended
    | Erased
    | ConversationOpened
    | ConversationEdited
)
