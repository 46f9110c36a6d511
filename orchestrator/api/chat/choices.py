"""Several choices for one request. Each is a response of its own, with its own log and gate.

They are generated at the same time, and a stream shows one after the other.
"""

from __future__ import annotations

from msgspec.structs import replace

from orchestrator.api.chat.view import ChatCompletion, ChatView, usage_of
from orchestrator.api.endpoint import Exchange
from orchestrator.core.changes import Change, Concluded
from orchestrator.core.problems import Problem, problem_of
from orchestrator.intake.order import Order
from orchestrator.intake.reservation import expect_to_run
from orchestrator.log.choices import mark_choice
from orchestrator.runtime.feed import Feed


async def start_choices(exchange: Exchange, order: Order, count: int) -> list[Feed]:
    request = order.request
    exchange.services.capacity.check_choices(count)
    await expect_to_run(request, count)
    key = exchange.http.headers.get("idempotency-key")
    feeds: list[Feed] = []
    try:
        for index in range(count):
            # With one seed they would all be the same.
            seed = request.seed
            if seed is not None and seed != -1:
                seed = (seed + index + 2**63) % 2**64 - 2**63
            extensions = replace(request.extensions, choice=(index, count))
            own = replace(order, request=replace(request, seed=seed, extensions=extensions))
            first = feeds[0].state.id if feeds else None
            own = replace(own, first_choice=first)
            # No header holds a newline, so no client's own key is one of these.
            own_key = f"{key}\n{index}" if key and index else None
            feeds.append(await exchange.start(own, own_key))
            begun = feeds[-1].state.requested
            if first and begun.first_choice != first:  # a retry ran the first choice again
                await mark_choice(exchange.services.store.database, first, begun.id)
    except BaseException:
        for feed in feeds:
            feed.leave()
        raise
    return feeds


class ChoicesFeed:
    """The changes of each feed in turn, up to the first that fails."""

    def __init__(self, feeds: list[Feed]) -> None:
        self.state = feeds[0].state
        self._feeds = feeds
        self._current = 0

    async def read(self) -> list[Change]:
        changes = await self._feeds[self._current].read()
        while changes and type(changes[-1]) is Concluded and self._has_next():
            self._current += 1
            changes = changes + await self._feeds[self._current].read()
        return changes

    def _has_next(self) -> bool:
        failed = problem_of(self._feeds[self._current].state)
        return self._current + 1 < len(self._feeds) and not failed

    def leave(self) -> None:
        for feed in self._feeds:
            feed.leave()


class ChoicesView:
    def __init__(self, views: list[ChatView]) -> None:
        self._views = views
        self._current = 0

    def frames(self, changes: list[Change]) -> list[bytes]:
        frames: list[bytes] = []
        for change in changes:
            frames += self._views[self._current].frames([change])
            self._current += type(change) is Concluded
        return frames

    def broken(self, problem: Problem) -> bytes:
        return self._views[0].broken(problem)

    def whole(self) -> ChatCompletion:
        wholes = [view.whole() for view in self._views]
        completion = wholes[0]
        completion["choices"] = [whole["choices"][0] for whole in wholes]
        completion["usage"] = usage_of([view.state for view in self._views])
        return completion
