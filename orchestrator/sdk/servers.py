"""MCP servers as a program names them. They are trusted like those of the operator's config."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal
from urllib.parse import urlsplit

from orchestrator.calls.mcp.tool_names import allowed_by_both
from orchestrator.calls.provider import PYTHON
from orchestrator.config import read_mcp_config, suggestion, transport_of, validated
from orchestrator.core.problems import Problem
from orchestrator.core.tools import McpTool
from orchestrator.intake.bounds import check_label
from orchestrator.intake.conversion import check_storable
from orchestrator.sdk.remote.settings import RemoteSettings
from orchestrator.settings import McpServerSettings, Settings

_LAUNCHER = re.compile(r"-.*|python[\d.]*|uvx?|pipx|npx|bunx?|node|deno|docker|run")


class MCPServer:
    """An MCP server at a URL, or one that a command starts. No shell reads the command.

    With only a `label`, it is the server of that label in the config.
    """

    def __init__(
        self,
        url_or_command: str | Sequence[str | os.PathLike[str]] | None = None,
        *,
        label: str | None = None,
        headers: Mapping[str, str] | None = None,
        oauth: bool | Mapping[str, Any] | None = None,
        transport: Literal["http", "sse"] | None = None,
        protocol: Literal["auto", "2025-11-25", "2026-07-28"] | None = None,
        use_instructions: bool | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        allowed_tools: Iterable[str] | None = None,
        blocked_tools: Iterable[str] = (),
        needs_approval: bool | Iterable[str] = False,
        scope: Literal["session", "user", "tenant"] | None = None,
        defer_loading: bool = False,
    ) -> None:
        if label not in (None, ""):
            check_label(label)
        self.label = label
        self.defer_loading = bool(defer_loading)
        self._allowed = None if allowed_tools is None else _names(allowed_tools, "allowed_tools")
        self._blocked = _names(blocked_tools, "blocked_tools")
        self._asks: bool | list[str] = (
            needs_approval
            if isinstance(needs_approval, bool)
            else _names(needs_approval, "needs_approval")
        )
        self._scope = scope
        validated({"mcp_servers": {"_": {"scope": scope or "session"}}}, _argument)
        self._config: McpServerSettings | None = None
        self._name = label or ""
        values: dict[str, Any] = {
            "headers": headers,
            "oauth": oauth,
            "transport": transport,
            "protocol": protocol,
            "use_instructions": use_instructions,
            "env": env,
            "cwd": cwd,
        }
        values = {key: value for key, value in values.items() if value is not None}
        if url_or_command is None:
            if not label or values:
                raise Problem("MCPServer needs a URL or a command, or only a configured label.")
            return
        if isinstance(url_or_command, str) and re.match(r"\w+://", url_or_command):
            values = {"url": url_or_command, "transport": transport_of(url_or_command)} | values
            name = _host(url_or_command)
        else:
            words = _words(url_or_command)
            values |= {"command": words[0], "args": words[1:]}
            own = (word for word in words if not _LAUNCHER.fullmatch(PurePath(word).name))
            name = PurePath(next(own, "mcp")).stem
        self._name = label or re.sub(r"\W+", "_", name).strip("_")[:48] or "mcp"
        checked = validated({"mcp_servers": {"_": values}}, _argument)
        self._config = checked.mcp_servers["_"]

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> list[MCPServer]:
        """The servers of an `mcpServers` JSON file, as other tools use."""
        servers = []
        for label, config in read_mcp_config(Path(path)).items():
            servers.append(cls(label=label))
            servers[-1]._config = config
        return servers

    def __repr__(self) -> str:
        return f"MCPServer(label={self._name!r})"


def with_servers(
    settings: Settings, servers: Iterable[MCPServer]
) -> tuple[Settings, list[McpTool]]:
    """The settings with these servers configured, and what a request says to use them."""
    configs = dict(settings.mcp_servers)
    specs = {}
    for server in servers:
        label = server._name
        number = 1
        while not server.label and (label in configs or label == PYTHON):
            number += 1
            label = f"{server._name}_{number}"
        if label in specs or label == PYTHON:
            raise Problem(f"The MCP server label {label!r} is taken. Pass another label=.")
        config = server._config or configs.get(label)
        if config is None and isinstance(settings, RemoteSettings):
            specs[label] = _of_the_remote_server(server, label)
            continue
        if config is None:
            hint = suggestion(label, settings.mcp_servers)
            raise Problem(f"The config has no MCP server {label!r}.{hint}")
        # A request's filter cannot say "only these ask", so it joins the server's own rule.
        # The operator's rule for the label holds too, whoever says where the server is.
        operators = configs.get(label, config)
        rules = (config.require_approval, operators.require_approval, server._asks)
        named = sorted({name for rule in rules if isinstance(rule, list) for name in rule})
        changes = {
            "require_approval": True in rules or named,
            "scope": server._scope or config.scope,
            "allowed_tools": allowed_by_both(config.allowed_tools, operators.allowed_tools),
            "blocked_tools": sorted({*config.blocked_tools, *operators.blocked_tools}),
        }
        configs[label] = config.model_copy(update=changes)
        specs[label] = McpTool(
            server_label=label,
            allowed_tools=server._allowed,
            blocked_tools=server._blocked,
            require_approval="never",
            defer_loading=server.defer_loading,
        )
        check_storable(specs[label])
    return settings.model_copy(update={"mcp_servers": configs}), list(specs.values())


def _of_the_remote_server(server: MCPServer, label: str) -> McpTool:
    """A request can say less than a config can."""
    if server._scope or not isinstance(server._asks, bool):
        what = "scope" if server._scope else "a list as needs_approval"
        raise Problem(
            f"With server=, the MCP server {label!r} cannot be given {what}. "
            "Set that in the server's config."
        )
    spec = McpTool(
        server_label=label,
        allowed_tools=server._allowed,
        blocked_tools=server._blocked,
        require_approval="always" if server._asks else "never",
        defer_loading=server.defer_loading,
    )
    check_storable(spec)
    return spec


def _names(given: Iterable[str], argument: str) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    wrong = [name for name in names if not isinstance(name, str)]
    if wrong:
        raise Problem(f"{_argument(argument)} takes the names of tools, not {wrong[0]!r}.")
    return names


def _argument(key: str) -> str:
    return f"MCPServer's {key.removeprefix('mcp_servers._.')}"


def _host(url: str) -> str:
    try:
        host = urlsplit(url).hostname or ""
    except ValueError as error:
        raise Problem(f"An MCP server's URL cannot be read: {error}.") from None
    return "" if re.fullmatch(r"localhost|[\d.]+|.*:.*", host) else host  # an address is no name


def _words(command: str | Sequence[str | os.PathLike[str]]) -> list[str]:
    try:
        words = (
            shlex.split(command) if isinstance(command, str) else [os.fspath(w) for w in command]
        )
    except ValueError as error:
        raise Problem(f"An MCP server's command cannot be read: {error}.") from None
    if not words:
        raise Problem("An MCP server's command is empty.")
    if re.match(r"[\w.-]+:\d+(/|$)", words[0]):
        raise Problem(f"The MCP server {words[0]!r} lacks http:// or https://.")
    return words
