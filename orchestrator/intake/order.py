"""What every way in hands to the runtime."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Struct
from msgspec.structs import force_setattr

from orchestrator.calls.provider import Provider
from orchestrator.core.access import Caller
from orchestrator.core.events import Event
from orchestrator.core.request import Request
from orchestrator.core.spending import Spending
from orchestrator.core.state import State
from orchestrator.files.own_files import OwnFiles
from orchestrator.history.cache import Session

if TYPE_CHECKING:
    from orchestrator.calls.context import Context
    from orchestrator.calls.guards.guard import Guard
    from orchestrator.intake.quotas.enforcement import Quotas

# Says what is wrong with an answer that fits its schema, if anything is.
CheckAnswer = Callable[[str], Awaitable[str | None]]


class Api(Struct, frozen=True):
    """What the runtime has to know of the API that an order came through."""

    name: str
    no_input: str = "`input` is required."  # the error for a request that has none
    hosted_tools: str = "tools"  # the field that asks for them
    objects_only: bool = False  # it can show a call's arguments only as a JSON object
    can_ask: bool = True  # it can show a request for approval
    reasoning_events: str | None = None  # in place of the setting
    from_afar: bool = False  # its agents and sub-agents are a client's, and not the operator's


class Attempt(Struct, frozen=True):
    """What a client says of its tries at one request."""

    retries: int = 0  # how many have gone before this one
    timeout_ms: int = 600_000  # how long it waits for each
    first_refused_at: int = 0  # when we turned its first try away, if we did


class Team(Protocol):
    """The agents that may have a response. See `roles`."""

    @property
    def entry(self) -> str | None:
        """The one that has a new session."""

    @property
    def names(self) -> Collection[str | None]: ...

    def agent_behind(self, tool: str | None) -> str | None:
        """The one that a handoff's tool leads to."""

    async def order(self, agent: str | None, order: Order, *, midway: bool = False) -> Order:
        """The same order, as that agent's. With `midway`, its response has begun."""


class Order(Struct, frozen=True):
    """A request, with what its API adds."""

    request: Request
    caller: Caller = Caller()
    api: Api = Api("responses")
    purpose: Literal["respond", "compact", "hold"] = "respond"
    ignored_tools: Sequence[str] = ()
    idempotency_key: str | None = None
    attempt: Attempt | None = None  # None where no reply can be lost on its way
    agent: str | None = None
    team: Team | None = None
    served_as: str | None = None
    handoff_due: str | None = None
    own_servers: Mapping[str, str] = {}  # a served agent's, each by label with its settings' key
    own_files: OwnFiles | None = None  # if `file_search` is the agent's own tool
    called_by: str | None = None
    called_off: bool = False  # it only records that a run which was at rest is cancelled
    only_counted: bool = False  # its prompt's tokens are, and nothing runs
    delegated: bool = False  # it is a sub-agent's
    # With it the key is durable: it is held whatever becomes of the response, and a repeat has to
    # match only this.
    identity: bytes | None = None
    spending: Spending | None = None  # of the run that it is part of
    quotas: Quotas | None = None  # of the server whose agent this one is a sub-agent of
    first_choice: str | None = None
    providers: Mapping[str, Provider] = {}  # the caller's own, by label
    guards: Sequence[Guard] = ()  # the caller's own. The operator's follow them
    context: Context[Any] | None = None  # what guards are given
    plain: bool = False  # it is no agent's, though it has a context
    check_answer: CheckAnswer | None = None
    observer: Callable[[State, list[Event], Caller], None] | None = None  # of each commit
    held: Session | None = None  # the parent, where a connection holds its unstored history

    @property
    def is_agents(self) -> bool:
        return self.context is not None and not self.plain

    def __post_init__(self) -> None:
        """Here, so that every way in and every later step agree on who the user is."""
        claimed = self.request.safety_identifier or self.request.user
        if claimed:
            force_setattr(self, "caller", self.caller.claiming(claimed))
