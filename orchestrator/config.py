"""Gathering settings. A flag beats a variable, which beats orchestrator.toml."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from inspect import isclass
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from orchestrator.calls.mcp import other_clients
from orchestrator.calls.mcp.other_clients import URL_KEYS
from orchestrator.calls.mcp.tool_names import allowed_by_both
from orchestrator.core.problems import Problem
from orchestrator.settings import McpServerSettings, ModelSettings, Settings

DEFAULT_FILE = Path("orchestrator.toml")
MAX_FILE_BYTES = 4 * 1024 * 1024
PREFIX = "ORCHESTRATOR_"
# The settings that are one [table] each, and their types.
_TABLES: dict[object, type[BaseModel]] = {
    name: kind
    for name, field in Settings.model_fields.items()
    for kind in get_args(field.annotation) or [field.annotation]
    if get_origin(field.annotation) is not dict and isclass(kind) and issubclass(kind, BaseModel)
}
# Those that fit a flag or a variable. The others are tables.
SIMPLE_SETTINGS = tuple(
    name
    for name, field in Settings.model_fields.items()
    if get_origin(field.annotation) is not dict and name not in _TABLES
)

File = str | os.PathLike[str]
Table = dict[str, Any]
Origin = Callable[[str], str]  # says where a dotted key was set

_SECTIONS: dict[str, type[BaseModel]] = {"models": ModelSettings, "mcp_servers": McpServerSettings}
_QUOTAS_HINT = (
    " Quotas are rpm, tpm and tokens_per_day, under [quotas.tenant], [quotas.key], [quotas.user]"
    " or [quotas.tenants.NAME]."
)
_ONLY_TO_CALL_OUT = (
    *_SECTIONS,
    "engine",
    "engine_api_key",
    "engine_headers",
    "engine_body",
    "engine_ca_file",
    "template_kwargs",
    "api_key",
    "oidc",
    "web_search",
)
_REFERENCE = re.compile(r"\$(\$?)\{(?:env:)?([^{}]*?)(?::-([^{}]*))?\}")
_FENCED = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)  # as it is copied from a README
# Other tools' words for our keys, their transports, and their ways to hold tools back.
_TRANSPORT_KEYS = ("type", "transport", "transportType")
_TRANSPORTS = ("stdio", "http", "sse", "streamablehttp", "local", "remote")
# These three match a key in lower case, without `_` and `-`.
_ALLOW_KEY = re.compile("tools|(allow(ed)?|enabled?|included?)tools|tools?(allow|white)list")
_BLOCK_KEY = re.compile(
    "(block(ed)?|disabled?|disallow(ed)?|excluded?|deny|denied)tools|tools?(block|deny|black)list"
)
_HARMLESS_KEY = re.compile("(en|dis)abled|(alwaysallow|autoapproved?)(tools)?|scopes|.*timeout.*")
_RESTRICTION = re.compile(
    "tool|allow|block|deny|denied|disable|enable|exclu|inclu|only|restrict|permi|filter|forbid"
    "|(white|black)list|sandbox|approv|confirm|policy|hid(e|den)|envfile"
)
# These restrict nothing when false or empty. Others, such as `allowWrites`, restrict just then.
_OFF_WHEN_EMPTY = re.compile(
    "(enable|use|is|requires?)?(readonly|sandbox(ed)?|confirm(ation)?)(enabled|mode|required)?"
    "|envfile|(block|disable|disallow|exclude|deny|denied|forbid|hide|hidden)(?!.*sandbox).*"
    "|(tools?)?(block|deny|black)list"
)


def load_settings(config: File | None = None, **given: Any) -> Settings:
    """The settings, with keyword arguments where the command line has flags."""
    return gather(config, given, lambda key: key)


def config_in_use(config: File | None) -> File | None:
    named = config or os.environ.get(f"{PREFIX}CONFIG")
    return named or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)


def gather(
    config: File | None, given: Mapping[str, Any], origin: Origin, *, calls_out: bool = True
) -> Settings:
    """Without `calls_out`, engines and MCP servers are left out, and need no secrets set."""
    named = config_in_use(config)
    path = Path(named or DEFAULT_FILE).expanduser()
    variables = _variables(os.environ)
    given = {name: value for name, value in given.items() if value is not None}
    unneeded = {*variables, *given, *(() if calls_out else _ONLY_TO_CALL_OUT)}
    from_file = _read_config(path, unneeded) if named else {}

    def where(key: str) -> str:
        name = key.partition(".")[0]
        if name in given:
            return origin(key)
        return PREFIX + name.upper() if name in variables else f"{path}: {key}"

    settings = validated(from_file | variables | given, where)
    if not settings.mcp_config or not calls_out:
        return settings
    # A server of the config file wins: only there can the operator's rules for it be.
    servers = read_mcp_config(settings.mcp_config) | settings.mcp_servers
    return settings.model_copy(update={"mcp_servers": servers})


def require_engine(settings: Settings) -> None:
    if not settings.engine and not settings.models:
        raise Problem("No model is configured. Pass --engine URL, or list [models] in the config.")


def validated(values: Table, where: Origin) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        # A key that is missing may be there, misspelt.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] == "missing")
    place = faults[0]["loc"]
    in_section = len(place) > 2 and place[0] in _SECTIONS
    key = ".".join(map(str, place))
    if faults[0]["type"] == "missing":
        raise Problem(f"{where(key)} is missing.")
    if faults[0]["type"] != "extra_forbidden":
        if in_section and place[2] == "require_approval":
            raise Problem(f"{where(key.rpartition('.')[0])} should be true, false or tools' names.")
        rule = faults[0]["msg"].removeprefix("Value error, ").split(", unable to")[0]
        rule = re.sub(r"dictionary( or instance of \w+)?", "table", rule)
        rule = rule.removeprefix("Input") if rule.startswith("Input") else f": {rule.rstrip('.')}"
        raise Problem(f"{where(key)}{rule}.")
    name = str(place[-1])
    table = _TABLES.get(place[0]) if len(place) > 1 else None
    if (in_section or table) and name in Settings.model_fields:
        hint = " Move it above the first [section]."
    elif place[0] == "quotas":
        hint = _QUOTAS_HINT
    elif table:
        hint = suggestion(name, table.model_fields)
    else:
        hint = suggestion(name, (_SECTIONS[str(place[0])] if in_section else Settings).model_fields)
    if in_section and not hint and isinstance(faults[0]["input"], dict):
        parts = [str(place[1]), name]
        inner = faults[0]["input"]
        while len(inner) == 1 and not inner.keys() & _SECTIONS[str(place[0])].model_fields.keys():
            part, inner = next(iter(inner.items()))
            if not isinstance(inner, dict):
                break
            parts.append(part)
        hint = f' A name with a dot needs quotes: write [{place[0]}."{".".join(parts)}"].'
    raise Problem(f"{where(key)} is not a setting.{hint}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing."""
    close = get_close_matches(name[:100].lower(), list(known), 1)
    return f" Did you mean {close[0]}?" if close else ""


