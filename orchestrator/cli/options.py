"""Flags made from the settings, so that each is declared once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from orchestrator.config import load_settings
from orchestrator.settings import Settings

Command = Callable[..., None]
EVERY_SETTING = tuple(
    name
    for name, field in Settings.model_fields.items()
    if get_origin(field.annotation) is not dict
)


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Give a command --config and a flag for each name, and pass it the result as `settings`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(config: Path | None, **values: Any) -> None:
            flags = {name: values.pop(name) for name in names}
            command(settings=load_settings(config, **flags), **values)

        signature = inspect.signature(command, eval_str=True)
        own = [each for each in signature.parameters.values() if each.name != "settings"]
        config = typer.Option(help="The config file.", show_default="orchestrator.toml")
        added = [_keyword("config", Annotated[Path | None, config]), *map(_flag, names)]
        vars(run)["__signature__"] = signature.replace(parameters=[*own, *added])
        run.__annotations__ = {each.name: each.annotation for each in [*own, *added]}
        return run

    return decorate


def _flag(name: str) -> inspect.Parameter:
    """Values stay text until the settings check them, so every source gives the same errors."""
    field = Settings.model_fields[name]
    kind: Any = str
    if get_origin(field.annotation) is list:
        kind = list[str]
    elif bool in (field.annotation, *get_args(field.annotation)):
        kind = bool
    shown = str(field.default) if field.default not in (None, []) else False
    return _keyword(
        name, Annotated[kind | None, typer.Option(help=field.description, show_default=shown)]
    )


def _keyword(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
