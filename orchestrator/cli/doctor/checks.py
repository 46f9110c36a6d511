"""What `doctor` looks at. It opens each part as the runtime would, and generates nothing."""

from __future__ import annotations

import re
import shutil
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from orchestrator.audit.inspect.search import Finder, Listing
from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.mcp.redaction import Redactor
from orchestrator.calls.mcp.secrets import secrets_in
from orchestrator.calls.mcp.tool_names import permits
from orchestrator.cli.doctor.code import code_facts, offers_code
from orchestrator.cli.doctor.file_search import file_search_facts
from orchestrator.cli.doctor.oidc import issuer_facts
from orchestrator.cli.doctor.routing import routing_facts, uses_routing
from orchestrator.cli.doctor.web_search import web_search_facts
from orchestrator.concurrency.waiting import together
from orchestrator.config import suggestion
from orchestrator.core.access import DEFAULT_TENANT
from orchestrator.core.problems import Problem
from orchestrator.core.tools import McpTool
from orchestrator.intake.bounds import check_label
from orchestrator.log.database import Database
from orchestrator.log.store import Store, keyring_for, open_reader
from orchestrator.models.catalog import Catalog, Model
from orchestrator.models.names import ModelNames
from orchestrator.settings import OidcSettings, Settings, WebSearchSettings

_NAMES_SHOWN = 20


class Diagnosis(NamedTuple):
    level: Literal["ok", "warning", "fault"]
    subject: str
    details: list[str]


Check = Callable[[], Awaitable[list[Diagnosis]]]


async def examine(settings: Settings) -> list[Diagnosis]:
    checks: list[Check] = [
        *_engine_checks(settings),
        *([partial(_routing, settings)] if uses_routing(settings) else []),
        *(partial(_mcp_server, label, settings) for label in settings.mcp_servers),
        *([partial(_issuer, settings.oidc)] if settings.oidc else []),
        *([partial(_web_search, settings.web_search, settings)] if settings.web_search else []),
        partial(_file_search, settings),
        *([partial(_code, settings)] if offers_code(settings) else []),
        partial(_database, settings),
    ]
    diagnoses = [diagnosis for found in await together(checks) for diagnosis in found]
    if not settings.engine and not settings.models:
        fix = "Pass --engine URL, or set `engine` in orchestrator.toml. `local` needs no server."
        diagnoses.insert(0, Diagnosis("fault", "No engine is configured", [fix]))
    return diagnoses


def _engine_checks(settings: Settings) -> Iterator[Check]:
    """Each URL by itself, so that a healthy replica does not hide a sick one."""
    alone = settings.model_copy(update={"default_model": None, "models": {}})
    for url in settings.engine:
        yield partial(_top_level_engine, url, settings)
    for name, section in settings.models.items():
        for urls in [[url] for url in section.engine] or [[]]:
            own = section.model_copy(update={"engine": urls, "aliases": [], "fallback": []})
            only = {"engine": [] if urls else settings.engine, "models": {name: own}}
            url = ", ".join(urls or settings.engine)
            yield partial(_engine, url, name, alone.model_copy(update=only))


async def _top_level_engine(url: str, settings: Settings) -> list[Diagnosis]:
    """If it lists no models, it has those that the settings expect of it."""
    try:
        expected = next(iter(ModelNames(settings).expected), None)
    except Problem:
        expected = None  # `_routing` reports that
    alone = settings.model_copy(update={"engine": [url], "models": {}, "default_model": expected})
    return await _engine(url, None, alone)


async def _routing(settings: Settings) -> list[Diagnosis]:
    faults, facts = await routing_facts(settings)
    return [Diagnosis("fault" if faults else "ok", "Routing", [*faults, *facts])]


async def _engine(url: str, name: str | None, settings: Settings) -> list[Diagnosis]:
    subject = f"Engine {_without_secrets(url)}" + (f" of the model {name}" if name else "")
    try:
        async with Catalog(settings) as catalog:
            # With no model listed, asking for one raises the reason.
            models = (not name and await catalog.models()) or [await catalog.model(name)]
    except Problem as problem:
        why = problem.message.removeprefix("The model is not available. ")
        return [Diagnosis("fault", subject, [why])]
    kind = models[0].engines[0].engine.kind
    if any(card.assumed for card in models[0].engines[0].cards.values()):
        doubt = "It lists no models, so only a request can show that the URL and names are right."
        return [Diagnosis("warning", subject, [f"kind: {kind}", doubt]), *map(_model, models)]
    return [Diagnosis("ok", subject, [f"kind: {kind}"]), *map(_model, models)]


