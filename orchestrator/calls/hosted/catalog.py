"""Which hosted tools this process can run, and their providers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, runtime_checkable

from orchestrator.calls.hosted.provider import SessionSoFar
from orchestrator.calls.provider import Provider
from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem
from orchestrator.core.tools import HostedKind, HostedTool


class ToolHost(Protocol):
    """What a process keeps for one kind of hosted tool."""

    def provider(self, tool: Any, caller: Caller, session: SessionSoFar, param: str) -> Provider:
        """With no I/O. Raises a 400 that names `param` for an option that it cannot obey."""


@runtime_checkable
class KeepsState(Protocol):
    def end_state_of(self, response_ids: Collection[str]) -> None: ...


def _tool_search() -> ToolHost:
    from orchestrator.calls.hosted.tool_search import ToolSearchHost

    return ToolSearchHost()


class HostedTools:
    def __init__(self, hosts: Mapping[HostedKind, Callable[[], ToolHost | str]]) -> None:
        """Each of `hosts` is called at its tool's first use. A text says why that cannot run."""
        self._makers = {"tool_search": _tool_search, **hosts}
        self._hosts: dict[HostedKind, ToolHost | str] = {}

    def obstacle(self, kind: HostedKind) -> str | None:
        host = self._host(kind)
        return host if isinstance(host, str) else None

    def provider(
        self, tool: HostedTool, caller: Caller, session: SessionSoFar, param: str
    ) -> Provider:
        host = self._host(tool.kind)
        if isinstance(host, str):
            why = f"The hosted tool {tool.kind!r} cannot run here. {host}"
            raise Problem(why, code="unsupported_parameter", param=param)
        return host.provider(tool, caller, session, param)

    def end_state_of(self, response_ids: Collection[str]) -> None:
        for host in self._hosts.values():
            if isinstance(host, KeepsState):
                host.end_state_of(response_ids)

    def _host(self, kind: HostedKind) -> ToolHost | str:
        if kind not in self._hosts:
            make = self._makers.get(kind)
            self._hosts[kind] = make() if make else "This server does not have it."
        return self._hosts[kind]
