"""What `doctor` says of the code interpreter."""

from __future__ import annotations

from msgspec import json

from orchestrator.calls.hosted.code.on_server import USUAL_NAMES
from orchestrator.calls.hosted.code.recipes import obstacle
from orchestrator.calls.hosted.code.sandbox import Gone
from orchestrator.calls.hosted.code.sandboxes import Sandboxes
from orchestrator.calls.hosted.mcp_back_end import text_argument
from orchestrator.cli.doctor.back_ends import tool_schema
from orchestrator.concurrency.tasks import open_tasks
from orchestrator.core.access import DEFAULT_TENANT
from orchestrator.core.problems import Problem
from orchestrator.settings import Settings

_NAMESPACES = (
    "bubblewrap needs user namespaces, which a container's seccomp profile or the host's AppArmor "
    'may forbid. Allow them, or set sandbox = "monty".'
)


def offers_code(settings: Settings) -> bool:
    """Without the extra, and with nothing set, nobody has asked for it."""
    own = settings.code_interpreter
    return own.sandbox != "off" and bool(own.model_fields_set or not obstacle(own))


async def code_facts(settings: Settings) -> tuple[bool, list[str]]:
    """Whether it works, and what was seen."""
    own = settings.code_interpreter
    try:
        if own.server and own.tool:
            schema = await tool_schema("code_interpreter", own.server, own.tool, settings)
            if schema is None:
                return True, [f"{own.server} needs a token, so its tool was not looked for."]
            argument = text_argument(schema, USUAL_NAMES)
            return True, [f"Code would go to {own.tool} of {own.server}, as {argument!r}."]
        missing = obstacle(own)
        return (False, [missing]) if missing else await _try_sandbox(settings)
    except (Problem, Gone) as fault:
        return False, [str(fault), *([_NAMESPACES] if "bwrap:" in str(fault) else [])]


async def _try_sandbox(settings: Settings) -> tuple[bool, list[str]]:
    own = settings.code_interpreter
    async with open_tasks() as tasks:
        sandboxes = Sandboxes(settings, tasks)
        sandbox = await sandboxes.start(DEFAULT_TENANT, own.memory_mb)
        await sandbox.send(json.encode({"code": "6 * 7", "put": [], "remove": []}))
        await sandbox.send(b"")
        result = await sandbox.result()
        if result.output != "42\n":
            return False, [f"{own.sandbox} could not multiply: {result.error or result.output}"]
        limits = f"{own.timeout_seconds:g} s for a call, and {own.memory_mb} MB"
        return True, [f"{own.sandbox} runs code: {limits}.", (await sandboxes.recipe()).description]