def read_mcp_config(path: Path) -> dict[str, McpServerSettings]:
    """The servers of a file that was written for Claude, Cursor, VS Code and the like."""
    path = path.expanduser()
    document = _parse(path, tomllib.loads if path.suffix.lower() == ".toml" else _load_json)
    lists = other_clients.server_lists(document) if isinstance(document, dict) else None
    if not lists:
        raise Problem(f'{path} needs an object "mcpServers", with one entry for each server.')
    for place, key in other_clients.rules_beside(document, lists):
        if _restricts(key):
            raise _not_understood(f"{path}: {place}")
    servers: dict[str, McpServerSettings | None] = {}
    for top, entries in lists.items():
        for label, server in _listed_servers(entries, top, path).items():
            if servers.setdefault(label, server) != server:
                raise Problem(f"{path}: {top}.{label} differs from another list's. Keep one.")
    return {label: server for label, server in servers.items() if server}


def _listed_servers(entries: Table, top: str, path: Path) -> dict[str, McpServerSettings | None]:
    """One that is switched off is None."""
    start = f"{path}: {top}." if top else f"{path}: "
    servers = {}
    for label, entry in entries.items():
        at = start + label
        if not isinstance(entry, dict):
            raise Problem(f"{at} should be an object.")
        if other_clients.is_on(entry, at, _expanded):
            written = other_clients.with_our_references(entry, at) if top == "mcp" else entry
            ours = _translated(other_clients.respelt(written, at), at)
            servers[label] = _server(_expanded(ours, at), at, path)
    settings = validated(
        {"mcp_servers": servers}, lambda key: start + key.removeprefix("mcp_servers.")
    )
    return {label: settings.mcp_servers.get(label) for label in entries}


