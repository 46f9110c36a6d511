"""orchestrator doctor."""

import asyncio

import typer

from orchestrator.cli.options import ENGINE_SETTINGS, McpFlag, VerboseFlag, with_settings
from orchestrator.cli.terminal import console, inert
from orchestrator.settings import Settings

_MARKS = {"ok": ("✓", "green"), "warning": ("!", "yellow"), "fault": ("✗", "red")}


@with_settings(*ENGINE_SETTINGS, "mcp_config", "database")
def doctor(settings: Settings, mcp: McpFlag = None, verbose: VerboseFlag = False) -> None:
    """Check the engines, models, MCP servers and database."""
    from rich.padding import Padding
    from rich.text import Text

    from orchestrator.cli.doctor_checks import examine
    from orchestrator.sdk.servers import MCPServer, with_servers

    settings, _ = with_servers(settings, map(MCPServer, mcp or ()))
    out = console()
    with out.status("Looking"):
        findings = asyncio.run(examine(settings))
    for finding in findings:
        title = (inert(finding.subject), "bold")
        out.print(Text.assemble(_MARKS[finding.level], " ", title), soft_wrap=True)
        for detail in map(inert, finding.details):
            if out.is_terminal:
                out.print(Padding.indent(detail, 4))
            else:
                print(f"    {detail}", flush=True)
    if faults := sum(finding.level == "fault" for finding in findings):
        out.print(f"\n{faults} to fix.", style="red")
        raise typer.Exit(1)
    out.print("\nReady.", style="green")
