"""Gathering settings. A flag beats a variable, which beats orchestrator.toml."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError

from orchestrator.core.problems import Problem
from orchestrator.settings import Settings

DEFAULT_FILE = Path("orchestrator.toml")


def load_settings(config: Path | str | None = None, **given: Any) -> Settings:
    file = config or os.environ.get("ORCHESTRATOR_CONFIG")
    values = _read(Path(file or DEFAULT_FILE)) if file or DEFAULT_FILE.exists() else {}
    values |= _variables(os.environ)
    values |= {name: value for name, value in given.items() if value is not None}
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise Problem(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Problem(f"Cannot read {path}: {error}") from None


def _variables(environment: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, field in Settings.model_fields.items():
        if text := environment.get(f"ORCHESTRATOR_{name.upper()}"):
            is_list = get_origin(field.annotation) is list
            values[name] = [part.strip() for part in text.split(",")] if is_list else text
    return values