def _model(model: Model) -> Diagnosis:
    if model.task != "generate":
        return Diagnosis("ok", f"Model {model.name}", [f"task: {model.task}"])
    context = f"{model.context_length} tokens" if model.context_length else None
    details = [
        f"mode: {model.mode} ({model.why.rstrip('.')})",
        f"context: {context or 'unknown. Set --context-length.'}",
    ]
    if model.chat_dialect.calls_in_text:
        details.append("Its chat template ignores past calls, so they are written into the text.")
    if not model.takes_tools:
        details.append("Its chat template ignores tools. Pass one that does not: --chat-template.")
    return Diagnosis("ok" if model.takes_tools else "warning", f"Model {model.name}", details)


async def _web_search(search: WebSearchSettings, settings: Settings) -> list[Diagnosis]:
    works, facts = await web_search_facts(search, settings)
    return [Diagnosis("ok" if works else "fault", "Web search", facts)]


async def _code(settings: Settings) -> list[Diagnosis]:
    works, facts = await code_facts(settings)
    return [Diagnosis("ok" if works else "fault", "Code", facts)]


async def _mcp_server(label: str, settings: Settings) -> list[Diagnosis]:
    config = settings.mcp_servers[label]
    subject = f"MCP server {label} ({config.command or _without_secrets(config.url or '')})"
    try:
        check_label(label)
        if config.oauth:
            from orchestrator.cli.doctor.oauth import sign_in_facts, with_a_token

            if config.oauth.grant != "client_credentials":
                faults, facts = await sign_in_facts(config, settings)
                return [Diagnosis("fault" if faults else "ok", subject, [*faults, *facts])]
            config = await with_a_token(config, settings)
    except Problem as problem:
        return [Diagnosis("fault", subject, [problem.message])]
    alone = {label: config.model_copy(update={"tenants": None})}
    try:
        async with McpPool(settings.model_copy(update={"mcp_servers": alone})) as pool:
            spec = McpTool(server_label=label)
            server = pool.server(spec, DEFAULT_TENANT, keyless=True, param=label)
            try:
                names = [tool.name for tool in await server.list_tools() if not tool.dormant]
            finally:
                server.release()
    except Problem as problem:
        if problem.code == "unknown_approval_tool":
            return [Diagnosis("fault", subject, [problem.message])]
        if not config.command:
            fix = "Check that it runs, its path (often /mcp), its `transport` and its `headers`."
        elif "/" not in config.command and not shutil.which(config.command):
            fix = f"{config.command} is not on PATH. Install it, or give its full path."
        else:
            fix = "--verbose shows what it prints. It gets only the variables in its `env`."
        return [Diagnosis("fault", subject, [problem.message, fix])]
    listed = ", ".join(names[:_NAMES_SHOWN]) + (", …" if len(names) > _NAMES_SHOWN else "")
    strays = server.warnings + [
        f"repeatable names {name!r}, which it does not have.{suggestion(name, names)}"
        for name in config.repeatable
        if name not in names and permits(config, name)
    ]
    level: Literal["ok", "warning", "fault"] = "fault" if strays else "ok" if names else "warning"
    return [Diagnosis(level, subject, [f"tools ({len(names)}): {listed or 'none'}", *strays])]


async def _issuer(oidc: OidcSettings) -> list[Diagnosis]:
    level, details = await issuer_facts(oidc)
    return [Diagnosis(level, f"OIDC issuer {oidc.issuer}", details)]


async def _file_search(settings: Settings) -> list[Diagnosis]:
    level, details = await file_search_facts(settings.file_search)
    return [Diagnosis(level, "File search", details)]


async def _database(settings: Settings) -> list[Diagnosis]:
    subject = "Database"
    try:
        subject = f"Database {Database(settings.database).name}"
        async with open_reader(settings.database) as reader:
            keyring = keyring_for(settings, reader.database)
            newest = (await Finder(reader).page(Listing(limit=1))).sessions
            if newest:  # otherwise a mere check would settle which secret it takes
                await Store(reader.database, keyring).enrol_secret()
    except Problem as problem:
        fix = ["Check --database, and that the server runs."] if problem.status == 503 else []
        return [Diagnosis("fault", subject, [problem.message, *fix])]
    details = [
        "schema: up to date",
        f"secret: {'set by you' if settings.secret else 'generated, in a file of its own'}",
        f"newest response: {newest[0].id if newest else 'none yet'}",
    ]
    return [Diagnosis("ok", subject, details)]


def _without_secrets(url: str) -> str:
    return Redactor(secrets_in("", url)).text(re.sub(r"[^/\s]*@|\?\S*", "", url))
