"""Searching the tools that a request has deferred. Those that are found join the model's own."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from orchestrator.calls.hosted.provider import HostedProvider, SessionSoFar
from orchestrator.calls.provider import CallContext, Provider, Returned
from orchestrator.core.access import Caller
from orchestrator.core.deferred import definitions_of, found_text
from orchestrator.core.events import CallResult
from orchestrator.core.toolbox import OfferedTool, Toolbox
from orchestrator.core.tools import TOOL_SEARCH, HostedToolSearch, ListedTool
from orchestrator.core.words import words_of
from orchestrator.memory.large_work import aside, give_way

_MOST_FOUND = 5
_MOST_WORDS = 64  # of a query
_MOST_CHARACTERS = 4000  # of a query, a description, or a schema's text
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_")
_TABLE = "CREATE VIRTUAL TABLE tools USING fts5(name, about, arguments, tokenize=porter)"
_BEST = "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 4, 2, 1), rowid LIMIT ?"
_SEARCH = ListedTool(
    TOOL_SEARCH,
    {
        "type": "object",
        "properties": {
            "query": {
                "type": "string",
                "description": "A few words on what the tool should do, or the names of tools.",
            }
        },
        "required": ["query"],
    },
    "Find more tools. Use it whenever none of your tools fits: you can then call what it finds.",
    read_only=True,
    repeatable=True,
)


class ToolSearchHost:
    def provider(
        self, tool: HostedToolSearch, caller: Caller, session: SessionSoFar, param: str
    ) -> Provider:
        return ToolSearch(session)


class ToolSearch(HostedProvider):
    display = TOOL_SEARCH

    async def list_tools(self) -> list[ListedTool]:
        return [_SEARCH]

    async def call(self, name: str, arguments: dict[str, Any], context: CallContext) -> Returned:
        assert context.parent is not None
        state = context.parent.state
        catalog = Toolbox.of(state, self.session.past).deferred
        found = await aside(partial(best_matches, catalog, arguments["query"]))
        loaded = definitions_of(found, state.request.tools, state.listed)
        text = found_text(tool.name for tool in found)
        return Returned("ok", CallResult(output=text, loaded=loaded))


def best_matches(catalog: Sequence[OfferedTool], query: str) -> list[OfferedTool]:
    """If the query is only names, those tools. Else any that it names, and the best by BM25."""
    query = query[:_MOST_CHARACTERS]
    names = set(re.findall(r"[\w.-]+", query.removeprefix("select:")))
    named = [tool for tool in catalog if tool.name in names or tool.own_name in names]
    if named and names <= {name for tool in named for name in (tool.name, tool.own_name)}:
        return named[: max(len(names), _MOST_FOUND)]
    # A name that is one common word, such as `search`, may not be meant as a name.
    meant = [tool for tool in named if len(_words(tool.own_name)) > 1]
    best = {tool.name: tool for tool in [*meant, *_ranked(catalog, query)]}
    return list(best.values())[:_MOST_FOUND]


def _ranked(catalog: Sequence[OfferedTool], query: str) -> list[OfferedTool]:
    words = list(dict.fromkeys(_words(query)))[:_MOST_WORDS]
    if not words:
        return []
    any_word = " OR ".join('"{}"'.format(word.replace('"', '""')) for word in words)
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute(_TABLE)
        index.executemany("INSERT INTO tools VALUES (?, ?, ?)", map(_columns, catalog))
        return [catalog[row - 1] for (row,) in index.execute(_BEST, (any_word, _MOST_FOUND))]


def _columns(tool: OfferedTool) -> list[str]:
    give_way()
    name = f"{tool.namespace or tool.server} {tool.own_name}"
    texts = (name, tool.description or "", " ".join(_texts_in(tool.parameters)))
    return [" ".join(_words(text[:_MOST_CHARACTERS])) for text in texts]


def _texts_in(schema: dict[str, Any]) -> Iterator[str]:
    properties = schema.get("properties")
    for name, argument in properties.items() if isinstance(properties, dict) else ():
        yield name
        if isinstance(argument, dict) and isinstance(argument.get("description"), str):
            yield argument["description"]


def _words(text: str) -> list[str]:
    return words_of(_WORD_START.sub(" ", text))