def _translated(entry: Table, at: str) -> Table:
    """Keys that only concern the other tool, such as `autoApprove`, are dropped."""
    ours: Table = {}
    for key, value in entry.items():
        if value is None or (not value and _OFF_WHEN_EMPTY.fullmatch(_bare(key))):
            continue
        if _ALLOW_KEY.fullmatch(_bare(key)):
            names = _tool_names(value, f"{at}.{key}")
            ours["allowed_tools"] = allowed_by_both(ours.get("allowed_tools"), names)
        elif _BLOCK_KEY.fullmatch(_bare(key)):
            names = _tool_names(value, f"{at}.{key}")
            ours["blocked_tools"] = ours.get("blocked_tools", []) + names
        elif key in _TRANSPORT_KEYS:
            if re.sub("[-_]", "", str(value).lower()) not in _TRANSPORTS:
                raise Problem(f"{at}.{key} should be 'stdio', 'http' or 'sse'.")
            ours["transport"] = "sse" if value.lower() == "sse" else "http"
        elif key == "oauth":
            ours[key] = other_clients.oauth_of(entry)
        elif key in URL_KEYS or key in McpServerSettings.model_fields:
            ours["url" if key in URL_KEYS else key] = value
        elif _HARMLESS_KEY.fullmatch(_bare(key)) and not _bare(key).endswith("seconds"):
            continue
        elif close := _misspelt(key.lower(), [*McpServerSettings.model_fields, "tools"], 0.8):
            raise Problem(f"{at}.{key} is not a setting. Did you mean {close}?")
        elif _restricts(key):
            raise _not_understood(f"{at}.{key}")
    return ours


def _bare(key: str) -> str:
    return re.sub(r"[-_\s]", "", key).lower()


def _restricts(key: str) -> bool:
    return bool(_RESTRICTION.search(_bare(key))) and not _HARMLESS_KEY.fullmatch(_bare(key))


def _holds_restriction(table: Table) -> bool:
    return any(
        _restricts(key) or (isinstance(value, dict) and _holds_restriction(value))
        for key, value in table.items()
    )


def _not_understood(at: str) -> Problem:
    return Problem(
        f"{at} is not supported, and is not safe to ignore. Remove it. To hold tools back, give "
        "the server allowed_tools or blocked_tools."
    )


def _tool_names(value: Any, at: str) -> list[str]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise Problem(f"{at} should be a list of tools' names.")
    return [name.strip() for name in names if name.strip()]


def _read_config(path: Path, unneeded: Collection[str]) -> Table:
    """What is `unneeded` is left out, so the variables that it names need not be set."""
    if path.suffix.lower() in (".json", ".jsonc", ".json5"):
        return {"mcp_config": path}
    written: Table = _parse(path, tomllib.loads)
    for label, server in _sections(written, "mcp_servers"):
        at = f"{path}: mcp_servers.{label}"
        if "mcp_servers" in unneeded or other_clients.is_on(server, at, _expanded):
            written["mcp_servers"][label] = other_clients.respelt(server, at)
        else:
            del written["mcp_servers"][label]
    values = {
        key: _expanded(value, f"{path}: {key}")
        for key, value in written.items()
        if key not in unneeded
    }
    for key in values.keys() & {"api_key", "secret"}:
        # Empty means none, which is for the file to say and not for a variable that was forgotten.
        if values[key] == "" and written[key] and ":-" not in written[key]:
            raise Problem(f"{path}: {key} names an environment variable that is empty.")
    _anchor(values, path)
    if isinstance(values.get("oidc"), dict):
        _anchor(values["oidc"], path)
    for _, model in _sections(values, "models"):
        _anchor(model, path)
    for label, server in _sections(values, "mcp_servers"):
        if "command" in server:
            server.setdefault("cwd", ".")  # so that paths among its arguments are the file's too
        values["mcp_servers"][label] = _server(server, f"{path}: mcp_servers.{label}", path)
    return values


