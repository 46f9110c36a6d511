"""Log lines: structured, sent through the standard library, and free of content.

Embedded, they go wherever the host program sends the `orchestrator` logger. Only a command
calls `configure`.
"""

from __future__ import annotations

import logging
import re
import sys
import traceback
from datetime import UTC, datetime
from typing import Any, TextIO

import structlog
from structlog.typing import EventDict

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


def get_logger(name: str) -> structlog.stdlib.BoundLogger:
    return structlog.stdlib.BoundLogger(
        logging.getLogger(name), [structlog.stdlib.filter_by_level, _to_record], {}
    )


def _to_record(_logger: object, _level: str, fields: EventDict) -> Any:
    cause = fields.pop("exc_info", None)
    if isinstance(error := sys.exception() if cause is True else cause, BaseException):
        fields["exception"] = describe(error)
    return (_Entry(fields),), {}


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
        self._render: structlog.typing.Processor = (
            structlog.dev.ConsoleRenderer(sort_keys=False)
            if terminal
            else structlog.processors.JSONRenderer()
        )
        self._terminal = terminal

    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC)
        fields = {
            "timestamp": f"{at.astimezone():%X}" if self._terminal else at.isoformat(),
            "level": record.levelname.lower(),
            **(record.msg if isinstance(record.msg, _Entry) else _foreign(record)),
        }
        if not self._terminal:
            fields["process"] = record.process
        return str(self._render(None, record.levelname, fields))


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
