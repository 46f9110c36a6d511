"""Choosing where code runs. If that cannot be had, nothing else takes its place."""

from __future__ import annotations

from orchestrator.calls.hosted.catalog import ToolHost
from orchestrator.calls.hosted.code.on_server import ServerCodeHost
from orchestrator.calls.hosted.code.provider import CodeHost
from orchestrator.calls.hosted.code.recipes import obstacle
from orchestrator.calls.mcp.pool import McpPool
from orchestrator.concurrency.tasks import Tasks
from orchestrator.files.containers import Containers
from orchestrator.log.reader import Reader
from orchestrator.settings import Settings


def code_host(
    settings: Settings, containers: Containers, reader: Reader, pool: McpPool, tasks: Tasks
) -> ToolHost | str:
    own = settings.code_interpreter
    if own.server and own.tool:
        return ServerCodeHost(pool, own.server, own.tool)
    if own.sandbox == "off":
        return 'Its operator has set sandbox = "off" under [code_interpreter].'
    return obstacle(own) or CodeHost(settings, containers, reader, pool, tasks)
