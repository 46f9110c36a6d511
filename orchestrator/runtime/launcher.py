"""The two ways in which a response comes to run here: from an order, or from a lost worker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cryptography.exceptions import InvalidTag

from orchestrator import clock
from orchestrator.calls.guards.policy import GuardPolicy, check_none_missing
from orchestrator.calls.provider import Provider
from orchestrator.calls.providers import Providers
from orchestrator.core import events as ev
from orchestrator.core.access import Caller
from orchestrator.core.continuation import was_cut_short
from orchestrator.core.problems import Problem, shutting_down
from orchestrator.core.state import State
from orchestrator.history.block_writer import BlockWriter
from orchestrator.history.cache import HistoryCache, Session
from orchestrator.history.conversations import Conversations
from orchestrator.history.sessions import Past, Sessions
from orchestrator.intake.admission import Admission
from orchestrator.intake.capacity import Capacity
from orchestrator.intake.credentials import Credentials
from orchestrator.intake.first_commit import FirstCommit, SearchAgain
from orchestrator.intake.order import Order
from orchestrator.intake.quotas.enforcement import Quotas, Tab
from orchestrator.intake.reservation import reserve_to_run
from orchestrator.intake.retries import Retries
from orchestrator.intake.roles import Roles
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.follower import StoredFeed
from orchestrator.log.hot_table import keep_hot_rows
from orchestrator.log.journal import Journal, Position
from orchestrator.log.keyring import Keyring
from orchestrator.log.leases import Orphan
from orchestrator.log.reader import Reader, Stored
from orchestrator.log.writer import Writer
from orchestrator.memory.budget import Share, counting_for, current_share
from orchestrator.memory.weights import items_bytes
from orchestrator.runtime.feed import Feed
from orchestrator.runtime.response import Observer, RunningResponse
from orchestrator.runtime.worker import Worker

OnEnd = Callable[[Session], None]


@dataclass(slots=True, frozen=True)
class Launcher:
    worker: Worker
    writer: Writer
    capacity: Capacity
    quotas: Quotas
    admission: Admission
    first_commit: FirstCommit
    retries: Retries
    cache: HistoryCache
    block_writer: BlockWriter
    observers: Sequence[Observer]

    def check_room(self, tenant: str) -> None:
        if self.worker.draining:
            raise shutting_down("Try another.")
        if self.writer.is_stalled:
            raise DatabaseUnavailable("commits are failing")
        self.capacity.check_place(tenant)

    async def start(self, order: Order, on_end: OnEnd | None) -> Feed:
        share = current_share.get()
        if share is None:  # the order came from this program, not over a connection
            with counting_for(self.capacity.share_for(order.caller.tenant)):
                return await self.start(order, on_end)
        share.realm = order.caller.realm
        is_retry = bool(order.attempt and order.attempt.retries)
        may_miss = is_retry
        while True:
            earlier = await self.retries.earlier_attempt(order) if is_retry else None
            if earlier and not was_cut_short(earlier.state):
                return earlier
            try:
                return await self._start(order, earlier, on_end, share, may_miss=may_miss)
            except SearchAgain:
                may_miss = False

    async def holder_of(self, order: Order) -> StoredFeed | None:
        return await self.first_commit.holder_of(order)

    async def _start(
        self,
        order: Order,
        earlier: StoredFeed | None,
        on_end: OnEnd | None,
        share: Share,
        *,
        may_miss: bool,
    ) -> Feed:
        """With `may_miss`, the search may have come before the first attempt's first commit."""
        self.check_room(order.caller.tenant)
        place = self.capacity.take_place(share)
        quotas = order.quotas or self.quotas
        tab = Tab(quotas, order.caller)
        try:
            if quotas.exist:
                tab = await quotas.admit_order(order, continues=earlier is not None)
            admitted = await self.admission.admit(
                order, earlier.state.requested if earlier else None
            )
            requested = admitted.requested
            if may_miss and not earlier and await self.retries.missed_an_attempt(requested):
                raise SearchAgain
            if requested.visible:  # a fork must not push its session's own history out of memory
                on_end = None if requested.is_fork else partial(self._keep, requested.parent)
            response = RunningResponse(
                self.writer,
                State(requested),
                order.caller,
                admitted.past,
                admitted.providers,
                [*self.observers, order.observer] if order.observer else self.observers,
                share,
                tab,
                on_end=on_end,
                credentials=admitted.credentials,
                prepare=admitted.prepare,
                spending=order.spending,
                guards=admitted.guards,
                team=admitted.team,
                check_answer=admitted.check_answer,
            )
            if admitted.opening:
                response.journal.open_with(admitted.opening)
            if requested.retry_digest:
                self.retries.note_journal(response.journal)
            if requested.idempotency_key or requested.continues or requested.conversation:
                first = await self._commit_first(response.journal, order)
                if first:
                    place.free()
                    tab.close()
                    return first
            if self.worker.draining and not response.journal.seq:
                raise shutting_down("Try another.")
            self.worker.launch(response, place)
        except BaseException:
            place.free()
            tab.close()
            raise
        return response.feed

    async def _commit_first(self, journal: Journal, order: Order) -> StoredFeed | None:
        journal.prepare_ahead()  # in the writer it would delay the commit's other responses
        self.worker.starting.add(journal.state.id)
        try:
            return await self.first_commit.make(journal, order)
        finally:
            self.worker.starting.discard(journal.state.id)

    def _keep(self, parent: str | None, session: Session) -> None:
        self.cache.keep(session, parent)
        self.block_writer.note_end(session)


