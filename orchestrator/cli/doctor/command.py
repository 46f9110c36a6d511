"""orchestrator doctor."""

import asyncio

import typer

from orchestrator.cli.options import ENGINE_SETTINGS, McpFlag, VerboseFlag, with_settings
from orchestrator.cli.terminal import console, inert
from orchestrator.settings import Settings

_MARKS = {"ok": ("✓", "green"), "warning": ("!", "yellow"), "fault": ("✗", "red")}


@with_settings(*ENGINE_SETTINGS, "mcp_config", "database")
def doctor(settings: Settings, mcp: McpFlag = None, verbose: VerboseFlag = False) -> None:
    """Check the engines, models, MCP servers, web search, OIDC issuer and database."""
    from rich.padding import Padding
    from rich.text import Text

    from orchestrator.cli.doctor.checks import examine
    from orchestrator.sdk.servers import MCPServer, with_servers

    settings, _ = with_servers(settings, map(MCPServer, mcp or ()))
    out = console()
    with out.status("Looking"):
        diagnoses = asyncio.run(examine(settings))
    for diagnosis in diagnoses:
        title = (inert(diagnosis.subject), "bold")
        out.print(Text.assemble(_MARKS[diagnosis.level], " ", title), soft_wrap=True)
        for detail in map(inert, diagnosis.details):
            if out.is_terminal:
                out.print(Padding.indent(detail, 4))
            else:
                print(f"    {detail}", flush=True)
    faults = sum(diagnosis.level == "fault" for diagnosis in diagnoses)
    if faults:
        out.print(f"\n{faults} to fix.", style="red")
        raise typer.Exit(1)
    out.print("\nReady.", style="green")
