"""Log lines: structured, sent through the standard library, and free of content.

Embedded, they go wherever the host program sends the `orchestrator` logger. Only a command
calls `configure`.
"""

from __future__ import annotations

import json
import logging
import re
import sys
import traceback
from collections.abc import MutableMapping
from datetime import UTC, datetime
from typing import Any, TextIO

from orchestrator.core.problems import Problem

_CHAINED = 8  # the most exceptions that one line describes
_OURS = ("orchestrator", "orchestrator_adapters")

for _name in _OURS:  # or Python would print our warnings in a program that set up no logging
    logging.getLogger(_name).addHandler(logging.NullHandler())


class _Entry(dict[str, Any]):
    """A record's message: fields for our formatter, and text for any other."""

    def __str__(self) -> str:
        fields = (f"{k}={v!r}" for k, v in self.items() if k not in ("event", "exception"))
        line = " ".join([self["event"], *fields])
        return f"{line}\n{self['exception']}" if "exception" in self else line


class Logger(logging.LoggerAdapter[logging.Logger]):
    """Its keyword arguments are a line's fields."""

    def process(self, msg: str, kwargs: MutableMapping[str, Any]) -> tuple[_Entry, dict[str, Any]]:
        entry = _Entry(kwargs, event=msg)
        cause = entry.pop("exc_info", None)
        error = sys.exception() if cause is True else cause
        if isinstance(error, BaseException):
            entry["exception"] = describe(error)
        return entry, {}


def get_logger(name: str) -> Logger:
    return Logger(logging.getLogger(name))


def describe(error: BaseException) -> str:
    """Where an exception came from. Its message is left out: most quote the value at fault."""
    parts: list[str] = []
    waiting = [error]
    while waiting and len(parts) < _CHAINED:
        error = waiting.pop()
        frames = traceback.format_tb(error.__traceback__, limit=-30)
        parts.append(f"{_named(error)}\n{''.join(frames)}")
        if cause := error.__cause__ or (not error.__suppress_context__ and error.__context__):
            waiting.append(cause)
        if isinstance(error, BaseExceptionGroup):
            waiting.extend(error.exceptions)
    return "caused by ".join(parts).rstrip()


def _named(error: BaseException) -> str:
    name = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
    code: object
    if isinstance(error, Problem):
        code = error.code
    else:
        codes = (getattr(error, key, None) for key in ("errno", "sqlstate", "sqlite_errorname"))
        code = next(filter(None, codes), None)
    return f"{name} [{code}]" if code else name


class _Formatter(logging.Formatter):
    def __init__(self, terminal: bool) -> None:
        super().__init__()
        self._terminal = terminal
        if terminal:
            from structlog.dev import ConsoleRenderer  # with what it imports, 8 MB

            self._for_terminal = ConsoleRenderer(sort_keys=False)

    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC)
        fields = {
            "timestamp": f"{at.astimezone():%X}" if self._terminal else at.isoformat(),
            "level": record.levelname.lower(),
            **(record.msg if isinstance(record.msg, _Entry) else _foreign(record)),
        }
        if self._terminal:
            return self._for_terminal(None, record.levelname, fields)
        return json.dumps(fields | {"process": record.process}, default=repr)


def _foreign(record: logging.LogRecord) -> dict[str, Any]:
    """Libraries put URLs, payloads and statements in their messages, so we say only where."""
    fields: dict[str, Any] = {"event": "a library reported a problem", "logger": record.name}
    if record.name == "uvicorn.error":
        fields["event"] = record.getMessage().partition("\n")[0]
    elif record.name == "asyncio":  # it goes on to quote a callback's arguments, or a task
        fields["event"] = re.split(r"[\n(<]", str(record.msg))[0]
    else:
        fields["at"] = f"{record.filename}:{record.lineno}"
    if record.exc_info and record.exc_info[1]:
        fields["exception"] = describe(record.exc_info[1])
    return fields


def configure(level: str = "info", stream: TextIO | None = None) -> None:
    """Send this process's lines to standard error: readable on a terminal, else JSON."""
    stream = stream or sys.stderr
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter(stream.isatty()))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for name in _OURS:
        logging.getLogger(name).setLevel(level.upper())