@dataclass(slots=True, frozen=True)
class Takeover:
    worker: Worker
    writer: Writer
    capacity: Capacity
    quotas: Quotas
    reader: Reader
    keyring: Keyring
    providers: Providers
    sessions: Sessions
    conversations: Conversations
    roles: Roles
    observers: Sequence[Observer]
    policy: GuardPolicy

    async def take_over(self, orphan: Orphan) -> None:
        """Raises a 429 if there is no room for it now."""
        await keep_hot_rows(self.reader.database, orphan.id, orphan.worker)
        with counting_for(self.capacity.share_for("")):  # its tenant is not known until it is read
            stored = await self.reader.load(orphan.id)
            if stored and not stored.state.ended:
                with counting_for(self.capacity.share_for(stored.state.requested.tenant)) as share:
                    await self._carry_on(orphan, stored, share)

    async def _carry_on(self, orphan: Orphan, stored: Stored, share: Share) -> None:
        """A foreground response has lost its caller, so `decide` will only close it."""
        state = stored.state
        requested = state.requested
        caller = Caller(requested.tenant, requested.actor, user=requested.user)
        past = Past()
        providers: dict[str, Provider] = {}
        guards = None
        team = None
        check_answer = None
        obstacle: Problem | None = None
        try:
            await self.conversations.rejoin(requested)
            if requested.background and not orphan.cancel_requested:
                credentials = Credentials.decrypt(self.keyring, state.id, orphan.credentials or b"")
                caller = credentials.caller
                share.realm = caller.realm
                if requested.served_as:
                    order = await self.roles.taken_over(state, credentials)
                    providers = self.roles.providers_of(order)
                    guards = self.policy.guards_for(order.guards, order.context, caller)
                    team = order.team
                    check_answer = order.check_answer
                else:
                    tools = credentials.in_tools_of(state.request)
                    providers = self.providers.for_tools(tools, caller, {})
                    guards = self.policy.guards_for((), None, caller)
                check_none_missing(state, guards)
                items = await self.sessions.before(requested, caller)
                past = Past(items, items_bytes(items))
                await reserve_to_run(state.request, past)
        except InvalidTag:
            obstacle = Problem("Its credentials were encrypted with a secret that is gone.")
        except DatabaseUnavailable:
            raise
        except Problem as problem:
            if problem.status == 429:
                raise
            obstacle = problem

        position = Position(stored.seq, stored.last.hash, orphan.worker)
        tab = Tab(self.quotas, caller)
        response = RunningResponse(
            self.writer,
            state,
            caller,
            past,
            providers,
            self.observers,
            share,
            tab,
            position=position,
            guards=guards,
            team=team,
            check_answer=check_answer,
        )
        response.journal.append(ev.TakenOver(at=clock.now(), worker=response.journal.worker))
        if orphan.cancel_requested:
            response.stop("cancel")
        elif obstacle:
            response.fail(obstacle)
        place = self.capacity.take_place(share)
        share.resize(share.size + stored.size)
        self.worker.launch(response, place)
        if requested.background:
            response.feed.leave()  # nobody reads it, so it would only gather changes
