"""All that a run asks of a runtime, which is in this process or on a server."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from orchestrator.core.access import Caller
    from orchestrator.core.items import Item
    from orchestrator.core.state import State
    from orchestrator.history.chain import Responses
    from orchestrator.intake.order import Order
    from orchestrator.runtime.feed import Feed
    from orchestrator.settings import Settings


class Orders(Protocol):
    async def start(self, order: Order, /) -> Feed: ...

    async def holder_of(self, order: Order, /) -> Feed | None: ...

    async def cancel(self, response_id: str, caller: Caller, /) -> State: ...


class ItemsSoFar(Protocol):
    @property
    def items(self) -> Sequence[Item]:
        """A server sends only an outline of calls and approvals."""


class Histories(Protocol):
    async def outline(self, response_id: str, caller: Caller, /) -> ItemsSoFar: ...


class Backend(Protocol):
    @property
    def settings(self) -> Settings: ...

    @property
    def runtime(self) -> Orders: ...

    @property
    def responses(self) -> Responses: ...

    @property
    def sessions(self) -> Histories: ...