def _parse(path: Path, loads: Callable[[str], Any]) -> Any:
    text = ""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise Problem(f"{path} is larger than {MAX_FILE_BYTES} bytes. Is it the right file?")
        text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
        fenced = _FENCED.fullmatch(text)
        return loads(fenced[1] if fenced else text)
    except OSError as error:
        raise Problem(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise Problem(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        language = "JSON" if loads is _load_json else "TOML"
        message = f"{path} is not valid {language}: {str(error).replace('<string>:', 'line ')}."
        if language == "TOML" and "\xa0" in text:
            line = text.count("\n", 0, text.index("\xa0")) + 1
            message += f" Line {line} has a no-break space."
        raise Problem(message) from None


def _load_json(text: str) -> Any:
    def table(pairs: Iterable[tuple[str, Any]]) -> Table:
        found: Table = {}
        for key, value in pairs:
            first = found.setdefault(key, value)
            if first != value and _holds_restriction({key: first}):
                raise ValueError(f"{key} is given twice")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=table)
    except json.JSONDecodeError:  # editors allow comments and trailing commas. This reader is slow
        import json5

        return json5.loads(text, object_pairs_hook=table)


def _sections(values: Table, key: str) -> list[tuple[str, Table]]:
    """Anything of the wrong shape is left for validation to name."""
    found = values.get(key)
    entries = found.items() if isinstance(found, dict) else ()
    return [(name, section) for name, section in entries if isinstance(section, dict)]


def _beside(file: Path, name: str) -> str:
    return str(file.absolute().parent / os.path.expanduser(name))


def _anchor(values: Table, file: Path) -> None:
    """Make the paths of one table relative to its file."""

    def folder_or_hub_id(name: str) -> str:
        is_path = name.startswith((".", "~")) or os.path.isdir(_beside(file, name))
        return _beside(file, name) if name and is_path else name

    def engine(url: Any) -> Any:
        is_local = isinstance(url, str) and url.startswith("local:")
        return f"local:{folder_or_hub_id(url.removeprefix('local:'))}" if is_local else url

    for key, value in values.items():
        match key, value:
            case "chat_template" | "engine_ca_file" | "ca_file" | "mcp_config", str():
                values[key] = _beside(file, value)
            case "tokenizer", str():
                values[key] = folder_or_hub_id(value)
            case "database", str() if found := re.fullmatch(r"sqlite:///([^:].*)", value):
                values[key] = f"sqlite:///{_beside(file, found[1])}"
            case "engine", str() | list():
                values[key] = list(map(engine, [value] if isinstance(value, str) else value))


def _server(entry: Table, at: str, file: Path) -> Table:
    server = entry.copy()
    for key in entry.keys() & {"headers", "args", "env"}:
        server[key] = _as_text(entry[key])
    if isinstance(server.get("cwd"), str):
        server["cwd"] = _beside(file, server["cwd"])
    if isinstance(command := server.get("command"), str):
        server["command"] = os.path.expanduser(command)
    if isinstance(url := server.get("url"), str):
        server.setdefault("transport", transport_of(url))
    # With an unknown key, validation has the better message: it may be one of these, misspelt.
    if server.keys() <= McpServerSettings.model_fields.keys() and bool(url) == bool(command):
        raise Problem(f"{at} needs either a url or a command.")
    return server


def transport_of(url: str) -> str:
    return "sse" if url.partition("?")[0].rstrip("/").endswith("/sse") else "http"


def _as_text(value: Any) -> Any:
    """In a list or a table, a port or a switch is one that a program gets as text."""

    def text_of(each: Any) -> Any:
        return json.dumps(each) if isinstance(each, int | float) else each

    if isinstance(value, dict):
        return {key: text_of(each) for key, each in value.items()}
    return list(map(text_of, value)) if isinstance(value, list) else value


def _expanded(value: Any, at: str) -> Any:
    """Fill in `${NAME}` and `${NAME:-default}` in every string. `$${` stands for `${`."""

    def fill(found: re.Match[str]) -> str:
        escaped, name, default = found.groups()
        if escaped:
            return found[0][1:]
        editors = {"workspaceFolder": os.getcwd(), "userHome": os.path.expanduser("~")}
        text = os.environ.get(name, editors.get(name))
        if text is None and default is None and name.startswith("input:"):
            variable = re.sub(r"\W", "_", name.removeprefix("input:")).upper()
            raise Problem(
                f"{at} has {found[0]}, for which an editor would prompt. "
                f"Write ${{env:{variable}}} in its place, and set that variable."
            )
        if text is None and default is None:
            raise Problem(f"{at} needs the environment variable {name}, which is not set.")
        return text or default or ""

    if isinstance(value, dict):
        return {key: _expanded(each, f"{at}.{key}") for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each, at) for each in value]
    return _REFERENCE.sub(fill, value) if isinstance(value, str) else value


def _misspelt(name: str, known: Collection[str], likeness: float) -> str | None:
    """Where others' names are about too, only a near miss is taken for a mistake."""
    return next(iter(get_close_matches(name[:100], known, 1, likeness)), None)


def _variables(environment: Mapping[str, str]) -> Table:
    values: Table = {}
    for variable in environment:
        if not variable.startswith(PREFIX) or not (text := environment[variable]):
            continue
        name = variable.removeprefix(PREFIX).lower()
        if name in SIMPLE_SETTINGS:
            is_list = get_origin(Settings.model_fields[name].annotation) is list
            parts = [part.strip() for part in text.split(",") if part.strip()]
            values[name] = parts if is_list else text
        elif name != "config" and (close := _misspelt(name, SIMPLE_SETTINGS, 0.9)):
            raise Problem(f"{variable} is not a setting. Did you mean {PREFIX}{close.upper()}?")
    return values
