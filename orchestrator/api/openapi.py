"""/openapi.json, made from the endpoints and the types that they check requests against."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import Any, get_args

from msgspec import json, structs
from starlette.responses import Response
from starlette.types import ASGIApp

from orchestrator.api.body import Json
from orchestrator.api.chat.body import ChatBody
from orchestrator.api.endpoint import Endpoint, ErrorReply, Exchange
from orchestrator.api.messages.body import MessagesBody
from orchestrator.api.responses.hosted import INNER_FIELDS
from orchestrator.api.responses.tools import HOSTED_TOOLS
from orchestrator.api.table.fields import CHAT_FIELDS, MESSAGES_FIELDS, RESPONSES_FIELDS
from orchestrator.api.table.row import Fate
from orchestrator.core.items import InputImage, Item, McpCall, Part
from orchestrator.core.request import Request, TextOptions
from orchestrator.core.tools import TOOL_SEARCH, HostedToolSearch, ToolSpec
from orchestrator.intake.bounds import BOUNDS, CLOSED

_COMPONENT = "#/components/schemas/{name}"
_PATH_PARAMETER = re.compile(r"\{(\w+)(?::\w+)?\}")
_STRING = {"type": "string"}
_NULL = {"type": "null"}


def endpoint(endpoints: Sequence[Endpoint]) -> Endpoint:
    """The route that serves the document, which is built when it is first asked for."""
    # `\Z` is Python's spelling of the end of a text.
    text = cache(lambda: json.encode(document(endpoints)).replace(rb"\\Z", b"$"))

    async def openapi(exchange: Exchange) -> ASGIApp:
        """This document."""
        return Response(text(), media_type="application/json")

    return Endpoint("GET", "/openapi.json", openapi, access="openapi")


def document(endpoints: Sequence[Endpoint]) -> Json:
    used = [
        kind
        for each in endpoints
        for kind in (each.body, each.form, each.query, each.reply)
        if kind
    ]
    kinds = [*used, *_LENIENT, *BOUNDS, *CLOSED, Item, Part, ToolSpec, ErrorReply]
    references, components = json.schema_components(kinds, ref_template=_COMPONENT)
    schemas = _Schemas(dict(zip(kinds, references, strict=True)), components)
    _add_bounds(schemas)
    _widen_responses_request(schemas)
    _show_hosted_tools(schemas)
    _add_engine_fields(schemas)
    paths: dict[str, Json] = {}
    for each in endpoints:
        path = _PATH_PARAMETER.sub(r"{\1}", each.path)
        paths.setdefault(path, {})[each.method.lower()] = _operation(each, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Responses orchestrator", "version": version("responses-orchestrator")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
        "security": [{"bearer": []}, {"apiKey": []}, {}],  # a server may have no keys
    }


class _Schemas:
    def __init__(self, references: dict[Any, Json], components: dict[str, Json]) -> None:
        self.references = references
        self.components = components

    def definition(self, kind: Any) -> Json:
        reference = self.references[kind].get("$ref", "")
        return self.components.get(reference.rpartition("/")[2], {})

    def content(self, kind: Any) -> Json:
        return {"application/json": {"schema": self.references[kind]}}


def _operation(endpoint: Endpoint, schemas: _Schemas) -> Json:
    summary, _, more = (inspect.getdoc(endpoint.handler) or "").partition("\n")
    query = schemas.definition(endpoint.query) if endpoint.query else {}
    body = schemas.definition(endpoint.body) if endpoint.body else {}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _STRING}
        for name in _PATH_PARAMETER.findall(endpoint.path)
    ]
    parameters += [
        {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
        for name, schema in query.get("properties", {}).items()
    ]
    content: Json = schemas.content(endpoint.reply) if endpoint.reply else {"*/*": {}}
    if "stream" in (body or query).get("properties", ()):
        content["text/event-stream"] = {}
    success = {"description": "Success.", "content": content}
    failure = {"description": "An error.", "content": schemas.content(ErrorReply)}
    operation: Json = {
        "operationId": re.sub(r"\W+", "_", f"{endpoint.method.lower()}{endpoint.path}").strip("_"),
        "summary": summary,
        "description": more.strip(),
        "parameters": parameters,
        "responses": {"200": success, "default": failure},
    }
    if endpoint.body:
        operation["requestBody"] = {"required": True, "content": schemas.content(endpoint.body)}
    if endpoint.form:
        form = {"multipart/form-data": {"schema": schemas.references[endpoint.form]}}
        operation["requestBody"] = {"required": True, "content": form}
    if endpoint.access == "public":
        operation["security"] = []
    return operation


def _add_bounds(schemas: _Schemas) -> None:
    """The stored types hold no bounds, so theirs come from what admission checks."""
    for kind, bounds in BOUNDS.items():
        properties = schemas.definition(kind)["properties"]
        for field in structs.fields(bounds):
            [schema], named = json.schema_components([field.type], ref_template=_COMPONENT)
            properties[field.name] |= schema
            schemas.components |= named
    for kind in CLOSED:
        schemas.definition(kind)["additionalProperties"] = False


def _show_hosted_tools(schemas: _Schemas) -> None:
    """As the API spells them. In the stored types, the server's `tool_search` has another name."""
    for field in INNER_FIELDS:
        del schemas.definition(McpCall)["properties"][field]
    schemas.definition(McpCall)["description"] = "A call that the server runs."
    search = schemas.definition(HostedToolSearch)
    search["properties"] = {
        "type": {"enum": [TOOL_SEARCH]},
        "execution": {"enum": ["server", None]},
    }
    waiting: list[Any] = [schemas.components]
    for value in waiting:
        if isinstance(value, dict):
            # Two tools have one `type`, so that cannot choose between them.
            if schemas.references[HostedToolSearch] in value.get("anyOf", ()):
                value.pop("discriminator", None)
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def _add_engine_fields(schemas: _Schemas) -> None:
    """The fields that are passed on or converted are in no type, only in the table."""
    tables = {Request: RESPONSES_FIELDS, ChatBody: CHAT_FIELDS, MessagesBody: MESSAGES_FIELDS}
    for body, rows in tables.items():
        properties = schemas.definition(body)["properties"]
        for name, row in rows.items():
            if "." in name or row.fate not in (Fate.PASSED, Fate.CONVERTED):
                continue
            if row.fate is Fate.PASSED:
                usual = [{"enum": list(row.neutral)}] if row.neutral else []
                schema = {"anyOf": [json.schema(row.kind), *usual, _NULL]}
                about = "Passed to an engine that takes it, and refused with any other."
            else:
                schema = {}  # each takes several shapes
                about = "Another API's or an engine's field, which is obeyed here too."
            properties.setdefault(name, schema | {"description": about})


