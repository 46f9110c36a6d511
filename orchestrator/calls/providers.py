"""From a request's tools to the providers that run them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

from orchestrator.calls.hosted.catalog import HostedTools
from orchestrator.calls.hosted.provider import HostedProvider, SessionSoFar
from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.mcp.provider import McpProvider
from orchestrator.calls.provider import Provider, SignInNeeded
from orchestrator.concurrency.waiting import together
from orchestrator.core.access import Caller
from orchestrator.core.events import Suspension
from orchestrator.core.items import Compaction, Item
from orchestrator.core.sources import SEARCHES
from orchestrator.core.state import State
from orchestrator.core.tools import HostedTool, ListedTool, McpTool, ToolSpec
from orchestrator.files.own_files import OwnFiles
from orchestrator.settings import Settings

if TYPE_CHECKING:
    from orchestrator.calls.hosted.file_search import FileSearchProvider


class Providers:
    def __init__(self, pool: McpPool, hosted: HostedTools) -> None:
        self.hosted = hosted
        self._pool = pool

    def prepare(self, settings: Settings) -> Callable[[], None]:
        """Check these settings' servers. What is returned switches to them, and cannot fail."""
        return self._pool.prepare(settings)

    def for_tools(
        self,
        tools: Sequence[ToolSpec],
        caller: Caller,
        given: Mapping[str, Provider],
        own_servers: Mapping[str, str] = {},
        own_files: OwnFiles | None = None,
    ) -> dict[str, Provider]:
        """By label, with no I/O yet. Those that are `given` take the place of a tool's own."""
        providers = dict(given)
        labelling = None  # the searches share it, so that no two sources get one label
        for index, tool in enumerate(tools):
            if isinstance(tool, McpTool) and tool.server_label not in given:
                key = own_servers.get(tool.server_label)
                providers[tool.server_label] = self.for_tool(tool, caller, f"tools[{index}]", key)
            elif isinstance(tool, HostedTool) and tool.kind not in given:
                labelling = labelling or SessionSoFar()
                session = labelling if tool.kind in SEARCHES else SessionSoFar()
                providers[tool.kind] = self.hosted.provider(
                    tool, caller, session, f"tools[{index}]"
                )
        search = providers.get("file_search")
        if own_files and isinstance(search, HostedProvider):
            cast("FileSearchProvider", search).take_as_agents(own_files)
        return providers

    def for_tool(
        self, tool: McpTool, caller: Caller, param: str, key: str | None = None
    ) -> Provider:
        """Raises a 400 that names `param` if the caller may not use it."""
        keyless = caller.key_id is None
        return self._pool.server(
            tool, caller.tenant, keyless=keyless, param=param, key=key, caller=caller
        )

    def note_summary(self, state: State, past: Sequence[Item]) -> None:
        """Let state follow the summary that was just made, whichever tools its request has."""
        summary = state.output[-1] if state.output else None
        if isinstance(summary, Compaction):
            self._pool.note_summary(summary, [*past, *state.request.input, *state.output[:-1]])

    async def withdraw(self, suspension: Suspension, tenant: str, keyless: bool) -> None:
        """Nobody will resume this call, so its server can stop."""
        await self._pool.withdraw(suspension.kept, tenant, keyless)

    def end_state_of(self, response_ids: Collection[str]) -> None:
        """These responses were erased, so what their calls left in a server goes too."""
        self._pool.end_state_of(response_ids)
        self.hosted.end_state_of(response_ids)


def join_session(providers: Mapping[str, Provider], state: State, past: Sequence[Item]) -> None:
    """Lead a response to the state that its ancestors' calls have left."""
    for provider in providers.values():
        join = getattr(provider, "join_session", None)  # only those that keep state have it
        if join:
            join(state, past)


def displays_of(providers: Mapping[str, Provider]) -> dict[str, str]:
    return {label: provider.display for label, provider in providers.items()}


def warnings_of(provider: Provider) -> list[str]:
    """What its caller should know of the tools that it has just listed."""
    return provider.warnings if isinstance(provider, McpProvider) else []


async def list_all(providers: Mapping[str, Provider]) -> dict[str, list[ListedTool] | SignInNeeded]:
    listings = await together(partial(_listing, provider) for provider in providers.values())
    return dict(zip(providers, listings, strict=True))


async def _listing(provider: Provider) -> list[ListedTool] | SignInNeeded:
    try:
        return await provider.list_tools()
    except SignInNeeded as needed:  # the others go on, so that the user is asked for all at once
        return needed


def release_all(providers: Mapping[str, Provider]) -> None:
    for provider in providers.values():
        provider.release()
