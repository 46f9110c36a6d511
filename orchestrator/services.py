"""Making a process's parts, starting its chores, and closing them in the opposite order."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import anyio

from orchestrator.calls.guards.policy import GuardPolicy
from orchestrator.calls.hosted.catalog import HostedTools, ToolHost
from orchestrator.calls.mcp.oauth.desk import OAuthDesk
from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.providers import Providers
from orchestrator.calls.withdrawal import Withdrawal
from orchestrator.concurrency.tasks import Tasks, open_tasks
from orchestrator.concurrency.waiting import Work
from orchestrator.core.access import Caller
from orchestrator.files.library import Library
from orchestrator.generation.pacer import Pacer
from orchestrator.history.block_writer import BlockWriter
from orchestrator.history.cache import HistoryCache
from orchestrator.history.conversations import Conversations
from orchestrator.history.erasure import Eraser
from orchestrator.history.responses import StoredResponses
from orchestrator.history.sessions import Sessions
from orchestrator.intake.admission import Admission
from orchestrator.intake.approvals import Approvals
from orchestrator.intake.capacity import Capacity
from orchestrator.intake.first_commit import FirstCommit
from orchestrator.intake.inputs import Inputs
from orchestrator.intake.quotas.enforcement import Quotas
from orchestrator.intake.quotas.limits import Limits
from orchestrator.intake.quotas.meters import Meters
from orchestrator.intake.quotas.sharing import SharedMeters
from orchestrator.intake.retries import Retries
from orchestrator.intake.roles import Roles, ServedAgent
from orchestrator.log.blocks import Blocks
from orchestrator.log.database import Database
from orchestrator.log.follower import Follower
from orchestrator.log.hot_table import keep_shrinking
from orchestrator.log.known_keys import KnownKeys
from orchestrator.log.leases import Leases, OwnLease, hold_lease
from orchestrator.log.oauth_values import OAuthValues
from orchestrator.log.pool import patiently
from orchestrator.log.reader import Reader
from orchestrator.log.resent import Preparer
from orchestrator.log.retention import Retention
from orchestrator.log.search.index import SearchIndex
from orchestrator.log.store import Store, keyring_for, open_reader
from orchestrator.log.usage.sums import keep_adding_up
from orchestrator.log.usage.unlogged import UnloggedUsage
from orchestrator.log.writer import Writer
from orchestrator.models.catalog import Catalog
from orchestrator.runtime.cancellation import Cancellation
from orchestrator.runtime.facade import Runtime
from orchestrator.runtime.launcher import Launcher, Takeover
from orchestrator.runtime.loop import SharedByLoops
from orchestrator.runtime.readiness import Readiness
from orchestrator.runtime.recovery import Recovery
from orchestrator.runtime.response import Observer
from orchestrator.runtime.worker import Worker
from orchestrator.settings import OidcSettings, Settings

if TYPE_CHECKING:
    from orchestrator.intake.oidc.tokens import TokenVerifier


@dataclass(slots=True, frozen=True)
class Services:
    """What the ways in use. Responses are run through `runtime`; the others need no loop."""

    settings: Settings
    runtime: Runtime
    catalog: Catalog
    providers: Providers
    oauth: OAuthDesk
    policy: GuardPolicy
    cache_salt: Callable[[Caller], str | None]
    responses: StoredResponses
    conversations: Conversations
    sessions: Sessions
    files: Library
    reader: Reader
    search_index: SearchIndex
    store: Store
    keys: KnownKeys
    tokens: TokenVerifier | None
    capacity: Capacity
    quotas: Quotas
    usage: UnloggedUsage
    retries: Retries
    lease: OwnLease
    tasks: Tasks
    agents: Mapping[str, ServedAgent]


@asynccontextmanager
async def open_services(
    settings: Settings,
    *,
    serves: bool = False,
    agents: Mapping[str, ServedAgent] = {},
    observers: Sequence[Observer] = (),
    on_commit: Callable[[float], None] | None = None,
) -> AsyncIterator[Services]:
    """With `serves`, it checks keys, prunes, and carries on other workers' background responses.

    `on_commit` is told how many seconds each commit took.
    """
    policy = GuardPolicy(settings.guards)
    async with AsyncExitStack() as stack:
        reader = await stack.enter_async_context(open_reader(settings.database))
        database = reader.database
        keyring = keyring_for(settings, database)
        store = Store(database, keyring)
        await store.enrol_secret()
        files = Library(settings, store, serves=serves)
        stack.push_async_callback(files.close)
        catalog = await stack.enter_async_context(Catalog(settings))
        side_tasks = await stack.enter_async_context(open_tasks())
        oauth = OAuthDesk(settings, OAuthValues(database, keyring), side_tasks)
        pool = await stack.enter_async_context(McpPool(settings, oauth))
        providers = Providers(
            pool,
            HostedTools(
                {
                    "web_search": partial(_web_host, settings, pool),
                    "file_search": partial(_file_host, files),
                    "code_interpreter": partial(
                        _code_host, settings, files, reader, pool, side_tasks
                    ),
                }
            ),
        )
        for_chores = database.reserve()
        leases = Leases(for_chores, settings.lease_seconds, files.after_fence)
        for_lease = Leases(database.reserve(), settings.lease_seconds)
        lease = await stack.enter_async_context(hold_lease(for_lease))
        writer = Writer(database, keyring, lease, on_commit)
        stack.push_async_callback(writer.close)
        await writer.connect()
        await leases.held_by(lease.worker)  # so that it has its connection before requests take any
        follower = Follower(reader, settings.lease_seconds)
        stack.callback(follower.close)
        usage = UnloggedUsage(database)
        stack.push_async_callback(usage.close)
        keys = KnownKeys(for_chores, takes_tokens=settings.oidc is not None)
        limits = Limits(settings.quotas if serves else None, keys)
        meters = SharedMeters(Meters(limits), database, for_chores)
        stack.push_async_callback(meters.close)
        quotas = Quotas(meters)
        tasks = await stack.enter_async_context(open_tasks())

        capacity = Capacity(settings)
        cache = HistoryCache(capacity.bytes.spare)
        blocks = Blocks(database, keyring)
        block_writer = BlockWriter(blocks, lease)
        sessions = Sessions(reader, cache, blocks)
        responses = StoredResponses(reader, follower, settings.max_body_bytes)
        inputs = Inputs(reader, keyring, files.uploads, settings.max_body_bytes)
        conversations = Conversations(store, reader, sessions, inputs.resolve, policy)

        def on_erased(log_ids: Collection[str]) -> None:
            providers.end_state_of(log_ids)
            files.after_erasure()

        eraser = Eraser(store, reader, cache, on_erased, only_hide=settings.keep_unstored)

        approvals = Approvals(reader, keyring)
        preparer = Preparer(database, keyring, store.known_texts)
        roles = Roles(agents, catalog, providers, policy, reader, sessions, responses)
        admission = Admission(
            settings,
            keyring,
            catalog,
            providers,
            sessions,
            inputs,
            approvals,
            preparer,
            policy,
            roles,
        )
        first_commit = FirstCommit(store, reader, follower, conversations, eraser)
        retries = Retries(store, follower, settings.max_run_seconds)

        search_index = SearchIndex(reader, settings.search_index)

        pacer = Pacer(settings.max_tick_ms / 1000)
        shared = SharedByLoops(
            catalog.lasting, store, follower, pacer, providers, policy, reader, roles
        )
        worker = Worker(settings, tasks, writer, leases, keys, shared, serves=serves)
        takeover = Takeover(
            worker,
            writer,
            capacity,
            quotas,
            reader,
            keyring,
            providers,
            sessions,
            conversations,
            roles,
            observers,
            policy,
        )
        recovery = Recovery(
            leases, lease, worker, takeover, lease_seconds=settings.lease_seconds, serves=serves
        )
        runtime = Runtime(
            admission,
            Launcher(
                worker,
                writer,
                capacity,
                quotas,
                admission,
                first_commit,
                retries,
                cache,
                block_writer,
                observers,
            ),
            Cancellation(
                worker,
                Leases(database, settings.lease_seconds),
                reader,
                responses,
                sessions,
                eraser,
                Withdrawal(providers, store, reader),
                settings.lease_seconds,
            ),
            Readiness(worker, writer, recovery, catalog, tasks),
            worker,
            follower,
            roles,
        )

        if serves:  # before any takeover, which must know of revoked keys
            await keys.open(settings.api_key.get_secret_value() if settings.api_key else "")
            await meters.open()
            await reader.warm_up()
        tasks.start_chore("commit", writer.keep_committing)
        tasks.start_chore("follow the log", follower.keep_polling)
        tasks.start_chore("keep time", worker.keep_time)
        tasks.start_chore("renew the lease", recovery.keep_lease)
        tasks.start_chore("recover", recovery.watch)
        tasks.start_chore("watch erasures", partial(patiently, eraser.watch))
        _start_upkeep(tasks, "write blocks", block_writer.keep_writing)
        _start_upkeep(tasks, "add up usage", partial(keep_adding_up, database))
        files.start_chores(tasks, lease, capacity.share_for)
        stack.push_async_callback(_stop_responses, worker)
        if serves:
            tasks.start_chore("watch keys", keys.watch)
            tasks.start_chore("share quotas", meters.keep_exchanging)
            _start_upkeep(tasks, "read today's usage", meters.keep_reading_usage)
            _start_upkeep(tasks, "write usage", usage.keep_writing)
            # Not patient: until a mark has gone, other replicas think that its reply was lost.
            tasks.start_chore("note arrived replies", retries.keep_removing_marks, vital=False)
            _start_upkeep(tasks, "index for search", search_index.keep_up)
        if serves and not database.file:
            _start_upkeep(tasks, "shrink hot rows", partial(keep_shrinking, database))
        if serves and settings.retention_days:
            retention = Retention(store, settings.retention_days, settings.purge_days)
            # Not patient: it takes the lock on erasing, for which a DELETE would wait.
            tasks.start_chore("prune", retention.keep_pruning, vital=False)

        tokens = None
        if serves and settings.oidc:
            tokens = await _open_tokens(settings.oidc, database, tasks)

        yield Services(
            settings=settings,
            runtime=runtime,
            catalog=catalog,
            providers=providers,
            oauth=oauth,
            policy=policy,
            cache_salt=shared.cache_salt,
            responses=responses,
            conversations=conversations,
            sessions=sessions,
            files=files,
            reader=reader,
            search_index=search_index,
            store=store,
            keys=keys,
            tokens=tokens,
            capacity=capacity,
            quotas=quotas,
            usage=usage,
            retries=retries,
            lease=lease,
            tasks=tasks,
            agents=agents,
        )


def _file_host(files: Library) -> ToolHost:
    from orchestrator.calls.hosted.file_search import FileSearchHost

    return FileSearchHost(files)


def _web_host(settings: Settings, pool: McpPool) -> ToolHost | str:
    if settings.web_search is None:
        return "Its operator can set `searxng`, or `server` and `tool`, under [web_search]."
    from orchestrator.calls.hosted.web.provider import WebHost

    return WebHost(settings.web_search, pool)


def _code_host(
    settings: Settings, files: Library, reader: Reader, pool: McpPool, tasks: Tasks
) -> ToolHost | str:
    from orchestrator.calls.hosted.code.host import code_host

    return code_host(settings, files.containers, reader, pool, tasks)


async def _open_tokens(settings: OidcSettings, database: Database, tasks: Tasks) -> TokenVerifier:
    """It does not wait for the issuer: API keys must work while that is down."""
    from orchestrator.intake.oidc.issuer import Issuer
    from orchestrator.intake.oidc.key_cache import KeyCache
    from orchestrator.intake.oidc.tokens import TokenVerifier

    issuer = Issuer(settings)
    await issuer.open()
    keys = KeyCache(issuer, database)
    tasks.start_chore("fetch the issuer's keys", keys.keep_fresh)
    return TokenVerifier(settings, keys)


def _start_upkeep(tasks: Tasks, name: str, work: Work[object]) -> None:
    tasks.start_chore(name, partial(patiently, work), vital=False)


async def _stop_responses(worker: Worker) -> None:
    with anyio.CancelScope(shield=True):  # `drain` has deadlines of its own
        await worker.drain(0)
