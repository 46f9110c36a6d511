"""Turning an order into the first event of a response, or refusing it. Nothing is written."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from itertools import chain
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import clock
from orchestrator.calls.guards.policy import GuardPolicy
from orchestrator.calls.provider import Provider
from orchestrator.calls.providers import Providers, displays_of
from orchestrator.core.defaults import wanted_defaults, with_defaults
from orchestrator.core.events import VERSION, Event, RequestContent, Requested, Rules, StopRequested
from orchestrator.core.items import McpApprovalResponse, has_any
from orchestrator.core.problems import Problem
from orchestrator.core.trust import check_trust
from orchestrator.history.cache import Session
from orchestrator.history.sessions import Past, Sessions
from orchestrator.intake.approvals import Approvals, Verified
from orchestrator.intake.bounds import check_bounds, declares_tools
from orchestrator.intake.checks import (
    check_input_count,
    check_options,
    check_outputs,
    check_priority,
    check_schemas,
)
from orchestrator.intake.credentials import Credentials, redacted
from orchestrator.intake.form_answers import with_checked_answers
from orchestrator.intake.hosted_tools import check_some_tool_runs, with_tools_that_run
from orchestrator.intake.idempotency import with_digests
from orchestrator.intake.inputs import Inputs
from orchestrator.intake.order import Api, CheckAnswer, Order, Team
from orchestrator.intake.reservation import reserve_to_run, reserved_so_far
from orchestrator.intake.retries import identity_of
from orchestrator.intake.roles import Roles, as_served
from orchestrator.log.keyring import Keyring
from orchestrator.log.resent import Prepare, Preparer
from orchestrator.memory.budget import hold_common, is_large
from orchestrator.memory.large_work import aside, aside_if_large
from orchestrator.models.catalog import Catalog
from orchestrator.models.model import Model
from orchestrator.models.routing import plan_route
from orchestrator.safety.schemas import check_schemas_for, without_stalling
from orchestrator.settings import Settings

if TYPE_CHECKING:
    from orchestrator.calls.guards.chain import Decided, Guards

    GuardRequest = Callable[..., Awaitable[tuple[RequestContent, list[Event]]]]


_NOTHING_TO_VERIFY = Verified([], [])


class Admitted(Struct, frozen=True):
    requested: Requested
    model: Model
    past: Past
    providers: dict[str, Provider]
    credentials: bytes | None  # encrypted, for whoever takes a background response over
    prepare: Prepare | None  # if it is stored
    guards: Guards | None
    opening: Sequence[Event]  # what its guards decided on the input
    team: Team | None
    check_answer: CheckAnswer | None


def _check_engine_fields(order: Order, model: Model) -> None:
    check_priority(order, model)
    check_trust(order.request.extensions.passed, model.trusted)


@cache
def _guard_request() -> GuardRequest:
    """Only a server with guards imports it, and an import in each request would take 1% of that."""
    from orchestrator.calls.guards.inputs import guard_request

    return guard_request


def _rules_for(settings: Settings, api: Api, shows_summary: bool, is_agent: bool) -> Rules:
    return Rules(
        max_iterations=settings.max_iterations,
        max_batch_calls=settings.max_batch_calls,
        max_calls_in_flight=settings.max_calls_in_flight,
        repair_attempts=settings.repair_attempts,
        answer_retries=settings.answer_retries if is_agent else 0,
        auto_compact=settings.auto_compact and is_agent,
        engine_retries=settings.engine_retries,
        max_takeovers=settings.max_takeovers,
        reasoning_events=api.reasoning_events or settings.reasoning_events,
        objects_only=api.objects_only,
        can_ask=api.can_ask,
        hides_retries=is_agent and settings.answer_retries > 0 and api.name != "sdk",
        shows_summary=shows_summary,
    )


class Admission:
    def __init__(
        self,
        settings: Settings,
        keyring: Keyring,
        catalog: Catalog,
        providers: Providers,
        sessions: Sessions,
        inputs: Inputs,
        approvals: Approvals,
        preparer: Preparer,
        policy: GuardPolicy,
        roles: Roles,
    ) -> None:
        self._settings = settings
        self._keyring = keyring
        self._catalog = catalog
        self._providers = providers
        self._sessions = sessions
        self._inputs = inputs
        self._approvals = approvals
        self._preparer = preparer
        self._policy = policy
        self._roles = roles
        self._rules = cache(partial(_rules_for, settings))

    async def admit(self, order: Order, earlier: Requested | None = None) -> Admitted:
        """`earlier` is an attempt at the same request, which this one continues."""
        await aside_if_large(check_bounds, order.request)
        if order.request.tools and not order.is_agents:  # an agent's author wants to be told
            order = with_tools_that_run(order, self._providers.hosted, self._roles.labels_of(order))
        if not (order.team or order.served_as):
            try:
                return await self._admit(order, order, earlier)
            except Problem as problem:
                self._roles.mention_agents(problem, order.caller)
                raise
        cast = await self._roles.cast(order, None)
        decided: Decided = {}
        admitted = await self._admit(cast, order, earlier, decided)
        # Which response a resent history repeats is known only once its input is read.
        follows = admitted.requested.follows
        if follows and await self._roles.would_move(cast, follows):
            cast = await self._roles.cast(
                replace(order, team=cast.team, caller=cast.caller), follows
            )
            return await self._admit(cast, order, earlier, decided)
        return admitted

    async def _admit(
        self, order: Order, asked: Order, earlier: Requested | None, decided: Decided | None = None
    ) -> Admitted:
        """`asked` is the order as it came, which an agent has made into `order`."""
        request = order.request
        caller = order.caller
        check = partial(_check_engine_fields, order) if request.extensions.passed else None
        # A key that may use an agent may use the models behind it.
        allowed = None if order.served_as else caller.models
        name, fallback, model = await plan_route(self._catalog, request.model, check, allowed)
        model.check_task("generate")
        providers = self._providers.for_tools(
            request.tools, caller, order.providers, order.own_servers, order.own_files
        )
        at = clock.now()
        response_id = clock.new_id("resp", at)
        check_options(order)
        check_input_count(request, self._settings)
        if declares_tools(request) or request.answer_schema:
            check_schemas_for(response_id)
            checks = partial(check_schemas, request, self._settings)
            await (aside(checks) if is_large() else without_stalling(checks))

        continues = earlier.id if earlier else None
        parent = None
        view = None
        owner = caller.user
        past = self._sessions.empty()
        if request.previous_response_id is not None:
            parent = await self._parent(order, request.previous_response_id)
            past = Past(parent.items, parent.size, parent.as_of, parent)
            owner = parent.ownership.user
        elif request.conversation is not None:
            view, past, owner = await self._sessions.view(request.conversation, caller, continues)
        elif order.called_by:
            owner = await self._sessions.owner_under(order.called_by, caller)

        before = reserved_so_far()
        content = await self._content(order, model, past, providers, owner)
        guards = self._policy.guards_for(order.guards, order.context, caller)
        opening: Sequence[Event] = ()
        if order.served_as:  # until they are guarded, it has only its caller's instructions
            own = replace(content.request, instructions=asked.request.instructions)
            content = replace(content, request=own, asked=asked.request)
        if guards:
            guards.decided = decided
            can_ask = order.api.can_ask and request.store and order.purpose == "respond"
            content, opening = await _guard_request()(
                guards, content, past.items, earlier, can_ask=can_ask
            )
        if content.resumptions and not order.called_off:
            content = await without_stalling(
                partial(with_checked_answers, content, past.items, opening)
            )
        if order.served_as and earlier:
            own = replace(content.request, instructions=earlier.content.request.instructions)
            content = replace(content, request=own, asked=earlier.content.asked)
        elif order.served_as:
            content = as_served(content, request.instructions)
        if order.called_off:
            opening = [StopRequested(at=at, cause="cancel")]
        filled_in = reserved_so_far() - before
        defaults = self._catalog.defaults_of(name)
        if defaults:
            defaults = wanted_defaults(request, defaults)
            content = replace(content, request=with_defaults(content.request, defaults))
        input_size = await reserve_to_run(content.request, past, filled_in=filled_in)
        past = replace(past, input_size=input_size)
        if earlier:  # its answers to them are among the events that are copied
            answers = earlier.content
            content = replace(content, approvals=answers.approvals, resumptions=answers.resumptions)
        retry_digest = None
        if request.tools or request.conversation or order.served_as:
            retry_digest = await aside_if_large(self._retry_digest, asked)
        stored = request.store or self._settings.keep_unstored
        prepare = extended = None
        if stored:
            prepare, extended = await self._preparer.begin(content, caller, bool(providers))
        requested = Requested(
            version=VERSION,
            id=response_id,
            at=at,
            tenant=caller.tenant,
            model=name,
            fallback=fallback,
            defaults=defaults,
            api=order.api.name,
            purpose=order.purpose,
            actor=caller.key_id,
            user=caller.user,
            owner=owner,
            agent=order.agent,
            served_as=order.served_as,
            handoff_due=order.handoff_due,
            parent=parent.id if parent else None,
            parent_head=parent.head if parent else None,
            root=parent.root if parent else view.id if view else None,
            follows=extended.id if extended else None,
            resent_root=parent.resent_root if parent else extended.session if extended else None,
            conversation=view,
            called_by=order.called_by,
            delegated=order.delegated,
            stored=stored,
            visible=request.store,
            background=request.background,
            retry_digest=retry_digest,
            continues=continues,
            first_choice=order.first_choice,
            rules=self._rules(
                order.api,
                request.reasoning.summary is not None,
                order.is_agents,
            ),
            providers=displays_of(providers) if providers else {},
            guards=guards.facts if guards else {},
            content=content,
        )
        if order.idempotency_key and not earlier:  # the key stays with the first attempt
            requested = await aside_if_large(with_digests, requested, asked, self._keyring)
        credentials = None
        if request.background:
            servers = asked.request.servers
            credentials = Credentials(caller, servers).encrypt(self._keyring, response_id)
        return Admitted(
            requested,
            model,
            past,
            providers,
            credentials,
            prepare,
            guards,
            opening,
            order.team,
            order.check_answer,
        )

    def _retry_digest(self, order: Order) -> str | None:
        identity = identity_of(order)
        return self._keyring.digest(identity) if identity else None

    async def _parent(self, order: Order, response_id: str) -> Session:
        held = order.held
        if held is None or held.id != response_id or not held.ownership.hidden:
            return await self._sessions.continued(response_id, order.caller)
        if order.request.store:
            why = "A stored response cannot continue an unstored one. Set store to false."
            raise Problem(why, param="store")
        hold_common(held.common, held.size)
        return held

    async def _content(
        self,
        order: Order,
        model: Model,
        past: Past,
        providers: dict[str, Provider],
        owner: str | None,
    ) -> RequestContent:
        caller = order.caller
        items = await self._inputs.resolve(order.request.input, past.items, caller, model.trusted)
        request = replace(order.request, input=items)
        if request.previous_response_id is not None:
            check_outputs(items, past.items)
        if order.ignored_tools:
            check_some_tool_runs(order, chain(past.items, items), self._providers.hosted)
        labels = None if order.called_off else providers  # it calls none of them
        verified = _NOTHING_TO_VERIFY
        if order.purpose == "respond" and (past.items or has_any(items, McpApprovalResponse)):
            verified = await self._approvals.verified(items, past.items, labels, caller)
        encrypts = (
            "reasoning.encrypted_content" in request.include
            or order.purpose == "compact"
            or request.context_management
        )
        return RequestContent(
            redacted(request) if request.tools else request,
            list(order.ignored_tools),
            self._inputs.new_envelope(caller, owner) if encrypts else None,
            verified.approvals,
            verified.resumptions,
        )