# The types in which `read_request` takes a null for a field that was left out.
_LENIENT = (Request, TextOptions, InputImage, *get_args(Item), *get_args(ToolSpec))


def _widen_responses_request(schemas: _Schemas) -> None:
    """Add the shorthands that `read_request` accepts to the type that it makes of them."""

    def holding(required: Json, **optional: Json) -> Json:
        return {"type": "object", "properties": required | optional, "required": [*required]}

    def array(*options: Json) -> Json:
        return {"type": "array", "items": {"anyOf": list(options)}}

    known = schemas.references
    request = schemas.definition(Request)["properties"]
    message = holding(
        {
            "role": {"enum": ["user", "assistant", "system", "developer"]},
            "content": {"anyOf": [_STRING, array(known[Part])]},
        },
        type={"enum": ["message", None]},
    )
    reference = holding({"id": _STRING}, type=_NULL, role=_NULL)
    hosted = holding({"type": {"type": "string", "pattern": f"^({'|'.join(HOSTED_TOOLS)})"}})
    request["input"] = {"anyOf": [_STRING, array(known[Item], message, reference)]}
    request["tools"] = array(known[ToolSpec], hosted)
    del request["extensions"]  # it is made from the fields of `table.fields`
    request["stop"] = {"anyOf": [request["stop"]["items"], request["stop"]]}
    request["conversation"] = {"anyOf": [_STRING, holding({"id": _STRING})]}
    for definition in map(schemas.definition, _LENIENT):
        for name, schema in definition["properties"].items():
            if name not in definition["required"] and _NULL not in schema.get("anyOf", ()):
                definition["properties"][name] = {"anyOf": [schema, _NULL]}
