"""What the providers of hosted tools have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain

from msgspec.structs import replace

from orchestrator.calls.provider import Returned
from orchestrator.core.events import CallResult
from orchestrator.core.items import Item
from orchestrator.core.results import tool_error
from orchestrator.core.sources import Source, label_for, last_number, sources_text
from orchestrator.core.state import State


class SessionSoFar:
    """One response's session, as a hosted tool sees it."""

    def __init__(self) -> None:
        self.state: State | None = None  # None until the response has begun
        self.past: Sequence[Item] = ()
        self._last_number = 0

    def items(self) -> Iterable[Item]:
        state = self.state
        return chain(self.past, state.request.input, state.output) if state else ()

    def keep_labels_of(self, items: Sequence[Item]) -> None:
        self._last_number = max(self._last_number, last_number(items))

    def found(self, sources: Sequence[Source]) -> Returned:
        """A search's result. Each source gets a label that no other in the session has."""
        # Calls that run at the same time are not among the items yet.
        self.keep_labels_of(list(self.items()))
        last = self._last_number
        self._last_number = last + len(sources)
        numbered = enumerate(sources, last + 1)
        text = sources_text(replace(source, label=label_for(n)) for n, source in numbered)
        return Returned("ok", CallResult(output=text))


class HostedProvider:
    def __init__(self, session: SessionSoFar) -> None:
        self.session = session

    def join_session(self, state: State, past: Sequence[Item]) -> None:
        self.session.state = state
        self.session.past = past

    def release(self) -> None:
        pass


def failed(why: str) -> Returned:
    return Returned("error", CallResult(error=tool_error(why)))
