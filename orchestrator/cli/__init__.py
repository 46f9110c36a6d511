"""The `orchestrator` command. Each command imports what it needs when it runs, to start fast."""

from __future__ import annotations

import sys

import typer

from orchestrator.cli import db, serve
from orchestrator.core.problems import Problem

app = typer.Typer(
    help="An event-sourced Responses and MCP server for self-hosted models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.add_typer(db.app, name="db")


def main() -> None:
    try:
        app()
    except Problem as problem:
        print(f"Error: {problem.message}", file=sys.stderr)
        sys.exit(2)
