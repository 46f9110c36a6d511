"""Finding the MCP tool that does a hosted tool's work."""

from __future__ import annotations

from orchestrator.calls.hosted.mcp_back_end import McpBackEnd
from orchestrator.calls.mcp.pool import McpPool
from orchestrator.core.access import DEFAULT_TENANT, Caller
from orchestrator.core.problems import Problem
from orchestrator.core.tools import HostedKind, Schema
from orchestrator.settings import Settings


async def tool_schema(
    kind: HostedKind, server: str, tool: str, settings: Settings
) -> Schema | None:
    """None if the server needs a token. The tool is not called: it may cost, or need approval."""
    config = settings.mcp_servers.get(server)
    if config is None:
        raise Problem(f"{kind}.server is {server!r}, which is not under mcp_servers.")
    if config.oauth:
        return None
    alone = {server: config.model_copy(update={"tenants": None})}
    async with McpPool(settings.model_copy(update={"mcp_servers": alone})) as pool:
        back_end = McpBackEnd(pool, kind, server, tool, Caller(DEFAULT_TENANT))
        try:
            return await back_end.schema()
        finally:
            back_end.release()
